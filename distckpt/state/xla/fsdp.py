"""XlaFullyShardedDataParallel, under the names and shapes of the model that it wraps.

Its shards are runs of flattened, padded parameters, as FSDP1's are. So FSDP1's adapters do the work, on host
copies of the shards, and the checkpoint loads on any number of replicas or into the plain model.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

from distckpt.format.snapshot import ItemSnapshot, SavedItem
from distckpt.process import xla_private as native
from distckpt.state.adapter import Adapter, Context, Restore
from distckpt.state.models import Models, ModuleTree
from distckpt.state.modules.adapter import ModuleAdapter
from distckpt.state.optimizers.adapter import OptimizerAdapter
from distckpt.state.torch_private import FlatMember, FlatUnit
from distckpt.state.xla import transfer

Hosts = dict[torch.Tensor, torch.Tensor]
"""A flat host tensor for each shard."""


def claim(name: str, obj: Any, context: Context, modules: Mapping[str, nn.Module]) -> Adapter | None:
    if isinstance(obj, nn.Module) and _wrappers(obj):
        return _ShardedModule(name, obj, context, Models())
    if isinstance(obj, Optimizer):
        held = {parameter for group in obj.param_groups for parameter in group["params"]}
        if any(shard in held for module in modules.values() for shard in _shards(module)):
            return _ShardedOptimizer(name, obj, context, modules)
    return None


class _ShardedTree(ModuleTree):
    def __init__(self, module: nn.Module, on_host: Hosts) -> None:
        self._on_host = on_host
        super().__init__(module)

    def _visit(self, module: nn.Module, prefix: str) -> nn.Module:
        while isinstance(module, XlaFullyShardedDataParallel):
            for shard, contents in native.fsdp_shards(module):
                host: Any = self._on_host[shard]
                members = list(_members(contents, module.rank * shard.numel(), shard.numel()))
                self._note_unit(FlatUnit(host, host.detach(), members, lowest_rank=0))
            module = module.module.module  # and through the wrapper that flattens
        return super()._visit(module, prefix)


class _ShardedModule(ModuleAdapter):
    @cached_property
    def on_host(self) -> Hosts:
        # Also for a load, which leaves the padding and any parameter that the checkpoint lacks as they are.
        copies = transfer.download_whole({shard: shard for shard in _shards(self.module)})
        return {shard: _as_parameter(host, shard) for shard, host in copies.items()}

    @cached_property
    def tree(self) -> ModuleTree:
        return _ShardedTree(self.module, self.on_host)

    def check(self) -> None:
        """Its tree would fetch the shards."""

    def prepare(self, saved: SavedItem) -> Restore:
        restore = super().prepare(saved)

        def apply() -> None:
            restore.apply()
            transfer.upload(
                [(shard, host.detach().view(shard.shape)) for shard, host in self.on_host.items()]
            )
            for wrapper in _wrappers(self.module):
                native.drop_gathered_parameters(wrapper)

        return replace(restore, apply=apply)


class _ShardedOptimizer(OptimizerAdapter):
    """Works on a twin of the optimizer whose shards, and the state that mirrors them, are on the host."""

    def __init__(
        self, name: str, optimizer: Optimizer, context: Context, modules: Mapping[str, nn.Module]
    ) -> None:
        super().__init__(name, optimizer, context, Models())
        self._modules = modules

    def is_partitioned(self) -> bool:
        return True

    def capture(self) -> ItemSnapshot:
        return self._twin()[0].capture()

    def prepare(self, saved: SavedItem) -> Restore:
        adapter, on_host = self._twin()
        restore = adapter.prepare(saved)

        def apply() -> None:
            restore.apply()
            self._take_over(adapter.optimizer, on_host)

        return replace(restore, apply=apply)

    def _twin(self) -> tuple[OptimizerAdapter, Hosts]:
        # Only their sizes are used, so their memory is never touched.
        on_host: Hosts = {
            shard: _as_parameter(torch.empty(shard.numel()), shard)
            for module in self._modules.values()
            for shard in _shards(module)
        }
        models = Models(self._modules, lambda module: _ShardedTree(module, on_host))
        live = self.optimizer
        mirrors = transfer.download_whole(
            {
                (id(shard), key): value
                for shard, state in live.state.items()
                for key, value in state.items()
                if shard in on_host and _mirrors(value, shard.shape)
            }
        )
        twin = copy.copy(live)
        twin.param_groups = [
            {**group, "params": [on_host.get(each, each) for each in group["params"]]}
            for group in live.param_groups
        ]
        twin.state = defaultdict(dict)
        for shard, state in live.state.items():
            flat = {key: mirrors[id(shard), key].flatten() for key in state if (id(shard), key) in mirrors}
            twin.state[on_host.get(shard, shard)] = state | flat
        return OptimizerAdapter(self.name, twin, self.context, models), on_host

    def _take_over(self, twin: Optimizer, on_host: Hosts) -> None:
        live, pairs = self.optimizer, []
        for group, loaded in zip(live.param_groups, twin.param_groups, strict=True):
            group.update({**loaded, "params": group["params"]})
            for shard in group["params"]:
                state = dict(twin.state.get(on_host.get(shard, shard), {}))
                old = live.state.pop(shard, {})
                for key, value in state.items() if shard in on_host else ():
                    if _mirrors(value, (shard.numel(),)):
                        shape = shard.shape
                    elif key == "step" and group.get("capturable"):
                        shape = value.shape
                    else:
                        continue
                    fits = _mirrors(old.get(key), shape) and old[key].dtype == value.dtype
                    state[key] = old[key] if fits else value.new_empty(shape, device=shard.device)
                    if not value.is_xla:
                        pairs.append((state[key], value.view(shape)))
                if state:
                    live.state[shard] = state
        transfer.upload(pairs)


def _members(contents: native.FsdpContents, start: int, length: int) -> Iterator[FlatMember]:
    """The parameters of a flat tensor, of which this replica holds `length` elements from `start` on."""
    begin = 0
    for homes, shape in contents:
        first, end = max(start, begin), min(start + length, begin + shape.numel())
        held = (first - begin, end - first, first - start) if first < end else (0, 0, 0)
        yield FlatMember(homes, shape, None, *held, original=None, tensor_parallel=False)
        begin += shape.numel()


def _mirrors(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == shape


def _as_parameter(host: torch.Tensor, shard: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(host.flatten(), shard.requires_grad)


def _wrappers(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, XlaFullyShardedDataParallel)]


def _shards(module: nn.Module) -> list[torch.Tensor]:
    return [shard for wrapper in _wrappers(module) for shard in wrapper.sharded_params]
