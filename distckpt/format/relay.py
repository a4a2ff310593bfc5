"""Reading through another rank the files that this one cannot see: on separate disks, or not yet over NFS."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from msgspec.msgpack import decode, encode

from distckpt.comm import transport
from distckpt.comm.ranks import Ranks
from distckpt.format.stored import Source, open_listed
from distckpt.storage import MissingFileError
from distckpt.storage.base import Reader, Span
from distckpt.storage.buffers import allocate


def relaying(ranks: Ranks, source: Source, topic: str = "") -> AbstractContextManager[None]:
    """Hand out this rank's files to a `PeerSource`. The ranks that ask verify them."""

    def read(request: bytes) -> memoryview:
        path, start, end = decode(request, type=tuple[str, int, int])
        data = allocate(end - start)
        with open_listed(source, path, [(start, end)]) as reader:
            reader.read_into(start, data)
        return data

    return transport.serving(ranks, read, topic)


@dataclass(frozen=True)
class PeerSource:
    """The files as the rank `peer` reads them."""

    ranks: Ranks
    peer: int
    describe: Callable[[str], str]
    topic: str = ""

    def threads_for(self, size: int) -> int:
        return 1

    def url(self, path: str = "") -> str:
        return self.describe(path)

    def open(self, path: str, spans: Sequence[Span]) -> AbstractContextManager[Reader]:
        return closing(_PeerReader(self, path, spans))


class _PeerReader:
    def __init__(self, source: PeerSource, path: str, spans: Sequence[Span]) -> None:
        self._source, self._path, self._spans = source, path, spans
        self._ahead: Iterator[tuple[Span, transport.Fetch]] | None = None
        self._start, self._data = 0, memoryview(b"")

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._ahead is None or offset < self._start:
            self._ahead, self._start, self._data = self._fetch_from(offset), 0, memoryview(b"")
        while buffer:
            while offset >= self._start + len(self._data):
                (self._start, _), fetch = next(self._ahead)
                self._data = fetch.into
            found = self._data[offset - self._start :][: len(buffer)]
            buffer[: len(found)] = found
            offset, buffer = offset + len(found), buffer[len(found) :]

    def close(self) -> None:
        self._ahead = None  # which ends the fetches that are under way

    def _fetch_from(self, offset: int) -> Iterator[tuple[Span, transport.Fetch]]:
        chunks = [
            (at, min(at + transport.LARGEST_FETCH, end))
            for start, end in self._spans
            for at in range(max(start, offset), end, transport.LARGEST_FETCH)
        ]
        source = self._source
        fetches = (
            transport.Fetch(
                source.peer,
                encode((self._path, start, end)),
                allocate(end - start),
                source.topic,
            )
            for start, end in chunks
        )
        return zip(chunks, transport.fetch_into(self._source.ranks, fetches), strict=True)


@dataclass(frozen=True)
class RoutedSource:
    """Each file from the rank that `servers` names for it, and from `own` if it names none."""

    ranks: Ranks
    own: Source
    servers: Mapping[str, int]
    topic: str = ""

    def threads_for(self, size: int) -> int:
        return 1 if self.servers else self.own.threads_for(size)

    def url(self, path: str = "") -> str:
        return self.own.url(path)

    def open(self, path: str, spans: Sequence[Span]) -> AbstractContextManager[Reader]:
        if (peer := self.servers.get(path)) is None:
            return self.own.open(path, spans)
        return PeerSource(self.ranks, peer, self.url, self.topic).open(path, spans)


class FallbackSource:
    """One source until it has lacked a file, and from then on the other."""

    def __init__(self, first: Source, second: Source) -> None:
        self.current, self.second = first, second

    def threads_for(self, size: int) -> int:
        return self.current.threads_for(size)

    def url(self, path: str = "") -> str:
        return self.current.url(path)

    @contextmanager
    def open(self, path: str, spans: Sequence[Span]) -> Iterator[Reader]:
        with ExitStack() as stack:
            yield _FallbackReader(self, cache(lambda source: stack.enter_context(source.open(path, spans))))


class _FallbackReader(NamedTuple):
    source: FallbackSource
    reader_of: Callable[[Any], Reader]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with suppress(MissingFileError):
            return self.reader_of(self.source.current).read_into(offset, buffer)
        self.source.current = self.source.second
        return self.reader_of(self.source.second).read_into(offset, buffer)
