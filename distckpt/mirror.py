"""Copying committed checkpoints to a second root, from a thread on rank 0."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from distckpt import pruning
from distckpt.catalog import Catalog, Entry
from distckpt.directory import ONE_JOB, Draft
from distckpt.errors import CheckpointError, CorruptCheckpointError, StepConflictError, StorageError
from distckpt.format.blocks import DataFile
from distckpt.format.stored import StoredCheckpoint, join
from distckpt.policy.retention import Retention
from distckpt.runtime.threads import in_parallel
from distckpt.storage import Storage
from distckpt.timeline import Timeline

logger = logging.getLogger("distckpt")

RETRY_SECONDS = 30.0


@dataclass(frozen=True)
class _Goal:
    local: Timeline
    known: set[str]
    floor: int
    """A commit in the mirror that is neither known nor at most this old is another job's."""


class Mirror:
    def __init__(
        self, storage: Storage, own_root: Storage, own_storage: Storage, retention: Retention, timeout: float
    ) -> None:
        """The thread has storages and a catalog of its own; `catalog` is for the manager's thread."""
        self._root, self._retention, self._timeout = own_root, retention, timeout
        self.catalog = Catalog(storage)
        self._catalog = Catalog(own_storage, self.catalog.failed_checksums)
        self.entries: list[Entry] = []
        """What the mirror held when last seen. Replaced, never changed, so any thread may read it."""
        self._changed = threading.Condition()
        self._goal: _Goal | None = None
        self._attempted: _Goal | None = None
        self._reached: _Goal | None = None
        self._error: Exception | None = None
        self._copying: str | None = None
        self._stopped = False
        self._thread: threading.Thread | None = None
        self._last_progress = time.monotonic()
        own_storage.on_progress = self._progress
        self._unfit: dict[str, str] = {}

    def survey(self, catalog: Catalog) -> None:
        catalog.survey()
        self.show(catalog)

    def show(self, catalog: Catalog) -> None:
        self.entries = list(catalog.entries.values())

    def follow(self, local: Timeline, known: set[str], floor: int) -> None:
        """Bring the mirror up to date with `local`, in the background."""
        with self._changed:
            self._goal = _Goal(local, known, floor)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="distckpt-mirror", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    @contextmanager
    def claim(self, entry: Entry) -> Iterator[bool]:
        """Whether a checkpoint in the root may be deleted: not while it is being copied."""
        with self._changed:
            granted = entry.save_id != self._copying
        yield granted

    def flush(self, progress: Callable[[], None]) -> None:
        """Wait until the goal is reached, and raise if its newest checkpoint did not arrive."""
        self._last_progress = time.monotonic()
        with self._changed:
            goal = self._goal
        while goal is not None:
            with self._changed:
                if self._changed.wait_for(lambda: self._reached is goal, 0.1):
                    break
            if time.monotonic() - self._last_progress > self._timeout:
                self._error = StorageError(f"it made no progress for {self._timeout:g} s.")
                break
            progress()
        newest = goal.local.live[-1] if goal and goal.local.live else None
        if newest is None or self._has(newest):
            return
        error = self._error or CorruptCheckpointError(self._unfit.get(newest.save_id, "its copy is damaged."))
        kind = type(error) if isinstance(error, StepConflictError | CorruptCheckpointError) else StorageError
        raise kind(
            f"step {newest.step} did not reach the mirror {self.catalog.storage.url()}: {error}\n"
            f"It is in {newest.url}; a manager on that root copies it as soon as it can."
        ) from error

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _progress(self) -> None:
        self._last_progress = time.monotonic()

    def _has(self, entry: Entry) -> bool:
        """Whether the mirror holds this checkpoint, or a later one of its step."""
        live = Timeline(self.entries).live
        return any(each.step == entry.step and each.sequence >= entry.sequence for each in live)

    def _run(self) -> None:
        while True:
            with self._changed:
                patience = RETRY_SECONDS if self._error else None
                self._changed.wait_for(lambda: self._stopped or self._goal is not self._reached, patience)
                if self._stopped:
                    return
            self._error = None
            try:
                while (goal := self._copy_next()) is None:
                    pass
            except Exception as error:
                goal, self._error = self._attempted, error
                logger.warning("the mirror is behind, and will be caught up with later: %s", error)
            with self._changed:
                self._reached, self._copying = goal, None
                self._changed.notify_all()

    def _copy_next(self) -> _Goal | None:
        """Copy the newest checkpoint that the mirror lacks, or return the goal that needs nothing more."""
        self._attempted = self._goal
        self.survey(self._catalog)
        with self._changed:
            goal = self._attempted = self._goal
            assert goal is not None
            wanted = None if self._stopped else self._wanted(goal)
            self._copying = wanted.save_id if wanted else None
        self._require_alone(goal)
        if wanted is None:
            self._prune(goal, None)
            return goal
        try:
            self._prune(goal, self._copy(wanted))
        except _SourceDamaged as error:
            self._unfit[wanted.save_id] = str(error)
            logger.warning("step %d is damaged, and is not mirrored: %s", wanted.step, error)
        return None

    def _wanted(self, goal: _Goal) -> Entry | None:
        both = Timeline([*goal.local.entries, *self.entries], goal.local.lineage).live
        skipped = {each.save_id for each in self._retention.expired(both)}
        skipped |= {each.save_id for each in Timeline(self.entries).loadable} | self._unfit.keys()
        return next((each for each in reversed(both) if each.save_id not in skipped), None)

    def _require_alone(self, goal: _Goal) -> None:
        timeline = Timeline(self.entries, goal.local.lineage)
        timeline.require_readable()
        for entry in timeline.loadable:
            if entry.save_id not in goal.known and entry.sequence > goal.floor:
                raise StepConflictError(f"another job has saved {entry.url}. {ONE_JOB}")

    def _copy(self, entry: Entry) -> Entry:
        manifest = entry.manifest
        assert manifest is not None
        storage = self._catalog.storage
        # What an interrupted copy left is ours, and its space may be needed.
        marker = f"in-progress-{manifest.save_id}.json"
        pruning.remove(
            self._catalog, [e for e in self._catalog.unsettled() if not e.manifest and marker in e.markers]
        )
        draft = Draft(
            storage, self._catalog.free_name(entry.step), manifest.save_id, entry.sequence, self._timeout
        )
        source = StoredCheckpoint(self._root, entry.name, manifest)
        copy = StoredCheckpoint(storage, draft.name, manifest)

        def progress() -> None:
            self._progress()
            draft.touch()

        try:
            folders = {file.path.rpartition("/")[0] for file in manifest.files}
            draft.create(folders - {""})
            try:
                files = [file for writer in source.writers() for file in source.part(writer).files]
                in_parallel(
                    lambda file, _: _copy_file(source, copy, storage, file, progress),
                    files,
                    storage.parallel_files,
                )
                documents = {
                    file.path: source.document_bytes(file.path) for file in manifest.files if file.checksum
                }
            except CorruptCheckpointError as error:
                raise _SourceDamaged(str(error)) from error
            for path, data in documents.items():
                storage.write(join(draft.name, path), lambda data=data: [data], len(data))  # type: ignore[misc]
            for folder in folders:
                storage.sync_directory(join(draft.name, folder).rstrip("/"))
            draft.check(manifest)
            for path in documents:
                copy.document_bytes(path)
            in_parallel(lambda file, _: copy.verify(file, self._progress), files, storage.parallel_files)
            arrived = draft.publish(manifest)
        except Exception:
            with suppress(CheckpointError):
                draft.discard()
            raise
        self._catalog.put(arrived)
        self.show(self._catalog)
        return arrived

    def _prune(self, goal: _Goal, arrived: Entry | None) -> None:
        """By what the mirror itself holds, so that it never gives up a checkpoint for one still to come."""
        catalog = self._catalog

        def timeline() -> Timeline:
            return Timeline(catalog.entries.values())

        doomed = pruning.expired(catalog, self._retention, timeline)
        doomed += pruning.abandoned(catalog, timeline().newest_sequence)
        doomed += pruning.outdated_damage(timeline(), arrived) if arrived else []
        pruning.remove(catalog, doomed)
        pruning.clear_markers(catalog, timeline().live)
        self.show(self._catalog)


class _SourceDamaged(Exception):
    pass


def _copy_file(
    source: StoredCheckpoint,
    copy: StoredCheckpoint,
    storage: Storage,
    file: DataFile,
    progress: Callable[[], None],
) -> None:
    def content() -> Iterator[memoryview]:
        with source.open(file, [(0, file.size)], progress) as verified:
            yield verified.header
            yield from verified.blocks()

    storage.write(join(copy.directory, file.path), content, file.size)
