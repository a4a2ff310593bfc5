"""Directories that behave like awkward mounts, made by wrapping `os`. Forked ranks inherit them."""

import errno
import fcntl
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pytest

from distckpt.storage import drive as drive_module
from tests.support.servers import Place


def path_of(target):
    """The absolute path that a path or an open descriptor stands for."""
    if isinstance(target, int):
        return os.readlink(f"/proc/self/fd/{target}")
    return os.path.abspath(os.fsdecode(target))


def intercept(monkeypatch, name, directory, replacement, argument=0):
    """Call `replacement(real, ...)` in place of `os.<name>(...)` for what lies below `directory`."""
    real = getattr(os, name)

    def wrapper(*args, **kwargs):
        if len(args) > argument and f"{path_of(args[argument])}/".startswith(f"{directory}/"):
            return replacement(real, *args, **kwargs)
        return real(*args, **kwargs)

    monkeypatch.setattr(os, name, wrapper)


def refusal(code):
    def refuse(real, *args, **kwargs):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.fixture
def bare_store(tmp_path, monkeypatch):
    """A root with no rename, chmod, links, directory sync or size, and no seek while writing."""
    mount = tmp_path / "bare"
    mount.mkdir()

    def seek(real, descriptor, *args):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            refusal(errno.ESPIPE)(real)
        return real(descriptor, *args)

    def sync(real, descriptor):
        if os.path.isdir(descriptor):
            refusal(errno.EINVAL)(real)
        real(descriptor)

    for name in ("rename", "replace", "link", "symlink"):
        intercept(monkeypatch, name, mount, refusal(errno.ENOSYS), argument=1)
    for name in ("chmod", "fchmod", "truncate", "ftruncate", "posix_fallocate", "pwrite", "pwritev", "utime"):
        intercept(monkeypatch, name, mount, refusal(errno.ENOTSUP))
    intercept(monkeypatch, "lseek", mount, seek)
    intercept(monkeypatch, "fsync", mount, sync)
    intercept(monkeypatch, "statvfs", mount, lambda *_: os.statvfs_result((512, 512, *[0] * 7, 255)))
    return Place(str(mount / "run"))


@dataclass
class Drive(Place):
    bin: Path = None

    def binned_sizes(self):
        """The sizes of the removed files, which still count against the quota."""
        return [file.stat().st_size for file in self.bin.iterdir()]


@pytest.fixture
def unmounted_drive(tmp_path, monkeypatch):
    """A root under Drive's mount point, with nothing mounted there."""
    monkeypatch.setattr(drive_module, "MOUNT_POINT", str(tmp_path / "content" / "drive"))
    return Place(f"{drive_module.MOUNT_POINT}/MyDrive/run")


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """A root on a mounted Google Drive: it has no links, and removed files go to a bin."""
    mount, trash = tmp_path / "content" / "drive", tmp_path / "bin"
    (mount / "MyDrive").mkdir(parents=True)
    trash.mkdir()
    is_mount, rename = os.path.ismount, os.rename
    monkeypatch.setattr(drive_module, "MOUNT_POINT", str(mount))
    monkeypatch.setattr(os.path, "ismount", lambda path: os.fspath(path) == str(mount) or is_mount(path))
    for name in ("unlink", "remove"):
        intercept(monkeypatch, name, mount, lambda _, path: rename(path, trash / os.urandom(8).hex()))
    for name in ("link", "symlink"):
        intercept(monkeypatch, name, mount, refusal(errno.ENOTSUP), argument=1)
    return Drive(str(mount / "MyDrive" / "run"), bin=trash)


@pytest.fixture
def local(tmp_path):
    return Place(str(tmp_path / "run"))


@pytest.fixture
def memory():
    """A root on fsspec's in-memory file system, which forked ranks do not share."""
    top = f"memory://{os.urandom(8).hex()}"
    yield Place(f"{top}/run")
    with suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm(top, recursive=True)
