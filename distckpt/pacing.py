"""Whether this is the step to save or to stop at, decided alike on all ranks."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from distckpt.background import Background
from distckpt.errors import Preempted
from distckpt.policy.schedule import Schedule
from distckpt.runtime.ranks import Ranks
from distckpt.runtime.signals import SignalWatch
from distckpt.state import rng

logger = logging.getLogger("distckpt")

T = TypeVar("T")


class Pulse(msgspec.Struct, array_like=True):
    """What the ranks cannot each work out from the step."""

    signal: int = 0
    time_is_up: bool = False
    write_ended: bool = False
    write_failed: bool = False


class Pacer:
    def __init__(self, ranks: Ranks, schedule: Schedule, signals: tuple[signal.Signals, ...]) -> None:
        self.schedule, self.watch = schedule, SignalWatch(signals)
        self._ranks = ranks
        self._aimless = schedule == Schedule() and not signals
        self.restart(None)

    def restart(self, step: int | None) -> None:
        """Begin an interval at a save or a load. Their own time is no part of it, however slow they are."""
        self._step, self._time = step, time.monotonic()

    def pulse(self, step: int, background: Background) -> Pulse:
        """Ranks talk only if something other than the step can matter."""
        if self._aimless and self._ranks.leads:
            self._aimless = False
            logger.warning("maybe_save will never save: give the manager save_every, or call save().")
        if not (self.watch.signals or self.schedule.seconds or background.watched):
            return Pulse()
        time_is_up = self.schedule.due_by_time(time.monotonic() - self._time)
        mine = Pulse(self.watch.received, time_is_up, background.ended, background.failed)
        pulse = self._ranks.poll(f"maybe_save({step})", mine, _agree, (Pulse, Pulse))
        background.watched &= not (pulse.write_ended or pulse.write_failed)
        return pulse

    def due(self, step: int, pulse: Pulse) -> bool:
        """A save that falls due stays due until one is made."""
        if self._step is None or self._step > step:
            self._step = max(step - 1, 0)
        return step > self._step and (pulse.time_is_up or self.schedule.due_by_step(step, self._step))

    def stop(self, number: int, step: int) -> Preempted:
        # A launcher ends all ranks once one has exited, and rank 0 may take the store with it.
        with self._ranks.meeting(f"maybe_save({step}), stopping"):
            self.watch.received = 0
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
        with rng.preserved():
            values = metrics() if callable(metrics) else metrics
    except Exception as caught:
        error = caught
        if ranks.size > 1:  # the others may be held up in a collective that this rank has skipped
            logger.error("rank %d failed while computing metrics: %r", ranks.rank, error)
    ranks.group.flush()
    with ranks.meeting(f"maybe_save({step}), metrics"), ranks.together("computing metrics"):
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
