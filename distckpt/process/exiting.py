"""Finishing, when the program ends, what it has left open."""

from __future__ import annotations

import atexit
import functools
import os
import threading
import weakref
from collections.abc import Callable

from distckpt.process.threads import NoThread, start

_hooks: list[tuple[weakref.WeakMethod[Callable[[], object]], bool]] = []
_running = threading.Lock()


def when_program_ends(method: Callable[[], object], *, only_waits: bool = False) -> None:
    """Call a bound method once the program's own threads have ended. Later registrations run first.

    One that `only_waits` is also called as soon as the main thread ends, while thread pools, which some
    fsspec clients need, still accept work. `atexit` is too late for that and does not run in a forked rank,
    so this uses the private hook that `concurrent.futures` stops its pools with.
    """
    _hooks.append((weakref.WeakMethod(method), only_waits))
    try:
        import concurrent.futures.thread  # noqa: F401  # registers its hook ahead of ours

        threading._register_atexit(_after_the_main_thread)  # type: ignore[attr-defined]
    except RuntimeError:  # the main thread has ended already
        if threading.current_thread() not in _program_threads():
            raise  # in a daemon thread or an `atexit` handler, after which nothing would call it
        _postpone()


@functools.cache  # once, however many hooks there are
def _after_the_main_thread() -> None:
    if not _program_threads():
        _run_hooks()
    elif any(hook() for hook, _ in _hooks):
        for hook, only_waits in _hooks[::-1]:
            if only_waits and (alive := hook()) is not None:
                alive()
        _postpone()


def _postpone() -> None:
    """The main thread must not wait here: other threads may be waiting for it to end."""

    def after_the_others() -> None:
        while threads := _program_threads():
            threads[0].join()
        _run_hooks()

    try:
        start(threading.Thread(target=after_the_others, name="distckpt-exit", daemon=False))
    except NoThread:
        atexit.register(_run_hooks)


def _program_threads() -> list[threading.Thread]:
    """Those that Python waits for, but for the main one and ours."""
    others = (each for each in threading.enumerate() if each is not threading.main_thread())
    return [
        each for each in others if each.is_alive() and not (each.daemon or each.name.startswith("distckpt-"))
    ]


def _run_hooks() -> None:
    with _running:
        while _hooks:
            if (alive := _hooks.pop()[0]()) is not None:
                alive()


def _in_child() -> None:
    """A forked child, such as a data loader's worker, inherits the hooks but not what they wait for."""
    global _running
    _running = threading.Lock()
    _hooks.clear()
    _after_the_main_thread.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
