"""A table's small tensors and arrays lie end to end in blocks. A load gives each its own memory again."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise, repeat, starmap
from operator import setitem
from typing import Any

import numpy as np
import torch

from distckpt.format.datafile import dtype_name
from distckpt.format.index import Dims
from distckpt.format.memory import bytes_of, copy_into, host_bytes, is_flat, region
from distckpt.format.snapshot import Piece, Shards, Targets, TensorSpec
from distckpt.format.values.table_decoder import Blocks
from distckpt.format.values.table_encoder import BLOCK_BYTES
from distckpt.format.values.tables import Pool, integers_to_tree, shapes_to_tree
from distckpt.format.values.types import NUMBERS
from distckpt.state.adapter import free_key
from distckpt.state.shards import on_xla, synchronize

_LARGEST = 16 << 10


def pack(pool: Pool, tensors: dict[str, Shards], named: Container[str]) -> None:
    """Replace the small ones among `tensors` that only tables name, and tell the tables."""
    taken = dict.fromkeys(tensors)
    for label, keys, packs in pool.packs:
        by_dtype: dict[torch.dtype, list[tuple[int, Shards]]] = defaultdict(list)
        for at, key in enumerate(keys):
            if key not in named and (shards := tensors.get(key)) and _is_small(shards.pieces[0].data):
                by_dtype[shards.dtype].append((at, tensors.pop(key)))
        for members in (part for each in by_dtype.values() for part in _in_blocks(each)):
            sources = [shards.pieces[0].data for _, shards in members]
            synchronize(sources)
            block = torch.empty(sum(map(torch.numel, sources)), dtype=sources[0].dtype, device="cpu")
            memory, start = bytes_of(block), 0
            for data in map(host_bytes, sources):
                memory[start : (start := start + len(data))] = data
            taken[key := free_key(label, taken)] = None
            sharing = members[0][1].sharing
            tensors[key] = Shards(block.dtype, (len(block),), [Piece((0,), block)], sharing, copied=True)
            shapes = shapes_to_tree([shards.shape for _, shards in members])
            packs.append([key, shapes, integers_to_tree(at for at, _ in members)])


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.nbytes <= _LARGEST and not on_xla(tensor)


def _in_blocks(members: list[tuple[int, Shards]]) -> Iterator[list[tuple[int, Shards]]]:
    start = size = 0
    for end, (_, shards) in enumerate(members, 1):
        if (size := size + shards.pieces[0].data.nbytes) >= BLOCK_BYTES or end == len(members):
            yield members[start:end]
            start, size = end, 0


class Packs(Blocks):
    """Those of one saved item, as its untrusted tables describe them."""

    def __init__(self, read: Callable[[str], torch.Tensor]) -> None:
        """`read` gives a new tensor that a stored one will be read into."""
        self.specs: dict[str, TensorSpec] = {}
        """By key, the tensors that are inside others. Another rank may have stored one under the same key."""
        self._read = read
        self._blocks: dict[str, tuple[torch.Tensor, Callable[[], None]]] = {}
        self._targets: Targets = {}

    def arrays(self, key: str, shapes: list[Dims]) -> list[Any]:
        block = self._block(key, shapes)
        arrays = list(map(np.empty, shapes, repeat(np.dtype(NUMBERS[dtype_name(block.dtype)]))))
        self._blocks[key] = block, partial(_fill_arrays, arrays, block, shapes)
        return arrays

    def add(self, key: str, members: list[str], shapes: list[Dims]) -> None:
        block, count = self._block(key, shapes), len(self.specs) + len(members)
        self._blocks[key] = block, partial(self._fill_tensors, members, block, shapes)
        specs = {shape: TensorSpec(block.dtype, shape) for shape in set(shapes)}
        self.specs.update(zip(members, map(specs.__getitem__, shapes), strict=True))
        if len(self.specs) != count or any(map(self._blocks.__contains__, members)):
            raise ValueError("a tensor is stored twice")

    def take(self, targets: Targets) -> None:
        """Remove the targets of the packed tensors, which no reader knows."""
        self._targets.update({key: targets.pop(key) for key in self.specs if key in targets})

    def unpack(self) -> None:
        """Once the other targets are filled."""
        while self._blocks:
            _, (block, fill) = self._blocks.popitem()
            fill()
            block.untyped_storage().resize_(0)

    def _block(self, key: str, shapes: list[Dims]) -> torch.Tensor:
        if key in self._blocks or key in self.specs:
            raise ValueError("a block is used twice")
        sizes = (math.prod(shape) * count for shape, count in Counter(shapes).items())
        if (block := self._read(key)).numel() != sum(sizes):
            raise ValueError("a block's parts do not add up to it")
        return block

    def _fill_tensors(self, members: list[str], block: torch.Tensor, shapes: list[Dims]) -> None:
        starts, flat = accumulate(map(math.prod, shapes), initial=0), block.view(-1)
        for key, shape, start in zip(members, shapes, starts, strict=False):
            for piece in self._targets.pop(key, ()):
                _fill(piece, flat, start, shape)


def _fill_arrays(arrays: list[Any], block: torch.Tensor, shapes: list[Dims]) -> None:
    if not block.numel():
        return
    flat = np.frombuffer(bytes_of(block), arrays[0].dtype)
    if len(set(shapes)) == 1 and len(shapes[0]) < 16:
        parts: Iterable[Any] = flat.reshape(-1, *shapes[0])
    else:
        bounds = pairwise(accumulate(map(math.prod, shapes), initial=0))
        parts = map(np.ndarray.reshape, map(flat.__getitem__, starmap(slice, bounds)), shapes)
    deque(map(setitem, arrays, repeat(...), parts), 0)


def _fill(piece: Piece, block: torch.Tensor, start: int, shape: Dims) -> None:
    offsets, data = piece
    if data.dtype == block.dtype and data.shape == shape and is_flat(data):
        target, start = bytes_of(data), start * block.itemsize
        target[:] = bytes_of(block)[start : start + len(target)]
    else:
        with torch.no_grad() if on_xla(data) else torch.inference_mode():
            source = block[start : start + math.prod(shape)].view(shape)
            copy_into(data, region(source, offsets, tuple(data.shape)))
