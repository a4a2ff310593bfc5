"""Rank 0's side of the plan: from what each rank holds, the index and the owner of every piece.

DCP's global save plan takes any key on several ranks for a replica, and compares a tensor's chunks in
pairs. This one keeps differing copies apart, and handles ranks with the same inventory as one.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.msgpack import Decoder, encode
from numpy.typing import NDArray

from distckpt.errors import UnsupportedValueError
from distckpt.format.datafile import DTYPES, RESERVED_NAME
from distckpt.format.index import (
    Box,
    Dims,
    Index,
    Item,
    Layout,
    Sharing,
    StoredTensor,
    StoredValue,
    address,
    cut_number,
    tiles,
)

Bounds = tuple[Dims, Dims]
"""A piece's offsets and sizes."""

Key = tuple[str, str]
"""A tensor's item, and its key there."""


class Holding(msgspec.Struct, array_like=True, gc=False):
    key: str
    dtype: str
    shape: Dims
    sharing: Sharing
    group: int
    trusted: bool
    digest: bytes
    """A hash of this rank's pieces, if they were compared."""
    cut: int
    """Its pieces on this rank, as a number in `Inventory.cuts`."""


class Inventory(msgspec.Struct, array_like=True):
    """What one rank holds. Each item's holdings come encoded, as most ranks send the same bytes."""

    items: dict[str, bytes]
    cuts: list[tuple[Bounds, ...]]


class ItemValues(msgspec.Struct, array_like=True):
    kind: str
    notes: dict[str, str]
    fields: dict[str, tuple[bytes, Sharing]]
    """Trees as JSON text, which tells apart what Python calls equal: 1, 1.0 and True."""


class WriteAssignment(msgspec.Struct, array_like=True, gc=False):
    """Pieces that a rank owns: it writes them, or sends them to rank 0 for a full checkpoint.

    They are those at `offsets` of an item's tensors that are cut alike, so rank 0 handles no single shard.
    """

    item: str
    offsets: Dims
    encoded_names: bytes

    def names(self) -> list[tuple[str, str | None]]:
        """Each tensor's key, and its `StoredTensor.name`."""
        return _decode_names(self.encoded_names)


class ReplicaSet(msgspec.Struct, array_like=True, gc=False):
    """Tensors of which some ranks hold the very same pieces, so that their values should be equal."""

    number: int
    item: str
    keys: list[str]


_Source = tuple[int, int, bytes]
"""A cohort of ranks with the same holdings, the number of the cut that they hold, and its digest."""

_Cuts = dict[tuple[Bounds, ...], list[int]]
"""The ranks that hold each set of pieces."""


class _Owners(NamedTuple):
    layout: int
    writers: NDArray[np.int64]
    elements: NDArray[np.int64]


class _Holders(NamedTuple):
    """One stored copy of a tensor."""

    holders: dict[Bounds, list[int]]
    cuts: _Cuts
    """Those of the ranks that it belongs to."""
    ranks: list[int]
    owners: dict[int, _Owners]
    """The choices made so far, by which of each piece's holders owns it."""


_decode_holdings = Decoder(list[Holding]).decode
_decode_names = Decoder(list[tuple[str, str | None]]).decode
_decode_values = Decoder(ItemValues).decode


class Ownership:
    def __init__(self, world_size: int, *, balance: bool) -> None:
        """With `balance`, replicas take turns to own what they share; without, the lowest rank owns it."""
        self.layouts: list[Layout] = []
        self.tensors: dict[str, dict[str, list[StoredTensor]]] = {}
        self.size_bytes = 0
        self.contested: list[Key] = []
        """Items and keys left out: several wrappers hold them, and only a hash can tell if they agree."""
        self.replicas: list[ReplicaSet] = []
        self.replicas_by_rank: list[list[ReplicaSet]] = [[] for _ in range(world_size)]
        """Like `contested`, these are among the tensors that were added last."""
        self.added_bytes: dict[Key, int] = {}
        """What it costs to keep the replicas that differ."""
        self._numbers: dict[Layout, int] = {}
        self._loads = np.zeros(world_size, np.int64)
        self._balance = balance

    def extended(
        self, inventories: Sequence[Inventory], again: Iterable[Key] = ()
    ) -> tuple[Ownership, list[list[WriteAssignment]]]:
        """A new one that also has these tensors, and each rank's assignments among them.

        The inventories take the place of what it knows of the tensors in `again`.
        """
        new = copy.copy(self)
        new.layouts, new._numbers, new._loads = list(self.layouts), dict(self._numbers), self._loads.copy()
        new.contested, new.replicas, new.replicas_by_rank = [], [], [[] for _ in inventories]
        new.added_bytes = {}
        new.tensors = {item: dict(tensors) for item, tensors in self.tensors.items()}
        for item, key in again:
            new.size_bytes -= sum(map(self._size, new.tensors[item].pop(key)))
        assignments: list[list[WriteAssignment]] = [[] for _ in inventories]
        for item, cohorts in _cohorts([inventory.items for inventory in inventories]).items():
            new._place_item(item, cohorts, inventories, assignments)
        return new, assignments

    def _place_item(
        self,
        item: str,
        cohorts: dict[bytes, list[int]],
        inventories: Sequence[Inventory],
        assignments: list[list[WriteAssignment]],
    ) -> None:
        members = list(cohorts.values())
        spreads: dict[tuple[Dims, tuple[_Source, ...]], list[_Holders]] = {}
        unchecked: dict[tuple[Dims, tuple[_Source, ...]], list[str]] = defaultdict(list)
        tensors = self.tensors.setdefault(item, {})
        by_layout: dict[int, list[tuple[str, str | None]]] = defaultdict(list)
        for key, distinct in _distinct_copies(cohorts).items():
            if len(distinct) > 1 and not distinct[0][0].digest:
                self.contested.append((item, key))
                continue
            stored = tensors[key] = list(tensors.get(key, ()))
            alone = len(distinct) == 1 and not stored
            for holding, sources in distinct:
                signature = holding.shape, tuple(sources)
                if (variants := spreads.get(signature)) is None:
                    variants = spreads[signature] = _variants(item, holding, sources, members, inventories)
                if holding.sharing is Sharing.WRAPPED and not (holding.digest or holding.trusted):
                    unchecked[signature].append(key)
                for number, spread in enumerate(variants):
                    name = f"{key}@{spread.ranks[0]}" if stored or key == RESERVED_NAME else None
                    tensor = self._store(holding, spread, name, alone, number if len(variants) > 1 else None)
                    if number:
                        self.added_bytes[item, key] = self.added_bytes.get((item, key), 0) + self._size(
                            tensor
                        )
                    stored.append(tensor)
                    by_layout[tensor.layout].append((key, name))
        for signature, keys in unchecked.items():
            for cut, ranks in spreads[signature][0].cuts.items():
                if cut and len(ranks) > 1:
                    self.replicas.append(replicas := ReplicaSet(len(self.replicas), item, keys))
                    for rank in ranks:
                        self.replicas_by_rank[rank].append(replicas)
        for layout, names in by_layout.items():
            encoded = encode(names)
            for box in self.layouts[layout].boxes:
                assignments[box.writer].append(WriteAssignment(item, box.offsets, encoded))

    def _store(
        self, holding: Holding, spread: _Holders, name: str | None, alone: bool, variant: int | None
    ) -> StoredTensor:
        """`alone` says that no other tensor has its key. `variant` numbers replicas that differ."""
        balance = self._balance and not holding.trusted
        layout, writers, elements = self._choose_owners(holding.shape, spread, balance)
        itemsize = DTYPES[holding.dtype].itemsize
        self.size_bytes += math.prod(holding.shape) * itemsize
        np.add.at(self._loads, writers, elements * itemsize)
        if variant is None or not alone:
            shared = alone and holding.sharing is not Sharing.PER_RANK
            return StoredTensor(
                holding.dtype, layout, holding.sharing, None if shared else spread.ranks, name
            )
        numbers = {
            rank: number
            for cut, ranks in spread.cuts.items()
            for number in [cut_number(cut)]
            for rank in ranks
        }
        cuts = [numbers[rank] for rank in spread.ranks]
        return StoredTensor(holding.dtype, layout, Sharing.BUFFER, spread.ranks, name, cuts=cuts)

    def _choose_owners(self, shape: Dims, spread: _Holders, balance: bool) -> _Owners:
        turn = int(self._loads[next(iter(spread.holders.values()))].argmin()) if balance else 0
        if turn not in spread.owners:
            boxes = tuple(Box(*bounds, ranks[turn % len(ranks)]) for bounds, ranks in spread.holders.items())
            number = self._numbers.setdefault(layout := Layout(shape, boxes), len(self.layouts))
            if number == len(self.layouts):
                self.layouts.append(layout)
            writers, elements = np.array([(box.writer, math.prod(box.sizes)) for box in boxes], np.int64).T
            spread.owners[turn] = _Owners(number, writers, elements)
        return spread.owners[turn]

    def _size(self, tensor: StoredTensor) -> int:
        return math.prod(self.layouts[tensor.layout].shape) * DTYPES[tensor.dtype].itemsize

    def stored(self) -> Iterator[tuple[str, str, Layout]]:
        """The address, dtype and layout of every copy."""
        for item, tensors in self.tensors.items():
            for key, copies in tensors.items():
                for each in copies:
                    yield address(item, key, each.name), each.dtype, self.layouts[each.layout]

    def index(self, values: Sequence[dict[str, bytes]], *, gathered: bool) -> Index:
        """The index, given each rank's encoded `ItemValues`. With `gathered`, rank 0 writes all, whole."""
        items = {
            name: _unite(cohorts, self.tensors.get(name, {})) for name, cohorts in _cohorts(values).items()
        }
        if not gathered:
            return Index(self.layouts, items)
        shapes = [layout.shape for layout in self.layouts]
        return Index([Layout(shape, (Box((0,) * len(shape), shape, 0),)) for shape in shapes], items)


def _cohorts(offers: Sequence[dict[str, bytes]]) -> dict[str, dict[bytes, list[int]]]:
    """For each item, the ranks that sent the same bytes."""
    cohorts: dict[str, dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, offer in enumerate(offers):
        for item, encoded in offer.items():
            cohorts[item][encoded].append(rank)
    return cohorts


def _distinct_copies(cohorts: Iterable[bytes]) -> dict[str, list[tuple[Holding, list[_Source]]]]:
    """For each key, its different tensors and who holds them."""
    holdings = [
        (cohort, each) for cohort, encoded in enumerate(cohorts) for each in _decode_holdings(encoded)
    ]
    # A wrapper's tensor equals another wrapper's if all the pieces do.
    digests: dict[tuple[str, int], set[bytes]] = defaultdict(set)
    for _, holding in holdings:
        if holding.digest and holding.sharing is Sharing.WRAPPED:
            digests[holding.key, holding.group].add(holding.digest)
    contents = {place: frozenset(each) for place, each in digests.items()}
    copies: dict[str, dict[object, tuple[Holding, list[_Source]]]] = defaultdict(dict)
    for cohort, holding in holdings:
        identity = contents.get((holding.key, holding.group), holding.group)
        same = (
            identity if holding.sharing is Sharing.WRAPPED else holding.digest,
            holding.dtype,
            holding.shape,
        )
        digest = holding.digest if holding.sharing is Sharing.WRAPPED and not holding.trusted else b""
        copies[holding.key].setdefault(same, (holding, []))[1].append((cohort, holding.cut, digest))
    return {key: list(distinct.values()) for key, distinct in copies.items()}


def _variants(
    item: str,
    holding: Holding,
    sources: list[_Source],
    members: list[list[int]],
    inventories: Sequence[Inventory],
) -> list[_Holders]:
    """One copy, or as many as it takes to give each rank its own pieces where replicas' digests differ."""
    held: dict[tuple[Bounds, ...], dict[bytes, list[int]]] = defaultdict(dict)
    for rank, number, digest in sorted(
        (rank, at, digest) for cohort, at, digest in sources for rank in members[cohort]
    ):
        cut = inventories[rank].cuts[number]
        held[cut].setdefault(digest if cut else b"", []).append(rank)
    values = {cut: list(by_digest.values()) for cut, by_digest in held.items()}
    first = {cut: ranks[0] for cut, ranks in values.items()}
    return [
        _spread(item, holding, {cut: ranks[at] for cut, ranks in values.items() if at < len(ranks)}, first)
        for at in range(max(map(len, values.values())))
    ]


def _spread(item: str, holding: Holding, own: _Cuts, first: _Cuts) -> _Holders:
    """Where none of its own ranks holds a piece, a copy has the first copy's."""
    ranks, shape = sorted(chain(*own.values())), holding.shape
    if 0 in shape:
        return _Holders({((0,) * len(shape), shape): ranks}, own, ranks, {})
    holders: dict[Bounds, list[int]] = defaultdict(list)
    for cut, theirs in (first | own).items():
        for bounds in cut:
            holders[bounds] += theirs
    if not tiles(shape, [Box(*bounds, 0) for bounds in holders]):
        raise UnsupportedValueError(
            f"the shards of {item}/{holding.key} do not add up to its shape {shape}, "
            "so it could not be loaded. "
            "Every rank that holds a shard must have it in `state`, "
            "and belong to the manager's process_group."
        )
    return _Holders(holders, own, ranks, {})


def _unite(cohorts: dict[bytes, list[int]], tensors: dict[str, list[StoredTensor]]) -> Item:
    offers = [(_decode_values(encoded), ranks) for encoded, ranks in cohorts.items()]
    copies: dict[str, dict[tuple[bytes, Sharing], list[int]]] = defaultdict(dict)
    for values, ranks in offers:
        for key, field in values.fields.items():
            copies[key].setdefault(field, []).extend(ranks)
    fields = {
        key: [
            StoredValue(
                msgspec.Raw(tree),
                sharing,
                sorted(ranks) if len(distinct) > 1 or sharing is Sharing.PER_RANK else None,
            )
            for (tree, sharing), ranks in distinct.items()
        ]
        for key, distinct in copies.items()
    }
    notes = {key: text for values, _ in reversed(offers) for key, text in values.notes.items()}
    return Item(offers[0][0].kind, notes, fields, tensors)
