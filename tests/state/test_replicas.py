"""Copies that a wrapper should keep equal are compared, and those that differ return to their ranks."""

import logging
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
    PostLocalSGDState,
    post_localSGD_hook,
)
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import distckpt
from distckpt import CheckpointManager, Replicated
from distckpt.checkpoint import describe_size
from distckpt.cli import main
from distckpt.comm.exchange import Leader
from distckpt.saving.staging import Stage
from tests.state.harness import FORMATS, build, check_resume, load, on, save
from tests.support.models import assert_same, train, whole, wrap


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def memory(state):
    """This rank's parameters and optimizer state, as they lie in its memory."""
    optimizer = state["optimizer"]
    tensors = [*state["model"].parameters(), *(t for own in optimizer.state.values() for t in own.values())]
    return [(t.to_local() if isinstance(t, DTensor) else t).detach() for t in tensors if t.ndim]


def drift(state):
    for tensor in memory(state):
        tensor.mul_(1 + dist.get_rank() / 8)


def layers(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(50, 50, bias=False) for _ in range(4)))


@pytest.mark.parametrize(("before", "format", "async_save"), [(4, "full", True), (5, "sharded", False)])
def test_local_sgd_resumes_exactly(tmp_path, before, format, async_save):
    def optimizer(model):
        model.register_comm_hook(PostLocalSGDState(None, dist.new_subgroups(1)[0], 0), post_localSGD_hook)
        return PostLocalSGDOptimizer(torch.optim.SGD(model.parameters(), 0.05, 0.9), PeriodicModelAverager(3))

    def make(seed):
        return {
            key: item for key, item in build("ddp", seed, optimizer=optimizer).items() if key != "scheduler"
        }

    def step(state):
        return train({**state, "scheduler": type("Idle", (), {"step": staticmethod(lambda: None)})})

    check_resume(tmp_path, 2, make, step=step, before=before, after=3, format=format, async_save=async_save)


@pytest.mark.parametrize(
    ("strategy", "ranks", "format"),
    [("ddp", 3, "sharded"), ("hsdp", 4, "full"), ("hsdp", 4, "sharded"), ("fsdp1-hybrid", 4, "sharded")],
)
def test_each_rank_gets_its_own_and_all_else_the_first_replicas(tmp_path, caplog, strategy, ranks, format):
    def run():
        state = build(strategy)
        train(state)
        with CheckpointManager(tmp_path, state, format=format, async_save=True) as manager:
            manager.save(1)
            manager.wait()
            assert said(caplog) == []
            drift(state)
            manager.save(2)
            manager.save(3)
        fresh = build(strategy, seed=7)
        load(tmp_path, fresh)
        assert_same(memory(fresh), memory(state))
        assert len(said(caplog)) == (dist.get_rank() == 0)

        other = build("fsdp2", seed=7)
        load(tmp_path, other, only=["model", "optimizer"])
        assert any("first replica" in text for text in said(caplog)) == (dist.get_rank() == 0)
        return whole(state), whole(other)

    first, resharded = on(ranks, run)[0]
    assert_same([resharded["model"], resharded["optimizer"]], [first["model"], first["optimizer"]])
    assert_same(dict(distckpt.read(tmp_path, only=["model"])["model"]), first["model"])
    alone = build(seed=7)
    load(tmp_path, alone, only=["model"])
    assert_same(whole(alone)["model"], first["model"])
    assert ["first replica" in text for text in said(caplog)] == [True, True]


def test_an_export_says_whose_weights_it_has(tmp_path, capsys):
    def run():
        model = DistributedDataParallel(layers())
        model.module[1].weight.data += dist.get_rank()
        save(tmp_path / "run", {"model": model})

    on(2, run)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "model.pt")]) == 0
    assert "first replica" in " ".join("".join(capsys.readouterr()).split())
    assert_same(dict(torch.load(tmp_path / "model.pt")), dict(layers().state_dict()))


def test_only_what_differs_is_copied_and_stored_again_and_no_exchange_is_added(tmp_path, caplog):
    def run():
        copied, exchanges, copy, answer = [], [], Stage.copy, Leader.answer
        Stage.copy = lambda self, tensors: copied.extend(tensors) or copy(self, tensors)
        Leader.answer = lambda *arguments, **options: exchanges.append(1) or answer(*arguments, **options)

        def costs(model, changes):
            found = []
            root = tmp_path / type(model).__name__
            with CheckpointManager(root, {"model": model}, format="sharded", async_save=True) as manager:
                manager.save(0)
                for step, change in enumerate(changes, 1):
                    manager.wait()
                    change()
                    copied.clear(), exchanges.clear()
                    manager.save(step)
                    size = manager.wait().size_bytes
                    found.append((sum(each.shape == (50, 50) for each in copied), len(exchanges), size))
            return found

        model = DistributedDataParallel(layers())
        corner = model.module[2].weight.data[-1, -1:].zero_()
        changes = [corner.zero_, corner.neg_ if dist.get_rank() else corner.zero_, corner.zero_]
        return costs(model, changes), costs(layers(), changes[:1])[0][1], said(caplog)

    (costs, unwrapped, (warning,)), (other_costs, _, silence) = on(2, run)
    copies, exchanges, sizes = zip(*costs, strict=True)
    assert [own + other[0] for own, other in zip(copies, other_costs, strict=True)] == [4, 5, 4]
    assert exchanges == (unwrapped,) * 3
    assert [round((size - sizes[0]) / 10_000) for size in sizes] == [0, 1, 0]
    assert "model/2.weight." in warning and f"adds {describe_size(10_000)} " in warning and silence == []


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("placements", [[Replicate(), Replicate()], [Shard(1), Replicate()]], ids=str)
def test_one_rank_alone_may_differ_in_a_replicated_dtensor(tmp_path, placements, format):
    def run():
        mesh = init_device_mesh("cpu", (2, 2))
        local = torch.full((3, 2), float("nan"))
        local.view(torch.int32)[1, 1] += dist.get_rank() == 3
        save(tmp_path, {"x": {"w": DTensor.from_local(local, mesh, placements)}}, format=format)
        fresh = DTensor.from_local(torch.zeros(3, 2), mesh, placements)
        load(tmp_path, {"x": {"w": fresh}})
        assert_same(fresh.to_local(), local)

    on(4, run)


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), ("hsdp", 4), ("fsdp1-hybrid", 4)])
def test_replicated_saves_the_first_replica_alone_without_a_word(tmp_path, caplog, strategy, ranks):
    def run():
        state, fresh = build(strategy), build(strategy, seed=7)
        train(state)
        drift(state)
        marked = {name: Replicated(state[name]) for name in ("model", "optimizer")}
        save(tmp_path, marked, format="sharded")
        load(tmp_path, fresh, only=list(marked))
        assert said(caplog) == []
        return [[each.clone() for each in memory(which)] for which in (state, fresh)]

    results = on(ranks, run)
    for rank, (_, loaded) in enumerate(results):
        assert_same(loaded, results[rank % (ranks // 2)][0])


def test_replicas_are_compared_within_each_pipeline_stage(tmp_path):
    def run():
        rank = dist.get_rank()
        make = partial(wrap, strategy="ddp", process_group=dist.new_subgroups(2)[0])
        model, fresh = make(layers(rank // 2)), make(layers(7))
        model.module[0].weight.data += rank == 3
        save(tmp_path, {"stage": model})
        load(tmp_path, {"stage": fresh})
        assert_same(fresh.state_dict(), model.state_dict())

    on(4, run)


@pytest.mark.parametrize("name", ["file.pt", "file.safetensors"])
def test_save_file_warns_of_replicas_that_differ_and_writes_the_first(tmp_path, caplog, name):
    def rank_main():
        mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
        tensors = {key: DTensor.from_local(torch.zeros(2), mesh, [Replicate()]) for key in ("bias", "weight")}
        distckpt.save_file(tensors, tmp_path / name)
        assert said(caplog) == []
        tensors["weight"].to_local().add_(1 + rank)
        distckpt.save_file(tensors, tmp_path / name)
        return said(caplog)

    (warning,), others = on(2, rank_main)
    assert "weight" in warning and "bias" not in warning and others == []
    written = (torch.load if name == "file.pt" else load_file)(tmp_path / name)
    assert written["weight"].tolist() == [1, 1]
