"""Single attempts at file operations, asking as little of the file system as they can."""

import ctypes
import errno
import functools
import os
import re
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from distckpt.storage.base import TEMPORARY_PREFIX
from distckpt.storage.retry import FaultError, Kind

UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP}

MOUNT_TABLE = "/proc/self/mounts"

_ACCESS_LIST = "system.posix_acl_access"
_GATHER_BELOW = 64 << 10
_GATHER_UP_TO = 512 << 10
_WRITE_BACK_EVERY = 16 << 20
_SYNC_FILE_RANGE_WRITE = 2
_GET_SEALS = 1034  # which a Python that was built on old headers has no name for


SILENT_SECONDS = 3600
"""How long a file must stay unchanged before its writer counts as dead, where we cannot ask."""


_TEMPORARY = re.compile(re.escape(TEMPORARY_PREFIX) + r"([0-9a-f]{16})-([0-9]{1,9})-[0-9a-f]{16}")


@contextmanager
def ignoring(codes: set[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


def status(path: str, *, follow: bool = True) -> os.stat_result | None:
    """None only if nothing is there: `os.path.exists` would say that of a broken mount too."""
    with ignoring(ABSENT):
        return os.stat(path) if follow else os.lstat(path)
    return None


def is_link(path: str) -> bool:
    found = status(path, follow=False)
    return found is not None and stat.S_ISLNK(found.st_mode)


def entries(directory: str) -> list[os.DirEntry[str]]:
    with ignoring(ABSENT), os.scandir(directory) as found:
        return list(found)
    return []


def write_file(
    path: str, buffers: Iterable[memoryview], progress: Callable[[], None], mode: int = 0o666
) -> None:
    """Write and sync a file. An error from close counts: NFS and FUSE report lost data there."""
    old = status(path, follow=False)
    if old is not None and (not stat.S_ISREG(old.st_mode) or old.st_nlink > 1):
        os.unlink(path)  # writing in place would change a file that has another name
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    except FileNotFoundError:
        raise unseen(os.path.dirname(path), "its directory does not exist") from None
    written = queued = 0
    try:
        for buffer in _gathered(buffers):
            written += len(buffer)
            while buffer:
                buffer = buffer[os.write(descriptor, buffer) :]
            if written - queued >= _WRITE_BACK_EVERY:
                _start_write_back(descriptor, queued, written - queued)
                queued = written
            progress()
        with ignoring(UNSUPPORTED):
            _sync(descriptor)
    except BaseException:
        try:
            # rclone stores an unwritten file only after close has returned, too late for its removal.
            if not written:
                with suppress(OSError):
                    os.write(descriptor, b"\0")
        finally:
            with suppress(OSError):
                os.close(descriptor)
        raise
    os.close(descriptor)


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        import fcntl

        with ignoring(UNSUPPORTED | {errno.ENOTTY}):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _start_write_back(descriptor: int, offset: int, size: int) -> None:
    """Keep the disk busy while we hash and copy. It is only a hint: fsync reports any error."""
    if (sync_file_range := _sync_file_range()) is not None:
        sync_file_range(descriptor, offset, size, _SYNC_FILE_RANGE_WRITE)


@functools.cache
def _sync_file_range() -> Callable[[int, int, int, int], int] | None:
    """Linux has it, and the os module does not."""
    function = getattr(ctypes.CDLL(None), "sync_file_range", None)
    if function is not None:
        function.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
    return function


def _gathered(buffers: Iterable[memoryview]) -> Iterator[memoryview]:
    """Join runs of tiny buffers, which cost less to copy than to write one by one."""
    run = bytearray()
    for buffer in buffers:
        large = len(buffer) >= _GATHER_BELOW
        if not large:
            run += buffer
        if run and (large or len(run) >= _GATHER_UP_TO):
            yield memoryview(run)
            run = bytearray()
        if large:
            yield buffer
    if run:
        yield memoryview(run)


def replace(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except FileNotFoundError:  # how NFS answers a rename that it did, if its first reply was lost
        raise unseen(source, "the temporary file vanished") from None


def copy_access(source: str, old: os.stat_result, target: str) -> None:
    """Give `target` the owner, group, permissions and access list of `source`, as far as we may."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.chown(target, owner, group)
    with suppress(OSError):
        os.chmod(target, stat.S_IMODE(old.st_mode))
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(target, _ACCESS_LIST, os.getxattr(source, _ACCESS_LIST))


def mount_of(path: str) -> tuple[str, str]:
    """The mount point above a path, and its type of file system. Empty where the system does not say."""
    found, inside = ("", ""), f"{os.path.realpath(path)}/"
    with suppress(OSError), open(MOUNT_TABLE, "rb") as table:
        for line in table:
            _, escaped, kind, *_ = line.split(b" ")
            point = os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped))
            if inside.startswith(f"{point.rstrip('/')}/") and len(point) >= len(found[0]):
                found = point, os.fsdecode(kind)
    return found


def sync_directory(path: str) -> None:
    # Many mounts cannot sync a directory, and a parent may be one that we can enter but not open.
    with ignoring(UNSUPPORTED | {errno.EACCES, errno.EPERM, errno.EBADF, errno.EROFS, errno.ENOENT}):
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def open_to_read(path: str) -> tuple[int, int]:
    """Return a regular file's descriptor and size."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang us
    try:
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise FaultError(Kind.MISSING, "it is not a regular file")
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor, found.st_size


def is_in_memory(descriptor: int) -> bool:
    """Whether the file is on a tmpfs, where no read can hang. Only those files have seals."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, _GET_SEALS)
            return True
    return False


def bring_into_cache(descriptor: int, offset: int, size: int) -> bool:
    """Read bytes without copying them anywhere. It is only a hint: the real read reports any error."""
    if sys.platform == "linux":
        with suppress(OSError), open(os.devnull, "wb", buffering=0) as nowhere:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            return os.sendfile(nowhere.fileno(), descriptor, offset, size) > 0
    return False


def unseen(path: str, reason: str) -> FaultError:
    """The fault for a path that should exist. Opening its parents makes NFS forget that it did not."""
    parent = os.path.dirname(path)
    for directory in (os.path.dirname(parent), parent):
        with suppress(OSError):
            os.scandir(directory).close()
    return FaultError(Kind.UNSEEN, reason)


def temporary_name() -> str:
    """A name for `publish` to write under, which tells whose file it is."""
    return f"{TEMPORARY_PREFIX}{process_table()}-{os.getpid()}-{os.urandom(8).hex()}"


def is_abandoned(name: str, modified: float | None) -> bool:
    """Whether this is a temporary file whose writer has ended, or has long been silent."""
    if (writer := _TEMPORARY.fullmatch(name)) is None:
        return False
    if modified is not None and time.time() - modified > SILENT_SECONDS:
        return True
    return has_ended(writer[1], int(writer[2]))


def has_ended(table: str, pid: int) -> bool:
    """Whether a process is known to have ended, given its `process_table`."""
    return table == process_table() and not _is_running(pid)


def process_table() -> str:
    """The same wherever process ids mean the same. Machines and containers may share a host name."""
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts += Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)  # another user's process refuses
    return True
