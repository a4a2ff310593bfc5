"""Checksums of data files, block by block, so that a part of a tensor can be verified on its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import msgspec
import xxhash

from distckpt.errors import CorruptCheckpointError
from distckpt.format.index import Dims
from distckpt.format.manifest import Count, Token, checksum
from distckpt.storage.base import Reader, Span

BLOCK = 1 << 20
"""Small enough to be still in the CPU's cache when it is hashed."""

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


def hashed(buffers: Iterable[memoryview], checksums: list[str]) -> Iterator[memoryview]:
    """Pass one extent's bytes on, a block at a time, appending each block's checksum on the way."""
    partial, filled = xxhash.xxh3_64(), 0
    for buffer in buffers:
        while buffer:
            cut, buffer = buffer[: BLOCK - filled], buffer[BLOCK - filled :]
            partial.update(cut)
            filled += len(cut)
            if filled == BLOCK:
                checksums.append(partial.hexdigest())
                partial.reset()
                filled = 0
            yield cut
    if filled:
        checksums.append(partial.hexdigest())


def checksums_of(buffers: Iterable[memoryview], progress: Callable[[], None]) -> str:
    checksums: list[str] = []
    for _ in hashed(buffers, checksums):
        progress()
    return "".join(checksums)


def whole_blocks(extent: Extent, position: int, start: int, end: int) -> Span:
    """What must be read of the file to verify an extent's bytes from `start` to `end`."""
    return position + start // BLOCK * BLOCK, position + min(-(-end // BLOCK) * BLOCK, extent.size)


class VerifiedFile:
    """Reads a data file's extents, checking every byte. Opening it checks the header."""

    def __init__(self, reader: Reader, file: DataFile, url: str, progress: Callable[[], None]) -> None:
        self._reader, self._file, self._url, self._progress = reader, file, url, progress
        self._kept: tuple[int, memoryview] | None = None
        self.header = memoryview(bytearray(file.header_size))
        reader.read_into(0, self.header)
        if checksum(self.header) != file.header_checksum:
            raise CorruptCheckpointError(f"{url} does not match its checksum, in the header.")

    def read_into(self, extent: Extent, position: int, start: int, out: memoryview) -> None:
        """Fill `out` from byte `start` of the extent at `position`. Whole blocks go straight there."""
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
        self._reader.read_into(position + low, out)
        digit = low // BLOCK * _DIGITS
        if checksum(out) != extent.checksums[digit : digit + _DIGITS]:
            raise CorruptCheckpointError(
                f"{self._url} does not match its checksum, in tensor {extent.name[:200]!r}."
            )
