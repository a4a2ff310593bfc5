"""The one way to a tensor's memory: in place where that is possible, else through the host in slabs.

Memory is checked at the moment that it is used. A wrapper may have freed it since the tensor was found.
"""

import ctypes
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from distckpt.errors import Code, Failure, UnsupportedValueError
from distckpt.format.datafile import BLOCK
from distckpt.format.index import Dims

SLAB = 8 << 20


class _Window(ctypes.Array[ctypes.c_ubyte]):
    """A tensor's memory, which it keeps alive."""

    _type_ = ctypes.c_ubyte
    _length_ = 1 << 46
    owner: torch.Tensor


class Unusable(UnsupportedValueError):
    """A tensor that can be neither saved nor loaded into. The text follows the tensor's key."""


def unusable(problem: str, advice: str) -> Exception:
    return Failure(Code.UNSUPPORTED, problem, advice).error(Unusable)


def require_memory(tensor: torch.Tensor) -> None:
    """Raise `Unusable` unless every element of a plain, dense tensor has memory behind it."""
    if tensor.is_meta:
        raise unusable(
            "is on the meta device and has no memory.", "Call to_empty(device=...) on its module first."
        )
    if getattr(tensor, "is_xla", False) or not (needed := tensor.nbytes):
        return
    if not tensor.is_contiguous():
        last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        needed = (last + 1) * tensor.itemsize
    if offset := tensor.storage_offset():
        needed += int(offset) * tensor.itemsize
    if (held := tensor.untyped_storage().nbytes()) < needed:
        raise unusable(
            f"needs {needed} bytes and its storage has {held}: it is a view of memory that was freed, as "
            "FSDP frees gathered parameters.",
            "Put the module itself in the state, or clone the tensor while it is valid.",
        )


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    require_memory(target)
    require_memory(source)
    return target.copy_(source)


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is on the host and holds exactly its elements, in order."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)  # a DTensor has no memory of its own
    return plain and tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The writable memory of a flat tensor. `Tensor.numpy` would make the storage unresizable for good."""
    if not (size := tensor.nbytes):
        return memoryview(bytearray())
    require_memory(tensor)
    window = _Window.from_address(tensor.data_ptr())
    window.owner = tensor
    return memoryview(window).cast("B")[:size]


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's elements in order, copied only if it is not flat."""
    if not is_flat(tensor):
        tensor = copy_into(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), tensor.detach())
    return bytes_of(tensor)


def stream(tensor: torch.Tensor) -> Iterable[memoryview]:
    """Like `host_bytes`, in bounded memory."""
    if tensor.nbytes <= SLAB or is_flat(tensor):
        return (host_bytes(tensor),)
    require_memory(tensor)
    return (host_bytes(tensor[run.target]) for run in whole_runs(tuple(tensor.shape), tensor.itemsize, SLAB))


def region(tensor: torch.Tensor, offsets: Dims, sizes: Dims) -> torch.Tensor:
    return tensor[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]


class Stretch(NamedTuple):
    """Consecutive elements of a stored piece that hold part of a wanted region."""

    first: int
    shape: Dims
    wanted: tuple[slice, ...] | None
    """The index of the region's elements among them; None if that is all of them."""
    target: tuple[int | slice, ...]
    """The index of those elements within the region."""


def runs(sizes: Dims, offsets: Dims, lengths: Dims, itemsize: int, limit: int = SLAB) -> Iterator[Stretch]:
    """Cover a region of a row-major piece with runs of at most `limit` bytes, in order."""

    def descend(dim: int, base: int, prefix: tuple[int, ...]) -> Iterator[Stretch]:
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
            yield Stretch(base + step * row, (count, *inner), wanted, (*prefix, slice(step, step + count)))

    if 0 in lengths:
        return iter(())
    return descend(0, 0, ()) if sizes else iter([Stretch(0, (), None, ())])


def whole_runs(sizes: Dims, itemsize: int, limit: int) -> Iterator[Stretch]:
    return runs(sizes, (0,) * len(sizes), sizes, itemsize, limit)
