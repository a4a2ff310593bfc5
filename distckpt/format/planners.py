"""Our flat tensors in the form that DCP's planners take."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from distckpt.format.index import Dims
from distckpt.format.snapshot import Piece


def chunk(offsets: Dims, sizes: Dims) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


@dataclass(slots=True)
class Pieces:
    """A tensor's pieces on this rank, speaking DCP's protocol for sharded tensors."""

    dtype: torch.dtype
    shape: Dims
    pieces: list[Piece]
    frozen: bool = False

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [chunk(offsets, data.shape) for offsets, data in self.pieces]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        return self.pieces[index.index or 0].data

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
        properties, size = TensorProperties(self.dtype), torch.Size(self.shape)
        return [
            WriteItem(
                MetadataIndex(fqn, box.offsets, number),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(box, properties, size),
            )
            for number, box in enumerate(self.__create_chunk_list__())
        ]


class Deferred(Pieces):
    """A whole tensor that exists only while it is being written."""

    def __init__(
        self, dtype: torch.dtype, shape: Dims, produce: Callable[[], torch.Tensor], frozen: bool
    ) -> None:
        super().__init__(dtype, shape, [], frozen)
        self.produce = produce

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [chunk((0,) * len(self.shape), self.shape)]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        return self.produce()


class PiecesSavePlanner(DefaultSavePlanner):
    def __init__(self, tensors: Mapping[str, Pieces]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.set_up_planner(dict(tensors))

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self.state_dict[index.fqn].__get_tensor_shard__(index)


class PiecesLoadPlanner(DefaultLoadPlanner):
    def __init__(self, tensors: Mapping[str, Pieces], metadata: Metadata) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        # Not through set_up_planner, whose search for meta tensors drops what it does not know.
        self.state_dict, self.metadata = dict(tensors), metadata

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        tensor: torch.Tensor = self.state_dict[index.fqn].__get_tensor_shard__(index)
        return tensor
