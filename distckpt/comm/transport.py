"""The one way in which bulk data moves between ranks: one serves, and another fetches into its own memory.

Any rank may do both at once. Two ranks connect at the first fetch, for the rest of the meeting, and each
end has a thread. A connection that breaks is made again, in the end through the store, so a fetch fails
only if the other rank's `read` does or if that rank is silent for the timeout.
"""

import queue
import secrets
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, islice
from typing import NamedTuple, cast

from msgspec.msgpack import decode, encode

from distckpt.comm.connections import Connection, Disconnected, StoreConnection, fastest, take
from distckpt.comm.failures import blame
from distckpt.comm.ranks import Ranks, close_all
from distckpt.comm.store import FAREWELL_SECONDS, LARGEST_VALUE, Store, delete, encode_message, polls, put
from distckpt.errors import CheckpointError, Failure, RankTimeoutError
from distckpt.process.threads import Deadline, delaying_exit

LARGEST_FETCH = LARGEST_VALUE
_IN_FLIGHT = 6

Read = Callable[[bytes], bytes | memoryview]
"""From a request to the bytes that it asks for, which must then stay as they are.

Requests from one rank come one at a time, and those from several ranks on several threads at once.
"""


class Fetch(NamedTuple):
    rank: int
    request: bytes
    into: memoryview
    """Exactly as long as the answer, and at most `LARGEST_FETCH` bytes."""
    topic: str = ""
    """Which of the rank's `serving` blocks is to answer."""


@contextmanager
def serving(ranks: Ranks, read: Read, topic: str = "") -> Iterator[None]:
    """Answer other ranks' requests for the length of the block, once in a meeting for each topic."""
    if ranks.link is None:
        yield
        return
    listener = _Listener(ranks, read, topic)
    try:
        yield
    finally:
        close_all([listener])
        close_all(listener.servers)


def fetch_into(ranks: Ranks, fetches: Iterable[Fetch]) -> Generator[Fetch, None, None]:
    """Yield each fetch, in order, once its memory is filled. From this call on, a few are under way.

    Their memory is written to until the iterator is closed or dropped, or the meeting ends. Several threads
    may each run one.
    """
    next(arrivals := _arrivals(ranks, iter(fetches)))
    return cast("Generator[Fetch, None, None]", arrivals)


def _arrivals(ranks: Ranks, fetches: Iterator[Fetch]) -> Generator[Fetch | None, None, None]:
    pending: deque[_Job] = deque()
    try:
        pending.extend(_Job(ranks, fetch) for fetch in islice(fetches, _IN_FLIGHT - 1))
        yield None
        while True:
            pending.extend(_Job(ranks, fetch) for fetch in islice(fetches, 1))
            if not pending:
                return
            pending[0].wait(ranks)
            yield pending.popleft().fetch
    finally:
        for job in pending:
            job.cancel()


class _Endpoint(ABC):
    def __init__(self, ranks: Ranks, server: int, topic: str) -> None:
        assert ranks.link is not None
        self._boxes = ranks.link.boxes
        self._tickets = f"{self._boxes.space}/calls/{ranks.link.meeting}/{server}/{topic}"
        """The key that counts the calls to the server. Each call has a key below it."""
        self._closed = threading.Event()
        self._connections: list[Connection] = []
        self.error: Exception | None = None
        self.thread = threading.Thread(target=self._main, name="distckpt-transport", daemon=True)
        self.thread.start()

    @abstractmethod
    def _run(self) -> None: ...

    def _main(self) -> None:
        with delaying_exit():
            try:
                self._run()
            except Exception as error:
                self.error = error.with_traceback(None)

    @contextmanager
    def _connected(self, name: str, side: int, peer: int, try_gloo: bool = True) -> Iterator[Connection]:
        through = StoreConnection(self._boxes, f"{self._boxes.space}/{name}", side)
        self._hold(through)
        with fastest(through, peer, try_gloo) as connection:
            self._hold(connection)
            yield connection

    def _hold(self, connection: Connection) -> None:
        self._connections = [connection]
        if self._closed.is_set():
            raise Disconnected

    def _remove(self, keys: list[str]) -> None:
        with suppress(RankTimeoutError):
            self._boxes.client.run(lambda store: delete(store, keys), FAREWELL_SECONDS)

    def disconnect(self) -> None:
        for connection in self._connections:
            connection.close()

    def close(self) -> None:
        self._closed.set()
        self.disconnect()


class _Listener(_Endpoint):
    """Gives each rank that calls a server of its own."""

    def __init__(self, ranks: Ranks, read: Read, topic: str) -> None:
        self._answer = partial(_Server, ranks, read, topic)
        self.servers: list[_Server] = []
        super().__init__(ranks, ranks.rank, topic)

    def _run(self) -> None:
        try:
            for number in count(1):
                ticket = take(self._boxes, f"{self._tickets}/{number}", self._closed)
                self.servers.append(self._answer(*decode(ticket, type=tuple[str, int])))
        finally:
            self._remove([self._tickets])


class _Server(_Endpoint):
    def __init__(self, ranks: Ranks, read: Read, topic: str, name: str, peer: int) -> None:
        self._read, self._name, self._peer = read, name, peer
        super().__init__(ranks, ranks.rank, topic)

    def _run(self) -> None:
        with self._connected(self._name, 0, self._peer) as connection:
            while True:
                request, size = decode(connection.receive_message(), type=tuple[bytes, int])
                try:
                    data = memoryview(self._read(request))
                    if data.nbytes != size:  # gloo would abort the other rank, or leave old bytes in place
                        raise CheckpointError(f"{size} bytes were asked for, and it has {data.nbytes}.")
                except Exception as error:
                    connection.send_message(encode_message(Failure.of(error, "sending data")))
                else:
                    connection.send_message(b"")
                    if size:
                        connection.send(data)
                connection.flush(but=2)  # the next read overlaps this answer


class _Job:
    def __init__(self, ranks: Ranks, fetch: Fetch) -> None:
        self.fetch, self.failure, self.cancelled = fetch, b"", False
        self.done, self.writing = threading.Event(), threading.Lock()
        with ranks.connecting:
            if (key := (fetch.rank, fetch.topic)) not in ranks.peers:
                ranks.peers[key] = _Client(ranks, *key)
        self._client = cast(_Client, ranks.peers[key])
        self._client.jobs.put(self)

    def wait(self, ranks: Ranks) -> None:
        assert ranks.link is not None
        rank, client = self.fetch.rank, self._client
        deadline = Deadline(1.25 * ranks.timeout)  # if the other rank's storage hangs, it says so first
        answered, excuse = client.answered, True
        while not self.done.wait(min(0.05, ranks.timeout / 8)):
            if client.error is not None:
                raise client.error
            if answered != client.answered:  # for another iterator, which asked first
                answered = client.answered
                deadline.renew()
            if deadline.passed:
                if excuse and _is_at_work(
                    ranks, rank
                ):  # perhaps waiting for a third rank, which it will name
                    deadline, excuse = Deadline(ranks.timeout), False
                    continue
                ranks.link.lost = ranks.link.meeting, rank
                raise RankTimeoutError(
                    f"rank {rank} sent none of its data for {ranks.timeout:g} s, and has died or hangs. "
                    "See its log."
                )
            ranks.progress()
        if self.failure:
            raise blame({rank: decode(self.failure, type=Failure)}).error()

    def cancel(self) -> None:
        self.cancelled = True
        if self.writing.acquire(timeout=FAREWELL_SECONDS / 4):
            self.writing.release()
        else:
            self._client.disconnect()


def _is_at_work(ranks: Ranks, rank: int) -> bool:
    assert ranks.link is not None
    boxes, deadline = ranks.link.boxes, Deadline(min(ranks.timeout / 4, 2 * ranks.beat_seconds + 1))
    before = boxes.notes([rank])[rank].beat
    for _ in polls(ranks.size):
        ranks.progress()
        if (beat := boxes.notes([rank])[rank].beat) != before or deadline.passed:
            break
    return beat != before


class _Client(_Endpoint):
    def __init__(self, ranks: Ranks, server: int, topic: str) -> None:
        self._server = server
        self.jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._asked: deque[_Job] = deque()
        self.answered = 0
        super().__init__(ranks, server, topic)

    def close(self) -> None:
        super().close()
        self.jobs.put(None)

    def _run(self) -> None:
        keys, answered = [self._tickets], -1
        try:
            while not self._closed.is_set():
                keys.append(self._call(name := secrets.token_hex(8)))
                try_gloo, answered = self.answered > answered, self.answered  # only while it gets somewhere
                with suppress(Disconnected), self._connected(name, 1, self._server, try_gloo) as connection:
                    self._fetch(connection)
        finally:
            self._remove(keys)  # the server may have ended before the call

    def _call(self, name: str) -> str:
        def call(store: Store) -> str:
            ticket = f"{self._tickets}/{store.add(self._tickets, 1)}"
            put(store, {ticket: encode((name, self._boxes.rank))})
            return ticket

        return self._boxes.client.run(call)

    def _fetch(self, connection: Connection) -> None:
        def ask(job: _Job) -> None:
            connection.send_message(encode((job.fetch.request, job.fetch.into.nbytes)))

        for earlier in self._asked:
            ask(earlier)
        while True:
            while not self._asked or (len(self._asked) < _IN_FLIGHT and not self.jobs.empty()):
                if (job := self.jobs.get()) is None:
                    return
                if not job.cancelled:
                    self._asked.append(job)
                    ask(job)
            self._receive(connection, self._asked[0])
            self._asked.popleft().done.set()
            self.answered += 1
            connection.flush(but=len(self._asked))

    def _receive(self, connection: Connection, job: _Job) -> None:
        job.failure = connection.receive_message()
        if (size := job.fetch.into.nbytes) and not job.failure:
            with job.writing:
                if not job.cancelled:
                    connection.receive(job.fetch.into)
                    return
            connection.receive(memoryview(bytearray(size)))
