"""The DCP storage writer: from tensor memory straight into safetensors files, hashed on the way."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec
import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from distckpt.errors import CorruptCheckpointError, StorageError, UnsupportedValueError
from distckpt.format.blocks import DataFile, Extent, Part, checksums_of, hashed
from distckpt.format.dtypes import dtype_name
from distckpt.format.header import Slot, header, widest_first
from distckpt.format.index import Dims, Index
from distckpt.format.manifest import LARGEST_DOCUMENT, FileEntry, checksum, index_name, part_name
from distckpt.format.memory import stream
from distckpt.format.planners import Deferred, Pieces, PiecesSavePlanner
from distckpt.format.stored import StoredCheckpoint, join
from distckpt.runtime.threads import in_parallel
from distckpt.storage.base import Storage

FILE_BYTES = 256 << 20
"""Files are the unit of retries, of parallel writes and of reuse. A larger tensor gets one to itself."""

FILE_TENSORS = 10_000
"""Keeps headers far below the 100 MB that safetensors reads."""


@dataclass(slots=True)
class _Source:
    folder: str
    slot: Slot
    item: WriteItem
    still: bool
    """Expected not to change by the next save."""


@dataclass
class _File:
    sources: list[_Source] = field(default_factory=list)
    size: int = 0
    earlier: DataFile | None = None
    """A file of the previous checkpoint with the same content."""
    path: str = ""


class CheckpointWriter(StorageWriter):
    """Writes one rank's files into a directory whose folders exist. Keys are `index.address`es."""

    def __init__(
        self,
        storage: Storage,
        directory: str,
        save_id: str,
        rank: int = 0,
        progress: Callable[[], None] = lambda: None,
        previous: StoredCheckpoint | None = None,
    ) -> None:
        """Files of `previous` whose content is unchanged are linked or copied instead of written."""
        self._storage, self._directory, self._save_id, self._rank = storage, directory, save_id, rank
        self._progress, self._previous = progress, previous
        self._one_at_a_time = False
        self._frozen: set[str] = set()
        self.started: list[str] = []
        """Every path that it may have created."""

    def write(self, tensors: Mapping[str, Pieces]) -> list[FileEntry]:
        # Each thread would hold a gathered tensor in memory.
        self._one_at_a_time = any(isinstance(each, Deferred) for each in tensors.values())
        self._frozen = {key for key, each in tensors.items() if each.frozen}
        planner = PiecesSavePlanner(tensors)
        results = self.write_data(planner.create_local_plan(), planner).wait()
        return [result.storage_data for result in results]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """One result for each file, with its `FileEntry` as the storage data."""
        sources = [_source(item, item.index.fqn in self._frozen) for item in plan.items]
        files = self._unchanged_files(sources, planner)
        reused = {id(source) for file in files for source in file.sources}
        files += _pack(source for source in sources if id(source) not in reused)
        for number, file in enumerate(files):
            file.path = f"{file.sources[0].folder}/{self._rank:05d}-{number:04d}-{self._save_id}.safetensors"
        files.sort(key=lambda file: -file.size)
        threads = 1 if self._one_at_a_time else self._storage.threads_for(sum(file.size for file in files))
        written = in_parallel(lambda file, check: self._write_file(file, planner, check), files, threads)
        entries = [FileEntry(file.path, file.size) for file in written]
        if written:
            entries.append(self._write_document(part_name(self._rank, self._save_id), Part(written)))
            for folder in {"", *(file.folder for file in written)}:
                self._storage.sync_directory(join(self._directory, folder).rstrip("/"))
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex(entry.path), entry.size, entry) for entry in entries])
        return done

    def write_index(self, index: Index) -> FileEntry:
        entry = self._write_document(index_name(self._save_id), index)
        self._storage.sync_directory(self._directory)
        return entry

    def _write_document(self, path: str, document: msgspec.Struct) -> FileEntry:
        data = msgspec.json.encode(document)
        if len(data) > LARGEST_DOCUMENT:
            raise UnsupportedValueError(
                "the state's plain values take more than 1 GiB as JSON. "
                "Keep bulk data in tensors or NumPy arrays."
            )
        self._storage.write(self._start(path), lambda: [data], len(data))
        return FileEntry(path, len(data), checksum(data))

    def _start(self, path: str) -> str:
        self.started.append(path := join(self._directory, path))
        return path

    def _write_file(self, file: _File, planner: SavePlanner, check: Callable[[], None]) -> DataFile:
        def progress() -> None:
            check()
            self._progress()

        path = self._start(file.path)
        if file.earlier is not None and self._carry_forward(file.earlier, path, progress):
            return msgspec.structs.replace(file.earlier, path=file.path)
        head = header((source.slot for source in file.sources), sharding=True)
        extents: list[Extent] = []

        def content() -> Iterator[bytes | memoryview]:
            extents.clear()
            yield head
            for source in file.sources:
                checksums: list[str] = []
                for block in hashed(_bytes(source, planner), checksums):
                    progress()
                    yield block
                slot = source.slot
                extents.append(Extent(slot.name, slot.offsets, slot.size, "".join(checksums)))

        self._storage.write(path, content, len(head) + file.size)
        return DataFile(file.path, len(head), checksum(head), extents)

    def _unchanged_files(self, sources: list[_Source], planner: SavePlanner) -> list[_File]:
        """The previous files that this save would write again. Also notes which pieces stood still."""
        earlier: list[DataFile] = []
        if self._previous is not None:
            with suppress(CorruptCheckpointError, StorageError):
                earlier = self._previous.part(self._rank).files
        by_place: dict[tuple[str, str, Dims], _Source] = {
            (source.folder, source.slot.name, source.slot.offsets): source for source in sources
        }
        files = []
        for file in earlier:
            same = []
            for extent in file.extents:
                if source := by_place.pop((file.folder, extent.name, extent.offsets), None):
                    source.still = checksums_of(_bytes(source, planner), self._progress) == extent.checksums
                    same += [source] * source.still
            if same and checksum(header((s.slot for s in same), sharding=True)) == file.header_checksum:
                files.append(_File(same, file.size - file.header_size, file))
        return files

    def _carry_forward(self, earlier: DataFile, path: str, progress: Callable[[], None]) -> bool:
        assert self._previous is not None
        try:
            self._previous.verify(earlier, progress)
        except (CorruptCheckpointError, StorageError):
            return False
        return self._storage.duplicate(join(self._previous.directory, earlier.path), path)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Committing is the catalog's job: it has to look at the whole root first."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """A writer is bound to its directory."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """All ranks write alike."""

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


def _source(item: WriteItem, still: bool) -> _Source:
    assert item.tensor_data is not None
    folder, _, name = item.index.fqn.partition(":")
    box, dtype = item.tensor_data.chunk, dtype_name(item.tensor_data.properties.dtype)
    return _Source(folder, Slot(name, dtype, tuple(box.sizes), tuple(box.offsets)), item, still)


def _bytes(source: _Source, planner: SavePlanner) -> Iterable[memoryview]:
    return stream(cast(torch.Tensor, planner.resolve_data(source.item)))


def _pack(sources: Iterable[_Source]) -> list[_File]:
    """Deal pieces into files. Stock readers take one piece of a tensor from each file."""
    shelves: dict[tuple[str, bool, int], list[_File]] = defaultdict(lambda: [_File()])
    seen: Counter[str] = Counter()
    for source in sources:
        seen[source.item.index.fqn] += 1
        shelf = shelves[source.folder, source.still, seen[source.item.index.fqn]]
        size = source.slot.size
        if shelf[-1].sources and (
            shelf[-1].size + size > FILE_BYTES or len(shelf[-1].sources) == FILE_TENSORS
        ):
            shelf.append(_File())
        shelf[-1].sources.append(source)
        shelf[-1].size += size
    files = [file for shelf in shelves.values() for file in shelf]
    for file in files:
        file.sources.sort(key=lambda source: widest_first(source.slot))
    return files
