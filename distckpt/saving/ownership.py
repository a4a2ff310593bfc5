"""Rank 0's side of the plan: from what each rank holds, the index and the owner of every piece.

DCP's global save plan takes any key on several ranks for a replica, and compares a tensor's chunks in
pairs. This one keeps differing copies apart, and handles ranks with the same inventory as one.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
    tiles,
)

Bounds = tuple[Dims, Dims]
"""A piece's offsets and sizes."""


class Holding(msgspec.Struct, array_like=True, gc=False):
    key: str
    dtype: str
    shape: Dims
    sharing: Sharing
    group: int
    digest: str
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


_Source = tuple[int, int]
"""A cohort of ranks with the same holdings, and the number of the cut that they hold."""


class _Owners(NamedTuple):
    layout: int
    writers: NDArray[np.int64]
    elements: NDArray[np.int64]


class _Holders(NamedTuple):
    holders: dict[Bounds, list[int]]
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
        self.contested: list[tuple[str, str]] = []
        """Items and keys left out: several wrappers hold them, and only a hash can tell if they agree."""
        self._numbers: dict[Layout, int] = {}
        self._loads = np.zeros(world_size, np.int64)
        self._balance = balance

    def extended(self, inventories: Sequence[Inventory]) -> tuple[Ownership, list[list[WriteAssignment]]]:
        """A new one that also has these tensors, and each rank's assignments among them."""
        new = copy.copy(self)
        new.layouts, new._numbers, new._loads = list(self.layouts), dict(self._numbers), self._loads.copy()
        new.contested = []
        new.tensors = {item: dict(tensors) for item, tensors in self.tensors.items()}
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
        spreads: dict[tuple[Dims, tuple[_Source, ...]], _Holders] = {}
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
                if (spread := spreads.get(signature)) is None:
                    spread = spreads[signature] = _spread(item, holding, sources, members, inventories)
                name = f"{key}@{spread.ranks[0]}" if stored or key == RESERVED_NAME else None
                ranks = None if alone and holding.sharing is not Sharing.PER_RANK else spread.ranks
                layout, writers, elements = self._choose_owners(holding.shape, spread)
                stored.append(StoredTensor(holding.dtype, layout, holding.sharing, ranks, name))
                itemsize = DTYPES[holding.dtype].itemsize
                self.size_bytes += math.prod(holding.shape) * itemsize
                np.add.at(self._loads, writers, elements * itemsize)
                by_layout[layout].append((key, name))
        for layout, names in by_layout.items():
            encoded = encode(names)
            for box in self.layouts[layout].boxes:
                assignments[box.writer].append(WriteAssignment(item, box.offsets, encoded))

    def _choose_owners(self, shape: Dims, spread: _Holders) -> _Owners:
        turn = int(self._loads[next(iter(spread.holders.values()))].argmin()) if self._balance else 0
        if turn not in spread.owners:
            boxes = tuple(Box(*bounds, ranks[turn % len(ranks)]) for bounds, ranks in spread.holders.items())
            number = self._numbers.setdefault(layout := Layout(shape, boxes), len(self.layouts))
            if number == len(self.layouts):
                self.layouts.append(layout)
            writers, elements = np.array([(box.writer, math.prod(box.sizes)) for box in boxes], np.int64).T
            spread.owners[turn] = _Owners(number, writers, elements)
        return spread.owners[turn]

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
    digests: dict[tuple[str, int], set[str]] = defaultdict(set)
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
        copies[holding.key].setdefault(same, (holding, []))[1].append((cohort, holding.cut))
    return {key: list(distinct.values()) for key, distinct in copies.items()}


def _spread(
    item: str,
    holding: Holding,
    sources: list[_Source],
    members: list[list[int]],
    inventories: Sequence[Inventory],
) -> _Holders:
    cuts = sorted((rank, cut) for cohort, cut in sources for rank in members[cohort])
    ranks = [rank for rank, _ in cuts]
    shape = holding.shape
    if 0 in shape:
        return _Holders({((0,) * len(shape), shape): ranks}, ranks, {})
    holders: dict[Bounds, list[int]] = defaultdict(list)
    for rank, cut in cuts:
        for bounds in inventories[rank].cuts[cut]:
            holders[bounds].append(rank)
    if not tiles(shape, [Box(*bounds, 0) for bounds in holders]):
        raise UnsupportedValueError(
            f"the shards of {item}/{holding.key} do not add up to its shape {shape}, "
            "so it could not be loaded. "
            "Every rank that holds a shard must have it in `state`, "
            "and belong to the manager's process_group."
        )
    return _Holders(holders, ranks, {})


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
