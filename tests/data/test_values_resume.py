"""Values through real checkpoints."""

import collections
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings

import distckpt
from distckpt import CheckpointManager, UnsupportedValueError
from tests.data.support import assert_same, sample_values, values
from tests.support.ranks import run_ranks

Point = collections.namedtuple("Point", "x y")


def save(root, item, **options):
    with CheckpointManager(root, {"item": item}, **options) as manager:
        manager.save(1)


@settings(max_examples=20, suppress_health_check=[HealthCheck.too_slow])
@given(values, values)
def test_a_saved_value_replaces_whatever_the_fresh_dict_holds(saved, fresh):
    item = {"value": fresh}
    with tempfile.TemporaryDirectory() as root:
        save(root, {"value": saved})
        distckpt.load(root, {"item": item})
        assert_same(item["value"], saved)
        assert_same(distckpt.read(root)["item"]["value"], saved)


def load_samples(rank, root):
    item = {"all": []}
    distckpt.load(root, {"item": item})
    assert_same(item["all"], sample_values())
    return len(item["all"])


@pytest.mark.parametrize("format", ["full", "sharded"])
def test_awkward_values_are_equal_on_all_ranks_and_so_survive_a_resize(format, tmp_path):
    shared = sample_values()
    run_ranks(2, lambda _: save(tmp_path, {"all": shared}, format=format))
    assert run_ranks(3, load_samples, tmp_path) == [len(shared)] * 3


def test_containers_and_arrays_that_have_grown_return_whole(tmp_path):
    def history(steps):
        return {
            "losses": [1 / (step + 1) for step in range(steps)],
            "replay": collections.deque((torch.full((2,), step) for step in range(steps)), maxlen=4),
            "counts": np.arange(steps),
            "by_step": {step: {"grad": torch.ones(step)} for step in range(steps)},
        }

    save(tmp_path, history(6))
    for fresh in (history(0), history(2), history(9)):
        distckpt.load(tmp_path, {"item": fresh})
        assert_same(fresh, history(6))


def test_ranks_whose_values_differ_only_in_type_each_get_their_own(tmp_path):
    own = [1, 1.0, True]

    def job(rank):
        save(tmp_path, {"value": own[rank]})
        item = {}
        distckpt.load(tmp_path, {"item": item})
        return item["value"]

    assert_same(run_ranks(3, job), own)


def test_pickle_needs_the_flag_at_both_ends(tmp_path):
    with pytest.raises(UnsupportedValueError, match=r"'item'.*'best\.0'.*allow_pickle"):
        save(tmp_path, {"best": [range(2)]})
    assert distckpt.list_checkpoints(tmp_path) == []
    save(tmp_path, {"best": [Point(1, 2)]}, allow_pickle=True)
    item = {"best": None}
    with pytest.raises(UnsupportedValueError, match="allow_pickle"):
        distckpt.load(tmp_path, {"item": item})
    assert item == {"best": None}
    distckpt.load(tmp_path, {"item": item}, allow_pickle=True)
    assert type(item["best"][0]) is Point
