"""The FSDP wrappers that hold a module's parameters from outside it. A submodule has no link to them."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from distckpt.errors import UnsupportedValueError
from distckpt.process.heap import instances
from distckpt.state import torch_private
from distckpt.state.torch_private import imported

_fsdp1_owners: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Module]]] = (
    weakref.WeakKeyDictionary()
)
"""Finding them takes a search of the heap."""


def fsdp2_owners(module: nn.Module) -> list[Any]:
    return _holding(module, torch_private.fsdp2_modules())


def fsdp1_owners(module: nn.Module) -> list[nn.Module]:
    known = [each() for each in _fsdp1_owners.get(module, ())]
    if known and None not in known:
        return [each for each in known if each is not None]
    if not any(map(torch_private.has_flattened_parameters, module.modules())):
        return []
    found = _holding(module, instances(imported(*torch_private.FSDP1)))
    if not found:
        raise UnsupportedValueError(
            f"a {type(module).__name__} in the state is part of an FSDP model whose wrapper cannot be found, "
            "and holds only shards of its weights. Put the wrapped model in the state."
        )
    _fsdp1_owners[module] = [weakref.ref(each) for each in found]
    return found


def _holding(module: nn.Module, wrappers: Iterable[nn.Module]) -> list[nn.Module]:
    return [wrapper for wrapper in wrappers if any(each is module for each in wrapper.modules())]
