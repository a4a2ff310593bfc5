"""Memory for parts in flight, laid out so that each is held once and returned when it is done."""

import io
import mmap
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

Bytes = bytes | memoryview


def allocate(size: int, huge: bool = True) -> memoryview:
    """Pages straight from the system, used only once touched. malloc would hoard them in each thread.

    Huge ones are cheaper to touch, but are a waste where only the first few bytes will be.
    """
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    if huge:
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)[:size]


async def collect(read: Callable[[int], Awaitable[bytes]], size: int | None) -> Bytes:
    """Read a reply to its end. aiohttp's own way holds it twice, as pieces and joined."""
    if size is None:
        return await read(-1)
    whole, filled = allocate(size), 0
    while piece := await read(1 << 18):
        whole[filled : filled + len(piece)] = piece
        filled += len(piece)
    return whole[:filled]


class Body(io.RawIOBase):
    """A part as a file to send. aiohttp would copy bytes, or a BytesIO, whole."""

    def __init__(self, data: memoryview, copies: bool = True) -> None:
        """Without `copies`, `read` gives views, which not every client takes."""
        self._data, self._copies = data, copies
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int | None = -1) -> Any:
        piece = self._data[self._position :][: None if size is None or size < 0 else size]
        self._position += len(piece)
        return bytes(piece) if self._copies else piece

    def close(self) -> None:
        """Do nothing: aiohttp closes what it has sent, and botocore sends it again after a redirect."""

    def __exit__(self, *exception: Any) -> None:
        self._data = memoryview(b"")  # the request itself lingers, in reference cycles
