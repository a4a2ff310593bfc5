"""Which attributes of an object share a tensor's memory, whether or not its state dict has them.

A fresh object may hold one tensor as `current` and as `initial`, and go on to rebind the first. Filling
that tensor would then overwrite `initial`.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import torch

from distckpt.format.manifest import parse
from distckpt.format.snapshot import SavedItem
from distckpt.format.values import records
from distckpt.format.values.types import LEAVES
from distckpt.state import torch_private

_NOTE = "aliases"
_DEPTH, _LONGEST, _WIDEST = 4, 1024, 8192
"""An object may hold a whole dataset, and is searched at every save."""

_CLOSED = torch.Tensor | torch.nn.Module | torch.optim.Optimizer | ModuleType | FunctionType | type


def note_on(owner: Any) -> dict[str, str]:
    return {_NOTE: json.dumps(list(_groups(owner).values()))}


def were_apart(owner: Any, saved: SavedItem) -> Callable[[torch.Tensor], bool]:
    """Tells the tensors that attributes share now, and did not at the save."""
    if _NOTE not in saved.notes:
        return lambda _: False
    groups = parse(saved.notes[_NOTE].encode(), list[list[str]], "the note on shared attributes")
    numbers = {path: number for number, group in enumerate(groups) for path in group}
    parted = {
        memory
        for memory, paths in _groups(owner).items()
        if len({numbers.get(path, path) for path in paths}) > 1
    }
    return lambda tensor: bool(parted) and _memory(tensor) in parted


def _groups(owner: Any) -> dict[int, list[str]]:
    """By storage, the paths of attributes that hold it, where there are several."""
    found, seen = defaultdict[int, list[str]](list), {id(owner)}
    level = [("", owner)]
    for _ in range(_DEPTH):
        holders, level = level, []
        held = ((f"{path}.{name}", each) for path, holder in holders for name, each in _held(holder))
        for path, each in islice(held, _WIDEST):
            if (memory := _memory(each)) is not None:
                found[memory].append(path)
            elif not (type(each) in LEAVES or id(each) in seen or issubclass(type(each), _CLOSED)):
                seen.add(id(each))
                level.append((path, each))
    return {memory: paths for memory, paths in found.items() if len(paths) > 1}


def _held(holder: Any) -> Iterable[tuple[object, Any]]:
    if not issubclass(type(holder), dict | list | tuple | deque):
        with suppress(Exception):  # a proxy may answer for its `__dict__` in any way
            return records.attributes(holder).items()
        return ()
    if len(holder) > _LONGEST:
        return ()
    if isinstance(holder, dict):
        return [(key if type(key) is str else at, each) for at, (key, each) in enumerate(dict.items(holder))]
    return enumerate(holder)


def _memory(value: Any) -> int | None:
    if type(value) is not torch.Tensor or value.layout is not torch.strided or not value.numel():
        return None
    is_plain = not (getattr(value, "is_xla", False) or value.is_nested)
    return torch_private.storage_identity(value.untyped_storage()) if is_plain else None
