"""SPMD and FSDPv2: one process drives several devices."""

import pytest
import torch

import distckpt
from tests.support.ranks import run_alone
from tests.xla import training
from tests.xla.training import STEPS, assert_same, build, contents, train, train_step

pytestmark = pytest.mark.xla


@pytest.mark.parametrize(("layout", "async_save"), [("fsdp", False), ((2, 2), True)])
def test_sharded_training_resumes_exactly(xla, tmp_path, layout, async_save):
    _, expected = xla.spmd(4, train, 0, tmp_path / "plain", layout=layout)
    root = tmp_path / "run"
    assert_same(xla.spmd(4, train, 0, root, layout=layout, save_at=2, async_save=async_save), (0, expected))
    assert distckpt.list_checkpoints(root)[0].format == "sharded"
    assert_same(xla.spmd(4, train, 0, root, layout=layout, seed=1), (2, expected))


def bias_shardings(root, layout, save):
    import torch_xla

    state = build(0, layout=layout)
    with distckpt.CheckpointManager(root, state) as manager:
        if save:
            train_step(state, 1)
            manager.save(1)
        else:
            manager.load()
    bias = state["model"].first.bias
    tensors = (bias, state["optimizer"].state[bias]["exp_avg"])
    return [torch_xla._XLAC._get_xla_sharding_spec(each) for each in tensors]


def test_a_sharding_that_the_compiler_chose_returns_only_to_the_same_layout(xla, tmp_path):
    chosen = xla.spmd(4, bias_shardings, tmp_path, (2, 2), True)
    assert all("devices" in each for each in chosen)
    assert xla.spmd(4, bias_shardings, tmp_path, (2, 2), False) == chosen
    assert not any("devices" in each for each in xla.spmd(4, bias_shardings, tmp_path, (4, 1), False))


def load_sharded(root, layout):
    import torch_xla

    state = build(1, layout=layout)
    sharding = torch_xla._XLAC._get_xla_sharding_spec
    before = {each: sharding(each) for each in state["model"].parameters() if "devices" in sharding(each)}
    distckpt.load(root, state)
    assert before
    for parameter, spec in before.items():
        assert sharding(parameter) == sharding(state["optimizer"].state[parameter]["exp_avg"]) == spec
    return contents(state)


@pytest.mark.parametrize("form", ["sharded", "full"])
def test_a_checkpoint_loads_on_other_meshes_and_on_the_cpu(xla, tmp_path, form):
    _, saved = xla.spmd(4, train, 0, tmp_path, layout="fsdp", save_at=STEPS, format=form)
    assert_same(training.read(tmp_path), saved)
    assert_same(xla.spmd(2, load_sharded, tmp_path, "fsdp"), saved)
    assert_same(xla.spmd(6, load_sharded, tmp_path, (3, 2)), saved)
    assert_same(run_alone(training.load_on_cpu, tmp_path), saved)


def test_a_checkpoint_from_the_cpu_is_sharded_as_it_loads(xla, tmp_path):
    saved = run_alone(training.save_from_cpu, tmp_path)
    assert_same(xla.spmd(4, load_sharded, tmp_path, (2, 2)), saved)


def save_a_file(path):
    state = build(0, layout=(2, 2))
    train_step(state, 1)
    distckpt.save_file(state["model"].state_dict(), path)
    return {key: value.cpu() for key, value in state["model"].state_dict().items()}


def test_save_file_gathers_the_shards(xla, tmp_path):
    weights = xla.spmd(4, save_a_file, tmp_path / "weights.pt")
    assert_same(dict(torch.load(tmp_path / "weights.pt")), weights)


def roll_back_an_annotated_tensor(root):
    from torch_xla.distributed import spmd

    table = spmd.mark_sharding(torch.arange(10.0).to("xla"), spmd.Mesh([0, 1, 2, 3], (4,)), (0,))
    with distckpt.CheckpointManager(root, {"table": table}) as manager:
        manager.save(1)
        table.global_tensor.mul_(3)
        manager.load()
    return table.global_tensor.cpu()


def test_what_mark_sharding_returns_can_be_an_item(xla, tmp_path):
    assert_same(xla.spmd(4, roll_back_an_annotated_tensor, tmp_path), torch.arange(10.0))


def host(rank, root, seed, save_at):
    import torch_xla.runtime as xr

    xr.use_spmd()
    return train(0, root, layout="fsdp", seed=seed, save_at=save_at)


def test_hosts_are_ranks(xla, tmp_path):
    # The CPU backend cannot span processes, so each of these hosts has a whole mesh of its own.
    first = xla.processes(2, host, tmp_path, 0, 2, devices=2)
    (checkpoint,) = distckpt.list_checkpoints(tmp_path)
    assert (checkpoint.format, checkpoint.world_size) == ("sharded", 2)
    assert_same(xla.processes(2, host, tmp_path, 1, None, devices=2), [(2, each) for _, each in first])
