"""One rank fetching data from another through the store, off the training process group."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, islice

from msgspec.msgpack import decode, encode

from distckpt.errors import RankTimeoutError
from distckpt.runtime.failure import Failure, blame
from distckpt.runtime.line import Line, Store, delete, peek, polls, put
from distckpt.runtime.mailboxes import FAREWELL_SECONDS
from distckpt.runtime.ranks import Ranks

_IN_FLIGHT = 6


@contextmanager
def serving(ranks: Ranks, handle: Callable[[bytes], bytes]) -> Iterator[None]:
    """Answer other ranks' requests from a thread, for the length of the block, once in a meeting.

    An answer may hold `LARGEST_VALUE` bytes.
    """
    if ranks.link is None:
        yield
        return
    line = Line(ranks.link.boxes.store, ranks.timeout)
    desk = _desk(ranks, ranks.rank)
    stop = threading.Event()
    server = threading.Thread(
        target=_serve, args=(line, desk, handle, stop, ranks.size), name="distckpt-serve", daemon=True
    )
    server.start()
    try:
        yield
    finally:
        stop.set()
        server.join(FAREWELL_SECONDS)
        line.close()


def ask(ranks: Ranks, requests: Iterable[tuple[int, bytes]]) -> Iterator[bytes]:
    """Put each request to the rank that it names, a few ahead, and yield the answers in order."""
    if ranks.link is None:
        return  # there is no one to ask, and so nothing
    line = ranks.link.boxes.line
    requests = iter(requests)
    tickets: deque[tuple[int, str]] = deque()

    def send(store: Store, desk: str, request: bytes) -> str:
        ticket = f"{desk}/{store.add(desk, 1)}"
        put(store, {ticket: request})
        return ticket

    while True:
        for rank, request in islice(requests, _IN_FLIGHT - len(tickets)):
            desk = _desk(ranks, rank)
            tickets.append((rank, line.run(lambda store, d=desk, r=request: send(store, d, r))))  # type: ignore[misc]
        if not tickets:
            return
        yield _answer(ranks, line, *tickets.popleft())


def _desk(ranks: Ranks, rank: int) -> str:
    assert ranks.link is not None
    return f"{ranks.link.boxes.space}/desk/{ranks.link.meeting}/{rank}"


def _answer(ranks: Ranks, line: Line, rank: int, ticket: str) -> bytes:
    keys = [f"{ticket}/data", f"{ticket}/failure"]
    for waited in polls(2):
        if line.run(lambda store: store.check(keys)):
            break
        if waited > ranks.timeout:
            assert ranks.link is not None
            ranks.link.lost = ranks.link.meeting, rank
            raise RankTimeoutError(
                f"rank {rank} sent none of its data for {ranks.timeout:g} s, and has died or hangs. "
                "See its log."
            )
        ranks.progress()
    data, failure = line.run(lambda store: store.multi_get(keys))
    line.run(lambda store: delete(store, keys))
    if failure:
        raise blame({rank: decode(failure, type=Failure)}).error()
    return data


def _serve(line: Line, desk: str, handle: Callable[[bytes], bytes], stop: threading.Event, size: int) -> None:
    used = [desk]
    with suppress(RankTimeoutError):  # the rank's own thread finds the store gone too, and says so
        for number in count(1):
            ticket = f"{desk}/{number}"
            request = _next_request(line, ticket, stop, size)
            if request is None:
                break
            try:
                data, failure = handle(request), b""
            except Exception as error:
                data, failure = b"", encode(Failure.of(error, "sending data"))
            _send_answer(line, ticket, {f"{ticket}/data": data, f"{ticket}/failure": failure})
        # After a failure, the last requests and answers were never collected.
        last = line.run(lambda store: store.add(desk, 0))
        for number in range(max(1, last - _IN_FLIGHT * size), last + 1):
            used += [f"{desk}/{number}{suffix}" for suffix in ("", "/data", "/failure")]
        line.run(lambda store: delete(store, used))


def _next_request(line: Line, ticket: str, stop: threading.Event, size: int) -> bytes | None:
    for _ in polls(size, sleep=stop.wait):
        if stop.is_set():
            break
        if (request := line.run(lambda store: peek(store, ticket))) is not None:
            return request
    return None


def _send_answer(line: Line, ticket: str, answer: dict[str, bytes]) -> None:
    line.run(lambda store: put(store, answer))
    line.run(lambda store: store.delete_key(ticket))
