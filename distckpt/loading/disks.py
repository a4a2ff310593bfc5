"""With `disk_copies`: reading a checkpoint from the nodes' disks, and finding out which copy is damaged."""

from functools import partial

from distckpt.comm.ranks import Ranks
from distckpt.comm.spreading import from_leader
from distckpt.format.manifest import Manifest, index_name
from distckpt.format.relay import RoutedSource, relaying
from distckpt.format.stored import StoredCheckpoint
from distckpt.run.coordinator import Run
from distckpt.run.disks.placement import Holders
from distckpt.run.transfers import damage_in, writer_of


def from_disks(ranks: Ranks, run: Run, name: str, manifest: Manifest, holders: Holders) -> StoredCheckpoint:
    """Each file from this rank's own disk if it is there, and else from a node that has it."""
    assert run.placement is not None
    servers = run.placement.servers(name, holders, ranks.rank)
    return StoredCheckpoint(RoutedSource(ranks, run.root, servers), name, manifest)


def share_index(ranks: Ranks, stored: StoredCheckpoint) -> None:
    """Or the few nodes that have it would each send it to many ranks."""
    path = index_name(stored.save_id)
    stored.received[path] = from_leader(
        ranks, "fetching the index", partial(stored.document_bytes, path), bytes
    )


def pass_over_damage(ranks: Ranks, run: Run, name: str, manifest: Manifest, holders: Holders) -> bool:
    """After a failed load, every node verifies its copies. True if the load can do without the bad ones."""
    placement = run.placement
    assert placement is not None
    disk, stored = (
        placement.disk_of[ranks.rank],
        from_disks(ranks, run, name, manifest, holders),
    )
    mine = [
        path
        for path, disks in holders.items()
        if disk in disks and placement.partner(disk, writer_of(path)) == ranks.rank
    ]
    with relaying(ranks, run.root), ranks.together("verifying the copies"):
        problems = list(damage_in(stored, mine, ranks.progress).items())
        everyones = ranks.gather(problems, list[tuple[str, str]])
        good = {path: set(disks) for path, disks in holders.items()}
        for rank, theirs in enumerate(everyones):
            for path, _ in theirs:
                good[path].discard(placement.disk_of[rank])
        if can := any(everyones) and all(good.values()):
            for rank, theirs in enumerate(everyones):
                for path, problem in theirs:
                    run.disks.note_damage(rank, name, path, problem)
        return ranks.broadcast(can, bool)
