"""Which objects, and which memory, a state reaches by more than one path."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, count, repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from distckpt.format.values.table_encoder import is_bulk
from distckpt.format.values.tables import Pool, levels
from distckpt.format.values.types import MAX_DEPTH
from distckpt.state import torch_private
from distckpt.state.models import Models
from distckpt.state.shards import Locator
from distckpt.state.values.containers import entries, entries_holding, holds_mutable, is_mutable
from distckpt.state.values.references import reachable_otherwise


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


class _Visit(NamedTuple):
    item: str
    path: str
    value: Any
    within: tuple[int, ...]


class Paths:
    """One walk over the items that are plain values, which are given as `{name: value}`."""

    def __init__(
        self, items: Mapping[str, Any], models: Models, pools: Mapping[str, Pool] | None = None
    ) -> None:
        """`pools` are those of a save. What only one item's tables reach is left for them to tell.

        For a load, there are none. It leaves out the rows of long containers that nothing else leads to.
        """
        self.groups: dict[int, Group] = {}
        """By `id`, for what is reached by several paths."""
        self.labels: dict[str, dict[str, Labels]] = {name: {} for name in items}
        """For each item, its paths that lead to such an object."""
        self.overlaps: dict[str, list[list[int]]] = {name: [] for name in items}
        """For each item, the groups of buffers that are left out, by their numbers in its pool."""
        self.found: dict[int, list[tuple[str, str]]] = defaultdict(list)
        """By `id`, the items and paths that lead to each object that a load could update."""
        self.objects: dict[int, Any] = {}
        self.in_modules: set[int] = set()
        """The tensors and arrays whose memory is a module's."""
        self._is_load = pools is None
        self._pools = pools = pools or {}
        self._rows: dict[int, Mapping[Any, Any]] = {}
        tables = [
            each for name in sorted(items) for each in self._walk(_Visit(name, repr(name), items[name], ()))
        ]
        loose = {
            id(each): each
            for pool in pools.values()
            for _, group in levels(pool.loose)
            for each in filter(is_mutable, group)
        }
        known = self.objects | loose
        buffers = {key: each for key, each in known.items() if is_buffer(each)}
        for batch in (batch for pool in pools.values() for batch in pool.batches if is_buffer(batch[0])):
            buffers.update(zip(map(id, batch), batch, strict=True))
        trees = [models.tree(module) for module in models.modules.values()] if buffers else []
        held = [each for tree in trees for each in (*tree.parameters.values(), *tree.root.buffers())]
        wanted = self._reached_from_outside(known).union(loose)
        runs = [run for run in _overlapping(buffers, held) if not self._leave_to_tables(*run, known, wanted)]
        if wanted := wanted.union(*(keys for keys, _ in runs)):
            for table in tables:
                self._search(table, wanted)
        self._label(runs, {id(item) for item in items.values() if isinstance(item, torch.Tensor)})

    def entries(self, value: Any, is_item: bool) -> Mapping[Any, Any]:
        """Those that the walk has followed."""
        return self._rows[id(value)] if id(value) in self._rows else entries(value, is_item)

    def _walk(self, visit: _Visit) -> Iterator[_Visit]:
        """Notes all that is outside tables, and gives those."""
        if is_mutable(visit.value) or not visit.within:
            self._note(visit)
        if visit.item in self._pools and id(visit.value) in self._pools[visit.item].containers:
            yield visit
        else:
            if self._is_load and type(value := visit.value) is not tuple and is_bulk(value):
                rows = value.values() if isinstance(value, dict) else value
                self._rows[id(value)] = entries_holding(
                    value, reachable_otherwise(rows) if holds_mutable(value) else set()
                )
            for each in _inside(visit, self.entries(visit.value, is_item=not visit.within)):
                yield from self._walk(each)

    def _search(self, visit: _Visit, wanted: set[int]) -> None:
        for each in _inside(visit, entries_holding(visit.value, wanted)):
            if id(each.value) in wanted and is_mutable(each.value):
                self._note(each)
            self._search(each, wanted)

    def _note(self, visit: _Visit) -> None:
        self.found[id(visit.value)].append((visit.item, visit.path))
        self.objects[id(visit.value)] = visit.value

    def _reached_from_outside(self, known: Collection[int]) -> set[int]:
        """Those of the pools' objects that are also among `known`, or in another pool."""
        pools = [pool.batch_of.keys() for pool in self._pools.values()]
        others = ((pool, other) for at, pool in enumerate(pools) for other in (known, *pools[:at]))
        return {key for pool, other in others for key in filter(pool.__contains__, other)}

    def _leave_to_tables(
        self, keys: list[int], in_module: bool, known: Collection[int], wanted: set[int]
    ) -> bool:
        if not (in_module or any(map(known.__contains__, keys))) and wanted.isdisjoint(keys):
            for name, pool in self._pools.items():
                if all(map(pool.batch_of.__contains__, keys)):
                    self.overlaps[name].append(sorted(map(self._numbers[name].__getitem__, keys)))
                    return True
        return False

    @cached_property
    def _numbers(self) -> dict[str, dict[int, int]]:
        return {name: pool.numbers() for name, pool in self._pools.items()}

    def _label(self, runs: list[tuple[list[int], bool]], tensor_items: set[int]) -> None:
        found, in_runs = self.found, {key for keys, _ in runs for key in keys}
        alone = [([key], False) for key, paths in found.items() if len(paths) > 1 and key not in in_runs]
        for members, in_module in (*alone, *runs):
            keys = [key for key in members if key in found]
            self.in_modules.update(keys if in_module else ())
            paths = [path for key in keys for _, path in found[key]]
            if len(paths) + in_module > 1:
                is_owned = in_module or any(
                    key in tensor_items or _is_leaf(self.objects[key]) for key in keys
                )
                self.groups.update(dict.fromkeys(keys, group := Group(min(paths), is_owned)))
                for key in keys:
                    for name, path in found[key]:
                        self.labels[name][path] = Labels(group.label, found[key][0][1])


def is_buffer(value: Any) -> bool:
    return type(value) is np.ndarray or isinstance(value, torch.Tensor)


def step(path: str, key: Any) -> str:
    return f"{path}[{key!r}]"


def _is_leaf(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf


def _inside(visit: _Visit, held: Mapping[Any, Any]) -> Iterable[_Visit]:
    item, path, value, within = visit
    if not held or id(value) in within or len(within) > MAX_DEPTH:
        return ()
    within = (*within, id(value))
    return (_Visit(item, step(path, key), each, within) for key, each in held.items())


def _overlapping(buffers: Mapping[int, Any], held: list[torch.Tensor]) -> Iterator[tuple[list[int], bool]]:
    """The keys in each run of memory that several overlap in, and whether one of the `held` is in it."""
    locator, spaces = Locator(), defaultdict[str, int](count().__next__)
    spans = (_span(each, locator) for each in chain(buffers.values(), held))
    table = np.fromiter(
        ((spaces[space], start, end) for space, start, end in spans), np.dtype((np.uint64, 3))
    )
    keys = np.fromiter(chain(buffers, repeat(0, len(held))), np.uint64)
    for space in spaces.values():
        order = np.flatnonzero(table[:, 0] == space)
        order = order[table[order, 1].argsort(kind="stable")]
        is_first = table[order[1:], 1] >= np.maximum.accumulate(table[order[:-1], 2])
        bounds = np.flatnonzero(np.concatenate(([True], is_first, [True])))
        if len(long := np.flatnonzero(np.diff(bounds) > 1)):
            in_order = keys[order].tolist()
            for start, end in zip(bounds[long].tolist(), bounds[long + 1].tolist(), strict=True):
                if any(run := in_order[start:end]):
                    yield list(filter(None, run)), 0 in run


def _span(value: Any, locator: Locator) -> tuple[str, int, int]:
    """An address space and a range in it. What has no plain memory overlaps only itself."""
    if isinstance(value, np.ndarray):
        space, start, is_dense = "cpu", value.ctypes.data, value.flags.c_contiguous
    else:
        value = torch_private.local_tensor(value) if locator.is_dtensor(value) else value
        plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
        if not plain or value.is_xla or value.is_nested or value.is_meta:
            return "object", id(value), id(value) + 1
        space = "cpu" if value.is_cpu else str(value.device)
        start, is_dense = value.data_ptr(), value.is_contiguous()
    if not (nbytes := value.nbytes):
        return "object", id(value), id(value) + 1
    if is_dense:
        return space, start, start + nbytes
    size = value.itemsize
    steps = value.strides if isinstance(value, np.ndarray) else [each * size for each in value.stride()]
    reaches = [(length - 1) * each for length, each in zip(value.shape, steps, strict=True)]
    return (
        space,
        start + sum(min(each, 0) for each in reaches),
        start + sum(max(each, 0) for each in reaches) + size,
    )
