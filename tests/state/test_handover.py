"""Loading code gets what `torch.load` would give it, and the object's own tensors stay live."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from distckpt import CheckpointManager, UnsupportedValueError
from distckpt.state.values import handover
from tests.state.harness import build, on
from tests.support.models import seed_all, train
from tests.support.ranks import run_ranks


class Keeping:
    def __init__(self, total):
        self.total = total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Ignoring(Keeping):
    def load_state_dict(self, state):
        pass


class Adding(Keeping):
    def load_state_dict(self, state):
        self.total += state["total"]


class Resetting(Keeping):
    def load_state_dict(self, state):
        self.total.zero_()
        self.total.copy_(state["total"])


class ResettingModule(nn.Module):
    get_extra_state, set_extra_state = Resetting.state_dict, Resetting.load_state_dict

    def __init__(self, total):
        super().__init__()
        self.total = total


def carry(root, saved, fresh):
    with CheckpointManager(root, saved) as manager:
        manager.save(1)
    with CheckpointManager(root, fresh) as manager:
        assert manager.resume() == 1


@pytest.mark.parametrize("kind", [Keeping, Ignoring, Adding, Resetting, ResettingModule])
def test_any_loading_code_ends_with_the_saved_values_in_its_own_tensor(tmp_path, kind):
    fresh = kind(own := torch.zeros(2))
    carry(tmp_path, {"it": kind(torch.tensor([3.0, 4.0]))}, {"it": fresh})
    assert fresh.total is own
    assert own.tolist() == [3, 4]


@pytest.mark.parametrize("second", [1.0, 2.0])
def test_objects_go_on_sharing_a_tensor_only_if_their_saved_values_agree(tmp_path, second):
    zeros = torch.zeros(1)
    a, b = Keeping(zeros), Keeping(zeros)
    carry(tmp_path, {"a": Keeping(torch.ones(1)), "b": Keeping(torch.tensor([second]))}, {"a": a, "b": b})
    assert (a.total.item(), b.total.item(), a.total is b.total) == (1, second, second == 1)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_view_of_a_weight_does_not_overwrite_the_model(tmp_path, factor):
    old, new = nn.Linear(2, 2), nn.Linear(2, 2)
    saved, fresh = Keeping(old.weight.detach().view(-1) * factor), Keeping(new.weight.detach().view(-1))
    carry(tmp_path, {"model": old, "average": saved}, {"model": new, "average": fresh})
    assert torch.equal(new.weight, old.weight)
    assert torch.equal(fresh.total, saved.total)
    assert (fresh.total.data_ptr() == new.weight.data_ptr()) is (factor == 1)


class Anchored(Keeping):
    """It starts at its anchor, which it does not save."""

    def __init__(self, hold, in_place):
        super().__init__(torch.ones(2))
        self.anchor, self.in_place = hold(self.total), in_place

    def step(self):
        self.total = (self.total.add_ if self.in_place else self.total.add)(self.anchor[0].clone())
        return self.total.tolist()


@pytest.mark.parametrize("budget", [4, 1 << 20])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("hold", [lambda it: it, lambda it: it[:1], lambda it: {0: it.detach()}])
def test_an_unsaved_attribute_follows_a_tensor_only_if_it_did_at_the_save(
    tmp_path, monkeypatch, hold, in_place, budget
):
    monkeypatch.setattr(handover, "_BUDGET", budget)
    saved, fresh = Anchored(hold, in_place), Anchored(hold, in_place)
    saved.step()
    carry(tmp_path, {"it": saved}, {"it": fresh})
    assert [fresh.step(), fresh.step()] == [saved.step(), saved.step()]


def test_a_large_tensor_takes_no_second_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(handover, "_BUDGET", 4)
    fresh, given = Keeping(torch.zeros(2)), {}
    fresh.load_state_dict = given.update
    carry(tmp_path, {"it": Keeping(torch.ones(2))}, {"it": fresh})
    assert given["total"] is fresh.total
    assert fresh.total.tolist() == [1, 1]


class Copying(Keeping):
    def load_state_dict(self, state):
        self.total.copy_(state["total"])


@pytest.mark.parametrize("kind", [Adding, Resetting, ResettingModule])
def test_code_that_spoils_a_tensor_read_in_place_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(handover, "_BUDGET", 4)
    with pytest.raises(UnsupportedValueError, match=r"changed the saved values of '.*total'"):
        carry(tmp_path / "a", {"it": kind(torch.ones(2))}, {"it": kind(torch.zeros(2))})
    carry(tmp_path / "b", {"it": Copying(torch.ones(2))}, {"it": (fresh := Copying(torch.zeros(2)))})
    assert fresh.total.tolist() == [1, 1]


def test_code_that_spoils_a_sharded_tensor_is_refused(tmp_path):
    def job(_):
        mesh = init_device_mesh("cpu", (2,))
        saved, fresh = (Resetting(distribute_tensor(torch.ones(4), mesh, [Shard(0)])) for _ in range(2))
        with pytest.raises(UnsupportedValueError, match="changed the saved values"):
            carry(tmp_path, {"it": saved}, {"it": fresh})

    run_ranks(2, job)


def test_a_linear_layer_may_have_a_whole_weight_of_one_dimension(tmp_path):
    saved, fresh = nn.Linear(3, 1), nn.Linear(3, 1)
    saved.weight, fresh.weight = nn.Parameter(torch.ones(3)), nn.Parameter(torch.zeros(3))
    carry(tmp_path, {"model": saved}, {"model": fresh})
    assert fresh.weight.tolist() == [1, 1, 1]


class Bundle(dict):
    def state_dict(self):
        return {name: self[name].state_dict() for name in ("model", "optimizer", "scheduler")}

    def load_state_dict(self, state):
        for name, each in state.items():
            self[name].load_state_dict(each)


def test_a_sharded_model_and_its_optimizer_resume_inside_one_object(tmp_path):
    def run():
        saved, fresh = build("fsdp2"), build("fsdp2")
        train(saved)
        carry(tmp_path, {"all": Bundle(saved)}, {"all": Bundle(fresh)})
        for state in (saved, fresh):
            seed_all(0)
            train(state)
        pairs = zip(saved["model"].parameters(), fresh["model"].parameters(), strict=True)
        return all(torch.equal(one.to_local(), other.to_local()) for one, other in pairs)

    assert all(on(2, run))
