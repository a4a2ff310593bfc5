"""Requests in flight: how much memory they may hold, and reading ahead within that."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from distckpt.storage.base import MissingFileError, Span, Storage
from distckpt.storage.buffers import Bytes

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

PART_BYTES = 8 << 20
_CHEAPER_THAN_A_REQUEST = 64 << 10
_MOST_REQUESTS = 16


class Pending(Protocol[T_co]):
    def result(self) -> T_co:
        """Wait for the request, repeating it after passing faults."""

    def cancel(self) -> None: ...


class Budget:
    """Bytes that the open files of one storage share, so that a lone file can use them all."""

    def __init__(self, size: int) -> None:
        self._left = size
        self._lock = threading.Lock()

    def take(self, size: int) -> bool:
        with self._lock:
            if enough := size <= self._left:
                self._left -= size
            return enough

    def give_back(self, size: int) -> None:
        with self._lock:
            self._left += size


class Window(Generic[T]):
    """One file's requests, oldest first. It may always have one, so files never wait for each other."""

    def __init__(self, budget: Budget, most: int = _MOST_REQUESTS) -> None:
        self._budget = budget
        self._most = most
        self._requests: deque[tuple[Pending[T], int]] = deque()

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, start: Callable[[], Pending[T]], size: int) -> bool:
        """Start a request that holds `size` bytes, if there is room."""
        taken = size if self._requests else 0
        if len(self) >= self._most or not self._budget.take(taken):
            return False
        self._requests.append((start(), taken))
        return True

    def run(
        self, requests: Iterable[tuple[Callable[[], Pending[T]], int]], progress: Callable[[], None]
    ) -> list[T]:
        """Start each request as soon as there is room, and return all their results in order."""
        results = []
        for start, size in requests:
            while not self.add(start, size):
                results.append(self.finish_oldest())
                progress()
        while self._requests:
            results.append(self.finish_oldest())
            progress()
        return results

    def finish_oldest(self) -> T:
        result = self._requests[0][0].result()
        self.drop_oldest()
        return result

    def drop_oldest(self) -> None:
        self._requests.popleft()[0].cancel()
        if self._requests:  # the next one moves into the place that costs nothing
            request, taken = self._requests[0]
            self._requests[0] = request, 0
            self._budget.give_back(taken)

    def close(self) -> None:
        while self._requests:
            self.drop_oldest()


class _Piece(NamedTuple):
    start: int
    data: Bytes


class RangeReader:
    """Serves reads from few large ranged requests, started ahead of need.

    `fetch(start, end)` gives fewer bytes than asked for only at the end of the file.
    """

    def __init__(
        self,
        storage: Storage,
        path: str,
        spans: Sequence[Span],
        fetch: Callable[[int, int], Pending[Bytes]],
        budget: Budget,
    ) -> None:
        self._storage = storage
        self._url = storage.url(path)
        self._fetch = fetch
        self._ranges = deque(_ranges(spans))
        self._window: Window[Bytes] = Window(budget)  # the first of `_ranges`, under way
        self._piece = _Piece(0, b"")

    def read_into(self, offset: int, buffer: memoryview) -> None:
        end = offset + buffer.nbytes
        while offset < end:
            if not 0 <= offset - self._piece.start < len(self._piece.data):
                self._piece = _Piece(0, b"")  # freed before the next one arrives
                self._piece = self._piece_at(offset, end)
                self._storage.on_progress()
            found = memoryview(self._piece.data)[offset - self._piece.start : end - self._piece.start]
            if not found:
                raise MissingFileError(f"could not read {self._url}: it ends before byte {end}")
            buffer = buffer.cast("B")
            buffer[: len(found)] = found
            buffer, offset = buffer[len(found) :], offset + len(found)
            found.release()

    def _piece_at(self, offset: int, end: int) -> _Piece:
        while self._ranges and self._ranges[0][1] <= offset:
            self._ranges.popleft()
            if self._window:
                self._window.drop_oldest()
        self._read_ahead()
        if not self._ranges or offset < self._ranges[0][0]:  # not announced
            return _Piece(offset, self._fetch(offset, min(end, offset + PART_BYTES)).result())
        data = self._window.finish_oldest()
        start, _ = self._ranges.popleft()
        self._read_ahead()
        return _Piece(start, data)

    def _read_ahead(self) -> None:
        while len(self._window) < len(self._ranges):
            start, end = self._ranges[len(self._window)]
            if not self._window.add(partial(self._fetch, start, end), end - start):
                return

    def close(self) -> None:
        self._window.close()
        self._piece = _Piece(0, b"")


def _ranges(spans: Sequence[Span]) -> Iterator[Span]:
    """Join spans that nearly touch, and cut the result into parts."""
    joined: list[Span] = []
    for start, end in spans:
        if joined and start - joined[-1][1] <= _CHEAPER_THAN_A_REQUEST:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    for start, end in joined:
        for offset in range(start, end, PART_BYTES):
            yield offset, min(end, offset + PART_BYTES)
