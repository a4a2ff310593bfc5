"""Copies between an accelerator and the host that overlap with I/O, through pinned buffers.

Each file has two buffers: the device works on one while the file is written from, or read into, the other.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress

import torch

from distckpt.errors import concerning
from distckpt.format.index import Dims
from distckpt.format.memory import SLAB, Unusable, bytes_of, require_memory, whole_runs

_ALIGNMENT = 64


def has_streams(tensor: torch.Tensor) -> bool:
    """Whether it is on a device that copies from and to pinned memory in the order of its streams."""
    if tensor.is_cpu or tensor.is_mps or getattr(tensor, "is_xla", False):
        return False
    return tensor.device.type == getattr(torch.accelerator.current_accelerator(), "type", None)


class _Buffer:
    """Host memory for many small tensors, or one slab of a large one."""

    def __init__(self) -> None:
        self._memory, self._is_pinned = allocate(SLAB, pinned=True)
        self._used = 0
        self._devices: set[torch.device] = set()
        self._events: list[torch.Event] = []

    def has_room(self, size: int) -> bool:
        return self._used + size <= SLAB

    def take(self, shape: Dims, dtype: torch.dtype) -> torch.Tensor:
        start, size = self._used, math.prod(shape) * dtype.itemsize
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._memory[start : start + size].view(dtype).view(shape)

    def start_copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """One of the two lies in this buffer. A cast is left to the host, as it is for a CPU tensor."""
        require_memory(on_device := source if target.is_cpu else target)
        if is_queued := self._is_pinned and target.dtype == source.dtype:
            self._devices.add(on_device.device)
        with torch.inference_mode():
            target.copy_(source, non_blocking=is_queued)

    def mark(self) -> None:
        """Note where its copies end, so that `wait` does not wait for later ones too."""
        while self._devices:
            self._events.append(torch.accelerator.current_stream(self._devices.pop()).record_event())

    def wait(self) -> None:
        """Until its copies are done. All of it may then be taken again."""
        self.mark()
        while self._events:
            self._events.pop().synchronize()
        self._used = 0


class Lane:
    """One file's pair of buffers, for one thread."""

    def __init__(self) -> None:
        self._front, self._back = _Buffer(), _Buffer()

    def download(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[memoryview]:
        """The named tensors' bytes, in order. Each part is valid until the next is asked for."""
        earlier: list[torch.Tensor] = []
        later: list[torch.Tensor] = []
        for name, tensor in tensors:
            try:
                for part in _slabs(tensor):
                    if not self._front.has_room(part.nbytes):
                        self._turn()
                        yield from map(bytes_of, earlier)
                        earlier, later = later, []
                    later.append(self._front.take(part.shape, part.dtype))
                    self._front.start_copy(later[-1], part)
            except Unusable as problem:
                raise concerning(name, problem) from None
        for parts in (earlier, later):
            self._turn()
            yield from map(bytes_of, parts)

    def slab(self, shape: Dims, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that no copy is still reading, to be filled and given to `upload`."""
        if not self._front.has_room(math.prod(shape) * dtype.itemsize):
            self._turn()
        return self._front.take(shape, dtype)

    def upload(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Start copying from the last slab, or a part of it."""
        self._front.start_copy(target, source)

    def close(self) -> None:
        self._back.wait()
        self._front.wait()

    def _turn(self) -> None:
        self._front.mark()
        self._front, self._back = self._back, self._front
        self._front.wait()


@contextmanager
def borrowed(idle: list[Lane]) -> Iterator[Lane]:
    """An idle lane, or a new one. None of its copies is under way once this ends, even by an error.

    When a save or load lets go of its lanes, torch's cache of pinned memory keeps them for the next.
    """
    try:
        lane = idle.pop()
    except IndexError:
        lane = Lane()
    try:
        with closing(lane):
            yield lane
    finally:
        idle.append(lane)


def allocate(size: int, pinned: bool) -> tuple[torch.Tensor, bool]:
    """Host memory, and whether it is pinned: only if the accelerator offers it and the system can lock it."""
    if pinned:
        with suppress(RuntimeError):
            if (memory := torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)).is_cpu:
                return memory, True
    return torch.empty(size, dtype=torch.uint8, device="cpu"), False


def _slabs(tensor: torch.Tensor) -> Iterable[torch.Tensor]:
    if tensor.nbytes <= SLAB:
        return [tensor] if tensor.nbytes else []
    require_memory(tensor)
    return (tensor[run.target] for run in whole_runs(tuple(tensor.shape), tensor.itemsize, SLAB))
