"""Telling a thread that is busy from one that may be waiting for other ranks, by where it stands."""

import gc
import operator
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

_COLLECTIVES = (
    "torch.distributed",
    "torch.nn.parallel",
    "torch.autograd",  # DDP and FSDP reduce gradients inside the backward pass
    "torch.cuda",
    "torch.accelerator",
    "torch_xla",
)
_DISPATCH = "torch._ops"
_OWN_WAITS = ("distckpt.", "threading")


class Activity:
    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self._position: object = None

    def is_busy(self, another_rank_failed: Callable[[], bool]) -> bool:
        """False if the thread has ended, or has not moved since the last look and is in a collective.

        After a failure elsewhere any call that stands still may be a collective, but for our own.
        """
        frame = _without_collection(sys._current_frames).get(self.thread.ident or 0)
        while frame is not None and frame.f_globals.get("__name__") == _DISPATCH:
            frame = _without_collection(partial(getattr, frame, "f_back"))
        if frame is None or not self.thread.is_alive():
            return False
        module = str(frame.f_globals.get("__name__"))
        before, self._position = self._position, (frame.f_code, frame.f_lasti)
        del frame  # it would keep the thread's tensors alive
        if before != self._position or module.startswith(_OWN_WAITS):
            return True
        return not (module.startswith(_COLLECTIVES) or another_rank_failed())


def _without_collection(read_frames: Callable[[], Any]) -> Any:
    """Call a built-in that reads other threads' frames.

    Python 3.11 alone makes frame objects there and may collect garbage as it does, which deadlocks or crashes
    the process. Nothing below lets another thread run, so none sees the collector off or changes it.
    """
    if sys.version_info[:2] == (3, 11):
        was_on, _, frames = map(operator.call, (gc.isenabled, gc.disable, read_frames))
        if was_on:
            gc.enable()
        return frames
    return read_frames()
