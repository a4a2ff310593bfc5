"""What writing and reading tables share. A table is a long container that is stored column by column.

A column stands for a list of values, and is a JSON list that starts with its kind. Below, NUMBERS is
`[dtype, base64]`, and SHAPES is `[the distinct shapes, NUMBERS that pick one for each value]`.

    ["values", trees]                    any values, each as its own tree
    ["numbers", NUMBERS]                 Python's bools, ints or floats
    ["scalars", NUMBERS]                 NumPy's
    ["enums", trees, NUMBERS]            members of an Enum, picked by number
    ["arrays", key, SHAPES]              arrays that lie end to end in one tensor
    ["tensors", keys, packs]             a pack is [key, SHAPES, NUMBERS]: the tensor holds those of `keys`
    ["fields", form, columns]            containers of one form, with a column for each field
    ["runs", tree, NUMBERS, columns]     containers like that empty one, their lengths, and keys and values
    ["mixed", NUMBERS, columns]          each number takes the next value of that column
    ["kept", column]                     the same values, which become the next batch once they are complete
    ["same", batch, NUMBERS]             objects of an earlier batch, of this table or another in the value
"""

from __future__ import annotations

from base64 import b64encode
from binascii import a2b_base64
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, compress, count, repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np
import torch

from distckpt.format.index import Tree
from distckpt.format.values import records
from distckpt.format.values.types import LEAVES, MAX_DEPTH, NAMESPACES, NUMBERS

TABLE_DEPTH = MAX_DEPTH // 2
"""How deep a table's own containers may lie. The trees in it count as lying this deep."""

MOST_OBJECTS = 2**30
"""In one table, an object that it repeats counted each time. It bounds the work of walking the value."""

SEQUENCES = (list, tuple, deque)
MAPPINGS = (dict, OrderedDict, defaultdict, Counter)

Numbers = np.ndarray[Any, Any]


class Extent(NamedTuple):
    """Bounds for each value of a column."""

    depth: int
    objects: int


@dataclass
class Pool:
    """What the tables of one value hold. An object that they hold several times returns as one."""

    batches: list[list[Any]] = field(default_factory=list)
    """Its mutable objects. Their numbers run on from one batch to the next."""
    extents: list[Extent] = field(default_factory=list)
    containers: dict[int, Any] = field(default_factory=dict)
    """By `id`, those that are tables."""
    loose: list[Any] = field(default_factory=list)
    """At a save, the values that have trees of their own, so that the tables know nothing of their parts."""
    batch_of: dict[int, int] = field(default_factory=dict)
    """At a save, by each object's `id`."""
    packs: list[tuple[str, list[str], list[Tree]]] = field(default_factory=list)
    """At a save, each column of tensors: its label, its keys, and its packs, which are yet to be made."""
    blocks: list[str] = field(default_factory=list)
    """At a save, the keys of the tensors that arrays were copied into."""

    def stands_for(self, copy: Any, container: Any) -> None:
        """Count a shallow copy as a table if the container is one."""
        if id(container) in self.containers:
            self.containers[id(copy)] = copy

    def numbers(self) -> dict[int, int]:
        """By `id`."""
        return dict(zip(map(id, chain(*self.batches)), count()))


def to_tree(numbers: Numbers) -> Tree:
    return [numbers.dtype.name, b64encode(numbers.data).decode()]


def floats_to_tree(floats: list[float]) -> Tree:
    """In half the room if that loses no bit, as with most rewards."""
    wide = np.fromiter(floats, np.float64, len(floats))
    with np.errstate(all="ignore"):
        narrow = wide.astype(np.float32)
        return to_tree(
            narrow if np.array_equal(narrow.astype(np.float64).view("i8"), wide.view("i8")) else wide
        )


def integers_to_tree(integers: Iterable[int]) -> Tree:
    """In the narrowest type that holds them. Raises OverflowError beyond 64 bits."""
    numbers = integers if isinstance(integers, np.ndarray) else np.fromiter(integers, np.int64)
    reach = max(int(numbers.max(initial=0)), -1 - int(numbers.min(initial=0)))
    return to_tree(numbers.astype(np.min_scalar_type(-1 - reach), copy=False))


def from_tree(tree: Tree) -> Numbers:
    name, text = tree
    return np.frombuffer(a2b_base64(text), NUMBERS[name])


def counts_from_tree(tree: Tree) -> Numbers:
    if (numbers := from_tree(tree)).dtype.kind != "i" or numbers.min(initial=0) < 0:
        raise ValueError("not a list of counts")
    return numbers


def shapes_to_tree(shapes: list[tuple[int, ...]]) -> Tree:
    distinct = {shape: at for at, shape in enumerate(dict.fromkeys(shapes))}
    return [list(map(list, distinct)), integers_to_tree(map(distinct.__getitem__, shapes))]


def check_limits(column: Tree, depth: int, batches: list[Extent]) -> None:
    """Raise ValueError for a table, inside `depth` containers, that goes past them. Notes its batches."""
    extent = _extent(column, batches)
    if depth + extent.depth > TABLE_DEPTH or extent.objects > MOST_OBJECTS:
        raise ValueError("a table is nested too deep, or repeats too much")


def _extent(column: Tree, batches: list[Extent]) -> Extent:
    match column:
        case ["kept", inner]:
            batches.append(extent := _extent(inner, batches))
            return extent
        case ["same", int(batch), _] if batch >= 0:
            return batches[batch]
        case ["mixed", _, list(columns)]:
            return Extent(*map(max, zip(*(_extent(each, batches) for each in columns), strict=True)))
        case ["fields", list(form), list(columns)]:
            depths, objects = zip(*(_extent(each, batches) for each in columns), strict=True)
            return Extent(max(depths) + 1 + (len(form) > 2), 1 + sum(objects))
        case ["runs", _, lengths, list(columns)]:
            depths, objects = zip(*(_extent(each, batches) for each in columns), strict=True)
            return Extent(max(depths) + 1, 1 + int(counts_from_tree(lengths).max()) * sum(objects))
        case ["values", list(trees)]:
            return Extent(0, int(not {list, dict}.isdisjoint(map(type, trees))))
        case ["arrays" | "tensors", _, _]:
            return Extent(0, 1)
        case ["numbers" | "scalars", _] | ["enums", _, _]:
            return Extent(0, 0)
    raise ValueError("not a column")


def by_type(values: Collection[Any]) -> Iterator[tuple[type, Collection[Any]]]:
    """Those that are no numbers or text."""
    kinds = set(map(type, values))
    for kind in kinds - LEAVES:
        yield (
            kind,
            list(compress(values, map(is_, map(type, values), repeat(kind)))) if kinds != {kind} else values,
        )


def levels(values: Collection[Any]) -> Iterator[tuple[type, Collection[Any]]]:
    """These values `by_type`; then what they hold; and so on."""
    for depth in range(MAX_DEPTH + 1):
        held: list[Any] = []
        for kind, group in by_type(values):
            yield kind, group
            if kind is np.ndarray:
                group = list(compress(group, map(attrgetter("dtype.hasobject"), group)))
            if (depth or kind is not tuple) and not issubclass(kind, np.generic | torch.Tensor):
                group = dict(zip(map(id, group), group, strict=True)).values()  # a cycle would multiply them
            held += held_by(kind, group)
        if not (values := held):
            return


def held_by(kind: type, group: Collection[Any]) -> Iterable[Any]:
    """All that these values of one type hold, but for keys and the members of sets."""
    if kind in SEQUENCES:
        return chain.from_iterable(group)
    if kind in MAPPINGS:
        return chain.from_iterable(map(dict.values, group))
    if kind is np.ndarray:
        return chain.from_iterable(each.flat for each in group if each.dtype.hasobject)
    if records.kind_of(kind) == records.NAMED_TUPLE:
        more = (vars(each).values() for each in group) if kind.__dictoffset__ else ()
        return chain.from_iterable(chain(group, more))
    if kind in NAMESPACES.values() or records.kind_of(kind) == records.DATACLASS:
        return chain.from_iterable(map(dict.values, records.attributes_of_each(kind, group)))
    if records.kind_of(kind) == records.PYDANTIC:
        return chain.from_iterable(records.take_apart(each)[1:] for each in group)
    return ()
