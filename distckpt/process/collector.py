"""Keeping Python's garbage collector out of a call that makes several objects for every tensor."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

LONGEST_PAUSE_SECONDS = 10.0


@contextmanager
def collector_paused() -> Iterator[None]:
    """Those objects all die with the call, and walking them on the way doubles its time for 50,000 tensors.

    The switch is the whole process's, so a long call gives it back early.
    """
    if not gc.isenabled():
        yield
        return
    timer = threading.Timer(LONGEST_PAUSE_SECONDS, gc.enable)
    timer.daemon = True
    try:
        with suppress(RuntimeError):  # Python 3.12 starts no threads once it is exiting
            timer.start()
            gc.disable()
        yield
    finally:
        gc.enable()
        timer.cancel()
