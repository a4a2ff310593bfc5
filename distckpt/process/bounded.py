"""A storage whose calls raise once they have made no progress for the timeout.

A call into a dead mount cannot be interrupted, so each runs on a thread that can be left behind. One that
comes back later is stopped at its next step, and no call is ever lent the caller's memory to write to.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from distckpt.errors import Code, Failure, StorageError
from distckpt.process import forks
from distckpt.process.threads import Deadline, DeadlinePassed, NoThread, Worker
from distckpt.storage.base import Content, FileInfo, Listing, Reader, Span, Storage, fetched_once

T = TypeVar("T")

_FIRST_READ = 64 << 10
_READ_AHEAD = 1 << 20
_CACHE_AHEAD = _LARGEST_READ = 8 << 20
_TRAITS = Storage.__annotations__.keys() - {"syncs_late", "on_progress", "before_retry"}

_running: ContextVar[Watch] = ContextVar("running")
"""The call that this thread is making."""


class StalledError(StorageError):
    """The call was left behind. The one step that it was in may still take effect."""


class _LeftBehind(Exception):
    pass


class Watch:
    """One call's deadline. It stands still while the call runs its caller's code."""

    def __init__(self, seconds: float) -> None:
        self.deadline = Deadline(seconds)
        self.left_behind = False
        self.on_progress: Callable[[], None] = lambda: None
        self._in_callers_code = 0

    def step_out(self, work: Callable[[], T]) -> T:
        """Run the caller's code from inside the call, if the caller is still waiting."""
        self._in_callers_code += 1
        try:
            self.check()
            return work()
        finally:
            self.deadline.renew()
            self._in_callers_code -= 1

    def check(self) -> None:
        if self.left_behind:
            raise _LeftBehind

    def waiting(self) -> None:
        if self._in_callers_code:
            self.deadline.renew()

    def content(self, content: Content) -> Content:
        def buffers() -> Iterator[bytes | memoryview]:
            rest = self.step_out(lambda: iter(content()))
            while (buffer := self.step_out(lambda: next(rest, None))) is not None:
                yield buffer

        return buffers


class StorageThreads:
    """Keeps idle threads for the next call. Once it is closed, each call gets a thread of its own."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._idle: list[Worker] = []
        self._closed = False
        self._lock = threading.Lock()

    def run(
        self,
        doing: Callable[[], str],
        work: Callable[[Watch], T],
        seconds: float | None = None,
        afterwards: Callable[[], object] | None = None,
    ) -> T:
        """What `work` returns. If it is left behind, its thread runs `afterwards` when it comes back."""
        watch, ended = Watch(seconds or self.timeout), False

        def job() -> T:
            nonlocal ended
            try:
                return work(watch)
            finally:
                ended = True

        if (worker := self._take()) is None:
            return work(watch)
        try:
            return worker.run(job, watch.deadline, watch.waiting)
        except DeadlinePassed:
            watch.left_behind = True
            worker.close(wait=False, last=afterwards)
            cause = f"could not {doing()}: the storage made no progress for {watch.deadline.seconds:g} s."
            advice = "Check the mount or the connection; if it is only slow, raise `timeout`."
            raise Failure(Code.STORAGE, cause, advice, names_action=True).error(StalledError) from None
        finally:
            if not (
                ended or watch.left_behind
            ):  # Ctrl-C: the clean-up should come after the call's last step
                watch.left_behind = True
                worker.close(last=afterwards)
            if not watch.left_behind:
                self._give_back(worker)

    def close(self) -> None:
        with self._lock:
            self._closed, idle, self._idle = True, self._idle, []
        for worker in idle:
            worker.close()

    def _take(self) -> Worker | None:
        with self._lock:
            if self._idle:
                return self._idle.pop()
        with suppress(NoThread):
            return Worker("distckpt-storage")
        return None

    def _give_back(self, worker: Worker) -> None:
        with self._lock:
            if not self._closed:
                self._idle.append(worker)
                return
        worker.close()


@contextmanager
def _not_inherited(url: str) -> Iterator[None]:
    forks.open_files.append(url)
    try:
        yield
    finally:
        with suppress(ValueError):  # in a child that was forked meanwhile
            forks.open_files.remove(url)


def _report() -> None:
    if (watch := _running.get(None)) is not None:
        watch.step_out(watch.on_progress)


def _check() -> None:
    if (watch := _running.get(None)) is not None:
        watch.check()


class BoundedStorage(Storage):
    def __init__(self, inner: Storage, threads: StorageThreads) -> None:
        self.inner, self._threads = inner.reporting_to(_report), threads
        self.inner.before_retry = _check
        vars(self).update({name: getattr(inner, name) for name in _TRAITS})
        self._stalls: list[Deadline] = []
        """The last stall, unless a call has succeeded since. Shared with `reporting_to`'s twins."""

    def run(
        self,
        verb: str,
        path: str,
        operation: Callable[[Storage, Watch], T],
        afterwards: Callable[[], object] | None = None,
    ) -> T:
        def work(watch: Watch) -> T:
            watch.on_progress, token = self.on_progress, _running.set(watch)
            try:
                return operation(self.inner, watch)
            finally:
                _running.reset(token)

        # The clean-up after a stall must not wait out the whole timeout again, call after call.
        timeout = self._threads.timeout
        hasty = any(not stall.passed for stall in self._stalls)
        try:
            result = self._threads.run(
                lambda: f"{verb} {self.url(path)}", work, min(timeout / 4, 10) if hasty else None, afterwards
            )
        except StalledError:
            if not hasty:
                self._stalls[:] = [Deadline(min(timeout, 60))]
            raise
        self._stalls.clear()
        return result

    @fetched_once
    def syncs_late(self) -> bool:
        return self._threads.run(lambda: f"reach {self.url()}", lambda _: self.inner.syncs_late)

    def within(self, timeout: float | None) -> Storage:
        return BoundedStorage(self.inner.within(timeout), self._threads).reporting_to(self.on_progress)

    def threads_for(self, size: int) -> int:
        return self.inner.threads_for(size)

    def url(self, path: str = "") -> str:
        return self.inner.url(path)

    def blocking_file(self) -> str | None:
        return self.run("reach", "", lambda inner, _: inner.blocking_file())

    def exists(self) -> bool:
        return self.run("reach", "", lambda inner, _: inner.exists())

    def size(self, path: str) -> int | None:
        return self.run("reach", path, lambda inner, _: inner.size(path))

    def listing(self, path: str = "") -> Listing:
        return self.run("list", path, lambda inner, _: inner.listing(path))

    def walk(self, path: str) -> dict[str, FileInfo]:
        return self.run("list", path, lambda inner, _: inner.walk(path))

    def free_bytes(self) -> int | None:
        return self.run("reach", "", lambda inner, _: inner.free_bytes())

    def make_directory(self, path: str) -> None:
        self.run("create", path, lambda inner, _: inner.make_directory(path))

    def sync_directory(self, path: str) -> None:
        self.run("sync", path, lambda inner, _: inner.sync_directory(path))

    def write(self, path: str, content: Content, size: int) -> None:
        with _not_inherited(self.url(path)):
            self.run("write", path, lambda inner, watch: inner.write(path, watch.content(content), size))

    def publish(self, path: str, content: Content, size: int | None = None) -> None:
        with _not_inherited(self.url(path)):
            self.run("write", path, lambda inner, watch: inner.publish(path, watch.content(content), size))

    def duplicate(self, source: str, path: str) -> bool:
        return self.run("link", path, lambda inner, _: inner.duplicate(source, path))

    def read(self, path: str, limit: int) -> bytes:
        return self.run("read", path, lambda inner, _: inner.read(path, limit))

    def open(self, path: str, spans: Sequence[Span]) -> AbstractContextManager[Reader]:
        return closing(_BoundedReader(self, path, spans))

    def remove(self, paths: Sequence[str]) -> None:
        self.run("remove", paths[0] if len(paths) == 1 else "", lambda inner, _: inner.remove(paths))

    def remove_directory(self, path: str) -> None:
        self.run("remove", path, lambda inner, _: inner.remove_directory(path))

    def unlink_if_link(self, path: str) -> bool:
        return self.run("remove", path, lambda inner, _: inner.unlink_if_link(path))


class _BoundedReader:
    """Only what is in the page cache goes straight to the caller.

    A thread brings the rest into that cache, or where that cannot be done, into a buffer of our own.
    """

    def __init__(self, storage: BoundedStorage, path: str, spans: Sequence[Span]) -> None:
        self._storage, self._path, self._spans = storage, path, spans
        self._span = 0
        """The first of `spans` that may still be needed."""
        self._file: _OpenFile | None = None
        self._may_cache = True
        self._start, self._data = 0, memoryview(b"")

    def read_into(self, offset: int, buffer: memoryview) -> None:
        missed = False
        while buffer.nbytes:
            buffer = buffer.cast("B")
            if 0 <= offset - self._start < len(self._data):
                found = self._data[offset - self._start :][: len(buffer)]
                buffer[: (count := len(found))] = found
            elif not (count := self._file.read_cached(offset, buffer) if self._file else 0):
                self._may_cache &= not missed  # what was brought into the cache is not there
                self._fetch(offset, min(len(buffer), _LARGEST_READ))
            if count == len(buffer):
                return
            offset, buffer, missed = offset + count, buffer[count:], not count

    def _fetch(self, offset: int, size: int) -> None:
        while self._span < len(self._spans) and self._spans[self._span][1] <= offset:
            self._span += 1
        needed = size
        if self._span < len(self._spans) and self._spans[self._span][0] <= offset:
            needed = max(size, self._spans[self._span][1] - offset)
        file = self._file or _OpenFile(self._storage.inner, self._path, self._spans)
        ahead = _READ_AHEAD if self._file else _FIRST_READ

        def fetch(*_: object) -> memoryview:
            if self._may_cache and file.cache(offset, min(needed, _CACHE_AHEAD)):
                return memoryview(b"")
            return file.read(offset, max(size, min(needed, ahead)))

        self._file, self._data = None, memoryview(b"")  # the thread's, unless it comes back in time
        data = self._storage.run("read", self._path, fetch, file.close)
        self._file, self._start, self._data = file, offset, data

    def close(self) -> None:
        if (file := self._file) is not None:
            self._file = None
            with suppress(StalledError):  # all that was read has arrived
                self._storage.run("read", self._path, lambda *_: file.close())


class _OpenFile:
    def __init__(self, storage: Storage, path: str, spans: Sequence[Span]) -> None:
        self._storage, self._path, self._spans = storage, path, spans
        self._stack, self._buffer = ExitStack(), bytearray()
        self._reader: Reader | None = None
        self.read_cached: Callable[[int, memoryview], int] = lambda offset, buffer: 0
        self.cache: Callable[[int, int], bool] = lambda offset, size: False

    def read(self, offset: int, size: int) -> memoryview:
        """The bytes, which are valid until the next read. A failure closes the file."""
        try:
            if self._reader is None:
                self._stack.enter_context(_not_inherited(self._storage.url(self._path)))
                self._reader = self._stack.enter_context(self._storage.open(self._path, self._spans))
                self.read_cached = getattr(self._reader, "read_cached", self.read_cached)
                self.cache = getattr(self._reader, "cache", self.cache)
            if len(self._buffer) < size:
                self._buffer = bytearray(size)
            self._reader.read_into(offset, data := memoryview(self._buffer)[:size])
        except BaseException:
            self.close()
            raise
        return data

    def close(self) -> None:
        self._buffer = bytearray()
        self._stack.close()
