"""The kinds of run that release 0.2.0 added go on in every later release."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import distckpt
from distckpt import CheckpointManager, StateMismatchError
from tests.frozen import contents_2 as contents
from tests.support.bits import bits
from tests.support.ranks import run_ranks

FROZEN = Path(__file__).parent / "format-2"


@pytest.mark.parametrize(("strategy", "ranks"), [("fsdp2", 2), ("none", 1)])
def test_a_trainable_model_loads_onto_its_base_and_no_other(strategy, ranks):
    def rank_main(rank):
        distckpt.load(FROZEN / "trainable", {"model": (model := contents.tuned(strategy, False))})
        assert bits(model) == bits(contents.tuned(strategy, True))
        with pytest.raises(StateMismatchError, match="base"):
            distckpt.load(FROZEN / "trainable", {"model": contents.tuned(strategy, False, base=2)})

    run_ranks(ranks, rank_main)


def test_replicas_that_differed_return_to_their_ranks():
    def rank_main(rank):
        distckpt.load(FROZEN / "replicas", state := contents.replicas(rank, False))
        assert bits(state) == bits(contents.replicas(rank, True))

    run_ranks(2, rank_main)
    assert distckpt.read(FROZEN / "replicas")["model"]["weight"].tolist() == [[1, 1]]


def test_an_optimizers_attributes_strides_and_first_rate_return(tmp_path):
    shutil.copytree(FROZEN / "optimizer", tmp_path / "run")
    state, expected = contents.with_masters(False, lr=2), contents.with_masters(True, lr=1)
    with CheckpointManager(tmp_path / "run", state) as manager:
        assert manager.resume(keep_options=["lr"]) == 7
    optimizer = state["optimizer"]
    assert bits([optimizer, optimizer.masters]) == bits(
        [expected["optimizer"], expected["optimizer"].masters]
    )
    assert optimizer.state[state["model"].weight]["factor"].stride() == (1, 2)
    assert optimizer.param_groups[0]["lr"] == 1  # it had been halved


def test_slimming_pins_late_metrics_and_health_still_count(tmp_path):
    shutil.copytree(FROZEN / "amended", root := tmp_path / "run")
    state = {"model": torch.nn.Linear(1, 1), "progress": {}}
    with CheckpointManager(root, state, keep_last=1, keep_best=1, metric="late") as manager:
        assert (manager.resume(), state["progress"]) == (5, {"step": 5})
        manager.save(6, {"loss": 1})
        best, pinned, healthy, _ = manager.checkpoints()
    assert (best.step, best.metrics["late"], list(distckpt.read(best.path))) == (1, 0.25, ["model"])
    assert (pinned.step, pinned.pinned, distckpt.read(pinned.path)["progress"]) == (2, True, {"step": 2})
    assert (healthy.step, distckpt.read(healthy.path)["model"]["bias"].tolist()) == (4, [4])


def test_tables_return_with_their_types_and_ties():
    with torch.serialization.safe_globals([contents.Point, contents.Phase]):
        distckpt.load(FROZEN / "tables", {"replay": (replay := {})}, only=["replay"])
    steps, expected = replay["steps"], contents.long_containers()
    assert (bits(list(steps)), steps.maxlen) == (bits(list(expected["steps"])), 2000)
    assert repr(replay["points"]) == repr(expected["points"])
    assert steps[0][3] is steps[1][0] and replay["now"] is steps[-1][3]


def test_the_nodes_disks_resume_without_the_first_and_in_another_order(tmp_path):
    def rank_main(rank):
        os.chdir(shutil.copytree(FROZEN / "disks" / f"node-{2 - rank}", tmp_path / str(rank)))
        model = contents.tuned("fsdp2", False, base=0)
        with CheckpointManager("run", {"model": model}, disk_copies=2) as manager:
            assert manager.resume() == 7
        assert bits(model) == bits(contents.tuned("fsdp2", True))

    run_ranks(2, rank_main)
