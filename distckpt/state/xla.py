"""XLA tensors, to the host for a save and back for a load. Import this only once torch_xla is imported.

Only the user's thread may touch an XLA tensor, so the pipelines see host copies.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from distckpt.format.index import Sharing
from distckpt.format.snapshot import ItemSnapshot, Piece, SavedItem, Shards
from distckpt.runtime import xla_native as native
from distckpt.state import xla_tiling
from distckpt.state import xla_transfer as transfer
from distckpt.state.adapter import Adapter, Context, Restore


class OnHost(Adapter):
    """Any adapter, with its XLA tensors replaced by host tensors."""

    def __init__(self, inner: Adapter) -> None:
        self._inner = inner
        self.handles_resize = inner.handles_resize

    def capture(self) -> ItemSnapshot:
        snapshot = self._inner.capture()
        live = _on_xla({key: shards.pieces for key, shards in snapshot.tensors.items()})
        to_host(snapshot.tensors)
        snapshot.notes.update(xla_tiling.note_on({key: tensor for (key, _), tensor in live.items()}))
        return snapshot

    def prepare(self, saved: SavedItem) -> Restore:
        restore = self._inner.prepare(saved)
        live = _on_xla(restore.targets)
        boxes, upload = transfer.stage(live)
        targets = {key: _substitute(key, pieces, boxes) for key, pieces in restore.targets.items()}

        def apply() -> None:
            upload()
            xla_tiling.restore(saved.notes, [(key, tensor) for (key, _), tensor in live.items()])
            restore.apply()

        return replace(restore, targets=targets, apply=apply)

    def busy(self) -> str | None:
        return self._inner.busy()


def claim(name: str, obj: Any, context: Context, modules: dict[str, torch.nn.Module]) -> Adapter | None:
    """The adapter of a module under XlaFullyShardedDataParallel, or of its optimizer."""
    if "torch_xla.distributed.fsdp" not in sys.modules:
        return None
    from distckpt.state import xla_fsdp

    return xla_fsdp.claim(name, obj, context, modules)


def empty_like(parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A tensor to load into that is spread over the devices as `parameter` is."""
    target = torch.empty(parameter.shape, dtype=dtype).to(parameter.device)
    native.copy_sharding(transfer.plain(parameter), target)
    return target


def to_host(tensors: dict[str, Shards]) -> None:
    """Replace every piece on XLA by a host copy, or by copies of this host's shards of it."""
    live = _on_xla({key: shards.pieces for key, shards in tensors.items()})
    boxes = transfer.download(live)
    for key in {key for key, _ in live}:
        shards = tensors[key]
        if any(transfer.is_split(piece.data) for piece in shards.pieces):
            shards.sharing = Sharing.WRAPPED
        shards.pieces = _substitute(key, shards.pieces, boxes)


def _on_xla(pieces: Mapping[str, list[Piece]]) -> dict[tuple[str, int], torch.Tensor]:
    return {
        (key, index): piece.data
        for key, listed in pieces.items()
        for index, piece in enumerate(listed)
        if piece.data.device.type == "xla"
    }


def _substitute(key: str, pieces: list[Piece], boxes: Mapping[tuple[str, int], list[Piece]]) -> list[Piece]:
    result = []
    for index, piece in enumerate(pieces):
        if (key, index) not in boxes:
            result.append(piece)
        for box in boxes.get((key, index), ()):
            offsets = tuple(outer + inner for outer, inner in zip(piece.offsets, box.offsets, strict=True))
            result.append(Piece(offsets, box.data))
    return result
