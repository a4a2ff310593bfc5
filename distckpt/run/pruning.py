"""Removing what retention no longer keeps, and what failed saves left behind. Needs no torch."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import filterfalse
from typing import NamedTuple

from distckpt.errors import StorageError
from distckpt.format.manifest import join
from distckpt.run.amendments import AMENDMENT, NOTICE
from distckpt.run.catalog import UNKNOWN_SEQUENCE, Catalog, Condition, Entry, held_from
from distckpt.run.commit import delete, drop_unlisted, sweep
from distckpt.run.history import Timeline, merged
from distckpt.run.holds import HOLD, is_live
from distckpt.run.retention import Retention, newest_healthy

logger = logging.getLogger("distckpt")


class Plan(NamedTuple):
    doomed: dict[Entry, str]
    """With the reason: expired, replaced, superseded, damaged or incomplete."""
    spared: dict[Entry, str]
    """What a user might expect to go, and why it stays."""
    kept: list[Entry]


def plan(
    catalog: Catalog,
    retention: Retention,
    timeline: Callable[[], Timeline],
    *,
    saved: Iterable[Entry] = (),
    thorough: bool = False,
) -> Plan:
    """What goes from a root or a mirror. `timeline` gives the catalog's timeline as it then stands.

    A job removes what has expired, abandoned directories, and the damaged ones of steps that it has just
    `saved` again. A `thorough` plan also takes all that is superseded or damaged.
    """
    expired = dict.fromkeys(_expired(catalog, retention, timeline))
    now = timeline()
    kept = list(filterfalse(expired.__contains__, now.live)) if expired else now.live
    if thorough:
        return _thorough_plan(now, kept)
    unsound = {entry.name for entry in now.unsound}
    steps = {entry.step for entry in saved if entry.name in catalog.entries and entry.name not in unsound}
    doomed = dict.fromkeys(expired, "expired") | dict.fromkeys(now.replaced(), "replaced")
    doomed |= dict.fromkeys(abandoned(catalog, now.newest_sequence), "incomplete")
    damaged = (entry for entry in now.damaged if not entry.is_file and not now.protection(entry))
    doomed |= {entry: "damaged" for entry in damaged if entry.step in steps}
    return Plan(doomed, {}, kept)


def _thorough_plan(timeline: Timeline, kept: list[Entry]) -> Plan:
    doomed, spared, healthy = {}, {}, newest_healthy(timeline.loadable)
    recorded, statuses = Timeline(kept).lineage, timeline.statuses()
    for entry in sorted(set(timeline.entries) - set(kept), key=lambda each: -each.sequence):
        lineage = merged([*recorded, *(entry.manifest.superseded if entry.manifest else ())])
        if entry.is_being_written or entry.is_file:
            spared[entry] = entry.detail()
        elif reason := timeline.protection(entry):
            spared[entry] = reason
        elif healthy and entry.save_id == healthy.save_id:
            spared[entry] = "it is the newest healthy checkpoint."
        elif not kept and entry.condition is not Condition.INCOMPLETE:
            spared[entry] = "the root has no good checkpoint, so this may be all that is left of the run."
        elif entry.lacks_files and entry.storage.syncs_late and entry in timeline.damaged_since(kept[-1]):
            spared[entry] = "its files may still be on their way to this drive."
        elif lineage != recorded:
            # Even with the superseded ones gone from here, a mirror may still hold them.
            spared[entry] = "it holds the only record of a rollback, until the run next saves."
            recorded = lineage
        else:
            doomed[entry] = "expired" if statuses[entry.name] == "ok" else statuses[entry.name]
    return Plan(doomed, spared, kept)


def _expired(catalog: Catalog, retention: Retention, timeline: Callable[[], Timeline]) -> list[Entry]:
    """What may go, once a fresh look has shown that the checkpoints which displace it are whole."""
    confirmed: set[str] = set()
    while True:
        now = timeline()
        replaced = now.replaced()
        doomed = [*replaced, *now.expired(retention)]
        if not doomed:
            return []
        staying = now.contenders(retention)
        staying += [newer for each in replaced for newer in now.at(each.step)]
        unconfirmed = {each.name for each in staying} - confirmed
        if not unconfirmed:
            for entry in staying:
                if entry.markers:  # its writer may have been killed before the manifest was durable
                    entry.storage.sync_directory(entry.name)
            return doomed
        catalog.recheck(unconfirmed)
        confirmed |= unconfirmed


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
    claim: Callable[[Entry], bool] = lambda _: True,
) -> list[Entry]:
    """Delete each entry that `claim` grants, and return those now gone. A failure only warns."""
    removed = []
    for entry, is_stuck in stuck_last(catalog, entries):
        if not claim(entry):
            continue
        catalog.forget(entry.name)  # whatever is left of it, the next refresh looks afresh
        catalog.note_removal(entry.name)
        try:
            if entry.condition is Condition.INCOMPLETE:
                if not sweep(catalog.storage, entry.name):
                    continue
            elif not delete(catalog.storage, entry.name, partial(is_wanted, entry)):
                del catalog.removals[entry.name]
                catalog.recheck([entry.name])
                continue
            removed.append(entry)
            if is_stuck and entry.name in catalog.storage.listing().directories:
                break
        except StorageError as error:
            logger.warning("%s was not removed; a later save tries again: %s", entry.url, error)
            if is_stuck:
                break
    return removed


def is_wanted(entry: Entry) -> bool:
    """Whether a pin, a metric or a watcher has come since the plan was made."""
    storage = entry.storage
    if set(filter(AMENDMENT.fullmatch, storage.listing(entry.name).files)) - entry.amendments.files:
        return True
    return entry.condition is Condition.COMMITTED and entry.sequence >= held_from(storage.listing().files)


def stuck_last(catalog: Catalog, entries: Iterable[Entry]) -> list[tuple[Entry, bool]]:
    """Each with whether it is stuck. Those take turns to come first among them, and callers stop at the
    first that stays, so that a save's requests do not grow with what cannot be deleted.
    """
    turns = {name: turn for turn, name in enumerate(catalog.removals, 1) if catalog.is_stuck(name)}
    return [(each, each.name in turns) for each in sorted(entries, key=lambda each: turns.get(each.name, 0))]


def stale_files(catalog: Catalog) -> list[str]:
    """In the root: the holds of dead watchers, and the notices of checkpoints that have gone."""
    holds = [hold[0] for hold in map(HOLD.fullmatch, catalog.files) if hold and not is_live(hold)]
    notices = filter(None, map(NOTICE.fullmatch, catalog.files))
    return holds + [each[0] for each in notices if each["directory"] not in catalog.entries]


def clear_markers(catalog: Catalog, staying: Sequence[Entry]) -> None:
    """Remove the marker from committed directories whose writer stopped before it could."""
    committed = {each for each in catalog.unsettled() if each.condition is Condition.COMMITTED}
    for entry, is_stuck in stuck_last(catalog, committed and committed.intersection(staying)):
        catalog.note_removal(entry.name)
        try:
            if entry.manifest and entry.slim:
                drop_unlisted(catalog.storage, entry.name, entry.manifest)
            catalog.storage.remove([join(entry.name, marker) for marker in entry.markers])
        except StorageError as error:
            logger.warning("a marker stays in %s, which is whole all the same: %s", entry.url, error)
            if is_stuck:
                break
        else:
            del catalog.removals[entry.name]
