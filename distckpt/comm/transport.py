"""The one way in which bulk data moves between ranks: one serves, and another fetches into its own memory.

It travels through the store, off the training process group.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, islice
from typing import NamedTuple

from msgspec.msgpack import decode

from distckpt.comm.failures import blame
from distckpt.comm.ranks import Ranks
from distckpt.comm.store import (
    FAREWELL_SECONDS,
    LARGEST_VALUE,
    Store,
    StoreClient,
    delete,
    encode_message,
    peek,
    polls,
    put,
)
from distckpt.errors import Failure, RankTimeoutError
from distckpt.process.threads import Deadline, join

LARGEST_FETCH = LARGEST_VALUE
_IN_FLIGHT = 6

Read = Callable[[bytes], bytes | memoryview]
"""From a request to the bytes that it asks for."""


class Fetch(NamedTuple):
    rank: int
    request: bytes
    into: memoryview
    """Exactly as long as the answer, and at most `LARGEST_FETCH` bytes."""


@contextmanager
def serving(ranks: Ranks, read: Read) -> Iterator[None]:
    """Answer other ranks' requests from a thread, for the length of the block, once in a meeting."""
    if ranks.link is None:
        yield
        return
    client = StoreClient(ranks.link.boxes.store, ranks.timeout)
    queue = _queue_of(ranks, ranks.rank)
    stop = threading.Event()
    server = threading.Thread(
        target=_serve, args=(client, queue, read, stop, ranks.size), name="distckpt-serve", daemon=True
    )
    server.start()
    try:
        yield
    finally:
        stop.set()
        join(server, FAREWELL_SECONDS)
        client.close()


def fetch_into(ranks: Ranks, fetches: Iterable[Fetch]) -> Iterator[Fetch]:
    """Yield each fetch, in order, once its memory is filled. A few later ones are already under way."""
    fetches = iter(fetches)
    pending: deque[tuple[Fetch, str]] = deque()
    while True:
        pending += [(fetch, _ask(ranks, fetch)) for fetch in islice(fetches, _IN_FLIGHT - len(pending))]
        if not pending:
            return
        fetch, ticket = pending.popleft()
        fetch.into[:] = _answer(ranks, fetch.rank, ticket)
        yield fetch


def _ask(ranks: Ranks, fetch: Fetch) -> str:
    def send(store: Store) -> str:
        ticket = f"{queue}/{store.add(queue, 1)}"
        put(store, {ticket: fetch.request})
        return ticket

    assert ranks.link is not None
    queue = _queue_of(ranks, fetch.rank)
    return ranks.link.boxes.client.run(send)


def _queue_of(ranks: Ranks, rank: int) -> str:
    assert ranks.link is not None
    return f"{ranks.link.boxes.space}/requests/{ranks.link.meeting}/{rank}"


def _answer(ranks: Ranks, rank: int, ticket: str) -> bytes:
    assert ranks.link is not None
    client = ranks.link.boxes.client
    keys = [f"{ticket}/data", f"{ticket}/failure"]
    deadline = Deadline(1.25 * ranks.timeout)  # if the other rank's storage hangs, it says so first
    for _ in polls(2):
        if client.run(lambda store: store.check(keys)):
            break
        if deadline.passed:
            ranks.link.lost = ranks.link.meeting, rank
            raise RankTimeoutError(
                f"rank {rank} sent none of its data for {ranks.timeout:g} s, and has died or hangs. "
                "See its log."
            )
        ranks.progress()
    data, failure = client.run(lambda store: store.multi_get(keys))
    client.run(lambda store: delete(store, keys))
    if failure:
        raise blame({rank: decode(failure, type=Failure)}).error()
    return data


def _serve(client: StoreClient, queue: str, read: Read, stop: threading.Event, size: int) -> None:
    used = [queue]
    with suppress(RankTimeoutError):  # the rank's own thread finds the store gone too, and says so
        for number in count(1):
            ticket = f"{queue}/{number}"
            request = _next_request(client, ticket, stop, size)
            if request is None:
                break
            try:
                data, failure = bytes(read(request)), b""
            except Exception as error:
                data, failure = b"", encode_message(Failure.of(error, "sending data"))
            client.run(partial(put, values={f"{ticket}/data": data, f"{ticket}/failure": failure}))
            client.run(partial(delete, keys=[ticket]))
        # After a failure, the last requests and answers were never collected.
        last = client.run(lambda store: store.add(queue, 0))
        for number in range(max(1, last - _IN_FLIGHT * size), last + 1):
            used += [f"{queue}/{number}{suffix}" for suffix in ("", "/data", "/failure")]
        client.run(lambda store: delete(store, used))


def _next_request(client: StoreClient, ticket: str, stop: threading.Event, size: int) -> bytes | None:
    for _ in polls(size, sleep=stop.wait):
        if stop.is_set():
            break
        if (request := client.run(lambda store: peek(store, ticket))) is not None:
            return request
    return None
