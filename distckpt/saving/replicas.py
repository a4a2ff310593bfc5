"""Checking that replicas are equal, before each is trusted to copy and write only its share.

The fingerprints travel with an exchange that the save makes anyway. A tensor whose replicas differ is left
to the plan's second step, which compares the copies themselves and keeps each.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np

from distckpt.checkpoint import describe_size
from distckpt.comm.ranks import Ranks
from distckpt.errors import Outcome
from distckpt.format.snapshot import ItemSnapshot, Shards
from distckpt.saving.ownership import Key, Ownership
from distckpt.saving.plan import Plan, digest_of
from distckpt.state.fingerprint import combined, fingerprints

logger = logging.getLogger("distckpt")

Evidence = dict[int, bytes]
"""For each set of replicas that a rank is in, by its number, eight bytes for each tensor."""

_LISTED = 10


def evidence_of(snapshot: Mapping[str, ItemSnapshot], plan: Plan, progress: Callable[[], None]) -> Evidence:
    tensors = [snapshot[each.item].tensors[key] for each in plan.replicas for key in each.keys]
    # On the host a plain hash is several times faster, and replicas are cut alike, so it will do.
    elsewhere = [piece for shards in tensors if not _on_host(shards) for piece in shards.pieces]
    parts = iter(fingerprints(elsewhere, progress) if elsewhere else ())
    found = (
        digest_of(shards, progress)[:8]
        if _on_host(shards)
        else combined([next(parts) for _ in shards.pieces]).to_bytes(8, "little")
        for shards in tensors
    )
    return {each.number: b"".join([next(found) for _ in each.keys]) for each in plan.replicas}


def differing(plan: Plan, offers: Iterable[Evidence]) -> list[Key]:
    """On rank 0, the tensors whose replicas do not all agree."""
    assert plan.ownership is not None
    distinct: dict[int, set[bytes]] = defaultdict(set)
    for offer in offers:
        for number, evidence in offer.items():
            distinct[number].add(evidence)
    found: dict[Key, None] = {}
    for number, variants in distinct.items():
        if len(variants) > 1:
            replicas = plan.ownership.replicas[number]
            table = np.frombuffer(b"".join(variants), np.uint64).reshape(len(variants), -1)
            for column in np.flatnonzero((table != table[0]).any(axis=0)):
                found[replicas.item, replicas.keys[column]] = None
    return list(found)


def check(
    ranks: Ranks, snapshot: Mapping[str, ItemSnapshot], plan: Plan, outcome: Outcome | None
) -> list[Key]:
    """The same on all ranks, in a phase of its own: only a new plan tells them what to fingerprint."""
    if not plan.replicated:
        return []
    with ranks.together("comparing replicas", outcome):
        evidence = evidence_of(snapshot, plan, ranks.progress)
        return ranks.decide(evidence, Evidence, partial(differing, plan), list[Key])


def warn_once(ownership: Ownership, plan: Plan, step: int) -> None:
    if plan.warned.is_set():
        return
    plan.warned.set()
    keys = [f"{item}/{key}" for item, key in ownership.added_bytes]
    logger.warning(
        "at step %d, ranks hold different values of what a wrapper or placement replicates: %s%s. "
        "Each rank's copy is saved, which adds %s to the checkpoint. If they should be equal, check that "
        "their gradients are synchronised. To save only the first replica's, mark the item Replicated(...).",
        step,
        ", ".join(keys[:_LISTED]),
        f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else "",
        describe_size(sum(ownership.added_bytes.values())),
    )


def _on_host(shards: Shards) -> bool:
    return shards.pieces[0].data.is_cpu
