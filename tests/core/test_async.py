import errno
import logging
import subprocess
import sys
import threading
import time

import pytest
import torch

import distckpt
from distckpt import CheckpointManager, StorageError
from distckpt.saving.staging import Stage, pack
from tests.core.helpers import fails, names, raiser, steps
from tests.core.test_coordination import on_data_writes
from tests.support.models import assert_same, build, train, whole
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("format", ["full", "sharded"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_checkpoint_holds_the_values_at_its_call_while_training_goes_on(tmp_path, strategy, format):
    def rank_main(rank):
        state, gate = build(strategy), threading.Event()
        on_data_writes(pytest.MonkeyPatch(), tmp_path, gate.wait)
        train(state)
        with CheckpointManager(tmp_path, state, format=format, async_save=True) as manager:
            expected, started = whole(state), manager.save(1, {"loss": 0.5})
            losses = train(state, 2)
            assert (started.committed, started.format, started.metrics) == (False, format, {"loss": 0.5})
            assert manager.checkpoints() == distckpt.list_checkpoints(tmp_path) == []
            torch.distributed.barrier()
            gate.set()
            committed = manager.wait()
            assert committed.committed and committed.path == started.path and manager.latest() == committed
            assert manager.resume() == 1
        assert_same(whole(state), expected)
        assert train(state, 2) == losses

    run_ranks(2, rank_main)


@pytest.mark.parametrize("format", ["full", "sharded"])
def test_thirty_saves_beside_ddp_each_hold_their_own_step(tmp_path, format):
    def rank_main(rank):
        state, history = build("ddp"), []
        with CheckpointManager(tmp_path, state, format=format, async_save=True) as manager:
            for step in range(1, 31):
                train(state)
                manager.save(step)
                assert steps(manager.checkpoints()) == list(range(1, step))  # one in flight at a time
                history.append(whole(state)["model"])
        return history

    history = run_ranks(2, rank_main)[0]
    for checkpoint, expected in zip(distckpt.list_checkpoints(tmp_path), history, strict=True):
        assert_same(distckpt.read(checkpoint.path, only=["model"])["model"], expected)


@pytest.mark.parametrize("call", ["save", "maybe_save", "wait", "resume", "close"])
def test_a_background_error_is_logged_at_once_and_raised_on_all_ranks_by_the_next_call(
    tmp_path, caplog, call
):
    def rank_main(rank):
        manager = CheckpointManager(tmp_path, build("fsdp2"), async_save=True)
        with pytest.MonkeyPatch.context() as patch:
            if rank == 1:
                on_data_writes(patch, tmp_path, raiser(OSError(errno.ENOSPC, "No space left on device")))
            manager.save(1)
            while not any(record.levelno == logging.ERROR for record in caplog.records):
                time.sleep(0.01)
        for thread in threading.enumerate():
            if thread.name == "distckpt-save":
                thread.join()
        with fails(StorageError) as failure:
            getattr(manager, call)(*[2] * call.endswith("save"))
        assert failure.message.startswith("rank 1 could not write") and failure.message in caplog.text
        if call != "close":
            manager.save(3)
            manager.close()

    run_ranks(2, rank_main)
    assert names(tmp_path) == ([] if call == "close" else ["step-00000003"])


def test_a_load_waits_for_the_write(tmp_path, monkeypatch):
    on_data_writes(monkeypatch, tmp_path, lambda: time.sleep(0.1))
    with CheckpointManager(tmp_path, build(), async_save=True) as manager:
        manager.save(1)
        assert manager.resume() == 1
        manager.save(2)
        assert manager.load().step == 2


def test_an_exception_in_training_does_not_cost_the_save_in_flight(tmp_path):
    def rank_main(rank):
        gate = threading.Event()
        on_data_writes(pytest.MonkeyPatch(), tmp_path, gate.wait)
        with (
            pytest.raises(ZeroDivisionError),
            CheckpointManager(tmp_path, build("fsdp2"), async_save=True) as manager,
        ):
            manager.save(1)
            raise ZeroDivisionError
        gate.set()

    run_ranks(2, rank_main, launcher=True)
    assert steps(distckpt.list_checkpoints(tmp_path)) == [1]


@pytest.mark.slow
def test_a_normal_exit_waits_for_the_write(tmp_path):
    script = """
import os, sys, time, torch, distckpt
fsync = os.fsync
os.fsync = lambda descriptor: (time.sleep(0.1), fsync(descriptor))
distckpt.CheckpointManager(sys.argv[1], {"x": {"w": torch.ones(3)}}, async_save=True).save(1)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert distckpt.read(tmp_path)["x"]["w"].tolist() == [1, 1, 1]


def test_replicas_copy_only_their_share(tmp_path):
    def rank_main(rank):
        copied, copy = [], Stage.copy
        Stage.copy = lambda self, tensors: (
            copied.extend(each.nbytes for each in tensors) or copy(self, tensors)
        )
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Sequential(*(torch.nn.Linear(500, 500) for _ in "abcd"))
        )
        with CheckpointManager(tmp_path, {"model": model}, format="sharded", async_save=True) as manager:
            manager.save(1)
        return round(sum(copied) / 1e6)

    assert run_ranks(2, rank_main) == [2, 2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_host_buffer_is_reused_until_the_state_changes_shape(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    stage = Stage()

    def staged(*tensors):
        copies = stage.copy([tensor.to(device) for tensor in tensors])
        for copy, tensor in zip(copies, tensors, strict=True):
            assert_same(copy, tensor)
            assert device == "cpu" or copy.is_pinned() or not tensor.numel()
        return [copy.data_ptr() for copy in copies]

    def state():
        return torch.rand(3, 5).t(), torch.rand(1) > 0.5, torch.rand(()).double(), torch.empty(0, 2)

    assert staged(*state()) == staged(*state())
    assert len(staged(*state(), torch.rand(1000))) == 5


def test_a_growing_tensor_does_not_move_the_others_in_the_host_buffer():
    stage, addresses = Stage(), set()
    for length in range(1, 200, 20):
        fixed, growing = stage.copy([torch.ones(100_000), torch.arange(length)])
        assert growing.tolist() == list(range(length))
        addresses.add(fixed.data_ptr())
    assert len(addresses) == 1


@pytest.mark.parametrize(
    ("width", "inner", "layers", "words"), [(3584, 18944, 28, 152064), (768, 3072, 12, 50257)]
)
@pytest.mark.parametrize("itemsizes", [[2], [4, 4, 4]])
def test_pinned_memory_exceeds_the_state_by_little(width, inner, layers, words, itemsizes):
    layer = [width * inner] * 3 + [width * width] * 2 + [width * 512] * 2 + [width] * 2
    sizes = [count * size for count in layer * layers + [width * words] * 2 for size in itemsizes]
    capacities, _ = pack(sizes, [])
    assert all(capacity.bit_count() == 1 for capacity in capacities)
    assert sum(capacities) <= sum(sizes) + (256 << 20)


def test_a_rank_that_waits_alone_stays_in_step(tmp_path):
    def rank_main(rank):
        with CheckpointManager(tmp_path, {"x": {}}, async_save=True, save_every=3, timeout=5) as manager:
            for step in range(1, 7):
                if manager.maybe_save(step) and rank == 0:
                    manager.wait()

    run_ranks(2, rank_main)
    assert steps(distckpt.list_checkpoints(tmp_path)) == [3, 6]


def test_the_announced_path_is_the_committed_one_beside_a_leftover(tmp_path):
    (tmp_path / "step-00000005").mkdir()
    with CheckpointManager(tmp_path, {"x": {}}, async_save=True) as manager:
        assert manager.save(5).path == manager.wait().path
