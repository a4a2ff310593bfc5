"""The fields of each kind of saved item, and an item as one Python value, with no live object to guide it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from distckpt.errors import UnsupportedValueError
from distckpt.format.index import Dims, Tree
from distckpt.format.snapshot import SavedItem
from distckpt.state.adapter import MODULE, OPTIMIZER, VALUE, Restore
from distckpt.state.targets import LoadTargets, entries, malformed, tensor_key

STATE = "state."
"""Before a parameter's name: a list of its group's index, its shape or null, and its state."""
GROUP = "param_groups."
"""Before a group's index: its options."""
LOOSE = "parameters."
"""Before a parameter's name: its value, if no module in the state holds it."""
EXTRA = "extra"
"""What a subclass adds to the state dict."""
ATTRIBUTES = "attributes"
"""Tensors that an optimizer keeps outside its state dict."""
CLASS = "class"
CONVERTED = "converted"
"""Present if a subclass or hook saved something other than the state that the optimizer keeps."""

Place = Callable[[str], torch.Tensor] | None


class SavedParameter(NamedTuple):
    group: int
    shape: Tree
    state: Tree


class SavedOptimizer:
    """The fields, checked for their form."""

    def __init__(self, load: LoadTargets) -> None:
        self._intake = load
        self.fields = load.saved.fields
        self.parameters: dict[str, SavedParameter] = {}
        self.groups: dict[int, Tree] = {}
        for key, tree in self.fields.items():
            if key.startswith(STATE):
                if type(tree) is not list or len(tree) != 3 or type(tree[0]) is not int:
                    raise malformed(f"{key!r:.200} is not a group, a shape and a state")
                self.parameters[key[len(STATE) :]] = SavedParameter(*tree)
            elif key.startswith(GROUP):
                if not ((index := key[len(GROUP) :]).isdecimal() and len(index) < 10):
                    raise malformed(f"{key!r:.200} does not number a group")
                self.groups[int(index)] = tree
        if any(parameter.group not in self.groups for parameter in self.parameters.values()):
            raise malformed("a parameter is in a group that was not saved")

    def options(self, index: int, place: Place = None) -> dict[Any, Any]:
        saved = self.mapping(self.groups[index], place)
        return {key: value for key, value in saved.items() if key not in ("params", "param_names")}

    def state(self, name: str, place: Place = None, like: torch.Tensor | None = None) -> dict[Any, Any]:
        return self.mapping(self.parameters[name].state, place, like)

    def shapes(self, name: str) -> list[Dims]:
        """Those of the tensors at the top of a parameter's state."""
        return [self._intake.spec(key).shape for key in top_tensors(self.parameters[name].state)]

    def mapping(self, tree: Tree, place: Place = None, like: torch.Tensor | None = None) -> dict[Any, Any]:
        value = {} if tree is None else self._intake.decode(tree, place, like)
        if not isinstance(value, dict):
            raise malformed(f"an optimizer holds a {type(value).__name__} in place of a dict")
        return value


def top_tensors(tree: Tree) -> dict[str, str]:
    """For each tensor that is a value of the dict in `tree`, its name there, by its key."""
    return {
        key: name for name, item in (entries(tree) or {}).items() if (key := tensor_key(item)) is not None
    }


def rebuild(saved: SavedItem, allow_pickle: bool) -> tuple[Any, Restore]:
    """The item's state dict with new, whole, contiguous CPU tensors, and the load that will fill them."""
    load = LoadTargets(saved, allow_pickle, needs_classes=False)
    return whole_value(load, partial(load.fresh, dense=True)), load.finish(lambda: None)


def whole_value(load: LoadTargets, place: Callable[[str], torch.Tensor] | None = None) -> Any:
    kind, fields = load.saved.kind, load.saved.fields
    if kind == MODULE:
        return {key: load.decode(tree, place) for key, tree in fields.items()}
    if kind == OPTIMIZER:
        return _optimizer(load, place)
    if kind != VALUE:
        raise UnsupportedValueError(f"an item is of the unknown kind {kind!r:.50}. Upgrade distckpt.")
    if VALUE not in fields:
        raise malformed("it has no value")
    return load.decode(fields[VALUE], place)


def _optimizer(load: LoadTargets, place: Callable[[str], torch.Tensor] | None) -> dict[str, Any]:
    saved = SavedOptimizer(load)
    groups = {index: {**saved.options(index, place), "params": []} for index in sorted(saved.groups)}
    state = {}
    for name, parameter in saved.parameters.items():
        groups[parameter.group]["params"].append(name)
        if own := saved.state(name, place):
            state[name] = own
    result = {**saved.mapping(saved.fields.get(EXTRA), place), "state": state}
    if loose := {key[len(LOOSE) :]: tree for key, tree in saved.fields.items() if key.startswith(LOOSE)}:
        result["parameters"] = {name: load.decode(tree, place) for name, tree in loose.items()}
    return {**result, "param_groups": list(groups.values())}
