"""Tensors and generators that an optimizer keeps in attributes and leaves out of its state dict.

A copy of the weights that was made when the optimizer was built would overwrite the resumed ones at the next
step, and an optimizer inside another would start afresh. So these are saved beside the state dict, in an
outline of the attributes that hold them.
"""

import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from distckpt.errors import UnsupportedValueError
from distckpt.format.index import NEEDS_VERSION_2, Sharing
from distckpt.state import torch_private
from distckpt.state.adapter import Capture, home_notes
from distckpt.state.models import Models
from distckpt.state.saved import ATTRIBUTES
from distckpt.state.targets import LoadTargets
from distckpt.state.values.reuse import TensorReuse

logger = logging.getLogger("distckpt")

_KEPT = ("kept",)
"""In an outline, what is not saved here. The fresh optimizer must have it already."""
_PLAIN = (type(None), bool, int, float, str, torch.dtype)
_DEPTH = 10


class Attributes:
    """An outline is made of tensors, plain values, dicts, lists, and tuples that begin with a tag."""

    def __init__(self, name: str, optimizer: Optimizer, models: Models) -> None:
        self._name, self._optimizer, self._models = name, optimizer, models
        self._weights = [
            each for name in sorted(models.modules) for each in models.modules[name].parameters()
        ]
        self._count = len(_parameters_of(optimizer))
        self._parameters: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}
        self._number([*_parameters_of(optimizer), *self._weights])
        self._elsewhere: set[Hashable] = set()
        """The memory that is saved in some other place."""
        self._found: list[torch.Tensor] = []
        self._open: set[int] = set()

    def capture(self, capture: Capture, stored: Any) -> None:
        """`stored` is all that the optimizer's item holds so far."""
        self._exclude(stored)
        outline = self._object(self._optimizer, sparing=True)
        if not self._found:
            return
        identity = self._models.locator.identity
        views = len(set(map(identity, self._found))) > len(set(map(self._memory, self._found)))
        known = set(capture.snapshot.tensors)
        capture.add(ATTRIBUTES, {"parameters": self._count, "views": views, "of": outline}, Sharing.COMPARED)
        added = {key: shards for key, shards in capture.snapshot.tensors.items() if key not in known}
        capture.snapshot.notes.update(home_notes(added) | NEEDS_VERSION_2)

    def prepare(self, load: LoadTargets) -> Callable[[], None]:
        """What to call once the state dict is loaded."""
        self._exclude(None)
        live = {"of": self._object(self._optimizer, sparing=False)}
        reuse = TensorReuse(load, self._models, live, ATTRIBUTES, lambda tensor: id(tensor) in self._numbers)
        match saved := load.decode(load.saved.fields[ATTRIBUTES], reuse):
            case {"parameters": self._count, "views": bool(views), "of": ("object", dict(outline))}:
                held = set(map(id, self._found))
                new = [name for name, node in outline.items() if not set(map(id, _tensors(node))) <= held]
            case _:
                load.misfit(ATTRIBUTES, "for other parameters", f"for these {self._count}")
                load.targets.clear()
                return lambda: None

        def apply() -> None:
            if not (new and views) and self._fits(self._optimizer, saved["of"]):
                self._merge(self._optimizer, saved["of"])
            elif new:
                logger.warning(
                    "state[%r] had made tensors in %s, which its state_dict leaves out and which cannot be "
                    "put back. If they are more than a cache, add them to its state dict.",
                    self._name,
                    ", ".join(map(str, new)),
                )

        return apply

    def weight_copies(self, stored: Any) -> list[str]:
        """The attributes with a copy of some module's weights, unless `stored` has the like."""
        self._exclude(stored)
        _, outline = self._object(self._optimizer, sparing=True)
        if not self._found:
            return []
        packed = {self._start(each) for each in _tensors(stored) if id(each) not in self._numbers}
        weights = set(map(self._start, self._weights)) - packed - {None}
        return [name for name, node in outline.items() if weights & set(map(self._start, _tensors(node)))]

    def _start(self, tensor: torch.Tensor) -> tuple[float, ...] | None:
        """The first few values, by which a copy in any precision is known. None if they are all one."""
        tensor = self._local(tensor)
        if (
            is_lazy(tensor)
            or tensor.is_meta
            or not tensor.is_floating_point()
            or tensor.layout != torch.strided
        ):
            return None
        start = tuple(tensor.detach().flatten()[:6].bfloat16().tolist())
        return start if len(set(start)) > 2 else None

    def _local(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch_private.local_tensor(tensor) if self._models.locator.is_dtensor(tensor) else tensor

    def _memory(self, tensor: torch.Tensor) -> Hashable:
        """Equal for views of one tensor."""
        if is_lazy(tensor):
            return id(tensor)
        identity = self._models.locator.identity(self._local(tensor))
        return identity[0] if isinstance(identity, tuple) else identity

    def _exclude(self, stored: Any) -> None:
        items = self._models.items
        buffers = (each for module in self._models.modules.values() for each in module.buffers())
        gradients = (each.grad for each in self._parameters if each.is_leaf and each.grad is not None)
        others = (each for each in items if isinstance(each, torch.Tensor))
        self._elsewhere = set(
            map(self._memory, (*_tensors(stored), *self._weights, *buffers, *gradients, *others))
        )

    def _number(self, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            if self._numbers.setdefault(id(parameter), len(self._parameters)) == len(self._parameters):
                self._parameters.append(parameter)

    def _object(self, owner: Any, sparing: bool) -> tuple[str, dict[str, Any]]:
        """With `sparing`, an attribute that has no tensor to save is only named."""
        values = {name: value for name, value in vars(owner).items() if not isinstance(value, _PLAIN)}
        whole: tuple[str, ...] = ()
        if isinstance(owner, Optimizer):
            self._number(_parameters_of(owner))
            values.pop("defaults", None)
            memory = set(map(self._memory, _tensors(values.get("state")))) if sparing else set()
            if owner is self._optimizer or not memory.isdisjoint(self._elsewhere):
                values.pop("state", None)
            elif memory:
                whole = ("param_groups",)
        outline = {}
        self._open.add(id(owner))
        for name, value in values.items():
            count = len(self._found)
            node = self._outline(value, sparing)
            if not sparing or len(self._found) > count or name in whole:
                outline[name] = node
            elif not callable(value):  # a scheduler patches `step`
                outline[name] = _KEPT
        self._open.remove(id(owner))
        return "object", outline

    def _outline(self, value: Any, sparing: bool) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, torch.Tensor):
            if is_lazy(value) or value.is_meta or self._memory(value) in self._elsewhere:
                return ("parameter", self._numbers[id(value)]) if id(value) in self._numbers else _KEPT
            self._found.append(value)
            return value
        if (
            id(value) in self._open
            or len(self._open) > _DEPTH
            or any(value is it for it in self._models.items)
        ):
            return _KEPT
        if isinstance(value, torch.Generator):
            return "generator", self._outline(value.get_state(), sparing)
        if not isinstance(value, dict | list | tuple | deque):
            return self._object(value, sparing) if self._is_part(value) else _KEPT
        self._open.add(id(value))
        node: Any
        if isinstance(value, dict):
            node = {key: self._outline(value[own], sparing) for key, own in self._keys(value).items()}
        else:
            node = [self._outline(item, sparing) for item in value]
        self._open.remove(id(value))
        return node if type(value) in (dict, list) else ("tuple" if type(value) is tuple else "within", node)

    def _is_part(self, value: Any) -> bool:
        """An optimizer, or a helper from its package. Any other object could lead to the whole program."""
        if not hasattr(value, "__dict__") or callable(value) or isinstance(value, nn.Module):
            return False
        ours, theirs = (type(each).__module__.partition(".")[0] for each in (self._optimizer, value))
        return isinstance(value, Optimizer) or (ours == theirs != "torch" and not hasattr(value, "__len__"))

    def _keys(self, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
        """Each key, under a name that means the same in another process."""
        keys: dict[Any, Any] = {}
        for place, key in enumerate(mapping):
            if isinstance(key, torch.Tensor) and id(key) in self._numbers:
                keys["parameter", self._numbers[id(key)]] = key
            elif type(key) is int and key in self._numbers:
                keys["id", self._numbers[key]] = key
            else:
                keys[key if type(key) in _PLAIN else ("place", place)] = key
        return keys

    def _key(self, name: Any, known: Mapping[Any, Any]) -> Any:
        match name:
            case "parameter" | "id" as tag, int(number):
                return self._parameters[number] if tag == "parameter" else id(self._parameters[number])
        return known[name] if isinstance(name, tuple) else name

    def _fits(self, live: Any, node: Any) -> bool:
        try:
            self._merge(live, node, rehearsing=True)
        except (AttributeError, LookupError, TypeError):
            return False
        return True

    def _merge(self, live: Any, node: Any, rehearsing: bool = False) -> Any:
        """The value that an outline stands for. The containers and objects that exist are kept."""
        match node:
            case list(items):
                old = list(live) if isinstance(live, list | tuple | deque) else []
                old += [None] * (len(items) - len(old))
                merged = [self._merge(*pair, rehearsing) for pair in zip(old, items, strict=False)]
                if rehearsing or not isinstance(live, list | deque):
                    return merged
                live.clear()
                live.extend(merged)
            case dict(entries):
                live = live if isinstance(live, dict) else {}
                known = self._keys(live)
                keys = {self._key(name, known): item for name, item in entries.items()}
                values = {key: self._merge(live.get(key), item, rehearsing) for key, item in keys.items()}
                if not rehearsing:
                    live.clear()
                    live.update(values)
            case "tuple", list(items):
                return tuple(self._merge(list(live or ()), items, rehearsing))
            case "within", inner if isinstance(live, dict | list | tuple | deque):
                self._merge(live, inner, rehearsing)
            case "object", dict(entries) if live is self._optimizer or self._is_part(live):
                own = vars(live)
                values = {
                    name: self._merge(own.get(name), item, rehearsing) for name, item in entries.items()
                }
                own.update({} if rehearsing else values)
            case "generator", torch.Tensor() as state if isinstance(live, torch.Generator):
                if state.shape != live.get_state().shape:
                    raise TypeError("it is on another kind of device")
                if not rehearsing:
                    live.set_state(state)
            case "parameter", int(number):
                return self._parameters[number]
            case tuple():
                if node != _KEPT or live is None:
                    raise LookupError(node[:1])
            case _:
                return node
        return live


def require_accounted_for(name: str, optimizer: Optimizer, packed: Any) -> None:
    """Refuse an optimizer whose state dict plainly is not its state."""
    if (
        next(_tensors(getattr(optimizer, "state", None)), None) is not None
        and next(_tensors(packed), None) is None
    ):
        raise UnsupportedValueError(
            f"state[{name!r}] is a {type(optimizer).__name__}, whose state_dict has none of the tensors in "
            "its `state`, so a resumed run would start them afresh. Have its state_dict return them."
        )


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def _tensors(value: Any, depth: int = 2 * _DEPTH) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, Mapping | list | tuple | deque):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item, depth - 1)
