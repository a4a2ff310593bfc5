"""Which objects, and which memory, a state reaches by more than one path."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from distckpt.format.values.types import MAX_DEPTH
from distckpt.state import torch_private
from distckpt.state.models import Models
from distckpt.state.shards import Locator
from distckpt.state.values.containers import entries, is_mutable


class Group(NamedTuple):
    """One object, or tensors and arrays whose memory overlaps."""

    label: str
    """The first of its paths."""
    is_owned: bool
    """Whether it overlaps a module's tensor, or another that is loaded in place in any case."""


class Labels(NamedTuple):
    """The first path to a path's group, and the first to its very object."""

    group: str
    object: str


class Paths:
    """One walk over the items that are plain values, which are given as `{name: value}`."""

    def __init__(self, items: Mapping[str, Any], models: Models) -> None:
        self.groups: dict[int, Group] = {}
        """By `id`, for what is reached by several paths."""
        self.labels: dict[str, dict[str, Labels]] = {name: {} for name in items}
        """For each item, its paths that lead to such an object."""
        found: dict[int, list[tuple[str, str]]] = defaultdict(list)
        self.found = found
        """By `id`, the items and paths that lead to each object that a load could update."""
        self.objects: dict[int, Any] = {}
        for name, item in sorted(items.items()):
            for path, value in _walk(item, repr(name), ()):
                found[id(value)].append((name, path))
                self.objects[id(value)] = value
        buffers = {key: each for key, each in self.objects.items() if is_buffer(each)}
        owners = [item for item in items.values() if isinstance(item, torch.Tensor)]
        owners += [
            each for each in buffers.values() if getattr(each, "requires_grad", False) and each.is_leaf
        ]
        owned = set(map(id, owners))
        trees = [models.tree(module) for module in models.modules.values()] if buffers else []
        held = [each for tree in trees for each in (*tree.parameters.values(), *tree.root.buffers())]
        self.in_modules: set[int] = set()
        """The tensors and arrays whose memory is a module's."""
        alone = [([key], False) for key in found.keys() - buffers.keys()]
        for keys, in_module in (*alone, *_overlapping(buffers.values(), held)):
            self.in_modules.update(keys if in_module else ())
            paths = [pair for key in keys for pair in found[key]]
            if len(paths) + in_module > 1:
                group = Group(min(path for _, path in paths), in_module or not owned.isdisjoint(keys))
                self.groups.update(dict.fromkeys(keys, group))
                for key in keys:
                    for name, path in found[key]:
                        self.labels[name][path] = Labels(group.label, found[key][0][1])


def is_buffer(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or type(value) is np.ndarray


def step(path: str, key: Any) -> str:
    return f"{path}[{key!r}]"


def _walk(value: Any, path: str, within: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if is_mutable(value) or not within:
        yield path, value
    if id(value) not in within and len(within) <= MAX_DEPTH:
        for key, each in entries(value, is_item=not within).items():
            yield from _walk(each, step(path, key), (*within, id(value)))


def _overlapping(buffers: Iterable[Any], held: Iterable[torch.Tensor]) -> list[tuple[list[int], bool]]:
    """The `id`s in each run of overlapping memory, and whether one of the `held` is in it."""
    locator = Locator()
    spans = [(*_span(each, locator), id(each)) for each in buffers]
    spans += [(*_span(each, locator), 0) for each in held]
    runs: list[list[int]] = []
    reach = "", 0
    for space, start, end, key in sorted(spans):
        if space != reach[0] or start >= reach[1]:
            runs.append([])
            reach = space, end
        runs[-1].append(key)
        reach = space, max(end, reach[1])
    return [([key for key in run if key], 0 in run) for run in runs if any(run)]


def _span(value: Any, locator: Locator) -> tuple[str, int, int]:
    """An address space and a range in it. What has no plain memory overlaps only itself."""
    if isinstance(value, np.ndarray):
        space, start, size, count = "cpu", value.ctypes.data, value.itemsize, value.size
        steps = value.strides
    else:
        value = torch_private.local_tensor(value) if locator.is_dtensor(value) else value
        plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
        if not plain or value.is_xla or value.is_nested or value.is_meta:
            return "object", id(value), id(value) + 1
        space, start, size, count = str(value.device), value.data_ptr(), value.element_size(), value.numel()
        steps = tuple(each * size for each in value.stride())
    if not (count and size):
        return "object", id(value), id(value) + 1
    reaches = [(length - 1) * each for length, each in zip(value.shape, steps, strict=True)]
    return (
        space,
        start + sum(min(each, 0) for each in reaches),
        start + sum(max(each, 0) for each in reaches) + size,
    )
