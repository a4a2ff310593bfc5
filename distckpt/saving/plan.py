"""Agreeing on which rank writes which piece.

That takes two steps, since only the first has to come before an async save's copy. Tensors that a wrapper
shares out are planned once, for as long as their layout stands. The rest are compared at each save.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain

import msgspec
import torch
import xxhash
from msgspec.msgpack import encode

from distckpt.comm.ranks import Ranks
from distckpt.errors import UnsupportedValueError
from distckpt.format.datafile import DTYPES, dtype_name
from distckpt.format.index import Dims, Index, Sharing, address
from distckpt.format.manifest import Format
from distckpt.format.memory import stream
from distckpt.format.snapshot import ItemSnapshot, Piece, Shards
from distckpt.saving.ownership import Bounds, Holding, Inventory, ItemValues, Ownership, WriteAssignment

Tensors = dict[str, dict[str, Shards]]
"""By item and key."""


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
    assignments: list[WriteAssignment]
    contested: list[tuple[str, str]]
    """Items and keys that several wrappers hold, so that they have to be compared after all."""
    ownership: Ownership | None
    """On rank 0."""


@dataclass(frozen=True)
class Share:
    """What this rank may have to write."""

    owned: dict[str, Shards]
    """By `index.address`."""
    compared: Tensors
    values: dict[str, bytes]

    def tensors(self) -> list[torch.Tensor]:
        every = chain(self.owned.values(), *(flat.values() for flat in self.compared.values()))
        return [piece.data for shards in every for piece in shards.pieces]

    def with_tensors(self, tensors: Iterable[torch.Tensor]) -> Share:
        """The same, with other memory: a tensor for each of `tensors()`."""
        copies = iter(tensors)

        def moved(flat: dict[str, Shards]) -> dict[str, Shards]:
            return {
                key: msgspec.structs.replace(
                    shards, pieces=[Piece(at, next(copies)) for at, _ in shards.pieces]
                )
                for key, shards in flat.items()
            }

        return Share(
            moved(self.owned), {item: moved(flat) for item, flat in self.compared.items()}, self.values
        )

    def assigned(self, assignments: Iterable[WriteAssignment]) -> dict[str, Shards]:
        """All that this rank writes, given its assignments among the compared tensors."""
        return self.owned | _owned(self.compared, assignments)


@dataclass(frozen=True)
class Contents:
    """The second step's result, on rank 0: all that the checkpoint holds."""

    ownership: Ownership
    index: Index
    assignments: list[list[WriteAssignment]]
    """Each rank's, among the compared tensors."""


def holdings_of(snapshot: Mapping[str, ItemSnapshot]) -> Holdings:
    return Holdings(_inventory(_select(snapshot, wrapped=True)), _outlines(snapshot))


def make_plan(ranks: Ranks, holdings: Holdings, format: Format | None, plan_id: str) -> Plan:
    """The first step, which ends the phase. With no format, the state decides."""
    ownership, common = None, None
    everyones: list[list[WriteAssignment]] = []
    if offers := ranks.gather(holdings, Holdings):
        format = format or ("sharded" if _is_sharded(offers) else "full")
        empty = Ownership(ranks.size, balance=format == "sharded")
        ownership, everyones = empty.extended([offer.wrapped for offer in offers])
        common = format, ownership.contested
    mine, (format, contested) = ranks.scatter(
        everyones, list[WriteAssignment], common, tuple[Format, list[tuple[str, str]]]
    )
    return Plan(plan_id, holdings, format, mine, contested, ownership)


def share_of(snapshot: Mapping[str, ItemSnapshot], values: dict[str, bytes], plan: Plan) -> Share:
    wrapped, compared = _select(snapshot, wrapped=True), _select(snapshot, wrapped=False)
    for item, key in plan.contested:
        if key in wrapped.get(item, ()):
            compared[item][key] = wrapped[item][key]
    return Share(_owned(wrapped, plan.assignments), compared, values)


def compare(ranks: Ranks, share: Share, plan: Plan) -> Contents | None:
    """The second step, which gathers. Rank 0 gets the result, and then scatters its `assignments`."""
    digest = partial(_digest, progress=ranks.progress) if ranks.size > 1 else None
    offers = ranks.gather(
        (_inventory(share.compared, digest), share.values), tuple[Inventory, dict[str, bytes]]
    )
    if plan.ownership is None:
        return None
    ownership, assignments = plan.ownership.extended([held for held, _ in offers])
    index = ownership.index([values for _, values in offers], gathered=plan.format == "full")
    return Contents(ownership, index, assignments)


def _select(snapshot: Mapping[str, ItemSnapshot], *, wrapped: bool) -> Tensors:
    return {
        name: {
            key: each for key, each in item.tensors.items() if (each.sharing is Sharing.WRAPPED) is wrapped
        }
        for name, item in snapshot.items()
    }


def _owned(tensors: Tensors, assignments: Iterable[WriteAssignment]) -> dict[str, Shards]:
    """The assigned pieces, by address."""
    found: dict[str, tuple[Shards, list[Piece]]] = {}
    for assignment in assignments:
        for key, name in assignment.names():
            shards = tensors[assignment.item][key]
            _, pieces = found.setdefault(address(assignment.item, key, name), (shards, []))
            pieces.append(_piece_at(shards, assignment.offsets))
    return {
        where: msgspec.structs.replace(shards, pieces=pieces) for where, (shards, pieces) in found.items()
    }


def _digest(shards: Shards, progress: Callable[[], None]) -> str:
    digest = xxhash.xxh3_128()
    for offsets, data in shards.pieces:
        digest.update(encode(offsets))
        for buffer in stream(data):
            digest.update(buffer)
            progress()
    return digest.hexdigest()


def _inventory(tensors: Tensors, digest: Callable[[Shards], str] | None = None) -> Inventory:
    cuts: dict[tuple[object, tuple[Bounds, ...]], int] = {}
    items = {}
    for item, flat in tensors.items():
        holdings = []
        for key, shards in flat.items():
            if (dtype := dtype_name(shards.dtype)) not in DTYPES:
                raise UnsupportedValueError(
                    f"{item}/{key} has dtype {shards.dtype}, which cannot be saved. "
                    "Save a view of it as uint8."
                )
            shape = tuple(shards.shape)
            bounds = {
                (tuple(offsets), tuple(data.shape)): None for offsets, data in shards.pieces if data.numel()
            }
            cut = cuts.setdefault((shape, tuple(bounds)), len(cuts))
            holdings.append(
                Holding(
                    key, dtype, shape, shards.sharing, shards.group, digest(shards) if digest else "", cut
                )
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
    outlines = {}
    for name, item in snapshot.items():
        if keys := [key for key, shards in item.tensors.items() if shards.sharing is not Sharing.PER_RANK]:
            outlines[name] = xxhash.xxh3_64_hexdigest(encode(sorted(keys)))
    return outlines


def _is_sharded(offers: list[Holdings]) -> bool:
    """Whether some tensor is cut up, or ranks hold different tensors of an item, as ZeRO and pipelines do."""
    outlines = {pair for offer in offers for pair in offer.outlines.items()}
    return len(outlines) > len(dict(outlines)) or any(
        any(offsets) for offer in offers for cut in offer.wrapped.cuts for offsets, _ in cut
    )
