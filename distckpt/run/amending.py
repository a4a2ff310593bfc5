"""Changing or following a run from outside its job.

A job marks a checkpoint before it deletes it, and then looks for amendments and holds. What is here leaves
its file and then looks for that mark. So one of the two always sees the other.
"""

import logging
import time
from collections.abc import Generator

from distckpt.checkpoint import Checkpoint
from distckpt.errors import CheckpointError, CheckpointNotFoundError, StorageError
from distckpt.format.manifest import join
from distckpt.run.amendments import Kind, leave_notice, next_name
from distckpt.run.catalog import DELETING, Catalog, Condition, Entry, examine, second_looks
from distckpt.run.history import Timeline
from distckpt.run.holds import Hold
from distckpt.storage import Storage

logger = logging.getLogger("distckpt")

_DELETER_IS_DEAD_AFTER = 600
_SHORTEST_POLL, _LONGEST_POLL = 0.1, 5.0


def amend(entry: Entry, kind: Kind, data: bytes = b"") -> Entry:
    """Add to a committed checkpoint, and return it as it then is."""
    storage, file = entry.storage, next_name(kind, entry.save_id, entry.amendments)
    try:
        put(entry, file, data)
    except StorageError:
        if examine(storage, entry.name).save_id == entry.save_id:
            raise
    now = _once_settled(entry)
    if now.save_id != entry.save_id or file not in now.amendments.files:
        storage.remove([join(entry.name, file)])
        raise CheckpointNotFoundError(
            f"{entry.url} has just been pruned. To keep checkpoints until they are evaluated, take them "
            "from a watch of the root."
        )
    if kind == "pin" and now.slim != entry.slim:
        raise CheckpointError(
            f"{entry.url} has just been slimmed to {now.slim}. What is left of it is pinned."
        )
    if _is_marked(now):
        marks = [info for path, info in storage.walk(now.name).items() if path.startswith(DELETING)]
        if any(time.time() - (each.modified or time.time()) < _DELETER_IS_DEAD_AFTER for each in marks):
            raise CheckpointError(
                f"a job has begun to prune or slim {entry.url}, so this may have come too late. "
                "If the checkpoint is unchanged in ten minutes, it was in time."
            )
    return now


def put(entry: Entry, file: str, data: bytes) -> None:
    """Write one amendment, and tell any job that is running on the root."""
    entry.storage.publish(join(entry.name, file), lambda: [data], len(data))
    try:
        if entry.name:
            leave_notice(entry.storage, entry.name)
    except StorageError as error:
        logger.warning(
            "a running job may not see the change to %s until it is about to prune it: %s", entry.url, error
        )


def follow(
    root: Storage, metric: str | None, timeout: float | None
) -> Generator[Checkpoint | None, None, None]:
    """Yields None once its hold is in place, and then the checkpoints."""
    catalog, hold = Catalog(root), Hold(root)
    done: set[str] = set()

    def is_due(entry: Entry) -> bool:
        return (
            entry.condition is Condition.COMMITTED
            and entry.save_id not in done
            and metric not in entry.metrics
        )

    try:
        yield None
        idle_since = time.monotonic()
        while True:
            catalog.survey()
            timeline = Timeline(catalog.entries.values())
            timeline.require_readable()
            entry = next(filter(is_due, timeline.live), None)
            hold.move_to(entry.sequence if entry else timeline.newest_sequence + 1)
            if entry is not None:
                catalog.put(now := _once_settled(entry))
                if now.save_id == entry.save_id and is_due(now):
                    done.add(now.save_id)
                    yield now.record()
                    idle_since = time.monotonic()
                continue
            idle = time.monotonic() - idle_since
            if timeout is not None and idle >= timeout:
                return
            pause = min(max(idle / 10, _SHORTEST_POLL), _LONGEST_POLL)
            time.sleep(pause if timeout is None else min(pause, timeout - idle))
    finally:
        hold.release()


def _is_marked(entry: Entry) -> bool:
    return entry.manifest is not None and any(name.startswith(DELETING) for name in entry.markers)


def _once_settled(entry: Entry) -> Entry:
    """The directory, once a job that has marked it has had time to delete it or to give way."""
    looks = second_looks()
    while _is_marked(now := examine(entry.storage, entry.name)) and next(looks, False):
        pass
    return now
