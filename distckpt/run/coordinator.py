"""Rank 0's work for a run: what this job has seen, loaded and saved, and what follows for its next commit."""

from __future__ import annotations

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone

import msgspec

from distckpt.checkpoint import describe_size
from distckpt.comm.agents import Agent, Crew
from distckpt.errors import (
    CheckpointError,
    Code,
    Failure,
    Outcome,
    Result,
    StepConflictError,
    StorageError,
)
from distckpt.format.manifest import (
    Format,
    Health,
    Manifest,
    storable_metrics,
)
from distckpt.run import messages, pruning, reruns, slimming
from distckpt.run.catalog import UNKNOWN_SEQUENCE, Condition, Entry
from distckpt.run.commit import Draft
from distckpt.run.disks import upkeep
from distckpt.run.disks.placement import Placement
from distckpt.run.disks.union import Disks
from distckpt.run.elsewhere import with_other_places
from distckpt.run.history import History, Lineage, Timeline, merged
from distckpt.run.mirror.contents import Goal
from distckpt.run.mirror.uploads import Uploaders
from distckpt.run.mirror.worker import Mirror
from distckpt.run.probe import PROBE_PREFIX
from distckpt.run.retention import Retention, health_of
from distckpt.run.stages import Announcement, Destination, Written
from distckpt.storage import Storage

logger = logging.getLogger("distckpt")

_SMALL_BACKLOG = 2
_FIRST_BY_CLOCK = 10**15
"""The clock in 2001, in microseconds. No count of saves gets this far."""


@dataclass(frozen=True)
class Run:
    """A run's places, as one rank has them."""

    root: Storage
    """With `disk_copies`, this rank's own disk."""
    mirror: Storage | None
    format: Format | None
    """None where the state decides."""
    leader: Coordinator | None
    """On rank 0 alone."""
    placement: Placement | None = None
    """With `disk_copies`."""
    crew: Crew = field(default_factory=Crew)

    @property
    def coordinator(self) -> Coordinator:
        assert self.leader is not None
        return self.leader

    @property
    def disks(self) -> Disks:
        """On rank 0, with `disk_copies`."""
        root = self.coordinator.history.root
        assert isinstance(root, Disks)
        return root

    def wake(self) -> None:
        """Rank 0 is about to hand out work."""
        for end in self.crew:
            if isinstance(end, Agent):
                end.wake()

    def close(self, finish_mirroring: bool) -> None:
        try:
            if self.leader is not None:
                self.leader.close(finish_mirroring)
        finally:
            for end in filter(None, self.crew):
                end.close(finish_mirroring)


class Coordinator:
    """A save calls `announce`, `begin`, and then either `commit` and `prune`, or `abort`."""

    def __init__(
        self, history: History, retention: Retention, timeout: float, uploaders: Uploaders | None = None
    ) -> None:
        self.history, self.retention = history, retention
        self._catalog, self._timeout = history.catalog, timeout
        self._known: set[str] = set()
        """Save ids seen on opening or loading, and our own. Any other is another job's."""
        self._all_known = Timeline([])
        """The last timeline that had none of those."""
        self._floor = 0
        """The highest sequence number among those seen on opening or loading."""
        self._lineage: Lineage = []
        self._spared: set[str] = set()
        """These two go into every manifest, even while the ones that they came from are out of sight."""
        self._loaded: Entry | None = None
        """What the state was last loaded from."""
        self._saw_unordered = False
        """Whether that load passed over later steps whose place in the order could not be read."""
        self._health = Health()
        """That of the checkpoint that the state last equalled."""
        self._saved: set[str] = set()
        """Our commits since the last load."""
        self._reusable: Entry | None = None
        """The checkpoint in the root that the state last equalled."""
        self._draft: Draft | None = None
        """The directory of the save under way."""
        self._backlog = _SMALL_BACKLOG
        """The checkpoints that waited for a watcher at the last warning. The next comes at twice as many."""
        self._size = 0
        self._has_looked = False
        self._pruning_unfinished = False
        self._catalog.survey()
        self._old_probes = [name for name in self._catalog.files if name.startswith(PROBE_PREFIX)]
        """Left by killed jobs. One that appears later may be that of a manager which is just starting."""
        self._accept()
        self._health = next(reversed(health_of(history.timeline().live)), self._health)
        self._mirror = history.mirror and Mirror(history.root, history.mirror, retention, timeout, uploaders)

    def records(self) -> bytes:
        """The run's checkpoints, packed for the other ranks."""
        timeline = self.history.timeline()
        live = timeline.live
        if view := self.history.mirror:
            if timeline.held_from != view.held_from:  # the root's watchers hold nothing in the mirror
                timeline = Timeline(timeline.entries, held_from=view.held_from)
            going = {
                each for each in timeline.expired(self.retention) if each.storage is not self.history.root
            }
            live = [each for each in live if each not in going] if going else live
        return self.history.packed(live)

    def note_load(self, entry: Entry | None) -> bytes:
        """The state now equals `entry`, which is None if the run has no checkpoint yet. Returns `records`."""
        self._accept()
        if entry is not None:
            timeline = self.history.timeline()
            self._loaded, self._saved, self._health = entry, set(), timeline.health_of(entry)
            self._saw_unordered = any(
                each.step > entry.step and not each.manifest and not each.markers for each in timeline.unsound
            )
            self._reusable = entry if entry.storage is self.history.root else None
            self._update_mirror()
        return self.records()

    def announce(self, step: int, look: bool) -> Announcement:
        """Refuse a step that would overwrite a run which this job knows nothing of.

        Without `look` it leaves the storage alone until `begin`, as an async save must.
        """
        self._has_looked = look
        if look:
            with self._saying_what_is_safe(step, None):
                self._look()
        timeline, root = self.history.timeline(), self.history.root
        timeline.require_readable()
        live = timeline.live
        if live and not self._loaded:
            newest = timeline.highest_step
            if step < newest or (step == newest and live[-1].save_id not in self._saved):
                raise StepConflictError(
                    f"{root.url()} already has step {newest}, and this manager has loaded "
                    f"nothing from it, so it may not save step {step}. Call resume() to continue that run, "
                    "load(step) to go back in it, or use another root for a new one."
                )
        path = root.url(self._catalog.free_name(step))
        return Announcement(secrets.token_hex(8), path, self._intact())

    def begin(self, step: int, save_id: str, folders: Iterable[str], size: int, reuse: bool) -> Destination:
        """Make room for tensors of `size` bytes, and create the directory."""
        self._known.add(save_id)
        self._size = size
        with self._saying_what_is_safe(step, size):
            self._refresh_alone() if self._has_looked else self._look()
            intact = self._intact()
            old = self._reusable if reuse else None
            name = self._catalog.free_name(step)  # before the sweep, as an async save has announced it
            sequence = self._next_sequence()  # before the sweep takes the last sign of commits out of sight
            pruning.remove(self._catalog, pruning.abandoned(self._catalog, self.history.newest_sequence))
            self._require_room(0 if old else size)
            self._draft = Draft(self.history.root, name, save_id, sequence, self._timeout)
            self._draft.create(folders)
        return Destination(name, size, (old.name, old.manifest) if old and old.manifest else None, intact)

    def keep_alive(self) -> None:
        """Show other jobs that the save under way is making progress."""
        if self._draft is not None:
            self._draft.touch()

    def require_intact(self, step: int) -> None:
        """After a failed write: raise if the cause is that another job has swept the directory."""
        if self._draft is not None:
            with self._saying_what_is_safe(step, None, StepConflictError):
                self._draft.require_intact()

    def commit(self, save: Written) -> Entry:
        """Returns the checkpoint that holds the state: the new one, unless that would only be a copy."""
        draft, before, step = self._draft, self.history.timeline(), save.step
        assert draft is not None
        rollback = (
            [(self._loaded.sequence + 1, draft.sequence - 1)] if self._loaded and not self._saved else []
        )
        spared = self._displaced_by(step, before)
        manifest = Manifest(
            format_version=save.version,
            save_id=draft.save_id,
            step=step,
            sequence=draft.sequence,
            superseded=merged([*self._lineage, *before.lineage, *rollback]),
            passed_over=[each.name for each in before.damaged if each.step >= step],
            spared=sorted({*self._spared, *before.spared, *(each.save_id for each in spared)}),
            created=datetime.now(timezone.utc),
            format=save.format,
            world_size=len(save.files),
            metrics={},
            retention=self.retention,
            files=sorted((file for each in save.files for file in each), key=lambda file: file.path),
        )
        if self.history.mirror or self.history.root.spans_disks:
            manifest = with_other_places(manifest, self.history, self.retention)
        with self._saying_what_is_safe(step, self._size):
            metrics = next((each.metrics for each in before.at(step) if each.save_id in self._saved), {})
            if (loaded := self._loaded) and not self._saved and not save.metrics:
                if len(spared) > 1:  # it would take the place of an earlier step
                    draft.check(manifest)
                    self._refresh_alone(ignore=draft.name)
                    if same := reruns.only_copy_of(loaded, save, draft, manifest, self.history.timeline()):
                        messages.not_saved_again(step, same)
                        self.abort()
                        return same
                metrics = reruns.inherited(loaded, save, draft, manifest, before)
            metrics = metrics | save.metrics
            health = self._health.followed_by(metrics, save.nan_in)
            manifest = msgspec.structs.replace(manifest, metrics=storable_metrics(metrics), health=health)
            self._refresh_alone(ignore=draft.name)
            draft.check(manifest)
        with self._saying_what_is_safe(step, None, StepConflictError):
            entry = draft.publish(manifest)
        self._catalog.put(entry)
        self._warn_of_effects(entry, before, spared)
        self._saved.add(draft.save_id)
        self._lineage, self._spared, self._health = manifest.superseded, set(manifest.spared), health
        self._reusable, self._draft = entry, None
        self._update_mirror()
        return entry

    def has_saved(self, entry: Entry) -> bool:
        return entry.save_id in self._saved

    def abort(self) -> None:
        """Remove what the save under way has written, unless it has committed."""
        draft, self._draft = self._draft, None
        try:
            if draft is not None:
                draft.discard()
        except StorageError as error:
            logger.warning("what the failed save left behind stays until the next one: %s", error)

    def prune(self, saved: Sequence[Entry] = ()) -> list[Entry]:
        """Apply retention, and return the checkpoints that went. Storage errors only warn."""
        catalog = self._catalog
        try:
            plan = pruning.plan(catalog, self.retention, self.history.local, saved=saved)
            if isinstance(catalog.storage, Disks):
                leftovers = upkeep.leftovers(self.history.local(), self.retention)
                plan = plan._replace(doomed=dict.fromkeys(leftovers, "left over") | plan.doomed)
                upkeep.spread_documents(catalog.storage, plan.kept)
            if plan.doomed:
                self._refresh_alone()
            removed = pruning.remove(
                catalog, plan.doomed, self._mirror.claim if self._mirror else lambda _: True
            )
            self._pruning_unfinished = len(removed) < len(plan.doomed)
            if (items := self.retention.slim_to) and (
                due := slimming.due(catalog, self.retention, self.history.local)
            ):
                self._refresh_alone()
                slimming.slim_all(catalog, due, items)
            pruning.clear_markers(catalog, self.history.local().live)
            with suppress(StorageError):
                probes = [name for name in self._old_probes if name in catalog.files]
                catalog.storage.remove(probes + pruning.stale_files(catalog))
        except StorageError as error:
            logger.warning("pruning failed; the next save tries again: %s", error)
            return []
        return [each for each in removed if each.condition is Condition.COMMITTED]

    def finish_mirroring(self, progress: Callable[[], None]) -> bytes:
        """Wait for the mirror, then prune what had to stay while it was being copied. Returns `records`."""
        if self._mirror and (self._loaded or self._saved):
            with suppress(StorageError):
                self._catalog.refresh_amendments()
            self._update_mirror()
            self._mirror.flush(progress)
            if self._pruning_unfinished:
                self.prune()
        return self.records()

    def close(self, finish_mirroring: bool) -> None:
        if self._mirror:
            self._mirror.close(finish_mirroring)

    def _accept(self) -> None:
        """Take all that is there now as the run's past."""
        timeline = self.history.timeline()
        self._known |= {each.save_id for each in timeline.entries}
        self._floor = max(self._floor, timeline.newest_sequence)
        self._lineage = merged([*self._lineage, *timeline.lineage])
        self._spared |= timeline.spared

    def _update_mirror(self) -> None:
        if self._mirror:
            self._mirror.follow(Goal(self.history.local(), frozenset(self._known), self._floor))

    def _next_sequence(self) -> int:
        """One past the newest commit, or the time in microseconds.

        The first save after a start or a load uses the time if later commits may be out of sight: in a mirror
        that is down, behind a broken link, purged from their directory, or on the disk of a machine that the
        run has left. It also does after an unfinished save that did, as counting never overtakes that marker.
        """
        following = self.history.newest_sequence + 1
        if self._saved:
            return following
        marked = (each.writer.sequence for each in self._catalog.unsettled() if each.writer)
        behind_clock = any(max(following, _FIRST_BY_CLOCK) < each < UNKNOWN_SEQUENCE for each in marked)
        unsure = self._mirror or self._saw_unordered or self.history.root.spans_disks or behind_clock
        return max(following, time.time_ns() // 1000 if unsure else 0)

    def _require_room(self, size: int) -> None:
        root = self.history.root
        if (free := root.free_bytes()) is None or free >= size:
            return
        leftovers = [each for each in self._catalog.unsettled() if each.condition is Condition.INCOMPLETE]
        if pruning.remove(self._catalog, leftovers):
            free = root.free_bytes()
        if free is not None and free < size:
            cause = (
                f"could not write to {root.url()}: no space left on device, only {describe_size(free)} free."
            )
            raise Failure(Code.NO_SPACE, cause, names_action=True).error()

    def _intact(self) -> int | None:
        """The step that `resume` would take."""
        return next((each.step for each in reversed(self.history.timeline().loadable) if not each.slim), None)

    @contextmanager
    def _saying_what_is_safe(
        self, step: int, size: int | None, kind: type[CheckpointError] = CheckpointError
    ) -> Iterator[None]:
        """By what the block has found, which may not be what was known when the save began."""
        try:
            yield
        except kind as error:
            if (failure := Failure.of(error)).code is Code.CONFLICT:
                with suppress(StorageError):
                    self._catalog.refresh(self._draft.name if self._draft else "")
            outcome = failure.outcome or Outcome(Result.NOT_SAVED, step, self._intact(), size)
            raise (
                replace(failure, outcome=outcome).error(type(error)).with_traceback(error.__traceback__)
            ) from error.__cause__

    def _look(self) -> None:
        """Also make sure of the newest checkpoint, which a failure of this save will call intact."""
        self._refresh_alone()
        checked = set()
        while (live := self.history.local().live) and live[-1].name not in checked:
            checked.add(live[-1].name)
            self._catalog.recheck([live[-1].name])

    def _refresh_alone(self, ignore: str = "") -> None:
        """Look at the root afresh, and raise if another job has committed to it."""
        self._catalog.refresh(ignore)
        timeline = self.history.local()
        timeline.require_readable()
        for entry in timeline.since(self._all_known):
            if entry.save_id not in self._known and entry.manifest is not None:
                ours = Timeline(
                    (each for each in timeline.entries if each.save_id in self._known), self._lineage
                )
                lost = [each for each in ours.live if timeline.is_superseded(each)]
                raise messages.another_job(entry, lost)
        self._all_known = timeline

    def _displaced_by(self, step: int, timeline: Timeline) -> list[Entry]:
        """What has to stay because `step` is below the loaded one, which is most often a stale setting."""
        if (loaded := self._loaded) is None or step >= loaded.step:
            return []
        if all(each.save_id != loaded.save_id for each in timeline.loadable) and self._saved:
            return []  # the job has gone on from it, and retention has removed it
        earlier = (each for each in timeline.live if each.step == step and each.sequence < loaded.sequence)
        return [each for each in (loaded, *earlier) if not self._saved or each.save_id not in self._spared]

    def _warn_of_effects(self, entry: Entry, before: Timeline, spared: list[Entry]) -> None:
        after, loaded, metric = self.history.timeline(), self._loaded, self.retention.metric
        went_back = after.lineage != before.lineage
        if loaded and went_back and (lost := [each for each in before.live if after.is_superseded(each)]):
            messages.rolled_back(entry, loaded, lost)
        if loaded and spared:
            messages.saved_below(entry, loaded, spared)
        if entry.health and entry.health.problem and not self._health.problem:
            messages.diverged(entry.step, entry.health.problem, after)
        if after.held_from < math.inf:  # a watcher may yet add the metric
            waiting = [each for each in after.unkept(self.retention) if each.sequence >= after.held_from]
            if len(waiting) >= 2 * self._backlog:
                messages.backlog(waiting)
                self._backlog = len(waiting)
            self._backlog = max(min(self._backlog, len(waiting)), _SMALL_BACKLOG)
        elif metric and entry.metrics and not any(metric in each.metrics for each in reversed(after.live)):
            messages.unknown_metric(metric, entry.step, entry.metrics)
