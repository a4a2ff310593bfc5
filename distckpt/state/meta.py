"""Storage for modules that were built on the meta device.

Each tensor stays the same Python object, so ties hold, and so do an optimizer's and FSDP2's references.
"""

from collections.abc import Container, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from distckpt.errors import StateMismatchError
from distckpt.state import torch_private
from distckpt.state.models import ModuleTree
from distckpt.state.shards import Locator

Key = tuple[str, str]
"""An item's name, and a key of its state dict."""


class _Swapped(NamedTuple):
    tensor: torch.Tensor
    on_meta: torch.Tensor
    keys: list[Key]


class MetaTensors:
    """The meta tensors that one load has given storage."""

    def __init__(self) -> None:
        self._locator = Locator()
        self._swapped: dict[int, _Swapped] = {}
        self._memory: dict[Hashable, torch.Tensor] = {}
        self._unsaved: dict[str, list[str]] = {}
        self.keys: set[Key] = set()
        self.taken_back: list[Key] = []

    def give_storage(self, item: str, tree: ModuleTree) -> None:
        own = [(key, each) for key, each in _registered(tree) if id(each) not in tree.flattened]
        wanting = [(key, each) for key, each in own if each.is_meta or id(each) in self._swapped]
        if not wanting:
            return
        identity = self._locator.identity
        keys: dict[Hashable, list[Key]] = {}
        for key, value in tree.state_dict().items():
            if isinstance(value, torch.Tensor) and not is_lazy(value):
                keys.setdefault(identity(value), []).append((item, key))
        known = [(key, each, identity(each)) for key, each in wanting]
        unsaved = [key for key, each, name in known if name not in keys and id(each) in tree.buffers]
        saved = [(each, name) for _, each, name in known if name in keys]
        self._unsaved[item] = unsaved + (_attributes_on_meta(tree) if saved else [])
        device = self._device([each for _, each in own])
        offloaded = {id(each) for module in tree.modules.values() for each in torch_private.offloaded(module)}
        for tensor, name in saved:
            if id(tensor) in self._swapped or self._swap(tensor, name, device, id(tensor) in offloaded):
                self._swapped[id(tensor)].keys.extend(keys[name])
                self.keys.update(keys[name])

    def require_complete(self, item: str) -> None:
        if keys := self._unsaved.get(item):
            raise StateMismatchError(
                f"state[{item!r}] has tensors on the meta device that are not in its state dict, so no "
                f"checkpoint has their values: {', '.join(keys):.1000}. Nothing was changed. Before the "
                "load, assign each its value, or build its submodule again outside the meta device."
            )

    def take_back(self, unfilled: Container[Key]) -> None:
        """Return to the meta device what no key fills, rather than leave it with arbitrary values."""
        self._memory.clear()
        for tensor, on_meta, keys in list(self._swapped.values()):
            if all(key in unfilled for key in keys):
                torch_private.swap_contents(tensor, on_meta)
                del self._swapped[id(tensor)]
                self.taken_back.append(keys[0])

    def _device(self, tensors: list[torch.Tensor]) -> torch.device:
        """That of the module's mesh, or else of its other parameters, or else the default."""
        for tensor in filter(self._locator.is_dtensor, tensors):
            return torch.device(getattr(tensor, "device_mesh").device_type)  # noqa: B009
        devices = [each.device for each in tensors if isinstance(each, nn.Parameter)]
        devices += [torch.get_default_device(), torch.device("cpu")]
        return next(device for device in devices if device.type != "meta")

    def _swap(self, tensor: torch.Tensor, identity: Hashable, device: torch.device, on_cpu: bool) -> bool:
        """False for a subclass, which only its own code can allocate."""
        spread = self._locator.is_dtensor(tensor)
        local = torch_private.local_tensor(tensor) if spread else tensor
        if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return False
        with torch.inference_mode(False):
            if identity not in self._memory:
                plain = torch.Tensor.as_subclass(local.detach(), torch.Tensor)
                self._memory[identity] = torch.empty_like(plain, device="cpu" if on_cpu else device)
            memory = self._memory[identity]
            other = torch_private.dtensor_like(tensor, memory) if spread else memory.data
            other.requires_grad_(tensor.requires_grad)
            torch_private.swap_contents(tensor, other)
        self._swapped[id(tensor)] = _Swapped(tensor, other, [])
        return True


def _registered(tree: ModuleTree) -> Iterator[tuple[str, torch.Tensor]]:
    yield from ((key, each) for key, each in tree.parameters.items() if not is_lazy(each))
    for prefix, module in tree.modules.items():
        for name, buffer in torch_private.own_buffers(module).items():
            if buffer is not None and not is_lazy(buffer):
                yield prefix + name, buffer


def _attributes_on_meta(tree: ModuleTree) -> list[str]:
    """All but those that a hook computes before each forward, as `weight` is from `weight_g`."""
    return [
        prefix + name
        for prefix, module in tree.modules.items()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) and value.is_meta
        if not any(own.startswith(f"{name}_") for own in torch_private.own_parameters(module))
    ]
