"""A saved item whose tensors are read only when they are needed, a few at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from distckpt.format.index import Tree
from distckpt.format.reader import CheckpointReader
from distckpt.format.reporting import Progress
from distckpt.format.snapshot import Piece, TensorSpec
from distckpt.format.stored import StoredCheckpoint
from distckpt.state.composites import weight_part
from distckpt.state.saved import whole_value
from distckpt.state.targets import LoadTargets

BATCH_BYTES = 32 << 20
"""Small tensors are read together, since each read opens files and checks their headers."""


def size_of(spec: TensorSpec | torch.Tensor) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize


class ItemReader:
    """One item, as one rank saved it."""

    def __init__(self, stored: StoredCheckpoint, name: str, rank: int = 0) -> None:
        self.name = name
        self._reader = CheckpointReader(stored)
        self.saved = self._reader.item(name, rank)

    def read(self, keys: Sequence[str], batch_bytes: int | None = None) -> Iterator[torch.Tensor]:
        """Whole, verified tensors in this order. It keeps none that it has given."""
        waiting = deque(keys)
        while waiting:
            batch: deque[torch.Tensor] = deque()
            targets: dict[str, list[Piece]] = {}
            room = batch_bytes or BATCH_BYTES
            while waiting and (not batch or size_of(self.saved.tensors[waiting[0]]) <= room):
                dtype, shape = spec = self.saved.tensors[key := waiting.popleft()]
                batch.append(torch.empty(shape, dtype=dtype, device="cpu"))
                targets.setdefault(key, []).append(Piece((0,) * len(shape), batch[-1]))
                room -= size_of(spec)
            self._reader.fill({self.name: targets})
            targets.clear()
            while batch:
                yield batch.popleft()

    def value(self, place: Callable[[str, TensorSpec], torch.Tensor], allow_pickle: bool) -> Any:
        """The item's state dict, with what `place` gives for each tensor. NumPy arrays are read now."""
        load = LoadTargets(self.saved, allow_pickle, needs_classes=False)
        value = whole_value(load, _Place(load, place))
        restore = load.finish(lambda: None)
        self._reader.fill({self.name: restore.targets})
        restore.apply()
        return value


@dataclass
class _Place:
    load: LoadTargets
    place: Callable[[str, TensorSpec], torch.Tensor]

    def __call__(self, key: str) -> torch.Tensor:
        tensor = self.place(key, self.load.spec(key))
        if key in self.load.packs.specs:  # it is read now, with the others of its pack
            tensor = torch.empty_like(tensor, device="cpu")
            self.load.targets[key] = [Piece((0,) * tensor.ndim, tensor)]
        return tensor

    def composite(self, tree: Tree) -> Any:
        """A subclass around an ordinary weight is that weight. Any other is read now."""
        node = self.load.composites.node(tree)
        if weight := weight_part(node.form, node.details):
            return self.load.decode(dict(node.parts).get(weight), self)
        return self.load.composites.new(tree)


class Feed:
    """Gives state dicts that hold stand-ins, tensors with no memory, and then their content in turn.

    Tied tensors have one stand-in.
    """

    def __init__(self, progress: Progress) -> None:
        self.overflowed: dict[str, None] = {}
        """The tensors in which a cast has made a finite number infinite."""
        self._origins: dict[int, tuple[ItemReader, str, torch.Tensor]] = {}
        self._progress = progress
        self._order: list[torch.Tensor] = []
        self._stream: Iterator[torch.Tensor] = iter(())
        self._position = self._done = self._total = 0

    def add(self, source: ItemReader, cast: torch.dtype | None, allow_pickle: bool) -> Any:
        def stand_in(key: str, spec: TensorSpec) -> torch.Tensor:
            # Floats of one byte are quantized weights and their scales, which mean nothing apart.
            casts = cast is not None and spec.dtype.is_floating_point and spec.dtype.itemsize > 1
            tensor = torch.empty(spec.shape, dtype=cast if casts else spec.dtype, device="meta")
            self._origins[id(tensor)] = source, key, tensor
            return tensor

        return source.value(stand_in, allow_pickle)

    def stands_in(self, value: object) -> bool:
        return id(value) in self._origins

    def expect(self, order: Sequence[torch.Tensor]) -> None:
        """The stand-ins that will be fetched, in order."""
        self._order, self._total = list(order), sum(map(size_of, order))
        self._restart(0)

    def fetch(self, stand_in: torch.Tensor) -> torch.Tensor:
        if self._position == len(self._order) or self._order[self._position] is not stand_in:
            # A write that is retried starts its file again.
            self._restart(next(at for at, each in enumerate(self._order) if each is stand_in))
        self._progress(self._done, self._total)
        position, self._position = self._position, len(self._order)  # a read that fails ends the stream
        tensor = next(self._stream)
        self._position, self._done = position + 1, self._done + size_of(stand_in)
        if tensor.dtype == stand_in.dtype:
            return tensor
        cast = tensor.to(stand_in.dtype)
        if _overflows(tensor, cast):
            self.overflowed[self._origins[id(stand_in)][1]] = None
        return cast

    def _restart(self, position: int) -> None:
        self._position, self._done = position, sum(map(size_of, self._order[:position]))
        runs: list[tuple[ItemReader, list[str]]] = []
        for source, key, _ in (self._origins[id(each)] for each in self._order[position:]):
            if not runs or runs[-1][0] is not source:
                runs.append((source, []))
            runs[-1][1].append(key)
        self._stream = chain.from_iterable(source.read(keys) for source, keys in runs)


def _overflows(tensor: torch.Tensor, cast: torch.Tensor) -> bool:
    if not cast.numel() or all(map(math.isfinite, cast.aminmax())):
        return False
    return bool((cast.isinf() & tensor.isfinite()).any())
