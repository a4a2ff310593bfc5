"""Times distckpt, its peers and the hardware's limits, interleaved, and prints medians and ratios."""

import argparse
import json
import logging
import os
import platform
import tempfile
import warnings
from pathlib import Path

import torch

from benchmarks import between_ranks, chart, growth, memory, nodes, speed, storing, trainers, values
from benchmarks.measuring import Setting, recorded

SECTIONS = {
    "disk": speed.disk,
    "load": speed.load,
    "tmpfs": speed.tmpfs,
    "peers": speed.peers,
    "ddp": speed.ddp,
    "gathered": speed.gathered,
    "single": speed.single,
    "pause": speed.pause,
    "replicas": speed.replicas,
    "trainers": trainers.pause,
    "s3": speed.s3,
    "upload": storing.upload,
    "nodes": nodes.own_disks,
    "tiny": speed.tiny,
    "values": values.bulk,
    "python": values.beside_python,
    "reuse": memory.reuse,
    "memory": memory.peaks,
    "growth": growth.sizes,
    "crowded": storing.crowded_root,
    "ranks": growth.many_ranks,
    "crowd": between_ranks.crowds,
    "transport": between_ranks.throughput,
    "shared": between_ranks.shared_reads,
}


def main():
    parser = argparse.ArgumentParser(prog="benchmarks/run.sh", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--disk", type=Path, default="runs", help="a directory on the disk to measure")
    parser.add_argument("--tmpfs", type=Path, default="/dev/shm")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--results", type=Path, default=chart.RESULTS, help="the file in which these sections are replaced"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    warnings.simplefilter("ignore")
    logging.getLogger("accelerate.utils.other").setLevel(logging.ERROR)  # warns of each tied weight
    arguments.disk.mkdir(parents=True, exist_ok=True)
    machine = f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores"
    print(machine, flush=True)
    for name in arguments.sections or SECTIONS:
        with (
            tempfile.TemporaryDirectory(dir=arguments.disk.resolve()) as disk,
            tempfile.TemporaryDirectory(dir=arguments.tmpfs) as tmpfs,
        ):
            SECTIONS[name](Setting(Path(disk), Path(tmpfs), arguments.rounds))
        record(arguments.results, name, {"machine": machine, "rounds": arguments.rounds})


def record(path, section, conditions):
    if any(recorded.values()):
        results = json.loads(path.read_text()) if path.exists() else {}
        results[section] = conditions | recorded
        path.write_text(
            json.dumps({name: results[name] for name in SECTIONS if name in results}, indent=1) + "\n"
        )
    for each in recorded.values():
        each.clear()


main()
