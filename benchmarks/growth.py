"""How time grows with bytes, tensors, checkpoints and ranks."""

import torch

from benchmarks import contenders as c
from benchmarks.measuring import interleaved, on_ranks, ratio, report, target, timed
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
        return interleaved([empty, crowded], 6 * setting.rounds, save, lambda _: empty.clear(), collect=False)

    for label, place in (("tmpfs", setting.tmpfs), ("disk", setting.disk)):
        times = on_ranks(2, lambda _, place=place: measure(place))[0]
        report(f"Save of a tiny model to {label}; FSDP2, 2 ranks", times)
        target("growth", ratio(times, *reversed(times)), at_most=2)


def many_ranks(setting):
    def measure(ranks):
        job = simulation.Job(setting.tmpfs / str(ranks), simulation.llama_70b(), ranks)
        figures = {"rank 0's planning, s": timed(job.plan)}
        job.pretend_to_write()
        figures["its commit, s"] = timed(job.commit)
        figures |= {f"{name}, kB": size / 1000 for name, size in job.document_sizes().items()}
        return figures, job.load_one_layer()

    (few, _), (many, (needed, read)) = (on_ranks(1, lambda _, n=n: measure(n))[0] for n in (128, 1024))
    print("\nA 70B model with AdamW on 128 and 1,024 simulated ranks: eight times the shards")
    for label in few:
        target(f"{label}: {few[label]:.4g} and {many[label]:.4g}", many[label] / few[label], at_most=8)
    print(f"  a rank of 1,000 that loads one layer of the 1,024 needs {needed} bytes, and reads {read}")
