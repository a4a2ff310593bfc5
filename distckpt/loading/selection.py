"""Which checkpoint a load takes, and which one after it if that proves damaged. Needs no torch."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

from distckpt.errors import CheckpointNotFoundError, CorruptCheckpointError, StorageError
from distckpt.run import messages
from distckpt.run.catalog import Condition, Entry, examine, second_looks
from distckpt.run.history import History, Timeline, name_steps, no_fallback
from distckpt.run.retention import Retention
from distckpt.run.roots import is_checkpoint_directory, was_pruned
from distckpt.storage import Storage, require_directory

logger = logging.getLogger("distckpt")

T = TypeVar("T")


class Selection:
    """The candidates for one load: what `which` means, or with None the newest good checkpoint."""

    def __init__(
        self,
        history: History,
        which: int | str | None,
        retention: Retention | None = None,
        *,
        is_root: bool = True,
    ) -> None:
        self._history, self._which, self._retention = history, which, retention
        self._is_root = is_root
        self.entry: Entry | None = None
        """What `next` last returned."""
        self._outage: StorageError | None = None
        self._candidates = self._in_root() if is_root else self._the_directory()

    @classmethod
    def at(cls, storage: Storage, which: int | str = "latest") -> Selection:
        """For a path that a user gives: one checkpoint's directory, or a root."""
        require_directory(storage, for_writing=False)
        return cls(History(storage), which, is_root=not is_checkpoint_directory(storage))

    def next(self, damage: str | None = None) -> Entry | None:
        """The checkpoint to try, given what was wrong with the last one. None only in a run that has none."""
        if self.entry is not None:
            self._history.recheck(self.entry, damage)
        self.entry = next(self._candidates, None)
        return self.entry

    def report(self, loaded: Entry) -> None:
        verb = "resumed" if self._which is None else "loaded"
        logger.info("%s step %d from %s", verb, loaded.step, loaded.url)
        timeline = self._history.timeline()
        if self._which is None:
            self._mention_later(timeline, loaded)
        if problem := timeline.health_of(loaded).problem:
            messages.diverged(loaded.step, problem, timeline if self._is_root else None)

    def _mention_later(self, timeline: Timeline, taken: Entry | None) -> None:
        """Warn of any sign, other than damage, that the run had got further than `resume` takes it."""
        step, sequence = (taken.step, taken.sequence) if taken else (-1, -1)
        root, signs = self._history.root, []
        later = [each for each in timeline.entries if each.step > step]
        if empty := [each for each in later if each.is_empty]:
            places = ", ".join(each.url for each in sorted(empty, key=lambda each: each.step)[-10:])
            signs.append(
                f"Nothing is left in {places}: a save was killed as it began, or files were removed."
            )
        if copies := [each for each in later if each.storage is not root and each.writer]:
            signs.append(f"The mirror's copy of {name_steps(copies)} was never finished.")
        committed = [each for each in later if each.condition is Condition.COMMITTED]
        if superseded := [each for each in committed if timeline.is_superseded(each)]:
            signs.append(f"A rollback has superseded {name_steps(superseded)}.")
        if slim := [each for each in timeline.live if each.slim and each.sequence > sequence]:
            signs.append(f"It passes over {name_steps(slim)}, from which slim_to has dropped items.")
        if older := [each for each in timeline.live if each.step > step and each not in slim]:
            signs.append(f"It was saved after {name_steps(older)}, which load() can still take.")
        seen = self._history.last_seen
        if (
            seen
            and seen.sequence > sequence
            and not seen.slim
            and all(each.url != seen.url for each in timeline.damaged)
        ):
            signs.append(f"Step {seen.step} was at {seen.url}, and has gone from there.")
        if signs:
            logger.warning(
                "resume() %s. %s", f"takes step {step}" if taken else "starts from step 0", " ".join(signs)
            )

    def _in_root(self) -> Iterator[Entry]:
        self._survey()
        yield from self._newest_good() if self._which is None else self._copies_of(self._which)

    def _survey(self) -> None:
        self._outage = self._history.survey()

    def _the_directory(self) -> Iterator[Entry]:
        storage, looks = self._history.root, second_looks()
        while True:
            entry = self._history.catalog.judged(examine(storage, ""))
            entry.require_readable()
            if entry.condition is Condition.COMMITTED:
                yield entry
            elif entry.condition is Condition.INCOMPLETE:
                state = "is not complete" if entry.markers else "holds no checkpoint"
                raise CheckpointNotFoundError(
                    f"{storage.url()} {state}. Pass its root to get the newest complete one."
                )
            elif not (entry.lacks_files and next(looks, False)):
                raise CorruptCheckpointError(f"the checkpoint is damaged: {entry.problem}")

    def _copies_of(self, which: int | str) -> Iterator[Entry]:
        history = self._history
        while True:
            self._require_mirror(history.local())
            timeline = history.timeline()
            chosen = timeline.select(which, self._retention, history.root.url())
            copies = [each for each in reversed(timeline.loadable) if each.save_id == chosen.save_id]
            for entry in sorted(copies, key=lambda each: each.slim is not None):
                if (fresh := history.recheck(entry)).condition is Condition.COMMITTED:
                    yield fresh
            for entry in copies:
                if (fresh := history.recheck(entry)).condition is Condition.DAMAGED:
                    raise no_fallback(fresh)
            self._survey()  # a running job has pruned it, so `which` now means another, or none

    def _newest_good(self) -> Iterator[Entry]:
        history = self._history
        reported: set[str] = set()
        while True:
            timeline = history.timeline()
            timeline.require_readable()
            for entry in timeline.damaged:
                if entry.url not in reported:
                    reported.add(entry.url)
                    logger.warning("passing over step %d, which is damaged: %s", entry.step, entry.problem)
            if not (whole := [each for each in timeline.loadable if not each.slim]):
                break
            if (fresh := history.recheck(whole[-1])).condition is Condition.COMMITTED and not fresh.slim:
                yield fresh
                fresh = history.recheck(fresh)  # what seemed to be damage may have been pruning
            if fresh.condition is Condition.INCOMPLETE or fresh.slim:
                self._survey()  # a running job has pruned or slimmed it, and so has committed a newer one
        self._require_mirror(timeline)
        if timeline.newest_sequence or not all(each.is_file for each in timeline.damaged):
            problems = "".join(f"\n  step {each.step}: {each.problem}" for each in timeline.damaged[-10:])
            for each in timeline.live[-10:]:
                problems += f"\n  step {each.step}: it is slim; load({each.step}, only={each.slim}) works."
            raise CorruptCheckpointError(
                f"{history.root.url()} holds checkpoints, but none that can be resumed.{problems}\n"
                "Restore one from a copy, or use another root to start again."
            )
        self._mention_later(timeline, None)

    def _require_mirror(self, timeline: Timeline) -> None:
        if self._outage is not None and all(each.slim for each in timeline.live):
            raise StorageError(
                f"{self._history.root.url()} has no good checkpoint, and the mirror, which may have one, "
                f"cannot be reached: {self._outage}\nTry again once it is back."
            )


def find(storage: Storage, which: int | str = "latest") -> Entry:
    """The committed checkpoint that the storage's directory is, or, in a root, that `which` means."""
    entry = Selection.at(storage, which).next()
    assert entry is not None
    return entry


def with_checkpoint(storage: Storage, which: int | str, use: Callable[[Entry], T]) -> T:
    """`use` the checkpoint, and start again if a running job prunes it meanwhile."""
    while True:
        entry = find(storage, which)
        try:
            return use(entry)
        except CorruptCheckpointError:
            if not was_pruned(entry):
                raise
