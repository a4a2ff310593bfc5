"""Reading through rank 0 the files that this rank cannot see: on separate disks, or not yet over NFS."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from msgspec.msgpack import decode, encode

from distckpt.format.stored import StoredCheckpoint
from distckpt.runtime.line import LARGEST_VALUE
from distckpt.runtime.ranks import Ranks
from distckpt.runtime.requests import ask, serving
from distckpt.storage import MissingFileError, Storage
from distckpt.storage.base import Reader, Span


def relaying(ranks: Ranks, stored: StoredCheckpoint) -> AbstractContextManager[None]:
    """On rank 0: hand out the checkpoint's bytes. The ranks that ask verify them."""

    def read(message: bytes) -> bytes:
        path, start, end = decode(message, type=tuple[str, int, int])
        data = bytearray(end - start)
        with stored.open_unverified(path.removeprefix(f"{stored.directory}/"), [(start, end)]) as reader:
            reader.read_into(start, memoryview(data))
        return bytes(data)

    return serving(ranks, read)


class RelayedSource:
    """Reads from the storage, and from rank 0 once the storage has lacked a file."""

    def __init__(self, ranks: Ranks, storage: Storage, visible: bool) -> None:
        self.ranks, self.storage, self.visible = ranks, storage, visible

    def threads_for(self, size: int) -> int:
        return self.storage.threads_for(size) if self.visible else 1

    def url(self, path: str = "") -> str:
        return self.storage.url(path)

    @contextmanager
    def open(self, path: str, spans: Sequence[Span]) -> Iterator[Reader]:
        with ExitStack() as stack:
            yield _RelayedReader(self, path, spans, stack)


class _RelayedReader:
    def __init__(self, source: RelayedSource, path: str, spans: Sequence[Span], stack: ExitStack) -> None:
        self._source, self._path, self._spans, self._stack = source, path, spans, stack
        self._direct: Reader | None = None
        self._ahead: Iterator[tuple[Span, bytes]] | None = None
        self._chunk: tuple[Span, bytes] = (0, 0), b""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        source = self._source
        if source.visible:
            try:
                self._direct = self._direct or self._stack.enter_context(
                    source.storage.open(self._path, self._spans)
                )
                return self._direct.read_into(offset, buffer)
            except MissingFileError:
                source.visible = False
        while buffer:
            (start, end), data = self._chunk_at(offset)
            count = min(len(buffer), end - offset)
            buffer[:count] = memoryview(data)[offset - start : offset - start + count]
            offset, buffer = offset + count, buffer[count:]
        return None

    def _chunk_at(self, offset: int) -> tuple[Span, bytes]:
        if self._ahead is None or offset < self._chunk[0][0]:
            chunks = [
                (at, min(at + LARGEST_VALUE, end))
                for start, end in self._spans
                for at in range(max(start, offset), end, LARGEST_VALUE)
            ]
            answers = ask(self._source.ranks, ((0, encode((self._path, *chunk))) for chunk in chunks))
            self._ahead, self._chunk = zip(chunks, answers, strict=True), ((0, 0), b"")
        while offset >= self._chunk[0][1]:
            self._chunk = next(self._ahead)
        return self._chunk
