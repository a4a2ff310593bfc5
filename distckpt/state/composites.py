"""Tensors made of other tensors: sparse and quantized ones, and subclasses with `__tensor_flatten__`.

Each is saved as its dense parts, and a tree that says how they go together. docs/format.md specifies it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from distckpt.format.datafile import dtype_name
from distckpt.format.index import Dims, Sharing, Tree
from distckpt.format.snapshot import Shards
from distckpt.format.values.records import name_of
from distckpt.state import torch_private
from distckpt.state.shards import Locator

SUBCLASS, QUANTIZED, SHARDS = "subclass", "quantized", "shards"
SHARD_NOTE = "shard."

SPARSE_PARTS = {
    "sparse_coo": ("indices", "values"),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}

_LEAST_QUANTIZED = 4096
"""torchao's low-bit optimizers choose for each shard by its size, and leave smaller ones as they are."""

_TRAINING = "torchao.prototype.quantized_training"
_WRAPPED_WEIGHTS = {
    "torchao.float8.fsdp_utils.WeightWithDynamicFloat8CastTensor": "_tensor",
    f"{_TRAINING}.bitnet.BitNetTrainingLinearWeight": "_data",
    f"{_TRAINING}.int8_mixed_precision.Int8MixedPrecisionTrainingLinearWeight": "_data",
}
"""Subclasses that only change how an ordinary weight is multiplied, each with the part that is the weight."""


class Composite(NamedTuple):
    form: str
    parts: dict[str, torch.Tensor]
    details: Any
    """For a subclass: its name, its strides and the context that it gave."""


class Splitter(NamedTuple):
    """The saving side. `encode` stores a value's tensors, located as it is told, and gives its tree."""

    locator: Locator
    encode: Callable[[Any, str, Callable[[torch.Tensor], Shards]], Tree]
    notes: dict[str, str]

    def split(self, key: str, tensor: Any) -> Tree:
        if not self.locator.is_dtensor(tensor):
            return self._whole(key, tensor, None)
        local, name = torch_private.local_tensor(tensor), shard_name(self.locator, tensor)
        if self.locator.is_composite(local):
            form, parts, details = take_apart(local)
            shapes = [None if self.locator.is_composite(part) else part.shape for part in parts.values()]
            if follows_cuts(
                form, details, shapes, local.shape, form == SUBCLASS and not is_empty(details[2])
            ):
                return self._whole(key, local, tensor)
        if tensor.device_mesh.size() == 1 or all(each.is_replicate() for each in tensor.placements):
            return self._whole(key, local, None)
        # The field is the same on all ranks, and each adds a tree for its own shard.
        shard = self._whole(f"{key}@{name}", local, None, spread=True)
        self.notes[f"{SHARD_NOTE}{key}@{name}"] = msgspec.json.encode(shard).decode()
        return _tree(key, tensor, SHARDS, [], None)

    def _whole(self, key: str, tensor: torch.Tensor, cut: torch.Tensor | None, spread: bool = False) -> Tree:
        """With `cut`, the tensor is that DTensor's shard, and its parts are saved as shards too."""

        def locate(part: torch.Tensor) -> Shards:
            if cut is not None and part is tensor:
                part = torch_private.dtensor_like(cut, part)
            shards = self.locator.locate(part, Sharing.COMPARED)
            return msgspec.structs.replace(shards, spread=True) if spread else shards

        if self.locator.is_dtensor(tensor) or not self.locator.is_composite(tensor):
            return self.encode(tensor, key, locate)
        form, parts, details = take_apart(tensor)
        weight = weight_part(form, details)
        trees = []
        for name, part in parts.items():
            path, own_cut = (
                key if name == weight else f"{key}.{name}",
                cut if part.shape == tensor.shape else None,
            )
            trees.append([name, self._whole(path, part, own_cut, spread)])
        if cut is not None:
            details[1] = list(cut.stride())
        return _tree(key, tensor if cut is None else cut, form, trees, self.encode(details, key, locate))


def mixed_shards(optimizer: object, locator: Locator) -> Callable[[torch.Tensor], bool]:
    """Tells the state that is plain on this rank and may not be on another."""
    low_bit = _is_low_bit(optimizer)
    return lambda tensor: low_bit and locator.is_dtensor(tensor) and _is_uneven(tensor, _LEAST_QUANTIZED)


def has_mixed_runs(optimizer: object, member: torch_private.FlatMember) -> bool:
    """The same for the state of a parameter that FSDP1 has cut up, under `use_orig_params`."""
    size = math.prod(member.shape)
    is_cut = member.original is not None and member.length < size
    return is_cut and size >= _LEAST_QUANTIZED and _is_low_bit(optimizer)


def _is_low_bit(optimizer: object) -> bool:
    return isinstance(optimizer, torch_private.imported("torchao.optim.adam", "_AdamBase"))


def is_empty(context: Any) -> bool:
    return context is None or (type(context) in (list, tuple, dict) and not context)


def take_apart(tensor: Any) -> Composite:
    """The parts are the tensor's own memory."""
    if tensor.is_quantized:
        return _quantized(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        return Composite(SUBCLASS, parts, [name_of(type(tensor)), list(tensor.stride()), context])
    tensor, form = tensor.detach(), str(tensor.layout).removeprefix("torch.")
    if tensor.is_sparse:  # coalescing it would change the order of later sums
        return Composite(form, torch_private.coo_parts(tensor), tensor.is_coalesced())
    return Composite(form, {name: getattr(tensor, name)() for name in SPARSE_PARTS[form]}, None)


def weight_part(form: str, details: Any) -> str | None:
    """The part that is the tensor's whole value, for a subclass that is known to have one."""
    return _WRAPPED_WEIGHTS.get(details[0]) if form == SUBCLASS else None


def ordinary(tensor: torch.Tensor, locator: Locator) -> torch.Tensor | None:
    """The weight inside such a subclass, sharded as it is. None for any other composite tensor."""
    is_sharded = locator.is_dtensor(tensor)
    form, parts, details = take_apart(torch_private.local_tensor(tensor) if is_sharded else tensor)
    if (weight := weight_part(form, details)) is None:
        return None
    return torch_private.dtensor_like(tensor, parts[weight]) if is_sharded else parts[weight]


def follows_cuts(
    form: str, details: Any, shapes: Sequence[Dims | None], shape: Dims, has_context: bool
) -> bool:
    """Whether any slice of the tensor is the same slice of its parts, so that it can be resharded.

    `shapes` are those of the parts, with None for one that is not dense.
    """
    if weight_part(form, details):
        return True  # its other parts are scalars, which all shards share
    return form == SUBCLASS and not has_context and all(each == shape for each in shapes)


def shard_name(locator: Locator, dtensor: torch.Tensor) -> str:
    """Says which elements this rank holds, as in "64:128,0:32"."""
    hollow = torch.empty((), dtype=torch.uint8).expand(torch_private.local_tensor(dtensor).shape)
    pieces = locator.locate(torch_private.dtensor_like(dtensor, hollow), Sharing.COMPARED).pieces
    boxes = (zip(offsets, data.shape, strict=True) for offsets, data in pieces)
    return "+".join(",".join(f"{at}:{at + size}" for at, size in box) for box in boxes) or "empty"


def _is_uneven(dtensor: Any, least: int) -> bool:
    """Whether its shards differ in size, and some may have `least` elements. The same on all ranks."""
    cuts = [1] * dtensor.ndim
    for placement, ranks in zip(dtensor.placements, dtensor.device_mesh.shape, strict=True):
        if hasattr(placement, "dim"):
            cuts[placement.dim] *= ranks
    largest = math.prod(-(-size // count) for size, count in zip(dtensor.shape, cuts, strict=True))
    return largest >= least and largest * math.prod(cuts) != dtensor.numel()


def integers_of(quantized: torch.Tensor) -> torch.Tensor:
    """Like `int_repr`, but a view."""
    dtype = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}[quantized.dtype]
    view = torch.empty(0, dtype=dtype, device=quantized.device)
    return view.set_(
        quantized.untyped_storage(), quantized.storage_offset(), quantized.shape, quantized.stride()
    )


def _tree(key: str, tensor: torch.Tensor, form: str, parts: Tree, details: Tree) -> Tree:
    return {"composite": [key, dtype_name(tensor.dtype), list(tensor.shape), form, parts, details]}


def _quantized(tensor: torch.Tensor) -> Composite:
    parts = {"integers": integers_of(tensor)}
    if tensor.qscheme() == torch.per_tensor_affine:
        return Composite(QUANTIZED, parts, [tensor.q_scale(), tensor.q_zero_point(), None])
    scales, zeros = tensor.q_per_channel_scales().tolist(), tensor.q_per_channel_zero_points().tolist()
    return Composite(QUANTIZED, parts, [scales, zeros, tensor.q_per_channel_axis()])
