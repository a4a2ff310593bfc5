"""A directory in the file system: a disk, NFS, a FUSE mount or Google Drive."""

import errno
import os
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial

from distckpt.storage import drive, posix
from distckpt.storage.base import (
    TEMPORARY_PREFIX,
    Content,
    FileInfo,
    Listing,
    Reader,
    Span,
    fetched_once,
    is_held_open,
)
from distckpt.storage.posix import ABSENT, UNSUPPORTED, ignoring
from distckpt.storage.retry import NO_SAFE_REPLACE, FaultError, Kind, RetryingStorage, checked, diagnose

_NO_RENAME = UNSUPPORTED | {errno.EPERM, errno.EXDEV, errno.EEXIST}
_READ_AT_ONCE = 64 << 20
CROWDED = 256
_OWN_DISKS = ("ext4", "xfs", "btrfs", "tmpfs")
"""Only this kernel changes them. A network's or a bucket's mount may be late with a directory's times."""
_FILES_CLOCK = 5  # CLOCK_REALTIME_COARSE
_THREADS_FROM = 64 << 20


class LocalStorage(RetryingStorage):
    def __init__(self, root: str) -> None:
        self._root = root
        self._listed: dict[tuple[int, ...], tuple[Listing, list[str]]] = {}
        """What a crowded root held, by its stamp."""
        self._stamps_exactly: dict[int, bool] = {}

    @fetched_once
    def syncs_late(self) -> bool:
        return drive.mount_point(self._root) is not None

    @fetched_once
    def _is_fuse(self) -> bool:
        return posix.mount_of(self._root)[1].partition(".")[0] == "fuse"

    def threads_for(self, size: int) -> int:
        """With other files under way, neither disk nor core is idle while one is waited for or synced."""
        return 1 if size < _THREADS_FROM else 4

    def url(self, path: str = "") -> str:
        return os.path.join(self._root, checked(path)) if path else self._root

    def blocking_file(self) -> str | None:
        def look() -> str | None:
            path, found = _nearest_existing(self._root)
            return None if stat.S_ISDIR(found.st_mode) else path

        return self._run("reach", "", look)

    def exists(self) -> bool:
        found = self._run("reach", "", partial(posix.status, self._root))
        return found is not None and stat.S_ISDIR(found.st_mode)

    def listing(self, path: str = "") -> Listing:
        def look() -> Listing:
            plain, links = _scan(self.url(path)) if path else self._scan_root()
            found = Listing(plain.directories[:], plain.files[:])
            for name in links:
                target = posix.status(os.path.join(self.url(path), name))
                (found.directories if target and stat.S_ISDIR(target.st_mode) else found.files).append(name)
            return found

        return self._run("list", path, look)

    def _scan_root(self) -> tuple[Listing, list[str]]:
        """A crowded one is read again only if it may have changed."""
        stamp = self._stamp() if self._listed else ()
        if not stamp or (found := self._listed.get(stamp)) is None:
            found = _scan(self._root)
            self._listed.clear()
            if len(found[0].directories) >= CROWDED:
                self._listed[stamp] = found
        return found

    def _stamp(self) -> tuple[int, ...]:
        """What any change of the root's names from now on will change. Empty if there is nothing so sure."""
        if sys.platform != "linux":
            return ()
        now, found = time.clock_gettime_ns(_FILES_CLOCK), posix.status(self._root)
        # A change in the same tick as the last would get the same time. Some disks count whole seconds.
        if found is None or found.st_ctime_ns >= now or not found.st_ctime_ns % 10**9:
            return ()
        if found.st_dev not in self._stamps_exactly:
            self._stamps_exactly[found.st_dev] = posix.mount_of(self._root)[1] in _OWN_DISKS
        return (found.st_dev, found.st_ino, found.st_ctime_ns) if self._stamps_exactly[found.st_dev] else ()

    def walk(self, path: str) -> dict[str, FileInfo]:
        def look() -> dict[str, FileInfo]:
            files = {}
            pending = [("", self.url(path))]
            while pending:
                prefix, directory = pending.pop()
                for entry in posix.entries(directory):
                    if entry.is_dir(follow_symlinks=False):
                        pending.append((f"{prefix}{entry.name}/", entry.path))
                    elif (found := posix.status(entry.path)) and not stat.S_ISDIR(found.st_mode):
                        files[prefix + entry.name] = FileInfo(found.st_size, found.st_mtime)
            return files

        return self._run("list", path, look)

    def size(self, path: str) -> int | None:
        found = self._run("reach", path, partial(posix.status, self.url(path)))
        return found.st_size if found is not None and stat.S_ISREG(found.st_mode) else None

    def free_bytes(self) -> int | None:
        if self.syncs_late or self._is_fuse:
            return None  # the figure may be that of the mount's cache, or made up
        try:
            space = os.statvfs(_nearest_existing(self._root)[0])
        except OSError:
            return None
        if space.f_blocks <= 0 or space.f_frsize <= 0 or not 0 <= space.f_bavail <= space.f_blocks:
            return None
        # Root may use the reserved blocks, and too low a figure would refuse a save that fits.
        return (max(space.f_bfree, space.f_bavail) if os.geteuid() == 0 else space.f_bavail) * space.f_frsize

    def make_directory(self, path: str) -> None:
        chain = [self.url(path)]
        existing, _ = self._retry("create", path, partial(_nearest_existing, chain[0]))
        while existing not in (chain[-1], parent := os.path.dirname(chain[-1])):
            chain.append(parent)

        def create() -> None:
            for directory in reversed(chain):
                if not os.path.isdir(directory):
                    os.makedirs(directory, exist_ok=True)
                # Even if it was there: whoever made it may have died before syncing it.
                posix.sync_directory(os.path.dirname(directory))

        self._run("create", path, create)

    def sync_directory(self, path: str) -> None:
        self._run("sync", path, partial(posix.sync_directory, self.url(path)))

    def write(self, path: str, content: Content, size: int) -> None:
        def attempt() -> None:
            self._make_folders(path)
            self._write(self.url(path), content, size)

        with self._removed_on_failure(self.url(path)):
            self._run("write", path, attempt)

    def _make_folders(self, path: str) -> None:
        """On a bucket's mount, an empty folder exists only on the node that made it, so each makes its own.

        The topmost is only waited for: it holds a marker, and must stay away once it has been swept.
        """
        folder, top = os.path.dirname(path), path.partition("/")[0]
        if not folder or posix.status(self.url(folder)) is not None:
            return
        if posix.status(self.url(top)) is None:
            unseen = posix.unseen(self.url(top), "its directory does not exist")
            raise FaultError(Kind.LAGGING, unseen.fault.reason) if self._is_fuse else unseen
        parent = self.url(top)
        for name in folder.split("/")[1:]:
            with ignoring({errno.EEXIST, errno.ENOENT}):  # the write reports a parent that has just gone
                os.mkdir(os.path.join(parent, name))
                posix.sync_directory(parent)
            parent = os.path.join(parent, name)

    def publish(self, path: str, content: Content, size: int | None = None) -> None:
        target = self.url(path)
        if self._retry("write", path, partial(posix.is_link, target)):
            target = os.path.realpath(target)
        self._sweep(os.path.dirname(target))
        if not self._retry("write", path, partial(self._publish_by_rename, target, content, size)):
            with self._removed_on_failure(target):
                self._retry("write", path, partial(self._write, target, content, size))
        # No progress is reported from here on: an error from it would deny what has happened.
        self._retry("sync", path, partial(posix.sync_directory, os.path.dirname(target)))

    def _sweep(self, directory: str) -> None:
        """Remove the temporary files of killed writers. They may hold the very space that we need."""
        with suppress(OSError):
            for name in os.listdir(directory):
                if name.startswith(TEMPORARY_PREFIX):
                    with suppress(OSError):
                        file = os.path.join(directory, name)
                        if posix.is_abandoned(name, os.lstat(file).st_mtime):
                            self._unlink(file)

    def _publish_by_rename(self, target: str, content: Content, size: int | None) -> bool:
        """False, with nothing created, if there is no rename and no old file to protect."""
        temporary = os.path.join(os.path.dirname(target), posix.temporary_name())
        old = posix.status(target)
        # With the old permissions, and none for a group that may not be the old one, nothing is exposed.
        mode = 0o666 if old is None else stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG
        with self._removed_on_failure(temporary):
            posix.write_file(temporary, self._buffers(content, size), self._progress, mode)
            if old is not None:
                posix.copy_access(target, old, temporary)
            self._progress()
            with ignoring(_NO_RENAME):
                posix.replace(temporary, target)
                return True
            self._unlink(temporary)
        if old is not None:
            raise FaultError(*NO_SAFE_REPLACE)
        return False

    def _write(self, target: str, content: Content, size: int | None) -> None:
        posix.write_file(target, self._buffers(content, size), self._progress)

    @contextmanager
    def _removed_on_failure(self, target: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(OSError):
                self._unlink(target)
            raise

    def duplicate(self, source: str, path: str) -> bool:
        old, new = self.url(source), self.url(path)

        def link() -> bool:
            try:
                if posix.is_link(old):
                    return False  # the copy has to outlive whatever the link points to
                os.link(old, new)
            except FileExistsError:
                return os.path.samefile(old, new)  # an attempt whose reply was lost
            except OSError as error:
                # Some FUSE mounts answer EIO to every link, and writing the file is always an option.
                if diagnose(error).kind is Kind.FULL:
                    raise
                return False
            return True

        return self._run("link", path, link)

    def read(self, path: str, limit: int) -> bytes:
        def attempt() -> bytes:
            try:
                descriptor, size = posix.open_to_read(self.url(path))
            except OSError as error:
                if error.errno in ABSENT:
                    raise FaultError(Kind.MISSING, "no such file") from None
                raise
            try:
                pieces, left = [], limit
                while left and (piece := os.read(descriptor, min(left, max(size, 4096)))):
                    pieces.append(piece)
                    left -= len(piece)
                return b"".join(pieces)
            finally:
                os.close(descriptor)

        return self._run("read", path, attempt)

    def open(self, path: str, spans: Sequence[Span]) -> AbstractContextManager[Reader]:
        return closing(_FileReader(self, path))

    def remove(self, paths: Sequence[str]) -> None:
        def attempt(path: str) -> None:
            if not self._behind_link(path):
                try:
                    self._unlink(self.url(path))
                except OSError as error:
                    if error.errno != errno.EBUSY or not is_held_open(path):
                        raise

        for path in paths:
            self._run("remove", path, partial(attempt, path))

    def _unlink(self, target: str) -> None:
        with ignoring(ABSENT):
            if self.syncs_late:
                # Drive moves a removed file to its bin, where it still counts against the quota.
                found = os.lstat(target)
                if stat.S_ISREG(found.st_mode) and found.st_nlink <= 1 and found.st_size:
                    with ignoring({errno.EACCES}):
                        os.close(os.open(target, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW))
            os.unlink(target)

    def remove_directory(self, path: str) -> None:
        def attempt() -> None:
            if self._behind_link(path) or self._unlink_if_link(path):
                return
            directories = [self.url(path)]
            for directory in directories:
                for entry in posix.entries(directory):
                    if entry.is_symlink():
                        self._unlink(entry.path)
                    elif entry.is_dir():
                        directories.append(entry.path)
            for directory in reversed(directories):
                with ignoring(ABSENT | {errno.ENOTEMPTY, errno.EEXIST}):
                    os.rmdir(directory)

        self._run("remove", path, attempt)

    def unlink_if_link(self, path: str) -> bool:
        return self._run("remove", path, lambda: not self._behind_link(path) and self._unlink_if_link(path))

    def _unlink_if_link(self, path: str) -> bool:
        if linked := posix.is_link(self.url(path)):
            self._unlink(self.url(path))
        return linked

    def _behind_link(self, path: str) -> bool:
        while path := os.path.dirname(path):
            if posix.is_link(self.url(path)):
                return True
        return False


class _FileReader:
    """Opens its file at the first read, and again after each fault."""

    def __init__(self, storage: LocalStorage, path: str) -> None:
        self._storage = storage
        self._path = path
        self._target = storage.url(path)
        self._descriptor: int | None = None
        self._no_wait: int = getattr(os, "RWF_NOWAIT", 0)
        self._is_in_memory = False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not buffer.nbytes:
            return
        buffer = buffer.cast("B")
        for start in range(0, len(buffer), _READ_AT_ONCE):
            piece = buffer[start : start + _READ_AT_ONCE]
            try:
                self._fill(offset + start, piece)  # spares 50,000 tiny tensors the retry machinery
            except (OSError, FaultError):
                self._storage._retry("read", self._path, partial(self._fill, offset + start, piece))
            self._storage.on_progress()

    def cache(self, offset: int, size: int) -> bool:
        """Wait until the page cache has these bytes. False if `read_cached` will not find them."""
        if self._descriptor is None or not self._no_wait:
            return False
        return posix.bring_into_cache(self._descriptor, offset, size)

    def read_cached(self, offset: int, buffer: memoryview) -> int:
        """Read what the page cache has, without waiting for the storage. Returns how many bytes that is."""
        if self._descriptor is not None and (self._no_wait or self._is_in_memory):
            try:
                return os.preadv(self._descriptor, [buffer], offset, self._no_wait)
            except BlockingIOError:
                pass
            except (OSError, NotImplementedError):  # NFS and FUSE cannot promise it
                self._is_in_memory = bool(self._no_wait) and posix.is_in_memory(self._descriptor)
                self._no_wait = 0
                return self.read_cached(offset, buffer)
        return 0

    def _fill(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        try:
            if self._descriptor is None:
                self._descriptor, self._size = posix.open_to_read(self._target)
            while buffer:
                if end > self._size or not (count := os.preadv(self._descriptor, [buffer], offset)):
                    raise FaultError(Kind.UNSEEN, f"it ends before byte {end}")
                buffer, offset = buffer[count:], offset + count
        except (OSError, FaultError) as error:
            self.close()
            if isinstance(error, OSError) and error.errno in ABSENT:
                raise posix.unseen(self._target, "no such file") from None
            raise

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)


def _scan(directory: str) -> tuple[Listing, list[str]]:
    """What is in a directory, and apart from that its links, which can change while it does not."""
    found = Listing([], [])
    links: list[str] = []
    for entry in posix.entries(directory):
        (links if entry.is_symlink() else found.directories if entry.is_dir() else found.files).append(
            entry.name
        )
    return found, links


def _nearest_existing(path: str) -> tuple[str, os.stat_result]:
    """The path or its closest parent that exists. A link that leads nowhere is reported as a link."""
    while (found := posix.status(path) or posix.status(path, follow=False)) is None:
        path = os.path.dirname(path)
    return path, found
