"""How soon a thread that waits for the GIL gets it.

A background save lets go of the GIL at every hash and system call, thousands of times. Beside a thread that
runs pure Python it would wait 5 ms to get it back each time, and take thirty times as long.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS = 50e-6

_lock = threading.Lock()
_users = 0
_change: tuple[float, float] | None = None
"""The program's switch interval, and ours as Python reports it."""


@contextmanager
def quick_switches() -> Iterator[None]:
    """Shorten the switch interval until the last user leaves. One that the program sets meanwhile stays."""
    global _users, _change
    with _lock:
        _users += 1
        if _change is None and (before := sys.getswitchinterval()) > _SECONDS:
            sys.setswitchinterval(_SECONDS)
            _change = before, sys.getswitchinterval()
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore()


def _restore() -> None:
    global _change
    if _change is not None and sys.getswitchinterval() == _change[1]:
        sys.setswitchinterval(_change[0] + 1e-7)  # Python rounds down to whole microseconds
    _change = None


def _in_child() -> None:
    """The threads that would have restored it are not there."""
    global _users
    _users = 0
    _restore()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_in_child)
