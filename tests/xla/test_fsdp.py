"""XlaFullyShardedDataParallel. It cannot train on the CPU backend, so steps use made-up gradients."""

import pytest
import torch

import distckpt
from tests.support.ranks import run_alone
from tests.xla import training
from tests.xla.training import assert_same

pytestmark = pytest.mark.xla

WRAPPINGS = [{}, {"flatten_parameters": True}, {"shard_param_on_dim_0": True}]


def wrap(seed, options):
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    model = training.network(seed, "xla")
    model.head = XlaFullyShardedDataParallel(model.head, **options)
    model = XlaFullyShardedDataParallel(model, **options)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 1e-2)}


def step(state):
    """Elementwise, so that shards and whole parameters take the same step. Padding gets no gradient."""
    for parameter in state["model"].parameters():
        parameter.grad = parameter.detach() * 2
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def shards(state):
    import torch_xla

    torch_xla.sync()
    weights = {key: value.cpu() for key, value in state["model"].state_dict().items()}
    moments = [{key: value.cpu() for key, value in own.items()} for own in state["optimizer"].state.values()]
    return weights, moments


def save_and_go_on(rank, root, options):
    state = wrap(0, options)
    step(state)
    with distckpt.CheckpointManager(root, state, timeout=30) as manager:
        manager.save(1)
    saved = shards(state)[0], state["model"].get_shard_metadata()
    step(state)
    return saved, shards(state)


def resume_and_go_on(rank, root, options):
    state = wrap(1, options)
    distckpt.load(root, state, timeout=30)
    step(state)
    return shards(state)


def consolidate(saved):
    from torch_xla.distributed.fsdp import consolidate_sharded_state_dicts

    return dict(consolidate_sharded_state_dicts([weights for weights, _ in saved], saved[0][1]))


@pytest.mark.parametrize("options", WRAPPINGS, ids=str)
def test_shards_resume_exactly_and_read_as_whole_tensors_under_their_own_names(xla, tmp_path, options):
    saved, expected = zip(*xla.replicas(4, save_and_go_on, tmp_path, options), strict=True)
    assert distckpt.list_checkpoints(tmp_path)[0].format == "sharded"
    assert_same(xla.replicas(4, resume_and_go_on, tmp_path, options), list(expected))

    whole = xla.alone(consolidate, saved)
    assert_same(distckpt.read(tmp_path)["model"], whole | {"second.weight": whole["first.weight"]})
    plain = training.build(0, "cpu")
    step(plain)
    torch.testing.assert_close(run_alone(training.load_on_cpu, tmp_path), training.contents(plain))


def load_and_save(rank, source, root, options):
    state = wrap(1, options)
    distckpt.load(source, state, timeout=30)
    with distckpt.CheckpointManager(root, state, format="full", timeout=30) as manager:
        manager.save(2)


def test_a_plain_checkpoint_passes_through_three_replicas_unchanged(xla, tmp_path):
    saved = run_alone(training.save_from_cpu, tmp_path / "plain")
    xla.replicas(3, load_and_save, tmp_path / "plain", tmp_path / "again", {"flatten_parameters": True})
    assert_same(training.read(tmp_path / "again"), saved)


def evaluate_around_a_load(root):
    state = wrap(1, {})
    model, inputs = state["model"].eval(), training.batch(0, 0, "xla")
    with torch.no_grad():
        model(inputs)
        distckpt.load(root, state)
        return model(inputs).cpu()


def test_parameters_gathered_before_a_load_are_not_used_after_it(xla, tmp_path):
    run_alone(training.save_from_cpu, tmp_path)
    plain = training.network(2).eval()
    plain.load_state_dict(distckpt.read(tmp_path)["model"])
    torch.testing.assert_close(
        xla.alone(evaluate_around_a_load, tmp_path), plain(training.batch(0, 0, "cpu"))
    )
