"""What a mirror lacks and what it may drop. Used by the mirror's thread alone."""

import logging
import secrets
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from distckpt.errors import CorruptCheckpointError, StepConflictError, StorageError
from distckpt.format.manifest import LARGEST_MANIFEST, join
from distckpt.format.stored import StoredCheckpoint
from distckpt.run import pruning, slimming
from distckpt.run.amending import put
from distckpt.run.catalog import Catalog, Condition, Entry, examine
from distckpt.run.commit import ONE_JOB, Draft
from distckpt.run.history import Timeline
from distckpt.run.mirror.copying import copy_checkpoint
from distckpt.run.mirror.uploads import UploaderLost, Uploaders
from distckpt.run.retention import Retention, newest_healthy
from distckpt.storage import MissingFileError, Storage

logger = logging.getLogger("distckpt")

_MILESTONES_IN_A_TURN = 2


@dataclass(frozen=True)
class Goal:
    """The run as the manager last saw it."""

    local: Timeline
    known: frozenset[str]
    floor: int
    """A commit in the mirror that is neither known nor at most this old is another job's."""


class MirrorContents:
    def __init__(
        self,
        root: Storage,
        catalog: Catalog,
        retention: Retention,
        timeout: float,
        uploaders: Uploaders | None,
    ) -> None:
        self._root, self._catalog, self._retention, self._timeout = root, catalog, retention, timeout
        self._uploaders = uploaders
        self._arrived: dict[int, Entry] = {}
        """Our copies, by step."""
        self.unfit: dict[str, str] = {}
        """What is wrong with checkpoints that are damaged in the root, by save id."""
        self._owed: list[str] = []
        """The save ids that come next, as the last copy of the newest checkpoint passed over them."""
        self._returned: set[str] = set()
        """The amendments that have been copied to the root, which the goal may not show yet."""

    @property
    def entries(self) -> list[Entry]:
        return [self._catalog.judged(each) for each in self._catalog.entries.values()]

    @property
    def held_from(self) -> float:
        return self._catalog.held_from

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
        self._exchange_amendments(goal)

    def wanted(self, goal: Goal, excluded: Collection[str], *, in_a_hurry: bool) -> Entry | None:
        """The next to copy, of those that the mirror lacks and retention would keep.

        A slow mirror always lacks the newest. So that one takes turns with those that are meant to last,
        except that it comes first while the job is waiting. A watcher of the mirror gets all, in order.
        """
        gone = {*excluded, *self.unfit}
        local = [each for each in goal.local.loadable if each.save_id not in gone]
        timeline, retention = (
            Timeline([*self.entries, *local], goal.local.lineage, self.held_from),
            self._retention,
        )
        live, expired = timeline.live, set(timeline.expired(retention))
        lacking = {
            each.save_id: each
            for each in live
            if each.storage is not self._catalog.storage and each not in expired
        }
        if watched := [each for each in lacking.values() if each.sequence >= self.held_from]:
            return watched[0]
        self._owed = [save_id for save_id in self._owed if save_id in lacking]
        if self._owed and not (in_a_hurry and live[-1].save_id in lacking):
            return lacking[self._owed.pop(0)]
        if not lacking:
            return None
        _, newest = lacking.popitem()
        milestones = [each for each in lacking.values() if retention.is_milestone(each)]
        best = [
            each for each in retention.ranked(live)[: retention.keep_best or 1] if each.save_id in lacking
        ]
        pinned = [each for each in lacking.values() if each.amendments.pinned]
        lasting = [*milestones[:_MILESTONES_IN_A_TURN], *best[:1], *pinned[:1], newest_healthy(live)]
        self._owed = [each.save_id for each in lasting if each]
        return newest

    def fetch(self, entry: Entry, goal: Goal, progress: Callable[[], None]) -> None:
        assert entry.manifest is not None
        catalog = self._catalog
        # Not the name of an unfinished copy: its writer may be alive, and uses the same file names.
        there = catalog.entries.get(entry.name)
        name = entry.name if there is None or there.is_empty else catalog.free_name(entry.step)
        # Such copies may be taking up the space. Their markers bear sequences that the root has committed.
        pruning.remove(catalog, pruning.abandoned(catalog, goal.local.newest_sequence))
        # Under the checkpoint's own id, a draft would take another manager's copy for its own.
        draft = Draft(catalog.storage, name, secrets.token_hex(8), entry.sequence, self._timeout)
        try:
            source = StoredCheckpoint(self._root, entry.name, entry.manifest)
            arrived = copy_checkpoint(source, draft, self._uploaders, progress)
        except UploaderLost:  # the next try does without that rank
            catalog.recheck([name])
            self.fetch(entry, goal, progress)
        except CorruptCheckpointError as error:
            now = examine(self._root, entry.name)
            if now.save_id == entry.save_id and now.slim != entry.slim:
                self.fetch(now, goal, progress)
            elif now.condition is not Condition.INCOMPLETE:  # else it is away, and is copied if it comes back
                self.unfit[entry.save_id] = str(error)
                logger.warning("step %d is damaged, and is not mirrored: %s", entry.step, error)
        else:
            catalog.put(arrived)
            self._arrived[entry.step] = arrived
            self._exchange_amendments(goal)

    def prune(self, goal: Goal) -> None:
        """By what the mirror itself holds, so that it never gives up a checkpoint for one still to come."""
        if not self._arrived:
            return
        catalog = self._catalog
        plan = pruning.plan(
            catalog, self._retention, lambda: self._timeline(goal), saved=self._arrived.values()
        )
        pruning.remove(catalog, plan.doomed)
        if items := self._retention.slim_to:
            slimming.slim_all(
                catalog, slimming.due(catalog, self._retention, lambda: self._timeline(goal)), items
            )
        pruning.clear_markers(catalog, self._timeline(goal).live)
        with suppress(StorageError):
            catalog.storage.remove(pruning.stale_files(catalog))

    def _exchange_amendments(self, goal: Goal) -> None:
        """Pins and late metrics may be added in either place."""
        originals = {
            each.save_id: each for each in goal.local.entries if each.condition is Condition.COMMITTED
        }
        for copy in self.entries:
            if (original := originals.get(copy.save_id)) is None or copy.condition is not Condition.COMMITTED:
                continue
            if missing := original.amendments.files - copy.amendments.files - original.amendments.unreadable:
                _copy_amendments(replace(original, storage=self._root), copy, missing)
                self._catalog.recheck([copy.name])
            missing = copy.amendments.files - original.amendments.files - copy.amendments.unreadable
            with suppress(StorageError):  # the root may have pruned it; if not, the next look tries again
                _copy_amendments(copy, replace(original, storage=self._root), missing - self._returned)
                self._returned |= missing

    def _timeline(self, goal: Goal) -> Timeline:
        return Timeline(self.entries, goal.local.lineage, self.held_from)


def _copy_amendments(source: Entry, target: Entry, files: Collection[str]) -> None:
    for file in sorted(files):
        with suppress(MissingFileError):
            put(target, file, source.storage.read(join(source.name, file), LARGEST_MANIFEST))
