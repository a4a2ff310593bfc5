"""Bringing whole tensors to rank 0, one at a time, from the ranks that own their pieces."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from msgspec.msgpack import decode, encode

from distckpt.format.index import Box, Dims, Layout
from distckpt.format.memory import Run, bytes_of, host_bytes, is_flat, whole_runs
from distckpt.format.placement import Placement
from distckpt.format.planners import Deferred, Pieces
from distckpt.runtime.line import LARGEST_VALUE
from distckpt.runtime.ranks import Ranks
from distckpt.runtime.requests import ask, serving

_SENT_AHEAD = 256 << 10
"""Bytes of small pieces, such as RNG states, that each rank sends unasked, to save rank 0 the round trips."""

_Sent = list[tuple[str, Dims, bytes]]
_Request = tuple[str, Dims, list[int], tuple[int, int] | None]


class Gathering:
    def __init__(self, ranks: Ranks, owned: Mapping[str, Pieces]) -> None:
        """Collective. `owned` is this rank's pieces, by address."""
        self._ranks, self._owned = ranks, owned
        self._pieces = {(where, tuple(at)): data for where, each in owned.items() for at, data in each.pieces}
        self._received: dict[tuple[str, Dims], bytes] = {}
        if ranks.size > 1:
            ranks.decide("gathering", self._small_pieces, self._receive, (_Sent, None))

    def serving(self) -> AbstractContextManager[None]:
        """All ranks stay in this block while rank 0 reads the `whole` tensors."""
        return serving(self._ranks, self._send) if self._pieces and not self._ranks.leads else nullcontext()

    def whole(self, placement: Placement) -> dict[str, Pieces]:
        """On rank 0: every tensor, to be fetched when it is read."""
        tensors: dict[str, Pieces] = {}
        for where, dtype, layout in placement.stored():
            mine = self._owned.get(where)
            if mine is not None and len(layout.boxes) == 1:
                tensors[where] = mine
            else:
                element = getattr(torch, dtype)
                fetch = partial(self._assemble, where, element, layout)
                tensors[where] = Deferred(
                    element, layout.shape, fetch, frozen=mine is not None and mine.frozen
                )
        return tensors

    def _small_pieces(self) -> _Sent:
        sent: _Sent = []
        room = 0 if self._ranks.leads else _SENT_AHEAD
        for (where, offsets), data in (
            sorted(self._pieces.items(), key=lambda pair: pair[1].nbytes) if room else ()
        ):
            if (room := room - data.nbytes) < 0:
                break
            sent.append((where, offsets, bytes(host_bytes(data))))
            del self._pieces[where, offsets]
        return sent

    def _receive(self, offers: list[_Sent]) -> None:
        self._received = {(where, offsets): data for sent in offers for where, offsets, data in sent}

    def _send(self, message: bytes) -> bytes:
        where, offsets, prefix, rows = decode(message, type=_Request)
        data = self._pieces[where, offsets]
        if rows is not None:
            data = data[tuple(prefix)][slice(*rows)]
        return bytes(host_bytes(data))

    def _assemble(self, where: str, dtype: torch.dtype, layout: Layout) -> torch.Tensor:
        whole = torch.empty(layout.shape, dtype=dtype, device="cpu")
        remote: list[tuple[Box, Run]] = []
        for box in layout.boxes:
            if box.writer == 0:
                _region(whole, box).copy_(self._pieces[where, box.offsets].detach())
            elif (data := self._received.get((where, box.offsets))) is not None:
                _fill(_region(whole, box), data)
            else:
                remote += [(box, run) for run in whole_runs(box.sizes, dtype.itemsize, LARGEST_VALUE)]
        for (box, run), data in zip(remote, self._fetch(where, remote), strict=True):
            _fill(_region(whole, box)[run.target], data)
        return whole

    def _fetch(self, where: str, runs: list[tuple[Box, Run]]) -> Iterator[bytes]:
        requests = []
        for box, run in runs:
            *prefix, rows = run.target or [None]
            bounds = (rows.start, rows.stop) if isinstance(rows, slice) else None
            requests.append((box.writer, encode((where, box.offsets, prefix, bounds))))
        return ask(self._ranks, requests)


def _region(whole: torch.Tensor, box: Box) -> torch.Tensor:
    return whole[tuple(slice(at, at + size) for at, size in zip(box.offsets, box.sizes, strict=True))]


def _fill(target: torch.Tensor, data: bytes) -> None:
    flat = target if is_flat(target) else torch.empty(target.shape, dtype=target.dtype, device="cpu")
    bytes_of(flat)[:] = data
    if flat is not target:
        target.copy_(flat)
