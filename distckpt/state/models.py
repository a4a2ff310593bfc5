"""What the modules in a state mean for its other items: whose tensors are whose, and under which names."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from distckpt.format.index import Dims
from distckpt.state.shards import Locator
from distckpt.state.torch_private import FlatMember

if TYPE_CHECKING:
    from distckpt.state.modules import ModuleAdapter


class Part(NamedTuple):
    """A named parameter inside a tensor that an optimizer holds. Only FSDP1 puts several in one."""

    name: str
    member: FlatMember | None = None
    """Given under FSDP1, with its position in the optimizer's tensor."""
    group: int | None = None
    """The lowest of the ranks that DDP or FSDP1 spreads it over."""
    elements: int = 0
    """Under FSDP1, the length of the optimizer's tensor on this rank."""


class Models:
    """Looks at the modules only when it is first asked."""

    def __init__(self) -> None:
        self.adapters: dict[str, ModuleAdapter] = {}
        self.locator = Locator()
        """Shared, since an optimizer's tensors are laid out as its model's are."""

    def hold(self, identity: Hashable) -> bool:
        """Whether a tensor, given by its `Locator.identity`, is a parameter or buffer of any module."""
        return identity in self._identities

    def parts(self, parameters: Sequence[torch.Tensor]) -> dict[int, list[Part]]:
        """By `id`, the parts of those parameters that modules hold. Names from several modules say which."""
        wanted = set(map(id, parameters))
        found = [
            (adapter.name, {key: parts for key, parts in _parts(adapter).items() if key in wanted})
            for adapter in self.adapters.values()
        ]
        everything = {key for _, held in found for key in held}
        for _, held in found:
            if len(held) == len(everything):
                return held
        return {
            key: [part._replace(name=f"{item}.{part.name}") for part in parts]
            for item, held in reversed(found)
            for key, parts in held.items()
        }

    def parameter_like(self, key: str, shape: Dims) -> torch.Tensor | None:
        """A parameter of this shape: the one that `key` ends in the name of, or else the first."""
        fitting = self._by_shape.get(shape, {})
        words = key.split(".")
        names = (".".join(words[start:]) for start in range(len(words)))
        name = next((name for name in names if name in fitting), next(iter(fitting), None))
        return None if name is None else fitting[name]

    @cached_property
    def device(self) -> torch.device:
        """Where the models compute, or this process would."""
        for adapter in self.adapters.values():
            for parameter in adapter.module.parameters():
                if not (parameter.is_cpu or parameter.is_meta):
                    return parameter.device
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    @cached_property
    def _by_shape(self) -> dict[Dims, dict[str, torch.Tensor]]:
        """DTensors come first."""
        is_dtensor = self.locator.is_dtensor
        named = [pair for adapter in self.adapters.values() for pair in adapter.survey.parameters.items()]
        by_shape: dict[Dims, dict[str, torch.Tensor]] = {}
        for name, parameter in sorted(named, key=lambda pair: not is_dtensor(pair[1])):
            if not (is_lazy(parameter) or parameter.is_meta):
                by_shape.setdefault(tuple(parameter.shape), {}).setdefault(name, parameter)
        return by_shape

    @cached_property
    def _identities(self) -> set[Hashable]:
        identity = self.locator.identity
        return {
            identity(tensor)
            for adapter in self.adapters.values()
            for tensor in (*adapter.survey.parameters.values(), *adapter.module.buffers())
        }


def _parts(adapter: ModuleAdapter) -> dict[int, list[Part]]:
    survey = adapter.survey
    parts: dict[int, list[Part]] = {}
    for name, parameter in survey.parameters.items():
        if (flattened := survey.flattened.get(id(parameter))) is None:
            parts[id(parameter)] = [Part(name, None, survey.replicated.get(id(parameter)))]
            continue
        unit, member = flattened
        if member.original is None:
            part = Part(name, member, unit.lowest_rank, len(unit.shard))
            parts.setdefault(id(unit.parameter), []).append(part)
        else:
            part = Part(name, member._replace(position=0), unit.lowest_rank, member.length)
            parts[id(member.original)] = [part]
    return parts
