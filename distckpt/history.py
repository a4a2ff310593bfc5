"""Rank 0's account of a run: what it has seen, loaded and saved, and what follows for the next commit."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone

import msgspec

from distckpt.catalog import pruning
from distckpt.catalog.directory import ONE_JOB, Draft
from distckpt.catalog.entries import Catalog, Condition, Entry
from distckpt.catalog.probe import PROBE_PREFIX
from distckpt.catalog.timeline import Timeline, merged
from distckpt.checkpoint import describe_size
from distckpt.errors import StepConflictError, StorageError
from distckpt.format.manifest import FileEntry, Format, Manifest, storable_metrics
from distckpt.mirror.worker import Mirror, warn_of_outage
from distckpt.policy.retention import Retention
from distckpt.storage import Storage, StorageFullError

logger = logging.getLogger("distckpt")


class History:
    def __init__(self, storage: Storage, retention: Retention, timeout: float, mirror: Mirror | None) -> None:
        self.catalog = Catalog(storage)
        self.retention, self.mirror = retention, mirror
        self._timeout = timeout
        self._cached: tuple[object, Timeline] | None = None
        self._known: set[str] = set()
        """Save ids seen on opening or loading, and our own. Any other is another job's."""
        self._has_loaded = False
        self._loaded: Entry | None = None
        """What the state was loaded from, until it is next saved."""
        self._saved: set[str] = set()
        """Our commits since the last load."""
        self.previous: Entry | None = None
        """The checkpoint in the root that the state last equalled."""
        self._pruning_unfinished = False
        self.catalog.survey()
        self._old_probes = [name for name in self.catalog.files if name.startswith(PROBE_PREFIX)]
        """Left by killed jobs. One that appears later may be that of a manager which is just starting."""
        self._accept()

    def local(self) -> Timeline:
        """The root's own checkpoints, under the lineage of both places."""
        lineage = Timeline(self.mirror.entries).lineage if self.mirror else []
        key = self.catalog.version, lineage
        if self._cached is None or self._cached[0] != key:
            self._cached = key, Timeline(self.catalog.entries.values(), lineage)
        return self._cached[1]

    def timeline(self) -> Timeline:
        return (
            Timeline([*self.catalog.entries.values(), *self.mirror.entries]) if self.mirror else self.local()
        )

    def view(self) -> bytes:
        """The run's checkpoints, packed for the other ranks."""
        live = self.timeline().live
        if self.mirror:
            going = {
                each for each in self.retention.expired(live) if each.storage is not self.catalog.storage
            }
            live = [each for each in live if each not in going]
        return msgspec.msgpack.encode([each.packed_record for each in live])

    def look_at_mirror(self) -> StorageError | None:
        try:
            if self.mirror:
                self.mirror.survey()
        except StorageError as error:
            warn_of_outage(error)
            return error
        return None

    def _accept(self) -> None:
        """Take all that is there now as the run's past."""
        timeline = self.timeline()
        self._known |= {each.save_id for each in timeline.entries}
        self._floor = timeline.newest_sequence

    def recheck(self, entry: Entry, damage: str | None = None) -> Entry:
        """Look at a directory of the root or the mirror afresh, noting damage that a load has found."""
        if self.mirror and entry.storage is not self.catalog.storage:
            return self.mirror.recheck(entry, damage)
        if damage is not None:
            self.catalog.mark_damaged(entry, damage)
        self.catalog.recheck([entry.name])
        return self.catalog.entries[entry.name]

    def note_load(self, entry: Entry | None) -> None:
        """The state now equals `entry`; None if the run has no checkpoint yet."""
        self._accept()
        if entry is not None:
            self._has_loaded, self._loaded, self._saved = True, entry, set()
            self.previous = entry if entry.storage is self.catalog.storage else None
            self._update_mirror()

    def _update_mirror(self) -> None:
        if self.mirror:
            self.mirror.follow(self.local(), self._known, self._floor)

    def finish_mirroring(self, progress: Callable[[], None]) -> None:
        """Wait for the mirror, then prune what had to stay while it was being copied."""
        if self.mirror and (self._has_loaded or self._saved):
            self._update_mirror()
            self.mirror.flush(progress)
            if self._pruning_unfinished:
                self.prune(None)

    def check_step(self, step: int) -> None:
        timeline = self.timeline()
        timeline.require_readable()
        if self._has_loaded or not timeline.live:
            return
        newest = max(each.step for each in timeline.live)
        if step < newest or (step == newest and timeline.live[-1].save_id not in self._saved):
            raise StepConflictError(
                f"{self.catalog.storage.url()} already has step {newest}, and this manager has loaded "
                f"nothing from it, so it may not save step {step}. Call resume() to continue that run, "
                "load(step) to go back in it, or use another root for a new one."
            )

    def begin(self, step: int, needed: int, save_id: str) -> Draft:
        """Make room, and name the directory. `needed` is a lower bound on its size."""
        self._known.add(save_id)
        self._refresh_alone()
        name = self.catalog.free_name(step)  # before the sweep, as an async save has already announced it
        newest = self.timeline().newest_sequence
        pruning.remove(self.catalog, pruning.abandoned(self.catalog, newest))
        storage = self.catalog.storage
        if (free := storage.free_bytes()) is not None and free < needed:
            leftovers = [each for each in self.catalog.unsettled() if each.condition is Condition.INCOMPLETE]
            if pruning.remove(self.catalog, leftovers):
                free = storage.free_bytes()
            if free is not None and free < needed:
                raise StorageFullError(
                    f"could not write to {storage.url()}: no space left on device, "
                    f"only {describe_size(free)} free."
                )
        # Later commits may be out of sight: in a mirror that is down, or on the disk of a machine that the
        # run has left and may return to. Only the clock can get ahead of those.
        sequence = max(newest + 1, time.time_ns() // 1000 if self.mirror and not self._saved else 0)
        return Draft(storage, name, save_id, sequence, self._timeout)

    def commit(
        self,
        draft: Draft,
        step: int,
        metrics: dict[str, float],
        format: Format,
        world_size: int,
        files: list[FileEntry],
    ) -> Entry:
        timeline = self.timeline()
        rollback = [(self._loaded.sequence + 1, draft.sequence - 1)] if self._loaded else []
        for entry in timeline.live if self._saved else ():
            if entry.step == step and entry.save_id in self._saved:
                metrics = entry.metrics | metrics
        manifest = Manifest(
            save_id=draft.save_id,
            step=step,
            sequence=draft.sequence,
            superseded=merged([*timeline.lineage, *rollback]),
            passed_over=[each.name for each in timeline.damaged if each.step >= step],
            created=datetime.now(timezone.utc),
            format=format,
            world_size=world_size,
            metrics=storable_metrics(metrics),
            retention=self.retention,
            files=files,
        )
        self._refresh_alone(ignore=draft.name)
        draft.check(manifest)
        entry = draft.publish(manifest)
        self.catalog.put(entry)
        self._saved.add(draft.save_id)
        self._loaded, self.previous = None, entry
        self._update_mirror()
        return entry

    def abort(self, draft: Draft) -> None:
        try:
            draft.discard()
        except StorageError as error:
            logger.warning("what the failed save left behind stays until the next one: %s", error)

    def prune(self, saved: Entry | None) -> list[Entry]:
        """Apply retention, and return the checkpoints that went. Storage errors only warn."""
        catalog = self.catalog
        try:
            doomed = pruning.expired(catalog, self.retention, self.local)
            doomed += pruning.abandoned(catalog, self.local().newest_sequence)
            doomed += pruning.outdated_damage(self.local(), saved) if saved else []
            if doomed:
                self._refresh_alone()
            removed = pruning.remove(catalog, doomed, *([self.mirror.claim] if self.mirror else []))
            self._pruning_unfinished = len(removed) < len(doomed)
            pruning.clear_markers(catalog, self.local().live)
            with suppress(StorageError):
                catalog.storage.remove([name for name in self._old_probes if name in catalog.files])
        except StorageError as error:
            logger.warning("pruning failed; the next save tries again: %s", error)
            return []
        return [each for each in removed if each.condition is Condition.COMMITTED]

    def _refresh_alone(self, ignore: str = "") -> None:
        """Look at the root afresh, and raise if another job has committed to it."""
        self.catalog.refresh(ignore)
        timeline = self.local()
        timeline.require_readable()
        for entry in timeline.entries:
            if entry.save_id not in self._known and entry.manifest is not None:
                raise StepConflictError(
                    f"another job has saved step {entry.step} to {self.catalog.storage.url()} since this "
                    f"manager last looked, so nothing was pruned. {ONE_JOB} To continue from its work, "
                    "call resume()."
                )


def new_save_id() -> str:
    return secrets.token_hex(8)
