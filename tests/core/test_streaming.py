"""The quick ways in which bytes travel between tensors and files give the same bytes as the slow ones."""

import errno
import os
import random
import sys
import tempfile
import threading
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import distckpt
from distckpt import CheckpointManager, StorageError
from distckpt.format import reader
from distckpt.format.datafile import BLOCK, Checksums, dtype_name
from distckpt.format.manifest import checksum
from distckpt.format.memory import bytes_of
from distckpt.format.writer import _has_nan
from distckpt.saving.staging import Stage
from distckpt.storage import posix
from tests.support.ranks import run_alone
from tests.support.stores import intercept, refusal

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can ask its page cache")


@pytest.mark.parametrize("size", [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK])
def test_checksums_do_not_depend_on_how_the_bytes_arrive(size):
    rng, checksums = random.Random(size), Checksums()
    data = memoryview(rng.randbytes(size))
    for parts in (0, 1, 20):
        cuts = [0, *sorted(rng.randint(0, size) for _ in range(parts)), size]
        for start, end in pairwise(cuts):
            checksums.add(data[start:end])
        assert checksums.end_extent() == "".join(checksum(data[at:][:BLOCK]) for at in range(0, size, BLOCK))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_nan_is_found_at_any_place_even_behind_infinities(dtype):
    values = torch.rand(1001, dtype=dtype)
    values[::7], values[3::7] = torch.inf, -torch.inf
    assert not _has_nan(bytes_of(values), dtype_name(dtype))
    for at in range(len(values)):
        spoiled = values.clone()
        spoiled[at] = torch.nan if at % 2 else -torch.nan
        assert _has_nan(bytes_of(spoiled), dtype_name(dtype)), at


@pytest.mark.parametrize("threads", [1, 2])
def test_the_stage_copies_large_tensors_of_any_layout(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    stage = Stage()
    for turn in range(2):
        big = torch.rand(600, 600)
        tensors = [big, big.T if turn else big, big[100:], torch.rand(3), big[:, ::2], big[:0]]
        assert all(map(torch.equal, stage.copy(tensors), tensors))


def test_dcp_is_asked_once_for_tensors_that_are_cut_alike(tmp_path, monkeypatch):
    saved = {f"{rows}.{at}": torch.rand(rows, 3) for rows in (2, 4) for at in range(20)}
    fresh, asked = {key: torch.zeros_like(each) for key, each in saved.items()}, []
    real = reader.create_read_items_for_chunk_list
    monkeypatch.setattr(reader, "create_read_items_for_chunk_list", lambda *a: asked.append(a[0]) or real(*a))
    with CheckpointManager(tmp_path, {"x": saved}) as manager:
        manager.save(1)
    distckpt.load(tmp_path, {"x": fresh}, only="x")
    assert len(asked) == 2 and all(torch.equal(fresh[key], saved[key]) for key in saved)


class Cache:
    """Stands for the page cache, which starts empty. `copied` counts the bytes of reads that may wait."""

    def __init__(self, patch, directory, keeps=True):
        self.end = self.copied = self.fetched = 0

        def read(real, descriptor, buffers, offset, flags=0):
            if not flags:
                self.copied += len(buffers[0])
                return real(descriptor, buffers, offset)
            if offset >= self.end:
                raise BlockingIOError
            return real(descriptor, [buffers[0][: self.end - offset]], offset)

        def send(real, nowhere, descriptor, offset, size):
            self.fetched += (count := real(nowhere, descriptor, offset, size))
            self.end = offset + count if keeps else 0
            return count

        intercept(patch, "preadv", directory, read)
        intercept(patch, "sendfile", directory, send, argument=1)


def saved_weights(root):
    with CheckpointManager(root, {"weights": (weights := torch.rand(5 * BLOCK))}) as manager:
        return weights, f"{manager.save(1).path}/weights"


def loaded_weights(root, **options):
    distckpt.load(root, {"weights": (weights := torch.zeros(5 * BLOCK))}, **options)
    return weights


@linux
def test_a_cold_file_is_copied_only_once(tmp_path, monkeypatch):
    weights, folder = saved_weights(tmp_path)
    cache = Cache(monkeypatch, folder)
    assert torch.equal(loaded_weights(tmp_path), weights)
    assert cache.copied <= BLOCK and cache.fetched <= weights.nbytes


@linux
@pytest.mark.parametrize("fault", ["nothing is kept", "sendfile is refused"])
def test_a_cache_that_does_not_help_is_soon_left_alone(tmp_path, monkeypatch, fault):
    weights, folder = saved_weights(tmp_path)
    cache = Cache(monkeypatch, folder, keeps=False)
    if fault == "sendfile is refused":
        intercept(monkeypatch, "sendfile", folder, refusal(errno.EINVAL), argument=1)
    assert torch.equal(loaded_weights(tmp_path), weights)
    assert cache.fetched <= 8 * BLOCK


@linux
def test_waiting_for_the_cache_has_a_deadline(tmp_path):
    def job():
        _, folder = saved_weights(tmp_path)
        Cache(patch := pytest.MonkeyPatch(), folder)
        intercept(patch, "sendfile", folder, lambda *_: threading.Event().wait(), argument=1)
        with pytest.raises(StorageError, match="made no progress"):
            loaded_weights(tmp_path, timeout=1)

    run_alone(job)


@pytest.mark.skipif(posix.mount_of("/dev/shm")[1] != "tmpfs", reason="needs a tmpfs")
def test_a_tmpfs_is_read_with_no_thread_between(monkeypatch):
    def read(real, descriptor, buffers, *rest):
        aside.append(len(buffers[0]) * (threading.current_thread().name == "distckpt-storage"))
        return real(descriptor, buffers, *rest)

    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        (weights, folder), aside = saved_weights(Path(root)), []
        intercept(monkeypatch, "preadv", folder, read)
        assert torch.equal(loaded_weights(root), weights) and 0 < sum(aside) <= BLOCK
    with open(os.devnull) as other:
        assert not posix.is_in_memory(other.fileno())
