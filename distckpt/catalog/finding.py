"""From a path that a user gives, a root or one checkpoint, to a checkpoint. Needs no torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from distckpt.catalog.entries import (
    Catalog,
    Condition,
    Entry,
    examine,
    is_checkpoint_directory,
    require_root,
    second_looks,
)
from distckpt.catalog.timeline import Timeline
from distckpt.checkpoint import Checkpoint
from distckpt.errors import CheckpointNotFoundError, CorruptCheckpointError
from distckpt.format.manifest import NewerFormatError
from distckpt.storage import Storage, open_directory, require_directory

T = TypeVar("T")

PathLike = str | os.PathLike[str]


def list_checkpoints(root: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> list[Checkpoint]:
    """A root's committed checkpoints, oldest first. Only reads, and is safe beside a running job."""
    storage = open_directory(root, storage_options)
    require_directory(storage, for_writing=False)
    require_root(storage)
    timeline = survey(storage)
    timeline.require_readable()
    return [entry.record() for entry in timeline.live]


def survey(storage: Storage) -> Timeline:
    catalog = Catalog(storage)
    catalog.survey()
    return Timeline(catalog.entries.values())


def await_files(catalog: Catalog) -> None:
    """Before the newest checkpoints are given up for lack of a file, give it time to show on this node."""
    looks = second_looks()
    while any(each.lacks_files for each in catalog.entries.values()):
        timeline = Timeline(catalog.entries.values())
        newer = timeline.damaged_since(timeline.live[-1] if timeline.live else None)
        if not any(each.lacks_files for each in newer) or not next(looks, False):
            return
        catalog.survey()


def find(storage: Storage, which: int | str = "latest") -> Entry:
    """The committed checkpoint that the storage's directory is, or, in a root, that `which` means."""
    require_directory(storage, for_writing=False)
    if not is_checkpoint_directory(storage):
        catalog = Catalog(storage)
        catalog.survey()
        await_files(catalog)
        return Timeline(catalog.entries.values()).select(which, None, storage.url())
    entry, looks = examine(storage, ""), second_looks()
    while entry.lacks_files and next(looks, False):
        entry = examine(storage, "")
    if entry.condition is Condition.NEWER:
        raise NewerFormatError(entry.problem)
    if entry.condition is Condition.DAMAGED:
        raise CorruptCheckpointError(f"the checkpoint is damaged: {entry.problem}")
    if entry.condition is Condition.INCOMPLETE:
        state = "is not complete" if entry.markers else "holds no checkpoint"
        raise CheckpointNotFoundError(
            f"{storage.url()} {state}. Pass its root to get the newest complete one."
        )
    return entry


def was_pruned(entry: Entry) -> bool:
    """Whether what looked like damage was a running job removing the checkpoint."""
    now = examine(entry.storage, entry.name)
    return now.condition is Condition.INCOMPLETE or now.save_id not in ("", entry.save_id)


def with_checkpoint(storage: Storage, which: int | str, use: Callable[[Entry], T]) -> T:
    """`use` the checkpoint, and start again if a running job prunes it meanwhile."""
    while True:
        entry = find(storage, which)
        try:
            return use(entry)
        except CorruptCheckpointError:
            if not was_pruned(entry):
                raise
