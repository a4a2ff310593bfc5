"""Writes frozen checkpoints: `python -m tests.frozen.freeze KIND...`.

Run it once for each new kind, before its release. What a release has frozen is never written again.
"""

import math
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import tests.conftest  # noqa: F401

# isort: split
from torch import nn

import distckpt
from distckpt import CheckpointManager
from tests.frozen import contents, contents_2, trainers
from tests.support.ranks import run_ranks


def freeze_1(rank, directory):
    for format, strategy in (("full", "ddp"), ("sharded", "fsdp2")):
        with CheckpointManager(
            directory / format, contents.state(strategy, rank, True), format=format
        ) as manager:
            contents.seed(rank)
            manager.save(7, {"loss": 0.25, "norm": float("inf")})
    state = {"progress": {}}
    with CheckpointManager(
        directory / "rollback", state, format="full", keep_best=3, metric="loss"
    ) as manager:
        for step, loss in [(1, 0.3), (2, 0.1), (3, 0.2)]:
            manager.save(step, {"loss": loss})
        manager.load(1)
        state["progress"]["after"] = "the rollback"
        manager.save(2, {"loss": 0.4})


def save(root, state, **options):
    with CheckpointManager(root, state, **options) as manager:
        manager.save(7)


def values(rank, root):
    save(root, contents_2.state(rank, True) | contents_2.configs(True), format=root.name)


def amended(rank, root):
    """Step 1 is the best by a late metric, and slim. Step 2 is pinned, and step 4 is the last without NaN."""
    state = {"model": nn.Linear(1, 1), "progress": {}}
    with CheckpointManager(
        root, state, keep_last=1, keep_best=1, metric="late", slim_to=["model"]
    ) as manager:
        for step in range(1, 6):
            nn.init.constant_(state["model"].bias, step if step < 5 else math.nan)
            state["progress"]["step"] = step
            saved = manager.save(step, {"loss": 1})
            if step == 1:
                distckpt.add_metrics(saved, {"late": 0.25})
            if step in (2, 4):
                distckpt.pin(saved)
            if step == 4:
                distckpt.unpin(saved)


def on_disks(rank, directory):
    """Three nodes, each with two thirds of the shards."""
    (node := directory / f"node-{rank}").mkdir()
    os.chdir(node)
    save("run", {"model": contents_2.tuned("fsdp2", True)}, disk_copies=2)


def attached(train, rank, root):
    with tempfile.TemporaryDirectory() as output:
        train(output, True)
        name = f"step-{trainers.STEP:08}"
        shutil.copytree(Path(output, name), root / name)


# The number of ranks, and what each of them runs.
KINDS = {
    "format-1": (2, freeze_1),
    "format-2/full": (2, values),
    "format-2/sharded": (2, values),
    "format-2/trainable": (
        2,
        lambda _, root: save(root, {"model": distckpt.Trainable(contents_2.tuned("fsdp2", True))}),
    ),
    "format-2/replicas": (2, lambda rank, root: save(root, contents_2.replicas(rank, True))),
    "format-2/optimizer": (1, lambda _, root: save(root, contents_2.with_masters(True, lr=1))),
    "format-2/amended": (1, amended),
    "format-2/tables": (1, lambda _, root: save(root, {"replay": contents_2.long_containers()})),
    "format-2/disks": (3, on_disks),
    "format-2/transformers": (1, partial(attached, trainers.transformers)),
    "format-2/lightning": (1, partial(attached, trainers.lightning)),
}

if __name__ == "__main__":
    for kind in sys.argv[1:]:
        (directory := Path(__file__).parent / kind).mkdir()
        ranks, freeze = KINDS[kind]
        run_ranks(ranks, freeze, directory, process_group=ranks > 1)
