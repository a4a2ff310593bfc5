"""Replicas under torch_xla.launch, and what each of them sees when something fails."""

import resource
import signal

import pytest
import torch
import torch.distributed as dist

import distckpt
from tests.xla import training
from tests.xla.training import STEPS, assert_same, build, contents, train, train_step

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module")
def uninterrupted(xla, tmp_path_factory):
    return [state for _, state in xla.replicas(4, train, tmp_path_factory.mktemp("plain"))]


@pytest.mark.parametrize("options", [{}, {"async_save": True}, {"format": "sharded"}], ids=str)
def test_four_replicas_resume_exactly(xla, tmp_path, uninterrupted, options):
    assert not torch.equal(uninterrupted[0]["seen"], uninterrupted[1]["seen"])
    assert_same(xla.replicas(4, train, tmp_path, save_at=2, **options), [(0, each) for each in uninterrupted])
    assert_same(xla.replicas(4, train, tmp_path, seed=1), [(2, each) for each in uninterrupted])


def test_replicas_make_one_full_checkpoint_that_one_device_loads(xla, tmp_path):
    (_, saved), *_ = xla.replicas(4, train, tmp_path, save_at=STEPS)
    (checkpoint,) = distckpt.list_checkpoints(tmp_path)
    assert (checkpoint.format, checkpoint.world_size) == ("full", 4)
    assert len(list(tmp_path.glob("*/optimizer/*.safetensors"))) == 1
    assert_same(xla.alone(train, 0, tmp_path, seed=1), (STEPS, saved))


def failure(call):
    with pytest.raises(distckpt.CheckpointError) as raised:
        call()
    return type(raised.value), str(raised.value)


def save_to_a_directory(rank, folder):
    state = build(0)
    train_step(state, 1, rank)
    weights = state["model"].head.state_dict()
    seen = failure(lambda: distckpt.save_file(weights, f"{folder}/results/TPU/"))
    distckpt.save_file(weights, f"{folder}/results/TPU/model.pt")
    return seen, {key: value.cpu() for key, value in weights.items()}


def test_a_directory_given_to_save_file_fails_alike_on_all_replicas(xla, tmp_path):
    failures, weights = zip(*xla.replicas(4, save_to_a_directory, tmp_path), strict=True)
    ((kind, message),) = set(failures)
    assert kind is distckpt.CheckpointPathError
    assert "results/TPU/" in message
    assert [path.name for path in (tmp_path / "results/TPU").iterdir()] == ["model.pt"]
    assert_same(dict(torch.load(tmp_path / "results/TPU/model.pt")), weights[3])


def overfill(rank, root):
    import torch_xla.core.xla_model as xm

    state = build(0) | {"table": torch.ones(100_000).to("xla")}
    with distckpt.CheckpointManager(root, state, timeout=30) as manager:
        train_step(state, 1, rank)
        manager.save(1)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        xm.rendezvous("all have read the limit")
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        train_step(state, 2, rank)
        seen = failure(lambda: manager.save(2))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        train_step(state, 3, rank)
        manager.save(3)
        return seen, [each.step for each in manager.checkpoints()], contents(state)


def test_a_failed_write_on_the_master_is_raised_on_all_replicas_and_the_next_save_works(xla, tmp_path):
    assert (
        signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    )  # so the limit gives an error, as a full disk does
    failures, steps, states = zip(*xla.replicas(4, overfill, tmp_path), strict=True)
    ((kind, message),) = set(failures)
    assert kind is distckpt.StorageError
    assert "rank 0" in message
    assert "too large" in message.lower()
    assert steps == ([1, 3],) * 4
    assert_same(training.read(tmp_path), states[0])


def disagree(rank, root):
    losses = {1: [0.0, 4.0, 4.0, 4.0], 2: [2.0, 2.0, 2.0, 2.0], 3: [9.0, 1.0, 1.0, 1.0]}
    with distckpt.CheckpointManager(root, build(0), keep_best=1, metric="loss", timeout=30) as manager:
        for step, by_rank in losses.items():
            manager.save(step, metrics={"loss": torch.tensor(by_rank[rank]).to("xla")})
        return manager.best().step, [(each.step, each.metrics["loss"]) for each in manager.checkpoints()]


def test_replicas_with_different_metrics_agree_on_the_best_step(xla, tmp_path):
    assert xla.replicas(4, disagree, tmp_path) == [(2, [(2, 2.0), (3, 3.0)])] * 4


def save_on_the_master_only(rank, root, done):
    import time

    manager = distckpt.CheckpointManager(root, build(0), timeout=2)
    if rank == 0:
        try:
            return failure(lambda: manager.save(1))
        finally:
            done.touch()
    while not done.exists():
        time.sleep(0.05)
    return None


def test_a_save_on_the_master_alone_times_out_and_names_the_others(xla, tmp_path):
    (kind, message), *_ = xla.replicas(2, save_on_the_master_only, tmp_path / "run", tmp_path / "done")
    assert kind is distckpt.RankTimeoutError
    assert "rank 1" in message.lower()


def train_as_a_process(rank, root, seed, save_at):
    assert dist.get_world_size() == 2
    return train(rank, root, seed=seed, save_at=save_at)


def test_processes_with_a_device_each_get_their_own_state_back(xla, tmp_path):
    first = xla.processes(2, train_as_a_process, tmp_path, 0, 2)
    assert distckpt.list_checkpoints(tmp_path)[0].world_size == 2
    assert_same(xla.processes(2, train_as_a_process, tmp_path, 1, None), [(2, each) for _, each in first])
