"""Helper threads, deadlines and timers. Unlike a ThreadPoolExecutor, they work while Python exits."""

import atexit
import gc
import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Job = TypeVar("Job")

LONGEST_PAUSE_SECONDS = 10.0
_pauses: set[threading.Timer] = set()

_EXIT_SECONDS = 3.0
"""A call that takes longer is probably stuck, and will not return in the moment of the exit either."""

_SIGNS_OF_WORK = ("State:", "voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:")
_exiting = threading.Event()
_under_way: set[object] = set()


class _Cancelled(Exception):
    pass


class NoThread(RuntimeError):
    """Python would start no thread, as from 3.12 on once it is exiting."""


def start(thread: threading.Thread) -> None:
    """An error from a signal handler, such as torch's for a dead loader worker, stays what it is."""
    try:
        thread.start()
    except RuntimeError as error:
        *_, (origin, _line) = traceback.walk_tb(error.__traceback__)
        if origin.f_globals is vars(threading):
            raise NoThread(*error.args) from None
        raise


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
        self._thread = threading.Thread(target=self._run, args=(work,), name=name)
        try:
            start(self._thread)
        except NoThread:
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
        join(self._thread)

    def result(self) -> T:
        self.join()
        if self.error is not None:
            raise self.error
        return self._outcome[0]


def join(thread: threading.Thread, seconds: float | None = None) -> None:
    """Wait until the system, too, is done with a thread, so that a fork finds none of its locks held.

    Before Python 3.13, `Thread.join` returns while native libraries still free the thread's own data.
    """
    if thread.ident is None or thread is threading.current_thread() or sys.is_finalizing():
        return
    thread.join(seconds)
    give_up = time.monotonic() + 1
    while not thread.is_alive() and os.access(f"/proc/self/task/{thread.native_id}", os.F_OK):
        if time.monotonic() > give_up:
            return
        time.sleep(1e-5)


def in_exit_handler() -> bool:
    return threading.current_thread() is threading.main_thread() and not threading.main_thread().is_alive()


class Deadline:
    """Passes when it has not been renewed for `seconds`. Any thread may renew it.

    Look at it often. A long gap between two looks means that the process was suspended, and what it waits
    for probably too, so one gap counts for a quarter of `seconds` at most.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.renew()

    def renew(self) -> None:
        self._renewed = self._looked = time.monotonic()

    @property
    def passed(self) -> bool:
        now = time.monotonic()
        if (unseen := now - self._looked - self.seconds / 4) > 0:
            self._renewed += unseen
        self._looked = now
        return now - self._renewed > self.seconds


class DeadlinePassed(Exception):
    """The work was left behind, and may yet go on."""


class Worker:
    """A thread for calls that ignore signals and may never return. Waiting for it has neither fault."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_work_through, args=(self._jobs,), name=name, daemon=True)
        start(self._thread)
        self._unanswered: set[object] = set()
        # Not at exit, when a background save still needs it.
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def close(self, wait: bool = True, last: Callable[[], object] | None = None) -> None:
        """End the thread, after it has run `last`. One that is stuck in a call is left behind."""
        if last is not None:
            self._jobs.put((last, queue.SimpleQueue()))
        self._jobs.put(None)
        if wait:
            join(self._thread, 1 if self._unanswered else None)

    def run(self, work: Callable[[], T], deadline: Deadline, waiting: Callable[[], None] | None = None) -> T:
        """Return or raise what `work` does. `waiting` is called several times a second until then."""
        outcome: queue.SimpleQueue[tuple[T, BaseException | None]] = queue.SimpleQueue()
        deadline.renew()
        self._unanswered.add(outcome)
        self._jobs.put((partial(copy_context().run, work), outcome))
        while True:
            with suppress(queue.Empty):
                result, error = outcome.get(timeout=min(0.1, deadline.seconds / 8))
                break
            if deadline.passed:
                raise DeadlinePassed
            if waiting is not None:
                waiting()
        self._unanswered.remove(outcome)
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # or its traceback would hold it, and all that the work held, until a collection


def _work_through(jobs: queue.SimpleQueue[Any]) -> None:
    for work, outcome in iter(jobs.get, None):
        with delaying_exit():
            try:
                outcome.put((work(), None))
            except BaseException as error:
                outcome.put((None, error))
            del work, outcome  # they may refer to the worker, which could then never be collected


class Ticker:
    """Calls a bound method every so often from a thread, until it is closed or its owner is dropped."""

    def __init__(self, method: Callable[[], object], seconds: float, name: str) -> None:
        reference, stopped = weakref.WeakMethod(method), threading.Event()

        def tick() -> None:
            while not stopped.wait(seconds):
                with delaying_exit():
                    if _exiting.is_set() or (alive := reference()) is None:
                        return
                    alive()
                    del alive

        self._stopped, self._thread = stopped, threading.Thread(target=tick, name=name, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        join(self._thread, 1)


@contextmanager
def delaying_exit() -> Iterator[None]:
    """The exit waits a while for this block."""
    _under_way.add(token := object())
    try:
        yield
    finally:
        _under_way.discard(token)


def _gloo_workers() -> list[list[str]]:
    """How each stands. One that waits for the interpreter lock wakes every 5 ms, and so shows too."""
    workers = []
    for status in Path("/proc/self/task").glob("*/status"):
        with suppress(OSError):
            if "pt_gloo_runloop" in (lines := status.read_text(errors="replace").splitlines())[0]:
                workers.append([line for line in lines if line.startswith(_SIGNS_OF_WORK)])
    return workers


def _wait_for_threads() -> None:
    """Keep other threads out of torch's C++ code while the interpreter exits.

    Python ends a thread that asks for its lock during the exit, and inside C++ that aborts the process. So
    this waits for our daemon threads, and for gloo's workers, which free a collective's tensors after its
    caller has moved on. `destroy_process_group` does not end those while anything refers to the group.
    """
    _exiting.set()
    give_up, before = time.monotonic() + _EXIT_SECONDS, None
    while ((now := _gloo_workers()) or _under_way) and time.monotonic() < give_up:
        if not _under_way and now == before and all("sleeping" in state for state, *_ in now):
            return
        before = now
        time.sleep(0.02)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keep the garbage collector out of a call that makes several objects for every tensor.

    They all die with the call, and walking them on the way doubles its time for 50,000 tensors. The switch
    is the whole process's, so a timer gives it back early in a long call.
    """
    if not gc.isenabled():
        yield
        return
    timer = threading.Timer(LONGEST_PAUSE_SECONDS, gc.enable)
    timer.daemon = True
    try:
        _pauses.add(timer)
        with suppress(NoThread):
            start(timer)
            gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(timer)
        timer.cancel()
        if timer.ident is not None:
            timer.join()


def collect_young() -> None:
    """During a pause, for many new objects that will last: they are quickest to walk while still cached."""
    if _pauses:
        gc.collect(1)  # with 0, the next collection would walk all that they have been put in


def _in_child() -> None:
    """A data loader's worker never leaves the call that it was forked in."""
    _under_way.clear()
    if _pauses:
        _pauses.clear()
        gc.enable()


atexit.register(_wait_for_threads)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
