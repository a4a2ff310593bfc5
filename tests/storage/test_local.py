"""Disks and mounts: durability, passing faults, full disks, links and Google Drive."""

import errno
import os
import random
import stat
from pathlib import Path

import pytest

from distckpt.errors import CheckpointPathError, StorageError
from distckpt.storage import (
    MissingFileError,
    StorageFullError,
    open_directory,
    open_file,
    require_directory,
    retry,
)
from tests.storage.helpers import MIB, get, noise, on, operations, put, read_range, through_one_buffer
from tests.support.servers import TMPFS_BYTES
from tests.support.stores import intercept, path_of, refusal


@pytest.fixture
def root(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def disk(root):
    return open_directory(root)


@pytest.fixture
def spoil(monkeypatch, root):
    """Make calls of `os.<name>` fail, after `skip` good ones. Returns the failures still to come."""

    def install(name, code, times=1, skip=0):
        plan = [code] * times + [None] * skip

        def call(real, *args, **kwargs):
            if plan and plan.pop():
                if name == "close":
                    real(*args)
                refusal(code)(real)
            return real(*args, **kwargs)

        intercept(monkeypatch, name, root, call)
        return plan

    return install


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """The calls that change or sync something, as "name path"."""
    seen = []
    for name in ("write", "fsync", "replace", "mkdir"):

        def call(real, *args, name=name, **kwargs):
            path = os.path.relpath(path_of(args[0]), tmp_path)
            seen.append(f"{name} {path.partition('-tmp-')[0]}")
            return real(*args, **kwargs)

        intercept(monkeypatch, name, tmp_path, call)
    return seen


def test_publish_syncs_the_data_then_renames_then_syncs_the_name(disk, calls):
    disk.publish("file", lambda: [b"data"])
    assert calls == ["write run/.distckpt", "fsync run/.distckpt", "replace run/.distckpt", "fsync run"]


def test_each_new_directory_is_synced_into_its_parent(tmp_path, calls):
    open_directory(tmp_path / "a/b").make_directory("c")
    assert calls == ["mkdir a", "fsync .", "mkdir a/b", "fsync a", "mkdir a/b/c", "fsync a/b"]


def test_tiny_buffers_share_writes_and_large_ones_are_not_copied(disk, root, monkeypatch):
    large, written = bytearray(MIB), []
    intercept(monkeypatch, "write", root, lambda real, fd, data: written.append(data) or real(fd, data))
    disk.write("file", lambda: [*[b"tiny"] * 10_000, large], 40_000 + MIB)
    assert [len(data) for data in written] == [40_000, MIB]
    assert written[1].obj is large


def test_short_writes_and_reads_are_completed(disk, root, monkeypatch):
    intercept(monkeypatch, "write", root, lambda real, fd, data: real(fd, data[:999]))
    intercept(monkeypatch, "read", root, lambda real, fd, count: real(fd, min(count, 999)))
    intercept(monkeypatch, "preadv", root, lambda real, fd, into, at: real(fd, [into[0][:999]], at))
    put(disk, "file", noise(100_000))
    assert get(disk, "file") == read_range(disk, "file", 0, 100_000) == noise(100_000)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO, errno.ECONNRESET], ids=errno.errorcode.get)
@pytest.mark.parametrize("name", ["open", "write", "fsync", "close", "replace"])
def test_a_passing_fault_rewrites_the_file_from_its_start(disk, root, spoil, name, code):
    starts = []

    def content():
        starts.append(1)
        return through_one_buffer(noise(200_000), 70_000)()

    left = spoil(name, code, times=2, skip=name == "write")
    (disk.publish if name == "replace" else disk.write)("file", content, 200_000)
    assert (left, len(starts)) == ([], 1 if name == "open" else 3)
    assert (os.listdir(root), get(disk, "file")) == (["file"], noise(200_000))


def test_a_rename_whose_reply_was_lost_still_publishes(disk, root, monkeypatch):
    lost = [True]

    def replace(real, *paths):
        real(*paths)
        if lost and lost.pop():
            real(*paths)

    intercept(monkeypatch, "replace", root, replace)
    disk.publish("file", lambda: [b"data"])
    assert (lost, os.listdir(root), get(disk, "file")) == ([], ["file"], b"data")


def test_a_stale_handle_is_reopened_for_reading(disk, spoil):
    put(disk, "file")
    left, opens = spoil("preadv", errno.ESTALE, times=3), spoil("open", 0, times=0, skip=10)
    assert read_range(disk, "file", 1, 4) == b"ata"
    assert (left, len(opens)) == ([], 6)


def test_what_another_node_made_is_awaited(disk, spoil):
    spoil("open", errno.ENOENT, times=3)
    disk.write("file", lambda: [b"data"], 4)
    spoil("open", errno.ENOENT, times=3)
    assert read_range(disk, "file", 0, 4) == b"data"


@pytest.mark.parametrize("code", [errno.EACCES, errno.ENOTCONN, errno.ESTALE], ids=errno.errorcode.get)
def test_a_forbidden_or_dead_mount_does_not_look_empty(disk, root, monkeypatch, code):
    monkeypatch.setattr(retry, "PATIENCE", 0)
    with monkeypatch.context() as broken:
        for name in ("open", "stat", "lstat", "scandir", "unlink", "rmdir"):
            intercept(broken, name, root, refusal(code))
        for operation in [*operations(disk), lambda: require_directory(disk, for_writing=False)]:
            with pytest.raises(
                StorageError, match=f"(?i)^could not .* {root}.*: {os.strerror(code)}"
            ) as caught:
                operation()
            assert not isinstance(caught.value, MissingFileError)


@pytest.mark.parametrize("name", ["write", "fsync", "close"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EACCES], ids=errno.errorcode.get)
def test_a_lasting_fault_fails_at_once_and_harms_nothing(disk, root, spoil, name, code):
    put(disk, "old")
    for method, path in [(disk.write, "new"), (disk.publish, "old")]:
        spoil(name, code)
        with pytest.raises(StorageError) as caught:
            method(path, lambda: [b"new"], 3)
        assert str(caught.value) == f"could not write {root}/{path}: {os.strerror(code).lower()}"
        assert isinstance(caught.value, StorageFullError) == (code != errno.EACCES)
    assert (os.listdir(root), get(disk, "old")) == (["old"], b"data")


@on("small_tmpfs")
def test_a_really_full_disk_gets_its_space_back(storage):
    assert storage.free_bytes() == TMPFS_BYTES
    with pytest.raises(StorageFullError, match="no space left on device"):
        put(storage, "file", bytes(TMPFS_BYTES + 1))
    assert storage.free_bytes() == TMPFS_BYTES


def test_retrying_leaves_the_global_random_generator_alone(disk, spoil):
    before = random.getstate()
    spoil("write", errno.EIO, times=3)
    disk.publish("file", lambda: [b"data"])
    assert random.getstate() == before


def test_ctrl_c_leaves_no_file_and_no_descriptor(disk, root):
    def content():
        yield bytes(MIB)
        raise KeyboardInterrupt

    for method in (disk.write, disk.publish):
        with pytest.raises(KeyboardInterrupt):
            method("file", content, 2 * MIB)
    assert os.listdir(root) == []
    assert not [fd for fd in Path("/proc/self/fd").iterdir() if str(root) in os.path.realpath(fd)]


@on("bare_store", "drive")
def test_free_space_is_unknown_where_the_figure_means_nothing(storage):
    assert storage.free_bytes() is None


def test_replacing_keeps_the_link_and_the_permissions(root, tmp_path):
    (target := tmp_path / "blob").write_bytes(b"old")
    target.chmod(0o660)
    (root / "best.safetensors").symlink_to(target)
    parent, name = open_file(root / "best.safetensors", for_writing=True)
    parent.publish(name, lambda: [b"new"])
    assert name == "best.safetensors"
    assert (root / name).is_symlink()
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", 0o660)


def test_a_link_to_a_file_yet_to_come_is_written_through(root, tmp_path):
    (root / "best.pt").symlink_to(tmp_path / "best.pt")
    parent, name = open_file(root / "best.pt", for_writing=True)
    parent.publish(name, lambda: [b"new"])
    assert (tmp_path / "best.pt").read_bytes() == b"new"


def test_writing_over_a_duplicate_spares_the_original(disk):
    put(disk, "a")
    assert disk.duplicate("a", "b")
    put(disk, "b", b"other")
    assert get(disk, "a") == b"data"


def test_nothing_is_removed_through_a_link(disk, root, tmp_path):
    (tmp_path / "mine/empty").mkdir(parents=True)
    (precious := tmp_path / "mine/file").write_bytes(b"precious")
    (root / "step").mkdir()
    links = {"step/dir": precious.parent, "step/file": precious, "linked": precious.parent}
    for name, target in (links | {"step/broken": "nowhere", "step/loop": "loop"}).items():
        (root / name).symlink_to(target)
    assert list(map(sorted, disk.listing("step"))) == [["dir"], ["broken", "file", "loop"]]
    assert {path: info.size for path, info in disk.walk("step").items()} == {"file": 8}
    disk.remove(["step/dir/file", "linked/file", "step/file"])
    disk.remove_directory("linked/empty")
    assert not disk.unlink_if_link("step")
    disk.remove_directory("step")
    assert disk.unlink_if_link("linked")
    assert os.listdir(root) == []
    assert (precious.read_bytes(), sorted(os.listdir(precious.parent))) == (b"precious", ["empty", "file"])


def test_a_pipe_in_place_of_a_file_does_not_hang_a_reader(disk, root):
    os.mkfifo(root / "manifest.json")
    for read in (lambda: get(disk, "manifest.json"), lambda: read_range(disk, "manifest.json", 0, 1)):
        with pytest.raises(MissingFileError, match="not a regular file"):
            read()


def test_drive_must_be_mounted_even_if_its_folders_exist(unmounted_drive, tmp_path):
    os.makedirs(unmounted_drive.url)
    (tmp_path / "shortcut").symlink_to(unmounted_drive.url)
    for path in (unmounted_drive.url, tmp_path / "shortcut"):
        with pytest.raises(CheckpointPathError, match=r"not mounted.*drive\.mount"):
            require_directory(open_directory(path), for_writing=True)
        with pytest.raises(CheckpointPathError, match="not mounted"):
            open_file(f"{path}/model.pt", for_writing=True)
    assert not open_directory(tmp_path / "content/drive2").syncs_late


@on("drive")
def test_drives_bin_receives_only_empty_files(storage, place):
    assert storage.syncs_late
    put(storage, "file")
    storage.remove(["file"])
    with pytest.raises(ValueError, match="announced"):
        storage.write("partial", lambda: [bytes(MIB)], 2 * MIB)
    assert place.binned_sizes() == [0, 0]


def test_emptying_on_drive_spares_shared_content(disk, root, tmp_path, monkeypatch):
    monkeypatch.setattr("distckpt.storage.drive.MOUNT_POINT", str(root))
    put(disk, "kept")
    assert disk.syncs_late
    assert disk.duplicate("kept", "hard")
    (root / "soft").symlink_to("kept")
    disk.remove(["hard", "soft"])
    assert (os.listdir(root), get(disk, "kept")) == (["kept"], b"data")
