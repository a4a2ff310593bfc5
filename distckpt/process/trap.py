"""Catching a signal from any thread. Python's own handlers are set by, and run in, the main one alone.

The handler is the C library's `sigignore`. So the first signal turns its own disposition to "ignore", which
any thread can read back, and no code of ours runs inside a handler.
"""

import ctypes
import signal
from functools import cache

_SIGACTION_BYTES = 512  # more than the structure takes on any system; its fields are never read


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.signal.argtypes = ctypes.c_int, ctypes.c_void_p
    return libc


@cache
def _disposition() -> "ctypes._FuncPointer":
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


class Trap:
    def __init__(self, number: int) -> None:
        self._number, self._earlier = int(number), ctypes.create_string_buffer(_SIGACTION_BYTES)
        self._handler = ctypes.cast(_libc().sigignore, ctypes.c_void_p).value
        _libc().sigaction(self._number, None, self._earlier)
        _libc().signal(self._number, self._handler)

    def sprung(self) -> bool:
        """Whether the signal has come since the last look."""
        if came := _disposition()(self._number) == signal.SIG_IGN:
            _libc().signal(self._number, self._handler)
        return bool(came)

    def remove(self) -> None:
        """A handler that the program has installed since ours stays."""
        if _disposition()(self._number) in (self._handler, signal.SIG_IGN):
            _libc().sigaction(self._number, self._earlier, None)
