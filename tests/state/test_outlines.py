"""A save repeats the last one's work on each tensor only while the structure stands.

The oracle is a capture that remembers nothing.
"""

import random
import weakref
from functools import partial

import msgspec
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import distckpt
from distckpt import CheckpointManager, UnsupportedValueError
from distckpt.state.adapter import Capture, Context
from distckpt.state.registry import adapt
from tests.state.harness import build, on
from tests.support.models import train


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.rand(4, 4)) for _ in range(3))
        self.register_buffer("x", torch.rand(4, 4))
        self.register_buffer("y", torch.rand(4, 4))
        self.register_buffer("z", torch.rand(2, dtype=torch.complex64))
        self.register_buffer("left", (shared := torch.rand(8))[:4])
        self.register_buffer("right", shared[4:])


class Run:
    def __init__(self):
        self.model, self.loose = Model(), nn.Parameter(torch.rand(3))
        groups = [{"params": [self.model.a, self.model.b]}, {"params": [self.model.c, self.loose]}]
        self.optimizer = torch.optim.Adam(groups, torch.tensor(0.1), foreach=False)
        for each in (*self.model.parameters(), self.loose):
            each.grad = torch.ones_like(each)
        self.optimizer.step()
        self.state, self.outlines = {"model": self.model, "optimizer": self.optimizer}, {}
        self.first, self.second = (self.optimizer.state[each] for each in (self.model.a, self.model.b))
        self.groups = [group["params"] for group in self.optimizer.param_groups]


def captured(state, outlines=None):
    """All that a save gets, as two parts: the structure, and where the memory is."""
    adapters = adapt(state, Context(0, 1, False, outlines), rng=False)
    try:
        items = [each.capture() for each in adapters.values()]
    except UnsupportedValueError as error:
        return str(error), None
    structure = [
        (item.kind, msgspec.json.encode(item.fields), item.notes, list(item.tensors)) for item in items
    ]
    memory = []
    for shards in (shards for item in items for shards in item.tensors.values()):
        forms = [(at, data.shape, data.stride(), data.dtype, type(data)) for at, data in shards.pieces]
        structure.append(msgspec.structs.replace(shards, pieces=forms))
        memory += [(data.tolist(), data.is_conj(), data.is_neg()) for _, data in shards.pieces]
    return structure, memory


def check_noticed(state, outlines, change):
    before = captured(state, outlines)
    assert outlines.keys() == state.keys()
    change()
    expected = captured(state)
    assert expected != before
    assert captured(state, outlines) == expected and captured(state, outlines) == expected


def buffer_for(model, name):
    """In its place among the keys, which only the first buffer and the last parameter share."""
    data, rest = getattr(model, name).data, dict(model.named_buffers())
    for each in (name, *rest):
        delattr(model, each)
    for each, tensor in {name: data, **rest}.items():
        model.register_buffer(each, tensor)


def hook(model, edit):
    model.register_state_dict_post_hook(lambda _, state, *rest: edit(state) and None)


CHANGES = {
    "new memory": lambda r: setattr(r.model.a, "data", torch.rand(4, 4)),
    "a new tensor of the same form": lambda r: r.first.update(exp_avg=torch.rand(4, 4)),
    "two tensors change places": lambda r: r.first.update(
        exp_avg=r.first["exp_avg_sq"], exp_avg_sq=r.first["exp_avg"]
    ),
    "a shape": lambda r: setattr(r.model, "x", r.model.x.view(2, 8)),
    "a shape, in place": lambda r: r.model.x.resize_(3, 4),
    "a dtype": lambda r: setattr(r.model, "x", r.model.x.view(torch.int32)),
    "strides, in place": lambda r: r.model.x.t_(),
    "a parameter's strides": lambda r: setattr(r.model.a, "data", r.model.a.data.T),
    "a conjugation": lambda r: setattr(r.model, "z", r.model.z.conj()),
    "a negation": lambda r: setattr(r.model, "x", torch._neg_view(r.model.x)),
    "the meta device": lambda r: setattr(r.model, "x", r.model.x.to("meta")),
    "freed memory": lambda r: r.model.y.untyped_storage().resize_(0),
    "a sparse tensor": lambda r: setattr(r.model, "x", r.model.x.to_sparse()),
    "a tie": lambda r: setattr(r.model, "y", r.model.x),
    "a tie within one storage": lambda r: setattr(r.model, "right", r.model.left[:]),
    "a tie in the optimizer": lambda r: r.second.update(step=r.first["step"]),
    "a tie to an option": lambda r: r.optimizer.param_groups[0].update(lr=r.first["step"]),
    "a new key": lambda r: r.model.register_buffer("new", torch.rand(1)),
    "a key less": lambda r: setattr(r.model, "z", None),
    "a key's name": lambda r: hook(r.model, lambda state: state.update(other=state.pop("right"))),
    "the keys' order": lambda r: hook(r.model, lambda state: state.move_to_end("x")),
    "a value that is no tensor": lambda r: hook(r.model, lambda state: state.update(x=3)),
    "a buffer becomes computed": lambda r: hook(r.model, lambda state: state.update(x=state["x"].clone())),
    "a frozen parameter": lambda r: r.model.b.requires_grad_(False),
    "a parameter becomes a buffer": lambda r: buffer_for(r.model, "c"),
    "an option": lambda r: r.optimizer.param_groups[1].update(eps=1.0),
    "a new group": lambda r: r.optimizer.add_param_group({"params": [nn.Parameter(torch.rand(1))]}),
    "another group": lambda r: r.groups[1].insert(0, r.groups[0].pop()),
    "the parameters' order": lambda r: r.groups[0].reverse(),
    "a parameter that no module holds": lambda r: setattr(r.model, "b", nn.Parameter(torch.rand(4, 4))),
    "such a parameter's value": lambda r: setattr(r.loose, "data", torch.rand(3)),
    "a parameter's shape without its state's": lambda r: setattr(r.model.b, "data", torch.rand(16)),
    "new state": lambda r: r.first.update(extra=torch.rand(1)),
    "lost state": lambda r: r.second.clear(),
    "renamed state": lambda r: r.first.update(other=r.first.pop("exp_avg_sq")),
    "a number for state": lambda r: r.first.update(step=7),
    "another optimizer": lambda r: r.state.update(optimizer=torch.optim.SGD(r.model.parameters())),
    "items change places": lambda r: r.state.update(model=r.state["optimizer"], optimizer=r.state["model"]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_kind_of_change_is_noticed(change):
    run = Run()
    check_noticed(run.state, run.outlines, lambda: CHANGES[change](run))


def test_a_frozen_parameter_that_becomes_computed_is_noticed():
    model = Model().requires_grad_(False)
    check_noticed({"model": model}, {}, lambda: hook(model, lambda state: state.update(a=model.a.clone())))


def test_a_new_name_for_an_option_that_state_is_tied_to_is_noticed():
    run = Run()
    (options := run.optimizer.param_groups[1])["count"] = run.first["step"]
    check_noticed(run.state, run.outlines, lambda: options.update(steps=options.pop("count")))


def test_changes_in_any_order_are_noticed():
    rng = random.Random(0)
    for _ in range(25):
        run = Run()
        for change in rng.sample(sorted(CHANGES), 4):
            captured(run.state, run.outlines)
            try:
                CHANGES[change](run)
                expected = captured(run.state)
            except Exception:  # an earlier change has taken away what this one needs
                break
            assert captured(run.state, run.outlines) == expected, change


def test_keys_that_python_calls_equal_are_told_apart():
    run = Run()
    for key in (1, True, 1.0):
        run.first.clear()
        run.first[key] = torch.ones(1)
        assert captured(run.state, run.outlines) == captured(run.state)


def test_a_change_of_wrapper_mesh_or_placement_is_noticed():
    def job():
        model, mesh = Model(), init_device_mesh("cpu", (2,))
        state = {"model": model, "optimizer": (optimizer := torch.optim.Adam(model.parameters()))}
        optimizer.state[model.a]["exp_avg"], outlines = torch.rand(4, 4), {}
        check_noticed(state, outlines, lambda: state.update(model=DistributedDataParallel(model)))
        square = init_device_mesh("cpu", (2, 1))
        for where, placements in [
            (mesh, [Replicate()]),
            (mesh, [Shard(0)]),
            (mesh, [Shard(1)]),
            (square, [Replicate(), Shard(1)]),
            (type(mesh)("cpu", [1, 0]), [Shard(1)]),
            (mesh, [Shard(0)]),
        ]:
            spread = DTensor.from_local(torch.ones(4, 4), where, placements, run_check=False)
            check_noticed(state, outlines, partial(setattr, model, "x", spread))
        # Neither of these changes rank 0's shard.
        shard = torch.ones(4 - mesh.get_rank(), 4)
        uneven = DTensor.from_local(shard, mesh, [Shard(0)], run_check=False, shape=(7, 4), stride=(4, 1))
        check_noticed(state, outlines, partial(setattr, model, "x", uneven))
        model.x, summed = (DTensor.from_local(shard, mesh, [each]) for each in (Replicate(), Partial()))
        check_noticed(state, outlines, partial(setattr, model, "x", summed))

    on(2, job)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_manager_goes_through_each_tensor_only_when_it_has_to(tmp_path, strategy):
    def job():
        def encode(self, value, path, locate, real=Capture.encode):
            paths.append(path)
            return real(self, value, path, locate)

        state, paths, counts, Capture.encode = build(strategy), [], [], encode
        with CheckpointManager(tmp_path, state) as manager:
            for step in range(3):
                paths.clear()
                manager.save(step)
                counts.append(sum("weight" in path for path in paths))
                train(state)
        outlines = {}
        assert captured(state, outlines) == captured(state, outlines) == captured(state)
        return counts

    for first, with_moments, steady in on(2, job):
        assert first > with_moments > steady == 0


def test_what_is_remembered_keeps_no_memory_alive(tmp_path):
    model = nn.Linear(2, 2)
    with CheckpointManager(tmp_path, {"model": model}) as manager:
        for step in (1, 2):
            manager.save(step)
        old = weakref.ref(model.weight.untyped_storage())
        model.double()
        assert old() is None
        manager.save(3)
    assert torch.equal(distckpt.read(tmp_path)["model"]["weight"], model.weight)
