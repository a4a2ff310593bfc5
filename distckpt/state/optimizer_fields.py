"""The fields of a saved optimizer. Each parameter has its own, so that the ranks' parts unite."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from distckpt.format.index import Dims, Tree
from distckpt.state.intake import Intake, entries, malformed, tensor_key

STATE = "state."
"""Before a parameter's name: a list of its group's index, its shape or null, and its state."""
GROUP = "param_groups."
"""Before a group's index: its options."""
LOOSE = "parameters."
"""Before a parameter's name: its value, if no module in the state holds it."""
EXTRA = "extra"
"""What a subclass adds to the state dict."""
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

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self.fields = intake.saved.fields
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
        return self.mapping(self.groups[index], place)

    def state(self, name: str, place: Place = None) -> dict[Any, Any]:
        return self.mapping(self.parameters[name].state, place)

    def shapes(self, name: str) -> list[Dims]:
        """Those of the tensors at the top of a parameter's state."""
        return [self._intake.spec(key).shape for key in top_tensors(self.parameters[name].state)]

    def mapping(self, tree: Tree, place: Place = None) -> dict[Any, Any]:
        value = {} if tree is None else self._intake.decode(tree, place)
        if not isinstance(value, dict):
            raise malformed(f"an optimizer holds a {type(value).__name__} in place of a dict")
        return value


def group_options(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group without its parameters, whose `param_names` depend on the wrapper."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def top_tensors(tree: Tree) -> dict[str, str]:
    """For each tensor that is a value of the dict in `tree`, its name there, by its key."""
    return {
        key: name for name, item in (entries(tree) or {}).items() if (key := tensor_key(item)) is not None
    }
