"""Tensors that a load makes up from parts of saved ones. No data moves: only the reads are redirected."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from distckpt.format.index import Dims
from distckpt.format.memory import region
from distckpt.format.snapshot import Piece, TensorSpec


class Window(NamedTuple):
    """The box at `offsets` holds the saved tensor `key` from `start` on. It may have more leading axes."""

    key: str
    start: Dims
    offsets: Dims
    sizes: Dims


class Composite(NamedTuple):
    spec: TensorSpec
    windows: list[Window]

    @classmethod
    def of(cls, key: str, spec: TensorSpec) -> "Composite":
        origin = (0,) * len(spec.shape)
        return cls(spec, [Window(key, origin, origin, spec.shape)])

    def box(self, offsets: Dims, sizes: Dims) -> "Composite":
        """A part of it. What lies beyond its edges has no window."""
        windows = []
        for window in self.windows:
            if shared := overlap(window.offsets, window.sizes, offsets, sizes):
                skipped = minus(shared[0], window.offsets)[len(sizes) - len(window.start) :]
                start = tuple(map(sum, zip(window.start, skipped, strict=True)))
                windows.append(Window(window.key, start, minus(shared[0], offsets), shared[1]))
        return Composite(TensorSpec(self.spec.dtype, sizes), windows)

    def reads(self, piece: Piece) -> Iterator[tuple[str, Piece]]:
        """The pieces of saved tensors that fill a piece of this one."""
        for key, start, offsets, sizes in self.box(piece.offsets, tuple(piece.data.shape)).windows:
            yield key, Piece(start, region(piece.data, offsets, sizes)[(0,) * (len(sizes) - len(start))])


def stacked(parts: Sequence[Composite]) -> Composite:
    """As `torch.stack` along a new first axis."""
    rows = [
        Composite(
            TensorSpec(spec.dtype, (1, *spec.shape)),
            [each._replace(offsets=(0, *each.offsets), sizes=(1, *each.sizes)) for each in windows],
        )
        for spec, windows in parts
    ]
    return joined(rows, 0)


def joined(parts: Sequence[Composite], dim: int) -> Composite:
    """As `torch.cat`, and raises as it does."""
    whole = torch.cat([torch.empty(spec.shape, dtype=spec.dtype, device="meta") for spec, _ in parts], dim)
    windows, at = [], 0
    for spec, own in parts:
        windows += [each._replace(offsets=_with(each.offsets, dim, each.offsets[dim] + at)) for each in own]
        at += spec.shape[dim]
    return Composite(TensorSpec(whole.dtype, tuple(whole.shape)), windows)


def chunks(whole: Composite, count: int, dim: int) -> list[Composite]:
    """As `torch.chunk`."""
    shape, parts, at = whole.spec.shape, [], 0
    for chunk in torch.empty(shape, device="meta").chunk(count, dim):
        parts.append(whole.box(_with((0,) * len(shape), dim, at), tuple(chunk.shape)))
        at += chunk.shape[dim]
    return parts


def overlap(offsets: Dims, sizes: Dims, other_offsets: Dims, other_sizes: Dims) -> tuple[Dims, Dims] | None:
    """The offsets and sizes of what two boxes share."""
    low = tuple(map(max, offsets, other_offsets))
    ends = zip(offsets, sizes, other_offsets, other_sizes, strict=True)
    shared = minus(tuple(min(at + size, other + length) for at, size, other, length in ends), low)
    return (low, shared) if all(size > 0 for size in shared) else None


def minus(one: Dims, other: Dims) -> Dims:
    return tuple(a - b for a, b in zip(one, other, strict=True))


def _with(dims: Dims, dim: int, value: int) -> Dims:
    changed = list(dims)
    changed[dim] = value
    return tuple(changed)
