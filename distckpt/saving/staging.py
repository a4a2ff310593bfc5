"""Copying tensors aside, into host memory that is kept from one async save to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from distckpt.format.memory import require_memory

_ALIGNMENT = 64
_SLACK = 64 << 20


class Stage:
    def __init__(self) -> None:
        self._arenas: list[torch.Tensor] = []
        self._buffers: list[torch.Tensor] = []
        self._signature: list[tuple[torch.Size, torch.dtype]] = []

    def copy(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copies that are valid until the next call."""
        signature = [(tensor.shape, tensor.dtype) for tensor in tensors]
        with torch.inference_mode():
            if signature != self._signature:
                self._buffers, self._signature = self._carve(tensors), signature
            _copy_all(self._buffers, tensors)
        return self._buffers

    def release(self) -> None:
        self._arenas, self._buffers, self._signature = [], [], []

    def _carve(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Cut buffers from the arenas, adding what is lacking and dropping what is left unused."""
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        capacities, places = pack(sizes, [arena.shape[0] for arena in self._arenas])
        pinned = any(_has_streams(tensor.device) for tensor in tensors)
        arenas = self._arenas + [
            torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            for capacity in capacities[len(self._arenas) :]
        ]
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


def _has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def _copy_all(buffers: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> None:
    blocking: list[tuple[torch.Tensor, torch.Tensor]] = []
    on_device: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
    for buffer, tensor in zip(buffers, tensors, strict=True):
        require_memory(tensor)
        aside = not tensor.is_cpu and _has_streams(tensor.device)
        (on_device[tensor.device] if aside else blocking).append((buffer, tensor))
    streams = []
    for device, pairs in on_device.items():
        side = torch.Stream(device=device)
        side.wait_stream(torch.accelerator.current_stream(device))
        with side:
            for buffer, tensor in pairs:
                buffer.copy_(tensor, non_blocking=True)
        streams.append(side)
    for buffer, tensor in blocking:
        buffer.copy_(tensor)
    for side in streams:
        side.synchronize()
