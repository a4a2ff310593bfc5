"""XLA tensors, to the host for a save and back for a load. Import this only once torch_xla is imported.

Only the user's thread may touch an XLA tensor, so the pipelines see host copies. torch_xla's DCP planners
say which boxes of an SPMD tensor this host holds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import torch
import torch_xla.core.xla_model as xm
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    Metadata,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import TensorProperties
from torch_xla.distributed import spmd
from torch_xla.experimental.distributed_checkpoint import SPMDLoadPlanner, SPMDSavePlanner

from distckpt.format.index import Dims, Sharing
from distckpt.format.snapshot import ItemSnapshot, Piece, SavedItem, Shards, Targets
from distckpt.runtime import xla_native as native
from distckpt.state.adapter import Adapter, Restore

_BATCH_BYTES = 256 << 20  # a transfer holds its tensors twice for a moment

Key = TypeVar("Key")


class OnHost(Adapter):
    """Any adapter, with its XLA tensors replaced by host tensors."""

    def __init__(self, inner: Adapter) -> None:
        self._inner = inner
        self.handles_resize = inner.handles_resize

    def capture(self) -> ItemSnapshot:
        snapshot = self._inner.capture()
        to_host(snapshot.tensors)
        return snapshot

    def prepare(self, saved: SavedItem) -> Restore:
        restore = self._inner.prepare(saved)
        targets, upload = _stage(restore.targets)

        def apply() -> None:
            upload()
            restore.apply()

        return replace(restore, targets=targets, apply=apply)

    def busy(self) -> str | None:
        return self._inner.busy()


def empty_like(parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A tensor to load into that is spread over the devices as `parameter` is."""
    target = torch.empty(parameter.shape, dtype=dtype).to(parameter.device)
    native.copy_sharding(_plain(parameter), target)
    return target


def to_host(tensors: dict[str, Shards]) -> None:
    """Replace every piece on XLA by a host copy, or by copies of this host's shards of it."""
    live = _on_xla({key: shards.pieces for key, shards in tensors.items()})
    boxes = download(live)
    for key in {key for key, _ in live}:
        shards = tensors[key]
        if any(_is_split(piece.data) for piece in shards.pieces):
            shards.sharing = Sharing.WRAPPED
        shards.pieces = _substitute(key, shards.pieces, boxes)


def download(tensors: Mapping[Key, torch.Tensor]) -> dict[Key, list[Piece]]:
    """The boxes that this host holds of each tensor, each once."""
    if tensors:
        native.compute([_plain(tensor) for tensor in tensors.values()])
    boxes: dict[Key, dict[Dims, Piece]] = {key: {} for key in tensors}
    for batch in _batches(tensors):
        planner = SPMDSavePlanner()
        planner.set_up_planner(native.download(_numbered(batch, tensors)), is_coordinator=True)
        for item in planner.create_local_plan().items:
            key = batch[int(item.index.fqn)]
            box = Piece(tuple(item.tensor_data.chunk.offsets), planner.resolve_data(item).detach())
            if box.data.numel() or not tensors[key].numel():  # a small tensor leaves some devices empty
                boxes[key][box.offsets] = box
    return {key: list(found.values()) for key, found in boxes.items()}


def upload(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Fill whole XLA tensors in place, each from its host tensor."""
    for batch in _batches({index: live for index, (live, _) in enumerate(pairs)}):
        lives = [_plain(pairs[index][0]) for index in batch]
        copies = xm.send_cpu_data_to_device([pairs[index][1] for index in batch], lives[0].device)
        with torch.no_grad():
            for live, copy in zip(lives, copies, strict=True):
                live.copy_(copy)
        native.compute(lives)


def _stage(targets: Targets) -> tuple[Targets, Callable[[], None]]:
    """Host tensors to read into, and the call that takes them to the device."""
    live = _on_xla(targets)
    split = [key for key, tensor in live.items() if _is_split(tensor)]
    boxes: dict[tuple[str, int], list[Piece]] = {key: [] for key in live}
    pairs = []
    for key in live.keys() - split:
        boxes[key].append(Piece((0,) * live[key].dim(), torch.empty(live[key].shape, dtype=live[key].dtype)))
    pairs = [(tensor, boxes[key][0].data) for key, tensor in live.items() if boxes[key]]

    planner, numbered = SPMDLoadPlanner(), _numbered(split, live)
    if split:
        native.compute(list(numbered.values()))
    planner.set_up_planner(numbered, _as_if_whole(numbered), is_coordinator=True)
    planned = (item for item in planner.create_local_plan().items if item.lengths.numel())
    reads = [(item, planner.resolve_tensor(item)) for item in planned]
    for item, buffer in reads:
        boxes[split[int(item.dest_index.fqn)]].append(Piece(tuple(item.storage_offsets), buffer))

    def finish() -> None:
        upload(pairs)
        for item, buffer in reads:
            planner.commit_tensor(item, buffer)

    return {key: _substitute(key, pieces, boxes) for key, pieces in targets.items()}, finish


def _as_if_whole(tensors: dict[str, torch.Tensor]) -> Metadata:
    """With one saved chunk per tensor, the planner asks for exactly the local shards."""
    return Metadata(
        {
            name: TensorStorageMetadata(
                TensorProperties(dtype=tensor.dtype),
                tensor.shape,
                [ChunkStorageMetadata(torch.Size([0] * tensor.dim()), tensor.shape)],
            )
            for name, tensor in tensors.items()
        }
    )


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


def _numbered(keys: list[Key], tensors: Mapping[Key, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {str(number): _plain(tensors[key]) for number, key in enumerate(keys)}


def _batches(tensors: Mapping[Key, torch.Tensor]) -> Iterator[list[Key]]:
    batch: list[Key] = []
    size = 0
    for key, tensor in tensors.items():
        if batch and (size >= _BATCH_BYTES or tensor.device != tensors[batch[0]].device):
            yield batch
            batch, size = [], 0
        batch.append(key)
        size += tensor.numel() * tensor.element_size()
    if batch:
        yield batch


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.global_tensor if isinstance(tensor, spmd.XLAShardedTensor) else tensor


def _is_split(tensor: torch.Tensor) -> bool:
    if tensor.device.type != "xla":
        return False
    wrapped = spmd.wrap_if_sharded(_plain(tensor))
    return isinstance(wrapped, spmd.XLAShardedTensor) and wrapped.sharding_type != spmd.ShardingType.REPLICATED
