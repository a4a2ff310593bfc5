"""The whole comparison: python -m tests.differential [FAMILY[:NAME,...]]..."""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import pytest

import tests.conftest  # noqa: F401  # keeps the ranks on loopback, with one thread each
from tests.differential.oracle import Result
from tests.differential.running import run_generated, run_zoo
from tests.differential.zoo import FAMILIES

GENERATED = {"one-process": (0, 300), "two-ranks": (2, 150)}
"""The number of ranks and of seeds."""


def results(family, names, root):
    if family in GENERATED:
        ranks, count = GENERATED[family]
        return run_generated(list(map(int, names)) or range(count), ranks, root)
    return run_zoo(family, names, root)


def main(arguments):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    failed = False
    for argument in arguments or [*GENERATED, *FAMILIES]:
        family, _, names = argument.partition(":")
        with tempfile.TemporaryDirectory() as root:
            try:
                found = results(family, names.split(",") if names else [], Path(root))
            except pytest.skip.Exception as reason:
                print(f"{family}: skipped; {reason}")
                continue
        counts = Counter(result for result, _ in found.values())
        print(f"{family}: " + "; ".join(f"{counts[each]} {each.value}" for each in Result if counts[each]))
        for name, (result, why) in found.items():
            if result not in (Result.EXACT, Result.BETTER):
                print(f"  {name}: {result.value}: {' '.join(why.split()):.240}", flush=True)
        failed |= Result.DIFFERENT in counts
    return failed


sys.exit(main(sys.argv[1:]))
