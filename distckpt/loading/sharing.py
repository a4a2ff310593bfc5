"""Reading once what many ranks need, as under DDP or HSDP, and passing it on from tensor to tensor.

The ranks that want the same pieces form a ring. Each reads its part from storage, and fetches the rest from
the rank before it while it serves the one after. So none sends or receives more than one copy, however many
there are. Ranks that all read through a page cache need none of this: it holds one copy for each node.
"""

import enum
import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
import xxhash
from msgspec.msgpack import decode, encode

from distckpt.comm import transport
from distckpt.comm.failures import ABANDONED
from distckpt.comm.ranks import Ranks
from distckpt.errors import Outcome, Result, name_ranks
from distckpt.format.index import Index
from distckpt.format.memory import bytes_of, copy_into, host_bytes, is_flat, whole_runs
from distckpt.format.relay import FallbackSource, PeerSource
from distckpt.format.snapshot import Piece
from distckpt.format.stored import Source
from distckpt.state.adapter import Restore

logger = logging.getLogger("distckpt")

_SMALLEST_BUNDLE = 1 << 20
"""Less is read sooner than the ranks connect."""

_TOPIC = "sharing"


class Access(enum.IntEnum):
    """How a rank gets at a checkpoint's files."""

    CACHED = enum.auto()
    REMOTE = enum.auto()
    RELAYED = enum.auto()


class _Wanted(NamedTuple):
    item: str
    key: str
    piece: Piece


class _Role(NamedTuple):
    """A rank's place in a ring. It reads from `first` to `last` of a bundle that is cut into `parts`."""

    before: int
    first: int
    last: int
    parts: int


def agree_on_access(ranks: Ranks, source: Source) -> Access | None:
    """Ends a phase. This rank's access, or None if no rank has anything to gain from sharing."""
    source = source.current if isinstance(source, FallbackSource) else source
    if isinstance(source, PeerSource) or getattr(source, "servers", None):
        access = Access.RELAYED
    else:
        access = Access.REMOTE if "://" in source.url() else Access.CACHED
    shares = ranks.decide(access, Access, lambda each: len(each) > 1 and max(each) > Access.CACHED, bool)
    return access if shares else None


def read_once(
    ranks: Ranks,
    access: Access | None,
    index: Index,
    restores: Mapping[str, Restore],
    read: Callable[[Mapping[str, Restore]], None],
) -> None:
    """Fill the targets of `restores`. `read` is a phase that does so from storage."""
    if access is None:
        read(restores)
        return
    with ranks.together("finding what the ranks share"):
        bundles = _bundles(index, restores)
        offers = ranks.gather((access, list(bundles)), tuple[Access, list[str]])
        roles, any_ring = ranks.scatter(everyones := _roles(offers), dict[str, _Role], any(everyones), bool)
    rings = {name: _Ring(bundles[name], role) for name, role in sorted(roles.items())}
    read(_without(restores, [each for ring in rings.values() for each in ring.unread]))
    if any_ring and (spoiled := _pass_on(ranks, rings)):
        if ranks.leads:
            logger.warning(
                "data changed on its way to %s, so every rank reads the checkpoint itself. "
                "Check that node's network and memory.",
                name_ranks(spoiled),
            )
        read(restores)
    else:  # nothing is left to read, but only now can what came in packs be unpacked
        read({name: replace(each, targets={}) for name, each in restores.items()})


def _pass_on(ranks: Ranks, rings: Mapping[str, "_Ring"]) -> list[int]:
    """Returns the ranks that did not receive what was read. All take their rings in one order."""

    def send(request: bytes) -> bytes | memoryview:
        name, number = decode(request, type=tuple[str, int | None])
        return rings[name].checksum_of_sent() if number is None else rings[name].send(number)

    with transport.serving(ranks, send, _TOPIC):
        try:
            with ranks.together("sharing what was read", Outcome(Result.PARTLY_LOADED)):
                intact = [ring.receive(ranks, name) for name, ring in rings.items()]
                return ranks.decide(all(intact), bool, _spoiled, list[int])
        finally:
            for ring in rings.values():
                ring.end()


def _spoiled(intact: list[bool]) -> list[int]:
    return [rank for rank, each in enumerate(intact) if not each]


def _bundles(index: Index, restores: Mapping[str, Restore]) -> dict[str, list[_Wanted]]:
    """The pieces that are the same on every rank that wants them, under a hash of what they are.

    An item's whole tensors are one bundle and its shards another, as different ranks may share them.
    """
    wanted = [
        _Wanted(name, key, piece)
        for name, restore in restores.items()
        for key in sorted(restore.targets)
        for piece in restore.targets[key]
        if type(piece.data) in (torch.Tensor, torch.nn.Parameter) and piece.data.numel()
    ]
    kinds: dict[tuple[str, bool], list[_Wanted]] = defaultdict(list)
    for each in _with_memory_of_their_own(wanted):
        copy, *others = index.items[each.item].tensors[each.key]
        shape, (offsets, data) = index.layouts[copy.layout].shape, each.piece
        if others or len(shape) != data.ndim:
            continue
        if all(at + size <= most for at, size, most in zip(offsets, data.shape, shape, strict=True)):
            kinds[each.item, data.shape == shape].append(each)
    bundles = {}
    for bundle in kinds.values():
        if sum(each.piece.data.nbytes for each in bundle) >= _SMALLEST_BUNDLE:
            what = [(item, key, [*at], [*data.shape], str(data.dtype)) for item, key, (at, data) in bundle]
            bundles[xxhash.xxh3_128_hexdigest(ascii(what).encode())] = bundle
    return bundles


def _with_memory_of_their_own(wanted: list[_Wanted]) -> list[_Wanted]:
    """Memory that two pieces fill could change while it is passed on."""
    spans = []
    for number, (_, _, (_, data)) in enumerate(wanted):
        last = sum((size - 1) * step for size, step in zip(data.shape, data.stride(), strict=True))
        spans.append((str(data.device), start := data.data_ptr(), start + (last + 1) * data.itemsize, number))
    shared, furthest = set(), ("", 0, 0)
    for device, start, end, number in sorted(spans):
        if (device, start) < furthest[:2]:
            shared |= {number, furthest[2]}
        furthest = max(furthest, (device, end, number))
    return [each for number, each in enumerate(wanted) if number not in shared]


def _roles(offers: list[tuple[Access, list[str]]]) -> list[dict[str, _Role]]:
    """Ranks with a page cache read a whole bundle. If there are none, those with the best access split it."""
    members = defaultdict(list)
    for rank, (_, names) in enumerate(offers):
        for name in names:
            members[name].append(rank)
    roles: list[dict[str, _Role]] = [{} for _ in offers]
    for name, ring in members.items():
        access = [offers[rank][0] for rank in ring]
        if len(ring) == 1 or max(access) is Access.CACHED:
            continue
        parts, first = access.count(best := min(access)), 0
        for at, rank in enumerate(ring):
            if best is Access.CACHED:
                roles[rank][name] = _Role(ring[at - 1], 0, int(access[at] is best), 1)
            else:
                roles[rank][name] = _Role(ring[at - 1], first, first := first + (access[at] is best), parts)
    return roles


def _without(restores: Mapping[str, Restore], unread: list[_Wanted]) -> dict[str, Restore]:
    left_out = {id(each.piece) for each in unread}
    return {
        name: replace(
            restore,
            unpack=lambda: None,
            targets={
                key: [piece for piece in pieces if id(piece) not in left_out]
                for key, pieces in restore.targets.items()
            },
        )
        for name, restore in restores.items()
    }


class _Ring:
    """One bundle on this rank, as numbered slabs. A slab's checksum is taken when it is first seen here."""

    def __init__(self, bundle: list[_Wanted], role: _Role) -> None:
        self._before = role.before
        ends = list(accumulate(each.piece.data.nbytes for each in bundle))
        self._slabs: list[torch.Tensor] = []
        self.unread: list[_Wanted] = []
        earlier: list[int] = []
        later: list[int] = []
        for each, end in zip(bundle, ends, strict=True):
            data, count = each.piece.data.detach(), len(self._slabs)
            runs = whole_runs(tuple(data.shape), data.itemsize, transport.LARGEST_FETCH)
            self._slabs += (
                [data] if data.nbytes <= transport.LARGEST_FETCH else (data[r.target] for r in runs)
            )
            if not role.first <= (part := (end - 1) * role.parts // ends[-1]) < role.last:
                self.unread.append(each)
                (earlier if part < role.first else later).extend(range(count, len(self._slabs)))
        self._order = (later + earlier)[::-1]
        """The order in which the rank before this one comes to have them."""
        self._missing, self._ended = set(self._order), False
        self._arrival = threading.Condition()
        self._checksums: dict[int, int] = {}
        self._sent: set[int] = set()

    def send(self, number: int) -> memoryview:
        with self._arrival:
            self._arrival.wait_for(lambda: self._ended or number not in self._missing)
        if self._ended:
            raise ABANDONED.error()
        data = host_bytes(self._slabs[number])
        if number not in self._checksums:
            self._checksums[number] = xxhash.xxh3_64_intdigest(data, number)
        self._sent.add(number)
        return data

    def checksum_of_sent(self) -> bytes:
        return self._sum(self._sent)

    def receive(self, ranks: Ranks, name: str) -> bool:
        """Whether all arrived as the rank before this one first saw it, and so as it was read."""
        if not self._order:
            return True
        buffers: deque[torch.Tensor] = deque()
        theirs = memoryview(bytearray(8))

        def fetches() -> Iterator[transport.Fetch]:
            for number in self._order:
                slab = self._slabs[number]
                buffers.append(
                    slab if is_flat(slab) else torch.empty(slab.shape, dtype=slab.dtype, device="cpu")
                )
                yield transport.Fetch(self._before, encode((name, number)), bytes_of(buffers[-1]), _TOPIC)
            yield transport.Fetch(self._before, encode((name, None)), theirs, _TOPIC)

        with closing(transport.fetch_into(ranks, fetches())) as arrivals, torch.inference_mode():
            for number, fetch in zip(self._order, arrivals, strict=False):
                self._checksums[number] = xxhash.xxh3_64_intdigest(fetch.into, number)
                if (buffer := buffers.popleft()) is not self._slabs[number]:
                    copy_into(self._slabs[number], buffer)
                with self._arrival:
                    self._missing.remove(number)
                    self._arrival.notify_all()
                ranks.progress()
            return next(arrivals).into == self._sum(set(self._order))

    def end(self) -> None:
        with self._arrival:
            self._ended = True
            self._arrival.notify_all()

    def _sum(self, numbers: set[int]) -> bytes:
        return (sum(self._checksums[number] for number in numbers) % (1 << 64)).to_bytes(8, "little")
