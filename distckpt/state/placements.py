"""DTensor placements beyond `Shard` and `Replicate`, for which DCP's one box for each rank can be wrong."""

import math
from itertools import product
from typing import Any

import numpy as np
import torch

from distckpt.format.index import Dims
from distckpt.format.memory import unusable
from distckpt.state import torch_private

Cut = list[tuple[Dims, tuple[slice, ...]]]
"""The offsets of each box in the whole tensor, and its place in this rank's shard."""


def require_known(tensor: Any) -> None:
    for placement in tensor.placements:
        if placement.is_partial():
            raise unusable(
                "is a DTensor with a Partial placement, whose value no rank holds.",
                "Redistribute it to Replicate or Shard, or put its to_local() in the state.",
            )
        if type(placement) not in torch_private.known_placements():
            raise unusable(
                f"is a DTensor with a {type(placement).__name__} placement, whose layout is unknown here.",
                "Redistribute it to Replicate or Shard, or put its to_local() in the state.",
            )
    if torch_private.has_own_shard_order(tensor):
        raise unusable(
            "is a DTensor that is sharded in another order than that of its mesh's dimensions.",
            "Put its to_local() in the state.",
        )


def interleaved(tensor: Any) -> tuple[Dims, Cut] | None:
    """This rank's shard and its boxes, if a strided shard may take several, as a packed weight's does."""
    mesh = tensor.device_mesh
    splits = [(at, each) for at, each in enumerate(tensor.placements) if not each.is_replicate()]

    def later_parts(first: int, dim: int) -> int:
        return math.prod(mesh.size(at) for at, each in splits if at > first and each.dim == dim)

    # Under FSDP2 the stride only undoes the tensor parallelism that follows it, which leaves one box.
    strided = [(at, each) for at, each in splits if hasattr(each, "split_factor")]
    coordinate = mesh.get_coordinate()
    if coordinate is None or all(each.split_factor == later_parts(at, each.dim) for at, each in strided):
        return None
    held = [torch.arange(size, device="cpu") for size in tensor.shape]
    for at, each in splits:
        held[each.dim] = torch_private.split_indices(each, held[each.dim], mesh.size(at))[coordinate[at]]
    cut = [
        (tuple(start for start, _ in box), tuple(place for _, place in box))
        for box in product(*map(_runs, held))
    ]
    return tuple(map(len, held)), cut


def _runs(indices: torch.Tensor) -> list[tuple[int, slice]]:
    """Each run of consecutive numbers: its first, and where it lies."""
    starts = np.flatnonzero(np.diff(indices.numpy(), prepend=-2) != 1).tolist()
    ends = [*starts[1:], len(indices)]
    return [(int(indices[start]), slice(start, end)) for start, end in zip(starts, ends, strict=False)]
