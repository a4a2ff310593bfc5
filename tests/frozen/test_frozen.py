"""A checkpoint that a release wrote opens, whole, in every later one."""

import shutil
from pathlib import Path

import pytest
import torch

import distckpt
from distckpt import CheckpointManager, StateMismatchError
from tests.frozen import contents
from tests.support.models import assert_same, whole
from tests.support.ranks import run_ranks


@pytest.fixture
def frozen():
    return Path(__file__).parent / "format-1"


def learned(state):
    return whole({name: state[name] for name in ("model", "optimizer")})


def assert_values(actual):
    expected = contents.values()
    assert_same(actual.pop("tensors"), expected.pop("tensors"))
    assert repr(actual) == repr(expected)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.parametrize("format", ["full", "sharded"])
def test_all_of_it_returns_to_its_own_rank(frozen, format, strategy):
    def rank_main(rank):
        expected, state = contents.state(strategy, rank, True), contents.state(strategy, rank, False)
        loaded = distckpt.load(frozen / format, state)
        draws = contents.draws()
        contents.seed(rank)
        assert draws == contents.draws()
        assert (loaded.step, loaded.format, loaded.metrics) == (
            7,
            format,
            {"loss": 0.25, "norm": float("inf")},
        )
        for name, slots in learned(expected)["optimizer"]["state"].items():
            assert_same(learned(state)["optimizer"]["state"][name], slots)
        assert_same(learned(state)["model"], learned(expected)["model"])
        assert (state["optimizer"].param_groups[0]["lr"], state["scheduler"].last_epoch) == (0.25, 1)
        assert_values(state["values"])
        assert (state["differing"], state["declared"].obj) == ({"rank": rank}, {"offset": 5})
        return torch.cat(list(state["loader"])).tolist()

    assert run_ranks(2, rank_main) == [[0, 17, 18, 7, 3, 1, 13, 4], [16, 10, 8, 9, 2, 5, 15, 6]]


@pytest.mark.parametrize("format", ["full", "sharded"])
def test_one_process_reads_it(frozen, format):
    saved = distckpt.read(frozen / format)
    assert_same(saved["model"], learned(contents.state("none", 0, True))["model"])
    assert saved["model"]["head.weight"] is saved["model"]["embedding.weight"]
    assert saved["optimizer"]["state"]["head.bias"]["exp_avg"].tolist() == [0, 0.5, 1, 1.5, 2]
    assert_values(saved["values"])
    with pytest.raises(StateMismatchError, match="'differing', 'declared' holds state for each rank"):
        distckpt.load(frozen / format, contents.state("none", 0, False))


def test_a_run_that_was_rolled_back_goes_on(frozen, tmp_path):
    shutil.copytree(frozen / "rollback", tmp_path / "run")
    state = {"progress": {}}
    with CheckpointManager(tmp_path / "run", state, keep_best=1, metric="loss") as manager:
        assert (manager.resume(), state["progress"]) == (2, {"after": "the rollback"})
        manager.save(3, {"loss": 0.5})
        assert [(each.step, each.metrics["loss"]) for each in manager.checkpoints()] == [(1, 0.3), (3, 0.5)]
