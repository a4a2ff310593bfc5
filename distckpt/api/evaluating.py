"""The public calls for what happens after a save, often in another job. They need no torch."""

import math
import os
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, cast

from distckpt.checkpoint import Checkpoint
from distckpt.errors import CheckpointNotFoundError, Code, Failure
from distckpt.format.manifest import as_numbers, seal, storable_metrics
from distckpt.loading.selection import find
from distckpt.process.places import open_directory
from distckpt.run.amending import amend, follow
from distckpt.run.amendments import LateMetrics
from distckpt.run.catalog import Entry, examine, step_of
from distckpt.run.roots import is_checkpoint_directory, require_root
from distckpt.storage import PathLike, require_directory
from distckpt.storage.base import DEFAULT_TIMEOUT

StorageOptions = Mapping[str, Any] | None


def add_metrics(
    path: PathLike | Checkpoint, metrics: Mapping[str, Any], *, storage_options: StorageOptions = None
) -> None:
    """Give a committed checkpoint more metrics, or new values of them, from any process.

    A running job counts them for `best` and retention from its next save or load.

    Args:
        path: A `Checkpoint`, or its directory. After an async save, pass the one that `wait()` returns.
        metrics: Numbers or one-element tensors, by name.
        storage_options: Passed to fsspec, for a URL.
    """
    numbers, entry = as_numbers(metrics), _committed(path, storage_options)
    if numbers:
        amend(entry, "metrics", seal(LateMetrics(metrics=storable_metrics(numbers))))


def pin(path: PathLike | Checkpoint, *, storage_options: StorageOptions = None) -> None:
    """Keep a checkpoint whatever retention says, also if its step is saved again. Any process may call it.

    Args:
        path: A `Checkpoint`, or its directory. After an async save, pass the one that `wait()` returns.
        storage_options: Passed to fsspec, for a URL.
    """
    amend(_committed(path, storage_options), "pin")


def unpin(path: PathLike | Checkpoint, *, storage_options: StorageOptions = None) -> None:
    """Leave a pinned checkpoint to retention again. Any process may call it.

    Args:
        path: A `Checkpoint`, or its directory.
        storage_options: Passed to fsspec, for a URL.
    """
    amend(_committed(path, storage_options), "unpin")


def watch(
    root: PathLike,
    *,
    metric: str | None = None,
    timeout: float | timedelta | None = None,
    storage_options: StorageOptions = None,
) -> Iterator[Checkpoint]:
    """Yield a run's checkpoints as they come, oldest first, in any process.

    From this call until the loop ends, no job prunes the current one or those still to come.

    Args:
        root: The run's root or its mirror.
        metric: Yield only those that lack this metric.
        timeout: End once none has come for this many seconds. None waits for ever.
        storage_options: Passed to fsspec, for a URL.
    """
    if metric is not None and not isinstance(metric, str):
        raise TypeError(f"metric must be a metric's name, such as 'val_loss', not {metric!r}.")
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, int | float | None):
        raise TypeError(f"timeout must be a number of seconds, or None to wait for ever, not {timeout!r}.")
    if timeout is not None and not 0 <= timeout <= math.inf:
        raise ValueError(f"timeout must be 0 seconds or more, not {timeout!r}.")
    storage = open_directory(root, storage_options).within(DEFAULT_TIMEOUT)
    require_directory(storage, for_writing=True)
    require_root(storage)
    next(checkpoints := follow(storage, metric, timeout))
    return cast(Iterator[Checkpoint], checkpoints)


def _committed(given: PathLike | Checkpoint, options: StorageOptions) -> Entry:
    if not isinstance(given, Checkpoint):
        return _at(given, options)
    try:
        entry = _at(given.path, options)
    except CheckpointNotFoundError:
        if given.committed:
            raise
        raise CheckpointNotFoundError(
            f"{given.path} holds no checkpoint, and its background save may not have committed yet. "
            "Pass the Checkpoint that the manager's wait() returns."
        ) from None
    if given.committed and entry.record().created != given.created:
        raise CheckpointNotFoundError(
            f"this checkpoint is gone, and step {entry.step} has been saved again at {given.path}. "
            "To change the new one, pass its path."
        )
    return entry


def _at(path: PathLike, options: StorageOptions) -> Entry:
    """As an entry of its root, if it has its own name, so that a job there can be told."""
    storage = open_directory(path, options).within(DEFAULT_TIMEOUT)
    require_directory(storage, for_writing=False)
    if not storage.exists():
        raise CheckpointNotFoundError(f"{storage.url()} does not exist. It may have been pruned.")
    if not is_checkpoint_directory(storage):
        raise Failure(
            Code.BAD_PATH,
            f"{storage.url()} is not one checkpoint's directory.",
            "Pass a Checkpoint or its path, as watch and list_checkpoints give them.",
            "In a root, choose one with --step.",
        ).error()
    entry = find(storage)
    typed = os.fspath(path)
    parent, _, name = (typed if "://" in typed else storage.url()).rstrip("/").rpartition("/")
    if step_of(name) == entry.step:
        in_root = examine(open_directory(parent or "/", options).within(DEFAULT_TIMEOUT), name)
        if in_root.save_id == entry.save_id:
            return in_root
    return entry
