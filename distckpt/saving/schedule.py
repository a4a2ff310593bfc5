"""When `maybe_save` saves or stops, decided alike on all ranks."""

from __future__ import annotations

import logging
import operator
import re
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import msgspec

from distckpt.comm.failures import Call
from distckpt.comm.ranks import Ranks
from distckpt.errors import Preempted
from distckpt.process.signals import SignalWatch
from distckpt.saving.background import Background
from distckpt.state import rng

logger = logging.getLogger("distckpt")


T = TypeVar("T")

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


class Pulse(msgspec.Struct, frozen=True, array_like=True):
    """What the ranks cannot each work out from the step."""

    signal: int = 0
    time_is_up: bool = False
    write_ended: bool = False
    write_failed: bool = False


class Interval(NamedTuple):
    """Where the wait for the next save began: at a save or a load, whose own time is no part of it."""

    step: int | None
    since: float


class Pacer:
    def __init__(self, ranks: Ranks, schedule: Schedule, signals: tuple[signal.Signals, ...]) -> None:
        self.schedule, self.watch = schedule, SignalWatch(signals)
        self._ranks = ranks
        self._aimless = schedule == Schedule() and not signals

    def pulse(self, step: int, interval: Interval, background: Background | None) -> Pulse:
        """Ranks talk only if something other than the step can matter."""
        ranks = self._ranks
        if self._aimless and ranks.leads:
            self._aimless = False
            logger.warning("maybe_save will never save: give the manager save_every, or call save().")
        if not (self.watch.signals or self.schedule.seconds or (background and background.watched)):
            return Pulse()
        time_is_up = self.schedule.due_by_time(time.monotonic() - interval.since)
        write = (background.ended, background.failed) if background else (False, False)
        # One exchange in all, which is cheap enough for every training step.
        call = Call("maybe_save", step, patient=True)
        with ranks.meeting(call, wait=False, confirm=False), ranks.together("deciding"):
            return ranks.decide(Pulse(self.watch.received, time_is_up, *write), Pulse, _agree, Pulse)

    def due(self, step: int, last: int, pulse: Pulse) -> bool:
        """A save that has fallen due since step `last` stays due until one is made."""
        return step > last and (pulse.time_is_up or self.schedule.due_by_step(step, last))

    def stop(self, number: int, step: int) -> Preempted:
        # A launcher ends all ranks once one has exited, and rank 0 may take the store with it.
        with self._ranks.meeting(Call("maybe_save", step, phase="stopping")):
            self.watch.forget()
            if self._ranks.leads:
                logger.warning("stopping on %s; step %d is saved", signal.Signals(number).name, step)
        return Preempted(number, step)

    def close(self, quietly: bool) -> None:
        self.watch.close()
        if self.watch.received and not quietly:
            logger.warning(
                "%s arrived, but the manager was closed before a maybe_save could act on it.",
                signal.Signals(self.watch.received).name,
            )


def evaluate(ranks: Ranks, step: int, metrics: T | Callable[[], T]) -> T:
    """Run the user's callable, if this rank has one, and raise on all ranks what it raises on any.

    The random state is put back, or the moments at which saves fall would change the run.
    """
    error = None
    try:
        with rng.preserved(devices=True):
            values = metrics() if callable(metrics) else metrics
    except Exception as caught:
        error = caught
        if ranks.size > 1:  # the others may be held up in a collective that this rank has skipped
            logger.error("rank %d failed while computing metrics: %r", ranks.rank, error)
    ranks.flush()
    call = Call("maybe_save", step, phase="metrics", patient=True)
    with ranks.meeting(call), ranks.together("computing metrics"):
        if error is not None:
            raise error
    return values


def _agree(pulses: list[Pulse]) -> Pulse:
    """Any rank's signal counts, and only rank 0's clock."""
    return Pulse(
        next((each.signal for each in pulses if each.signal), 0),
        pulses[0].time_is_up,
        all(each.write_ended for each in pulses),
        any(each.write_failed for each in pulses),
    )
