"""When `maybe_save` saves."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from typing import Any

_UNITS = {
    name: seconds
    for seconds, names in {
        86400: "d day days",
        3600: "h hr hrs hour hours",
        60: "m min mins minute minutes",
        1: "s sec secs second seconds",
        0.001: "ms millisecond milliseconds",
    }.items()
    for name in names.split()
}
_NUMBER = r"(?:\d+(?:\.\d+)?|\.\d+)"
_TERM = rf"({_NUMBER}) ?([a-z]+)"
_LONGEST_TEXT = 100
_FORMS = "a number of steps, such as 500, or a duration, such as '90s', '15 min' or '1h30m'"


@dataclass(frozen=True)
class Schedule:
    steps: tuple[int, ...] = ()
    """A save is due at each multiple of each of these."""
    seconds: float | None = None

    @classmethod
    def parse(cls, save_every: object, keep_every: int | None) -> Schedule:
        kept = (keep_every,) if keep_every else ()
        if save_every is None:
            return cls(kept)
        interval = _interval(save_every)
        if interval <= 0:
            raise ValueError(f"save_every must be more than zero, not {save_every!r}. None turns it off.")
        return cls((interval, *kept)) if isinstance(interval, int) else cls(kept, interval)

    def due_by_step(self, step: int, previous: int) -> bool:
        """Whether a multiple lies after `previous` and no later than `step`."""
        return any(step // every > previous // every for every in self.steps)

    def due_by_time(self, elapsed: float) -> bool:
        return self.seconds is not None and elapsed >= self.seconds


def _interval(value: Any) -> int | float:
    """Steps as an int, or seconds as a float."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str):
        return _read(value)
    if isinstance(value, float):
        raise TypeError(
            f"save_every={value!r} could mean steps, seconds or a share of the run. Pass {_FORMS}."
        )
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"save_every must be {_FORMS}, not {value!r:.80}.")
    return operator.index(value)


def _read(typed: str) -> int | float:
    if len(typed) > _LONGEST_TEXT:
        raise ValueError(f"save_every has more than {_LONGEST_TEXT} characters. Pass {_FORMS}.")
    text = " ".join(typed.split())
    if re.fullmatch(rf"{_NUMBER} ?M", text):
        raise ValueError(f"save_every={typed!r} could mean minutes, months or millions. Pass {_FORMS}.")
    text = text.lower()
    if re.fullmatch(r"\d+:\d+", text):
        raise ValueError(
            f"save_every={typed!r} could mean hours and minutes, or minutes and seconds. Pass {_FORMS}."
        )
    if steps := re.fullmatch(r"(\d+(?:_\d+)*)(?: ?steps?)?", text):
        return int(steps[1])
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        return 3600.0 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
    # A comma needs a space after it, which tells "1h, 5m" from a decimal comma.
    if re.fullmatch(rf"{_TERM}(?:(?:,? and |,? )?{_TERM})*", text):
        terms = [(float(number), _UNITS.get(unit, 0)) for number, unit in re.findall(_TERM, text)]
        units = [unit for _, unit in terms]
        if all(units) and all(larger > smaller for larger, smaller in pairwise(units)):
            return sum(number * unit for number, unit in terms)
    raise ValueError(f"save_every must be {_FORMS}, not {typed!r}.")
