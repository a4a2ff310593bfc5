"""The index: which values and tensors a checkpoint holds, whose they are, and who wrote each piece."""

import enum
import math
from collections.abc import Iterable, Sequence
from itertools import chain, compress, product
from typing import Annotated, Any, TypeVar

import msgspec
import xxhash
from msgspec import Meta

from distckpt.format.manifest import Count, Version, stays_inside

MOST_DIMENSIONS = 64
MOST_CUT_DIMENSIONS = 6
MOST_CORNERS = 2**24
"""Over all layouts, pieces times 2 ** cut dimensions: the work of checking that they fit together."""

NEEDS_VERSION_2 = {"needs": "2"}
"""An adapter adds this to the notes of an item that a reader of format version 1 would get wrong."""

Tree = Any
"""A value as typed JSON; see `distckpt.format.values`."""

Dims = tuple[Count, ...]


class Sharing(str, enum.Enum):
    """How the ranks' copies of one key relate."""

    WRAPPED = "wrapped"
    """Sharded or replicated by a wrapper: pieces at the same offsets are equal."""

    COMPARED = "compared"
    """Stored once if all ranks that have it agree, else per rank."""

    BUFFER = "buffer"
    """Like COMPARED, but on a new number of ranks everyone takes rank 0's."""

    PER_RANK = "per-rank"
    """Belongs to its rank even where the copies are equal."""


class Box(msgspec.Struct, frozen=True, array_like=True, gc=False):
    offsets: Dims
    sizes: Dims
    writer: Count


class Layout(msgspec.Struct, frozen=True):
    """How a tensor is cut up. Most tensors of a model share a few layouts, so they are listed once."""

    shape: Annotated[Dims, Meta(max_length=MOST_DIMENSIONS)]
    boxes: tuple[Box, ...]


class StoredTensor(msgspec.Struct, frozen=True, omit_defaults=True):
    dtype: str
    layout: Count
    sharing: Sharing = Sharing.WRAPPED
    ranks: list[int] | None = None
    """Whose copy it is; None if it is the only one and belongs to all."""
    name: str | None = None
    """Its name in the item's per-rank folder; None if it is in the item's own folder under its key."""
    cuts: list[int] | None = None
    """Only for replicas that differed: for each of `ranks`, the `cut_number` of the boxes that it held."""


class StoredValue(msgspec.Struct, frozen=True, omit_defaults=True):
    tree: Tree
    sharing: Sharing = Sharing.WRAPPED
    ranks: list[int] | None = None


Copy = TypeVar("Copy", StoredTensor, StoredValue)


class Item(msgspec.Struct):
    """Each key has its distinct copies, the lowest rank's first."""

    kind: str
    notes: dict[str, str]
    fields: dict[str, Annotated[list[StoredValue], Meta(min_length=1)]]
    tensors: dict[str, Annotated[list[StoredTensor], Meta(min_length=1)]]

    @property
    def per_rank(self) -> bool:
        """Whether it is tied to the number of ranks that saved it."""
        copies: Iterable[StoredValue | StoredTensor] = chain(*self.fields.values(), *self.tensors.values())
        return any(copy.ranks is not None and copy.sharing is not Sharing.BUFFER for copy in copies)

    @property
    def differing_replicas(self) -> list[str]:
        """The tensors that a wrapper should have kept equal, and that were saved once for each value."""
        return [key for key, copies in self.tensors.items() if copies[0].cuts is not None]


class Index(msgspec.Struct):
    layouts: list[Layout]
    items: dict[str, Item]

    @property
    def format_version(self) -> Version:
        return 2 if any(NEEDS_VERSION_2.items() <= item.notes.items() for item in self.items.values()) else 1


def copy_for(copies: list[Copy], rank: int) -> Copy:
    """A rank's own copy of a key, or else the first."""
    if len(copies) > 1:
        for copy in copies:
            if rank in (copy.ranks or ()):
                return copy
    return copies[0]


def cut_number(boxes: Iterable[tuple[Sequence[int], Sequence[int]]]) -> int:
    """A hash of a set of boxes, each given by its offsets and sizes."""
    return xxhash.xxh32_intdigest(msgspec.json.encode(sorted({(*at, *sizes) for at, sizes in boxes})))


def address(item: str, key: str, name: str | None) -> str:
    """Where a copy is: its folder, a colon, and its name in that folder's files."""
    return f"{item}:{key}" if name is None else f"{item}/per-rank:{name}"


def beyond_limits(index: Index) -> str | None:
    """Why a reader would refuse this index whatever the files hold, if so. The writer asks too."""
    for name in index.items:
        if "/" in name or not stays_inside(name):
            return f"the item name {name[:200]!r} is not that of a folder"
    corners = sum(
        len(each.boxes) << len(cut_dimensions(each.shape, each.boxes) or ()) for each in index.layouts
    )
    if corners > MOST_CORNERS:
        return f"the pieces of its tensors have {corners} corners, and the limit is {MOST_CORNERS}"
    for number, layout in enumerate(index.layouts):
        if len(layout.shape) > MOST_DIMENSIONS:
            return f"{_one_with_layout(index, number)} has more than {MOST_DIMENSIONS} dimensions"
        if math.prod(size or 1 for size in layout.shape) >= 2**58:
            return f"{_one_with_layout(index, number)} has the shape {layout.shape}, too large even if empty"
        if not tiles(layout.shape, layout.boxes):
            return (
                f"the pieces of {_one_with_layout(index, number)} do not add up to its shape {layout.shape}"
            )
    return None


def _one_with_layout(index: Index, number: int) -> str:
    for name, item in index.items.items():
        for key, copies in item.tensors.items():
            if any(copy.layout == number for copy in copies):
                return repr(f"{name}/{key}"[:200])
    return "a tensor"


def tiles(shape: Dims, boxes: Sequence[Box]) -> bool:
    """Whether the boxes cover every element exactly once.

    A box is a signed sum of the orthants at its corners, so the boxes add up to the whole exactly when
    their corners do. That takes linear time, where comparing them in pairs would not.
    """
    cut = cut_dimensions(shape, boxes)
    if cut is None or any(box.sizes[dim] == 0 for box in boxes for dim in cut):
        return False
    odd = [sum(far) % 2 == 1 for far in product((0, 1), repeat=len(cut))]
    even = [not each for each in odd]
    added: list[Dims] = []
    taken: list[Dims] = []
    whole = Box((0,) * len(shape), shape, 0)
    for box in (whole, *boxes):
        corners = list(product(*((box.offsets[dim], box.offsets[dim] + box.sizes[dim]) for dim in cut)))
        added += compress(corners, odd if box is whole else even)
        taken += compress(corners, even if box is whole else odd)
    return sorted(added) == sorted(taken)


def cut_dimensions(shape: Dims, boxes: Sequence[Box]) -> list[int] | None:
    """The dimensions that some box does not span. None if they are too many, or the boxes do not fit."""
    if not boxes or any(len(box.offsets) != len(shape) or len(box.sizes) != len(shape) for box in boxes):
        return None
    cut = [
        dim for dim, size in enumerate(shape) if any(b.offsets[dim] or b.sizes[dim] != size for b in boxes)
    ]
    return cut if len(cut) <= MOST_CUT_DIMENSIONS else None
