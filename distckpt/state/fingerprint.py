"""Fingerprints of tensors' bits, computed on the device that holds them.

A fingerprint is the sum, modulo 2**64, of each element's bits times a weight for its place in the whole
tensor. So those of a tensor's pieces add up to one value, however it is cut and wherever it lives. A weight
is a product of odd, pseudo-random factors for each axis. A change to one element of up to 32 bits always
shows, and any other goes unseen about once in 2**30 times at worst. It is no defence against a forger.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch

from distckpt.format.index import Dims
from distckpt.format.memory import require_memory
from distckpt.format.snapshot import Piece
from distckpt.state.shards import on_xla

_HOST_SLAB, _DEVICE_SLAB = 1 << 17, 1 << 22
"""Elements at a time, each with a product of 8 bytes: within the cache, or enough to hide a launch."""

_PERIOD = 4096
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def fingerprints(pieces: Sequence[Piece], progress: Callable[[], None] = lambda: None) -> list[int]:
    """One for each piece. It covers neither the dtype nor the whole shape, and is 0 for an empty piece.

    Alike pieces are done together, and each device is waited for once, so pass many in one call.
    """
    alike: dict[tuple[object, ...], list[tuple[int, torch.Tensor]]] = defaultdict(list)
    sums: dict[torch.device, tuple[list[int], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
    weights = cache(_weights)
    with torch.no_grad():
        for number, (offsets, data) in enumerate(pieces):
            if data.numel():
                bits = _bits(data)
                alike[tuple(offsets), bits.shape, bits.dtype, bits.device].append((number, bits))
        for members in alike.values():
            number, like = members[0]
            origin = (*pieces[number].offsets, 0)[: like.ndim]
            numbers, parts = sums[like.device]
            for batch, offsets, stack in _batches(members, origin):
                # A long axis has weights as large as the slab, which are not worth keeping.
                make = weights if max(stack.shape[1:], default=0) <= 16 * _PERIOD else _weights
                parts.append(_weighted_sums(stack, offsets, partial(make, like.device)))
                numbers += batch
                progress()
        totals = [0] * len(pieces)
        for numbers, parts in sums.values():
            for number, part in zip(numbers, torch.cat(parts).tolist(), strict=True):
                totals[number] = (totals[number] + part) % 2**64
    return totals


def combined(parts: Iterable[int]) -> int:
    """A tensor's fingerprint from those of its pieces. Replicas, which have equal offsets, count once."""
    return sum(parts) % 2**64


def _bits(data: torch.Tensor) -> torch.Tensor:
    """As integers of at most 32 bits, so that a product keeps every bit. Wider elements get a last axis."""
    require_memory(data)
    data = (data.cpu() if on_xla(data) else data).resolve_conj().resolve_neg()
    if data.itemsize > 4:
        return data.unsqueeze(-1).view(torch.int32)
    return data.view(_INTEGERS[data.itemsize])


def _batches(
    members: list[tuple[int, torch.Tensor]], origin: Dims
) -> Iterator[tuple[list[int], Dims, torch.Tensor]]:
    """Stacks of small tensors, or of one slab of a large one, with their numbers and offsets."""
    like = members[0][1]
    limit = _HOST_SLAB if like.is_cpu else _DEVICE_SLAB
    if (count := limit // like.numel()) > 1:
        for start in range(0, len(members), count):
            batch = members[start : start + count]
            yield [number for number, _ in batch], origin, torch.stack([bits for _, bits in batch])
        return
    for number, bits in members:
        for offsets, slab in _slabs(origin, bits, limit):
            yield [number], offsets, slab[None]


def _slabs(offsets: Dims, bits: torch.Tensor, limit: int) -> Iterator[Piece]:
    if bits.numel() <= limit:
        yield Piece(offsets, bits)
        return
    axis, size = next((axis, size) for axis, size in enumerate(bits.shape) if size > 1)
    rows = max(limit * size // bits.numel(), 1)
    for start in range(0, size, rows):
        moved = (*offsets[:axis], offsets[axis] + start, *offsets[axis + 1 :])
        yield from _slabs(moved, bits.narrow(axis, start, min(rows, size - start)), limit)


def _weighted_sums(
    stack: torch.Tensor, offsets: Dims, weights: Callable[[int, int, int], torch.Tensor]
) -> torch.Tensor:
    for axis in reversed(range(len(offsets))):
        stack = (stack * weights(axis, offsets[axis], stack.shape[-1])).sum(-1)
    return stack.long()


def _weights(device: torch.device, axis: int, start: int, length: int) -> torch.Tensor:
    """Each is a factor for its period times one for its place in it, so that the host makes only a few."""
    first, within = divmod(start, _PERIOD)
    periods = _factors(2 * axis, first, (within + length - 1) // _PERIOD + 1)
    if len(periods) == 1:
        return (periods * _factors(2 * axis + 1, within, length)).to(device)
    places = _factors(2 * axis + 1, 0, _PERIOD)
    return (periods.to(device)[:, None] * places.to(device)).flatten()[within : within + length]


def _factors(series: int, start: int, count: int) -> torch.Tensor:
    """SplitMix64's outputs, made odd. Checkpoints hold fingerprints, so these can never change."""
    u64 = np.uint64
    bits = (np.arange(start + 1, start + count + 1, dtype=u64) + u64(series << 48)) * u64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> u64(27))) * u64(0x94D049BB133111EB)
    return torch.from_numpy(((bits ^ (bits >> u64(31))) | u64(1)).view(np.int64))
