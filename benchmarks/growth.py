"""How time grows with bytes, tensors, checkpoints and ranks."""

import torch

from benchmarks import contenders as c
from benchmarks.measuring import on_ranks, ratio, report, target
from benchmarks.speed import loads, saves
from tests.support import simulation


def sizes(setting):
    def layers(count, elements):
        groups = (
            torch.nn.ParameterList(torch.rand(elements) for _ in range(100)) for _ in range(count // 100)
        )
        return {"model": torch.nn.ModuleList(groups)}

    for title, cases in {
        "bytes": {"150 MB": (100, 375_000), "1.5 GB": (100, 3_750_000)},
        "tensors": {"5,000 tensors": (5_000, 64), "50,000 tensors": (50_000, 64)},
    }.items():

        def measure(_, cases=cases):
            field = [c.Ours(layers(*shape), setting.tmpfs, name=name) for name, shape in cases.items()]
            return saves(field, setting.few), loads(field, setting.few)

        for work, times in zip(("Save to", "Load from"), on_ranks(1, measure)[0], strict=True):
            report(f"{work} tmpfs with ten times the {title}; one process", times)
            target("growth", ratio(times, *reversed(cases)), at_most=12)

    def pause(_):
        field = [c.Ours(layers(5_000, 64), setting.tmpfs, async_save=True)]
        return saves(field, setting.rounds, after=lambda each: each.finish(), large=False)

    report("Pause of an async save of 5,000 small tensors; one process", on_ranks(1, pause)[0])


def many_ranks(setting):
    def measure(ranks, round):
        job = simulation.Job(setting.tmpfs / f"{ranks}-{round}", simulation.llama_70b(), ranks)
        return job.seconds, job.document_sizes()

    jobs = {
        f"{ranks} simulated ranks": [
            on_ranks(1, lambda _, ranks=ranks, round=round: measure(ranks, round))[0] for round in range(3)
        ]
        for ranks in (32, 256)
    }
    for work in ("planning", "commit"):
        times = {name: [seconds[work] for seconds, _ in rounds] for name, rounds in jobs.items()}
        report(f"Rank 0's CPU time for {work}, with eight times the shards", times)
        target("growth", ratio(times, *reversed(times)), at_most=8)
    few, many = (rounds[0][1] for rounds in jobs.values())
    for name in few:
        target(f"the {name}, from {few[name]} to {many[name]} bytes", many[name] / few[name], at_most=8)
