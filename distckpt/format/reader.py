"""From data files straight into tensors, verified on the way. DCP works out which pieces overlap which."""

import math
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
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from distckpt.format.datafile import VerifiedFile, whole_blocks
from distckpt.format.index import Dims, Sharing, StoredTensor, address, copy_for
from distckpt.format.memory import Stretch, bytes_of, copy_into, is_flat, region, runs
from distckpt.format.snapshot import SavedItem, Targets, TensorSpec
from distckpt.format.stored import Location, StoredCheckpoint
from distckpt.process.threads import in_parallel


class _Read(NamedTuple):
    """The part of one saved piece that belongs in one live piece."""

    location: Location
    dtype: torch.dtype
    runs: list[Stretch]
    request: ReadItem
    target: torch.Tensor


class CheckpointReader(StorageReader):
    """Reads the tensors of the items that `item` was called for. To DCP their keys are "item/key"."""

    def __init__(self, stored: StoredCheckpoint, progress: Callable[[], None] = lambda: None) -> None:
        self.stored = stored
        self._progress = progress
        self.done = 0
        """About how many bytes it has read, for a progress line."""
        self._copies: dict[str, tuple[str, StoredTensor]] = {}
        self._layouts: dict[tuple[int, str], TensorStorageMetadata] = {}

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

    def take_first_replicas(self) -> None:
        """Where replicas differed, read the first one's tensors, whichever rank's item was asked for."""
        for name, item in self.stored.index.items.items():
            for key in item.differing_replicas:
                first = item.tensors[key][0]
                self._copies[f"{name}/{key}"] = address(name, key, first.name), first

    def fill(self, targets: Mapping[str, Targets]) -> None:
        """Read tensors, by item and key, into the given pieces."""
        wanted = []
        for name, item in targets.items():
            for key, pieces in item.items():
                pieces = [piece for piece in pieces if piece.data.numel()]
                live = [_chunk(offsets, data.shape) for offsets, data in pieces]
                for request in create_read_items_for_chunk_list(
                    key := f"{name}/{key}", self._saved(key), live
                ):
                    target = pieces[request.dest_index.index or 0].data
                    if target.shape != request.lengths:
                        target = region(target.detach(), request.dest_offsets, request.lengths)
                    wanted.append((request, target))
        self._read(wanted)

    def _saved(self, key: str) -> TensorStorageMetadata:
        _, copy = self._copies[key]
        if (copy.layout, copy.dtype) not in self._layouts:
            layout = self.stored.index.layouts[copy.layout]
            chunks = [_chunk(box.offsets, box.sizes) for box in layout.boxes]
            self._layouts[copy.layout, copy.dtype] = TensorStorageMetadata(
                TensorProperties(getattr(torch, copy.dtype)), torch.Size(layout.shape), chunks
            )
        return self._layouts[copy.layout, copy.dtype]

    def _read(self, wanted: Iterable[tuple[ReadItem, torch.Tensor]]) -> None:
        by_file: dict[str, list[_Read]] = defaultdict(list)
        for request, target in wanted:
            where, copy = self._copies[request.storage_index.fqn]
            dtype = getattr(torch, copy.dtype)
            box = self.stored.index.layouts[copy.layout].boxes[request.storage_index.index or 0]
            location = self.stored.locate(where, box, dtype.itemsize)
            parts = runs(box.sizes, tuple(request.storage_offsets), tuple(request.lengths), dtype.itemsize)
            by_file[location.file.path].append(_Read(location, dtype, list(parts), request, target))
        sizes = {path: sum(read.location.extent.size for read in reads) for path, reads in by_file.items()}
        largest_first = [by_file[path] for path in sorted(sizes, key=lambda path: -sizes[path])]
        in_parallel(self._read_file, largest_first, self.stored.source.threads_for(sum(sizes.values())))

    def _read_file(self, reads: list[_Read], check: Callable[[], None]) -> None:
        def progress() -> None:
            check()
            self._progress()

        reads.sort(key=lambda read: (read.location.position, tuple(read.request.storage_offsets)))
        spans = [
            whole_blocks(extent, position, run.first * size, (run.first + math.prod(run.shape)) * size)
            for (_, extent, position), dtype, parts, *_ in reads
            for size in [dtype.itemsize]
            for run in parts
        ]
        # Inference mode may write to parameters and to inference tensors alike.
        with self.stored.open(reads[0].location.file, spans, progress) as file, torch.inference_mode():
            for read in reads:
                for run in read.runs:
                    _read_run(file, read, run, read.target)
                    self.done += math.prod(run.shape) * read.dtype.itemsize

    # What follows lets `dcp.load` drive it.

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata({key: self._saved(key) for key in self._copies})

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        self._read(wanted := [(request, planner.resolve_tensor(request)) for request in plan.items])
        for request, target in wanted:
            planner.commit_tensor(request, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def reset(self, checkpoint_id: object = None) -> None:
        """A reader is bound to its checkpoint."""

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        """All ranks read alike."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False


def _chunk(offsets: Dims, sizes: Dims) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


def _read_run(file: VerifiedFile, read: _Read, run: Stretch, wanted: torch.Tensor) -> None:
    _, extent, position = read.location
    target = wanted if len(read.runs) == 1 and len(run.target) <= 1 else wanted[run.target]
    start = run.first * read.dtype.itemsize
    if run.wanted is None and target.dtype == read.dtype and is_flat(target):
        file.read_into(extent, position, start, bytes_of(target))
        return
    slab = torch.empty(run.shape, dtype=read.dtype, device="cpu")
    file.read_into(extent, position, start, bytes_of(slab))
    copy_into(target, slab if run.wanted is None else slab[run.wanted])
