"""A data file: safetensors, with a checksum for each block, so that part of a tensor can be verified."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import xxhash

from distckpt.errors import CorruptCheckpointError
from distckpt.format.index import Dims
from distckpt.format.manifest import Count, Token, checksum
from distckpt.storage.base import Reader, Span


class Dtype(NamedTuple):
    itemsize: int
    safetensors: str | None
    """None where a checkpoint stores it as U8, with the bytes as a last dimension."""


DTYPES = {
    "bool": Dtype(1, "BOOL"),
    "uint8": Dtype(1, "U8"),
    "int8": Dtype(1, "I8"),
    "uint16": Dtype(2, "U16"),
    "int16": Dtype(2, "I16"),
    "uint32": Dtype(4, "U32"),
    "int32": Dtype(4, "I32"),
    "uint64": Dtype(8, "U64"),
    "int64": Dtype(8, "I64"),
    "float16": Dtype(2, "F16"),
    "bfloat16": Dtype(2, "BF16"),
    "float32": Dtype(4, "F32"),
    "float64": Dtype(8, "F64"),
    "float8_e4m3fn": Dtype(1, "F8_E4M3"),
    "float8_e5m2": Dtype(1, "F8_E5M2"),
    "float8_e4m3fnuz": Dtype(1, None),
    "float8_e5m2fnuz": Dtype(1, None),
    "float8_e8m0fnu": Dtype(1, None),
    "float4_e2m1fn_x2": Dtype(1, None),
    "complex32": Dtype(4, None),
    "complex64": Dtype(8, "C64"),
    "complex128": Dtype(16, None),
}

_FILE_CODES = {
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}
"""Names that single files use as well. safetensors reads the last two from 0.8 on."""


def file_code(dtype: str, shape: Dims) -> str | None:
    """safetensors' name for a tensor's type. F4 counts the halves of a last dimension, so it needs one."""
    code = DTYPES[dtype].safetensors or _FILE_CODES.get(dtype) if dtype in DTYPES else None
    return code if shape or code != "F4" else None


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


RESERVED_NAME = "__metadata__"


class Slot(NamedTuple):
    """A tensor's place in a file. `offsets` locate it within the whole tensor."""

    name: str
    dtype: str
    sizes: Dims
    offsets: Dims

    @property
    def size(self) -> int:
        return math.prod(self.sizes) * DTYPES[self.dtype].itemsize


def widest_first(slot: Slot) -> int:
    """A sort key that leaves every tensor aligned, since safetensors allows no padding between them."""
    return -DTYPES[slot.dtype].itemsize


def header(slots: Iterable[Slot], *, sharding: bool, metadata: Mapping[str, str] | None = None) -> bytes:
    """With `sharding`, it carries the offsets that DCP's HuggingFaceStorageReader looks for."""
    notes = {"format": "pt", **(metadata or {})}
    table: dict[str, Any] = {RESERVED_NAME: notes}
    offsets = {}
    position = 0
    for slot in slots:
        itemsize, code = DTYPES[slot.dtype]
        span = position, (position := position + slot.size)
        shape = slot.sizes if code else (*slot.sizes, itemsize)
        if not (code or sharding) and (code := file_code(slot.dtype, slot.sizes)):
            shape = (*slot.sizes[:-1], 2 * slot.sizes[-1]) if code == "F4" else slot.sizes
        table[slot.name] = {"dtype": code or "U8", "shape": shape, "data_offsets": span}
        offsets[slot.name] = {"saved_offsets": slot.offsets if code else (*slot.offsets, 0)}
    if sharding:
        notes |= {"DCP_VERSION": "1.0", "DCP_SHARDING_INFO": msgspec.json.encode(offsets).decode()}
    text = msgspec.json.encode(table)
    text += b" " * (-len(text) % 16 ^ 8)  # with the length in front, the data starts on a multiple of 16
    return len(text).to_bytes(8, "little") + text


BLOCK = 1 << 20
"""The bytes under one checksum."""

STEP = 512 << 10
"""So many are moved and hashed in turn, as they stay in a core's own cache meanwhile."""

_DIGITS = 16


class Extent(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One piece of a tensor in a data file."""

    name: str
    offsets: Dims
    size: Count
    checksums: str
    """Those of its blocks, joined. Its first block starts at its first byte."""


class DataFile(msgspec.Struct, frozen=True):
    """A safetensors file: the header, then the extents with no gaps."""

    path: str
    header_size: Count
    header_checksum: Token
    extents: list[Extent]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def size(self) -> int:
        return self.header_size + sum(extent.size for extent in self.extents)

    def positions(self) -> Iterator[tuple[Extent, int]]:
        position = self.header_size
        for extent in self.extents:
            yield extent, position
            position += extent.size


class Part(msgspec.Struct):
    """The data files that one rank wrote."""

    files: list[DataFile]


class Checksums:
    """Those of one extent after another, from their bytes in parts of any size."""

    def __init__(self) -> None:
        self._found: list[str] = []
        self._partial, self._filled = xxhash.xxh3_64(), 0

    def add(self, buffer: memoryview) -> None:
        while (room := BLOCK - self._filled) <= len(buffer):
            self._partial.update(buffer[:room])
            self._end_block()
            buffer = buffer[room:]
        self._partial.update(buffer)
        self._filled += len(buffer)

    def end_extent(self) -> str:
        if self._filled:
            self._end_block()
        found, self._found = self._found, []
        return "".join(found)

    def _end_block(self) -> None:
        self._found.append(self._partial.hexdigest())
        self._partial.reset()
        self._filled = 0


def whole_blocks(size: int, start: int, end: int) -> Span:
    """What must be read of an extent of this size to verify its bytes from `start` to `end`."""
    return start // BLOCK * BLOCK, min(-(-end // BLOCK) * BLOCK, size)


class VerifiedFile:
    """Reads a data file's extents, checking every byte. Opening it checks the header."""

    def __init__(self, reader: Reader, file: DataFile, url: str, progress: Callable[[], None]) -> None:
        self._reader, self._file, self._url, self._progress = reader, file, url, progress
        self._kept: tuple[int, memoryview] | None = None
        self._hash = xxhash.xxh3_64()
        self.header = memoryview(bytearray(file.header_size))
        reader.read_into(0, self.header)
        if checksum(self.header) != file.header_checksum:
            raise CorruptCheckpointError(f"{url} does not match its checksum, in the header.")

    def read_into(self, extent: Extent, position: int, start: int, out: memoryview) -> None:
        """Fill `out` from byte `start` of the extent at `position`. Whole blocks go straight there."""
        if len(out) == extent.size <= BLOCK:
            self._read_block(extent, position, 0, out)
            return
        end = start + len(out)
        for low in range(start // BLOCK * BLOCK, end, BLOCK):
            high = min(low + BLOCK, extent.size)
            if start <= low and high <= end:
                self._read_block(extent, position, low, out[low - start : high - start])
                continue
            if self._kept is None or self._kept[0] != position + low:
                block = memoryview(bytearray(high - low))
                self._read_block(extent, position, low, block)
                self._kept = position + low, block  # the next read usually starts in it
            first, last = max(start, low), min(end, high)
            out[first - start : last - start] = self._kept[1][first - low : last - low]

    def blocks(self) -> Iterator[memoryview]:
        """All that follows the header. Each block is valid until the next is asked for."""
        scratch = memoryview(bytearray(BLOCK))
        for extent, position in self._file.positions():
            for low in range(0, extent.size, BLOCK):
                block = scratch[: extent.size - low]
                self._read_block(extent, position, low, block)
                yield block

    def _read_block(self, extent: Extent, position: int, low: int, out: memoryview) -> None:
        self._progress()
        self._hash.reset()
        for start in range(0, len(out), STEP):
            self._reader.read_into(position + low + start, part := out[start : start + STEP])
            self._hash.update(part)
        digit = low // BLOCK * _DIGITS
        if self._hash.hexdigest() != extent.checksums[digit : digit + _DIGITS]:
            raise CorruptCheckpointError(
                f"{self._url} does not match its checksum, in tensor {extent.name[:200]!r}."
            )
