"""Dicts, tensors, generators and stateful objects; whose they are; and what is refused."""

import logging
import random
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial
from torch.testing._internal.logging_tensor import LoggingTensor

import distckpt
from distckpt import CheckpointManager, PerRank, Replicated, StateMismatchError, UnsupportedValueError
from tests.state.harness import FORMATS, build, check_resume, load, on, save
from tests.support.models import Net, assert_same, seed_all, train, whole


def test_a_dict_is_restored_in_place_to_what_was_saved(tmp_path):
    saved = {"losses": [3.0, 2.5], "best": {"step": 4}, "seen": torch.arange(5), "w": torch.rand(2), 1: "a"}
    saved |= {"1": torch.rand(1), "a.b": torch.rand(1), "a": {"b": torch.rand(1)}, "array": np.arange(3)}
    save(tmp_path, {"progress": saved})
    losses, best, weight = [], {"old": 1}, torch.zeros(2)
    fresh = defaultdict(lambda: 0, losses=losses, best=best, seen=torch.arange(0), w=weight, gone=True)
    load(tmp_path, {"progress": fresh})
    assert_same(dict(fresh), saved)
    assert list(fresh) == list(saved)
    assert fresh["losses"] is losses and fresh["best"] is best and fresh["w"] is weight


def test_what_is_one_object_when_fresh_may_have_parted_by_the_save(tmp_path):
    def make():
        model, zero = Net(), torch.zeros(2)
        notes = {"low": zero, "high": zero, **dict.fromkeys("ab", []), "best": model.state_dict()}  # noqa: RUF024
        return {"notes": notes, "model": model}

    state, fresh = make(), make()
    state["notes"].update(low=torch.rand(2), high=torch.rand(2), a=[1], b=[2], best=Net().state_dict())
    save(tmp_path, state)
    load(tmp_path, fresh)
    assert_same(whole(fresh), whole(state))


def test_a_tensor_and_a_generator_are_restored_in_place(tmp_path):
    state = {"scale": torch.rand(3, requires_grad=True), "noise": torch.Generator().manual_seed(3)}
    save(tmp_path, state)
    fresh = {"scale": torch.zeros(3, requires_grad=True), "noise": torch.Generator()}
    load(tmp_path, fresh)
    assert_same(whole(fresh), whole(state))


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        (torch.rand(3), torch.rand(4)),
        (torch.rand(3), torch.Generator()),
        (torch.rand(3), {}),
        (torch.rand(3), nn.Linear(1, 1)),
        ({"a": 1}, torch.rand(3)),
        ({"a": 1}, torch.optim.SGD([nn.Parameter(torch.rand(1))])),
        ({"w": torch.rand(3)}, {"w": nn.Parameter(torch.rand(4))}),
        ({}, {"w": nn.Parameter(torch.rand(4))}),
    ],
)
def test_an_item_that_cannot_take_what_was_saved_is_a_mismatch(tmp_path, saved, fresh):
    save(tmp_path, {"item": saved})
    with pytest.raises(StateMismatchError, match="item"):
        load(tmp_path, {"item": fresh})


class Average:
    """An EMA of a model's parameters, which if `lazy` has no tensors before its first update."""

    def __init__(self, model, lazy):
        self.model = model
        self.shadow = {} if lazy else {name: torch.zeros_like(p) for name, p in model.named_parameters()}

    @torch.no_grad()
    def update(self):
        for name, parameter in self.model.named_parameters():
            self.shadow.setdefault(name, parameter.clone()).lerp_(parameter, 0.1)

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


@pytest.mark.parametrize("lazy", [False, True])
def test_an_object_that_holds_dtensors_resumes_and_resizes(tmp_path, lazy):
    def make(seed):
        state = build("fsdp2", seed)
        return state | {"ema": Average(state["model"], lazy)}

    def step(state):
        train(state)
        state["ema"].update()

    def resized():
        load(tmp_path, state := make(7))
        assert_same(whole(state)["ema"], distckpt.read(tmp_path)["ema"])
        step(state)

    check_resume(tmp_path, 2, make, step=step)
    on(3, resized)


@pytest.mark.parametrize("format", FORMATS)
def test_state_that_differs_returns_to_its_own_rank(tmp_path, format):
    def make(seed):
        rank = dist.get_rank()
        seed_all(seed + rank)
        own = {"rank": rank + seed, f"only{rank}": torch.rand(rank + 1), "same key": torch.rand(rank + 2)}
        return {"own": own, "unwrapped": Net(), "ddp": nn.parallel.DistributedDataParallel(nn.BatchNorm1d(3))}

    def run():
        state, fresh = make(0), make(7)
        state["ddp"](torch.rand(4, 3))
        save(tmp_path, state, format=format)
        load(tmp_path, fresh)
        assert_same(whole(fresh), whole(state))
        return whole(state)

    first, second = on(2, run)
    assert not torch.equal(first["ddp"]["running_mean"], second["ddp"]["running_mean"])
    assert_same(distckpt.read(tmp_path, only=list(first)), first)


@pytest.mark.parametrize("ranks", [1, 3])
def test_per_rank_state_follows_on_resize(tmp_path, ranks, caplog):
    def write():
        rank = dist.get_rank()
        state = {"own": {"rank": rank}, "marked": PerRank({"n": 1}), "first": Replicated({"rank": rank + 5})}
        save(tmp_path, state | {"equal": {"n": 2}})

    def read():
        state = {"own": {}, "marked": {}, "first": {}, "equal": {}}
        for name in ("own", "marked"):
            with pytest.raises(StateMismatchError, match=f"(?s){name}.*on_resize"):
                load(tmp_path, state, only=[name, "equal"])
        assert not any(state.values())
        with caplog.at_level(logging.WARNING, "distckpt"):
            load(tmp_path, state, on_resize="reset")
        assert state == {"own": {}, "marked": {}, "first": {"rank": 5}, "equal": {"n": 2}}
        return caplog.text

    on(2, write)
    assert "marked" in on(ranks, read)[0]


@pytest.mark.parametrize("mark", [PerRank, Replicated])
@pytest.mark.parametrize("strategy", ["fsdp1-orig", "fsdp2"])
def test_marks_leave_sharded_tensors_sharded(tmp_path, mark, strategy):
    def run():
        state, fresh = build(strategy), build(strategy, 7)
        train(state)
        save(tmp_path, {name: mark(item) for name, item in state.items()})
        load(tmp_path, {name: mark(item) for name, item in fresh.items()})
        return whole(state), whole(fresh)

    results = on(2, run)
    for rank, (_, loaded) in enumerate(results):
        assert_same(loaded, results[rank if mark is PerRank else 0][0])


def test_a_sharded_tensor_and_a_pending_collective_return(tmp_path):
    def run():
        spec = ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        saved = {
            "table": sharded_tensor.rand(spec, 5, 3),
            "sum": all_reduce(torch.ones(2), "sum", dist.group.WORLD),
        }
        save(tmp_path, {"notes": saved})
        table = sharded_tensor.rand(spec, 5, 3)
        load(tmp_path, {"notes": (fresh := {"table": table})})
        assert_same(table.local_tensor(), saved["table"].local_tensor())
        assert fresh["sum"].tolist() == [2, 2]

    on(2, run)


def draws():
    return random.random(), random.gauss(0, 1), np.random.randn(), torch.rand(()).item()


def test_old_ranks_keep_their_rng_and_new_ones_get_distinct_fixed_seeds(tmp_path):
    def write():
        seed_all(dist.get_rank())
        draws()  # leaves a second Gaussian waiting in Python's and NumPy's state
        save(tmp_path, {"progress": {}})
        return draws()

    def read(seed):
        seed_all(seed)
        load(tmp_path, {"progress": {}})
        return draws()

    saved, grown = on(2, write), on(4, partial(read, 7))
    assert grown[:2] == saved
    assert all(len(set(column)) == 4 for column in zip(*grown, strict=True))
    assert on(3, partial(read, 8)) == grown[:3]


def freed():
    whole_tensor = torch.rand(8)
    view = whole_tensor[2:6]
    whole_tensor.untyped_storage().resize_(0)
    return view


def too_small():
    tensor = torch.rand(4, 4).t()[1:]
    tensor.untyped_storage().resize_(60)
    return tensor


def quantized():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.quantize_per_tensor(torch.rand(2), 0.1, 0, torch.quint4x2)


def nested(layout):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nested.nested_tensor([torch.rand(2), torch.rand(3)], layout=layout)


UNSAVABLE = {
    "freed": freed,
    "too_small": too_small,
    "meta": lambda: torch.empty(2, device="meta"),
    "quantized": quantized,
    "nested": partial(nested, torch.strided),
    "jagged": partial(nested, torch.jagged),
    "lazy": nn.UninitializedBuffer,
    "subclass": lambda: LoggingTensor(torch.rand(2)),
    "object": object,
}


def test_what_could_not_be_loaded_is_refused_at_save_by_key_on_all_ranks(tmp_path):
    def run():
        summands = DTensor.from_local(torch.rand(2), init_device_mesh("cpu", (2,)), [Partial()])
        model, notes = nn.Linear(2, 2), {}
        with CheckpointManager(tmp_path, {"model": model, "notes": notes}) as manager:
            for name, make in (UNSAVABLE | {"partial": lambda: summands}).items():
                notes["deep"] = [{name: make()}] if dist.get_rank() == 1 else []
                with pytest.raises(UnsupportedValueError, match=rf"(?s)notes.*deep\W+0\W+{name}"):
                    manager.save(1)
            notes.clear()
            model.register_buffer("stale", freed() if dist.get_rank() == 1 else torch.rand(4))
            with pytest.raises(UnsupportedValueError, match=r"(?s)model.*stale.*freed"):
                manager.save(1)
            assert manager.checkpoints() == []
            model.stale = torch.rand(4)
            manager.save(1)

    on(2, run)


@pytest.mark.parametrize(
    ("state", "remedy"),
    [
        ({"step": 3}, "Keep it in a dict"),
        ({"step": PerRank(3)}, "Keep it in a dict"),
        ({"losses": [1.0]}, "Keep it in a dict"),
        ({"models": [Net(), Net()]}, "a name of its own"),
        ({"scheduler": None}, "Leave it out"),
        ({"model": Net}, "instance"),
        ({"optimizer": torch.optim.SGD(Net().parameters()).state_dict()}, "the optimizer itself"),
        ({"twice": PerRank(Replicated({}))}, "marked twice"),
        ({"loader": torch.utils.data.DataLoader([1])}, "ResumableLoader"),
        (Net(), "Pass a dict"),
    ],
)
def test_an_item_that_cannot_be_restored_is_refused_with_the_remedy(tmp_path, state, remedy):
    with pytest.raises(UnsupportedValueError, match=remedy):
        CheckpointManager(tmp_path, state)


@pytest.mark.parametrize("name", ["scheduler", "scaler"])
def test_what_read_gives_can_be_saved_again_with_a_warning_if_it_looks_stale(tmp_path, name):
    train(state := build() | {"scaler": torch.amp.GradScaler("cpu")})
    save(tmp_path / "first", state)
    found = distckpt.read(tmp_path / "first", only=["model", "optimizer", name])
    with pytest.warns(UserWarning, match=f"Pass the {name} itself"):
        save(tmp_path / "second", found)
    assert_same(distckpt.read(tmp_path / "second", only=list(found)), found)


@pytest.mark.parametrize(
    "name",
    ["", "..", ".hidden", "a/b", "a\\b", "a:b", "a\n", "end.", "x.JSON", "RNG", "nul", "MODEL", "é" * 65, 3],
)
def test_a_name_that_is_no_folder_name_everywhere_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="item name"):
        CheckpointManager(tmp_path, {"model": {}, name: {}})


def test_names_as_people_write_them_work(tmp_path):
    names = ["lr scheduler", "model.ema", "模型", "opt-G_1", "50%[a]"]
    save(tmp_path, {name: {"w": torch.ones(1) * index} for index, name in enumerate(names)})
    found = distckpt.read(tmp_path)
    assert [found[name]["w"].item() for name in names] == list(range(5))
