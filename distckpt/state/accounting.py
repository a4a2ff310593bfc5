"""Whether a module's state dict has all of its parameters, at their full size."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from distckpt.errors import UnsupportedValueError, concerning
from distckpt.format.memory import Unusable
from distckpt.state import placements, torch_private
from distckpt.state.fsdp1 import require_plain_member
from distckpt.state.models import Models, ModuleTree

_LISTED = 5


def check_module(name: str, tree: ModuleTree, models: Models) -> None:
    """What can be known without its state dict, which may run collectives."""
    for key, parameter in tree.parameters.items():
        try:
            if flattened := tree.flattened.get(id(parameter)):
                require_plain_member(flattened.member)
            elif models.locator.is_dtensor(parameter):
                placements.require_known(parameter)
        except Unusable as problem:
            raise concerning(f"in state[{name!r}], {key!r}", problem) from None
    if tree.hollow and not any(map(torch_private.has_own_loading, tree.modules.values())):
        _require_full_size(name, tree, tree.parameters)


def check_state_dict(name: str, tree: ModuleTree, models: Models, state: Mapping[str, Any]) -> None:
    """For a state dict that is more or less than the module's tensors, or a module that is hollow."""
    _require_full_size(name, tree, state)
    identity = models.locator.identity
    saved = {identity(each): each for each in _tensors(_without_copies(tree, state))}
    lacking = {
        key: each
        for key, each in tree.parameters.items()
        if not is_lazy(each) and identity(each) not in saved
    }
    own = {identity(each) for module in tree.modules.values() for each in module.buffers(recurse=False)}
    own.update(map(identity, tree.parameters.values()))
    derived = sum(each.numel() for key, each in saved.items() if key not in own and not is_lazy(each))
    if derived >= sum(each.numel() for each in lacking.values()):
        return  # a hook has cast, split or renamed them
    others = [models.tree(each) for item, each in models.modules.items() if item != name]
    elsewhere = {id(each) for other in others for each in other.parameters.values()}
    absent = [key for key, each in lacking.items() if id(each) not in elsewhere]
    opaque = derived or not all(isinstance(each, torch.Tensor) for each in state.values())
    if not opaque and (trained := list(filter(_is_trained(tree, models), absent))):
        raise UnsupportedValueError(
            f"the state_dict() of state[{name!r}] leaves out {_some(trained)}, which an optimizer trains, so "
            "a resumed run would lose that training. Have state_dict() return them, or freeze them."
        )
    # A tensor that is smaller under the same key is the module's own packing, which its loading undoes.
    if absent := [key for key in absent if key not in state]:
        warnings.warn(
            f"the state_dict() of state[{name!r}] leaves out the parameters {_some(absent)}, so the "
            "checkpoint does not hold them as such, and a load may leave them as they are.",
            stacklevel=1,
        )


def _without_copies(tree: ModuleTree, state: Mapping[str, Any]) -> dict[str, Any]:
    """A cast or a clone under a tensor's own name stands for that tensor, and cannot make up for another."""
    own = dict(tree.parameters)
    for prefix, module in tree.modules.items():
        own.update((prefix + name, each) for name, each in module.named_buffers(recurse=False))

    def is_copy(key: str, value: Any) -> bool:
        if key not in own or not isinstance(value, torch.Tensor) or is_lazy(value) or is_lazy(own[key]):
            return False
        return value.shape == own[key].shape

    return {key: own[key] if is_copy(key, value) else value for key, value in state.items()}


def _require_full_size(name: str, tree: ModuleTree, tensors: Mapping[str, Any]) -> None:
    for key, layer in tree.hollow.items():
        if isinstance(weight := tensors.get(key), torch.Tensor) and weight.ndim < 2:
            raise UnsupportedValueError(
                f"in state[{name!r}], {key!r} has the shape {tuple(weight.shape)}, which is not that of a "
                f"{type(layer).__name__}'s weight: a wrapper that distckpt does not know has partitioned it. "
                "Use that library's own checkpoints, or shard with fully_shard."
            )


def _is_trained(tree: ModuleTree, models: Models) -> Callable[[str], bool]:
    optimizers = [each for each in models.items if isinstance(each, torch.optim.Optimizer)]
    held = {
        id(each) for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]
    }

    def is_trained(key: str) -> bool:
        parameter = tree.parameters[key]
        if flattened := tree.flattened.get(id(parameter)):
            unit, member = flattened
            parameter = unit.parameter if member.original is None else member.original
        return parameter.requires_grad and id(parameter) in held

    return is_trained


def _tensors(value: Any, depth: int = 0) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [tensor for each in items if depth < 4 for tensor in _tensors(each, depth + 1)]


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else ""
    return ", ".join(map(repr, keys[:_LISTED])) + more
