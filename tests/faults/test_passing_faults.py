"""Faults that go away when tried again, met through the manager."""

import errno
import logging
import os
import time
from collections import Counter
from types import SimpleNamespace

import pytest

import distckpt
from distckpt import StorageError
from distckpt.run import commit as directory
from tests.faults.job import FORMATS, Job, files_in, fill, leftovers, resumed
from tests.faults.operations import READS, WRITES, failing, watching
from tests.support.ranks import run_ranks
from tests.support.stores import intercept

each_format = pytest.mark.parametrize("format", FORMATS)


@each_format
@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO], ids=errno.errorcode.get)
def test_a_run_goes_on_though_every_operation_fails_the_first_time(root, format, code):
    def run(rank):
        logging.disable(logging.WARNING)
        seen = Counter()

        def once(kind, path):
            # A retry takes a new temporary name, and one listing opens many directories.
            key = kind, "temporary" if ".distckpt-tmp-" in path else path
            seen[key] += 1
            if seen[key] == 1:
                failing(code)()

        with watching(root, (*WRITES, *READS), once):
            with Job(root, format=format, keep_last=1, reuse_unchanged=True) as job:
                for step in (1, 2):
                    seen.clear()
                    saved = job.commit(step)
            seen.clear()
            assert resumed(root, format=format) == (2, 2)
        assert rank or leftovers(root, [saved]) == []

    run_ranks(2, run, launcher=True)


@pytest.mark.parametrize("call", ["fsync", "close"])
@pytest.mark.parametrize("lasting", [False, True], ids=["passing", "lasting"])
def test_data_that_is_lost_at_flush_or_close_is_written_again_or_fails_the_save(root, call, lasting):
    def run(rank):
        hit = set()

        def lose(kind, path):
            if rank == 1 and path.endswith(".safetensors") and (lasting or path not in hit):
                hit.add(path)
                with open(path, "r+b") as file:  # the size stays right, so only the error tells
                    file.write(bytes(os.path.getsize(path)))
                failing(errno.EIO)()

        with Job(root, format="sharded", keep_last=1) as job:
            job.commit(1)
            with watching(root, [call], lose):
                if lasting:
                    with pytest.raises(StorageError, match=r"(?s)rank 1 could not write.*step 1 is intact"):
                        job.commit(2)
                else:
                    job.commit(2)
        assert bool(hit) == bool(rank)
        return resumed(root)

    assert run_ranks(2, run, launcher=True) == [(1, 1) if lasting else (2, 2)] * 2


class Unseen:
    """Hides the files that `matches` picks from this process, for a number of looks at each."""

    def __init__(self, patch, root, matches, looks):
        self.matches, self.looks, self.missed = matches, looks, Counter()
        for name in ("stat", "open"):
            intercept(patch, name, root, self._call)

    def _call(self, real, path, *args, **kwargs):
        if self.matches(str(path)) and self.missed[path] < self.looks:
            self.missed[path] += 1
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return real(path, *args, **kwargs)


def of_rank(rank):
    return lambda path: os.path.basename(path).startswith(f"{rank:05d}-")


def test_a_commit_waits_for_files_that_rank_0_cannot_see_yet(root):
    def run(rank):
        with Job(root, format="sharded") as job, pytest.MonkeyPatch.context() as patch:
            unseen = Unseen(patch, root, of_rank(1), 0 if rank else 3)
            job.commit(1)
        assert rank or set(unseen.missed.values()) == {3}
        return resumed(root)

    assert run_ranks(2, run, launcher=True) == [(1, 1)] * 2


def test_a_file_that_never_arrives_fails_the_save_within_the_timeout(root):
    def run(rank):
        with Job(root, format="sharded", keep_last=1, timeout=60) as job:
            job.commit(1)
            with pytest.MonkeyPatch.context() as patch:
                Unseen(patch, root / "step-00000002", of_rank(1), 0 if rank else 10**6)
                if rank == 0:
                    clock = iter(range(0, 10**6, 25))
                    hurried = SimpleNamespace(monotonic=clock.__next__, sleep=lambda _: None, time=time.time)
                    patch.setattr(directory, "time", hurried)
                with pytest.raises(StorageError, match=r"(?s)did not arrive.*00001-.*step 1 is intact"):
                    job.commit(2)
        return resumed(root)

    assert run_ranks(2, run, launcher=True) == [(1, 1)] * 2


@each_format
@pytest.mark.parametrize(("blind", "looks"), [(0, 6), (1, 2), (1, 10**6)])
@pytest.mark.parametrize("ending", ["manifest.json", ".safetensors"])
def test_a_file_that_one_node_cannot_see_yet_causes_no_fallback(root, format, blind, looks, ending):
    def run(rank):
        fill(root, [1, 2], format=format)
        with pytest.MonkeyPatch.context() as patch:
            unseen = Unseen(
                patch, root / "step-00000002", lambda p: p.endswith(ending), looks * (rank == blind)
            )
            assert resumed(root) == (2, 2)
        assert bool(unseen.missed) == (rank == blind)

    run_ranks(2, run, launcher=True)


@pytest.mark.parametrize("where", ["", "step-00000002"], ids=["root", "checkpoint"])
def test_read_waits_for_a_file_that_it_cannot_see_yet(root, monkeypatch, where):
    fill(root, [1, 2])
    unseen = Unseen(monkeypatch, root / "step-00000002", of_rank(0), 5)
    assert distckpt.read(root / where)["model"]["weight"][0, 0] == 2001
    assert set(unseen.missed.values()) == {5}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT], ids=errno.errorcode.get)
def test_a_full_disk_is_not_tried_again_and_costs_no_older_checkpoint(root, code):
    attempts = []

    def full(kind, path):
        if path.endswith(".safetensors"):
            attempts.append(path)
            failing(code)()

    with Job(root, keep_last=1) as job:
        job.commit(1)
        before = files_in(root)
        with watching(root, ["close"], full), pytest.raises(StorageError, match=r"step 1 is intact.*bytes\)"):
            job.commit(2)
    assert len(attempts) == len(set(attempts)) > 0
    assert files_in(root) == before
