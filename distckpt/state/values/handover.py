"""Giving loading code new tensors, as `torch.load` does, while the object's own ones stay live.

Code that is handed its own tensors goes wrong if it resets them before it copies, or adds to them. And a
fresh object's tensor may be memory that something else holds too.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

import torch

from distckpt.errors import UnsupportedValueError
from distckpt.format.snapshot import Piece
from distckpt.state import torch_private
from distckpt.state.fingerprint import fingerprints
from distckpt.state.models import Models
from distckpt.state.shards import on_xla
from distckpt.state.values.containers import equal

_BUDGET = 256 << 20
"""Bytes for one object. Beyond it a second copy might not fit, so tensors are read in place."""

_DEPTH = 6


class Handover:
    """One load of one object."""

    def __init__(self, owner: Any, models: Models) -> None:
        self._owner, self._models = owner, models
        self._room = _BUDGET
        self._pairs: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        self._own: dict[str, tuple[torch.Tensor, int, Sequence[Piece], list[int]]] = {}

    def takes(self, live: torch.Tensor) -> bool:
        """Whether a live tensor that could be read into is to have a stand-in."""
        if type(live) is not torch.Tensor or on_xla(live) or live.is_inference() or live.is_meta:
            return False
        return live.nbytes <= self._room or self._is_a_modules(live)

    def add(self, live: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        self._room -= live.nbytes
        self._pairs.append((live, new, torch_private.writes_to(live)))
        return new

    def watch(self, key: str, live: torch.Tensor, pieces: Sequence[Piece]) -> None:
        """Note the saved values in a tensor that was read in place, which the code must leave there."""
        if not (on_xla(live) or live.is_inference() or live.is_meta):
            self._own[key] = live, torch_private.writes_to(live), pieces, fingerprints(pieces)

    def run(self, load: Callable[[], None]) -> None:
        """Tensors that the loading code does not write get the saved values, and their places back."""
        writes = [torch_private.writes_to(live) for live, _, _ in self._pairs]
        load()
        for key, (live, before, pieces, saved) in self._own.items():
            if torch_private.writes_to(live) != before and fingerprints(pieces) != saved:
                raise UnsupportedValueError(
                    f"the loading code of {type(self._owner).__name__} has changed the saved values of "
                    f"{key!r}. That tensor is read in place, so the code is handed its own. Have it copy "
                    "what it is given, without resetting or adding to its own tensor."
                )
        places = {}
        for (live, new, at_first), before in zip(self._pairs, writes, strict=True):
            if torch_private.writes_to(live) != before or (live.dtype, live.shape) != (new.dtype, new.shape):
                continue
            with torch.no_grad():
                if before == at_first and not self._is_a_modules(live):
                    live.copy_(new)
                elif not equal(live, new):
                    continue
            if not new.requires_grad:
                new.data = live  # for wherever it is kept that `_replace` does not reach
                places[id(new)] = live
        if places:
            _replace(self._owner, places, {}, _DEPTH)

    def _is_a_modules(self, tensor: torch.Tensor) -> bool:
        return self._memory(tensor) in self._module_memory

    @cached_property
    def _module_memory(self) -> set[object]:
        trees = map(self._models.tree, self._models.modules.values())
        return {
            self._memory(each) for tree in trees for each in (*tree.parameters.values(), *tree.root.buffers())
        }

    def _memory(self, tensor: torch.Tensor) -> object:
        identity = self._models.locator.identity(tensor)
        return identity[0] if isinstance(identity, tuple) else identity


def _replace(holder: Any, places: dict[int, torch.Tensor], seen: dict[int, Any], depth: int) -> None:
    """In attributes, dicts and lists, put each tensor of `places` where the object of that `id` is."""
    if not isinstance(holder, dict | list):
        if isinstance(holder, torch.Tensor | ModuleType | FunctionType | type):
            return
        holder = getattr(holder, "__dict__", None)
    if not (depth and isinstance(holder, dict | list)) or id(holder) in seen:
        return
    seen[id(holder)] = holder
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if id(value) in places:
            holder[key] = places[id(value)]
        else:
            _replace(value, places, seen, depth - 1)
