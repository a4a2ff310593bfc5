"""What the storage costs: a root with many checkpoints, and the CPU of uploads."""

import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.measuring import interleaved, on_ranks, ratio, report, target, turns
from benchmarks.workload import tiny_gpt2
from distckpt import CheckpointManager
from tests.support import crowds, servers

CROWD, EVERY = 5000, 1000
RULES = {"keep_last": 2, "keep_best": 2, "keep_every": EVERY, "metric": "loss"}
UPLOAD = 512 << 20


def crowded_root(setting):
    """The crowd are milestones. In both roots, each save that is timed also prunes a checkpoint."""

    def measure(place, strategy, first):
        state = tiny_gpt2(strategy)
        field = [
            SimpleNamespace(name=name, manager=CheckpointManager(root, state, **RULES), steps=count(first))
            for name, root in (
                ("an empty root", place / str(first)),
                (f"a root of {CROWD:,}", place / "crowd"),
            )
        ]

        def save(each):
            step = next(each.steps)
            each.manager.save(step, {"loss": 1 / step})

        for each in field * 2:
            save(each)
        return interleaved(field, 4 * setting.rounds, save, large=False)

    for label, place in (("tmpfs", setting.tmpfs), ("disk", setting.disk)):
        crowds.fill(place / "crowd", range(EVERY, EVERY * CROWD + 1, EVERY))
        for ranks, strategy, who in ((1, None, "one process"), (2, "fsdp2", "FSDP2, 2 ranks")):
            arguments = place, strategy, EVERY * (CROWD + ranks) + 1
            times = on_ranks(ranks, lambda _, arguments=arguments: measure(*arguments))[0]
            report(f"Save of a tiny model to {label}; {who}", times)
            target(f"growth on {label}; {who}", ratio(times, *reversed(times)), at_most=2)


def upload(setting):
    try:
        obstore, place = pytest.importorskip("obstore"), servers.secure_minio_place()
    except pytest.skip.Exception as reason:
        print(f"\nThe upload is left out: {reason}")
        return

    def peer(name, data, **config):
        # With its keys and region given, it asks no other server for them.
        store = obstore.store.S3Store(
            servers.BUCKET,
            endpoint=place.options["endpoint_url"],
            access_key_id=servers.KEY,
            secret_access_key=servers.SECRET,
            region="us-east-1",
            client_options={"root_certificate": Path(place.options["client_kwargs"]["verify"]).read_bytes()},
            **config,
        )
        return SimpleNamespace(name=name, send=lambda: obstore.put(store, "peer", memoryview(data.numpy())))

    def measure(_):
        data, steps = torch.randint(256, (UPLOAD,), dtype=torch.uint8), count(1)
        manager = CheckpointManager(place.url, {"data": data}, keep_last=1, storage_options=place.options)
        field = [
            SimpleNamespace(name="distckpt, a whole save", send=lambda: manager.save(next(steps))),
            peer("obstore", data),
            peer("obstore, the data unsigned and unchecked", data, unsigned_payload=True),
        ]
        seconds = {each.name: [] for each in field}
        for each, _ in turns(field, setting.rounds):
            start = time.process_time()
            each.send()
            seconds[each.name].append((time.process_time() - start) * 2**30 / UPLOAD)
        return {name: all_rounds[1:] for name, all_rounds in seconds.items()}

    report("CPU for each GiB uploaded to MinIO over TLS; one process", seconds := on_ranks(1, measure)[0])
    target("against obstore", ratio(seconds, *list(seconds)[:2]), at_most=1.5)
