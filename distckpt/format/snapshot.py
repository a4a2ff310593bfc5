"""State in flat form: what `distckpt.state` hands to a save, and is handed by a load."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import torch

from distckpt.format.index import Dims, Sharing, Tree


class Piece(NamedTuple):
    """A box of a tensor: `data` holds its elements from `offsets` on.

    `data` is a plain, dense tensor in any memory layout, on the CPU or on a device that other threads
    may copy from. It is the live memory, not a copy, wherever that is possible.
    """

    offsets: Dims
    data: torch.Tensor


class Shards(msgspec.Struct, frozen=True):
    """A tensor's pieces on this rank, from capture to file. Unless it is WRAPPED, one piece is all of it."""

    dtype: torch.dtype
    shape: Dims
    pieces: Sequence[Piece]
    sharing: Sharing
    group: int = 0
    """For WRAPPED: the lowest global rank among those that the wrapper spreads this tensor over.

    Two pipeline stages may use one key for different tensors, and this keeps them apart.
    """
    frozen: bool = False
    """A hint that it will not change, so that it is filed apart from tensors that will."""
    spread: bool = False
    """Whether only the ranks together hold it, even if this rank has all or none of it."""
    fetch: Callable[[], torch.Tensor] | None = None
    """In place of pieces, for a tensor that is gathered only while it is written: gives all of it."""
    trusted: bool = False
    """The user's word that its replicas are equal: they are not compared, and the first is saved."""
    copied: bool = False
    """Whether its pieces are host copies made for this save, which training cannot change."""
    stream: Callable[[], Iterable[memoryview]] | None = None
    """Beside `fetch`: the same bytes in bounded memory. Each buffer is valid until the next is asked for."""


class Field(NamedTuple):
    """One value of an item. Its tree names tensors by their keys, and several trees may name one."""

    tree: Tree
    sharing: Sharing


@dataclass(frozen=True, slots=True)
class ItemSnapshot:
    """One item on one rank. The ranks' fields and tensors are united key by key."""

    kind: str
    fields: dict[str, Field] = field(default_factory=dict)
    tensors: dict[str, Shards] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    """Text about the item that is no part of its state, such as a model's config. The lowest rank's wins."""


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: Dims


@dataclass(slots=True)
class SavedItem:
    """One item of a checkpoint as one rank sees it: all that is shared, and one copy of what is not."""

    kind: str
    fields: dict[str, Tree]
    tensors: dict[str, TensorSpec]
    notes: dict[str, str]
    rank: int
    """The saving rank whose copies these are."""
    world_size: int
    """How many ranks saved it."""


Targets = dict[str, list[Piece]]
"""Where each saved tensor, by key, is to be read to. Pieces may overlap, and may have another dtype."""
