"""Shardings that XLA's compiler chose.

Under SPMD, a tensor that nobody annotated gets a sharding in the first step. A resumed run that started
without it would compile another program, which rounds differently. So a checkpoint notes the shardings, and
a load into the same layout gives them back.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping

import msgspec
import numpy as np
import torch
import torch_xla.runtime as xr
from torch_xla.distributed import spmd

from distckpt.process.xla_private import plain
from distckpt.state.xla.transfer import is_split

NOTE = "xla-tilings"

Tiling = tuple[tuple[int, ...], tuple[int, ...]]
"""The number of tiles along each axis, then of copies if any; and the devices in that order."""

_SPEC = re.compile(r"devices=\[([\d,]+)\](?:<=\[([\d,]+)\](?:T\(([\d,]+)\))?|([\d,]+))")


def note_on(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    keys = defaultdict(list)
    for key, tensor in tensors.items():
        if (tiling := _tiling(tensor)) is not None:
            keys[tiling].append(key)
    return {NOTE: msgspec.json.encode(list(keys.items())).decode()} if keys else {}


def restore(notes: Mapping[str, str], tensors: list[tuple[str, torch.Tensor]]) -> None:
    """Tile the unsplit tensors as they were saved, if the split ones show that the layout is the same."""
    if NOTE not in notes or not xr.is_spmd():
        return
    try:
        listed = msgspec.json.decode(notes[NOTE], type=list[tuple[Tiling, list[str]]])
    except msgspec.DecodeError:
        return  # a note is no part of the state
    saved = {key: tiling for tiling, keys in listed for key in keys}
    agree = [saved.get(key) == _tiling(tensor) for key, tensor in tensors if is_split(tensor)]
    if not (agree and all(agree)):
        return
    for key, tensor in tensors:
        if key in saved and not is_split(tensor):
            tiles, devices = saved[key]
            spmd.mark_sharding(tensor, spmd.Mesh(list(devices), tiles), tuple(range(tensor.dim())))


def _tiling(tensor: torch.Tensor) -> Tiling | None:
    if not is_split(tensor) or not (found := _SPEC.search(spmd.wrap_if_sharded(plain(tensor)).sharding_spec)):
        return None
    tiles, shape, order, devices = (
        tuple(map(int, re.findall(r"\d+", text or ""))) for text in found.groups()
    )
    if not devices:  # the short form of a transposed range
        grid = np.arange(math.prod(shape)).reshape(shape)
        devices = tuple((grid.transpose(order) if order else grid).flatten().tolist())
    return tiles, devices
