"""Progress, and the wording of counts and lists. The command line starts with this, so it imports little."""

import threading
from collections.abc import Callable, Iterable

Progress = Callable[[int, int], None]
"""Takes the bytes done and the bytes in all. The second figure may grow."""


class Meter:
    """Adds up the bytes that any number of threads have got through."""

    def __init__(self, progress: Progress | None = None, total: int = 0) -> None:
        self._progress, self._total, self._done = progress, total, 0
        self._lock = threading.Lock()

    def expect(self, size: int) -> None:
        self._total += size

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size
            if self._progress:
                self._progress(self._done, max(self._done, self._total))

    def finish(self) -> None:
        self.advance(max(self._total - self._done, 0))


def some(names: Iterable[object], most: int = 3) -> str:
    """Such as "'a', 'b', 'c' and 4 more". Names come from files, so they are quoted and cut."""
    shown = [f"{name!r:.120}" for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
