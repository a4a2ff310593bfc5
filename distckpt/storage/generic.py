"""Any other fsspec file system, through the few calls that all of them have."""

import os
import posixpath
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import fsspec

from distckpt.storage import posix
from distckpt.storage.base import Content, FileInfo, Listing, Reader, Span
from distckpt.storage.remote import BUSY_STATUSES, RemoteStorage, broken_connection, busy, causes
from distckpt.storage.retry import NO_SAFE_REPLACE, Fault, FaultError, Kind, checked, diagnose
from distckpt.storage.transfers import Budget, RangeReader

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
# URL parsers cut a path at "?" or "#", which would put "run#1" and "run#2" in one directory.
_MASK = str.maketrans("?#", "\ue000\ue001")
_UNMASK = str.maketrans("\ue000\ue001", "?#")


class _OnDemand(NamedTuple):
    result: Callable[[], bytes]

    def cancel(self) -> None:
        pass


class FsspecStorage(RemoteStorage):
    def __init__(self, protocol: str, path: str, options: Mapping[str, Any]) -> None:
        super().__init__(protocol, path, options)
        self._class = fsspec.get_filesystem_class(protocol)
        self._masked = self._location.translate(_MASK)
        self._root: str = self._class._strip_protocol(self._masked).translate(_UNMASK)
        self._connections: dict[int, Any] = {}
        self._lock = threading.RLock()
        if protocol == "hf" and not path.startswith("buckets/"):
            self.caution = (
                "is a git repository on the Hub: each file is a commit, commits are rationed, and "
                "pruning frees no space. Keep checkpoints on a disk or in a bucket, and upload an export."
            )

    def _connect(self, options: dict[str, Any]) -> Any:
        return self._class(**options | {"skip_instance_cache": True})

    def _is_offline(self, fs: Any) -> bool:
        """Whether the connection is known to be lost, whatever the error says."""
        return False

    def _disconnect(self, fs: Any) -> None:
        """Most file systems need only be forgotten."""

    @contextmanager
    def _connection(self, fresh: bool = True) -> Iterator[Any]:
        """This process's file system, for one thread at a time. If `fresh`, it has nothing cached."""
        with self._lock:
            if os.getpid() not in self._connections:
                options = {
                    name: value.translate(_UNMASK) if isinstance(value, str) else value
                    for name, value in self._class._get_kwargs_from_urls(self._masked).items()
                } | self._options
                self._connections[os.getpid()] = self._connect(options)
            fs = self._connections[os.getpid()]
            if fresh:
                fs.invalidate_cache()
                fs.dircache.clear()
            try:
                yield fs
            except Exception as error:
                # Few reconnect by themselves, and each has errors of its own for a lost connection.
                offline, (kind, reason, _) = self._is_offline(fs), self._judge(error)
                if offline or not (kind is Kind.MISSING or isinstance(error, NotImplementedError)):
                    self._disconnect(self._connections.pop(os.getpid()))
                if offline:
                    raise FaultError(Kind.PASSING, reason) from None
                raise

    @contextmanager
    def _still(self, fs: Any) -> Iterator[None]:
        """For a file that is open on `fs`, which another call may have found broken meanwhile."""
        with self._connection(fresh=False):
            try:
                yield
            except Exception:
                if not self._is_offline(fs):
                    raise
            if self._is_offline(fs):  # even with no error: paramiko keeps quiet about a close that fails
                raise FaultError(Kind.PASSING, "the connection was lost")

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with self._connection() as fs:
            return getattr(fs, method)(*args, **kwargs)

    def _judge(self, error: BaseException) -> Fault:
        # Some file systems report every failure as FileNotFoundError, caused by the real one.
        for cause in causes(error):
            kind, reason, _ = diagnose(cause)
            reply = cause if getattr(cause, "response", None) is None else cause.response  # type: ignore[attr-defined]
            status = getattr(reply, "status", None) or getattr(reply, "status_code", None)
            if status in BUSY_STATUSES:
                return busy(reason, status, getattr(reply, "headers", None))
            if _is_connection_error(cause):
                return broken_connection(cause)
            if kind is not Kind.LASTING or status in (401, 403) or isinstance(cause, PermissionError):
                return Fault(kind, reason)
        return Fault(Kind.MISSING, "no such file") if isinstance(error, _ABSENT) else diagnose(error)

    @contextmanager
    def _unless_absent(self) -> Iterator[None]:
        try:
            yield
        except _ABSENT as error:
            if self._judge(error).kind is not Kind.MISSING:
                raise

    def _full(self, path: str) -> str:
        return f"{self._root.rstrip('/')}/{checked(path)}" if path else self._root

    def _type(self, full: str) -> str | None:
        with self._unless_absent():
            return str(self._call("info", full)["type"])
        return None

    def _entries(self, path: str) -> dict[str, dict[str, Any]]:
        full = self._full(path)
        with self._unless_absent(), self._connection() as fs:
            try:
                entries = {entry["name"].strip("/"): entry for entry in fs.ls(full, detail=True)}
            except Exception as error:
                # SFTP, for one, refuses to list a file with an error of no particular kind.
                if self._judge(error).kind is Kind.LASTING and fs.isfile(full):
                    return {}
                raise
            entries.pop(full.strip("/"), None)
            return {name.rpartition("/")[2]: entry for name, entry in entries.items()}
        return {}

    def blocking_file(self) -> str | None:
        def look() -> str | None:
            full, url = self._root, self._shown
            while full.strip("/") and (kind := self._type(full)) != "directory":
                if kind is not None:
                    return url
                full, url = full.rpartition("/")[0], url.rpartition("/")[0]
            return None

        return self._run("reach", "", look)

    def exists(self) -> bool:
        return self._run("reach", "", partial(self._type, self._root)) == "directory"

    def listing(self, path: str = "") -> Listing:
        def look() -> Listing:
            found = Listing([], [])
            for name, entry in self._entries(path).items():
                kind = self._type(entry["name"]) if _is_link(entry) else entry["type"]
                (found.directories if kind == "directory" else found.files).append(name)
            return found

        return self._run("list", path, look)

    def walk(self, path: str) -> dict[str, FileInfo]:
        files = {}
        for name, entry in self._run("list", path, partial(self._entries, path)).items():
            if entry["type"] == "file":
                files[name] = FileInfo(int(entry["size"]), _modified(entry))
            elif entry["type"] == "directory" and not _is_link(entry):
                files |= {
                    f"{name}/{inner}": info for inner, info in self.walk(posixpath.join(path, name)).items()
                }
        return files

    def size(self, path: str) -> int | None:
        def look() -> int | None:
            with self._unless_absent():
                info = self._call("info", self._full(path))
                return None if info["type"] == "directory" or info["size"] is None else int(info["size"])
            return None

        return self._run("reach", path, look)

    def make_directory(self, path: str) -> None:
        self._run("create", path, partial(self._call, "makedirs", self._full(path), exist_ok=True))

    def write(self, path: str, content: Content, size: int) -> None:
        self._run("write", path, partial(self._write, self._full(path), content, size))

    def _write(self, full: str, content: Content, size: int | None) -> None:
        file = None
        try:
            with self._connection() as fs:
                file = fs.open(full, "wb")
            for buffer in self._buffers(content, size):
                with self._still(fs):
                    file.write(bytes(buffer))  # it may keep what it is given
                self._progress()
            with self._still(fs):
                file.close()
        except BaseException:
            # Closed first: left to the garbage collector, it would publish the partial file later.
            if file is not None:
                with suppress(Exception), self._lock:
                    file.close()
                with suppress(Exception):
                    self._call("rm_file", full)
            raise

    def publish(self, path: str, content: Content, size: int | None = None) -> None:
        full, directory = self._full(path), posixpath.dirname(path)
        self._sweep(directory)

        def attempt() -> None:
            temporary = self._full(posixpath.join(directory, posix.temporary_name()))
            try:
                self._write(temporary, content, size)
                self._progress()
                with suppress(NotImplementedError):
                    self._move(temporary, full)
                    return
            finally:
                with suppress(Exception):
                    self._call("rm_file", temporary)
            if self._type(full) is not None:
                raise FaultError(*NO_SAFE_REPLACE)
            self._write(full, content, size)

        self._retry("write", path, attempt)

    def _move(self, source: str, target: str) -> None:
        # The inherited mv is a copy, after taking both names for patterns.
        self._call("cp_file" if self._class.mv is fsspec.AbstractFileSystem.mv else "mv", source, target)

    def _sweep(self, directory: str) -> None:
        """Remove the temporary files of killed writers, if that works at the first attempt."""
        with suppress(Exception):
            for name, entry in self._entries(directory).items():
                if posix.is_abandoned(name, _modified(entry)):
                    self._call("rm_file", self._full(posixpath.join(directory, name)))

    def duplicate(self, source: str, path: str) -> bool:
        old, new = self._full(source), self._full(path)

        def attempt() -> bool:
            with suppress(NotImplementedError), self._unless_absent():
                self._call("cp_file", old, new)
                return True
            return False

        return self._run("write", path, attempt)

    def read(self, path: str, limit: int) -> bytes:
        data = self._fetch(path, {}, 0, limit).result()
        self.on_progress()
        return data

    def open(self, path: str, spans: Sequence[Span]) -> AbstractContextManager[Reader]:
        return closing(RangeReader(self, path, spans, partial(self._fetch, path, {}), Budget(0)))

    def _fetch(self, path: str, info: dict[str, Any], start: int, end: int) -> _OnDemand:
        """`info` is filled once for each open file: on the Hub, such questions are rationed."""
        full = self._full(path)
        # The inherited cat_file opens a file, which would read ahead for nothing.
        opens = self._class.cat_file is fsspec.AbstractFileSystem.cat_file and not self._class.async_impl
        exactly = {"cache_type": "none"} if opens else {}

        def attempt() -> bytes:
            if not info:
                info.update(self._call("info", full))
            if info["type"] == "directory":
                raise FaultError(Kind.MISSING, "it is a directory")
            # Past the end, file systems disagree: nothing, an error, or the whole file.
            stop = end if info["size"] is None else min(end, info["size"])
            if start >= stop:
                return b""
            with self._connection(fresh=False) as fs:
                data = bytes(fs.cat_file(full, start=start, end=stop, **exactly))
                if info["size"] is not None and len(data) != stop - start:
                    info.clear()  # the file may have been replaced
                    raise FaultError(Kind.PASSING, f"the server sent {len(data)} of {stop - start} bytes")
            return data

        return _OnDemand(partial(self._retry, "read", path, attempt))

    def remove(self, paths: Sequence[str]) -> None:
        linked = {
            parent: self._through_link(parent) for parent in {posixpath.dirname(checked(p)) for p in paths}
        }
        for path in paths:
            if not linked[posixpath.dirname(path)]:
                self._run("remove", path, partial(self._remove, "rm_file", path))

    def _remove(self, method: str, path: str) -> None:
        try:
            self._call(method, self._full(path))
        except Exception as error:
            # FTP, for one, refuses to remove what is not there with an error of no particular kind.
            kind = self._judge(error).kind
            if kind is Kind.PASSING or (kind is not Kind.MISSING and self._type(self._full(path))):
                raise

    def remove_directory(self, path: str) -> None:
        if self.unlink_if_link(path) or self._through_link(path):
            return
        entries = partial(self._run, "list", path, partial(self._entries, path))
        for name, entry in entries().items():
            if entry["type"] == "directory" or _is_link(entry):
                self.remove_directory(posixpath.join(path, name))
        if not entries():
            self._run("remove", path, partial(self._remove, "rmdir", path))

    def unlink_if_link(self, path: str) -> bool:
        if linked := self._is_link(path) and not self._through_link(posixpath.dirname(path)):
            self._run("remove", path, partial(self._remove, "rm_file", path))
        return linked

    def _is_link(self, path: str) -> bool:
        parent, name = posixpath.split(checked(path))
        return _is_link(self._run("list", parent, partial(self._entries, parent)).get(name, {}))

    def _through_link(self, path: str) -> bool:
        return bool(path) and (self._is_link(path) or self._through_link(posixpath.dirname(path)))


def _is_connection_error(error: BaseException) -> bool:
    """aiohttp, requests, httpx and others each have their own class for it, and need not be installed."""
    names = (
        "ConnectionError",
        "ChunkedEncodingError",
        "ClientPayloadError",
        "EOFError",
        "Timeout",
        "TransportError",
    )
    return any(each.__name__.endswith(names) for each in type(error).__mro__)


def _is_link(entry: Mapping[str, Any]) -> bool:
    return entry.get("type") == "link" or bool(entry.get("islink"))


def _modified(entry: Mapping[str, Any]) -> float | None:
    for name in ("mtime", "LastModified", "last_modified", "created"):
        if isinstance(value := entry.get(name), datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return float(value)
    return None
