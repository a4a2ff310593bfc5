"""Agreeing on which rank writes which piece.

That takes two steps, since only the first has to come before an async save's copy. Tensors that a wrapper
shares out are planned once, for as long as their layout stands. The rest are compared at each save, and
so are replicas whose fingerprints differ.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import msgspec
import torch
import xxhash
from msgspec.msgpack import encode

from distckpt.comm.ranks import Ranks
from distckpt.errors import UnsupportedValueError, concerning
from distckpt.format.datafile import DTYPES, dtype_name
from distckpt.format.index import Dims, Index, Sharing, address
from distckpt.format.manifest import Format
from distckpt.format.memory import Unusable, require_memory, stream
from distckpt.format.snapshot import ItemSnapshot, Piece, Shards
from distckpt.saving.ownership import (
    Bounds,
    Holding,
    Inventory,
    ItemValues,
    Key,
    Ownership,
    ReplicaSet,
    WriteAssignment,
)

Tensors = dict[str, dict[str, Shards]]
"""By item and key."""

_Places = dict[str, tuple[str, str, list[Dims]]]
"""By `index.address`: a tensor's item and key, and the offsets of some of its pieces."""


class Holdings(msgspec.Struct, frozen=True, array_like=True):
    """The layout of one rank's state."""

    wrapped: Inventory
    outlines: dict[str, str]
    """For each item, a hash of the names of its tensors."""


@dataclass(frozen=True)
class Plan:
    """The first step's result, which later saves reuse."""

    id: str
    """The same on all ranks that have this plan."""
    holdings: Holdings
    format: Format
    owned: _Places
    contested: list[Key]
    """Tensors that several wrappers hold, so that they have to be compared after all."""
    replicas: list[ReplicaSet]
    """Those that this rank is in."""
    replicated: bool
    """Whether any rank is in one."""
    ownership: Ownership | None
    """On rank 0."""
    warned: threading.Event
    """Set once the user has been told of replicas that differ. Each plan hands it on to the next."""


@dataclass(frozen=True)
class Share:
    """What this rank may have to write."""

    owned: dict[str, Shards]
    """By `index.address`."""
    compared: Tensors
    values: dict[str, bytes]
    differing: Collection[Key]
    """Replicas that the plan shares out, and that this save has to compare."""
    copies: list[torch.Tensor] = field(default_factory=list)
    """For an async save, a copy of each of `tensors()`, until `adopt_copies`."""

    def tensors(self) -> list[torch.Tensor]:
        """The memory that training may change."""
        every = chain(self.owned.values(), *(flat.values() for flat in self.compared.values()))
        return [piece.data for shards in every if not shards.copied for piece in shards.pieces]

    def adopt_copies(self) -> None:
        """Put the copies in the place of the live memory. Training need not wait for that."""
        copies = iter(self.copies)
        for flat in (self.owned, *self.compared.values()) if self.copies else ():
            for key, each in flat.items():
                if not each.copied:
                    pieces = [Piece(at, next(copies)) for at, _ in each.pieces]
                    flat[key] = msgspec.structs.replace(each, pieces=pieces)
        self.copies.clear()

    def clear(self) -> None:
        """Let go of the tensors, once they are written."""
        for held in (self.owned, self.compared, self.copies):
            held.clear()

    def assigned(self, assignments: Iterable[WriteAssignment]) -> dict[str, Shards]:
        """All that this rank writes, given its assignments among the compared tensors."""
        return self.owned | _pick(self.compared, _places(assignments))


@dataclass(frozen=True)
class Contents:
    """The second step's result, on rank 0: all that the checkpoint holds."""

    ownership: Ownership
    index: Index
    assignments: list[list[WriteAssignment]]
    """Each rank's, among the compared tensors."""


def live_tensors(snapshot: Mapping[str, ItemSnapshot]) -> list[torch.Tensor]:
    """The memory of all pieces, checked again: collecting one item can free what another has a view of."""
    tensors = []
    for name, item in snapshot.items():
        for key, shards in item.tensors.items():
            try:
                for _, data in shards.pieces:
                    require_memory(data)
                    tensors.append(data)
            except Unusable as problem:
                raise concerning(f"in state[{name!r}], {key!r}", problem) from None
    return tensors


def holdings_of(snapshot: Mapping[str, ItemSnapshot]) -> Holdings:
    return Holdings(_inventory(_select(snapshot, wrapped=True)), _outlines(snapshot))


def make_plan(
    ranks: Ranks, holdings: Holdings, format: Format | None, plan_id: str, earlier: Plan | None = None
) -> Plan:
    """The first step, which ends the phase. With no format, the state decides."""
    ownership, common = None, None
    everyones: list[tuple[list[WriteAssignment], list[ReplicaSet]]] = []
    if offers := ranks.gather(holdings, Holdings):
        format = format or ("sharded" if _is_sharded(offers) else "full")
        empty = Ownership(ranks.size, balance=format == "sharded")
        ownership, assignments = empty.extended([offer.wrapped for offer in offers])
        everyones = list(zip(assignments, ownership.replicas_by_rank, strict=True))
        common = format, ownership.contested, bool(ownership.replicas)
    (mine, replicas), (format, contested, replicated) = ranks.scatter(
        everyones, tuple[list[WriteAssignment], list[ReplicaSet]], common, tuple[Format, list[Key], bool]
    )
    warned = earlier.warned if earlier else threading.Event()
    return Plan(plan_id, holdings, format, _places(mine), contested, replicas, replicated, ownership, warned)


def share_of(
    snapshot: Mapping[str, ItemSnapshot],
    values: dict[str, bytes],
    plan: Plan,
    differing: Collection[Key] = (),
) -> Share:
    tensors = {name: item.tensors for name, item in snapshot.items()}
    compared, owned = _select(snapshot, wrapped=False), plan.owned
    for item, key in chain(plan.contested, differing):
        if key in tensors.get(item, ()):
            compared[item][key] = tensors[item][key]
    if apart := set(differing):
        owned = {where: place for where, place in owned.items() if place[:2] not in apart}
    return Share(_pick(tensors, owned), compared, values, differing)


def compare(ranks: Ranks, share: Share, plan: Plan) -> Contents | None:
    """The second step, which gathers. Rank 0 gets the result, and then scatters its `assignments`."""
    digest = partial(digest_of, progress=ranks.progress) if ranks.size > 1 else None
    offers = ranks.gather(
        (_inventory(share.compared, digest), share.values), tuple[Inventory, dict[str, bytes]]
    )
    if plan.ownership is None:
        return None
    ownership, assignments = plan.ownership.extended([held for held, _ in offers], share.differing)
    index = ownership.index([values for _, values in offers], gathered=plan.format == "full")
    return Contents(ownership, index, assignments)


def digest_of(shards: Shards, progress: Callable[[], None]) -> bytes:
    """A hash of this rank's pieces, computed on the host."""
    digest = xxhash.xxh3_128()
    for offsets, data in shards.pieces:
        digest.update(encode(offsets))
        for buffer in stream(data):
            digest.update(buffer)
            progress()
    return digest.digest()


def _select(snapshot: Mapping[str, ItemSnapshot], *, wrapped: bool) -> Tensors:
    kind = Sharing.WRAPPED
    return {
        name: {key: each for key, each in item.tensors.items() if (each.sharing is kind) is wrapped}
        for name, item in snapshot.items()
    }


def _places(assignments: Iterable[WriteAssignment]) -> _Places:
    found: _Places = {}
    for assignment in assignments:
        item = assignment.item
        for key, name in assignment.names():
            found.setdefault(address(item, key, name), (item, key, []))[2].append(assignment.offsets)
    return found


def _pick(tensors: Tensors, places: _Places) -> dict[str, Shards]:
    """The pieces at those places, by address."""
    found = {}
    for where, (item, key, offsets) in places.items():
        shards = tensors[item][key]
        if not len(offsets) == len(shards.pieces) == 1 or 0 in shards.shape:
            shards = msgspec.structs.replace(shards, pieces=[_piece_at(shards, at) for at in offsets])
        found[where] = shards
    return found


def _inventory(tensors: Tensors, digest: Callable[[Shards], bytes] | None = None) -> Inventory:
    cuts: dict[tuple[Dims, tuple[Bounds, ...]], int] = {}
    known: dict[tuple[object, ...], tuple[str, Dims, int]] = {}  # most tensors are laid out like another
    items = {}
    for item, flat in tensors.items():
        holdings = []
        for key, shards in flat.items():
            layout = shards.dtype, shards.shape, *[(at, data.shape) for at, data in shards.pieces]
            if (found := known.get(layout)) is None:
                if (dtype := dtype_name(shards.dtype)) not in DTYPES:
                    raise UnsupportedValueError(
                        f"{item}/{key} has dtype {shards.dtype}, which cannot be saved. "
                        "Save a view of it as uint8."
                    )
                bounds = {(tuple(at), tuple(data.shape)): None for at, data in shards.pieces if data.numel()}
                cut = cuts.setdefault((tuple(shards.shape), tuple(bounds)), len(cuts))
                found = known[layout] = dtype, tuple(shards.shape), cut
            dtype, shape, cut = found
            content = digest(shards) if digest else b""
            holdings.append(
                Holding(key, dtype, shape, shards.sharing, shards.group, shards.trusted, content, cut)
            )
        items[item] = encode(holdings)
    return Inventory(items, [bounds for _, bounds in cuts])


def values_of(snapshot: Mapping[str, ItemSnapshot]) -> dict[str, bytes]:
    as_json = msgspec.json.encode
    return {
        name: encode(
            ItemValues(
                item.kind, item.notes, {key: (as_json(f.tree), f.sharing) for key, f in item.fields.items()}
            )
        )
        for name, item in snapshot.items()
    }


def _piece_at(shards: Shards, offsets: Dims) -> Piece:
    if 0 in shards.shape:
        return Piece(offsets, torch.empty(shards.shape, dtype=shards.dtype, device="cpu"))
    return next(piece for piece in shards.pieces if tuple(piece.offsets) == offsets and piece.data.numel())


def _outlines(snapshot: Mapping[str, ItemSnapshot]) -> dict[str, str]:
    outlines, own = {}, Sharing.PER_RANK
    for name, item in snapshot.items():
        if keys := [key for key, shards in item.tensors.items() if shards.sharing is not own]:
            outlines[name] = xxhash.xxh3_64_hexdigest(encode(sorted(keys)))
    return outlines


def _is_sharded(offers: list[Holdings]) -> bool:
    """Whether some tensor is cut up, or ranks hold different tensors of an item, as ZeRO and pipelines do."""
    outlines = {pair for offer in offers for pair in offer.outlines.items()}
    return len(outlines) > len(dict(outlines)) or any(
        any(offsets) for offer in offers for cut in offer.wrapped.cuts for offsets, _ in cut
    )
