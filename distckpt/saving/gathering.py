"""Bringing whole tensors to rank 0 as it writes them, from the ranks that own their pieces."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice

import torch
from msgspec.msgpack import decode, encode

from distckpt.comm import transport
from distckpt.comm.ranks import Ranks
from distckpt.errors import Outcome
from distckpt.format.index import Box, Dims, Layout, Sharing
from distckpt.format.memory import (
    Stretch,
    bytes_of,
    copy_into,
    host_bytes,
    is_flat,
    region,
    stream,
    whole_runs,
)
from distckpt.format.snapshot import Shards
from distckpt.saving.ownership import Ownership

_SENT_AHEAD = 256 << 10
"""Bytes of small pieces, such as RNG states, that each rank sends unasked, to save rank 0 the round trips."""

_Place = tuple[str, Dims]
"""A piece's address and offsets."""
_Request = tuple[_Place, list[int], tuple[int, int] | None]


@contextmanager
def gathering(
    ranks: Ranks, owned: Mapping[str, Shards], ownership: Ownership | None, outcome: Outcome | None = None
) -> Iterator[dict[str, Shards]]:
    """Gives rank 0 every tensor, to be fetched when it is written. Other ranks serve theirs, and get none."""
    pieces = {(where, tuple(at)): data for where, shards in owned.items() for at, data in shards.pieces}
    with ranks.together("gathering", outcome):
        small = {} if ranks.leads else _small_pieces(pieces)
        received = dict(chain(*ranks.gather(list(small.items()), list[tuple[_Place, bytes]])))
    if ownership is None:
        with transport.serving(ranks, partial(_send, pieces)) if len(small) < len(pieces) else nullcontext():
            yield {}
        return
    whole, gatherer = {}, _Gatherer(ranks, pieces, received)
    for where, dtype, layout in ownership.stored():
        mine = owned.get(where)
        if mine is not None and len(layout.boxes) == 1:
            whole[where] = mine
            continue
        element, frozen = getattr(torch, dtype), mine is not None and mine.frozen
        in_rows = all(box.sizes[1:] == layout.shape[1:] for box in layout.boxes)
        whole[where] = Shards(
            element,
            layout.shape,
            (),
            Sharing.WRAPPED,
            frozen=frozen,
            fetch=partial(gatherer.assemble, where, element, layout),
            stream=partial(gatherer.stream, where, element, layout) if in_rows else None,
        )
    yield whole


def _small_pieces(pieces: Mapping[_Place, torch.Tensor]) -> dict[_Place, bytes]:
    small, room = {}, _SENT_AHEAD
    for place, data in sorted(pieces.items(), key=lambda pair: pair[1].nbytes):
        if (room := room - data.nbytes) < 0:
            break
        small[place] = bytes(host_bytes(data))
    return small


def _send(pieces: Mapping[_Place, torch.Tensor], request: bytes) -> memoryview:
    place, prefix, rows = decode(request, type=_Request)
    return host_bytes(pieces[place] if rows is None else pieces[place][tuple(prefix)][slice(*rows)])


@dataclass(frozen=True)
class _Gatherer:
    ranks: Ranks
    own: Mapping[_Place, torch.Tensor]
    received: Mapping[_Place, bytes]
    idle: list[memoryview] = field(default_factory=list)
    """Buffers that `stream` has used. New memory would cost more than the transfer."""

    def assemble(self, where: str, dtype: torch.dtype, layout: Layout) -> torch.Tensor:
        whole = torch.empty(layout.shape, dtype=dtype, device="cpu")
        remote: list[tuple[int, bytes, torch.Tensor]] = []
        for box in layout.boxes:
            place, target = (where, box.offsets), region(whole, box.offsets, box.sizes)
            if box.writer == 0:
                copy_into(target, self.own[place].detach())
            elif place in self.received:
                bytes_of(flat := _flat(target))[:] = self.received[place]
                target.copy_(flat)
            else:
                requests = _requests(place, box, dtype)
                remote += [(box.writer, request, target[run.target]) for request, run in requests]
        buffers: deque[torch.Tensor] = deque()

        def fetches() -> Iterator[transport.Fetch]:
            for rank, request, target in remote:
                buffers.append(_flat(target))
                yield transport.Fetch(rank, request, bytes_of(buffers[-1]))

        for (*_, target), _ in zip(remote, transport.fetch_into(self.ranks, fetches()), strict=True):
            target.copy_(buffers.popleft())
        return whole

    def stream(self, where: str, dtype: torch.dtype, layout: Layout) -> Iterator[memoryview]:
        """A tensor that is cut into whole rows needs no assembly: its pieces follow one another."""
        boxes = sorted(layout.boxes, key=lambda box: box.offsets)
        requests = {
            box.offsets: list(_requests(place, box, dtype))
            for box in boxes
            if box.writer and (place := (where, box.offsets)) not in self.received
        }
        buffers: deque[memoryview] = deque()

        def fetches() -> Iterator[transport.Fetch]:
            for box in boxes:
                for request, run in requests.get(box.offsets, ()):
                    buffers.append(self._buffer())
                    size = math.prod(run.shape) * dtype.itemsize
                    yield transport.Fetch(box.writer, request, buffers[-1][:size])

        with closing(transport.fetch_into(self.ranks, fetches())) as arrivals:
            for box in boxes:
                if box.writer == 0:
                    yield from stream(self.own[where, box.offsets])
                elif box.offsets not in requests:
                    yield memoryview(self.received[where, box.offsets])
                for fetch in islice(arrivals, len(requests.get(box.offsets, ()))):
                    yield fetch.into
                    self.idle.append(buffers.popleft())

    def _buffer(self) -> memoryview:
        try:
            return self.idle.pop()
        except IndexError:
            return bytes_of(torch.empty(transport.LARGEST_FETCH, dtype=torch.uint8, device="cpu"))


def _requests(place: _Place, box: Box, dtype: torch.dtype) -> Iterator[tuple[bytes, Stretch]]:
    for run in whole_runs(box.sizes, dtype.itemsize, transport.LARGEST_FETCH):
        *prefix, rows = run.target or [None]
        yield encode((place, prefix, (rows.start, rows.stop) if isinstance(rows, slice) else None)), run


def _flat(target: torch.Tensor) -> torch.Tensor:
    """Where to receive the target's bytes. Copying a tensor onto itself costs nothing."""
    return target if is_flat(target) else torch.empty(target.shape, dtype=target.dtype, device="cpu")
