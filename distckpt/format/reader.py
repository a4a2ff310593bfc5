"""The DCP storage reader: from data files straight into tensors, verified on the way."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from distckpt.format.blocks import VerifiedFile, whole_blocks
from distckpt.format.index import Sharing, StoredTensor, address, copy_for
from distckpt.format.memory import Run, bytes_of, is_flat, runs, synchronize
from distckpt.format.planners import Pieces, PiecesLoadPlanner, chunk
from distckpt.format.snapshot import SavedItem, Targets, TensorSpec
from distckpt.format.stored import Location, StoredCheckpoint
from distckpt.runtime.threads import in_parallel


class _Read(NamedTuple):
    location: Location
    dtype: torch.dtype
    runs: list[Run]
    request: ReadItem


class CheckpointReader(StorageReader):
    """Offers DCP the tensors of the items that `item` was called for, as "item/key"."""

    def __init__(self, stored: StoredCheckpoint, progress: Callable[[], None] = lambda: None) -> None:
        self.stored = stored
        self._progress = progress
        self._copies: dict[str, tuple[str, StoredTensor]] = {}
        self._chunks: dict[int, list[ChunkStorageMetadata]] = {}

    def item(self, name: str, rank: int = 0) -> SavedItem:
        """An item as one of the ranks that saved it would see it."""
        index = self.stored.index
        item = index.items[name]
        fields, tensors = {}, {}
        for key, values in item.fields.items():
            value = copy_for(values, rank)
            if value.sharing is not Sharing.PER_RANK or rank in (value.ranks or ()):
                fields[key] = value.tree
        for key, copies in item.tensors.items():
            copy = copy_for(copies, rank)
            self._copies[f"{name}/{key}"] = address(name, key, copy.name), copy
            tensors[key] = TensorSpec(getattr(torch, copy.dtype), index.layouts[copy.layout].shape)
        return SavedItem(item.kind, fields, tensors, item.notes, rank, self.stored.manifest.world_size)

    def fill(self, targets: Mapping[str, Targets]) -> None:
        """Read tensors, by item and key, into the given pieces. DCP works out which overlap which."""
        flat = {
            f"{name}/{key}": Pieces(pieces[0].data.dtype, (), pieces)
            for name, wanted in targets.items()
            for key, all_pieces in wanted.items()
            if (pieces := [piece for piece in all_pieces if piece.data.numel()])
        }
        tensors = [piece.data for each in flat.values() for piece in each.pieces]
        planner = PiecesLoadPlanner(flat, self._metadata(flat))
        synchronize(tensors)
        self.read_data(planner.create_local_plan(), planner).wait()
        synchronize(tensors)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata(self._copies)

    def _metadata(self, keys: Iterable[str]) -> Metadata:
        metadata = Metadata({})
        for key in keys:
            copy = self._copies[key][1]
            layout = self.stored.index.layouts[copy.layout]
            if copy.layout not in self._chunks:
                self._chunks[copy.layout] = [chunk(box.offsets, box.sizes) for box in layout.boxes]
            metadata.state_dict_metadata[key] = TensorStorageMetadata(
                TensorProperties(getattr(torch, copy.dtype)),
                torch.Size(layout.shape),
                self._chunks[copy.layout],
            )
        return metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        by_file: dict[str, list[_Read]] = defaultdict(list)
        for request in plan.items:
            where, copy = self._copies[request.storage_index.fqn]
            dtype = getattr(torch, copy.dtype)
            box = self.stored.index.layouts[copy.layout].boxes[request.storage_index.index or 0]
            location = self.stored.locate(where, box, dtype.itemsize)
            parts = runs(box.sizes, tuple(request.storage_offsets), tuple(request.lengths), dtype.itemsize)
            by_file[location.file.path].append(_Read(location, dtype, list(parts), request))
        largest_first = sorted(
            by_file.values(), key=lambda reads: -sum(r.location.extent.size for r in reads)
        )
        in_parallel(
            lambda reads, check: self._read_file(reads, planner, check),
            largest_first,
            self.stored.source.threads_for(
                sum(r.location.extent.size for reads in largest_first for r in reads)
            ),
        )
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read_file(self, reads: list[_Read], planner: LoadPlanner, check: Callable[[], None]) -> None:
        def progress() -> None:
            check()
            self._progress()

        reads.sort(key=lambda read: (read.location.position, tuple(read.request.storage_offsets)))
        spans = [
            whole_blocks(extent, position, run.first * size, (run.first + math.prod(run.shape)) * size)
            for (_, extent, position), dtype, parts, _ in reads
            for size in [dtype.itemsize]
            for run in parts
        ]
        # Inference mode may write to parameters and to inference tensors alike.
        with self.stored.open(reads[0].location.file, spans, progress) as file, torch.inference_mode():
            for read in reads:
                target = planner.resolve_tensor(read.request)
                for run in read.runs:
                    _read_run(file, read, run, target)
                planner.commit_tensor(read.request, target)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """A reader is bound to its checkpoint."""

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """All ranks read alike."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


def _read_run(file: VerifiedFile, read: _Read, run: Run, region: torch.Tensor) -> None:
    _, extent, position = read.location
    target = region if len(read.runs) == 1 and len(run.target) <= 1 else region[run.target]
    start = run.first * read.dtype.itemsize
    if run.wanted is None and target.dtype == read.dtype and is_flat(target):
        file.read_into(extent, position, start, bytes_of(target))
        return
    slab = torch.empty(run.shape, dtype=read.dtype, device="cpu")
    file.read_into(extent, position, start, bytes_of(slab))
    target.copy_(slab if run.wanted is None else slab[run.wanted])
