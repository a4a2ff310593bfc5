"""A value that grows with the job, from rank 0 to all. The store would send ranks x size bytes for it."""

from collections.abc import Callable
from contextlib import nullcontext
from threading import Event
from typing import Any, TypeVar, cast

import xxhash
from msgspec.msgpack import decode, encode

from distckpt.comm import transport
from distckpt.comm.failures import ABANDONED
from distckpt.comm.ranks import Ranks
from distckpt.errors import CheckpointError

T = TypeVar("T")

MOST_THROUGH_THE_STORE = 32 << 20
_BRANCHES = 8


def from_leader(ranks: Ranks, name: str, work: Callable[[], T], kind: Any) -> T:
    """Like `Ranks.on_leader`, once in a meeting for each name. A large result goes down a tree of ranks."""
    if ranks.link is None:
        return ranks.on_leader(name, work, kind)
    with ranks.together(name):
        ranks.gather(None, None)
        data = encode(work()) if ranks.leads else b""
        is_small = len(data) * (ranks.size - 1) <= MOST_THROUGH_THE_STORE
        sent = ranks.broadcast(
            data if is_small else (len(data), xxhash.xxh3_64_intdigest(data)), bytes | tuple[int, int]
        )
    return cast(T, decode(sent if isinstance(sent, bytes) else _down(ranks, name, data, *sent), type=kind))


def _down(ranks: Ranks, topic: str, own: bytes, size: int, checksum: int) -> memoryview:
    data, step = memoryview(bytearray(own or size)), transport.LARGEST_FETCH
    settled, whole = Event(), False

    def read(request: bytes) -> memoryview:
        settled.wait()
        if not whole:
            raise ABANDONED.error()
        return data[decode(request, type=int) :][:step]

    has_branches = ranks.rank * _BRANCHES + 1 < ranks.size
    with (
        transport.serving(ranks, read, topic) if has_branches else nullcontext(),
        ranks.together("passing it on"),
    ):
        try:
            if not ranks.leads:
                parent = (ranks.rank - 1) // _BRANCHES
                parts = (
                    transport.Fetch(parent, encode(at), data[at:][:step], topic)
                    for at in range(0, size, step)
                )
                list(transport.fetch_into(ranks, parts))
                if xxhash.xxh3_64_intdigest(data) != checksum:
                    raise CheckpointError(
                        f"data changed on its way from rank {parent}. Check the network, and try again."
                    )
            whole = True
        finally:
            settled.set()
    return data
