"""Mounts of buckets and of Drive, who may read a replaced file, and other operating systems."""

import errno
import fcntl
import os
import shutil
import sys
import time

import pytest
import torch

import distckpt
from distckpt import CheckpointError, CheckpointManager, CheckpointPathError, StorageError
from distckpt.storage import drive, open_directory, posix, require_directory, retry
from tests.storage.helpers import MIB, get
from tests.support.ranks import run_ranks
from tests.support.stores import intercept, refusal


@pytest.mark.servers
def test_two_nodes_save_shards_through_their_own_mounts_of_one_bucket(two_mounts, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.1)
    monkeypatch.setattr(retry, "sleep", time.sleep)  # each mount really takes time to see the other's work

    def job(rank):
        root = two_mounts[rank].url
        state = {"mine": torch.full([MIB // 2], float(rank)), "shared": torch.ones(3)}
        with CheckpointManager(root, state, format="sharded", keep_last=1) as manager:
            assert shutil.disk_usage(root).free <= MIB < state["mine"].nbytes
            for step in (1, 2):
                state["mine"] += 10
                manager.save(step)
            state["mine"].zero_()
            return manager.resume(), state["mine"].unique().tolist(), len(manager.checkpoints())

    assert run_ranks(2, job) == [(2, [20], 1), (2, [21], 1)]


def test_a_writer_makes_its_own_folders_but_revives_no_swept_checkpoint(tmp_path):
    storage = open_directory(tmp_path)
    storage.make_directory("step")
    storage.write("step/model/per-rank/file", lambda: [b"data"], 4)
    assert get(storage, "step/model/per-rank/file") == b"data"
    with pytest.raises(StorageError, match="directory does not exist"):
        storage.write("swept/model/file", lambda: [b"data"], 4)
    assert os.listdir(tmp_path) == ["step"]


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Has the system report a file system of some type, and returns where."""

    def report(kind):
        (table := tmp_path / "mounts").write_text(
            f"a / ext4 rw 0 0\nb {tmp_path}/my\\040mount {kind} rw 0 0\n"
        )
        monkeypatch.setattr(posix, "MOUNT_TABLE", str(table))
        return tmp_path / "my mount"

    return report


@pytest.mark.parametrize(("kind", "trusted"), [("fuse", False), ("fuse.gcsfuse", False), ("fuseblk", True)])
def test_the_free_space_of_a_fuse_mount_is_not_believed(mount, kind, trusted):
    point = mount(kind)
    assert (open_directory(point / "run").free_bytes() is not None) == trusted
    assert open_directory(f"{point}-beside").free_bytes() > 0


def test_drive_is_known_wherever_it_is_mounted(mount):
    assert open_directory(mount("fuse.drive") / "MyDrive/run").syncs_late


@pytest.mark.parametrize("path", ["gdrive/run", "gdrive/My Drive/run", "mine/MyDrive", "mine/Shareddrives/a"])
def test_drive_under_another_name_must_be_mounted_too(unmounted_drive, monkeypatch, path):
    content = os.path.dirname(drive.MOUNT_POINT)
    point, storage = f"{content}/{path.partition('/')[0]}", open_directory(f"{content}/{path}")
    with pytest.raises(CheckpointPathError, match=rf"drive\.mount\('{point}'\)"):
        require_directory(storage, for_writing=True)
    monkeypatch.setattr(os.path, "ismount", lambda each: each == point)
    require_directory(storage, for_writing=True)
    assert storage.syncs_late
    assert not open_directory(f"{content}/mine/run").syncs_late


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_replaced_file_keeps_its_owner_and_group(tmp_path):
    (file := tmp_path / "model.pt").touch(0o640)
    os.chown(file, 1234, 5678)
    distckpt.save_file({"weights": torch.ones(1)}, file)
    found = file.stat()
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777, found.st_size > 0) == (1234, 5678, 0o640, True)


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOTCONN], ids=errno.errorcode.get)
def test_a_rank_that_cannot_use_a_local_root_says_why(tmp_path, monkeypatch, caplog, code):
    def job(rank):
        if rank == 1:
            intercept(monkeypatch, "open", tmp_path, refusal(code))
        try:
            with CheckpointManager(tmp_path, {"weights": torch.ones(1)}) as manager:
                return manager.save(1).format, caplog.text
        except StorageError as error:
            return "refused", str(error)

    outcome, text = run_ranks(2, job)[1]
    assert outcome == ("full" if code == errno.EROFS else "refused")
    assert os.strerror(code).lower() in text


def test_windows_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_DIRECTORY")
    calls = [lambda: CheckpointManager(tmp_path, {"weights": torch.ones(1)}), lambda: distckpt.read(tmp_path)]
    for call in [*calls, lambda: distckpt.save_file({}, tmp_path / "model.pt")]:
        with pytest.raises(CheckpointError, match="not on Windows"):
            call()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("code", [0, errno.ENOTSUP, errno.ENOSPC])
def test_macos_is_asked_to_flush_the_drive_itself(tmp_path, monkeypatch, code):
    storage, calls = open_directory(tmp_path), []

    def full_sync(descriptor, command):
        calls.append(command)
        if code:
            refusal(code)(None)

    with monkeypatch.context() as macos:
        macos.setattr(sys, "platform", "darwin")
        macos.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
        macos.setattr(fcntl, "fcntl", full_sync)
        macos.setattr(os, "fsync", lambda _: calls.append("plain"))
        if code == errno.ENOSPC:
            with pytest.raises(StorageError, match="no space"):
                storage.publish("file", lambda: [b"data"])
        else:
            storage.publish("file", lambda: [b"data"])
    assert calls == {0: ["full"] * 2, errno.ENOTSUP: ["full", "plain"] * 2, errno.ENOSPC: ["full"]}[code]
