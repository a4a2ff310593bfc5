import ctypes
import errno
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import distckpt
from distckpt import CheckpointError, CheckpointManager, RankTimeoutError, StepConflictError, StorageError
from tests.core.helpers import Hooked, fails, names, raiser, steps
from tests.support.models import assert_same, build, train, whole
from tests.support.ranks import run_ranks, try_ranks
from tests.support.stores import intercept, path_of, refusal

FORMATS = ["full", "sharded"]
SHORT = 2.0


def on_data_writes(patch, root, action):
    """Run `action` before each write to a data file."""

    def write(real, descriptor, *args):
        if path_of(descriptor).endswith(".safetensors"):
            action()
        return real(descriptor, *args)

    for name in ("write", "writev"):
        intercept(patch, name, root, write)


def freeze(seconds):
    """Stop every thread of this process, by sleeping with the GIL held."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def large_state(rank, megabytes=3):
    return {"x": {"own": torch.full((megabytes << 20,), rank, dtype=torch.uint8)}}


@pytest.mark.parametrize(
    ("where", "culprit", "format", "error", "cause"),
    [
        ("state_dict", 2, "full", CheckpointError, "'hooked': RuntimeError: boom"),
        ("state_dict", 0, "sharded", CheckpointError, "'hooked': RuntimeError: boom"),
        ("write", 1, "sharded", StorageError, "no space left on device"),
        ("write", 0, "full", StorageError, "no space left on device"),
        ("commit", 0, "sharded", StorageError, "permission denied"),
    ],
)
def test_an_error_on_one_rank_is_raised_on_all_and_the_next_save_works(
    tmp_path, where, culprit, format, error, cause
):
    def rank_main(rank):
        state = build("fsdp2") | {"hooked": Hooked()}
        with CheckpointManager(tmp_path, state, format=format) as manager:
            train(state)
            manager.save(1)
            with pytest.MonkeyPatch.context() as patch:
                if rank == culprit and where == "state_dict":
                    patch.setattr(state["hooked"], "hook", raiser(RuntimeError("boom")))
                elif rank == culprit and where == "write":
                    on_data_writes(patch, tmp_path, raiser(OSError(errno.ENOSPC, "No space left on device")))
                elif rank == culprit:
                    intercept(patch, "replace", tmp_path, refusal(errno.EACCES))
                with fails(error) as failure:
                    manager.save(2)
            train(state)
            assert names(tmp_path) == ["step-00000001"]
            dist.barrier()
            manager.save(3)
            expected = whole(state)
            train(state)
            assert manager.resume() == 3
            assert_same(whole(state), expected)
        return failure.message

    (message,) = set(run_ranks(3, rank_main))  # with the default timeout of 10 minutes
    assert message.startswith(f"rank {culprit} ")
    assert cause in message
    assert "Step 2 was not saved; step 1 is intact." in message


def test_a_failure_cuts_the_other_ranks_long_writes_short(tmp_path):
    def rank_main(rank):
        writes = []
        with CheckpointManager(tmp_path, large_state(rank, 100), format="sharded") as manager:
            slow = lambda: writes.append(time.sleep(0.2))  # noqa: E731
            full = raiser(OSError(errno.ENOSPC, "No space left on device"))
            on_data_writes(pytest.MonkeyPatch(), tmp_path, full if rank == 1 else slow)
            with fails(StorageError):
                manager.save(1)
        return len(writes)

    assert max(run_ranks(3, rank_main)) < 50
    assert names(tmp_path) == []


@pytest.mark.parametrize(("caller", "absent"), [(0, "ranks 1, 2"), (1, "ranks 0, 2")])
def test_save_on_one_rank_alone_names_the_absent_and_the_next_save_works(tmp_path, caller, absent):
    def rank_main(rank):
        with CheckpointManager(tmp_path, {"x": {"rank": rank}}, timeout=SHORT) as manager:
            if rank == caller:
                with fails(RankTimeoutError) as failure:
                    manager.save(1)
                assert failure.message.startswith(
                    f"{absent} did not call save(1) within 2 s. Every rank must call it"
                )
            dist.barrier()
            manager.save(2)
            return steps(manager.checkpoints())

    assert run_ranks(3, rank_main) == [[2]] * 3


def test_save_on_rank_zero_fails_at_once_when_the_others_have_closed(tmp_path):
    def rank_main(rank):
        with CheckpointManager(tmp_path, {"x": {}}) as manager:
            if rank == 0:
                with pytest.raises(
                    RankTimeoutError, match=r"ranks 1, 2 did not call save\(1\).*Every rank must"
                ):
                    manager.save(1)

    run_ranks(3, rank_main)


@pytest.mark.parametrize("caller", [0, 1])
def test_opening_on_one_rank_alone_times_out_and_spoils_nothing(tmp_path, caller):
    def rank_main(rank):
        if rank == caller:
            with pytest.raises(RankTimeoutError, match=rf"rank {1 - caller} did not call distckpt.save_file"):
                distckpt.save_file({}, tmp_path / "a.pt", timeout=0.3)
        dist.barrier()
        distckpt.save_file({"rank": rank}, tmp_path / "b.pt")

    run_ranks(2, rank_main)
    assert names(tmp_path) == ["b.pt"]


def test_what_a_killed_job_left_in_the_store_does_not_mislead_the_next(tmp_path):
    def rank_main(rank):
        if rank == 0:
            dist.group.WORLD.get_group_store().set("distckpt/lobby", "distckpt/0123456789abcdef")
        dist.barrier()
        time.sleep(0.3 * (rank == 0))
        with CheckpointManager(tmp_path, {"x": {}}) as manager:
            return manager.save(1).world_size

    assert run_ranks(2, rank_main) == [2, 2]


def test_ranks_that_pass_different_steps_or_make_different_calls_are_told(tmp_path):
    def rank_main(rank):
        with CheckpointManager(tmp_path, {"x": {}}) as manager:
            with pytest.raises(
                StepConflictError, match=r"ranks 0, 2 called save\(5\); rank 1 called save\(6\)"
            ):
                manager.save(5 + rank % 2)
            with pytest.raises(CheckpointError, match=r"rank 2 called resume\(\)"):
                manager.resume() if rank == 2 else manager.save(5)
            manager.save(7)

    run_ranks(3, rank_main)
    assert names(tmp_path) == ["step-00000007"]


def test_options_that_differ_or_are_bad_on_one_rank_fail_everywhere(tmp_path):
    def rank_main(rank):
        with pytest.raises(ValueError, match="keep_last is 1 on rank 0, but 2 on rank 1"):
            CheckpointManager(tmp_path, {"x": {}}, keep_last=1 + rank)
        with pytest.raises(TypeError, match="rank 1: keep_last must be a whole number"):
            CheckpointManager(tmp_path, {"x": {}}, keep_last="2" if rank else 2)

    run_ranks(2, rank_main)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize(("victim", "launcher"), [(2, False), (0, True), (0, False)])
def test_a_rank_that_dies_or_freezes_mid_write_is_named(tmp_path, fate, victim, launcher):
    def rank_main(rank):
        with CheckpointManager(tmp_path, large_state(rank), format="sharded", timeout=SHORT) as manager:
            manager.save(1)
            if rank == victim:
                on_data_writes(pytest.MonkeyPatch(), tmp_path, lambda: os.kill(os.getpid(), fate))
            manager.save(2)

    outcomes = try_ranks(3, rank_main, launcher=launcher, abandon=[victim], deadline=40)
    del outcomes[victim]
    for outcome in outcomes:
        assert type(outcome.error) is RankTimeoutError, outcome.trace
        assert f"rank {victim}" in str(outcome.error)
    assert steps(distckpt.list_checkpoints(tmp_path)) == [1]


def test_a_rank_that_dies_while_its_shards_are_gathered_is_named(tmp_path):
    def rank_main(rank):
        with CheckpointManager(tmp_path, large_state(rank), format="full", timeout=SHORT) as manager:
            if rank == 1:
                distckpt.saving.gathering._send = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            manager.save(1)

    outcomes = try_ranks(3, rank_main)
    for outcome in outcomes[::2]:
        assert type(outcome.error) is RankTimeoutError, outcome.trace
        assert "rank 1" in str(outcome.error)
    assert names(tmp_path) == []


def test_a_rank_that_wakes_from_a_hang_learns_of_it_and_leaves_nothing(tmp_path):
    def rank_main(rank):
        with CheckpointManager(
            tmp_path, {"x": {"rank": torch.tensor(rank)}}, format="sharded", timeout=SHORT
        ) as manager:
            with pytest.MonkeyPatch.context() as patch:
                if rank == 1:
                    naps = iter([2 * SHORT])
                    on_data_writes(patch, tmp_path, lambda: freeze(next(naps, 0)))
                with pytest.raises(RankTimeoutError, match="rank 1 made no progress"):
                    manager.save(1)
            dist.barrier()
            manager.save(2)

    run_ranks(2, rank_main)
    assert names(tmp_path) == ["step-00000002"]


@pytest.mark.parametrize(("format", "slow"), [("full", 0), ("sharded", 1)])
def test_a_slow_write_that_progresses_does_not_time_out(tmp_path, format, slow):
    def rank_main(rank):
        pauses = iter([SHORT / 10] * 20)
        with CheckpointManager(tmp_path, large_state(rank, 24), format=format, timeout=SHORT) as manager:
            if rank == slow:
                on_data_writes(pytest.MonkeyPatch(), tmp_path, lambda: time.sleep(next(pauses, 0)))
            saved = manager.save(1)
        assert rank != slow or not list(pauses)
        return saved.committed

    assert run_ranks(3, rank_main) == [True] * 3


@pytest.mark.parametrize("victim", [0, 1])
def test_ctrl_c_on_one_rank_fails_the_save_on_the_others_and_the_next_works(tmp_path, victim):
    def rank_main(rank):
        state = {"hooked": Hooked()}
        with CheckpointManager(tmp_path, state) as manager:
            if rank == victim:
                state["hooked"].hook = lambda: signal.raise_signal(signal.SIGINT)
            with fails(KeyboardInterrupt if rank == victim else CheckpointError) as failure:
                manager.save(1)
            assert (
                rank == victim
                or f"rank {victim} failed while calling save(1): KeyboardInterrupt" in failure.message
            )
            state["hooked"].hook = None
            manager.save(2)

    run_ranks(3, rank_main)
    assert names(tmp_path) == ["step-00000002"]


@pytest.mark.parametrize("victim", [0, 1])
def test_an_exception_in_the_with_block_is_kept_and_reaches_the_others(tmp_path, victim):
    def rank_main(rank):
        with CheckpointManager(tmp_path, {"x": {}}) as manager:
            if rank == victim:
                raise ZeroDivisionError("the loss")
            manager.save(1)

    for rank, outcome in enumerate(try_ranks(3, rank_main, launcher=True)):
        assert type(outcome.error) is (ZeroDivisionError if rank == victim else CheckpointError), (
            outcome.trace
        )
        assert rank == victim or f"rank {victim} did not call save(1)" in str(outcome.error)
        assert "the loss" in str(outcome.error)


def test_the_others_get_their_answer_though_rank_zero_exits_at_once(tmp_path):
    def rank_main(rank):
        saved = CheckpointManager(tmp_path, {"x": {}}).save(1)
        return saved.step if rank else os._exit(0)

    assert [outcome.value for outcome in try_ranks(4, rank_main)] == [None, 1, 1, 1]


def test_values_larger_than_a_store_message_cross(tmp_path):
    def rank_main(rank):
        state = {"x": {"text": str(rank) * (9 << 20)}}
        with CheckpointManager(tmp_path, state) as manager:
            manager.save(1)
            state["x"]["text"] = ""
            manager.resume()
        return state["x"]["text"] == str(rank) * (9 << 20)

    assert run_ranks(2, rank_main) == [True, True]


def test_ranks_that_met_through_a_file_can_checkpoint(tmp_path):
    def rank_main(rank):
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        state = large_state(rank, 1)
        with CheckpointManager(tmp_path / "run", state) as manager:
            manager.save(1)
            state["x"]["own"].fill_(9)
            manager.resume()
        return state["x"]["own"].unique().tolist()

    assert run_ranks(2, rank_main, process_group=False) == [[0], [1]]


def test_a_long_wait_for_absent_ranks_is_explained_before_it_times_out(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(distckpt.comm.store, "REMIND_AFTER_SECONDS", 0.05)

    def rank_main(rank):
        if rank == 0:
            with pytest.raises(RankTimeoutError, match="distributed=False"):
                distckpt.save_file({}, tmp_path / "a.pt", timeout=0.3)
        dist.barrier()
        return caplog.messages

    (message,), _ = run_ranks(2, rank_main)
    assert message.startswith("still waiting for rank 1 to call distckpt.save_file(). Every rank must")


def test_a_commit_that_outlasts_the_timeout_is_not_denied(tmp_path):
    def rank_main(rank):
        def slow(real, *args):
            freeze(1.5 * SHORT)
            real(*args)

        manager = CheckpointManager(tmp_path, {"x": {}}, timeout=SHORT)
        intercept(pytest.MonkeyPatch(), "replace", tmp_path, slow)
        with fails(RankTimeoutError) as failure:
            manager.save(1)
        return failure.message.splitlines()[1:]

    assert run_ranks(2, rank_main) == [
        ["Step 1 was saved."],
        ["Step 1 may have been saved; resume() takes it if it was."],
    ]


def test_a_rank_that_is_denied_the_root_saves_and_resumes_through_rank_zero(tmp_path):
    def rank_main(rank):
        for name in ("open", "scandir", "mkdir") if rank else ():
            intercept(pytest.MonkeyPatch(), name, tmp_path, refusal(errno.EACCES))
        state = large_state(rank, 1)
        with CheckpointManager(tmp_path, state) as manager:
            manager.save(1)
            state["x"]["own"].fill_(9)
            manager.resume()
        return state["x"]["own"].unique().tolist()

    assert run_ranks(2, rank_main) == [[0], [1]]
