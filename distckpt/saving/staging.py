"""Copying tensors aside, into host memory that is kept from one async save to the next."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from distckpt.format.memory import is_flat
from distckpt.format.pinned import allocate
from distckpt.state.shards import synchronize
from distckpt.state.torch_private import copy_all, empty_pinned_cache

_ALIGNMENT = 64
_SLACK = 64 << 20
_LARGE = 256 << 10


class Stage:
    def __init__(self) -> None:
        self._arenas: list[torch.Tensor] = []
        self._buffers: list[torch.Tensor] = []
        self._signature: list[tuple[torch.Size, torch.dtype]] = []
        self._large: list[int] = []
        self._pinned = False

    def copy(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copies that are valid until the next call. The tensors are checked, and their devices idle."""
        signature = [(tensor.shape, tensor.dtype) for tensor in tensors]
        with torch.inference_mode():
            if signature != self._signature:
                self._buffers, self._signature = self._carve(tensors), signature
                self._large = [at for at, tensor in enumerate(tensors) if tensor.nbytes >= _LARGE]
                self._unpin_unused()
            # With one thread, as under torchrun, memcpy is quicker than torch's own loop.
            moved = {at for at in self._large if is_flat(tensors[at])} if torch.get_num_threads() == 1 else ()
            rest = [at for at in range(len(tensors)) if at not in moved]
            copy_all([self._buffers[at] for at in rest], [tensors[at] for at in rest])
            for at in moved:
                ctypes.memmove(self._buffers[at].data_ptr(), tensors[at].data_ptr(), tensors[at].nbytes)
        synchronize(tensors)
        return self._buffers

    def release(self) -> None:
        self._arenas, self._buffers, self._signature, self._large = [], [], [], []
        self._unpin_unused()

    def _unpin_unused(self) -> None:
        """torch keeps pinned memory locked after its last tensor has gone."""
        if self._pinned:
            empty_pinned_cache()

    def _carve(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Cut buffers from the arenas, adding what is lacking and dropping what is left unused."""
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        capacities, places = pack(sizes, [arena.shape[0] for arena in self._arenas])
        pinned = not all(tensor.is_cpu for tensor in tensors)
        self._pinned |= pinned
        arenas = self._arenas + [allocate(size, pinned)[0] for size in capacities[len(self._arenas) :]]
        self._arenas = [arenas[number] for number in sorted({number for number, _ in places})]
        return [
            arenas[number][start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for tensor, (number, start) in zip(tensors, places, strict=True)
        ]


def pack(sizes: Sequence[int], existing: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """The arenas' capacities, and each buffer's arena and start.

    torch rounds pinned memory up to a power of two, so new arenas are the binary digits of what remains.
    """
    capacities, used = list(existing), [0] * len(existing)
    remaining = sum(sizes)
    places = [(0, 0)] * len(sizes)
    for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        size = sizes[at]
        number = next((n for n, capacity in enumerate(capacities) if used[n] + size <= capacity), len(used))
        if number == len(used):
            lacking = remaining - (sum(capacities) - sum(used))
            digit = 1 << (max(lacking + min(lacking, _SLACK), _ALIGNMENT).bit_length() - 1)
            capacities.append(max(digit, 1 << (size - 1).bit_length()))
            used.append(0)
        places[at] = number, used[number]
        used[number] += size
        remaining -= size
    return capacities, places
