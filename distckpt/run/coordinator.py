"""Rank 0's work for a run: what this job has seen, loaded and saved, and what follows for its next commit."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone

import msgspec

from distckpt.checkpoint import describe_size
from distckpt.errors import Code, Failure, StepConflictError, StorageError
from distckpt.format.manifest import FileEntry, Format, Manifest, Version, storable_metrics
from distckpt.run import pruning
from distckpt.run.catalog import Condition, Entry
from distckpt.run.commit import ONE_JOB, Draft
from distckpt.run.history import History, Timeline, merged
from distckpt.run.mirror.contents import Goal
from distckpt.run.mirror.worker import Mirror
from distckpt.run.probe import PROBE_PREFIX
from distckpt.run.retention import Retention
from distckpt.storage import Storage

logger = logging.getLogger("distckpt")


class Announcement(msgspec.Struct, frozen=True, array_like=True):
    """What all ranks know of a save before they collect any state."""

    save_id: str
    path: str
    intact: int | None
    """The newest step before this save."""


class Destination(msgspec.Struct, frozen=True, array_like=True):
    name: str
    """The directory to write."""
    size: int
    """That of all tensors together."""
    previous: tuple[str, Manifest] | None
    """The checkpoint whose unchanged files may be reused."""


@dataclass(frozen=True)
class Run:
    """A run's places, as one rank has them."""

    root: Storage
    mirror: Storage | None
    format: Format | None
    """None where the state decides."""
    leader: Coordinator | None
    """On rank 0 alone."""

    @property
    def coordinator(self) -> Coordinator:
        assert self.leader is not None
        return self.leader

    def close(self, finish_mirroring: bool) -> None:
        if self.leader is not None:
            self.leader.close(finish_mirroring)


class Coordinator:
    """A save calls `announce`, `begin`, and then either `commit` and `prune`, or `abort`."""

    def __init__(self, history: History, retention: Retention, timeout: float) -> None:
        self.history, self.retention = history, retention
        self._catalog, self._timeout = history.catalog, timeout
        self._known: set[str] = set()
        """Save ids seen on opening or loading, and our own. Any other is another job's."""
        self._has_loaded = False
        self._loaded: Entry | None = None
        """What the state was loaded from, until it is next saved."""
        self._saved: set[str] = set()
        """Our commits since the last load."""
        self._reusable: Entry | None = None
        """The checkpoint in the root that the state last equalled."""
        self._draft: Draft | None = None
        """The directory of the save under way."""
        self._pruning_unfinished = False
        self._catalog.survey()
        self._old_probes = [name for name in self._catalog.files if name.startswith(PROBE_PREFIX)]
        """Left by killed jobs. One that appears later may be that of a manager which is just starting."""
        self._accept()
        self._mirror = history.mirror and Mirror(history.root, history.mirror, retention, timeout)

    def records(self) -> bytes:
        """The run's checkpoints, packed for the other ranks."""
        live = self.history.timeline().live
        if self._mirror:
            going = {each for each in self.retention.expired(live) if each.storage is not self.history.root}
            live = [each for each in live if each not in going]
        return msgspec.msgpack.encode([each.packed_record for each in live])

    def note_load(self, entry: Entry | None) -> bytes:
        """The state now equals `entry`, which is None if the run has no checkpoint yet. Returns `records`."""
        self._accept()
        if entry is not None:
            self._has_loaded, self._loaded, self._saved = True, entry, set()
            self._reusable = entry if entry.storage is self.history.root else None
            self._update_mirror()
        return self.records()

    def announce(self, step: int) -> Announcement:
        """Refuse a step that would overwrite a run which this job knows nothing of."""
        timeline, root = self.history.timeline(), self.history.root
        timeline.require_readable()
        live = timeline.live
        if live and not self._has_loaded:
            newest = max(each.step for each in live)
            if step < newest or (step == newest and live[-1].save_id not in self._saved):
                raise StepConflictError(
                    f"{root.url()} already has step {newest}, and this manager has loaded "
                    f"nothing from it, so it may not save step {step}. Call resume() to continue that run, "
                    "load(step) to go back in it, or use another root for a new one."
                )
        path = root.url(self._catalog.free_name(step))
        return Announcement(secrets.token_hex(8), path, live[-1].step if live else None)

    def begin(self, step: int, save_id: str, folders: Iterable[str], size: int, reuse: bool) -> Destination:
        """Make room for tensors of `size` bytes, and create the directory."""
        old = self._reusable if reuse else None
        self._known.add(save_id)
        self._refresh_alone()
        name = self._catalog.free_name(step)  # before the sweep, as an async save has already announced it
        newest = self.history.timeline().newest_sequence
        pruning.remove(self._catalog, pruning.abandoned(self._catalog, newest))
        self._require_room(0 if old else size)
        # Later commits may be out of sight: in a mirror that is down, or on the disk of a machine that the
        # run has left and may return to. Only the clock can get ahead of those.
        sequence = max(newest + 1, time.time_ns() // 1000 if self._mirror and not self._saved else 0)
        self._draft = Draft(self.history.root, name, save_id, sequence, self._timeout)
        self._draft.create(folders)
        return Destination(name, size, (old.name, old.manifest) if old and old.manifest else None)

    def keep_alive(self) -> None:
        """Show other jobs that the save under way is making progress."""
        if self._draft is not None:
            self._draft.touch()

    def require_intact(self) -> None:
        """After a failed write: raise if the cause is that another job has swept the directory."""
        if self._draft is not None:
            self._draft.require_intact()

    def commit(
        self,
        step: int,
        metrics: dict[str, float],
        format: Format,
        files: list[list[FileEntry]],
        version: Version,
    ) -> Entry:
        """`files` are each rank's."""
        draft, timeline = self._draft, self.history.timeline()
        assert draft is not None
        self._warn_of_unknown_metric(step, metrics, timeline)
        rollback = [(self._loaded.sequence + 1, draft.sequence - 1)] if self._loaded else []
        for entry in timeline.live if self._saved else ():
            if entry.step == step and entry.save_id in self._saved:
                metrics = entry.metrics | metrics
        manifest = Manifest(
            format_version=version,
            save_id=draft.save_id,
            step=step,
            sequence=draft.sequence,
            superseded=merged([*timeline.lineage, *rollback]),
            passed_over=[each.name for each in timeline.damaged if each.step >= step],
            created=datetime.now(timezone.utc),
            format=format,
            world_size=len(files),
            metrics=storable_metrics(metrics),
            retention=self.retention,
            files=sorted((file for each in files for file in each), key=lambda file: file.path),
        )
        self._refresh_alone(ignore=draft.name)
        draft.check(manifest)
        entry = draft.publish(manifest)
        self._catalog.put(entry)
        self._saved.add(draft.save_id)
        self._loaded, self._reusable, self._draft = None, entry, None
        self._update_mirror()
        return entry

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
            if plan.doomed:
                self._refresh_alone()
            removed = pruning.remove(
                catalog, plan.doomed, self._mirror.claim if self._mirror else lambda _: True
            )
            self._pruning_unfinished = len(removed) < len(plan.doomed)
            pruning.clear_markers(catalog, self.history.local().live)
            with suppress(StorageError):
                catalog.storage.remove([name for name in self._old_probes if name in catalog.files])
        except StorageError as error:
            logger.warning("pruning failed; the next save tries again: %s", error)
            return []
        return [each for each in removed if each.condition is Condition.COMMITTED]

    def finish_mirroring(self, progress: Callable[[], None]) -> bytes:
        """Wait for the mirror, then prune what had to stay while it was being copied. Returns `records`."""
        if self._mirror and (self._has_loaded or self._saved):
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
        self._floor = timeline.newest_sequence

    def _update_mirror(self) -> None:
        if self._mirror:
            self._mirror.follow(Goal(self.history.local(), frozenset(self._known), self._floor))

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

    def _refresh_alone(self, ignore: str = "") -> None:
        """Look at the root afresh, and raise if another job has committed to it."""
        self._catalog.refresh(ignore)
        timeline = self.history.local()
        timeline.require_readable()
        for entry in timeline.entries:
            if entry.save_id not in self._known and entry.manifest is not None:
                raise StepConflictError(
                    f"another job has saved step {entry.step} to {self.history.root.url()} since this "
                    f"manager last looked, so nothing was pruned. {ONE_JOB} To continue from its work, "
                    "call resume()."
                )

    def _warn_of_unknown_metric(self, step: int, metrics: dict[str, float], timeline: Timeline) -> None:
        metric = self.retention.metric
        if (
            metric
            and metrics
            and metric not in metrics
            and not any(metric in each.metrics for each in timeline.live)
        ):
            logger.warning(
                "metric=%r, but step %d has only %s, and no checkpoint has it: "
                "none counts as best, or is kept as such.",
                metric,
                step,
                ", ".join(map(repr, metrics)),
            )
