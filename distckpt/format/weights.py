"""Which of a checkpoint's tensors are its weights, and whether two checkpoints have the same."""

from collections.abc import Callable, Collection

import torch

from distckpt.format.datafile import DTYPES
from distckpt.format.index import Dims, Index, Sharing, StoredTensor, address
from distckpt.format.manifest import checksum
from distckpt.format.memory import bytes_of
from distckpt.format.reader import CheckpointReader
from distckpt.format.snapshot import Piece
from distckpt.format.stored import StoredCheckpoint


def trained(index: Index, addresses: Collection[str]) -> list[str]:
    """Those that are parameters or optimizer state, as "item/key". A buffer may hold NaN by design.

    In a state with no module and no optimizer, any tensor may be a weight.
    """
    items = {name: item for name, item in index.items.items() if item.kind in ("module", "optimizer")}
    return [
        f"{name}/{key}"
        for name, item in (items or index.items).items()
        for key, copies in item.tensors.items()
        if any(address(name, key, copy.name) in addresses for copy in copies)
        and "_extra_state" not in key
        and not any(field.sharing is Sharing.BUFFER for field in item.fields.get(key, ()))
    ]


def same_weights(
    old: StoredCheckpoint, new: StoredCheckpoint, and_the_rest: bool, progress: Callable[[], None]
) -> bool:
    """Tensors that are cut alike are compared by their checksums. Others are read, one at a time."""
    tensors, values = _weights(new.index, and_the_rest)
    if (tensors, values) != _weights(old.index, and_the_rest):
        return False
    readers = [CheckpointReader(each, progress) for each in (old, new)]
    for reader in readers:
        for item in {item for item, _ in tensors}:
            reader.item(item)
    for (item, key), (dtype, shape) in tensors.items():
        progress()
        first, second = (
            [_checksums(each, item, key, copy) for copy in each.index.items[item].tensors[key]]
            for each in (old, new)
        )
        if list(map(set, first)) == list(map(set, second)):
            if first != second:
                return False
            continue
        pair = [torch.empty(shape, dtype=getattr(torch, dtype), device="cpu") for _ in readers]
        for reader, tensor in zip(readers, pair, strict=True):
            reader.fill({item: {key: [Piece((0,) * len(shape), tensor)]}})
        if checksum(bytes_of(pair[0])) != checksum(bytes_of(pair[1])):
            return False
    return True


def _weights(
    index: Index, and_the_rest: bool
) -> tuple[dict[tuple[str, str], tuple[str, Dims]], dict[tuple[str, str], object]]:
    """The modules' tensors, and parameters that only an optimizer holds. With neither, all but the RNG."""
    items = {name: item for name, item in index.items.items() if name != "rng"}
    tensors = {
        (name, key): (copies[0].dtype, index.layouts[copies[0].layout].shape)
        for name, item in items.items()
        for key, copies in item.tensors.items()
    }
    weights = {
        (name, key): spec
        for (name, key), spec in tensors.items()
        if items[name].kind == "module" or (items[name].kind == "optimizer" and key.startswith("parameters."))
    }
    if weights and not and_the_rest:
        return weights, {}
    return tensors, {
        (name, key): [copy.tree for copy in (copies if and_the_rest else copies[:1])]
        for name, item in items.items()
        for key, copies in item.fields.items()
    }


def _checksums(
    stored: StoredCheckpoint, item: str, key: str, copy: StoredTensor
) -> dict[tuple[Dims, Dims], str]:
    """By each piece's offsets and sizes."""
    where, itemsize = address(item, key, copy.name), DTYPES[copy.dtype].itemsize
    return {
        (box.offsets, box.sizes): stored.locate(where, box, itemsize).extent.checksums
        for box in stored.index.layouts[copy.layout].boxes
    }
