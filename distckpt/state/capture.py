"""Building an item's snapshot."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from distckpt.errors import UnsupportedValueError
from distckpt.format.index import Sharing, Tree
from distckpt.format.snapshot import Field, ItemSnapshot, Shards
from distckpt.format.values import encode
from distckpt.state.shards import Locator, Unusable, resolved

Locate = Callable[[torch.Tensor], Shards]


class Capture:
    """Gives every tensor a key of its own, and tied tensors the same one."""

    def __init__(self, name: str, kind: str, allow_pickle: bool, locator: Locator | None = None) -> None:
        self.snapshot = ItemSnapshot(kind)
        self.locator = locator or Locator()
        self._name = name
        self._allow_pickle = allow_pickle
        self._stored: dict[Hashable, tuple[str, torch.Tensor]] = {}

    def add(self, field: str, value: Any, sharing: Sharing, path: str | None = None) -> None:
        """Add a field whose tensors are shared as it is."""
        tree = self.encode(value, field if path is None else path, lambda t: self.locator.locate(t, sharing))
        self.snapshot.fields[field] = Field(tree, sharing)

    def encode(self, value: Any, path: str, locate: Locate) -> Tree:
        try:
            if isinstance(value, torch.Tensor):
                return {"tensor": self._put(path, value, locate)}
            return encode(
                value, path, lambda at, t: self._put(at, t, locate), allow_pickle=self._allow_pickle
            )
        except UnsupportedValueError as error:
            raise UnsupportedValueError(f"in state[{self._name!r}], {error}") from None

    def forget_ties(self) -> None:
        """Tensors from now on are stored again, even if they have been met."""
        self._stored.clear()

    def _put(self, path: str, tensor: torch.Tensor, locate: Locate) -> str:
        identity = self.locator.identity(tensor)
        if stored := self._stored.get(identity):
            return stored[0]
        key = free_key(path, self.snapshot.tensors)
        try:
            self.snapshot.tensors[key] = resolved(locate(tensor))
        except Unusable as problem:
            raise UnsupportedValueError(f"{key!r} {problem}") from None
        self._stored[identity] = key, tensor
        return key


def free_key(path: str, taken: dict[str, Any]) -> str:
    """A name for safetensors that is not in use. Paths can clash, as those of {1: a, "1": b} do."""
    base = key = (path if path.isascii() else path.encode(errors="backslashreplace").decode()) or "value"
    count = 1
    while key in taken or key == "__metadata__":
        count += 1
        key = f"{base}#{count}"
    return key
