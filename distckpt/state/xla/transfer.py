"""Batched copies between XLA devices and the host. torch_xla's DCP planners find the SPMD shards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
import torch_xla.core.xla_model as xm
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch_xla.distributed import spmd
from torch_xla.experimental.distributed_checkpoint import SPMDLoadPlanner, SPMDSavePlanner

from distckpt.format.index import Dims
from distckpt.format.snapshot import Piece
from distckpt.process import xla_private as native
from distckpt.process.xla_private import plain

_BATCH_BYTES = 256 << 20  # a transfer holds its tensors twice for a moment

Key = TypeVar("Key")


def download(tensors: Mapping[Key, torch.Tensor]) -> dict[Key, list[Piece]]:
    """The boxes that this host holds of each tensor, each once."""
    if tensors:
        native.compute([plain(tensor) for tensor in tensors.values()])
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


def download_whole(tensors: Mapping[Key, torch.Tensor]) -> dict[Key, torch.Tensor]:
    """Host copies of tensors that are not split over devices."""
    return {key: box.data for key, (box,) in download(tensors).items()}


def upload(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Fill whole XLA tensors in place, each from its host tensor."""
    for batch in _batches({index: live for index, (live, _) in enumerate(pairs)}):
        lives = [plain(pairs[index][0]) for index in batch]
        copies = xm.send_cpu_data_to_device([pairs[index][1] for index in batch], lives[0].device)
        with torch.no_grad():
            for live, copy in zip(lives, copies, strict=True):
                live.copy_(copy)
        native.compute(lives)


def stage(tensors: Mapping[Key, torch.Tensor]) -> tuple[dict[Key, list[Piece]], Callable[[], None]]:
    """Host boxes to read each tensor into, and the call that then takes them to the device."""
    boxes: dict[Key, list[Piece]] = {key: [] for key in tensors}
    split, pairs = [], []
    for key, tensor in tensors.items():
        if is_split(tensor):
            split.append(key)
        else:
            pairs.append((tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")))
            boxes[key].append(Piece((0,) * tensor.dim(), pairs[-1][1]))

    planner, numbered = SPMDLoadPlanner(), _numbered(split, tensors)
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

    return boxes, finish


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


def _numbered(keys: list[Key], tensors: Mapping[Key, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {str(number): plain(tensors[key]) for number, key in enumerate(keys)}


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


def is_split(tensor: torch.Tensor) -> bool:
    if tensor.device.type != "xla":
        return False
    wrapped = spmd.wrap_if_sharded(plain(tensor))
    return (
        isinstance(wrapped, spmd.XLAShardedTensor) and wrapped.sharding_type != spmd.ShardingType.REPLICATED
    )
