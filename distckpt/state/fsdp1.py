"""FSDP1's flat shards, seen as boxes of the parameters that they were made from.

FSDP1's own state dicts gather every parameter and copy the shards. These views need neither, so a rank
that fails cannot leave the others waiting in a collective.
"""

import math
from collections.abc import Iterator

import torch

from distckpt.format.index import Dims, Sharing
from distckpt.format.memory import unusable
from distckpt.format.snapshot import Piece, Shards
from distckpt.state.shards import dense
from distckpt.state.torch_private import FlatMember


def member_shards(member: FlatMember, elements: torch.Tensor, group: int) -> Shards:
    """`elements` is this rank's run of the member, or of optimizer state that mirrors it."""
    require_plain_member(member)
    elements, shape = dense(elements), tuple(member.shape)
    axes = list(range(len(shape)))
    if (strides := member.strides) is not None:
        axes.sort(key=lambda axis: -strides[axis])
    back = [axes.index(axis) for axis in range(len(shape))]
    pieces, used = [], 0
    for offsets, sizes in boxes(
        tuple(shape[axis] for axis in axes), member.first, member.first + member.length
    ):
        data = elements[used : used + math.prod(sizes)].view(sizes)
        pieces.append(Piece(tuple(offsets[axis] for axis in back), data.permute(back)))
        used += data.numel()
    if 0 in shape:
        pieces = [Piece((0,) * len(shape), elements.new_empty(shape))]
    return Shards(elements.dtype, shape, pieces, Sharing.WRAPPED, group, spread=True)


def require_plain_member(member: FlatMember) -> None:
    if member.tensor_parallel:
        raise unusable(
            "is under both FSDP1 and tensor parallelism.", "Use fully_shard with tensor parallelism."
        )


def run_of(member: FlatMember, shard: torch.Tensor) -> torch.Tensor:
    """The member's part of a flat shard."""
    return shard[member.position : member.position + member.length]


def boxes(shape: Dims, start: int, stop: int) -> Iterator[tuple[Dims, Dims]]:
    """The offsets and sizes of the boxes that the elements from `start` to `stop` make, in their order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and (rows := (stop - start) // row):
            yield (index, *(0,) * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(stop - index * row, row)
            for offsets, sizes in boxes(shape[1:], within, end):
                yield (index, *offsets), (1, *sizes)
            start += end - within
