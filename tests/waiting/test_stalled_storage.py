"""Storage that stops answering: every call raises, and what was left behind does no harm when it wakes."""

import errno
import itertools
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import distckpt
from distckpt import CheckpointManager, StorageError
from distckpt.process.bounded import BoundedStorage
from distckpt.storage import Storage, posix
from tests.core.helpers import fails, names, steps
from tests.faults.conftest import idle_fsync  # noqa: F401  # on a busy disk, a real one can outlast TIMEOUT
from tests.faults.operations import READS, WRITES, At, watching
from tests.support.ranks import run_alone, run_ranks
from tests.support.stores import intercept
from tests.unattended.support import eventually

TIMEOUT = 2.0


@contextmanager
def stalled(directory, *calls):
    """These calls below `directory` hang until the block ends, and are then carried out."""
    awake, stuck = threading.Event(), set()

    def hang(real, *args, **kwargs):
        stuck.add(threading.current_thread())
        awake.wait()
        return real(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in calls:
            intercept(patch, name, directory, hang)
        yield
    awake.set()
    for thread in stuck:
        thread.join()


EVERYTHING = ("stat", "lstat", "scandir", "open", "mkdir", "write", "preadv", "unlink", "statvfs")


@pytest.mark.parametrize(
    ("size", "victim", "options"),
    [
        (1, 0, {}),
        (1, 0, {"async_save": True}),
        (2, 0, {"format": "full"}),
        (2, 1, {"format": "sharded", "async_save": True}),
    ],
)
def test_a_save_to_stalled_storage_raises_on_every_rank_and_the_next_works(tmp_path, size, victim, options):
    def rank_main(rank):
        state = {"x": {"own": torch.full((100,), rank)}}
        with CheckpointManager(tmp_path, state, timeout=TIMEOUT, keep_last=1, **options) as manager:
            manager.save(1)
            manager.wait()
            with stalled(tmp_path, *["write"] * (rank == victim)), fails(StorageError) as failure:
                manager.save(2)
                manager.wait()
            dist.barrier()
            assert steps(distckpt.list_checkpoints(tmp_path)) == [1]
            manager.save(3)
        return failure.message

    (message,) = set(run_ranks(size, rank_main))
    assert "the storage made no progress for 2 s" in message
    assert "Step 2 was not saved; step 1 is intact." in message
    assert size == 1 or message.startswith(f"rank {victim} could not write")
    assert names(tmp_path) == ["step-00000003"]


@pytest.mark.parametrize("call", ["constructor", "save", "resume", "load", "save_file"])
def test_every_call_raises_on_every_rank_when_the_whole_mount_hangs(tmp_path, call):
    def rank_main(rank):
        state = {"x": {"own": torch.full((100,), rank)}}
        manager = CheckpointManager(tmp_path / "run", state, timeout=TIMEOUT)
        manager.save(1)
        with stalled(tmp_path, *EVERYTHING), fails(StorageError) as failure:
            {
                "constructor": lambda: CheckpointManager(tmp_path / "run", state, timeout=TIMEOUT),
                "save": lambda: manager.save(2),
                "resume": manager.resume,
                "load": lambda: distckpt.load(tmp_path / "run", state, timeout=TIMEOUT),
                "save_file": lambda: distckpt.save_file(state, tmp_path / "x.pt", timeout=TIMEOUT),
            }[call]()
        dist.barrier()
        assert "made no progress" in failure.message
        assert manager.resume() == 1

    run_ranks(2, rank_main)
    assert names(tmp_path) == ["run"]


@pytest.mark.parametrize("reader", [0, 1])
def test_a_read_that_wakes_up_leaves_the_live_tensors_alone(tmp_path, reader):
    def rank_main(rank):
        weights = torch.ones(1 << 20)
        with CheckpointManager(tmp_path, {"weights": weights}, timeout=TIMEOUT) as manager:
            saved = manager.save(1)
            with stalled(f"{saved.path}/weights", *["preadv"] * (rank == reader)):
                with fails(StorageError) as failure:
                    manager.resume()
                weights.fill_(7)
            assert weights.unique().tolist() == [7]
            assert manager.resume() == 1 and weights.unique().tolist() == [1]
        return failure.message

    (message,) = set(run_ranks(2, rank_main))
    assert message.startswith(f"rank {reader} could not read")


def test_without_a_page_cache_to_ask_no_read_goes_into_live_memory(tmp_path):
    """As on NFS and FUSE. The read that hangs is one in the middle of the tensor."""

    def job():
        weights, reads, awake = torch.rand(1 << 20), itertools.count(), threading.Event()
        saved = weights.clone()
        posix.is_in_memory = lambda descriptor: False  # should the test's own files be on a tmpfs

        def read(real, descriptor, buffers, offset, flags=0):
            if flags:
                raise OSError(errno.EOPNOTSUPP, "Operation not supported")
            if next(reads) == 2:
                awake.wait()
            return real(descriptor, buffers, offset)

        with CheckpointManager(tmp_path, {"weights": weights}, timeout=TIMEOUT) as manager:
            intercept(pytest.MonkeyPatch(), "preadv", f"{manager.save(1).path}/weights", read)
            with pytest.raises(StorageError, match="may be partly overwritten"):
                manager.resume()
            weights.fill_(7)
            awake.set()
        eventually(lambda: threading.active_count() == 1)
        assert weights.unique().tolist() == [7]
        distckpt.load(tmp_path, {"weights": weights})
        assert torch.equal(weights, saved)

    run_alone(job)


def test_a_stall_at_any_operation_of_a_save_never_commits_what_it_said_was_not_saved(tmp_path):
    """One in seven by default. DISTCKPT_ALL_FAULTS=1 tries each."""

    def job():
        logging.disable(logging.ERROR)
        value, met = torch.zeros(4), 0
        for number in itertools.count(0, 1 if os.environ.get("DISTCKPT_ALL_FAULTS") else 7):
            root, awake, said = tmp_path / str(number), threading.Event(), ""
            with CheckpointManager(root, {"x": value}) as manager:
                manager.save(1)
            manager = CheckpointManager(root, {"x": value}, keep_last=1, timeout=0.5)
            manager.resume()
            with watching(root, (*WRITES, *READS), stall := At(number, awake.wait)):
                try:
                    manager.save(2)
                except StorageError as error:
                    said = str(error)
                manager.close()
                awake.set()
                eventually(lambda: threading.active_count() == 1)
            allowed = [1] if "was not saved" in said else [1, 2] if said else [2]
            with CheckpointManager(root, {"x": value}) as manager:
                assert manager.resume() in allowed, (stall.seen[-1], said)
            if not stall.fired:
                break
            met += bool(said)
        return met

    assert run_alone(job) >= 3


def test_a_file_whose_sync_wakes_up_does_not_replace_the_old_one(tmp_path):
    def job():
        distckpt.save_file({"version": 1}, tmp_path / "a.pt")
        with pytest.MonkeyPatch.context() as patch:
            awake = threading.Event()
            intercept(patch, "fsync", tmp_path, lambda _, file: os.path.isdir(file) or awake.wait())
            with pytest.raises(StorageError, match=r"could not write .*a\.pt"):
                distckpt.save_file({"version": 2}, tmp_path / "a.pt", timeout=TIMEOUT)
            awake.set()
            eventually(lambda: threading.active_count() == 1)

    run_alone(job)
    assert names(tmp_path) == ["a.pt"] and torch.load(tmp_path / "a.pt") == {"version": 1}


def test_a_call_that_was_interrupted_is_not_tried_again_behind_the_programs_back(tmp_path):
    def job():
        interrupts = iter([True])

        def busy(real, *args):
            if next(interrupts, False):
                signal.raise_signal(signal.SIGINT)
            raise OSError(errno.EIO, "Input/output error")

        manager = CheckpointManager(tmp_path, {"x": {}})
        intercept(pytest.MonkeyPatch(), "mkdir", tmp_path, busy)
        with pytest.raises(KeyboardInterrupt):
            manager.save(1)
        manager.close()
        eventually(lambda: threading.active_count() == 1)

    run_alone(job)
    assert names(tmp_path) == []


def test_the_process_exits_though_a_background_write_never_returns(tmp_path):
    script = """if True:
        import os, sys, time, torch, distckpt
        manager = distckpt.CheckpointManager(sys.argv[1], {"x": torch.ones(3)}, async_save=True, timeout=2)
        os.fsync = lambda _: time.sleep(10**6)
        manager.save(1)
    """
    ended = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=200
    )
    assert ended.returncode == 0 and "the background save of step 1 failed" in ended.stderr


def test_no_method_of_a_storage_escapes_the_deadline():
    methods = {name for name, member in vars(Storage).items() if callable(member) and name[0] != "_"}
    assert methods - set(vars(BoundedStorage)) - set(Storage.__annotations__) == {"reporting_to"}
