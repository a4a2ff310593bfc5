"""How far one tensor is from another of its shape."""

import math
from typing import NamedTuple

import torch

_ELEMENTS_AT_ONCE = 1 << 18


class Distance(NamedTuple):
    elements: int
    """How many differ: in any bit, or in value if the dtypes differ."""
    max_abs: float
    relative: float
    """The Euclidean norm of the difference, over that of the first tensor's finite elements."""


def distance(a: torch.Tensor, b: torch.Tensor) -> Distance:
    if not a.numel() or (a.dtype == b.dtype and torch.equal(_bytes(a), _bytes(b))):
        return Distance(0, 0.0, 0.0)
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    elements, largest, moved, norm = 0, torch.zeros((), dtype=torch.float64), 0.0, 0.0
    for x, y in zip(
        a.reshape(-1).split(_ELEMENTS_AT_ONCE), b.reshape(-1).split(_ELEMENTS_AT_ONCE), strict=True
    ):
        unequal = (_bytes(x) != _bytes(y)).view(len(x), -1).any(1) if x.dtype == y.dtype else None
        near = (y - x).to(wide) if x.dtype == y.dtype == torch.int64 else None
        x, y = _widened(x, wide), _widened(y, wide)
        if unequal is None:
            unequal = (x != y) & ~(x.isnan() & y.isnan())
        change = y - x
        if near is not None:  # large integers that are close become equal as floats
            change = near.where(change.abs() < 2**53, change)
        change = change.abs().where(unequal, 0)  # equal infinities are no change
        elements += int(unequal.sum())
        largest = largest.maximum(change.max())
        moved = math.hypot(moved, change.norm())
        norm = math.hypot(norm, x.abs().nan_to_num(0, 0).norm())
    return Distance(elements, float(largest), moved / norm if norm else moved and moved * math.inf)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _widened(tensor: torch.Tensor, wide: torch.dtype) -> torch.Tensor:
    if tensor.dtype == torch.float4_e2m1fn_x2:  # two numbers to an element, which torch cannot convert
        return torch.full(tensor.shape, math.nan, dtype=wide)
    return tensor.to(wide)
