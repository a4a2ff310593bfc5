"""A saved item as one Python value, with no live object to guide it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from distckpt.errors import UnsupportedValueError
from distckpt.format.snapshot import SavedItem, Targets
from distckpt.state.intake import MODULE, OPTIMIZER, VALUE, Intake, malformed
from distckpt.state.optimizer_fields import EXTRA, LOOSE, SavedOptimizer


def rebuild(saved: SavedItem, allow_pickle: bool) -> tuple[Any, Targets]:
    """The item's state dict with new, whole CPU tensors, and the targets that will fill them."""
    intake = Intake(saved, allow_pickle)
    return whole_value(intake), intake.targets


def whole_value(intake: Intake, place: Callable[[str], torch.Tensor] | None = None) -> Any:
    kind, fields = intake.saved.kind, intake.saved.fields
    if kind == MODULE:
        return {key: intake.decode(tree, place) for key, tree in fields.items()}
    if kind == OPTIMIZER:
        return _optimizer(intake, place)
    if kind != VALUE:
        raise UnsupportedValueError(f"an item is of the unknown kind {kind!r:.50}. Upgrade distckpt.")
    if VALUE not in fields:
        raise malformed("it has no value")
    return intake.decode(fields[VALUE], place)


def _optimizer(intake: Intake, place: Callable[[str], torch.Tensor] | None) -> dict[str, Any]:
    saved = SavedOptimizer(intake)
    groups = {index: {**saved.options(index, place), "params": []} for index in sorted(saved.groups)}
    state = {}
    for name, parameter in saved.parameters.items():
        groups[parameter.group]["params"].append(name)
        if own := saved.state(name, place):
            state[name] = own
    result = {**saved.mapping(saved.fields.get(EXTRA), place), "state": state}
    if loose := {key[len(LOOSE) :]: tree for key, tree in saved.fields.items() if key.startswith(LOOSE)}:
        result["parameters"] = {name: intake.decode(tree, place) for name, tree in loose.items()}
    return {**result, "param_groups": list(groups.values())}
