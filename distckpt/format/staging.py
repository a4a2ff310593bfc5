"""Copying tensors aside, into host memory that is kept from one async save to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from distckpt.format.snapshot import Piece

_ARENA = 256 << 20
_ALIGNMENT = 64


class Stage:
    def __init__(self) -> None:
        self._signature: list[tuple[torch.Size, torch.dtype, bool]] = []
        self._buffers: list[torch.Tensor] = []

    def copy(self, piece_lists: Sequence[list[Piece]]) -> None:
        """Replace each piece, in its list, by a copy that is valid until the next call."""
        tensors = [piece.data for pieces in piece_lists for piece in pieces]
        signature = [(tensor.shape, tensor.dtype, tensor.is_cpu) for tensor in tensors]
        with torch.inference_mode():
            if signature != self._signature:
                self.release()
                self._buffers, self._signature = _allocate(tensors), signature
            _copy_all(self._buffers, tensors)
        copies = iter(self._buffers)
        for pieces in piece_lists:
            pieces[:] = [Piece(piece.offsets, next(copies)) for piece in pieces]

    def release(self) -> None:
        self._signature, self._buffers = [], []


def _allocate(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Pack host buffers into arenas. torch rounds pinned memory up to a power of two, so they are such."""
    pinned = any(tensor.is_cuda or tensor.is_xpu for tensor in tensors)
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    remaining = sum(sizes)
    free: list[torch.Tensor] = []
    buffers = {}
    for number in sorted(range(len(tensors)), key=lambda number: -sizes[number]):
        tensor, size = tensors[number], sizes[number]
        arena = next((at for at, space in enumerate(free) if space.shape[0] >= size), len(free))
        if arena == len(free):
            capacity = 1 << (max(size, min(remaining, _ARENA), _ALIGNMENT) - 1).bit_length()
            free.append(torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=pinned))
        buffers[number] = free[arena][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free[arena] = free[arena][size:]
        remaining -= size
    return [buffers[number] for number in range(len(tensors))]


def _copy_all(buffers: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> None:
    on_host: list[tuple[torch.Tensor, torch.Tensor]] = []
    on_device: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
    for buffer, tensor in zip(buffers, tensors, strict=True):
        (on_host if tensor.is_cpu else on_device[tensor.device]).append((buffer, tensor))
    streams = []
    for device, pairs in on_device.items():
        side = torch.Stream(device=device)
        side.wait_stream(torch.accelerator.current_stream(device))
        with side:
            for buffer, tensor in pairs:
                buffer.copy_(tensor, non_blocking=True)
        streams.append(side)
    for buffer, tensor in on_host:
        buffer.copy_(tensor)
    for side in streams:
        side.synchronize()
