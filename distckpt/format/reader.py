"""From data files straight into tensors, verified on the way. DCP works out which pieces overlap which."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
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
from distckpt.format.index import Box, Dims, Sharing, StoredTensor, address, copy_for
from distckpt.format.memory import Stretch, bytes_of, copy_into, is_flat, region, runs
from distckpt.format.pinned import Lane, borrowed, has_streams
from distckpt.format.snapshot import Piece, SavedItem, Targets, TensorSpec
from distckpt.format.stored import Location, StoredCheckpoint
from distckpt.process.threads import in_parallel
from distckpt.storage.base import Span


class _Overlap(NamedTuple):
    """The part of one saved piece that belongs in one live piece. Tensors that are cut alike share it."""

    box: Box
    dtype: torch.dtype
    start: Dims
    """Within the saved piece."""
    runs: list[Stretch]
    spans: list[Span]
    """What the runs need of the piece's bytes."""
    request: ReadItem


class _Read(NamedTuple):
    location: Location
    overlap: _Overlap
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
        self._overlaps: dict[tuple[object, ...], list[_Overlap]] = {}
        self._lanes: list[Lane] = []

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
        reads = []
        for name, item in targets.items():
            for key, pieces in item.items():
                key = f"{name}/{key}"
                for piece in pieces:
                    for overlap in self._overlaps_with(key, piece):
                        target, request = piece.data, overlap.request
                        if target.shape != request.lengths:
                            target = region(target.detach(), request.dest_offsets, request.lengths)
                        reads.append(self._locate(key, overlap, target))
        self._read(reads)

    def _overlaps_with(self, key: str, piece: Piece) -> list[_Overlap]:
        """DCP is asked once for each pair of a saved layout and a live box."""
        _, copy = self._copies[key]
        offsets, sizes = tuple(piece.offsets), piece.data.shape
        if (found := self._overlaps.get(alike := (copy.layout, copy.dtype, offsets, sizes))) is None:
            live = [] if 0 in sizes else [_chunk(offsets, sizes)]
            requests = create_read_items_for_chunk_list(key, self._saved(key), live)
            found = self._overlaps[alike] = [self._overlap(request) for request in requests]
        return found

    def _overlap(self, request: ReadItem) -> _Overlap:
        _, copy = self._copies[request.storage_index.fqn]
        dtype, start = getattr(torch, copy.dtype), tuple(request.storage_offsets)
        box = self.stored.index.layouts[copy.layout].boxes[request.storage_index.index or 0]
        parts = list(runs(box.sizes, start, tuple(request.lengths), size := dtype.itemsize))
        whole = math.prod(box.sizes) * size
        spans = [
            whole_blocks(whole, run.first * size, (run.first + math.prod(run.shape)) * size) for run in parts
        ]
        return _Overlap(box, dtype, start, parts, spans, request)

    def _locate(self, key: str, overlap: _Overlap, target: torch.Tensor) -> _Read:
        location = self.stored.locate(self._copies[key][0], overlap.box, overlap.dtype.itemsize)
        return _Read(location, overlap, target)

    def _saved(self, key: str) -> TensorStorageMetadata:
        _, copy = self._copies[key]
        if (copy.layout, copy.dtype) not in self._layouts:
            layout = self.stored.index.layouts[copy.layout]
            chunks = [_chunk(box.offsets, box.sizes) for box in layout.boxes]
            self._layouts[copy.layout, copy.dtype] = TensorStorageMetadata(
                TensorProperties(getattr(torch, copy.dtype)), torch.Size(layout.shape), chunks
            )
        return self._layouts[copy.layout, copy.dtype]

    def _read(self, wanted: Iterable[_Read]) -> None:
        by_file: dict[str, list[_Read]] = defaultdict(list)
        for read in wanted:
            by_file[read.location.file.path].append(read)
        sizes = {path: sum(read.location.extent.size for read in reads) for path, reads in by_file.items()}
        largest_first = [by_file[path] for path in sorted(sizes, key=lambda path: -sizes[path])]
        in_parallel(self._read_file, largest_first, self.stored.source.threads_for(sum(sizes.values())))

    def _read_file(self, reads: list[_Read], check: Callable[[], None]) -> None:
        def progress() -> None:
            check()
            self._progress()

        reads.sort(key=lambda read: (read.location.position, read.overlap.start))
        spans = [(at + start, at + end) for (_, _, at), overlap, _ in reads for start, end in overlap.spans]
        uploads = any(has_streams(read.target) for read in reads if not read.target.is_cpu)
        with (
            borrowed(self._lanes) if uploads else nullcontext() as lane,
            self.stored.open(reads[0].location.file, spans, progress) as file,
            torch.inference_mode(),  # which may write to parameters and to inference tensors alike
        ):
            for read in reads:
                for run in read.overlap.runs:
                    self.done += _read_run(file, read, run, lane)

    # What follows lets `dcp.load` drive it.

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata({key: self._saved(key) for key in self._copies})

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        wanted = [(request, planner.resolve_tensor(request)) for request in plan.items]
        self._read(self._locate(each.storage_index.fqn, self._overlap(each), into) for each, into in wanted)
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


def _read_run(file: VerifiedFile, read: _Read, run: Stretch, lane: Lane | None) -> int:
    """Returns the run's size."""
    (_, extent, position), overlap, target = read
    if len(overlap.runs) > 1 or len(run.target) > 1:
        target = target[run.target]
    dtype = overlap.dtype
    deliver: Callable[[torch.Tensor, torch.Tensor], object] | None
    if run.wanted is None and target.dtype == dtype and is_flat(target):
        slab, deliver = target, None
    elif lane is not None and has_streams(target):
        slab, deliver = lane.slab(run.shape, dtype), lane.upload
    else:
        slab, deliver = torch.empty(run.shape, dtype=dtype, device="cpu"), copy_into
    file.read_into(extent, position, run.first * dtype.itemsize, memory := bytes_of(slab))
    if deliver is not None:
        deliver(target, slab if run.wanted is None else slab[run.wanted])
    return len(memory)
