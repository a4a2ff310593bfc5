"""From an untrusted table to its container. Every value takes a byte of the tree, so none come for free."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from operator import setitem
from typing import Any, Protocol

from distckpt.format.index import Dims, Tree
from distckpt.format.values import records, tables
from distckpt.format.values.tables import MAPPINGS, SEQUENCES, Pool, counts_from_tree
from distckpt.format.values.types import MAX_COLLISIONS, collide
from distckpt.process.threads import collect_young

_ROWS_IN_CACHE = 2048


class Blocks:
    """The tensors that hold a table's arrays and small tensors end to end. This one has none."""

    def arrays(self, key: str, shapes: list[Dims]) -> list[Any]:
        """New arrays, which may be filled afterwards."""
        raise ValueError("a block where none can be")

    def add(self, key: str, members: list[str], shapes: list[Dims]) -> None:
        """Learn of tensors, by key, before they are asked for."""
        raise ValueError("a block where none can be")


class Source(Protocol):
    """What a table needs of the decoder."""

    pool: Pool
    blocks: Blocks

    def inside_table(self, trees: Tree, hashed: bool) -> list[Any]: ...
    def get_tensor(self, key: str) -> Any: ...
    def objects(self, form: Tree, columns: list[Sequence[Any]], hashed: bool) -> list[Any]: ...


def from_table(source: Source, column: Tree, depth: int) -> Any:
    tables.check_limits(column, depth, source.pool.extents)
    if column[0] != "runs":
        raise ValueError("a table is not a container")
    (container,) = _column(source, column, False)
    source.pool.containers[id(container)] = container
    return container


def _column(source: Source, column: Tree, hashed: bool) -> Sequence[Any]:
    values: Sequence[Any]
    match column:
        case ["values", trees]:
            values = source.inside_table(trees, hashed)
        case ["numbers", numbers]:
            values = tables.from_tree(numbers).data  # each is made when its row is, with no list in between
        case ["scalars", numbers]:
            values = list(tables.from_tree(numbers))
        case ["enums", list(trees), picks] if all(tree["object"][0] == records.ENUM for tree in trees):
            values = list(_pick(source.inside_table(trees, hashed), picks))
        case ["fields", form, columns]:
            values = _fields(source, form, [_column(source, each, hashed) for each in columns], hashed)
        case ["runs", empty, lengths, columns]:
            values = _runs(source, empty, counts_from_tree(lengths).tolist(), columns, hashed)
        case ["mixed", picks, columns]:
            parts = [iter(_column(source, each, hashed)) for each in columns]
            counts = counts_from_tree(picks)
            values = list(map(next, map(parts.__getitem__, counts.tolist())))
            if len(values) != len(counts) or any(list(islice(part, 1)) for part in parts):
                raise ValueError("a column's parts do not add up")
        case _ if hashed:
            raise ValueError("a key is not hashable")
        case ["kept", inner]:
            source.pool.batches.append(values := list(_column(source, inner, hashed)))
        case ["same", batch, picks]:
            values = list(_pick(source.pool.batches[batch], picks))
        case ["arrays", str(key), shapes]:
            values = source.blocks.arrays(key, _shapes(shapes))
        case ["tensors", list(keys), list(packs)] if {str}.issuperset(map(type, keys)):
            for key, shapes, places in packs:
                source.blocks.add(key, list(_pick(keys, places)), _shapes(shapes))
            values = list(map(source.get_tensor, keys))
        case _:
            raise ValueError("not a column")
    return values


def _pick(choices: list[Any], picks: Tree) -> Iterator[Any]:
    return map(choices.__getitem__, counts_from_tree(picks).tolist())


def _shapes(tree: Tree) -> list[Dims]:
    distinct, picks = tree
    for shape in distinct:
        if len(shape) > 64 or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError("not a shape")
        if math.prod(size or 1 for size in shape) >= 2**58:
            raise ValueError("a shape is too large")
    return list(_pick(list(map(tuple, distinct)), picks))


def _fields(source: Source, form: Tree, columns: list[Sequence[Any]], hashed: bool) -> list[Any]:
    if len(set(map(len, columns))) != 1:
        raise ValueError("columns differ in length")
    rows = zip(*columns, strict=True)
    match form:
        case ["tuple"]:
            return _listed(rows)
        case ["list"]:
            return _listed(map(list, rows))
        case [kind, list(names), *rest] if {str}.issuperset(map(type, names)):
            if len(set(names)) == len(names) == len(columns):
                if kind == "dict" and not rest:
                    dicts = list(map(dict.copy, repeat(dict.fromkeys(names), len(columns[0]))))
                    for name, column in zip(names, columns, strict=True):
                        deque(map(setitem, dicts, repeat(name), column), 0)
                    return dicts
                if kind in (records.DATACLASS, records.NAMED_TUPLE):
                    return source.objects(form, columns, hashed)
    raise ValueError("not a form of container")


def _listed(rows: Iterator[Any]) -> list[Any]:
    values: list[Any] = []
    while part := list(islice(rows, _ROWS_IN_CACHE)):
        values += part
        if len(part) == _ROWS_IN_CACHE:
            collect_young()
    return values


def _runs(source: Source, tree: Tree, lengths: list[int], columns: list[Tree], hashed: bool) -> list[Any]:
    (empty,) = source.inside_table([tree], hashed)
    kind = type(empty)
    if kind not in (*SEQUENCES, *MAPPINGS) or empty or len(columns) != 1 + (kind in MAPPINGS):
        raise ValueError("not a form of container")
    held = [_column(source, each, hashed or (kind in MAPPINGS and not at)) for at, each in enumerate(columns)]
    if set(map(len, held)) != {sum(lengths)}:
        raise ValueError("containers do not add up to their column")
    runs: list[Iterable[Any]] = [
        [each] if len(lengths) == 1 else map(islice, repeat(iter(each)), lengths) for each in held
    ]
    make: Callable[..., Any] = kind
    values: list[Any]
    if kind in MAPPINGS:
        values = list(map(_mapping, *runs))
        if kind is defaultdict:
            values = [defaultdict(empty.default_factory, each) for each in values]
        elif kind is not dict:
            values = list(map(make, values))
    else:
        values = list(map(partial(make, maxlen=empty.maxlen) if kind is deque else make, runs[0]))
    if list(map(len, values)) != lengths:
        raise ValueError("a key is repeated, or a deque is too long")
    return values


def _mapping(run: Iterable[Any], values: Iterable[Any]) -> dict[Any, Any]:
    if len(keys := list(run)) > MAX_COLLISIONS and collide(keys):
        raise ValueError(f"more than {MAX_COLLISIONS} keys have the same hash")
    return dict(zip(keys, values, strict=True))
