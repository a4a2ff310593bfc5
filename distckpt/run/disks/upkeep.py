"""Putting the disks in order after nodes have left, joined or come back."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from distckpt.run.catalog import Condition, Entry
from distckpt.run.commit import drop_unlisted
from distckpt.run.disks.placement import Transfer
from distckpt.run.disks.union import Disks
from distckpt.run.history import Timeline
from distckpt.run.retention import Retention
from distckpt.run.transfers import Shares


def leftovers(timeline: Timeline, retention: Retention) -> list[Entry]:
    """What goes, beside what would go from any root. `distckpt prune` cannot reach the nodes' disks.

    One that lacks a shard goes when it would if it were whole, since the node with that shard may come back.
    One that a rollback has left behind goes once the run has passed its step.
    """
    if not timeline.live or not retention.prunes:
        return []
    lacking = [each for each in timeline.damaged if each.manifest]
    as_if_whole = Timeline(
        [*timeline.loadable, *(replace(each, condition=Condition.COMMITTED) for each in lacking)],
        timeline.lineage,
        timeline.held_from,
    )
    going = {each.name for each in (*as_if_whole.expired(retention), *as_if_whole.replaced())}
    return [
        each
        for each in timeline.entries
        if each.manifest and not timeline.protection(each)
        if (
            each.step <= timeline.live[-1].step
            if timeline.is_superseded(each)
            else each in lacking and each.name in going
        )
    ]


def spread_documents(disks: Disks, live: Sequence[Entry]) -> None:
    """Before markers are cleared: a disk that had neither marker nor manifest would look damaged alone."""
    for entry in live:
        if entry.name in disks.uneven and entry.manifest is not None:
            disks.spread_documents(entry.name)
            if entry.slim:
                drop_unlisted(disks, entry.name, entry.manifest)


def lost_copies(disks: Disks, live: Sequence[Entry]) -> Iterator[tuple[int, Transfer]]:
    """What each rank has to fetch. A directory stays `uneven` until it has been seen to lack nothing."""
    disks.uneven &= {entry.name for entry in live}
    for entry in reversed(live):
        if entry.name in disks.uneven and (manifest := entry.manifest) is not None:
            holders, damaged = disks.copies(entry.name, manifest)
            shares = Shares(entry.name, manifest.save_id, manifest.slim, manifest.files)
            transfers = disks.placement.transfers(shares, holders, damaged) if all(holders.values()) else {}
            if not transfers:
                disks.uneven.discard(entry.name)
            yield from transfers.items()
