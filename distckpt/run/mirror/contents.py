"""What a mirror lacks and what it may drop. Used by the mirror's thread alone."""

import logging
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass

from distckpt.errors import CorruptCheckpointError, StepConflictError
from distckpt.format.stored import StoredCheckpoint
from distckpt.run import pruning
from distckpt.run.catalog import Catalog, Condition, Entry
from distckpt.run.commit import ONE_JOB, Draft
from distckpt.run.history import Timeline
from distckpt.run.mirror.copying import copy_checkpoint
from distckpt.run.retention import Retention
from distckpt.storage import Storage

logger = logging.getLogger("distckpt")


@dataclass(frozen=True)
class Goal:
    """The run as the manager last saw it."""

    local: Timeline
    known: frozenset[str]
    floor: int
    """A commit in the mirror that is neither known nor at most this old is another job's."""


class MirrorContents:
    def __init__(self, root: Storage, catalog: Catalog, retention: Retention, timeout: float) -> None:
        self._root, self._catalog, self._retention, self._timeout = root, catalog, retention, timeout
        self._arrived: dict[int, Entry] = {}
        """Our copies, by step."""
        self.unfit: dict[str, str] = {}
        """What is wrong with checkpoints that are damaged in the root, by save id."""

    @property
    def entries(self) -> list[Entry]:
        return [self._catalog.judged(each) for each in self._catalog.entries.values()]

    def look(self, goal: Goal) -> None:
        """See what the mirror holds now, and raise if another job is writing to it."""
        catalog = self._catalog
        catalog.survey()
        catalog.recheck(each.name for each in self._timeline(goal).live[-1:])
        timeline = self._timeline(goal)
        timeline.require_readable()
        for entry in timeline.loadable:
            if entry.save_id not in goal.known and entry.sequence > goal.floor:
                raise StepConflictError(f"another job has saved {entry.url}. {ONE_JOB}")

    def wanted(self, goal: Goal, excluded: Collection[str]) -> Entry | None:
        """The newest checkpoint that the mirror lacks and retention would keep."""
        gone = {*excluded, *self.unfit}
        local = [each for each in goal.local.loadable if each.save_id not in gone]
        live = Timeline([*self.entries, *local], goal.local.lineage).live
        expired = set(self._retention.expired(live))
        lacking = (each for each in reversed(live) if each.storage is not self._catalog.storage)
        return next((each for each in lacking if each not in expired), None)

    def fetch(self, entry: Entry, goal: Goal, progress: Callable[[], None]) -> None:
        assert entry.manifest is not None
        catalog = self._catalog
        # Not the name of an unfinished copy: its writer may be alive, and uses the same file names.
        there = catalog.entries.get(entry.name)
        empty = there is None or (there.condition is Condition.INCOMPLETE and not there.markers)
        name = entry.name if empty and entry.name not in catalog.files else catalog.free_name(entry.step)
        # Such copies may be taking up the space. Their markers bear sequences that the root has committed.
        pruning.remove(catalog, pruning.abandoned(catalog, goal.local.newest_sequence))
        # Under the checkpoint's own id, a draft would take another manager's copy for its own.
        draft = Draft(catalog.storage, name, secrets.token_hex(8), entry.sequence, self._timeout)
        try:
            arrived = copy_checkpoint(
                StoredCheckpoint(self._root, entry.name, entry.manifest), draft, progress
            )
        except CorruptCheckpointError as error:
            self.unfit[entry.save_id] = str(error)
            logger.warning("step %d is damaged, and is not mirrored: %s", entry.step, error)
        else:
            catalog.put(arrived)
            self._arrived[entry.step] = arrived

    def prune(self, goal: Goal) -> None:
        """By what the mirror itself holds, so that it never gives up a checkpoint for one still to come."""
        if not self._arrived:
            return
        catalog = self._catalog
        plan = pruning.plan(
            catalog, self._retention, lambda: self._timeline(goal), saved=self._arrived.values()
        )
        pruning.remove(catalog, plan.doomed)
        pruning.clear_markers(catalog, plan.kept)

    def _timeline(self, goal: Goal) -> Timeline:
        return Timeline(self.entries, goal.local.lineage)
