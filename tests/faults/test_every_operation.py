"""A kill, an error or Ctrl-C at each file operation of a save or a replacement, and of the pruning after it.

Run with -s to see the counts, and with DISTCKPT_ALL_FAULTS=1 for every combination of options.
"""

import errno
import gc
import itertools
import logging
import os
import signal
import time
from contextlib import suppress

import pytest
import torch.distributed as dist

from distckpt import CheckpointError, StorageError, list_checkpoints
from distckpt.format.writer import CheckpointWriter
from tests.faults.job import FORMATS, Job, damaged_in, files_in, fill, leftovers
from tests.faults.operations import CHANGES, READS, WRITES, At, failing, in_a_fork, watching
from tests.support.ranks import FORK, run_ranks
from tests.unattended.support import eventually


def combinations(*usual):
    every = {
        f"{format}-{'async-reusing' if background else 'blocking'}-{('replacing', 'new')[advance]}": (
            {"format": format, "async_save": background, "reuse_unchanged": background, "keep_last": 1},
            advance,
        )
        for format, background, advance in itertools.product(FORMATS, (False, True), (0, 1))
    }
    names = list(every if os.environ.get("DISTCKPT_ALL_FAULTS") else usual)
    return pytest.mark.parametrize(("options", "advance"), [every[name] for name in names], ids=names)


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def save_until_killed(root, options, advance, version, fuse, dead):
    """In a fork of a rank, which reaches the store as a restarted rank reaches its launcher's.

    The rank that survives gives up, and cleans up, at once: its clock races when the other dies.
    """
    real, ticks = time.monotonic, itertools.count()
    time.monotonic = lambda: real() + (100 * next(ticks) if dead.value else 0)
    job = Job(root, **options)
    step = job.resume() + advance
    with suppress(CheckpointError), watching(root, CHANGES, fuse):
        return job.commit(step, version)


def recover(job, root, allowed, version):
    """Resume a whole checkpoint, and save so that nothing else is left. Returns what was resumed."""
    job.model.become(0)
    found = job.resumed()
    assert found in allowed
    assert dist.get_rank() or not damaged_in(root)
    saved = job.commit(found[0] + 1, version)
    assert dist.get_rank() or leftovers(root, [saved]) == []
    return found


@combinations("full-async-reusing-replacing", "sharded-blocking-new")
def test_a_kill_at_any_operation_leaves_the_old_or_the_new_checkpoint(root, options, advance):
    dead = FORK.RawValue("b", 0)

    def die():
        dead.value = 1
        os.kill(os.getpid(), signal.SIGKILL)

    def run(rank):
        logging.disable(logging.ERROR)
        fill(root, [1], **options)
        gc.freeze()
        old, versions, got_new = (1, 1), itertools.count(2), ([], [])
        for victim in (0, 1):
            for number in itertools.count():
                new, fuse = (old[0] + advance, next(versions)), At(number if rank == victim else -1, die)
                dead.value = 0
                dist.barrier()
                statuses = from_all(in_a_fork(save_until_killed, root, options, advance, new[1], fuse, dead))
                if statuses == [0, 0]:
                    old = new
                    break
                assert (statuses[victim], statuses[1 - victim]) == (-signal.SIGKILL, 1)
                with Job(root, **options) as job:
                    found = recover(job, root, [old, new], version := next(versions))
                got_new[victim].append(found == new)
                old = found[0] + 1, version
        return got_new

    got_new, on_rank_1 = run_ranks(2, run, launcher=True, deadline=280)
    print(f"\nkills: {sum(map(len, got_new))}")
    assert got_new == on_rank_1
    assert [key for key, _ in itertools.groupby(got_new[0])] == [False, True], "it commits at one point"
    assert set(got_new[1]) == ({False} if options["format"] == "sharded" else set())


def at_every_operation(root, options, advance, kinds, action, judge, onwards=False):
    """One manager meets the fault at each operation of each rank. Returns how many faults it met.

    `judge` gets the rank that was hit, what each rank raised, and whether the root is as it was, byte for
    byte. It returns whether a resume may give the old checkpoint.
    """

    def run(rank):
        logging.disable(logging.ERROR)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        old, versions, count = (1, 1), itertools.count(2), 0
        with Job(root, **options) as job:
            job.commit(1)
            for victim in (0, 1):
                for number in itertools.count():
                    new, before, raised = (old[0] + advance, next(versions)), rank or files_in(root), None
                    fault = At(number if rank == victim else -1, action, onwards)
                    try:
                        with watching(root, kinds, fault):
                            job.commit(*new)
                    except (CheckpointError, KeyboardInterrupt) as error:
                        raised = error
                    fired, errors = zip(*from_all((fault.fired, raised)), strict=True)
                    if not any(fired):
                        assert errors == (None, None)
                        old = new
                        break
                    count += 1
                    untouched = from_all(rank or files_in(root) == before)[0]
                    allowed = [old, new] if judge(victim, errors, untouched) else [new]
                    if not untouched:
                        old = recover(job, root, allowed, version := next(versions))[0] + 1, version
            recover(job, root, [old], 1)
        return count

    return run_ranks(2, run, launcher=True, deadline=280)[0]


@combinations("full-blocking-new", "sharded-async-reusing-replacing")
def test_an_error_at_any_operation_is_raised_on_all_ranks_or_costs_nothing(root, options, advance):
    def judge(victim, errors, untouched):
        if any(errors):
            for error in errors:
                assert type(error) is StorageError
                assert str(error).startswith(f"rank {victim} could not") and "is intact" in str(error)
        assert untouched == any(errors), "a failed save leaves no file, and takes none"
        return untouched

    count = at_every_operation(root, options, advance, (*WRITES, *READS), failing(errno.EFBIG), judge)
    print(f"\nerrors: {count}")
    assert count > 80


def test_storage_that_fails_from_any_operation_on_loses_nothing(root):
    """Not even the clean-up works."""

    def judge(victim, errors, untouched):
        assert {type(error) for error in errors} in ({StorageError}, {type(None)})
        return any(errors)

    options = {"format": "sharded", "keep_last": 1}
    count = at_every_operation(root, options, 1, CHANGES, failing(errno.EFBIG), judge, onwards=True)
    print(f"\noutages: {count}")
    assert count > 40


@pytest.mark.parametrize("format", FORMATS)
def test_ctrl_c_at_any_operation_leaves_the_root_sound_and_the_manager_usable(root, format):
    def judge(victim, errors, untouched):
        assert isinstance(errors[victim], KeyboardInterrupt)
        assert f"rank {victim}" in str(errors[1 - victim]) and "KeyboardInterrupt" in str(errors[1 - victim])
        return True

    options = {"format": format, "keep_last": 1}
    count = at_every_operation(root, options, 1, WRITES, lambda: signal.raise_signal(signal.SIGINT), judge)
    print(f"\ninterrupts: {count}")
    assert count > 60


def test_a_rank_that_writes_on_behind_the_clean_up_leaves_no_folders(root, monkeypatch):
    def write(*_):
        if dist.get_rank() == 0:
            raise KeyboardInterrupt
        eventually(lambda: not (root / "step-00000001").exists())
        (root / "step-00000001" / "model").mkdir(parents=True)
        return []

    def run(_):
        with Job(root, format="sharded") as job:
            with pytest.raises((CheckpointError, KeyboardInterrupt)):
                job.commit(1)
            dist.barrier()
            assert not damaged_in(root)

    monkeypatch.setattr(CheckpointWriter, "write", write)
    run_ranks(2, run)


@pytest.mark.parametrize(
    ("kills", "directories"),
    [((2, 8, 2, 12, 5), 6), ((1, 8), 2), ((1, 8, 8, 2), 4)],
    ids=["markers", "a marker numbered by the clock", "more on top of that"],
)
def test_leftovers_of_many_kills_in_a_row_go_with_the_next_commit(root, kills, directories):
    def save_and_die(number):
        job = Job(root, keep_last=1)
        step = job.resume() + 1
        with watching(root, CHANGES, At(number, lambda: os.kill(os.getpid(), signal.SIGKILL))):
            return job.commit(step)

    fill(root, [1])
    for number in kills:  # at 1, the directory is empty; at 2, its marker is
        assert in_a_fork(save_and_die, number) == -signal.SIGKILL
    assert len(os.listdir(root)) == directories
    assert in_a_fork(save_and_die, -1) == 0
    assert leftovers(root, list_checkpoints(root)) == []
