"""The files of another tool's checkpoint, wherever they lie."""

from __future__ import annotations

import errno
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

from distckpt.errors import StorageError
from distckpt.format.reporting import Meter
from distckpt.process.places import in_time, open_directory, open_file
from distckpt.storage import PathLike, Storage
from distckpt.storage.base import Reader, Span

T = TypeVar("T")

CHUNK = 1 << 20
_BUFFER = 64 << 10


@dataclass(frozen=True)
class Problem:
    file: str
    explanation: str
    """Whole sentences: what is wrong, the usual cause, and what to do."""

    def __str__(self) -> str:
        return f"{self.file}: {self.explanation}"


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    one_rank: bool = False
    """Whether some file holds one rank's shards of distributed tensors."""

    def add(self, other: Findings) -> None:
        self.problems += other.problems
        self.one_rank |= other.one_rank
        self.notes += [note for note in other.notes if note not in self.notes]


class Source:
    """A directory in a storage, and the size of each file below it."""

    def __init__(self, storage: Storage, name: str, sizes: dict[str, int], meter: Meter) -> None:
        self.storage, self.name, self.sizes, self.meter = storage, name, sizes, meter
        self._scratch: str | None = None
        self._copies: dict[str, str] = {}

    @classmethod
    def of_directory(cls, storage: Storage, name: str, meter: Meter) -> Source:
        return cls(storage, name, {path: info.size for path, info in storage.walk(name).items()}, meter)

    def look_for(self, path: str) -> bool:
        """Note a file's size, if it is there."""
        if (size := self.storage.size(self._full(path))) is not None:
            self.sizes[path] = size
        return size is not None

    def url(self, path: str = "") -> str:
        return self.storage.url(self._full(path))

    def problem(self, path: str, explanation: str) -> Findings:
        return Findings([Problem(self.url(path), explanation)])

    def head(self, path: str, limit: int) -> bytes:
        return self.storage.read(self._full(path), limit) if self.sizes[path] else b""

    def open(self, path: str, spans: list[Span]) -> AbstractContextManager[Reader]:
        return self.storage.open(self._full(path), spans)

    def chunks(self, path: str) -> Iterator[memoryview]:
        """All of a file. Each chunk is valid until the next is asked for."""
        size = self.sizes[path]
        buffer = memoryview(bytearray(min(size, CHUNK)))
        with self.open(path, [(0, size)] if size else []) as reader:
            for offset in range(0, size, CHUNK):
                reader.read_into(offset, chunk := buffer[: size - offset])
                self.meter.advance(len(chunk))
                yield chunk

    def records(self, path: str, spans: list[tuple[int, int]]) -> Iterator[bytearray]:
        """Parts of a file, in ascending order."""
        with self.open(path, spans) as reader:
            for start, end in spans:
                reader.read_into(start, memoryview(record := bytearray(end - start)))
                self.meter.advance(len(record))
                yield record

    @contextmanager
    def file(self, path: str) -> Iterator[IO[bytes]]:
        """For other libraries to read. What they make of a failure of the storage does not count."""
        if not _is_local(self.storage):
            with os_errors(self.url(path)), open(self.local(path), "rb") as copy:
                yield copy
            return
        with os_errors(self.url(path)), self.open(path, []) as reader:
            file = _File(reader, self.sizes[path])
            try:
                yield io.BufferedReader(file, _BUFFER)
            finally:
                if file.failure is not None:
                    raise file.failure

    def in_time(self, path: str, work: Callable[[], T]) -> T:
        """Run what maps a file, or touches memory that is mapped from it, under the storage's deadline."""
        return in_time(self.storage, "read", self._full(path), work)

    def local(self, path: str) -> str:
        """A path on this machine, so that the file can be mapped. A remote file is downloaded."""
        if _is_local(self.storage):
            return self.url(path)
        if path not in self._copies:
            self.meter.expect(self.sizes[path])
            self._copies[path] = self.spill(self.chunks(path))
        return self._copies[path]

    def forget(self, path: str) -> None:
        if copy := self._copies.pop(path, None):
            os.remove(copy)

    def spill(self, buffers: Iterable[bytes | memoryview]) -> str:
        """A temporary file of these bytes, which lasts until `close`."""
        try:
            self._scratch = self._scratch or tempfile.mkdtemp(prefix="distckpt-")
            descriptor, path = tempfile.mkstemp(dir=self._scratch)
            with open(descriptor, "wb") as file:
                file.writelines(buffers)
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"could not keep a working copy of {self.url()} in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a disk with room for it."
            ) from error
        return path

    def close(self) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _full(self, path: str) -> str:
        return f"{self.name}/{path}".strip("/")


class _File(io.RawIOBase):
    def __init__(self, reader: Reader, size: int) -> None:
        self._reader, self._size, self._position = reader, size, 0
        self.failure: StorageError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        if self.failure is not None:  # or each further try would wait again
            raise self.failure
        try:
            self._reader.read_into(self._position, wanted)
        except StorageError as error:
            self.failure = error
            raise
        self._position += len(wanted)
        return len(wanted)


def as_file(location: PathLike, options: Mapping[str, Any] | None) -> tuple[Storage, str] | None:
    """The directory and the name, if a regular file is there."""
    storage = open_directory(location, options)
    if storage.blocking_file() != storage.url():
        return None
    directory, name = open_file(location, options, for_writing=False)
    return None if _is_local(directory) and directory.size(name) is None else (directory, name)


def beside(storage: Storage, meter: Meter) -> Source:
    """The files directly in a directory, which may be a home directory with much else below it."""
    if not _is_local(storage):
        return Source.of_directory(storage, "", meter)

    def sizes() -> dict[str, int]:
        with os_errors(storage.url()), os.scandir(storage.url()) as entries:
            return {each.name: each.stat().st_size for each in entries if each.is_file()}

    return Source(storage, "", in_time(storage, "list", "", sizes), meter)


def _is_local(storage: Storage) -> bool:
    return os.path.isabs(storage.url())


@contextmanager
def os_errors(url: str, verb: str = "read") -> Iterator[None]:
    """For the local files that other libraries open."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"could not {verb} {url}: {error.strerror or error}.") from error
