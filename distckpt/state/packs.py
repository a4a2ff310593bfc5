"""The small tensors of a table, stored end to end in a few large ones. They are loaded apart again."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from itertools import accumulate

import torch

from distckpt.format.index import Dims
from distckpt.format.memory import bytes_of, copy_into, host_bytes, is_flat, region
from distckpt.format.snapshot import Piece, Shards, Targets, TensorSpec
from distckpt.format.values.table_encoder import BLOCK_BYTES
from distckpt.format.values.tables import Pool, integers_to_tree, shapes_to_tree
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


class Packs:
    """Those of one saved item."""

    def __init__(self, read: Callable[[str], torch.Tensor]) -> None:
        """`read` gives a tensor that a stored one will be read into."""
        self.specs: dict[str, TensorSpec] = {}
        """By key, the tensors that are inside others. Another rank may have stored one under the same key."""
        self._read = read
        self._blocks: dict[str, tuple[torch.Tensor, list[str]]] = {}

    def add(self, key: str, members: list[str], shapes: list[Dims]) -> None:
        """From an untrusted table."""
        if key in members:
            raise ValueError("a pack is inside a pack")
        block, count = self._read(key), len(self.specs) + len(members)
        specs = {shape: TensorSpec(block.dtype, shape) for shape in set(shapes)}
        self.specs.update(zip(members, map(specs.__getitem__, shapes), strict=True))
        if key in self._blocks or len(self.specs) != count or not self._blocks.keys().isdisjoint(members):
            raise ValueError("a tensor is stored twice")
        if block.shape != (sum(map(math.prod, shapes)),):
            raise ValueError("tensors do not add up to their pack")
        self._blocks[key] = block, members

    def take(self, targets: Targets) -> Callable[[], None]:
        """Remove the packed tensors' targets, and give what fills them once the others are read."""
        own = {key: targets.pop(key) for key in self.specs if key in targets}

        def fill() -> None:
            while self._blocks:
                _, (block, members) = self._blocks.popitem()
                shapes = [self.specs[key].shape for key in members]
                starts = accumulate(map(math.prod, shapes), initial=0)
                for key, shape, start in zip(members, shapes, starts, strict=False):
                    for piece in own.pop(key, ()):
                        _fill(piece, block, start, shape)

        return fill


def _fill(piece: Piece, block: torch.Tensor, start: int, shape: Dims) -> None:
    offsets, data = piece
    if data.dtype == block.dtype and data.shape == shape and is_flat(data):
        target, start = bytes_of(data), start * block.itemsize
        target[:] = bytes_of(block)[start : start + len(target)]
    else:
        with torch.no_grad() if on_xla(data) else torch.inference_mode():
            source = block[start : start + math.prod(shape)].view(shape)
            copy_into(data, region(source, offsets, tuple(data.shape)))
