"""From tensor memory straight into safetensors files, hashed on the way."""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from distckpt.errors import CorruptCheckpointError, StorageError, UnsupportedValueError, concerning
from distckpt.format.datafile import (
    STEP,
    Checksums,
    DataFile,
    Extent,
    Part,
    Slot,
    dtype_name,
    header,
    widest_first,
)
from distckpt.format.index import Dims, Index, beyond_limits
from distckpt.format.manifest import LARGEST_DOCUMENT, FileEntry, checksum, index_name, join, parse, part_name
from distckpt.format.memory import Unusable, stream
from distckpt.format.pinned import Lane, borrowed, has_streams
from distckpt.format.snapshot import Shards
from distckpt.format.stored import LARGEST_HEADER, StoredCheckpoint
from distckpt.process.threads import in_parallel
from distckpt.storage import Storage

FILE_BYTES = 256 << 20
"""Files are the unit of retries, of parallel writes and of reuse. A larger tensor gets one to itself."""

FILE_TENSORS = 10_000
FILE_NAME_CHARACTERS = 4 << 20
"""These two keep headers below the 100 MB that safetensors reads."""

_BACKGROUND_STEP = 4 << 20
"""Beside a training thread, each call may have to wait for the GIL, so fewer are quicker."""

_NUMPY_FLOATS = {"float32": "f4", "float64": "f8", "complex64": "f4", "complex128": "f8"}
_LARGEST_BITS = {
    "float16": (2, 0x7C00),
    "complex32": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float8_e5m2": (1, 0x7C),
    "float8_e4m3fn": (1, 0x7E),
}
"""For floats that NumPy lacks or is slow at: their bytes, and the magnitude above which all are NaN."""


class _Member(NamedTuple):
    """One piece in a file: its line in the header, and the tensor that it is a piece of."""

    folder: str
    slot: Slot
    size: int
    shards: Shards
    number: int

    @property
    def place(self) -> tuple[str, str, Dims]:
        return self.folder, self.slot.name, self.slot.offsets

    @property
    def name(self) -> str:
        return f"{self.folder}/{self.slot.name}"

    def data(self) -> torch.Tensor:
        fetch = self.shards.fetch
        return fetch() if fetch else self.shards.pieces[self.number].data

    def buffers(self) -> Iterable[memoryview]:
        return self.shards.stream() if self.shards.stream else stream(self.data())


class _File(NamedTuple):
    members: list[_Member]
    size: int
    earlier: DataFile | None = None
    """A file of the previous checkpoint with the same content."""


class CheckpointWriter:
    """Writes one rank's files into a directory whose folders exist."""

    def __init__(
        self,
        storage: Storage,
        directory: str,
        save_id: str,
        rank: int,
        progress: Callable[[], None],
        previous: StoredCheckpoint | None,
        in_background: bool = False,
    ) -> None:
        """Files of `previous` whose content is unchanged are linked or copied instead of written."""
        self._storage, self._directory, self._save_id, self._rank = storage, directory, save_id, rank
        self._progress, self._previous = progress, previous
        self._started: list[str] = []
        self._lanes: list[Lane] = []
        self._step = _BACKGROUND_STEP if in_background else STEP
        self.done = 0
        """About how many bytes of tensors it has got through, for a progress line."""
        self.reused: list[int] = []
        """The sizes of the files that it has linked or copied."""
        self.with_nan: set[str] = set()
        """The addresses of the tensors in which `write` has met a NaN."""

    def write(self, tensors: Mapping[str, Shards]) -> list[FileEntry]:
        """`tensors` are by `index.address`."""
        members = [member for where, shards in tensors.items() for member in _members(where, shards)]
        files, still = self._unchanged_files(members)
        reused = {id(member) for file in files for member in file.members}
        files += _pack((member for member in members if id(member) not in reused), still)
        jobs = [
            (f"{file.members[0].folder}/{self._rank:05d}-{number:04d}-{self._save_id}.safetensors", file)
            for number, file in enumerate(files)
        ]
        jobs.sort(key=lambda job: -job[1].size)
        # Each thread would hold a whole tensor.
        gathers = any(shards.fetch and not shards.stream for shards in tensors.values())
        threads = 1 if gathers else self._storage.threads_for(sum(file.size for file in files))
        written = in_parallel(lambda job, check: self._write_file(*job, check), jobs, threads)
        entries = [FileEntry(file.path, file.size) for file in written]
        if written:
            entries.append(self._write_document(part_name(self._rank, self._save_id), Part(written)))
            for folder in {"", *(file.folder for file in written)}:
                self._storage.sync_directory(join(self._directory, folder).rstrip("/"))
        return entries

    def write_index(self, index: Index) -> FileEntry:
        if problem := beyond_limits(index):
            raise _unloadable(problem, "Reshape that tensor, or leave it out of the state.")
        entry = self._write_document(index_name(self._save_id), index)
        self._storage.sync_directory(self._directory)
        return entry

    def remove_files(self) -> None:
        """Remove every file that it may have created."""
        self._storage.remove(self._started)

    def _write_document(self, path: str, document: msgspec.Struct) -> FileEntry:
        data = msgspec.json.encode(document)
        if len(data) > LARGEST_DOCUMENT:
            raise UnsupportedValueError(
                "the state's plain values take more than 1 GiB as JSON. "
                "Keep bulk data in tensors or NumPy arrays."
            )
        if isinstance(document, Index):  # the values in it came as JSON that nothing has parsed yet
            try:
                parse(data, Index, "its index")
            except CorruptCheckpointError as error:
                raise _unloadable(str(error), "Keep that value as a string or a tensor.") from None
        self._storage.write(self._start(path), lambda: [data], len(data))
        return FileEntry(path, len(data), checksum(data))

    def _start(self, path: str) -> str:
        self._started.append(path := join(self._directory, path))
        return path

    def _write_file(self, path: str, file: _File, check: Callable[[], None]) -> DataFile:
        def progress() -> None:
            check()
            self._progress()

        target = self._start(path)
        if file.earlier is not None and self._carry_forward(file.earlier, target, progress):
            self.reused.append(file.earlier.size)
            self.done += file.size
            return msgspec.structs.replace(file.earlier, path=path)
        head = header((member.slot for member in file.members), sharding=True)
        if len(head) > LARGEST_HEADER:
            name = max((member.slot.name for member in file.members), key=len)
            raise _unloadable(f"the key {name[:80]!r}... has {len(name)} characters", "Use a shorter one.")
        extents: list[Extent] = []

        def content() -> Iterator[bytes | memoryview]:
            extents.clear()
            yield head
            with closing(self._passed(file.members, extents)) as steps:
                for step in steps:
                    progress()
                    self.done += len(step)
                    yield step

        self._storage.write(target, content, len(head) + file.size)
        return DataFile(path, len(head), checksum(head), extents)

    def _passed(self, members: list[_Member], extents: list[Extent]) -> Generator[memoryview, None, None]:
        """The members' bytes, scanned and hashed on the way. Each one's extent is appended at its end."""
        checksums, step = Checksums(), self._step
        downloaded = [
            not each.shards.fetch and not (data := each.data()).is_cpu and has_streams(data)
            for each in members
        ]
        with ExitStack() as stack:
            if on_device := [(each.name, each.data()) for each in compress(members, downloaded)]:
                downloads = stack.enter_context(borrowed(self._lanes)).download(on_device)
            for member, is_downloaded in zip(members, downloaded, strict=True):
                name, dtype, _, offsets = member.slot
                try:
                    for buffer in _next(member.size, downloads) if is_downloaded else member.buffers():
                        for start in range(0, len(buffer), step):
                            if _has_nan(cut := buffer[start : start + step], dtype):
                                self.with_nan.add(f"{member.folder}:{name}")
                            checksums.add(cut)
                            yield cut
                except Unusable as problem:
                    raise concerning(member.name, problem) from None
                extents.append(Extent(name, offsets, member.size, checksums.end_extent()))

    def _unchanged_files(self, members: list[_Member]) -> tuple[list[_File], dict[int, bool]]:
        """The previous files that this save would write again; and by `id`, which members stood still."""
        earlier: list[DataFile] = []
        if self._previous is not None:
            with suppress(CorruptCheckpointError, StorageError):
                earlier = self._previous.part(self._rank).files
        by_place = {member.place: member for member in members} if earlier else {}
        files, still = [], {}
        for file in earlier:
            pairs = [
                (member, extent)
                for extent in file.extents
                if (member := by_place.pop((file.folder, extent.name, extent.offsets), None))
            ]
            now: list[Extent] = []
            with closing(self._passed([member for member, _ in pairs], now)) as steps:
                for _ in steps:
                    self._progress()
            for (member, old), new in zip(pairs, now, strict=True):
                still[id(member)] = new.checksums == old.checksums
            same = [member for member, _ in pairs if still[id(member)]]
            if same and checksum(header((each.slot for each in same), sharding=True)) == file.header_checksum:
                files.append(_File(same, file.size - file.header_size, file))
        return files, still

    def _carry_forward(self, earlier: DataFile, path: str, progress: Callable[[], None]) -> bool:
        assert self._previous is not None
        try:
            self._previous.verify(earlier, progress)
        except (CorruptCheckpointError, StorageError):
            return False
        return self._storage.duplicate(join(self._previous.directory, earlier.path), path)


def _unloadable(problem: str, advice: str) -> Exception:
    return UnsupportedValueError(f"this checkpoint could never be loaded: {problem}. {advice}")


def _has_nan(buffer: memoryview, dtype: str) -> bool:
    """From bytes on the host, so that no device is involved, and with reductions that allocate nothing."""
    if dtype in _NUMPY_FLOATS:
        values = np.frombuffer(buffer, _NUMPY_FLOATS[dtype])
        return math.isnan(values[values.argmax()])  # which is the first NaN, if there is one
    if dtype in _LARGEST_BITS:
        size, bits = _LARGEST_BITS[dtype]
        negative = bits | 1 << (8 * size - 1)
        return bool(
            np.frombuffer(buffer, f"i{size}").max() > bits
            or np.frombuffer(buffer, f"u{size}").max() > negative
        )
    if dtype.endswith("fnuz"):  # the bits of negative zero are the one NaN
        return bool(np.frombuffer(buffer, "i1").min() == -128)
    return dtype == "float8_e8m0fnu" and bool(np.frombuffer(buffer, "u1").max() == 255)


def _next(size: int, buffers: Iterator[memoryview]) -> Iterator[memoryview]:
    while size:
        yield (buffer := next(buffers))
        size -= len(buffer)


def _members(where: str, shards: Shards) -> list[_Member]:
    folder, _, name = where.partition(":")
    dtype = dtype_name(shards.dtype)
    if shards.fetch:
        slot = Slot(name, dtype, shards.shape, (0,) * len(shards.shape))
        return [_Member(folder, slot, slot.size, shards, 0)]
    return [
        _Member(folder, Slot(name, dtype, tuple(data.shape), tuple(offsets)), data.nbytes, shards, number)
        for number, (offsets, data) in enumerate(shards.pieces)
    ]


def _pack(members: Iterable[_Member], still: Mapping[int, bool]) -> list[_File]:
    """Deal pieces into files, keeping apart those that are expected not to change by the next save.

    Stock readers take one piece of a tensor from each file.
    """
    groups: dict[tuple[str, bool, int], list[_Member]] = defaultdict(list)
    for member in members:
        groups[member.folder, still.get(id(member), member.shards.frozen), member.number].append(member)
    return [file for group in groups.values() for file in _cut_into_files(group)]


def _cut_into_files(members: list[_Member]) -> Iterator[_File]:
    def file() -> _File:
        return _File(sorted(taken, key=lambda member: widest_first(member.slot)), size)

    taken: list[_Member] = []
    size = characters = 0
    for member in members:
        name = member.slot.name
        too_many = len(taken) == FILE_TENSORS or characters + len(name) > FILE_NAME_CHARACTERS
        if taken and (size + member.size > FILE_BYTES or too_many):
            yield file()
            taken, size, characters = [], 0, 0
        taken.append(member)
        characters += len(name)
        size += member.size
    yield file()
