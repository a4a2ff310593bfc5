"""Noting the signals that ask a job to stop."""

from __future__ import annotations

import signal
from collections.abc import Iterable
from typing import Any


def parse_signals(signals: Iterable[int | str] | int | str) -> tuple[int, ...]:
    listed = [signals] if isinstance(signals, int | str) else signals
    return tuple(int(signal.Signals[each] if isinstance(each, str) else each) for each in listed)


class SignalWatch:
    def __init__(self, signals: tuple[int, ...]) -> None:
        self.received = 0
        """The first signal that came, or 0."""
        self._earlier: dict[int, Any] = {number: signal.signal(number, self._note) for number in signals}

    def _note(self, number: int, _frame: object) -> None:
        self.received = self.received or number

    def close(self) -> None:
        while self._earlier:
            signal.signal(*self._earlier.popitem())
