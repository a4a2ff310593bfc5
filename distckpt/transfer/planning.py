"""Agreeing on which rank owns which piece."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import msgspec
import xxhash
from msgspec.msgpack import encode

from distckpt.format import inventory
from distckpt.format.index import Index, Sharing
from distckpt.format.inventory import Tensors
from distckpt.format.manifest import Format
from distckpt.format.placement import Duty, Inventory, Placement
from distckpt.format.planners import Pieces
from distckpt.format.snapshot import ItemSnapshot
from distckpt.runtime.ranks import Ranks


class _Offer(msgspec.Struct, array_like=True):
    wrapped: Inventory
    outlines: dict[str, str]
    """For each item, a hash of the names of its tensors."""


class _Share(msgspec.Struct, array_like=True):
    format: Format
    duties: list[Duty]
    contested: list[tuple[str, str]]


class Planner:
    """Plans in two steps, since only the first has to precede an async save's copy.

    `placement` and `index` are set on rank 0 alone.
    """

    def __init__(self, format: Format | None) -> None:
        """With no format, the state decides."""
        self._wanted = format
        self._offer: _Offer | None = None
        self._share = _Share(format or "full", [], [])
        self._wrapped = self.placement = Placement(0, balance=False)
        self.index = Index([], {})

    def share_out(
        self, ranks: Ranks, snapshot: Mapping[str, ItemSnapshot]
    ) -> tuple[dict[str, Pieces], Tensors]:
        """This rank's share of what wrappers vouch for, and the tensors that have yet to be compared.

        The plan is kept, and made again only when some rank's layout has changed.
        """
        wrapped, compared = inventory.split(snapshot)
        offers: list[_Offer] = []

        def changed() -> bool:
            offers.append(_Offer(inventory.inventory(wrapped), _outlines(snapshot)))
            return offers[0] != self._offer

        if ranks.decide("planning", changed, any, (bool, bool)):
            self._offer = None
            self._share = ranks.scatter(
                "sharing out", lambda: offers[0], self._place_wrapped, (_Offer, _Share)
            )
            self._offer = offers[0]
        for item, key in self._share.contested:
            if key in wrapped.get(item, ()):
                compared[item][key] = wrapped[item][key]
        return inventory.owned(wrapped, self._share.duties), compared

    @property
    def format(self) -> Format:
        return self._share.format

    def compare(
        self, ranks: Ranks, compared: Tensors, values: dict[str, bytes]
    ) -> tuple[dict[str, Pieces], int]:
        """This rank's share of the rest, and the size of all tensors together. Completes the index."""
        digest = partial(inventory.content_digest, progress=ranks.progress) if ranks.size > 1 else None
        duties, size = ranks.scatter(
            "comparing state",
            lambda: (inventory.inventory(compared, digest), values),
            self._place_compared,
            (tuple[Inventory, dict[str, bytes]], tuple[list[Duty], int]),
        )
        return inventory.owned(compared, duties), size

    def _place_wrapped(self, offers: list[_Offer]) -> list[_Share]:
        format = self._wanted or ("sharded" if _is_sharded(offers) else "full")
        empty = Placement(len(offers), balance=format == "sharded")
        self._wrapped, duties = empty.extended([offer.wrapped for offer in offers])
        return [_Share(format, each, self._wrapped.contested) for each in duties]

    def _place_compared(
        self, offers: list[tuple[Inventory, dict[str, bytes]]]
    ) -> list[tuple[list[Duty], int]]:
        self.placement, duties = self._wrapped.extended([held for held, _ in offers])
        self.index = self.placement.index([values for _, values in offers], gathered=self.format == "full")
        return [(each, self.placement.size_bytes) for each in duties]


def _outlines(snapshot: Mapping[str, ItemSnapshot]) -> dict[str, str]:
    outlines = {}
    for name, item in snapshot.items():
        if keys := [key for key, shards in item.tensors.items() if shards.sharing is not Sharing.PER_RANK]:
            outlines[name] = xxhash.xxh3_64_hexdigest(encode(sorted(keys)))
    return outlines


def _is_sharded(offers: list[_Offer]) -> bool:
    """Whether some tensor is cut up, or ranks hold different tensors of an item, as ZeRO and pipelines do."""
    outlines = {pair for offer in offers for pair in offer.outlines.items()}
    return len(outlines) > len(dict(outlines)) or any(
        any(offsets) for offer in offers for cut in offer.wrapped.cuts for offsets, _ in cut
    )
