"""With `disk_copies`: bringing a save's files to further disks, and making up for copies that were lost."""

import logging
from collections import defaultdict

from distckpt.comm.ranks import Ranks
from distckpt.errors import CorruptCheckpointError, Failure, Outcome, StorageError
from distckpt.format.manifest import FileEntry, join, printable
from distckpt.format.relay import RoutedSource, relaying
from distckpt.run.coordinator import Run
from distckpt.run.disks import upkeep
from distckpt.run.disks.placement import Transfer
from distckpt.run.transfers import Shares, copy_files

logger = logging.getLogger("distckpt")

_NEW, _LOST = "new copies", "lost copies"
"""Topics of the transport."""


def copy_to_peers(
    ranks: Ranks,
    run: Run,
    directory: str,
    save_id: str,
    files: list[FileEntry],
    not_saved: Outcome,
) -> None:
    """`files` are those that this rank has written. Each disk fetches from the ones before it in the ring."""
    placement, planned = run.placement, {}
    assert placement is not None
    run.wake()
    if placement.copies == 1:
        return
    with relaying(ranks, run.root, _NEW):
        with ranks.together("planning the copies", not_saved):
            if everyones := ranks.gather(files, list[FileEntry]):
                holders = {
                    file.path: [placement.disk_of[rank]] for rank, own in enumerate(everyones) for file in own
                }
                shares = Shares(directory, save_id, None, (file for own in everyones for file in own))
                planned = placement.transfers(shares, holders)
            each = [planned.get(rank) for rank in range(len(everyones))]
            mine, _ = ranks.scatter(each, Transfer | None, None, None)
        with ranks.together(
            "copying to other disks", not_saved, on_beat=run.leader.keep_alive if run.leader else None
        ):
            if mine is not None:
                _fetch(ranks, run, mine, _NEW)
    run.wake()


def restore_copies(ranks: Ranks, run: Run, saved: Outcome) -> None:
    """For the earlier checkpoints. The save has committed, so a copy that cannot be made only warns."""
    planned: dict[int, list[Transfer]] = defaultdict(list)
    with ranks.together("looking for lost copies", saved):
        ranks.gather(None, None)
        for rank, transfer in _lost_copies(run) if ranks.leads else ():
            planned[rank].append(transfer)
        each = [planned.get(rank, []) for rank in range(ranks.size)] if ranks.leads else []
        mine, any_lost = ranks.scatter(each, list[Transfer], bool(planned), bool)
    if not any_lost:
        return
    with relaying(ranks, run.root, _LOST), ranks.together("restoring lost copies", saved):
        problems = [problem for transfer in mine if (problem := _restore(ranks, run, transfer))]
        everyones = ranks.gather(problems, list[str])
        if ranks.leads and not any(everyones):
            run.disks.failed.clear()
        for rank, theirs in enumerate(everyones):
            for problem in theirs:
                logger.warning(
                    "rank %d could not restore a lost copy; the next save tries again: %s", rank, problem
                )


def _lost_copies(run: Run) -> list[tuple[int, Transfer]]:
    try:
        return list(upkeep.lost_copies(run.disks, run.coordinator.history.local().live))
    except StorageError as error:
        logger.warning("lost copies were not looked for; the next save tries again: %s", error)
        return []


def _restore(ranks: Ranks, run: Run, transfer: Transfer) -> str | None:
    """What went wrong, if no holder's copy would do."""
    for turn in range(max(map(len, transfer.holders.values()))):
        try:
            for folder in {path.rpartition("/")[0] for path in transfer.files.wanted} - {""}:
                run.root.make_directory(join(transfer.files.directory, folder))
            _fetch(ranks, run, transfer, _LOST, turn)
            return None
        except (CorruptCheckpointError, StorageError) as error:
            problem = printable(Failure.of(error).summary())
    return problem


def _fetch(ranks: Ranks, run: Run, transfer: Transfer, topic: str, turn: int = 0) -> None:
    files, placement = transfer.files, run.placement
    assert placement is not None
    servers = placement.servers(files.directory, transfer.holders, ranks.rank, turn)
    source = files.open(RoutedSource(ranks, run.root, servers, topic))
    # In one step: no kill leaves half a copy, and a disk that two nodes share unnoticed comes to no harm.
    copy_files(source, files.wanted, run.root, files.directory, ranks.progress, replace=True)
