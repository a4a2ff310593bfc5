"""`disk_copies`: a kill or an error at every operation on one node's disk, and nodes that die or hang."""

import errno
import gc
import itertools
import os
import shutil
import signal
import threading
import time

import pytest
import torch.distributed as dist

from distckpt import CheckpointError, RankTimeoutError, StorageError
from tests.faults.disks.nodes import directory, open_job
from tests.faults.operations import CHANGES, At, failing, watching
from tests.support.ranks import STORE
from tests.unattended.support import eventually

STRIDE = 1 if os.environ.get("DISTCKPT_ALL_FAULTS") else 13


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_kill_at_any_operation_costs_at_most_that_save_even_if_a_node_is_lost_too(nodes, victim):
    """The save also has a blank node to fill, and a step to prune."""
    nodes.save("abc", [1, 2], keep_last=2)
    nodes.wipe("b")
    shutil.copytree(nodes.folder, before := nodes.folder.with_suffix(".before"))

    def dying(rank, number):
        everyone = [None] * 3
        dist.all_gather_object(everyone, os.getpid())

        def kill():
            for pid in sorted(everyone, key=os.getpid().__eq__):
                os.kill(pid, signal.SIGKILL)

        with open_job(keep_last=2, async_save=number % 2) as job:
            job.resume()
            with watching(os.getcwd(), CHANGES if rank == victim else (), At(number, kill)):
                job.commit(3)
                dist.barrier()
        dist.barrier()

    def recovering(_):
        with open_job(keep_last=1) as job:
            found = job.resumed()
            job.commit(4)
            return found

    steps = []
    for number in itertools.count(victim * STRIDE // 3, STRIDE):
        shutil.rmtree(nodes.folder)
        shutil.copytree(before, nodes.folder)
        finished = all(each.finished and not each.error for each in nodes.attempt("abc", dying, number))
        has_manifest = [(nodes.root(name) / directory(3) / "manifest.json").exists() for name in "abc"]
        nodes.wipe("abc"[number % 3] if all(has_manifest) else "b")
        ((step, version),) = set(nodes.run("cab", recovering))
        assert step == version == (3 if has_manifest[0] or has_manifest[2] else 2)
        assert nodes.contents("abc") == {(directory(4),)}, number
        steps.append(step)
        if finished:
            break
    assert steps[0] == 2 and steps[-1] == 3 and len(steps) > 4


@pytest.mark.parametrize("victim", [0, 1])
def test_an_error_at_any_operation_is_raised_on_all_ranks_truthfully_and_the_job_goes_on(nodes, victim):
    def job(rank):
        results = []
        with open_job(keep_last=1, timeout=30) as job:
            job.commit(1)
            for step, number in enumerate(itertools.count(victim, min(STRIDE, 3)), 2):
                fault, error = At(number, failing(errno.EACCES)), ""
                with watching(os.getcwd(), CHANGES if rank == victim else (), fault):
                    try:
                        job.commit(step)
                    except StorageError as caught:
                        error = str(caught)
                    dist.barrier()
                assert (job.resume() == step) == (not error), error
                results.append(error)
                dist.broadcast_object_list(fired := [fault.fired], victim)
                if not fired[0]:
                    break
        return results

    first, *others = nodes.run("abc", job)
    assert others == [first, first] and sum("was not saved" in each for each in first) > 3
    (names,) = nodes.contents("abc")
    assert len(names) == 1 and nodes.copies("abc", names[0]) == {2}


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("at", ["part-00001", "part-00000", "manifest.json"])
def test_a_node_that_dies_or_freezes_in_a_save_is_named_on_the_others(nodes, fate, at):
    nodes.save("abc", [1])

    def job(rank):
        def befall(kind, path):
            if rank == 1 and at in path:
                os.kill(os.getpid(), fate)

        with pytest.raises((RankTimeoutError, StorageError)) as caught, open_job(timeout=3) as job:
            job.resume()
            with watching(os.getcwd(), ["create", "replace"], befall):
                job.commit(2)
        return str(caught.value)

    first, _, last = nodes.attempt("abc", job, abandon=[1])
    assert "rank 1" in first.value and "rank 1" in last.value, (first, last)
    assert ("may have been saved" if at == "manifest.json" else "was not saved") in first.value
    step = 2 if at == "manifest.json" else 1
    assert nodes.resumed("axc") == (step, step)


def test_an_async_save_returns_before_any_copy_is_made(nodes):
    def job(rank):
        released = nodes.folder / "released"

        def hold(kind, path):
            while f"part-{1 - rank:05d}" in path and not released.exists():
                time.sleep(0.01)

        with open_job(async_save=True) as job, watching(os.getcwd(), ["replace"], hold):
            job.model.become(1)
            assert not job.save(1).committed
            dist.barrier()
            assert not os.path.exists(f"run/{directory(1)}/manifest.json")
            dist.barrier()
            released.touch()
            return job.wait().committed

    assert nodes.run("ab", job) == [True, True]
    assert nodes.resumed("xb") == (1, 1)


def test_a_job_goes_on_after_its_store_was_frozen_between_two_saves(nodes):
    def job(rank):
        with open_job(timeout=4) as job:
            job.commit(1)
            dist.barrier()
            if rank == 0:
                os.kill(STORE.pid, signal.SIGSTOP)
                time.sleep(5.5)
                os.kill(STORE.pid, signal.SIGCONT)
            dist.barrier()
            return job.commit(2).step

    assert nodes.run("ab", job) == [2, 2]


def test_a_store_that_dies_in_a_commit_leaves_the_step_in_doubt(nodes):
    def job(rank):
        def befall(_, path):
            if rank == 0 and path.endswith("manifest.json"):
                os.kill(STORE.pid, signal.SIGKILL)

        with (
            pytest.raises(RankTimeoutError) as caught,
            watching(os.getcwd(), ["replace"], befall),
            open_job() as job,
        ):
            job.commit(1)
        return str(caught.value)

    assert all("Step 1 may have been saved" in each for each in nodes.run("ab", job))
    assert nodes.resumed("ab") == (1, 1)


def test_a_manager_that_is_dropped_leaves_no_agent_running(nodes):
    def job(_):
        open_job().commit(1)
        gc.collect()
        eventually(lambda: all(each.name != "distckpt-agent" for each in threading.enumerate()))
        dist.barrier()

    nodes.run("ab", job)
    assert nodes.resumed("xb") == (1, 1)


def test_a_root_that_one_node_cannot_use_fails_in_the_constructor_on_all(nodes):
    (nodes.folder / "b").mkdir()
    nodes.root("b").write_text("a file")

    def job(_):
        with pytest.raises(CheckpointError, match=r"rank 1.*is a file"):
            open_job()

    nodes.run("ab", job)
    assert nodes.contents("a") == {()}
