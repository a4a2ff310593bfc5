"""From an untrusted tree to a Python value. A malformed tree raises whichever built-in error it meets."""

import math
import pickle
from base64 import b64decode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from functools import partial
from typing import Any, TypeVar
from zoneinfo import ZoneInfo

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype

from distckpt.errors import (
    CheckpointError,
    Code,
    CorruptCheckpointError,
    Failure,
    StateMismatchError,
    UnsupportedValueError,
)
from distckpt.format.index import Tree
from distckpt.format.values import generators, records
from distckpt.format.values.classes import Classes
from distckpt.format.values.table_decoder import Blocks, from_table
from distckpt.format.values.tables import TABLE_DEPTH, Pool
from distckpt.format.values.types import (
    COLLECTIONS,
    FACTORIES,
    MAX_COLLISIONS,
    MAX_DEPTH,
    NAMESPACES,
    NUMPY_SCALARS,
    PATHS,
    TORCH_DTYPES,
    collide,
)

T = TypeVar("T")

_PLAIN = {type(None), bool, int, float, str}
_FLOATS = ("nan", "inf", "-inf")
_SCALAR_KINDS = {"b": bool, "i": int, "u": int, "f": float, "c": complex, "U": str, "S": bytes}


class Decoder:
    """One walk over one tree."""

    def __init__(
        self,
        get_tensor: Callable[[str], torch.Tensor],
        get_array: Callable[[str], torch.Tensor],
        get_composite: Callable[[Tree], Any] | None,
        classes: Classes,
        allow_pickle: bool,
        blocks: Blocks,
        pool: Pool,
    ) -> None:
        self.pool, self.blocks = pool, blocks
        self._in_table = False
        self._get_composite = get_composite
        self._classes = classes
        self._hashed = False
        self._get_tensor = get_tensor
        self._get_array = get_array
        self._allow_pickle = allow_pickle
        self._depth = 0

    def decode(self, tree: Tree) -> Any:
        if type(tree) in _PLAIN:
            return tree
        if type(tree) is list:
            return self._list(tree)
        ((tag, body),) = _exactly(dict, tree).items()
        if tag not in _TAGS:
            raise ValueError(f"unknown tag {tag!r:.50}")
        return _TAGS[tag](self, body)

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} containers deep")

    def _list(self, trees: Tree) -> list[Any]:
        self._descend()
        plain = _PLAIN.issuperset(map(type, _exactly(list, trees)))
        values = list(trees if plain else map(self.decode, trees))
        self._depth -= 1
        return values

    def _pairs(self, pairs: Tree) -> dict[Any, Any]:
        self._descend()
        keys, values = [], []
        for pair in _exactly(list, pairs):
            key, value = _exactly(list, pair)
            keys.append(key if type(key) is str else self._hashable(self.decode, key))
            values.append(self.decode(value))
        mapping = dict(zip(_keys(keys), values, strict=True))
        if len(mapping) != len(pairs):
            raise ValueError("a key is repeated")
        self._depth -= 1
        return mapping

    def _collection(self, body: Tree, kind: Any) -> Any:
        return tuple(self._list(body)) if kind is tuple else kind(_keys(self._hashable(self._list, body)))

    def _hashable(self, decode: Callable[[Tree], T], tree: Tree) -> T:
        outer, self._hashed = self._hashed, True
        value = decode(tree)
        self._hashed = outer
        return value

    def _record(self, body: Tree) -> Any:
        kind, name, *trees = _exactly(list, body)
        record = records.Record(_exactly(str, kind), *self._list(trees))
        records.check_form(record)
        return self._object(self._class(kind, name), record, self._hashed)

    def _class(self, kind: str, name: Tree) -> type | None:
        return self._classes.find(_exactly(str, name), lambda cls: records.kind_of(cls) == kind)

    def _object(self, cls: type | None, record: records.Record, hashed: bool) -> Any:
        if cls is not None:
            try:
                value = records.put_together(cls, record)
                self._classes.note_lacking(value, records.lacking(cls, record))
                return value
            except Exception as error:
                # The class has changed, which is no damage: an older step would fare no better.
                if not self._classes.optional:
                    raise StateMismatchError(
                        f"{records.name_of(cls)} cannot take what was saved for it: {str(error)!r:.300}. "
                        "Use the class as it was, or leave the item out with only=[...] and get its data "
                        "from distckpt.read."
                    ) from error
        return records.as_data(record, hashed)

    def _table(self, column: Tree) -> Any:
        if self._in_table or self._hashed:
            raise ValueError("a table where none can be")
        self._in_table = True
        container = from_table(self, column, self._depth)
        self._in_table = False
        return container

    def inside_table(self, trees: Tree, hashed: bool) -> list[Any]:
        outer, self._depth, self._hashed = self._depth, TABLE_DEPTH - 1, hashed
        values = self._list(trees)
        self._depth, self._hashed = outer, False
        return values

    def get_tensor(self, key: str) -> torch.Tensor:
        return self._get_tensor(key)

    def objects(self, form: Tree, columns: list[Sequence[Any]], hashed: bool) -> list[Any]:
        kind, names, name = form
        cls = self._class(kind, name)
        if cls is not None and (values := records.put_together_each(cls, names, columns)) is not None:
            return values
        rows = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
        return [self._object(cls, records.Record(kind, row, None), hashed) for row in rows]

    def _generator(self, body: Tree) -> Any:
        kind, state = self._list(body)
        if kind == "torch" and not _has_device(torch.device(state[0])):
            if self._classes.optional:
                return state
            raise StateMismatchError(
                f"the checkpoint holds a torch.Generator on {state[0]!r:.50}, which this process lacks. "
                "Leave the item out with only=[...]."
            )
        return generators.build(kind, state)

    def _composite(self, body: Tree) -> Any:
        if self._get_composite is None:
            raise ValueError("a composite tensor where none can be")
        return self._get_composite({"composite": body})

    def _deque(self, body: Tree) -> deque[Any]:
        items, maxlen = _exactly(list, body)
        return deque(self._list(items), maxlen)

    def _ordered_dict(self, body: Tree) -> OrderedDict[Any, Any]:
        pairs, metadata = _exactly(list, body)
        value = OrderedDict(self._pairs(pairs))
        if metadata is not None:
            vars(value)["_metadata"] = self._list([metadata])[0]
        return value

    def _defaultdict(self, body: Tree) -> defaultdict[Any, Any]:
        pairs, factory = _exactly(list, body)
        return defaultdict(FACTORIES[factory], self._pairs(pairs))

    def _namespace(self, body: Tree, kind: Any) -> Any:
        value = kind()
        vars(value).update(self._pairs(body))
        return value

    def _path(self, body: Tree, kind: Any) -> Any:
        return kind(_text(body))

    def _clock(self, body: Tree, kind: Any) -> Any:
        text, fold, zone = _exactly(list, body)
        return kind.fromisoformat(text).replace(fold=fold, tzinfo=_zone(zone))

    def _array(self, key: Tree) -> np.ndarray[Any, Any]:
        return self._get_array(_exactly(str, key)).numpy()

    def _raw_array(self, body: Tree) -> np.ndarray[Any, Any]:
        dtype, shape, key = _exactly(list, body)
        return _view(self._array(key), self._dtype(dtype), _shape(shape))

    def _listed_array(self, body: Tree, dtype: str) -> np.ndarray[Any, Any]:
        shape, items = _exactly(list, body)
        values = self._list(items) if dtype == "O" else [_text(item) for item in _exactly(list, items)]
        array = np.empty(len(values), dtype)
        for index, value in enumerate(values):
            array[index] = value
        return array.reshape(_shape(shape))

    def _scalar(self, body: Tree) -> Any:
        name, tree = _exactly(list, body)
        kind = NUMPY_SCALARS[name]
        value: Any = _exactly(_SCALAR_KINDS[np.dtype(kind).kind], self.decode(tree))
        if type(value) is int and not np.iinfo(kind).min <= value <= np.iinfo(kind).max:
            raise ValueError(f"a number that {name} cannot hold")  # NumPy 1 would wrap it around
        return kind(value)

    def _raw_scalar(self, body: Tree) -> Any:
        description, data = _exactly(list, body)
        dtype = self._dtype(description)
        if dtype.kind not in "MmfcV":
            raise ValueError(f"a scalar of dtype {dtype} is not stored as bytes")
        return _view(np.frombuffer(bytearray(_bytes(data)), np.uint8), dtype, ())[()]

    def _dtype(self, tree: Tree) -> np.dtype[Any]:
        dtype: np.dtype[Any] = descr_to_dtype(self.decode(tree))
        # Bytes taken for pointers would let a checkpoint reach any memory.
        if dtype.hasobject or dtype.subdtype:
            raise ValueError("a dtype that cannot be stored as bytes")
        return dtype

    def _unpickle(self, body: Tree) -> Any:
        data = _bytes(body)
        if not self._allow_pickle:
            raise Failure(
                Code.UNSUPPORTED,
                "the checkpoint holds a pickled value, and loading it can run any code.",
                "Pass allow_pickle=True if you trust it, or leave the item out with only=[...].",
                "Pass --allow-pickle if you trust it.",
            ).error()
        try:
            return pickle.loads(data)
        except Exception as error:
            raise UnsupportedValueError(
                f"a pickled value could not be loaded ({error!r:.200}). "
                "Its class must be importable under the name that it had when it was saved."
            ) from error


def _exactly(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _has_device(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return (
        accelerator is not None
        and accelerator.type == device.type
        and (device.index or 0) < torch.accelerator.device_count()
    )


def _keys(keys: list[Any]) -> list[Any]:
    if len(keys) > MAX_COLLISIONS and collide(keys):
        raise ValueError(f"more than {MAX_COLLISIONS} keys have the same hash")
    return keys


def _bytes(body: Tree) -> bytes:
    return b64decode(_exactly(str, body), validate=True)


def _text(tree: Tree) -> str:
    return tree if type(tree) is str else _bytes(_exactly(dict, tree)["str"]).decode(errors="surrogatepass")


def _float(tree: Tree) -> float:
    return tree if type(tree) is float else float(_FLOATS[_FLOATS.index(_exactly(dict, tree)["float"])])


def _complex(body: Tree) -> complex:
    real, imaginary = _exactly(list, body)
    return complex(_float(real), _float(imaginary))


def _ints(body: Tree) -> list[int]:
    return [_exactly(int, number) for number in _exactly(list, body)]


def _shape(body: Tree) -> tuple[int, ...]:
    if len(shape := _ints(body)) > 64 or min(shape, default=0) < 0:
        raise ValueError("not a shape")
    return tuple(shape)


def _span(body: Tree) -> timedelta:
    days, seconds, microseconds = _ints(body)
    return timedelta(days, seconds, microseconds)


def _zone(tree: Tree) -> tzinfo | None:
    if tree is None:
        return None
    if type(tree) is str:
        try:
            return ZoneInfo(tree)
        except (ImportError, KeyError, OSError) as error:
            # This machine's lack, not damage: falling back to an older step would not help.
            raise UnsupportedValueError(
                f"a saved time is in the zone {tree!r:.100}, which is unknown here. Install tzdata."
            ) from error
    offset, name = _exactly(list, tree)
    return timezone(_span(offset)) if name is None else timezone(_span(offset), _text(name))


def _view(data: np.ndarray[Any, Any], dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    if data.nbytes != dtype.itemsize * math.prod(shape):
        raise ValueError(f"{data.nbytes} bytes do not make an array of shape {shape}")
    return np.ndarray(shape, dtype, buffer=data)


_TAGS: dict[str, Callable[[Decoder, Tree], Any]] = {
    "int": lambda _, body: int(_exactly(str, body), 16),
    "float": lambda _, body: _float({"float": body}),
    "str": lambda _, body: _text({"str": body}),
    "bytes": lambda _, body: _bytes(body),
    "complex": lambda _, body: _complex(body),
    **{tag: partial(Decoder._collection, kind=kind) for tag, kind in COLLECTIONS.items()},
    "deque": Decoder._deque,
    "dict": Decoder._pairs,
    "counter": lambda self, body: Counter(self._pairs(body)),
    "ordered_dict": Decoder._ordered_dict,
    "defaultdict": Decoder._defaultdict,
    **{tag: partial(Decoder._namespace, kind=kind) for tag, kind in NAMESPACES.items()},
    **{tag: partial(Decoder._path, kind=kind) for tag, kind in PATHS.items()},
    "datetime": partial(Decoder._clock, kind=datetime),
    "time": partial(Decoder._clock, kind=time),
    "date": lambda _, body: date.fromisoformat(body),
    "timedelta": lambda _, body: _span(body),
    "tensor": lambda self, body: self._get_tensor(_exactly(str, body)),
    "dtype": lambda _, body: TORCH_DTYPES[body],
    "device": lambda _, body: torch.device(_exactly(str, body)),
    "size": lambda _, body: torch.Size(_ints(body)),
    "array": Decoder._array,
    "raw_array": Decoder._raw_array,
    "object_array": partial(Decoder._listed_array, dtype="O"),
    "string_array": partial(Decoder._listed_array, dtype="T"),
    "scalar": Decoder._scalar,
    "raw_scalar": Decoder._raw_scalar,
    "pickle": Decoder._unpickle,
    "object": Decoder._record,
    "generator": Decoder._generator,
    "composite": Decoder._composite,
    "table": Decoder._table,
}


def decode(
    tree: Tree,
    get_tensor: Callable[[str], torch.Tensor],
    *,
    allow_pickle: bool,
    get_array: Callable[[str], torch.Tensor] | None = None,
    get_composite: Callable[[Tree], Any] | None = None,
    classes: Classes | None = None,
    blocks: Blocks | None = None,
    pool: Pool | None = None,
) -> Any:
    """Rebuild a value from an untrusted tree. Its tensors may be filled afterwards.

    A NumPy array is a view of the tensor that `get_array` gives (by default `get_tensor`), which must be
    a plain, contiguous CPU tensor of the saved dtype and shape. `pool` gets what the tree's tables hold.
    """
    try:
        decoder = Decoder(
            get_tensor,
            get_array or get_tensor,
            get_composite,
            classes or Classes(),
            allow_pickle,
            blocks or Blocks(),
            pool or Pool(),
        )
        return decoder.decode(tree)
    except CheckpointError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, SyntaxError, TypeError, ValueError) as error:
        raise CorruptCheckpointError(f"a saved value is malformed: {error!r:.200}") from error
