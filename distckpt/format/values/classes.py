"""The classes that a load may build. A checkpoint only names them: nothing is ever imported on its word."""

import sys
import typing
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from distckpt.errors import UnsupportedValueError
from distckpt.format.manifest import printable
from distckpt.format.values import records
from distckpt.format.values.tables import MAPPINGS, SEQUENCES, levels
from distckpt.format.values.types import FEWEST_ROWS, LEAVES, NAMESPACES

_LEAVES = {*LEAVES, torch.Tensor, torch.nn.Parameter}


class Classes:
    """Those of the fresh objects, those that their annotations name, and those registered with torch."""

    def __init__(self, *, optional: bool = False) -> None:
        self.optional = optional
        """Whether plain data will do where a class is unknown."""
        self.lacking: dict[int, tuple[Any, list[str]]] = {}
        """By `id`, the records whose classes have gained fields since the save, each with those fields."""
        self._pending: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._local: dict[str, list[type]] = defaultdict(list)
        self._registered: dict[str, Any] | None = None

    def learn(self, *values: Any) -> None:
        """Allow the types in these fresh values. They are looked at only once a class is needed."""
        self._pending += values

    def learn_from_owner(self, owner: Any) -> None:
        """The same for an object with a state dict, whose annotations may name what it does not hold yet."""
        self.learn(type(owner), getattr(owner, "__dict__", None))

    def note_lacking(self, record: Any, fields: list[str]) -> None:
        if fields:
            self.lacking[id(record)] = record, fields

    def find(self, name: str, fits: Callable[[type], bool]) -> type | None:
        """None only if classes are optional."""
        while self._pending:
            self._visit(self._pending.pop())
        if self._registered is None:
            listed = [TorchVersion, *torch.serialization.get_safe_globals()]
            pairs = (each if isinstance(each, tuple) else (each, None) for each in listed)
            self._registered = {
                alias or records.name_of(cls): cls for cls, alias in pairs if isinstance(cls, type)
            }
        short = _short(name)
        local, registered = self._local.get(short, []), self._registered
        # A class may have moved, if only between `__main__` and its module.
        for candidates in (
            [cls for cls in local if records.name_of(cls) == name][:1],
            [registered[name]] if name in registered else [],
            local,
            [cls for cls in registered.values() if _short(records.name_of(cls)) == short],
        ):
            if len(fitting := [cls for cls in candidates if fits(cls)]) == 1:
                return fitting[0]
        if self.optional:
            return None
        raise UnsupportedValueError(
            f"the checkpoint holds a {name!r:.200}, and the state that it is loaded into neither has one nor "
            "names that class in an annotation. Before loading, call "
            f"torch.serialization.add_safe_globals([{printable(short):.100}]), or for a class that was "
            f"renamed, add_safe_globals([(NewClass, {name!r:.200})])."
        )

    def _visit(self, value: Any) -> None:
        if type(value) in _LEAVES or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if arguments := typing.get_args(value):
            self._pending += [*arguments, typing.get_origin(value)]
        elif isinstance(value, type):
            self._local[_short(records.name_of(value))].append(value)
            self._pending += _annotations(value)
        else:
            self._pending += [type(value), *_contents(value)]


def _short(name: str) -> str:
    return name.rpartition(".")[2]


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, torch.Tensor):
        if not hasattr(value, "__tensor_flatten__"):
            return ()
        names, context = value.__tensor_flatten__()
        return [context, *(getattr(value, name) for name in names)]
    if records.kind_of(type(value)):
        return records.take_apart(value)[1:]
    if type(value) in (*SEQUENCES, *MAPPINGS) and len(value) >= FEWEST_ROWS:
        return _in_bulk(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype.kind == "O" else ()
    if isinstance(value, Mapping):
        return [dict(value)] if isinstance(getattr(value, "data", None), dict) else ()
    # What `type Name = ...` and NewType stand for.
    if type(value).__name__ in ("TypeAliasType", "NewType"):
        return [getattr(value, "__value__", None), getattr(value, "__supertype__", None)]
    return [vars(value)] if type(value) in NAMESPACES.values() else ()


def _in_bulk(container: Any) -> Iterable[Any]:
    """What is worth a visit, at any depth. Where `levels` sees all that objects hold, their class will do."""
    for kind, group in levels([container]):
        if kind in MAPPINGS:
            yield from (key for each in group for key in each if type(key) not in LEAVES)
        elif kind in (*SEQUENCES, np.ndarray) or issubclass(kind, np.generic):
            continue
        elif records.kind_of(kind) in (records.DATACLASS, records.NAMED_TUPLE):
            yield kind
        else:
            yield from group


def _annotations(cls: type) -> list[Any]:
    """One at a time, since some may name what is imported only for a type checker."""
    found = []
    for base in cls.__mro__:
        if (module := sys.modules.get(base.__module__)) is None or base.__module__.startswith("torch."):
            continue
        with suppress(Exception):
            for hint in base.__annotations__.values():
                holder = type("Holder", (), {"__annotations__": {"it": hint}})
                with suppress(Exception):
                    names = {**vars(base), base.__name__: base}
                    found.append(typing.get_type_hints(holder, names, vars(module))["it"])
    if records.kind_of(cls) == records.PYDANTIC:  # it has resolved names that were local to a function
        found += [each.annotation for each in getattr(cls, "model_fields", {}).values()]
    return found
