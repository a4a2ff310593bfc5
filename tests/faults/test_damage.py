"""Damage to the newest checkpoint, and faults of the storage that must not be taken for damage."""

import errno
import logging.handlers
import os
import re
import shutil
from contextlib import contextmanager

import pytest
import torch.distributed as dist

import distckpt
from distckpt import CorruptCheckpointError, StorageError
from tests.faults.job import Job, Model, files_in, fill, leftovers, rank, resumed
from tests.faults.operations import READS, At, failing, watching
from tests.support.ranks import run_ranks


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


HARMS = {
    "flip the first byte": lambda data: flipped(data, 0),
    "flip the last byte": lambda data: flipped(data, len(data) - 1),
    "truncate": lambda data: data[:-1],
    "empty": lambda data: b"",
    "delete": lambda data: None,
}


def on_rank_0(work, *args):
    if dist.is_initialized():
        dist.barrier()
    if rank() == 0:
        work(*args)
    if dist.is_initialized():
        dist.barrier()


def put(path, data):
    path.unlink() if data is None else path.write_bytes(data)


@contextmanager
def warnings():
    handler = logging.handlers.BufferingHandler(1000)
    logging.getLogger("distckpt").addHandler(handler)
    yield handler.buffer
    logging.getLogger("distckpt").removeHandler(handler)


@pytest.mark.parametrize(("ranks", "format"), [(1, "full"), (1, "sharded"), (2, "full"), (2, "sharded")])
def test_any_harm_to_any_file_is_named_and_all_ranks_fall_back_together(root, ranks, format):
    def run(rank):
        fill(root, [1, 2], format=format)
        newest, count = root / "step-00000002", 0
        for name, data in files_in(newest).items():
            for number, harm in enumerate(HARMS.values()):
                on_rank_0(put, newest / name, harm(data))
                named = pytest.raises(CorruptCheckpointError, match=re.escape(str(newest / name)))
                with Job(root, format=format) as job, warnings() as logged:
                    # The first call to meet the damage takes turns, as the manager then remembers it.
                    calls = [lambda: job.load(2), job.load, lambda: distckpt.load(root, {"model": Model()})]
                    if number % 2:
                        with named:
                            calls[count % 3]()
                    assert job.resumed() == (1, 1)
                    assert rank or any(str(newest / name) in each.getMessage() for each in logged)
                    assert [each.step for each in job.checkpoints()] == [1]
                    with named:
                        job.load(2)
                on_rank_0(put, newest / name, data)
                count += 1
        assert resumed(root) == (2, 2)
        return count

    print(f"\nharms: {run_ranks(ranks, run, process_group=ranks > 1, launcher=ranks > 1)[0]}")


@pytest.mark.parametrize("harm", HARMS)
def test_calls_without_a_manager_name_the_file_and_do_not_fall_back(root, harm):
    fill(root, [1, 2])
    newest = root / "step-00000002"
    for name, data in files_in(newest).items():
        put(newest / name, HARMS[harm](data))
        for path in (root, newest):
            for call in (distckpt.read, lambda path: distckpt.load(path, {"model": Model()})):
                with pytest.raises(CorruptCheckpointError, match=re.escape(name)):
                    call(path)
        put(newest / name, data)


def test_every_byte_of_a_manifest_and_of_a_data_file_is_covered(root):
    fill(root, [1])
    newest = root / "step-00000001"
    for path in (newest / "manifest.json", *newest.glob("model/*.safetensors")):
        data = path.read_bytes()
        for position in range(len(data)):
            path.write_bytes(flipped(data, position))
            with pytest.raises(CorruptCheckpointError, match=re.escape(path.name)):
                distckpt.read(newest, only=["model"])
        path.write_bytes(data)


def keep_only_rng(directory):
    for path in directory.iterdir():
        if path.name != "rng":
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_folder_with_only_its_rng_state_is_passed_over_and_stays_until_its_step_is_saved(root, ranks):
    def run(rank):
        fill(root, [1, 3])
        on_rank_0(keep_only_rng, root / "step-00000003")
        with Job(root, keep_last=1) as job:
            with pytest.raises(CorruptCheckpointError, match=r"step-00000003/manifest\.json is missing"):
                job.load(3)
            assert job.resumed() == (1, 1)
            job.commit(2)
            assert sorted(os.listdir(root)) == ["step-00000002", "step-00000003"]
            assert job.load("latest").step == 2, "the damage is older than this commit"
            assert leftovers(root, [job.commit(3)]) == []

    run_ranks(ranks, run, process_group=ranks > 1)


def harm_model(directory, harm="flip the last byte"):
    path = next(directory.glob("model/*.safetensors"))
    put(path, HARMS[harm](path.read_bytes()))
    return path


@pytest.mark.parametrize("harm", ["flip the last byte", "delete"])
def test_with_no_good_checkpoint_resume_raises_and_does_not_start_again(root, harm):
    fill(root, [1, 2])
    paths = [harm_model(directory, harm) for directory in root.iterdir()]
    before = files_in(root)
    with pytest.raises(CorruptCheckpointError, match="none that can be resumed") as caught:
        resumed(root, keep_last=1)
    assert all(str(path) in str(caught.value) for path in paths)
    assert files_in(root) == before


def test_a_checkpoint_that_failed_its_checksum_is_not_resumed_after_the_run_has_moved_on(root):
    fill(root, [1, 5])
    harm_model(root / "step-00000005")
    with Job(root) as job:
        assert job.resumed() == (1, 1)
        job.commit(2)
    assert [each.step for each in distckpt.list_checkpoints(root)] == [1, 2]
    assert resumed(root) == (2, 2)


def test_a_damaged_checkpoint_displaces_no_good_one(root):
    with Job(root, keep_last=2) as job:
        job.commit(1)
        job.commit(2)
        harm_model(root / "step-00000002", "delete")
        job.commit(3)
        assert [each.step for each in job.checkpoints()] == [1, 3]


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO], ids=errno.errorcode.get)
def test_storage_that_fails_at_any_read_raises_and_rolls_nothing_back(root, code):
    def run(rank):
        fill(root, [1, 2], format="sharded")
        before, count = files_in(root), 0
        with Job(root, keep_last=1) as job:
            for victim in (0, 1):
                for number in range(1000):
                    fault = At(number if rank == victim else -1, failing(code), onwards=True)
                    try:
                        with watching(root, READS, fault):
                            assert job.resumed() == (2, 2)
                        break
                    except StorageError as error:
                        assert f"rank {victim} could not" in str(error)
                        count += 1
            assert [each.step for each in job.checkpoints()] == [1, 2]
        assert files_in(root) == before
        return count

    assert run_ranks(2, run, launcher=True)[0] > 20


def test_damage_on_one_rank_causes_no_fallback_while_another_cannot_read(root):
    def run(rank):
        fill(root, [1, 2], format="sharded")
        on_rank_0(
            lambda: [put(path, flipped(path.read_bytes(), 9)) for path in root.glob("*2/model/00000-*")]
        )
        with (
            Job(root) as job,
            watching(root / "step-00000002/model", ["preadv"] * rank, failing(errno.EACCES)),
            pytest.raises(StorageError, match="permission denied"),
        ):
            job.resume()

    run_ranks(2, run, launcher=True)
