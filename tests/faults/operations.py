"""Watching the system calls that a process makes below a directory, to fail or stop at any one of them."""

import os
import traceback
from contextlib import contextmanager
from contextvars import ContextVar

import pytest

from tests.support.stores import intercept, path_of

CHANGES = ("mkdir", "create", "write", "link", "replace", "unlink", "rmdir")
"""Those after which another process sees something new."""
WRITES = (*CHANGES, "fsync", "close")
READS = ("scandir", "open", "read", "preadv")


@contextmanager
def watching(directory, kinds, before):
    """Call `before(kind, path)` ahead of each such operation. What `before` itself does is not watched."""
    inside = ContextVar("inside", default=False)
    written = set()

    def watcher(name):
        def call(real, target, *args, **kwargs):
            kind = "create" if name == "open" and args[0] & os.O_CREAT else name
            if name == "close":
                if target not in written:
                    return real(target)
                written.remove(target)
            if kind in kinds and not inside.get():
                inside.set(True)
                try:
                    before(kind, path_of(args[0] if name in ("link", "replace") else target))
                except BaseException:
                    if name == "close":
                        real(target)  # a close that fails still gives up the descriptor
                    raise
                finally:
                    inside.set(False)
            result = real(target, *args, **kwargs)
            if kind == "create":
                written.add(result)
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in {"open", "close", *kinds} - {"create"}:
            intercept(patch, name, directory, watcher(name))
        yield


class At:
    """A `before` that acts at one operation, counted from 0; if `onwards`, at all later ones too."""

    def __init__(self, number, action, onwards=False):
        self.number, self.action, self.onwards = number, action, onwards
        self.seen = []

    def __call__(self, kind, path):
        self.seen.append((kind, path))
        if len(self.seen) - 1 == self.number or (self.onwards and self.fired):
            self.action()

    @property
    def fired(self):
        return 0 <= self.number < len(self.seen)


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def in_a_fork(function, *args):
    """The exit status: 0 if `function` gives something true, else 1."""
    if (pid := os.fork()) == 0:
        try:
            os._exit(not function(*args))
        except BaseException:
            traceback.print_exc()
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
