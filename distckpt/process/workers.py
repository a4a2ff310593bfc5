"""Keeping data loader workers through a signal to the whole job, until its last step is saved.

torchrun signals a rank's process group and SLURM every process. A worker dies of that, and torch then
raises in the rank, wherever it happens to be. None of this has a public interface.
"""

import mmap
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.util import register_after_fork
from types import FrameType
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from distckpt.process.heap import instances

PATIENCE_SECONDS = 5.0
"""How long a signalled worker waits to hear that its rank is stopping, and so still needs it."""


class WorkerProtection:
    """Three measures: one for workers forked from now on, one for those that run, one for any that die."""

    def __init__(self, signals: tuple[signal.Signals, ...]) -> None:
        self._signals, self._owner = signals, os.getpid()
        self._open = True
        self._stopping = mmap.mmap(-1, 1)  # shared with forked children
        self._on_child: Any = None
        if hasattr(signal, "sigtimedwait"):
            register_after_fork(self, WorkerProtection._in_child)
        # Code can no longer be put into these, but they can be taken out of the process group.
        self._running = list(_running_workers())
        self._regroup(0)

    def expect_stop(self) -> None:
        """Called by the signal handler. From here on, a worker's death must not end the step."""
        self._stopping[0] = 1
        if self._on_child is None and hasattr(signal, "SIGCHLD"):
            self._on_child = signal.getsignal(signal.SIGCHLD)
            if callable(self._on_child):
                with suppress(ValueError):  # off the main thread
                    signal.signal(signal.SIGCHLD, self._forgive)

    def close(self) -> None:
        self._open, self._stopping[0] = False, 0
        if self._running:
            self._regroup(os.getpgrp())
        if callable(self._on_child) and signal.getsignal(signal.SIGCHLD) == self._forgive:
            with suppress(ValueError):  # off the main thread
                signal.signal(signal.SIGCHLD, self._on_child)

    def _forgive(self, number: int, frame: FrameType | None) -> None:
        try:
            self._on_child(number, frame)
        except RuntimeError:
            if not self._open:
                raise

    def _regroup(self, group: int) -> None:
        for worker in self._running:
            with suppress(OSError):  # it was spawned, not forked
                if worker.is_alive():
                    os.setpgid(worker.pid, group)

    def _in_child(self) -> None:
        target = getattr(multiprocessing.current_process(), "_target", None)
        if self._open and os.getppid() == self._owner and getattr(target, "__name__", "") == "_worker_loop":
            # torch is about to install a handler of its own, so only blocking has a lasting effect.
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
            if not blocked.issuperset(self._signals):
                threading.Thread(target=self._receive, name="distckpt-signals", daemon=True).start()

    def _receive(self) -> None:
        """In a worker: end on a signal, unless the rank is stopping and will end the worker itself."""
        number, deadline = 0, 0.0
        while not number or time.monotonic() < deadline or self._stopping[0]:
            if (info := signal.sigtimedwait(self._signals, 0.1 if number else 3600)) is None:
                continue
            if info.si_signo == signal.SIGTERM and info.si_pid == self._owner:
                os._exit(0)  # as under torch's handler: this is how a rank ends its workers
            if not number:
                number, deadline = info.si_signo, time.monotonic() + PATIENCE_SECONDS
        os._exit(128 + number)


def _running_workers() -> Iterator[Any]:
    if hasattr(os, "setpgid") and multiprocessing.active_children():
        for each in instances(_BaseDataLoaderIter):
            # A forked rank also inherits the loaders of the notebook that started it.
            yield from (
                worker for worker in getattr(each, "_workers", ()) if worker._parent_pid == os.getpid()
            )
