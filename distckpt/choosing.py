"""Which checkpoint a load takes, and what it does about a damaged one. Runs on rank 0."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from distckpt.catalog.entries import Condition, Entry
from distckpt.catalog.finding import await_files
from distckpt.catalog.timeline import Timeline, no_fallback
from distckpt.errors import CorruptCheckpointError, StorageError
from distckpt.history import History
from distckpt.loading import Choice
from distckpt.policy.retention import newest_finite

logger = logging.getLogger("distckpt")


class RunChooser:
    """Chooses from a manager's history: what `which` means, or with None the newest good checkpoint."""

    def __init__(self, history: History | None, which: int | str | None) -> None:
        """`history` is None on the other ranks, which call no method."""
        self._history, self._which = history, which
        self._entry: Entry | None = None
        self._outage: StorageError | None = None
        self._candidates = self._newest_good() if which is None else self._copies_of(which)

    @property
    def history(self) -> History:
        assert self._history is not None
        return self._history

    def next(self, damage: str | None) -> Choice | None:
        history = self.history
        # What seemed to be damage may have been a running job's pruning.
        if self._entry is None or history.recheck(self._entry, damage).condition is Condition.INCOMPLETE:
            self._survey()
        self._entry = next(self._candidates, None)
        if self._entry is None:
            return None
        return Choice.of(self._entry, self._entry.storage is not history.catalog.storage)

    def done(self) -> bytes:
        entry, history = self._entry, self.history
        history.note_load(entry)
        if entry is not None:
            logger.info(
                "%s step %d from %s", "resumed" if self._which is None else "loaded", entry.step, entry.url
            )
            if entry.metrics and newest_finite([entry]) is None:
                healthy = newest_finite(history.timeline().live)
                logger.warning(
                    "step %d has metrics that are not finite, so the run may have diverged. %s",
                    entry.step,
                    f"The newest finite ones are at step {healthy.step}: "
                    f"load({healthy.step}) goes back to it."
                    if healthy
                    else "No checkpoint has finite ones.",
                )
        return history.view()

    def _survey(self) -> None:
        self.history.catalog.survey()
        await_files(self.history.catalog)
        self._outage = self.history.look_at_mirror()

    def _copies_of(self, which: int | str) -> Iterator[Entry]:
        history = self.history
        while True:
            self._require_mirror(history.local())
            timeline = history.timeline()
            chosen = timeline.select(which, history.retention, history.catalog.storage.url())
            copies = [each for each in reversed(timeline.loadable) if each.save_id == chosen.save_id]
            for entry in copies:
                if (fresh := history.recheck(entry)).condition is Condition.COMMITTED:
                    yield fresh
            for entry in copies:
                if (fresh := history.recheck(entry)).condition is Condition.DAMAGED:
                    raise no_fallback(fresh)
            self._survey()  # a running job has pruned it, so `which` now means another, or none

    def _newest_good(self) -> Iterator[Entry]:
        history = self.history
        reported: set[str] = set()
        while True:
            timeline = history.timeline()
            timeline.require_readable()
            for entry in timeline.damaged:
                if entry.url not in reported:
                    reported.add(entry.url)
                    logger.warning("passing over step %d, which is damaged: %s", entry.step, entry.problem)
            if not timeline.loadable:
                break
            if (fresh := history.recheck(timeline.loadable[-1])).condition is Condition.COMMITTED:
                yield fresh
            elif fresh.condition is Condition.INCOMPLETE:
                self._survey()  # a running job has pruned it, and so has committed a newer one
        self._require_mirror(timeline)
        if timeline.damaged or timeline.newest_sequence:
            problems = "".join(f"\n  step {each.step}: {each.problem}" for each in timeline.damaged[-10:])
            raise CorruptCheckpointError(
                f"{history.catalog.storage.url()} holds checkpoints, "
                f"but none that can be resumed.{problems}\n"
                "Restore one from a copy, or use another root to start again."
            )

    def _require_mirror(self, timeline: Timeline) -> None:
        if self._outage is not None and not timeline.live:
            raise StorageError(
                f"{self.history.catalog.storage.url()} has no good checkpoint, and the mirror, "
                "which may have "
                f"one, cannot be reached: {self._outage}\nTry again once it is back."
            )
