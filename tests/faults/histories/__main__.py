"""Runs with random options, killed again and again while their storage is lost, purged and put back.

python -m tests.faults.histories --kills 10000 --seed 1
"""

import argparse
import os
import tempfile
import time

import tests.conftest  # noqa: F401  # imports torch once for all forks, and keeps gloo on loopback
from tests.faults.histories.driver import soak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", help="where to make the runs; one that fails stays (default: temp)")
    arguments = parser.parse_args()
    directory = os.path.realpath(tempfile.mkdtemp(prefix="distckpt-histories-", dir=arguments.directory))
    print(f"soaking in {directory}", flush=True)
    start = time.monotonic()

    def report(counts):
        print(
            f"{counts['kills']} kills, {counts['lives']} lives, {time.monotonic() - start:.0f} s", flush=True
        )

    counts = soak(directory, arguments.kills, arguments.seed, report)
    os.rmdir(directory)
    print(*(f"{count:6} {what}" for what, count in sorted(counts.items())), sep="\n")
    print("Nothing was lost, mixed or out of order.")


main()
