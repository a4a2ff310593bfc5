"""With `disk_copies`: reading a checkpoint from the nodes' disks, and finding out which copy is damaged."""

import logging

from distckpt.comm.ranks import Ranks
from distckpt.errors import CorruptCheckpointError, Failure, Outcome, StorageError
from distckpt.format.manifest import Manifest, join, part_name
from distckpt.format.relay import RoutedSource, relaying
from distckpt.format.stored import StoredCheckpoint
from distckpt.run.coordinator import Run
from distckpt.run.disks.placement import Holders
from distckpt.run.transfers import verify_files, writer_of

logger = logging.getLogger("distckpt")


def from_disks(
    ranks: Ranks, run: Run, name: str, manifest: Manifest, holders: Holders, topic: str = ""
) -> StoredCheckpoint:
    """Each file from this rank's own disk if it is there, and else from a node that has it."""
    assert run.placement is not None
    servers = run.placement.servers(name, holders, ranks.rank)
    return StoredCheckpoint(RoutedSource(ranks, run.root, servers, topic), name, manifest)


def pass_over_damage(
    ranks: Ranks, run: Run, name: str, manifest: Manifest, holders: Holders | None, outcome: Outcome | None
) -> bool:
    """After a failed load, every node verifies its copies. True if the load can do without the bad ones."""
    if holders is None or (placement := run.placement) is None:
        return False
    disk, stored = (
        placement.disk_of[ranks.rank],
        from_disks(ranks, run, name, manifest, holders, topic := "verifying"),
    )
    mine = [
        path
        for path, disks in holders.items()
        if disk in disks and placement.partner(disk, writer_of(path)) == ranks.rank
    ]
    with relaying(ranks, run.root, topic), ranks.together("verifying the copies", outcome):
        problems = [(path, problem) for path in mine if (problem := _problem(ranks, stored, path))]
        everyones = ranks.gather(problems, list[tuple[str, str]])
        good = {path: set(disks) for path, disks in holders.items()}
        for rank, theirs in enumerate(everyones):
            for path, _ in theirs:
                good[path].discard(placement.disk_of[rank])
        if can := any(everyones) and all(good.values()):
            for rank, theirs in enumerate(everyones):
                for path, problem in theirs:
                    run.disks.failed.add((placement.disk_of[rank], join(name, path)))
                    logger.warning("passing over the copy on rank %d's disk: %s", rank, problem)
            run.disks.uneven.add(name)
        return ranks.broadcast(can, bool)


def _problem(ranks: Ranks, stored: StoredCheckpoint, path: str) -> str | None:
    """Without its part file, a data file is not judged. The next load takes another copy of that."""
    judged = path
    try:
        if not stored.files[path].checksum:
            judged = part_name(writer_of(path), stored.save_id)
            stored.part(writer_of(path))
            judged = path
        verify_files(stored, [path], stored, ranks.progress)
    except (CorruptCheckpointError, StorageError) as error:
        return ascii(Failure.of(error).cause)[1:-1] if judged == path else None
    return None
