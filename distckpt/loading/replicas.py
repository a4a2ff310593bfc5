"""Replicas that differed when they were saved: each returns to its rank, or else all get the first."""

import logging
from collections.abc import Iterable, Mapping

from distckpt.comm.ranks import Ranks
from distckpt.format.index import Index, copy_for, cut_number
from distckpt.format.reader import CheckpointReader
from distckpt.format.snapshot import Targets

logger = logging.getLogger("distckpt")


def choose_replicas(ranks: Ranks, reader: CheckpointReader, targets: Mapping[str, Targets]) -> None:
    """On another layout, ranks that each read their own copy would build one tensor from several replicas."""
    index = reader.stored.index
    if not any(item.differing_replicas for item in index.items.values()):
        return
    with ranks.together("matching replicas"):
        resized = reader.stored.manifest.world_size != ranks.size
        moved = [
            name
            for name, item in index.items.items()
            for key in item.differing_replicas
            if (pieces := targets.get(name, {}).get(key)) is not None
            for copy in [copy_for(item.tensors[key], ranks.rank)]
            for cut in [cut_number((at, data.shape) for at, data in pieces if data.numel())]
            if resized or (ranks.rank, cut) not in zip(copy.ranks or (), copy.cuts or (), strict=False)
        ]
        if ranks.decide(sorted(set(moved)), list[str], lambda all_moved: _report(index, all_moved), bool):
            reader.take_first_replicas()


def warn_of_first_replica(index: Index, names: Iterable[str], why: str) -> None:
    for name in names:
        if keys := index.items[name].differing_replicas:
            logger.warning(
                "the replicas of %r differed between ranks when it was saved, in %r%s. %s",
                name,
                keys[0],
                f" and {len(keys) - 1} more" if len(keys) > 1 else "",
                why,
            )


def _report(index: Index, moved: list[list[str]]) -> bool:
    names = sorted({name for each in moved for name in each})
    warn_of_first_replica(index, names, "The layout has changed, so every rank gets the first replica's.")
    return bool(names)
