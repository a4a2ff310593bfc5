"""A line on the terminal that shows how far a long save or load has come."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

from distckpt.checkpoint import describe_size

QUIET_SECONDS = 2.0
"""Shorter work shows nothing, and so leaves a training loop's own progress bar alone."""


class ProgressLine:
    """Draws on standard error, and leaves nothing behind. Use it only if that is a terminal."""

    def __init__(self, activity: str, done: Callable[[], int], total: int) -> None:
        self._activity, self._done, self._total = activity, done, max(total, 1)
        self._start, self._drawn = time.monotonic(), False

    def draw(self) -> None:
        if (seconds := time.monotonic() - self._start) >= QUIET_SECONDS:
            self._drawn, done = True, min(self._done(), self._total)
            self._write(
                f"{self._activity}: {done / self._total:.0%} of {describe_size(self._total)}, {seconds:.0f} s"
            )

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        if self._drawn:
            self._write("")

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError):  # a terminal that has gone must not cost the save
            sys.stderr.write(f"\r\x1b[K{text}")
            sys.stderr.flush()
