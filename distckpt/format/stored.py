"""A committed checkpoint's documents and data files, opened with every check. Needs no torch."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol, TypeVar

from distckpt.errors import CorruptCheckpointError
from distckpt.format.datafile import DTYPES, DataFile, Extent, Part, VerifiedFile
from distckpt.format.index import Box, Dims, Index, beyond_limits
from distckpt.format.manifest import (
    LARGEST_DOCUMENT,
    FileEntry,
    Manifest,
    checksum,
    index_name,
    join,
    parse,
    part_name,
    printable,
)
from distckpt.storage.base import MissingFileError, Reader, Span, fetched_once

T = TypeVar("T")

LARGEST_HEADER = 100_000_008

_SMALLEST_EXTENT = len('["",[],0,""]')


class Source(Protocol):
    """Where a checkpoint's bytes come from: a `Storage`, another rank, or one after the other."""

    def threads_for(self, size: int) -> int: ...

    def url(self, path: str = "") -> str: ...

    def open(self, path: str, spans: Sequence[Span]) -> AbstractContextManager[Reader]: ...


@contextmanager
def open_listed(source: Source, path: str, spans: Sequence[Span]) -> Iterator[Reader]:
    """A file that a manifest lists, so that its absence is damage."""
    try:
        with source.open(path, spans) as reader:
            yield reader
    except MissingFileError:
        raise CorruptCheckpointError(f"{source.url(printable(path))} is missing or cut short.") from None


class Location(NamedTuple):
    file: DataFile
    extent: Extent
    position: int


class StoredFiles:
    """Some or all of a checkpoint's files. Only their sizes are trusted, so those must have been checked."""

    def __init__(
        self, source: Source, directory: str, save_id: str, files: Iterable[FileEntry], slim: list[str] | None
    ) -> None:
        self.source, self.directory, self.save_id, self._slim = source, directory, save_id, slim
        self.files = {file.path: file for file in files}
        self.received: dict[str, bytes] = {}
        """Documents that another rank has read for this one."""

    def url(self, path: str) -> str:
        """For messages."""
        return self.source.url(join(self.directory, printable(path)))

    def part(self, writer: int) -> Part:
        path = part_name(writer, self.save_id)
        part = self._document(path, Part)
        if (slim := self._slim) is not None:
            part.files = [file for file in part.files if file.path.partition("/")[0] in slim]
        seen = set()
        for file in part.files:
            listed = None if file.path in seen else self.files.get(file.path)
            if listed is None or listed.size != file.size or file.header_size > LARGEST_HEADER:
                raise CorruptCheckpointError(
                    f"{self.url(path)} disagrees with the manifest on {file.path[:200]!r}."
                )
            seen.add(file.path)
        return part

    @contextmanager
    def open(
        self, file: DataFile, spans: Sequence[Span], progress: Callable[[], None]
    ) -> Iterator[VerifiedFile]:
        """`spans` is what will be read beyond the header, in any order."""
        with self.open_unverified(file.path, _merged([(0, file.header_size), *spans])) as reader:
            yield VerifiedFile(reader, file, self.url(file.path), progress)

    def verify(self, file: DataFile, progress: Callable[[], None]) -> None:
        """Check every byte of a data file."""
        with self.open(file, [(0, file.size)], progress) as verified:
            for _ in verified.blocks():
                pass

    def open_unverified(self, path: str, spans: Sequence[Span]) -> AbstractContextManager[Reader]:
        return open_listed(self.source, join(self.directory, path), spans)

    def document_bytes(self, path: str) -> bytes:
        """A JSON file that the manifest lists, verified."""
        listed = self.files.get(path)
        if listed is None:
            raise CorruptCheckpointError(f"{self.url(path)} is not in the manifest.")
        if listed.size > LARGEST_DOCUMENT:
            raise CorruptCheckpointError(f"{self.url(path)} is larger than the limit of 1 GiB.")
        data: bytes | bytearray | None = self.received.pop(path, None)
        if data is None:
            data = bytearray(listed.size)
            with self.open_unverified(path, [(0, listed.size)]) as reader:
                reader.read_into(0, memoryview(data))
        if checksum(memoryview(data)) != listed.checksum:
            raise CorruptCheckpointError(f"{self.url(path)} does not match its checksum.")
        return bytes(data)

    def _document(self, path: str, schema: type[T]) -> T:
        return parse(self.document_bytes(path), schema, self.url(path))


class StoredCheckpoint(StoredFiles):
    def __init__(self, source: Source, directory: str, manifest: Manifest) -> None:
        super().__init__(source, directory, manifest.save_id, manifest.files, manifest.slim)
        self.manifest = manifest
        self._locations: dict[int, dict[tuple[str, Dims], Location]] = {}

    @fetched_once
    def index(self) -> Index:
        path = index_name(self.manifest.save_id)
        index = self._document(path, Index)
        if (slim := self.manifest.slim) is not None:
            index.items = {name: item for name, item in index.items.items() if name in slim}
        if problem := _implausible(index, self.manifest):
            raise CorruptCheckpointError(f"{self.url(path)} is malformed: {problem}.")
        return index

    def writers(self) -> list[int]:
        return sorted({box.writer for layout in self.index.layouts for box in layout.boxes})

    def locate(self, address: str, box: Box, itemsize: int) -> Location:
        if box.writer not in self._locations:
            self._locations[box.writer] = {
                (f"{folder}:{extent.name}", extent.offsets): Location(file, extent, position)
                for file in self.part(box.writer).files
                for folder in [file.folder]
                for extent, position in file.positions()
            }
        location = self._locations[box.writer].get((address, box.offsets))
        if location is None or location.extent.size != math.prod(box.sizes) * itemsize:
            url = self.url(part_name(box.writer, self.manifest.save_id))
            raise CorruptCheckpointError(f"{url} disagrees with the index on {address[:200]!r}.")
        return location


def _implausible(index: Index, manifest: Manifest) -> str | None:
    """Why no tensor may be allocated, and no read be planned, on this index's word, if so."""
    if problem := beyond_limits(index):
        return problem
    elements = [math.prod(layout.shape) for layout in index.layouts]
    stored_bytes = sum(file.size for file in manifest.files)
    # Tensors share layouts, so a small index could otherwise ask for any number of reads.
    pieces = sum(file.size for file in manifest.files if file.checksum) // _SMALLEST_EXTENT
    for item in index.items.values():
        for key, copies in item.tensors.items():
            for copy in copies:
                if copy.dtype not in DTYPES or copy.layout >= len(elements):
                    return f"{key[:200]!r} has an unknown dtype or layout"
                stored_bytes -= elements[copy.layout] * DTYPES[copy.dtype].itemsize
                pieces -= len(index.layouts[copy.layout].boxes)
    if pieces < 0:
        return "its tensors have more pieces than the part files can list"
    return "its tensors are larger than the files" if stored_bytes < 0 else None


def _merged(spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
