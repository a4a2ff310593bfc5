"""From a Python value to its tree."""

from __future__ import annotations

import io
import json
import math
import pickle
from base64 import b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from distckpt.errors import Code, Failure, UnsupportedValueError
from distckpt.format.index import Tree
from distckpt.format.memory import Unusable, require_memory
from distckpt.format.values import generators, records
from distckpt.format.values.types import (
    COLLECTIONS,
    FACTORIES,
    FEWEST_ROWS,
    MAX_COLLISIONS,
    MAX_DEPTH,
    MAX_INT,
    MIN_INT,
    NAMESPACES,
    NUMBERS,
    NUMPY_SCALARS,
    PATHS,
    collide,
)

_TAGS = {kind: tag for tag, kind in (COLLECTIONS | NAMESPACES | PATHS).items()}
_SCALAR_NAMES = {kind: name for name, kind in NUMPY_SCALARS.items()}
NUMBER_TYPES = {np.dtype(kind): kind for kind in NUMBERS.values()}

PutTensor = Callable[[str, torch.Tensor], Tree]
"""Gets a tensor with its dotted key path. Gives the key that it is stored under, or a tree of its own."""


class _NoEncoding(Exception):
    """The value at hand, described by the message, could only be pickled."""


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> None:
        """Sees every object. Torch would pickle these tensors without complaint, and without their values."""
        if (
            type(value) in (torch.Tensor, torch.nn.Parameter)
            and value.layout is torch.strided
            and value.numel()
        ):
            try:
                require_memory(value)
            except Unusable:
                raise ValueError("it holds a tensor that has no data") from None


class Encoder:
    """One walk over one value."""

    def __init__(self, key: str, put_tensor: PutTensor, allow_pickle: bool, *, as_data: bool = False) -> None:
        """With `allow_pickle`, records and generators are pickled if they can be, unless `as_data`."""
        self.needs_version_2 = False
        self.as_data = as_data or not allow_pickle
        self.put_tensor = put_tensor
        self._allow_pickle = allow_pickle
        self._path: list[Tree] = [key] if key else []
        self._open: set[int] = set()
        self._hashed = False
        self.depth = 0
        self.as_table: Callable[[Encoder, Any], Tree | None] | None = None
        """Is offered each long container."""
        self.on_key: Callable[[str], None] = lambda _: None
        """Is told the key of each tensor that gets a tree of its own."""

    def encode_at(self, path: str, value: Any, *, depth: int, hashed: bool) -> Tree:
        """A value inside a table."""
        outer = self._path, self.depth, self._hashed, self.as_table
        self._path, self.depth, self._hashed, self.as_table = [path], depth, hashed, None
        tree = self.encode(value)
        self._path, self.depth, self._hashed, self.as_table = outer
        return tree

    def encode(self, value: Any) -> Tree:
        kind = type(value)
        if plain := _PLAIN.get(kind):
            return plain(value)
        try:
            if container := _CONTAINERS.get(kind):
                is_long = kind not in NAMESPACES.values() and len(value) >= FEWEST_ROWS
                if is_long and self.as_table and not self._hashed and (table := self.as_table(self, value)):
                    self.needs_version_2 = True
                    return table
                return self._descend(container, value)
            if isinstance(value, torch.Tensor):
                return {"tensor": stored} if type(stored := self._put(value)) is str else stored
            if leaf := _LEAVES.get(kind):
                return leaf(self, value)
            if kind in generators.KINDS or records.kind_of(kind):
                return self._object(value)
            raise _NoEncoding(f"a {records.name_of(kind)}".replace(" builtins.", " "))
        except _NoEncoding as what:
            return self.pickled(value, str(what))

    def _object(self, value: Any) -> Tree:
        if not self.as_data:
            with suppress(UnsupportedValueError):
                return self.pickled(value, "")
        self.needs_version_2 = True
        return self._descend(
            Encoder._generator if type(value) in generators.KINDS else Encoder._record, value
        )

    def _generator(self, value: Any) -> Tree:
        if (state := generators.state_of(value)) is None:
            raise _NoEncoding("a generator with an algorithm that is not one of NumPy's own")
        return {"generator": [generators.KINDS[type(value)], self.encode(state)]}

    def _record(self, value: Any) -> Tree:
        kind, data, rest = records.take_apart(value)
        return {"object": [kind, records.name_of(type(value)), self.encode(data), self.encode(rest)]}

    def _descend(self, container: Callable[[Encoder, Any], Tree], value: Any) -> Tree:
        if id(value) in self._open:
            raise self._refusal("it contains itself", "Break the cycle")
        if self.depth == MAX_DEPTH:
            raise self._refusal(f"it is nested more than {MAX_DEPTH} containers deep", "Flatten it")
        self._open.add(id(value))
        self.depth += 1
        try:
            return container(self, value)
        finally:
            self._open.remove(id(value))
            self.depth -= 1

    def key_path(self) -> str:
        return ".".join([part if type(part) is str else json.dumps(part) for part in self._path])

    def _refusal(self, reason: str, advice: str) -> Exception:
        where = repr(self.key_path()) if self._path else "the value"
        return Failure(Code.UNSUPPORTED, f"cannot save {where}: {reason}.", f"{advice}.").error()

    def _put(self, tensor: torch.Tensor) -> Tree:
        if self._hashed:
            raise self._refusal(
                "it has a tensor as a key or set member, and a loaded tensor would never match it",
                "Use a name or an index instead",
            )
        if type(stored := self.put_tensor(self.key_path(), tensor)) is str:
            self.on_key(stored)
        return stored

    def pickled(self, value: Any, what: str) -> Tree:
        remedy = "Convert it to built-in types, a dataclass, tensors or NumPy arrays"
        if not isinstance(value, type) and hasattr(type(value), "state_dict"):
            remedy = "Give it a name of its own in the state"
        if not self._allow_pickle:
            raise self._refusal(
                f"it is {what}, which cannot be stored without pickle",
                f"{remedy}, or pass allow_pickle=True "
                "to save and to load (loading then runs code from the checkpoint)",
            ) from None
        try:
            _Pickler(data := io.BytesIO(), protocol=4).dump(value)
            return {"pickle": _base64(data.getvalue())}
        except Exception as error:
            raise self._refusal(f"it is {what}, and pickling it failed ({error})", remedy) from error

    def _list(self, values: Collection[Any]) -> Tree:
        kinds = set(map(type, values))
        if kinds == {float} and math.isfinite(sum(values)):
            return list(values)
        if kinds == {int} and min(values) >= MIN_INT and max(values) <= MAX_INT:
            return list(values)
        trees = []
        self._path.append(None)
        for self._path[-1], value in enumerate(values):
            trees.append(self.encode(value))
        self._path.pop()
        return trees

    def _hashable(self, value: Any) -> Tree:
        outer, self._hashed = self._hashed, True
        tree = self.encode(value)
        self._hashed = outer
        return tree

    def _check_keys(self, keys: Collection[Any]) -> None:
        if len(keys) > MAX_COLLISIONS and collide(keys):
            raise self._refusal(f"more than {MAX_COLLISIONS} of its keys have the same hash", "Use a list")

    def _set(self, values: Collection[Any]) -> Tree:
        self._check_keys(values)
        return {_TAGS[type(values)]: sorted(map(self._hashable, values), key=_compact)}

    def _pairs(self, mapping: Mapping[Any, Any]) -> Tree:
        self._check_keys(mapping)
        pairs = []
        for key, value in mapping.items():
            name = _str(key) if type(key) is str else self._hashable(key)
            self._path.append(name)
            pairs.append([name, self.encode(value)])
            self._path.pop()
        return pairs

    def _ordered_dict(self, value: OrderedDict[Any, Any]) -> Tree:
        # A module's state dict carries the versions of its layers in this attribute.
        return {"ordered_dict": [self._pairs(value), self.encode(getattr(value, "_metadata", None))]}

    def _defaultdict(self, value: defaultdict[Any, Any]) -> Tree:
        for name, factory in FACTORIES.items():
            if value.default_factory is factory:
                return {"defaultdict": [self._pairs(value), name]}
        raise _NoEncoding("a defaultdict whose factory is not a built-in type such as list or int")

    def _clock(self, value: datetime | time) -> Tree:
        zone: Any = value.tzinfo
        if type(zone) is timezone:
            offset = zone.utcoffset(None)
            name = zone.tzname(None)
            zone = [_span(offset), None if name == timezone(offset).tzname(None) else _str(name)]
        elif type(zone) is ZoneInfo and zone.key:
            zone = zone.key
        elif zone is not None:
            raise _NoEncoding("a time in a zone that is neither a datetime.timezone nor a named ZoneInfo")
        return {type(value).__name__: [value.replace(tzinfo=None).isoformat(), value.fold, zone]}

    def _array(self, array: np.ndarray[Any, Any]) -> Tree:
        if array.dtype.kind == "O":
            return self._descend(Encoder._object_array, array)
        if array.dtype.kind == "T" and array.dtype == np.dtype("T"):
            return {"string_array": [list(array.shape), [_str(text) for text in array.flat]]}
        if number := NUMBER_TYPES.get(array.dtype):
            dense = np.require(array, requirements=["C", "A", "W"]).view(number)
            # NumPy ignores the strides of axes that are never stepped along, and torch does not.
            flat = dense.reshape(-1) if dense.size > 1 else dense.flatten()
            return {"array": self._put(torch.from_numpy(flat).reshape(array.shape))}
        dtype = self._dtype(array.dtype)
        data = torch.from_numpy(np.frombuffer(_raw(array), np.uint8).copy())
        return {"raw_array": [dtype, list(array.shape), self._put(data)]}

    def _object_array(self, array: np.ndarray[Any, Any]) -> Tree:
        return {"object_array": [list(array.shape), self._list(list(array.flat))]}

    def _numpy_scalar(self, value: Any) -> Tree:
        # item() would drop a string's trailing NULs.
        plain = (
            value[:]
            if isinstance(value, bytes)
            else "".join(value)
            if isinstance(value, str)
            else value.item()
        )
        return {"scalar": [_SCALAR_NAMES[type(value)], self.encode(plain)]}

    def _raw_scalar(self, value: Any) -> Tree:
        return {"raw_scalar": [self._dtype(value.dtype), _base64(_raw(np.asarray(value)))]}

    def _dtype(self, dtype: np.dtype[Any]) -> Tree:
        try:
            plain = not dtype.hasobject and dtype.metadata is None
            plain = plain and descr_to_dtype(dtype_to_descr(dtype)) == dtype
        except (TypeError, ValueError):
            plain = False
        if not plain:
            raise _NoEncoding(f"NumPy data of dtype {dtype}")
        return self.encode(dtype_to_descr(dtype))


def _raw(array: np.ndarray[Any, Any]) -> bytes:
    if array.dtype.names is None:
        return array.tobytes()
    # Copied field by field, so that the gaps between fields are zero and not whatever the memory held.
    data = bytearray(array.nbytes)
    _copy_fields(array, np.ndarray(array.shape, array.dtype, buffer=data))
    return bytes(data)


def _copy_fields(source: np.ndarray[Any, Any], target: np.ndarray[Any, Any]) -> None:
    if source.dtype.names is None:
        target[...] = source
    for name in source.dtype.names or ():
        _copy_fields(source[name], target[name])


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _compact(tree: Tree) -> str:
    return json.dumps(tree, separators=(",", ":"))


def _span(value: timedelta) -> Tree:
    return [value.days, value.seconds, value.microseconds]


def _int(value: int) -> Tree:
    return value if MIN_INT <= value <= MAX_INT else {"int": hex(value)}


def _float(value: float) -> Tree:
    return value if math.isfinite(value) else {"float": repr(value)}


def _str(value: str) -> Tree:
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return {"str": _base64(value.encode(errors="surrogatepass"))}
    return value


_PLAIN: dict[type, Callable[[Any], Tree]] = {
    type(None): lambda value: value,
    bool: lambda value: value,
    int: _int,
    float: _float,
    str: _str,
    bytes: lambda value: {"bytes": _base64(value)},
    complex: lambda value: {"complex": [_float(value.real), _float(value.imag)]},
    date: lambda value: {"date": value.isoformat()},
    timedelta: lambda value: {"timedelta": _span(value)},
    torch.dtype: lambda value: {"dtype": str(value).removeprefix("torch.")},
    torch.device: lambda value: {"device": str(value)},
    torch.Size: lambda value: {"size": list(value)},
    **dict.fromkeys(PATHS.values(), lambda value: {_TAGS[type(value)]: _str(str(value))}),
}

_LEAVES: dict[type, Callable[[Encoder, Any], Tree]] = {
    datetime: Encoder._clock,
    time: Encoder._clock,
    np.ndarray: Encoder._array,
    **dict.fromkeys(
        (np.datetime64, np.timedelta64, np.longdouble, np.clongdouble, np.void), Encoder._raw_scalar
    ),
    **dict.fromkeys(NUMPY_SCALARS.values(), Encoder._numpy_scalar),
}

_CONTAINERS: dict[type, Callable[[Encoder, Any], Tree]] = {
    list: Encoder._list,
    tuple: lambda self, value: {"tuple": self._list(value)},
    set: Encoder._set,
    frozenset: Encoder._set,
    deque: lambda self, value: {"deque": [self._list(value), value.maxlen]},
    dict: lambda self, value: {"dict": self._pairs(value)},
    Counter: lambda self, value: {"counter": self._pairs(value)},
    OrderedDict: Encoder._ordered_dict,
    defaultdict: Encoder._defaultdict,
    **dict.fromkeys(NAMESPACES.values(), lambda self, value: {_TAGS[type(value)]: self._pairs(vars(value))}),
}


def encode(value: Any, key: str, put_tensor: PutTensor, *, allow_pickle: bool) -> Tree:
    """Turn `value`, found at `key`, into a tree that shares nothing mutable with it.

    `put_tensor` gets each NumPy array too, as a tensor. Compare trees as bytes: in Python, 1 == 1.0 == True.
    """
    return Encoder(key, put_tensor, allow_pickle).encode(value)
