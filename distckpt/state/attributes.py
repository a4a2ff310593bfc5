"""Everything that live objects hold, saved or not, as a digest for each attribute's path."""

import enum
import operator
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn
from torch.utils.data import DataLoader

from distckpt.errors import UnsupportedValueError
from distckpt.format.index import Sharing
from distckpt.format.memory import stream
from distckpt.state.shards import shards_of

_DEEPEST = 8
_MOST_ELEMENTS = 1000
"""Of a longer container, such as a dataset's list of samples, only these and the length are looked at."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic, torch.dtype)
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}
_FRAMEWORKS = ("torch", "torch_xla", "torchdata", "accelerate", "lightning", "lightning_fabric", "distckpt")
"""Their objects keep harmless counters and flags that differ after any resume."""


class Attribute(NamedTuple):
    digest: str
    is_parameter: bool = False
    is_unset: bool = False
    """Whether it is a tensor that holds nothing but NaN."""


class Attributes:
    """One walk. A `thorough` one also enters private attributes, frameworks' objects and closures."""

    def __init__(self, roots: Mapping[str, Any], *, thorough: bool) -> None:
        self.found: dict[str, Attribute] = {}
        self.with_workers: list[str] = []
        """The paths of data loaders that read their datasets in other processes."""
        self.loadable: list[str] = []
        """The paths of objects that have a `load_state_dict`, outer ones first."""
        self._thorough = thorough
        self._seen: dict[int, Any] = {}
        for path, value in sorted(roots.items(), key=lambda pair: not isinstance(pair[1], nn.Module)):
            self._visit(path, value, 0)

    def _visit(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, _PLAIN):
            self.found[path] = Attribute(repr(value))
            return
        if id(value) in self._seen or depth > _DEEPEST or isinstance(value, type | ModuleType | np.memmap):
            return
        if type(value) is not tuple:  # whether equal ones are one object differs after a load
            self._seen[id(value)] = value  # kept, so that no other object gets its id
        if isinstance(value, torch.Tensor):
            self.found[path] = _tensor(value)
            if self._thorough and isinstance(value, nn.Parameter) and value.grad is not None:
                self.found[f"{path}.grad"] = _tensor(value.grad)
        elif (digest := _opaque(value)) is not None:
            self.found[path] = Attribute(digest)
        else:
            if isinstance(value, DataLoader) and value.num_workers:
                self.with_workers.append(path.removesuffix("._loader"))
            if hasattr(type(value), "load_state_dict"):
                self.loadable.append(path)
            for step, child in self._children(value):
                self._visit(path + step, child, depth + (not isinstance(child, nn.Module)))

    def _children(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, nn.Module):
            own = [*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)]
            yield from ((f".{name}", each) for name, each in [*own, *value.named_children()])
        if isinstance(value, Mapping):
            pairs = enumerate(islice(value.items(), _MOST_ELEMENTS))
            yield from ((f"[{key if isinstance(key, _PLAIN) else at!r}]", each) for at, (key, each) in pairs)
        elif isinstance(value, list | tuple | deque):
            yield from ((f"[{at}]", each) for at, each in enumerate(islice(value, _MOST_ELEMENTS)))
        if isinstance(value, Mapping | list | tuple | deque):
            yield ".__len__()", len(value)
        if self._thorough:
            yield from _variables(value)
        elif type(value).__module__.partition(".")[0] in _FRAMEWORKS:
            return
        for name, each in _own_attributes(value):
            if self._thorough or not name.startswith("_") or isinstance(each, torch.Tensor):
                yield f".{name}", each


def digest_of(value: Any) -> dict[str, str]:
    return {path: each.digest for path, each in Attributes({"": value}, thorough=False).found.items()}


def _own_attributes(value: Any) -> list[tuple[str, Any]]:
    declared = (vars(kind).get("__slots__", ()) for kind in type(value).__mro__)
    slots = [name for names in declared for name in ([names] if isinstance(names, str) else names)]
    found = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    found |= getattr(value, "__dict__", {})
    skipped = _MODULE_INTERNALS if isinstance(value, nn.Module) else ()
    return [(name, each) for name, each in found.items() if isinstance(name, str) and name not in skipped]


def _variables(value: Any) -> Iterator[tuple[str, Any]]:
    """What a function, or an iterator, carries from one call to the next."""
    if isinstance(value, MethodType):
        yield ".self", value.__self__
    elif isinstance(value, partial):
        yield from (("", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, FunctionType) and str(value.__module__).partition(".")[0] not in _FRAMEWORKS:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                yield f".{name}", cell.cell_contents
        for name in value.__code__.co_names:
            if name in value.__globals__ and not callable(value.__globals__[name]):
                yield f".{name}", value.__globals__[name]
    elif isinstance(value, GeneratorType) and value.gi_frame is not None:
        yield from ((f".{name}", each) for name, each in value.gi_frame.f_locals.items())
    elif isinstance(value, Iterator) and type(value).__module__ == "builtins":
        yield ".__length_hint__()", operator.length_hint(value)


def _opaque(value: Any) -> str | None:
    """The digest of an object that keeps its content where attributes do not show it."""
    if isinstance(value, np.ndarray):
        return _hash(repr(value.tolist()) if value.dtype.hasobject else value.tobytes())
    if isinstance(value, torch.Generator):
        return _tensor(value.get_state()).digest
    if isinstance(value, np.random.Generator):
        return repr(digest_of(value.bit_generator.state))
    if isinstance(value, np.random.RandomState):
        return repr(digest_of(value.get_state()))
    if type(value) is random.Random:
        return _hash(repr(value.getstate()))
    if isinstance(value, set | frozenset):
        return _hash(repr(sorted(repr(each) for each in value if isinstance(each, _PLAIN))))
    return None


def _hash(data: str | bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data.encode(errors="replace") if isinstance(data, str) else data)


def _tensor(tensor: Any) -> Attribute:
    is_parameter = isinstance(tensor, nn.Parameter)
    if hasattr(tensor, "__tensor_flatten__"):  # a DTensor's shard, or a quantized weight's parts
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        parts = [_tensor(each) for each in inner if isinstance(each, torch.Tensor)]
        unset = bool(parts) and all(part.is_unset for part in parts)
        return Attribute("".join(part.digest for part in parts), is_parameter, unset)
    if tensor.layout != torch.strided:
        return _tensor(tensor.detach().to_dense())._replace(is_parameter=is_parameter)
    try:
        pieces = shards_of(tensor.dequantize() if tensor.is_quantized else tensor, Sharing.COMPARED).pieces
    except UnsupportedValueError:  # such as a view of what FSDP has freed
        return Attribute("no memory")
    digest, unset = xxhash.xxh3_64(repr((tensor.dtype, tuple(tensor.shape))).encode()), bool(tensor.numel())
    for _, data in pieces:
        data = data.cpu()
        unset &= data.itemsize > 1 and bool(data.isnan().all())
        for buffer in stream(data):
            digest.update(buffer)
    return Attribute(digest.hexdigest(), is_parameter, unset)
