"""State that is many small Python objects, and saving beside a thread that runs Python."""

import collections
import dataclasses
import os
import shutil
import statistics
import time

import numpy as np
import torch

from benchmarks.measuring import on_ranks, ratio, report, target
from benchmarks.memory import extra_peak
from distckpt import CheckpointManager


@dataclasses.dataclass
class Transition:
    seen: np.ndarray
    action: np.int64
    reward: float
    info: dict


def transitions(count):
    return ((np.full(4, at, "f4"), at % 4, 1.0, np.full(4, at, "f4"), False) for at in range(count))


def chained(count):
    seen = [np.full(4, at, "f4") for at in range(count + 1)]
    return ((seen[at], at % 4, at / 3, seen[at + 1], False) for at in range(count))


def records(count):
    return (Transition(np.full(1 + at % 9, at), np.int64(at), at / 3, {"lives": 3}) for at in range(count))


def tensors(count):
    return ((torch.full((1, 4), at / 3), at % 4, torch.tensor([1.0])) for at in range(count))


def plain(count):
    return ((at, at % 4, at * 0.5, False) for at in range(count))


BUFFERS = {
    "tuples with small arrays": (transitions, 200_000),
    "tuples that share their arrays": (chained, 200_000),
    "dataclasses with arrays of mixed shapes": (records, 200_000),
    "tuples with small tensors": (tensors, 50_000),
    "plain tuples": (plain, 2_000_000),
}


def bulk(setting, buffers=BUFFERS):
    """Each measurement has a process of its own, so that none finds memory that another has freed."""
    root, file = setting.disk / "bulk", setting.disk / "bulk.pt"

    def ours(state, work):
        with torch.serialization.safe_globals([Transition]), CheckpointManager(root, state) as manager:
            return _measured(lambda: manager.save(1) if work == "Save" else manager.resume())

    def theirs(state, work):
        def save():
            with open(file, "wb") as stream:
                torch.save(state, stream, pickle_protocol=4)
                stream.flush()
                os.fsync(stream.fileno())

        return _measured(
            save if work == "Save" else lambda: state.update(torch.load(file, weights_only=False))
        )

    for title, (make, count) in buffers.items():
        works = {"Save": count, "Load": 0} | (
            {"Load, over a full buffer,": count} if make is transitions else {}
        )
        times, peaks = (collections.defaultdict(lambda: collections.defaultdict(list)) for _ in range(2))
        for _ in range(setting.few):
            shutil.rmtree(root, ignore_errors=True)
            for work, rows in works.items():
                for name, run in (("distckpt", ours), ("torch", theirs)):

                    def measure(_, run=run, work=work, make=make, rows=rows):
                        return run({"replay": {"steps": collections.deque(make(rows), 10**7)}}, work)

                    seconds, peak = on_ranks(1, measure)[0]
                    times[work][name].append(seconds)
                    peaks[work][name].append(peak)
        for work in works:
            report(f"{work} of {count:,} {title}", times[work])
            target(f"{work.lower()} of {title}, time", ratio(times[work], "distckpt", "torch"), at_most=1.5)
            if work in ("Save", "Load"):
                target(
                    f"{work.lower()} of {title}, memory", ratio(peaks[work], "distckpt", "torch"), at_most=2
                )


def _measured(work):
    """Its seconds, and its extra peak memory."""
    clock = []

    def timed():
        clock.append(time.perf_counter())
        work()
        clock.append(time.perf_counter())

    peak = extra_peak(timed)
    return clock[1] - clock[0], peak


def beside_python(setting):
    def python():
        total = 0
        for number in range(20_000):
            total += number

    def measure(count):
        weights = {at: torch.ones(25_000_000 // count) for at in range(count)}
        times, steps = {"beside pure Python": [], "beside an idle thread": []}, []
        for _ in range(setting.rounds):
            for name, step in zip(times, (python, lambda: time.sleep(0.002)), strict=True):
                with CheckpointManager(
                    setting.disk / "run", {"weights": weights}, async_save=True
                ) as manager:
                    manifest, done = f"{manager.save(1).path}/manifest.json", 0
                    start = time.perf_counter()
                    while not os.path.exists(manifest):
                        step()
                        done += 1
                    times[name].append(time.perf_counter() - start)
                shutil.rmtree(setting.disk / "run")
                if step is python:
                    start = time.perf_counter()
                    for _ in range(done):
                        python()
                    steps.append(times[name][-1] - (time.perf_counter() - start))
        return times, statistics.median(steps)

    for count in (4, 500):
        times, lost = on_ranks(1, lambda _, count=count: measure(count))[0]
        report(f"A background save of 100 MB in {count} tensors; one process", times)
        print(f"  the Python thread lost {lost:.3f} s meanwhile")
        target(f"{count} tensors beside pure Python", ratio(times, *times), at_most=3)
