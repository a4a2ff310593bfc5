"""A rank that is busy or suspended is waited for. One that skips a call, or is frozen or dead, is named."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from distckpt import CheckpointError, CheckpointManager, RankTimeoutError
from distckpt.comm.failures import Call, blame, farewell, gone, silent
from distckpt.errors import Failure
from tests.core.helpers import Hooked, fails, names, raiser, steps
from tests.support.ranks import FORK, run_ranks, try_ranks
from tests.unattended.support import eventually

TIMEOUT = 2.0
LONG = 1.75 * TIMEOUT


@pytest.mark.parametrize(("busy", "options"), [(0, {"async_save": True}), (1, {"save_on_signals": "TERM"})])
def test_one_rank_may_evaluate_for_long_at_a_step_that_does_not_save(tmp_path, busy, options):
    def rank_main(rank):
        with CheckpointManager(tmp_path, {"x": {}}, timeout=TIMEOUT, save_every=2, **options) as manager:
            for step in range(1, 5):
                dist.all_reduce(torch.ones(1))
                time.sleep(LONG * ((rank, step) == (busy, 3)))
                manager.maybe_save(step)
            manager.wait()
            return steps(manager.checkpoints())

    assert run_ranks(3, rank_main) == [[2, 4]] * 3


def test_rank_zero_may_work_on_for_long_while_the_others_close(tmp_path):
    def rank_main(rank):
        with CheckpointManager(
            tmp_path / "run", {"x": {}}, mirror=tmp_path / "mirror", timeout=TIMEOUT
        ) as manager:
            manager.save(1)
            time.sleep(LONG * (rank == 0))

    run_ranks(2, rank_main)
    assert names(tmp_path / "mirror") == ["step-00000001"]


@pytest.mark.parametrize(("slow", "busy"), [("state_dict", 0), ("load_state_dict", 1), ("metrics", 0)])
def test_the_programs_own_code_may_take_long_inside_a_call(tmp_path, slow, busy):
    def rank_main(rank):
        def work(name):
            time.sleep(LONG * ((rank, name) == (busy, slow)))
            return {}

        item = Hooked()
        item.hook, item.load_state_dict = lambda: work("state_dict"), lambda _: work("load_state_dict")
        with CheckpointManager(tmp_path, {"item": item}, timeout=TIMEOUT, save_every=1) as manager:
            manager.maybe_save(1, lambda: work("metrics"))
            item.hook = None
            return manager.resume()

    assert run_ranks(2, rank_main) == [1, 1]


@pytest.mark.parametrize("caller", [0, 1])
def test_a_rank_that_skips_maybe_save_and_waits_in_a_collective_is_named(tmp_path, caller):
    def rank_main(rank):
        with CheckpointManager(tmp_path, {"x": {}}, timeout=TIMEOUT, save_every="1 h") as manager:
            if rank == caller:
                with pytest.raises(RankTimeoutError, match=rf"rank {1 - rank} did not call maybe_save\(1\)"):
                    manager.maybe_save(1)
            dist.all_reduce(torch.ones(1))

    run_ranks(2, rank_main)


def test_ranks_that_each_call_another_manager_do_not_wait_for_ever(tmp_path):
    def rank_main(rank):
        both = [
            CheckpointManager(tmp_path / name, {"x": {}}, timeout=TIMEOUT, save_every="1 h") for name in "ab"
        ]
        both[rank].maybe_save(1)

    assert [type(each.error) for each in try_ranks(2, rank_main, launcher=True)] == [RankTimeoutError] * 2


@pytest.mark.parametrize(("fate", "victim"), [(signal.SIGSTOP, 0), (signal.SIGKILL, 1)])
def test_a_rank_that_freezes_or_dies_between_calls_is_named(tmp_path, fate, victim):
    def rank_main(rank):
        manager = CheckpointManager(tmp_path, {"x": {}}, timeout=TIMEOUT, save_every="1 h")
        if rank == victim:
            os.kill(os.getpid(), fate)
        manager.maybe_save(1)

    error = try_ranks(2, rank_main, launcher=True, abandon=[victim])[1 - victim].error
    assert type(error) is RankTimeoutError and str(error).startswith(f"rank {victim} did not call maybe_save")


def test_a_rank_that_waits_for_one_that_has_failed_is_not_taken_for_busy(tmp_path):
    def rank_main(rank):
        item = Hooked()
        item.hook = raiser(KeyError("boom")) if rank == 0 else lambda: dist.barrier(async_op=True).wait()
        manager = CheckpointManager(tmp_path, {"item": item}, timeout=TIMEOUT)
        with fails(CheckpointError) as failure:
            manager.save(1)
        return failure.message

    assert "boom" in try_ranks(2, rank_main, abandon=[1], deadline=40)[0].value


@pytest.mark.parametrize("async_save", [False, True])
def test_a_job_that_is_suspended_for_longer_than_the_timeout_goes_on(tmp_path, async_save):
    pids, woken = FORK.RawArray("i", 2), FORK.RawValue("b", 0)

    def suspend():
        eventually(lambda: all(pids))
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for pid in pids:
                os.kill(pid, number)
            time.sleep(LONG * (number == signal.SIGSTOP))
        woken.value = 1

    def rank_main(rank):
        options = {"save_every": 1, "keep_last": 1, "async_save": async_save}
        with CheckpointManager(tmp_path, {"x": {}}, timeout=TIMEOUT, **options) as manager:
            step, seen = 0, torch.zeros(1)
            while not seen:
                manager.maybe_save(step := step + 1)
                pids[rank] = os.getpid()
                dist.all_reduce(seen.fill_(woken.value))
            return manager.wait().step == step

    (scheduler := FORK.Process(target=suspend)).start()
    assert run_ranks(2, rank_main) == [True, True]
    scheduler.join()


def test_a_rank_that_left_on_another_ranks_error_says_so_in_plain_words():
    error = silent([0], Call("save", 1), 5).error()
    message = blame({1: gone(farewell(error), Call("save", 2))}).render()
    assert message.startswith("rank 1 did not call save(2): it has stopped on an error: rank 0 made no")
    error = blame({0: Failure.of(KeyError("x"), "training")}).error()
    assert farewell(error).cause == "it has stopped on an error: rank 0 failed while training: KeyError: 'x'"


@pytest.mark.parametrize("options", [{}, {"async_save": True, "format": "full", "save_on_signals": "TERM"}])
def test_close_leaves_no_thread_behind(tmp_path, options):
    def rank_main(rank):
        before = set(os.listdir("/proc/self/task"))
        state = {"x": {"own": torch.full((1 << 18,), rank)}}
        with CheckpointManager(tmp_path / "run", state, mirror=tmp_path / "mirror", **options) as manager:
            manager.save(1)
            manager.resume()
            assert threading.active_count() > 1
        assert threading.enumerate() == [threading.main_thread()]
        eventually(lambda: set(os.listdir("/proc/self/task")) <= before)

    run_ranks(2, rank_main)
