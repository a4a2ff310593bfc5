"""How time grows with bytes, tensors, checkpoints and ranks."""

import torch

from benchmarks import contenders as c
from benchmarks.measuring import interleaved, on_ranks, ratio, report, target
from benchmarks.speed import loads, saves
from benchmarks.workload import tiny_gpt2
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
            return saves(field, setting.rounds), loads(field, setting.rounds)

        for work, times in zip(("Save to", "Load from"), on_ranks(1, measure)[0], strict=True):
            report(f"{work} tmpfs with ten times the {title}; one process", times)
            target("growth", ratio(times, *reversed(cases)), at_most=12)


def crowded_root(setting):
    def measure(place):
        state = tiny_gpt2("fsdp2")
        empty, crowded = (
            c.Ours(state, place, name=name, keep_every=1, keep_best=2, metric="loss")
            for name in ("an empty root", "a root of 1,000")
        )

        def save(each):
            step = next(each.steps)
            each.manager.save(step, {"loss": 1 / step})

        for _ in range(1000):
            save(crowded)
        return interleaved([empty, crowded], 6 * setting.rounds, save, lambda _: empty.clear(), large=False)

    for label, place in (("tmpfs", setting.tmpfs), ("disk", setting.disk)):
        times = on_ranks(2, lambda _, place=place: measure(place))[0]
        report(f"Save of a tiny model to {label}; FSDP2, 2 ranks", times)
        target("growth", ratio(times, *reversed(times)), at_most=2)


def many_ranks(setting):
    def measure(_):
        jobs = [simulation.Job(setting.tmpfs / str(n), simulation.llama_70b(), n) for n in (128, 1024)]
        planning = interleaved(jobs, setting.rounds, simulation.Job.plan)
        commit = interleaved(jobs, setting.rounds, simulation.Job.commit, simulation.Job.pretend_to_write)
        return planning, commit, [job.document_sizes() for job in jobs], jobs[1].load_one_layer()

    planning, commit, (few, many), (needed, read) = on_ranks(1, measure)[0]
    for work, times in (("planning", planning), ("commit", commit)):
        report(f"Rank 0's {work} for a 70B model with AdamW, with eight times the shards", times)
        target("growth", ratio(times, *reversed(times)), at_most=8)
    for name in few:
        target(f"the {name}, from {few[name]} to {many[name]} bytes", many[name] / few[name], at_most=8)
    print(f"  a rank of 1,000 that loads one layer of the 1,024 needs {needed} bytes, and reads {read}")
