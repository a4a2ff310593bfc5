"""Bulk data between ranks, and what rank 0 and the store do in a very large job."""

import os

import torch

import distckpt
from benchmarks.measuring import on_ranks, report, target, timed
from distckpt.comm import connections, transport
from distckpt.comm.failures import Call
from distckpt.comm.ranks import connected
from distckpt.loading import sharing
from tests.core.test_sharing import count_bytes
from tests.support import crowd


def throughput(setting):
    count, data, call = 64, memoryview(bytearray(b"x" * transport.LARGEST_FETCH)), Call("benchmark")

    def measure(rank):
        wanted = [transport.Fetch(1, b"", memoryview(bytearray(data))) for _ in range(count * (rank == 0))]

        def fetch():
            with ranks.meeting(call), transport.serving(ranks, lambda _: data), ranks.together("fetching"):
                list(transport.fetch_into(ranks, wanted))

        with connected(call, None, True, 600) as ranks:
            times = {"gloo": [timed(fetch) for _ in range(setting.rounds)]}
            connections._unreachable[connections._host()] = float("inf")
            return times | {"the store, as a fallback": [timed(fetch) for _ in range(setting.rounds)]}

    report(f"{count * len(data) >> 20} MiB from one rank to another, on loopback", on_ranks(2, measure)[0])


def shared_reads(setting):
    def measure(rank, ranks):
        (disk := setting.tmpfs / f"{ranks}-{rank}").mkdir()
        os.chdir(disk)
        model = torch.nn.ParameterList(torch.ones(1 << 20) for _ in range(32))
        counts, times, sent = count_bytes(), {}, {}
        with distckpt.CheckpointManager("run", {"model": model}, format="full") as manager:
            manager.save(1)
            for name in ("read once, and passed on", "each rank through rank 0"):
                counts.clear()
                times[name] = [timed(manager.resume) for _ in range(setting.rounds)]
                sent[name] = counts["sent"] / setting.rounds / (128 << 20)
                sharing._SMALLEST_BUNDLE = float("inf")
        return times, sent

    for ranks in (2, 6):
        times, sent = zip(*on_ranks(ranks, lambda rank, ranks=ranks: measure(rank, ranks)), strict=True)
        report(f"Resume of 128 MiB of replicated state; {ranks} ranks with a disk each", times[0])
        ours, plain = (max(each[name] for each in sent) for name in sent[0])
        target(f"copies that the busiest rank sends, in place of {plain:.1f}", ours, at_most=1.05)


def crowds(setting):
    sizes = 1024, 16384
    shapes = {f"layers.{at}.weight": (1 << 15, 1) for at in range(4)}
    few, many = (
        on_ranks(1, lambda _, ranks=ranks: crowd.measure(setting.tmpfs / str(ranks), shapes, ranks))[0]
        for ranks in sizes
    )
    for work, costs in few.items():
        print(
            f"\nThe {work} of a job, from {sizes[0]} to {sizes[1]} simulated ranks, through a real TCPStore"
        )
        for name, cost in costs.items():
            if name != "largest command":
                label = f"{name}, from {cost:.4g} to {many[work][name]:.4g}"
                target(label, many[work][name] / cost, at_most=sizes[1] / sizes[0])
