"""Threads that also work while the interpreter exits, unlike a ThreadPoolExecutor's, and deadlines."""

import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Job = TypeVar("Job")


class _Cancelled(Exception):
    pass


def in_parallel(work: Callable[[Job, Callable[[], None]], T], jobs: Sequence[Job], threads: int) -> list[T]:
    """`work(job, check)` for every job. After an error `check` raises, to end the other jobs early.

    No job is still running when this returns or raises.
    """
    results: dict[int, T] = {}
    errors: list[BaseException] = []
    numbers = iter(range(len(jobs)))

    def check() -> None:
        if errors:
            raise _Cancelled

    def drain() -> None:
        try:
            for number in numbers:
                check()
                results[number] = work(jobs[number], check)
        except BaseException as error:
            errors.append(error)

    helpers = []
    try:
        for _ in range(min(threads, len(jobs)) - 1):
            helpers.append(Task(drain, "distckpt-io"))
        drain()
        for helper in helpers:
            helper.join()
    except BaseException as error:
        errors.insert(0, error)
        for helper in helpers:
            helper.join()
    if errors:
        # Ctrl-C outranks whatever failed first.
        raise next((error for error in errors if not isinstance(error, Exception)), errors[0])
    return [results[number] for number in range(len(jobs))]


class Task(Generic[T]):
    """Work in the background that a normal exit waits for."""

    def __init__(self, work: Callable[[], T], name: str) -> None:
        self._outcome: list[T] = []
        self.error: BaseException | None = None
        self._done = threading.Event()
        try:
            threading.Thread(target=self._run, args=(work,), name=name).start()
        except RuntimeError:  # Python 3.12 starts no threads once it is exiting
            self._run(work)

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._outcome.append(work())
        except BaseException as error:
            self.error = error
        finally:
            self._done.set()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def join(self) -> None:
        self._done.wait()

    def result(self) -> T:
        self.join()
        if self.error is not None:
            raise self.error
        return self._outcome[0]


class Deadline:
    """Passes when it has not been renewed for `seconds`. Any thread may renew it."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.renew()

    def renew(self) -> None:
        self._renewed = time.monotonic()

    @property
    def passed(self) -> bool:
        return time.monotonic() - self._renewed > self.seconds


class DeadlinePassed(Exception):
    """The work was left behind, and may yet go on."""


class Worker:
    """A thread for calls that ignore signals and may never return. Waiting for it has neither fault."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_work_through, args=(self._jobs,), name=name, daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._jobs.put, None)
        self._stop.atexit = False  # a background save still needs it while the interpreter exits

    def close(self, wait: bool = True) -> None:
        """End the thread. One that is stuck in a call is left behind."""
        self._stop()
        self._thread.join(1 if wait else 0)

    def run(self, work: Callable[[], T], deadline: Deadline, waiting: Callable[[], None] | None = None) -> T:
        """Return or raise what `work` does. `waiting` is called several times a second until then."""
        outcome: queue.SimpleQueue[tuple[T, BaseException | None]] = queue.SimpleQueue()
        deadline.renew()
        self._jobs.put((work, outcome))
        while True:
            with suppress(queue.Empty):
                result, error = outcome.get(timeout=min(0.1, deadline.seconds / 8))
                break
            if deadline.passed:
                raise DeadlinePassed
            if waiting is not None:
                waiting()
        if error is not None:
            raise error
        return result


def _work_through(jobs: queue.SimpleQueue[Any]) -> None:
    for work, outcome in iter(jobs.get, None):
        try:
            outcome.put((work(), None))
        except BaseException as error:
            outcome.put((None, error))
        del work, outcome  # they may refer to the worker, which could then never be collected


def before_threads_stop(method: Callable[[], object]) -> None:
    """Call a bound method at exit, while thread pools, which fsspec's clients need, still accept work.

    `atexit` comes too late for that. This private hook is the one that `concurrent.futures` shuts
    them down with, and later registrations run first.
    """
    import concurrent.futures.thread  # noqa: F401  # registers its hook ahead of ours

    reference, process = weakref.WeakMethod(method), os.getpid()

    def call() -> None:
        # A forked child, such as a data loader's worker, inherits the hook but not the threads.
        if os.getpid() == process and (alive := reference()) is not None:
            alive()

    threading._register_atexit(call)  # type: ignore[attr-defined]
