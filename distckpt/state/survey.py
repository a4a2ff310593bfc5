"""A module as it was before anything wrapped it, and what the wrappers say about its tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import get_process_group_ranks
from torch.nn.parallel import DistributedDataParallel

from distckpt.format.index import Sharing
from distckpt.format.snapshot import Shards
from distckpt.state import torch_private
from distckpt.state.flat_parameters import member_shards, run_of
from distckpt.state.shards import Locator
from distckpt.state.torch_private import FlatMember, FlatUnit, imported


class Flattened(NamedTuple):
    unit: FlatUnit
    member: FlatMember


class Survey:
    """One walk over a module tree. Tensors are known by `id`, and the tree keeps them alive."""

    def __init__(self, module: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = {}
        """By the prefix of their keys, wrappers left out."""
        self.parameters: dict[str, torch.Tensor] = {}
        """Each under its first name. A meta tensor stands in for one that FSDP1 has flattened."""
        self.flattened: dict[int, Flattened] = {}
        """What each stand-in stands for."""
        self.replicated: dict[int, int] = {}
        """The parameters that DDP keeps equal, each with the lowest rank of its group."""
        self.buffers: dict[int, nn.Module] = {}
        self.ddp: list[DistributedDataParallel] = []
        self.fsdp1: list[nn.Module] = []
        self._seen: set[int] = set()
        self._stand_ins: dict[nn.Module, dict[str, torch.Tensor]] = {}
        self._changes: list[tuple[nn.Module, dict[str, Any], dict[str, Any]]] = []
        self._wrapped_child: dict[type, str | None] = {}
        self._fsdp2 = imported("torch.distributed.fsdp", "FSDPModule")
        self.root = self._visit(module, "")

    def unwrapped(self) -> AbstractContextManager[None]:
        """For a moment, `root` is the plain model, so that it and its hooks see the plain keys."""
        return torch_private.substituted(self._changes)

    def state_dict(self) -> dict[str, Any]:
        method = self.root.state_dict
        with self.unwrapped():
            return method(keep_vars=True) if accepts(method, "keep_vars") else method()

    def locate(self, tensor: torch.Tensor, locator: Locator) -> Shards:
        """The shards of a tensor in the state dict."""
        if flattened := self.flattened.get(id(tensor)):
            unit, member = flattened
            return member_shards(member, run_of(member, unit.shard), unit.lowest_rank)
        if (group := self.replicated.get(id(tensor))) is not None:
            return locator.locate(tensor, Sharing.WRAPPED, group)
        return locator.locate(tensor, Sharing.BUFFER if id(tensor) in self.buffers else Sharing.COMPARED)

    def _visit(self, module: nn.Module, prefix: str) -> nn.Module:
        if isinstance(module, self._fsdp2):
            module.reshard()  # a forward with no backward leaves gathered copies in the shards' places
        kind = type(module)
        if kind not in self._wrapped_child:
            self._wrapped_child[kind] = torch_private.wrapped_child(kind)
        children = torch_private.children(module)
        if (name := self._wrapped_child[kind]) and (inner := children.get(name)) is not None:
            self._note_wrapper(module)
            return self._visit(inner, prefix)

        self.modules[prefix] = module
        parameters = own = torch_private.own_parameters(module)
        if self._stand_ins and (module in self._stand_ins or "_flat_param" in own):
            parameters = own | self._stand_ins.get(module, {})
            parameters.pop("_flat_param", None)
        for name, parameter in parameters.items():
            if parameter is not None and id(parameter) not in self._seen:
                self._seen.add(id(parameter))
                self.parameters[prefix + name] = parameter
        for buffer in torch_private.own_buffers(module).values():
            if buffer is not None:
                self.buffers[id(buffer)] = module
        plain = {
            name: None if child is None else self._visit(child, f"{prefix}{name}.")
            for name, child in children.items()
        }
        if parameters is not own or plain != children:
            self._changes.append((module, plain, parameters))
        return module

    def _note_wrapper(self, wrapper: nn.Module) -> None:
        if isinstance(wrapper, DistributedDataParallel):
            self.ddp.append(wrapper)
            lowest = min(get_process_group_ranks(wrapper.process_group))
            self.replicated.update(dict.fromkeys(map(id, torch_private.ddp_parameters(wrapper)), lowest))
        elif isinstance(wrapper, imported(*torch_private.FSDP1)) and wrapper not in self.fsdp1:
            self.fsdp1.append(wrapper)
            if (unit := torch_private.flat_unit(wrapper)) is not None:
                self._note_unit(unit)

    def _note_unit(self, unit: FlatUnit) -> None:
        for member in unit.members:
            stand_in = nn.Parameter(
                torch.empty(member.shape, dtype=unit.shard.dtype, device="meta"),
                (unit.parameter if member.original is None else member.original).requires_grad,
            )
            self.flattened[id(stand_in)] = Flattened(unit, member)
            for home, name in member.homes:
                self._stand_ins.setdefault(home, {})[name] = stand_in


def accepts(method: Callable[..., Any], keyword: str) -> bool:
    """Users override `state_dict` and `load_state_dict` without all of their arguments."""
    options = inspect.signature(method).parameters.values()
    return any(option.name == keyword or option.kind is option.VAR_KEYWORD for option in options)
