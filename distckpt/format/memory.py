"""Tensors as bytes: in place where their memory allows, else through the host a slab at a time."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from distckpt.format.blocks import BLOCK
from distckpt.format.index import Dims

SLAB = 8 << 20


class _Window(ctypes.Array[ctypes.c_ubyte]):
    """A tensor's memory, which it keeps alive."""

    _type_ = ctypes.c_ubyte
    _length_ = 1 << 46
    owner: torch.Tensor


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is on the host and holds exactly its elements, in order."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)  # a DTensor has no memory of its own
    return plain and tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The writable memory of a flat tensor. `Tensor.numpy` would make the storage unresizable for good."""
    if not (size := tensor.nbytes):
        return memoryview(bytearray())
    window = _Window.from_address(tensor.data_ptr())
    window.owner = tensor
    return memoryview(window).cast("B")[:size]


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's elements in order, copied only if it is not flat."""
    if not is_flat(tensor):
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return bytes_of(tensor)


def stream(tensor: torch.Tensor) -> Iterable[memoryview]:
    """Like `host_bytes`, in bounded memory."""
    if tensor.nbytes <= SLAB or is_flat(tensor):
        return (host_bytes(tensor),)
    return (host_bytes(tensor[run.target]) for run in whole_runs(tuple(tensor.shape), tensor.itemsize, SLAB))


class Run(NamedTuple):
    """Consecutive elements of a stored piece that hold part of a wanted region."""

    first: int
    shape: Dims
    wanted: tuple[slice, ...] | None
    """The index of the region's elements among them; None if that is all of them."""
    target: tuple[int | slice, ...]
    """The index of those elements within the region."""


def runs(sizes: Dims, offsets: Dims, lengths: Dims, itemsize: int, limit: int = SLAB) -> Iterator[Run]:
    """Cover a region of a row-major piece with runs of at most `limit` bytes, in order."""

    def descend(dim: int, base: int, prefix: tuple[int, ...]) -> Iterator[Run]:
        inner = sizes[dim + 1 :]
        row = math.prod(inner)
        whole = lengths[dim + 1 :] == inner
        base += offsets[dim] * row
        # Taking a part of rows that span blocks would read blocks that hold nothing wanted.
        if row * itemsize > (limit if whole else min(BLOCK, limit)):
            for step in range(lengths[dim]):
                yield from descend(dim + 1, base + step * row, (*prefix, step))
            return
        bounds = zip(offsets[dim + 1 :], lengths[dim + 1 :], strict=True)
        wanted = None if whole else (slice(None), *(slice(at, at + length) for at, length in bounds))
        most = limit // (row * itemsize)
        for step in range(0, lengths[dim], most):
            count = min(most, lengths[dim] - step)
            yield Run(base + step * row, (count, *inner), wanted, (*prefix, slice(step, step + count)))

    if 0 in lengths:
        return iter(())
    return descend(0, 0, ()) if sizes else iter([Run(0, (), None, ())])


def whole_runs(sizes: Dims, itemsize: int, limit: int) -> Iterator[Run]:
    return runs(sizes, (0,) * len(sizes), sizes, itemsize, limit)


def synchronize(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for the devices that hold these tensors: helper threads use other streams than training does."""
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        torch.accelerator.synchronize(device)
