"""Noting the signals that ask a job to stop.

A process has one handler for each signal, so all watches share it, and the last to close gives it back.
"""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any

from distckpt.process.threads import Ticker
from distckpt.process.trap import Trap
from distckpt.process.workers import WorkerProtection

_UNFIT = {
    name: reason
    for names, reason in {
        "SIGKILL SIGSTOP": "no process can catch it",
        "SIGSEGV SIGBUS SIGFPE SIGILL SIGABRT SIGTRAP SIGSYS": "a process cannot finish its step after it",
        "SIGCHLD SIGPIPE": "a healthy job receives it too",
    }.items()
    for name in names.split()
}

_watches: weakref.WeakSet[SignalWatch] = weakref.WeakSet()
_earlier: dict[int, Any] = {}
"""The handlers that ours have replaced."""
_traps: dict[int, Trap] = {}
"""In place of handlers, for the signals that a thread other than the main one watches."""
_lock = threading.RLock()
_forking = threading.local()


def parse_signals(signals: object) -> tuple[signal.Signals, ...]:
    """Signals, numbers or names such as "SIGTERM" and "usr1": one, several, or text that lists them."""
    if isinstance(signals, str):
        signals = signals.replace(",", " ").split()
    elif isinstance(signals, bytes) or not isinstance(signals, Iterable):
        signals = () if signals is None else [signals]
    return tuple(sorted({_parse(each) for each in signals}))


def _parse(given: object) -> signal.Signals:
    if isinstance(given, bool) or not isinstance(given, int | str):
        raise TypeError(
            f"save_on_signals takes signals or their names, such as ['SIGTERM'], not {given!r:.80}."
        )
    name = given.strip().upper().removeprefix("SIG") if isinstance(given, str) else str(int(given))
    try:
        found = signal.Signals(int(name)) if name.isdecimal() else signal.Signals[f"SIG{name}"]
    except (KeyError, ValueError):
        raise ValueError(
            f"save_on_signals has {given!r:.80}, which is no signal here. "
            "Use the one that your scheduler sends, such as 'SIGTERM' or 'SIGUSR1'."
        ) from None
    if reason := _UNFIT.get(found.name):
        raise ValueError(
            f"save_on_signals cannot have {found.name}: {reason}. "
            "Use the warning that your scheduler sends, such as 'SIGTERM', and save_every for the rest."
        )
    return found


class SignalWatch:
    def __init__(self, signals: tuple[signal.Signals, ...]) -> None:
        self.signals = signals
        self._received = 0
        self._ticker: Ticker | None = None
        if not signals:
            return
        self._workers = WorkerProtection(signals)
        on_main = threading.current_thread() is threading.main_thread()
        with _lock:
            _check_traps()  # what came earlier is not this watch's
            _watches.add(self)
            for number in set(signals) - _traps.keys():
                if not on_main:  # as under every TPU launcher
                    _traps[number] = Trap(number)
                    continue
                if signal.getsignal(number) is not _handle:
                    _earlier[number] = signal.signal(number, _handle)
                if hasattr(signal, "siginterrupt"):
                    signal.siginterrupt(number, False)  # native code may take EINTR for a failure
        weakref.finalize(self, _remove_unwatched_traps)
        if _traps:  # loader workers must hear of a signal before the step ends
            self._ticker = Ticker(self._look, 0.2, "distckpt-signals")

    @property
    def received(self) -> int:
        """The first signal that came and has not been acted on, or 0."""
        self._look()
        return self._received

    def forget(self) -> None:
        self._look()
        self._received = 0

    def note(self, number: int) -> None:
        self._received = self._received or number
        self._workers.expect_stop()

    def close(self) -> None:
        if self._ticker is not None:
            self._ticker.close()
        if self not in _watches:
            return
        with _lock:
            _check_traps()
            _watches.remove(self)
            self._workers.close()
            _remove_unwatched_traps()
            for number in self.signals:
                if not _watching(number):
                    _give_back(number)

    def _look(self) -> None:
        if _traps:
            _check_traps()


def _check_traps() -> None:
    with _lock:
        for number, trap in list(_traps.items()):
            for watch in _watching(number) if trap.sprung() else ():
                watch.note(number)


def _remove_unwatched_traps() -> None:
    with _lock:
        for number in list(_traps):
            if not _watching(number) and (trap := _traps.pop(number, None)):
                trap.remove()


def _watching(number: int) -> list[SignalWatch]:
    with _lock:
        return [watch for watch in _watches if number in watch.signals]


def _handle(number: int, _frame: FrameType | None) -> None:
    if watches := _watching(number):
        for watch in watches:
            watch.note(number)
    elif _give_back(number):  # its manager was dropped, or closed by another thread
        signal.raise_signal(number)


def _give_back(number: int) -> bool:
    """A handler that the program has installed since ours stays."""
    if signal.getsignal(number) is _handle:
        with suppress(ValueError):  # off the main thread
            signal.signal(number, _earlier.get(number) or signal.SIG_DFL)
            return True
    return False


# A forked child never saves, so with our handler nothing could terminate it. The signals are held back
# across the fork, because Python forgets those that reach a child before it has taken over.


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*_earlier, *_traps])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _watches.clear()
    _remove_unwatched_traps()
    for number in _earlier:
        _give_back(number)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
