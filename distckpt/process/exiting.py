"""Keeping other threads out of torch's C++ code while the interpreter exits.

Python ends a thread that asks for the interpreter lock during its exit. Inside C++, that aborts the process
with "terminate called without an active exception". So the exit first waits for two kinds of thread: our
own daemon threads, and gloo's workers, which free a collective's tensors after its caller has moved on.
`destroy_process_group` does not end those while a `DeviceMesh` or DDP still refers to the group.
"""

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PATIENCE_SECONDS = 3.0
"""A call that takes longer is probably stuck, and will not return in the moment of the exit either."""

_GLOO_WORKER = "pt_gloo_runloop"
_SIGNS_OF_WORK = ("State:", "voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:")

begun = threading.Event()
"""Once set, no thread may start work that no caller waits for."""
_under_way: set[object] = set()


@contextmanager
def held_up() -> Iterator[None]:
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
            if _GLOO_WORKER in (lines := status.read_text(errors="replace").splitlines())[0]:
                workers.append([line for line in lines if line.startswith(_SIGNS_OF_WORK)])
    return workers


def _wait_for_threads() -> None:
    begun.set()
    give_up, before = time.monotonic() + PATIENCE_SECONDS, None
    while ((now := _gloo_workers()) or _under_way) and time.monotonic() < give_up:
        if not _under_way and now == before and all("sleeping" in state for state, *_ in now):
            return
        before = now
        time.sleep(0.02)


atexit.register(_wait_for_threads)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_under_way.clear)
