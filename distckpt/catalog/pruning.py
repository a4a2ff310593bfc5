"""Removing what retention no longer keeps, and what failed saves left behind. Needs no torch."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from distckpt.catalog.directory import delete, sweep
from distckpt.catalog.entries import UNKNOWN_SEQUENCE, Catalog, Condition, Entry
from distckpt.catalog.timeline import Timeline
from distckpt.errors import StorageError
from distckpt.format.stored import join
from distckpt.policy.retention import Retention

logger = logging.getLogger("distckpt")


def expired(catalog: Catalog, retention: Retention, timeline: Callable[[], Timeline]) -> list[Entry]:
    """What may go, once a fresh look has shown that the checkpoints which displace it are whole.

    `timeline` gives the catalog's timeline as it then stands.
    """
    confirmed: set[str] = set()
    while True:
        now = timeline()
        replaced = now.replaced()
        doomed = [*replaced, *retention.expired(now.live)]
        if not doomed:
            return []
        steps = {each.step for each in replaced}
        staying = [*retention.contenders(now.live), *(each for each in now.live if each.step in steps)]
        unconfirmed = {each.name for each in staying} - confirmed
        if not unconfirmed:
            for entry in staying:
                if entry.markers:  # its writer may have been killed before the manifest was durable
                    entry.storage.sync_directory(entry.name)
            return doomed
        catalog.recheck(unconfirmed)
        confirmed |= unconfirmed


def outdated_damage(timeline: Timeline, saved: Entry) -> list[Entry]:
    """Damaged directories of a step that has just been saved again."""
    return [each for each in timeline.damaged if each.step == saved.step and each.name != saved.name]


def abandoned(catalog: Catalog, newest_sequence: int) -> list[Entry]:
    """The incomplete directories that no one can still finish."""
    return [
        each
        for each in catalog.unsettled()
        if each.abandoned(newest_sequence) or _overtaken_by_the_clock(each, catalog)
    ]


def _overtaken_by_the_clock(entry: Entry, catalog: Catalog) -> bool:
    """For a marker that a kill left empty, only its age tells whether a commit has come since."""
    if (writer := entry.writer) is None or writer.sequence != UNKNOWN_SEQUENCE:
        return False
    manifests = (each.manifest for each in catalog.entries.values() if each.manifest)
    return any(manifest.created.timestamp() > writer.updated for manifest in manifests)


def remove(
    catalog: Catalog,
    entries: Iterable[Entry],
    claim: Callable[[Entry], AbstractContextManager[bool]] = lambda _: nullcontext(True),
) -> list[Entry]:
    """Delete each entry that `claim` grants, and return those now gone. A failure only warns."""
    removed = []
    for entry in entries:
        with claim(entry) as granted:
            if not granted:
                continue
            catalog.forget(entry.name)  # whatever is left of it, the next refresh looks afresh
            try:
                if entry.condition is not Condition.INCOMPLETE:
                    delete(catalog.storage, entry.name)
                elif not sweep(catalog.storage, entry.name):
                    continue
                removed.append(entry)
            except StorageError as error:
                logger.warning("%s was not removed; the next save tries again: %s", entry.url, error)
    return removed


def clear_markers(catalog: Catalog, staying: Sequence[Entry]) -> None:
    """Remove the marker from committed directories whose writer stopped just before it could."""
    for entry in catalog.unsettled():
        if entry.condition is Condition.COMMITTED and entry in staying:
            catalog.storage.remove([join(entry.name, marker) for marker in entry.markers])
