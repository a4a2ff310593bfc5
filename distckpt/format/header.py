"""The header of a safetensors file, made ahead of the data so that the file can be streamed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from distckpt.format.dtypes import DTYPES
from distckpt.format.index import Dims

RESERVED_NAME = "__metadata__"


class Slot(NamedTuple):
    """A tensor's place in a file. `offsets` locate it within the whole tensor."""

    name: str
    dtype: str
    sizes: Dims
    offsets: Dims

    @property
    def size(self) -> int:
        return math.prod(self.sizes) * DTYPES[self.dtype].itemsize


def widest_first(slot: Slot) -> int:
    """A sort key that leaves every tensor aligned, since safetensors allows no padding between them."""
    return -DTYPES[slot.dtype].itemsize


def header(slots: Iterable[Slot], *, sharding: bool, metadata: Mapping[str, str] | None = None) -> bytes:
    """With `sharding`, it carries the offsets that DCP's HuggingFaceStorageReader looks for."""
    notes = {"format": "pt", **(metadata or {})}
    table: dict[str, Any] = {RESERVED_NAME: notes}
    offsets = {}
    position = 0
    for slot in slots:
        itemsize, code = DTYPES[slot.dtype]
        span = position, (position := position + slot.size)
        shape = slot.sizes if code else (*slot.sizes, itemsize)
        table[slot.name] = {"dtype": code or "U8", "shape": shape, "data_offsets": span}
        offsets[slot.name] = {"saved_offsets": slot.offsets if code else (*slot.offsets, 0)}
    if sharding:
        notes |= {"DCP_VERSION": "1.0", "DCP_SHARDING_INFO": msgspec.json.encode(offsets).decode()}
    text = msgspec.json.encode(table)
    text += b" " * (-len(text) % 16 ^ 8)  # with the length in front, the data starts on a multiple of 16
    return len(text).to_bytes(8, "little") + text
