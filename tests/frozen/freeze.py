"""Writes the frozen checkpoints of one format version: `python -m tests.frozen.freeze 2`.

Run it once for each new format version. Those of a released version are never written again.
"""

import sys
from pathlib import Path

import tests.conftest  # noqa: F401
from distckpt import CheckpointManager
from tests.frozen import contents, contents_2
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


def freeze_2(rank, directory):
    for format in ("full", "sharded"):
        state = contents_2.state(rank, True) | contents_2.configs(True)
        with CheckpointManager(directory / format, state, format=format) as manager:
            manager.save(7)


if __name__ == "__main__":
    directory = Path(__file__).parent / f"format-{sys.argv[1]}"
    directory.mkdir()
    run_ranks(2, {"1": freeze_1, "2": freeze_2}[sys.argv[1]], directory)
