"""A rank's side of the plan: telling rank 0 what it holds, and picking out what it was told to own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import msgspec
import torch
import xxhash
from msgspec.msgpack import encode

from distckpt.errors import UnsupportedValueError
from distckpt.format.dtypes import DTYPES, dtype_name
from distckpt.format.index import Dims, Sharing, address
from distckpt.format.memory import stream
from distckpt.format.placement import Bounds, Duty, Holding, Inventory, ItemValues
from distckpt.format.planners import Pieces
from distckpt.format.snapshot import ItemSnapshot, Piece, Shards

Tensors = dict[str, dict[str, Shards]]
"""By item and key."""


def split(snapshot: Mapping[str, ItemSnapshot]) -> tuple[Tensors, Tensors]:
    """The tensors that a wrapper vouches for, and those whose content must be compared."""
    wrapped: Tensors = {name: {} for name in snapshot}
    compared: Tensors = {name: {} for name in snapshot}
    for name, item in snapshot.items():
        for key, shards in item.tensors.items():
            (wrapped if shards.sharing is Sharing.WRAPPED else compared)[name][key] = shards
    return wrapped, compared


def content_digest(shards: Shards, progress: Callable[[], None]) -> str:
    digest = xxhash.xxh3_128()
    for offsets, data in shards.pieces:
        digest.update(encode(offsets))
        for buffer in stream(data):
            digest.update(buffer)
            progress()
    return digest.hexdigest()


def inventory(tensors: Tensors, digest: Callable[[Shards], str] | None = None) -> Inventory:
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


def values(snapshot: Mapping[str, ItemSnapshot]) -> dict[str, bytes]:
    as_json = msgspec.json.encode
    return {
        name: encode(
            ItemValues(
                item.kind, item.notes, {key: (as_json(f.tree), f.sharing) for key, f in item.fields.items()}
            )
        )
        for name, item in snapshot.items()
    }


def owned(tensors: Tensors, duties: Iterable[Duty]) -> dict[str, Pieces]:
    """This rank's pieces by their addresses: the flat dict that DCP is given."""
    flat: dict[str, Pieces] = {}
    for duty in duties:
        for key, name in duty.names():
            shards = tensors[duty.item][key]
            if (where := address(duty.item, key, name)) not in flat:
                flat[where] = Pieces(shards.dtype, tuple(shards.shape), [], shards.frozen)
            flat[where].pieces.append(_piece_at(shards, duty.offsets))
    return flat


def _piece_at(shards: Shards, offsets: Dims) -> Piece:
    if 0 in shards.shape:
        return Piece(offsets, torch.empty(shards.shape, dtype=shards.dtype, device="cpu"))
    return next(piece for piece in shards.pieces if tuple(piece.offsets) == offsets and piece.data.numel())
