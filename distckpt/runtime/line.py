"""A connection to a c10d store on which nothing waits without a deadline."""

from __future__ import annotations

import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from distckpt.errors import RankTimeoutError

T = TypeVar("T")

LARGEST_VALUE = 4 << 20
"""TCPStore drops the connection on a value above 8 MiB."""

_HOST = "The store is hosted by rank 0 or by the launcher, so that process has probably died or hangs."


class Store(Protocol):
    """What we use of a c10d store."""

    def clone(self) -> Store: ...
    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def add(self, key: str, value: int) -> int: ...
    def check(self, keys: list[str]) -> bool: ...
    def compare_set(self, key: str, expected_value: str, desired_value: str) -> bytes: ...
    def delete_key(self, key: str) -> bool: ...
    def multi_get(self, keys: list[str]) -> list[bytes]: ...
    def multi_set(self, keys: list[str], values: list[Any]) -> None: ...


class Line:
    """A private store client on a thread of its own.

    A store call ignores signals and never returns if the host is frozen. Waiting for a thread has
    neither fault.
    """

    def __init__(self, store: Store, timeout: float) -> None:
        self._timeout = timeout
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(store, self._jobs), name="distckpt-store", daemon=True).start()
        self.close = weakref.finalize(self, self._jobs.put, None)
        self.close.atexit = False  # a background save still needs its line while the interpreter exits

    def run(self, operation: Callable[[Store], T], timeout: float | None = None) -> T:
        outcome: queue.SimpleQueue[tuple[T, Exception | None]] = queue.SimpleQueue()
        self._jobs.put((operation, outcome))
        timeout = min(self._timeout, timeout or self._timeout, threading.TIMEOUT_MAX)
        try:
            result, error = outcome.get(timeout=timeout)
        except queue.Empty:
            raise RankTimeoutError(f"the job's store did not answer for {timeout:g} s. {_HOST}") from None
        if error is not None:
            raise RankTimeoutError(f"the connection to the job's store was lost. {_HOST}") from error
        return result


def _serve(store: Store, jobs: queue.SimpleQueue[Any]) -> None:
    client = None
    for operation, outcome in iter(jobs.get, None):
        try:
            client = client or store.clone()
            outcome.put((operation(client), None))
        except Exception as error:
            outcome.put((None, error))
        del operation, outcome  # they may refer to the line, which could then never be collected


def put(store: Store, values: dict[str, bytes]) -> None:
    store.multi_set(list(values), list(values.values()))


def delete(store: Store, keys: list[str]) -> None:
    for key in keys:
        store.delete_key(key)


def peek(store: Store, key: str) -> bytes | None:
    """A key's value, or None at once where `get` would wait for it."""
    value = store.compare_set(key, "?", "?")
    return None if value == b"?" else value


def polls(world_size: int, sleep: Callable[[float], object] = time.sleep) -> Iterator[float]:
    """Yield the time waited so far, ever more slowly, so that waiting adds about 3% to the wait.

    `Store.wait` cannot be interrupted and logs each expiry. The longest pause grows with the job, which
    holds the load on the store near 5,000 requests a second.
    """
    start = time.monotonic()
    longest = max(0.004, world_size * 0.0002)
    while True:
        yield (waited := time.monotonic() - start)
        sleep(min(waited / 32, longest))
