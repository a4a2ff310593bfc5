"""Every rank uploads its own share to the mirror, and rank 0 takes over what another cannot."""

import errno
import os
import signal
import time

import pytest
import torch.distributed as dist

import distckpt
from tests.faults.disks.nodes import directory, flip_last_byte, open_job
from tests.faults.job import Job, damaged_in, leftovers, resumed
from tests.faults.operations import READS, At, failing, watching
from tests.support.models import build, train
from tests.support.ranks import run_ranks, try_ranks


def uploaded_by_each(mirror, work):
    files = set()
    with watching(mirror, ["create"], lambda _, path: files.add(os.path.basename(path))):
        work()
    return {name for name in files if name.endswith(".safetensors")}


def assert_whole(mirror, step, ranks=3):
    assert not leftovers(mirror, distckpt.list_checkpoints(mirror)) and not damaged_in(mirror)
    assert run_ranks(ranks, lambda _: resumed(mirror)) == [(step, step)] * ranks


@pytest.mark.parametrize(("names", "copies"), [("aaa", None), ("abc", 2), ("aab", 1)])
def test_each_rank_uploads_the_files_that_it_wrote(nodes, names, copies):
    def save():
        with open_job(mirror=nodes.mirror, disk_copies=copies) as job:
            job.commit(1)

    for rank, files in enumerate(nodes.run(names, lambda _: uploaded_by_each(nodes.mirror, save))):
        assert files and all(name.startswith(f"{rank:05d}-") for name in files)
    assert_whole(nodes.mirror, 1)


@pytest.mark.parametrize(("format", "shared_out"), [("auto", True), ("full", False)])
def test_replicated_state_is_shared_out_too_unless_all_is_to_go_through_rank_0(nodes, format, shared_out):
    def save():
        train(state := build("ddp"))
        with distckpt.CheckpointManager("run", state, format=format, mirror=nodes.mirror) as manager:
            assert manager.save(1).format == "full"

    first, second = nodes.run("aa", lambda _: uploaded_by_each(nodes.mirror, save))
    assert first and bool(second) == shared_out and not first & second
    assert distckpt.read(nodes.mirror)["progress"] == {"steps": 1}


@pytest.mark.parametrize("obstacle", ["another path", "no access"])
@pytest.mark.parametrize(("names", "copies"), [("aaa", None), ("abc", 1)])
def test_a_mirror_that_only_rank_0_can_reach_is_filled_by_rank_0(nodes, obstacle, names, copies):
    def job(rank):
        mirror = f"{nodes.mirror}-{rank}" if rank and obstacle == "another path" else nodes.mirror
        refusals = At(0, failing(errno.EACCES), onwards=True)
        with (
            watching(mirror, ["create"] if rank else (), refusals),
            open_job(mirror=mirror, disk_copies=copies) as job,
        ):
            job.commit(1)
            job.commit(2)
        assert not any(directory(2) in path for _, path in refusals.seen)

    nodes.run(names, job)
    assert_whole(nodes.mirror, 2)
    assert not list(nodes.folder.glob("mirror-*"))


def test_a_damaged_copy_never_reaches_the_mirror(nodes):
    nodes.save("abc", [1, 2])
    for name, writer in [("a", 0), ("b", 1)]:
        for path in nodes.root(name).glob(f"{directory(1)}/model/{writer:05d}-*"):
            flip_last_byte(path)
    nodes.save("abc", [3], mirror=nodes.mirror)
    assert [each.step for each in distckpt.list_checkpoints(nodes.mirror)] == [1, 2, 3]
    assert distckpt.read(f"{nodes.mirror}/{directory(1)}")["model"]["weight"][0, 0] == 1001


def test_the_mirror_gets_the_good_copy_of_each_file_and_the_next_save_mends_the_others(nodes):
    nodes.save("abc", [1])
    intact = {}
    for name, pattern in [("b", "model/00001-*"), ("c", "rng/**/00001-*"), ("a", "part-00000-*")]:
        (path, *_) = (nodes.root(name) / directory(1)).glob(pattern)
        intact[name] = path, path.read_bytes()
        flip_last_byte(path)

    def job(_):
        with open_job(mirror=nodes.mirror) as job:
            job.commit(2)
            job.commit(3)

    nodes.run("abc", job)
    assert [each.step for each in distckpt.list_checkpoints(nodes.mirror)] == [1, 2, 3]
    assert all(path.read_bytes() == data for path, data in map(intact.get, "ab"))  # nothing has read c's


def test_ranks_that_cannot_read_the_mirror_resume_from_it_through_rank_0(nodes):
    nodes.save("abc", [1], mirror=nodes.mirror)

    def job(rank):
        shut_out = watching(nodes.mirror, READS if rank else (), failing(errno.EACCES))
        with shut_out, open_job(mirror=nodes.mirror) as job:
            return job.resumed()

    assert nodes.run("xyz", job) == [(1, 1)] * 3


def test_ranks_that_leave_on_an_error_stay_until_the_mirror_has_their_share(nodes):
    def job(rank):
        def slowly(*_):
            while not (nodes.folder / "leaving").exists():
                time.sleep(0.01)

        with (
            watching(
                nodes.mirror, ["mkdir"] if rank == 0 else (), lambda _, path: "step" in path and slowly()
            ),
            pytest.raises(ZeroDivisionError),
            open_job(mirror=nodes.mirror, disk_copies=1) as job,
        ):
            job.model.become(1)
            job.save(1)
            dist.barrier()
            (nodes.folder / "leaving").touch()
            raise ZeroDivisionError

    nodes.run("abc", job)
    assert_whole(nodes.mirror, 1)


def test_the_copy_starts_again_without_a_rank_that_dies_in_its_upload(tmp_path):
    def job(rank):
        def die(*_):
            os.kill(os.getpid(), signal.SIGKILL)

        with (
            watching(tmp_path / "mirror", ["write"] if rank == 1 else (), die),
            pytest.raises(ZeroDivisionError),
            Job(tmp_path / "run", mirror=tmp_path / "mirror", timeout=4) as job,
        ):
            job.model.become(1)
            job.save(1)
            raise ZeroDivisionError

    outcomes = try_ranks(3, job, launcher=True)
    assert [each.finished and not each.error for each in outcomes] == [True, False, True], outcomes
    assert_whole(tmp_path / "mirror", 1)
