"""When `maybe_save` saves."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import timedelta

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Schedule:
    steps: tuple[int, ...] = ()
    """A save is due at each multiple of each of these."""
    seconds: float | None = None

    @classmethod
    def parse(cls, save_every: int | str | timedelta | None, keep_every: int | None) -> Schedule:
        steps = (keep_every,) if keep_every else ()
        if save_every is None:
            return cls(steps)
        if isinstance(save_every, timedelta):
            return cls(steps, save_every.total_seconds())
        if isinstance(save_every, str):
            match = re.fullmatch(r"(\d+)([smhd])", save_every)
            if match is None:
                raise ValueError(f"save_every must be a number of steps or a duration, not {save_every!r}.")
            return cls(steps, int(match[1]) * _UNITS[match[2]])
        return cls((save_every, *steps))

    def due_by_step(self, step: int, previous: int | None) -> bool:
        """Whether a multiple lies after `previous`, the last step dealt with, and no later than `step`."""
        previous = step - 1 if previous is None or previous > step else previous
        return any(step // every > previous // every for every in self.steps)

    def due_by_time(self, elapsed: float) -> bool:
        return self.seconds is not None and elapsed >= self.seconds
