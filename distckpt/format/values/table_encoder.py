"""From a long container to a table. Each step handles a whole column, which keeps the loops in C."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain, islice, repeat
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from distckpt.errors import UnsupportedValueError
from distckpt.format.index import Tree
from distckpt.format.values import records, tables
from distckpt.format.values.encoder import NUMBER_TYPES, Encoder
from distckpt.format.values.tables import MAPPINGS, SEQUENCES, Pool, integers_to_tree
from distckpt.format.values.types import FACTORIES, FEWEST_ROWS, LEAVES, MAX_COLLISIONS, NUMBERS, collide

FEWEST_OBJECTS = 4096
"""A container with fewer in it gains little, and release 0.1.0 can read it as it is."""

BLOCK_BYTES = 8 << 20
"""A load frees each block once it has copied from it, so it needs little more memory than the values do."""

_LARGEST_ARRAY = 256 << 10
_MOST_FIELDS = 64
_OPEN = -1
"""The batch of the objects whose parts are being encoded."""


class NoTable(Exception):
    """The value has to be encoded again without tables, which also names whatever cannot be saved."""


class _Column(NamedTuple):
    values: list[Any]
    label: str
    """Their key path, with a star for each step that varies."""
    paths: Callable[[], list[str]]
    """The key path of each. Few columns need them."""
    hashed: bool = False

    def take(self, places: list[int]) -> _Column:
        paths = cache(lambda: list(map(self.paths().__getitem__, places)))
        return self._replace(values=list(map(self.values.__getitem__, places)), paths=paths)

    def field(self, name: object, values: list[Any]) -> _Column:
        paths = cache(lambda: [_join(path, name) for path in self.paths()])
        return _Column(values, _join(self.label, name), paths, self.hashed)


def as_table(pool: Pool, encoder: Encoder, container: Any) -> Tree | None:
    """None for one that is better off as it is."""
    if not is_bulk(container):
        return None
    path, depth = encoder.key_path(), encoder.depth
    try:
        column = _Table(pool, encoder).runs(_Column([container], path, lambda: [path]))
        tables.check_limits(column, depth, pool.extents)
    except (UnsupportedValueError, ValueError, RecursionError) as error:
        raise NoTable from error
    pool.containers[id(container)] = container
    return {"table": column}


def is_bulk(container: Any) -> bool:
    """Judged by a typical row, so that a dict of settings beside one buffer is not."""
    if type(container) not in (*SEQUENCES, *MAPPINGS) or len(container) < FEWEST_ROWS:
        return False
    rows = container.values() if (is_mapping := type(container) in MAPPINGS) else container
    kinds = set(map(type, rows))
    if is_mapping and LEAVES.issuperset(kinds):
        kinds = set(map(type, rows := container))
    if LEAVES.issuperset(kinds) or _form(container) is None:
        return False
    if is_mapping and type(next(iter(container))) is str and any(issubclass(k, torch.Tensor) for k in kinds):
        return False  # weights, which modules, exports and other tools look up by name
    if not LEAVES.isdisjoint(kinds):
        rows = [row for row in rows if type(row) not in LEAVES]
    if len(rows) < FEWEST_ROWS:
        return False
    sample = islice(rows, 0, min(len(rows), FEWEST_OBJECTS), min(len(rows), FEWEST_OBJECTS) // 5)
    sizes = sorted(sum(len(group) for _, group in tables.levels([row])) for row in sample)
    return sizes[len(sizes) // 2] * len(rows) >= FEWEST_OBJECTS


class _Table:
    def __init__(self, pool: Pool, encoder: Encoder) -> None:
        self._pool, self._encoder = pool, encoder

    def column(self, column: _Column) -> Tree:
        if not column.values:
            return ["values", []]
        return _split(column, partial(map, type), self._of_type)

    def _of_type(self, kind: Any, column: _Column) -> Tree:
        values = column.values
        if kind is int:
            with suppress(OverflowError):
                return ["numbers", integers_to_tree(values)]
        if kind is float:
            return ["numbers", tables.floats_to_tree(values)]
        if kind is bool:
            return ["numbers", tables.to_tree(np.frombuffer(bytes(values), np.bool_))]
        if kind in NUMBERS.values():
            return ["scalars", tables.to_tree(np.array(values, kind))]
        if kind is type(None) or (kind is str and all(map(str.isascii, values))):
            return ["values", values]
        if kind in LEAVES:
            return ["values", list(map(self._encoder.encode, values))]
        if kind is tuple:
            return self._sequences(column)
        record = records.kind_of(kind)
        if record == records.ENUM:
            return self._enums(column)
        if record == records.NAMED_TUPLE and self._encoder.as_data:
            return self._named_tuples(column)
        if column.hashed:
            return self._loose(column)
        if record == records.DATACLASS and self._encoder.as_data:
            return self._keep(column, self._dataclasses)
        if kind is np.ndarray:
            return _split(column, partial(map, _packed_as), self._arrays)
        if kind is torch.Tensor:
            return _split(column, partial(map, _is_dense), self._tensors)
        if kind in (*SEQUENCES, *MAPPINGS):
            return _split(column, partial(map, _form if kind not in (list, dict) else type), self._containers)
        return self._loose(column)

    def _loose(self, column: _Column) -> Tree:
        self._pool.loose += column.values
        encode = partial(self._encoder.encode_at, depth=tables.TABLE_DEPTH, hashed=column.hashed)
        return ["values", list(map(encode, column.paths(), column.values))]

    def _enums(self, column: _Column) -> Tree:
        ids = list(map(id, column.values))
        places = dict(zip(ids, range(len(ids)), strict=True))
        numbers = {key: at for at, key in enumerate(places)}
        _, trees = self._loose(column.take(list(places.values())))
        if any("object" not in tree for tree in trees):  # pickled
            return self._loose(column)
        return ["enums", trees, integers_to_tree(map(numbers.__getitem__, ids))]

    def _keep(self, column: _Column, encode: Callable[[_Column], Tree]) -> Tree:
        """Each object is encoded where it is first met."""
        pool, values = self._pool, column.values
        is_known = np.ones(len(values), np.int8)
        is_known[np.unique(np.fromiter(map(id, values), np.uint64), return_index=True)[1]] = 0
        is_known |= np.fromiter(map(pool.batch_of.__contains__, map(id, values)), np.int8)
        if is_known.all():
            return _split(column, lambda known: map(pool.batch_of.get, map(id, known)), self._same)
        if is_known.any():
            parts = (column.take(np.flatnonzero(is_known == each).tolist()) for each in (0, 1))
            return ["mixed", tables.to_tree(is_known), [self._keep(part, encode) for part in parts]]
        pool.batch_of.update(zip(map(id, values), repeat(_OPEN)))
        tree = encode(column)
        pool.batch_of.update(zip(map(id, values), repeat(len(pool.batches))))
        pool.batches.append(values)
        return ["kept", tree]

    def _same(self, batch: int, column: _Column) -> Tree:
        if batch == _OPEN:
            raise NoTable  # a row holds another, or itself
        ids = np.fromiter(map(id, self._pool.batches[batch]), np.uint64)
        order, wanted = ids.argsort(), np.fromiter(map(id, column.values), np.uint64)
        return ["same", batch, integers_to_tree(order[np.searchsorted(ids, wanted, sorter=order)])]

    def _arrays(self, number: Any, column: _Column) -> Tree:
        def blocks(arrays: list[Any]) -> Any:
            return (np.fromiter(map(attrgetter("nbytes"), arrays), np.int64).cumsum() // BLOCK_BYTES).tolist()

        def block(_: object, part: _Column) -> Tree:
            shapes = list(map(attrgetter("shape"), part.values))
            data = np.concatenate(part.values, axis=None).view(number)
            if len(set(shapes)) == 1 and len(shapes[0]) < 16:
                data = data.reshape(len(shapes), *shapes[0])
            key = self._encoder.put_tensor(part.label, torch.from_numpy(data))
            self._pool.blocks.append(key)
            return ["arrays", key, tables.shapes_to_tree(shapes)]

        return self._keep(column, lambda new: _split(new, blocks, block)) if number else self._loose(column)

    def _tensors(self, is_dense: bool, column: _Column) -> Tree:
        """Each keeps a key of its own, by which it is tied to others and finds the live one at a load."""

        def keys(new: _Column) -> Tree:
            names = list(map(self._encoder.put_tensor, new.paths(), new.values))
            self._pool.packs.append((new.label, names, packs := list[Tree]()))
            return ["tensors", names, packs]

        return self._keep(column, keys) if is_dense else self._loose(column)

    def _containers(self, form: object, column: _Column) -> Tree:
        if form is None:
            return self._loose(column)
        kind = type(column.values[0])
        return self._keep(
            column, self._sequences if kind is list else self._dicts if kind is dict else self.runs
        )

    def _sequences(self, column: _Column) -> Tree:
        def of_length(length: int, part: _Column) -> Tree:
            if not 0 < length <= min(_MOST_FIELDS, len(part.values) // FEWEST_ROWS):
                return self.runs(part)
            return self._fields([type(part.values[0]).__name__], part, part.values, range(length))

        few = len(set(map(len, column.values))) <= 4
        return _split(column, partial(map, len), of_length) if few else self.runs(column)

    def _dicts(self, column: _Column) -> Tree:
        def with_keys(keys: tuple[str, ...], part: _Column) -> Tree:
            return self._fields(["dict", list(keys)], part, part.values, keys) if keys else self.runs(part)

        if _have_few_names(column.values):
            return _split(column, partial(map, tuple), with_keys)
        return self.runs(column)

    def _named_tuples(self, column: _Column) -> Tree:
        cls = type(first := column.values[0])
        names = list(cls._fields)
        has_more = hasattr(first, "__dict__") and any(map(vars, column.values))
        if has_more or not names or set(map(len, column.values)) != {len(names)}:
            return self._loose(column)
        form = [records.NAMED_TUPLE, names, records.name_of(cls)]
        return self._fields(form, column, list(map(tuple, column.values)), range(len(names)), names)

    def _dataclasses(self, column: _Column) -> Tree:
        cls = type(column.values[0])

        def with_names(names: tuple[str, ...], part: _Column) -> Tree:
            _, data, rest = records.take_apart(part.values[0])
            if rest or not names or tuple(data) != names or not _are_names(names):
                return self._loose(part)
            held = rows if part is column else records.attributes_of_each(cls, part.values)
            return self._fields([records.DATACLASS, list(names), records.name_of(cls)], part, held, names)

        rows = records.attributes_of_each(cls, column.values)
        return _split(column, lambda _: map(tuple, rows), with_names)

    def _fields(
        self, form: Tree, column: _Column, rows: list[Any], keys: Sequence[Any], names: Sequence[str] = ()
    ) -> Tree:
        fields = zip(names or keys, map(itemgetter, keys), strict=True)
        return [
            "fields",
            form,
            [self.column(column.field(name, list(map(get, rows)))) for name, get in fields],
        ]

    def runs(self, column: _Column) -> Tree:
        """Containers that all have one `_form`."""
        containers, label = column.values, _join(column.label, "*")
        kind, detail = cast(tuple[Any, Any], _form(containers[0]))
        is_mapping = kind in MAPPINGS

        @cache
        def paths() -> list[str]:
            return [
                _join(path, step)
                for path, each in zip(column.paths(), containers, strict=True)
                for step in (map(self._key_step, each) if is_mapping else range(len(each)))
            ]

        held = [_Column(list(chain.from_iterable(containers)), label, paths, column.hashed or is_mapping)]
        if is_mapping:
            if any(len(each) > MAX_COLLISIONS and collide(each) for each in containers):
                raise NoTable
            held.append(_Column(list(chain.from_iterable(map(kind.values, containers))), label, paths))
        empty = kind() if detail is None else deque(maxlen=detail) if kind is deque else kind(detail)
        lengths = integers_to_tree(map(len, containers))
        return ["runs", self._encoder.encode(empty), lengths, list(map(self.column, held))]

    def _key_step(self, key: Any) -> str:
        if type(key) is str:
            return key
        tree = self._encoder.encode_at("", key, depth=tables.TABLE_DEPTH, hashed=True)
        return tree if type(tree) is str else json.dumps(tree)


def _split(
    column: _Column, sorts: Callable[[list[Any]], Any], encode: Callable[[Any, _Column], Tree]
) -> Tree:
    """A column for each sort of value. `sorts` gives something hashable for each of the values."""
    distinct = dict.fromkeys(sorts(column.values))
    if len(distinct) == 1:
        return encode(next(iter(distinct)), column)
    numbers = {sort: at for at, sort in enumerate(distinct)}
    picks = np.fromiter(map(numbers.__getitem__, sorts(column.values)), np.int64)
    places = np.split(picks.argsort(kind="stable"), np.bincount(picks).cumsum()[:-1])
    parts = [encode(sort, column.take(at.tolist())) for sort, at in zip(numbers, places, strict=True)]
    return ["mixed", integers_to_tree(picks), parts]


def _form(container: Any) -> tuple[Any, Hashable] | None:
    """Its type, and its `maxlen` or its factory. None if it has more to it than that."""
    factory = getattr(container, "default_factory", None)
    if getattr(container, "_metadata", None) is not None or factory not in FACTORIES.values():
        return None
    return type(container), factory or getattr(container, "maxlen", None)


def _packed_as(array: np.ndarray[Any, Any]) -> Any:
    return NUMBER_TYPES.get(array.dtype) if array.nbytes <= _LARGEST_ARRAY else None


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _have_few_names(dicts: list[dict[Any, Any]]) -> bool:
    if max(map(len, dicts)) > _MOST_FIELDS or not {str}.issuperset(map(type, chain.from_iterable(dicts))):
        return False
    forms = set(map(tuple, dicts))
    return len(forms) <= min(64, len(dicts) // FEWEST_ROWS) and all(map(_are_names, forms))


def _are_names(keys: Collection[Any]) -> bool:
    return all(type(key) is str and key.isprintable() for key in keys)


def _join(path: str, step: object) -> str:
    return f"{path}.{step}" if path else str(step)
