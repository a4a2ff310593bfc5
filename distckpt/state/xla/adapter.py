"""XLA tensors, to the host for a save and back for a load.

Only the user's thread may touch an XLA tensor, so the pipelines see host copies.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import torch

from distckpt.format.index import Sharing
from distckpt.format.snapshot import ItemSnapshot, Piece, SavedItem, Shards
from distckpt.state.adapter import Adapter, Context, Restore, Wrapping
from distckpt.state.models import Models
from distckpt.state.xla import tiling, transfer


class OnHost(Wrapping):
    """Any adapter, with its XLA tensors replaced by host tensors."""

    def capture(self) -> ItemSnapshot:
        snapshot = self.inner.capture()
        live = _on_xla({key: shards.pieces for key, shards in snapshot.tensors.items()})
        snapshot.notes.update(tiling.note_on({key: tensor for (key, _), tensor in live.items()}))
        return replace(snapshot, tensors=to_host(snapshot.tensors))

    def prepare(self, saved: SavedItem) -> Restore:
        restore = self.inner.prepare(saved)
        live = _on_xla(restore.targets)
        boxes, upload = transfer.stage(live)
        targets = {key: _substitute(key, pieces, boxes) for key, pieces in restore.targets.items()}

        def apply() -> None:
            upload()
            tiling.restore(saved.notes, [(key, tensor) for (key, _), tensor in live.items()])
            restore.apply()

        return replace(restore, targets=targets, apply=apply)


def claim(name: str, obj: Any, context: Context, models: Models) -> Adapter | None:
    """The adapter of a module under XlaFullyShardedDataParallel, or of its optimizer."""
    if "torch_xla.distributed.fsdp" not in sys.modules:
        return None
    from distckpt.state.xla import fsdp

    return fsdp.claim(name, obj, context, models.modules)


def unwrap(obj: Any) -> Any:
    return obj


def wrap(obj: Any, adapter: Adapter) -> Adapter:
    return OnHost(adapter)


def to_host(tensors: Mapping[str, Shards]) -> dict[str, Shards]:
    """The same, with every piece on XLA replaced by a host copy, or by copies of this host's shards of it."""
    live = _on_xla({key: shards.pieces for key, shards in tensors.items()})
    boxes, result = transfer.download(live), dict(tensors)
    for key in {key for key, _ in live}:
        shards = tensors[key]
        split = any(transfer.is_split(piece.data) for piece in shards.pieces)
        result[key] = msgspec.structs.replace(
            shards,
            pieces=_substitute(key, shards.pieces, boxes),
            sharing=Sharing.WRAPPED if split else shards.sharing,
            copied=all((key, index) in live for index in range(len(shards.pieces))),
        )
    return result


def _on_xla(pieces: Mapping[str, Sequence[Piece]]) -> dict[tuple[str, int], torch.Tensor]:
    return {
        (key, index): piece.data
        for key, listed in pieces.items()
        for index, piece in enumerate(listed)
        if piece.data.device.type == "xla"
    }


def _substitute(
    key: str, pieces: Sequence[Piece], boxes: Mapping[tuple[str, int], list[Piece]]
) -> list[Piece]:
    result = []
    for index, piece in enumerate(pieces):
        if (key, index) not in boxes:
            result.append(piece)
        for box in boxes.get((key, index), ()):
            offsets = tuple(outer + inner for outer, inner in zip(piece.offsets, box.offsets, strict=True))
            result.append(Piece(offsets, box.data))
    return result
