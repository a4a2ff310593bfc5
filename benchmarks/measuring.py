"""Interleaved timing across ranks, and the printing of results."""

import gc
import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch.distributed as dist

from tests.support.ranks import run_ranks


@dataclass
class Setting:
    disk: Path
    tmpfs: Path
    rounds: int

    @property
    def few(self):
        """The rounds for a large field."""
        return (self.rounds + 1) // 2


recorded = {"seconds": {}, "targets": []}
"""What `report` and `target` have printed in this section."""


def on_ranks(count, function):
    """Every rank's result. One rank means one process with no process group."""
    return run_ranks(count, function, deadline=3600, process_group=count > 1)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def barrier():
    if dist.is_initialized():
        dist.barrier()


def timed(work):
    """Seconds until the slowest rank is done."""
    barrier()
    start = time.perf_counter()
    work()
    barrier()
    return time.perf_counter() - start


def turns(contenders, rounds):
    """Each contender in each round, and whether that counts. The first round warms up, and the order rotates.

    One that `is_slow` sits out every second round of a long series.
    """
    for turn in range(rounds + 1):
        first = turn % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            if not (getattr(contender, "is_slow", False) and rounds > 3 and turn and turn % 2 == 0):
                yield contender, turn > 0


def interleaved(contenders, rounds, work, before=lambda _: None, after=lambda _: None, large=True):
    """Each contender's times. Work that is `large` gets warmed memory."""
    times = {contender.name: [] for contender in contenders}
    for contender, counts in turns(contenders, rounds):
        before(contender)
        if large:
            gc.collect()
            warm_free_memory()
        times[contender.name] += [timed(lambda contender=contender: work(contender))] * counts
        after(contender)
    return times


def warm_free_memory():
    """A hypervisor takes idle pages back, and whoever touches them next would pay thirty times a copy."""
    memory = np.empty((3 << 30) // (dist.get_world_size() if dist.is_initialized() else 1), np.uint8)
    memory[::4096] = 1
    barrier()


def drop_from_cache(directory):
    barrier()
    if rank() == 0:
        os.sync()
        for path in filter(Path.is_file, Path(directory).rglob("*")):
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(title, times):
    """The first contender is the one that the others are compared with."""
    print(f"\n{title}")
    ours = statistics.median(next(iter(times.values())))
    for name, seconds in times.items():
        median = statistics.median(seconds)
        recorded["seconds"].setdefault(title, {})[name] = float(f"{median:.3g}")
        spread = f"{min(seconds):.4g} to {max(seconds):.4g}"
        print(f"  {name:<42} {median:9.4f} s  {median / ours:6.2f}x  ({spread})", flush=True)


def target(label, value, at_most=None, at_least=None, unit="x"):
    met = value <= at_most if at_least is None else value >= at_least
    bound = f"at most {at_most:.4g}" if at_least is None else f"at least {at_least:.4g}"
    line = f"{'met   ' if met else 'MISSED'} {label}: {value:.4g}{unit} ({bound}{unit})"
    recorded["targets"].append(line)
    print(f"  {line}", flush=True)


def ratio(times, numerator, denominator):
    return statistics.median(times[numerator]) / statistics.median(times[denominator])
