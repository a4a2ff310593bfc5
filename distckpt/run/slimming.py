"""Dropping items from checkpoints that stay only as the best or as milestones.

The manifest is replaced by one that lists fewer files, and then the others are removed. No data is rewritten.
"""

import logging
from collections.abc import Callable, Sequence

import msgspec

from distckpt.errors import CorruptCheckpointError, StorageError
from distckpt.format.manifest import MANIFEST, Manifest, join, seal
from distckpt.run import pruning
from distckpt.run.amendments import leave_notice
from distckpt.run.catalog import Catalog, Entry, examine
from distckpt.run.commit import drop_unlisted, mark_for_deletion
from distckpt.run.history import Timeline
from distckpt.run.retention import Retention

logger = logging.getLogger("distckpt")


def due(catalog: Catalog, retention: Retention, timeline: Callable[[], Timeline]) -> list[Entry]:
    """What may be slimmed, once a fresh look has shown that the ones which `resume` needs are whole."""
    confirmed: set[str] = set()
    while True:
        now = timeline()
        whole, best = retention.resumable(now.live), now.best(retention, retention.keep_best)
        entries = [
            each
            for each in now.live
            if each.slim is None and (retention.is_milestone(each) or each in best)
            if each not in whole and not now.protection(each)
        ]
        if not entries or not (unconfirmed := {each.name for each in whole} - confirmed):
            return entries
        catalog.recheck(unconfirmed)
        confirmed |= unconfirmed


def slim_all(catalog: Catalog, entries: Sequence[Entry], items: Sequence[str]) -> list[Entry]:
    """Returns those that were slimmed, as they were before. A failure only warns."""
    slimmed = []
    for entry, is_stuck in pruning.stuck_last(catalog, entries):
        catalog.note_removal(entry.name)
        try:
            slimmed += [entry] * _slim(entry, items)
            del catalog.removals[entry.name]
        except (StorageError, CorruptCheckpointError) as error:
            logger.warning("%s was not slimmed; a later save tries again: %s", entry.url, error)
        catalog.recheck([entry.name])
        if is_stuck and entry.name in catalog.removals:
            break
    return slimmed


def _slim(entry: Entry, items: Sequence[str]) -> bool:
    storage, name = entry.storage, entry.name
    if not (kept := [item for item in entry.open().index.items if item in items]):
        raise CorruptCheckpointError(f"it has none of the items in slim_to, {list(items)}.")
    # As before a delete, so that a pin is seen or sees this. The mark also shows a kill's leftovers.
    mark = join(name, mark_for_deletion(storage, name))
    now = examine(storage, name)
    if may := now.manifest is not None and now.manifest == entry.manifest and not pruning.is_wanted(entry):
        data = seal(manifest := _slimmed(entry, kept))
        try:
            storage.publish(join(name, MANIFEST), lambda: [data], len(data))
        except StorageError:
            if examine(storage, name).slim is None:
                storage.remove([mark])
            raise
        leave_notice(storage, name)
        drop_unlisted(storage, name, manifest)
    storage.remove([mark])
    return may


def _slimmed(entry: Entry, items: list[str]) -> Manifest:
    assert entry.manifest is not None
    files = [file for file in entry.manifest.files if file.checksum or file.path.partition("/")[0] in items]
    return msgspec.structs.replace(entry.manifest, format_version=2, slim=items, files=files)
