"""Reading pickles without running what they name."""

from __future__ import annotations

import argparse
import datetime
import io
import os
import pathlib
import pickle
import re
import threading
import types
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from distckpt.errors import CorruptCheckpointError, UnsupportedValueError

_STORAGE_ITEMSIZES = {"Short": 2, "Half": 2, "BFloat16": 2, "Int": 4, "Float": 4, "Long": 8, "Double": 8}
_STORAGE_ITEMSIZES |= {"ComplexFloat": 8, "ComplexDouble": 16}
_PLAIN_CLASSES = [
    argparse.Namespace,
    types.SimpleNamespace,
    datetime.date,
    datetime.datetime,
    datetime.timedelta,
    datetime.timezone,
]


def load_torch(file: str | IO[bytes], url: str, allow_pickle: bool, *, mmap: bool = False) -> Any:
    """`torch.load`. Unless pickles are allowed, it builds only tensors and plain values."""
    try:
        if allow_pickle:
            return torch.load(file, map_location="cpu", weights_only=False, mmap=mmap)
        with _ALLOWANCE.granted():
            return _with_arrays(torch.load(file, map_location="cpu", weights_only=True, mmap=mmap))
    except Exception as error:
        text = str(error)
        if isinstance(error, pickle.UnpicklingError) and not allow_pickle:
            found = re.search(r"GLOBAL (\S+)|(numpy\.dtype\(\S+\))", text)
            raise needs_pickle(url, found and (found[1] or found[2])) from None
        if not allow_pickle and _is_torchscript(file):
            raise needs_pickle(url, "a TorchScript module") from None
        if allow_pickle and isinstance(error, ImportError | AttributeError):
            raise UnsupportedValueError(
                f"{url} holds an object whose class cannot be imported here: {text!r:.200}. Put its module "
                "on PYTHONPATH, or load the file in the script that defines it and save only state dicts."
            ) from error
        raise CorruptCheckpointError(f"{url} cannot be read by torch.load: {text!r:.300}") from error


def _is_torchscript(file: str | IO[bytes]) -> bool:
    with suppress(zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        return any(name.endswith("/constants.pkl") for name in zipfile.ZipFile(file).namelist())
    return False


def needs_pickle(url: str, name: str | None) -> UnsupportedValueError:
    what = f"a pickle of {name!r:.100}" if name else "a pickle that is more than tensors and plain values"
    return UnsupportedValueError(
        f"{url} holds {what}, and unpickling can run any code. If you trust the file, pass --allow-pickle, "
        "or allow_pickle=True in Python."
    )


class _Allowance:
    """torch has one list of safe globals for all threads. The last read to end puts it back as it was."""

    def __init__(self) -> None:
        self._lock, self._undo = threading.Lock(), ExitStack()
        self._reads: set[object] = set()

    @contextmanager
    def granted(self) -> Iterator[None]:
        with self._lock:
            if not self._reads:
                self._grant()
            self._reads.add(read := object())
        try:
            yield
        finally:
            with self._lock:
                self._reads.discard(read)
                if not self._reads:
                    self._undo.close()

    def forget_reads(self) -> None:
        """In a forked child, which has none of the threads that were reading."""
        self._lock, self._reads = threading.Lock(), set()
        self._undo.close()

    def _grant(self) -> None:
        ours, listed = set(_safe_globals()), set(torch.serialization.get_safe_globals())
        self._undo.enter_context(torch.serialization.safe_globals(list(ours - listed)))
        # NumPy's own classes do not mix with our stand-ins, and torch would pick among them by chance.
        names = set(map(_pickled_name, ours))
        rivals = [each for each in listed - ours if _pickled_name(each) in names]
        with torch.serialization.safe_globals(rivals):  # its end is torch's only public way to remove some
            self._undo.callback(torch.serialization.add_safe_globals, rivals)


_ALLOWANCE = _Allowance()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ALLOWANCE.forget_reads)


def _pickled_name(entry: Any) -> str:
    return str(entry[1]) if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"


def _safe_globals() -> list[Any]:
    allowed: list[Any] = [*_PLAIN_CLASSES, (_Dtype, "numpy.dtype"), (_Array, "numpy.ndarray")]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        allowed += [(_Array, f"{module}._reconstruct"), (_scalar, f"{module}.scalar")]
    for module in ("pathlib", "pathlib._local"):
        allowed += [(pathlib.Path, f"{module}.PosixPath"), (pathlib.PureWindowsPath, f"{module}.WindowsPath")]
    return allowed


class _Dtype:
    """NumPy's own unpickling can be made to take bytes for pointers, so these stand in: numbers only."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufc]\d{1,2}", code):
            raise pickle.UnpicklingError(f"numpy.dtype({code!r})")
        self._dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._dtype = self._dtype.newbyteorder(state[1])

    def read(self, data: bytes) -> Any:
        return np.frombuffer(data, self._dtype)


class _Array:
    def __init__(self, *_: object) -> None:
        self.array: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.array = dtype.read(data).reshape(shape, order="F" if fortran else "C").copy()


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return dtype.read(data)[0]


def _with_arrays(value: Any, seen: dict[int, Any] | None = None) -> Any:
    seen = {} if seen is None else seen
    if isinstance(value, _Array):
        return value.array
    if id(value) in seen:
        return seen[id(value)][1]
    seen[id(value)] = value, value
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        _with_arrays(vars(value), seen)
    elif isinstance(value, dict | list):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            value[key] = _with_arrays(item, seen)
    elif type(value) is tuple:
        seen[id(value)] = value, tuple(_with_arrays(item, seen) for item in value)
    return seen[id(value)][1]


class Inert:
    """Stands for whatever a pickle names, and only remembers what it is given."""

    name = ""
    args: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any

    def __new__(cls, *args: Any, **_: Any) -> Inert:
        self = super().__new__(cls)
        self.args, self.items, self.state = args, {}, None
        return self

    def __call__(self, *_: Any) -> Inert:
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class Outline(pickle.Unpickler):
    """Gives the shape of any pickle, with an `Inert` for each object. It imports and calls nothing."""

    def __init__(self, data: bytes | IO[bytes]) -> None:
        super().__init__(io.BytesIO(data) if isinstance(data, bytes) else data, encoding="latin-1")
        self.names: dict[str, type[Inert]] = {}

    def find_class(self, module: str, name: str) -> type[Inert]:
        full = f"{module}.{name}"
        return self.names.setdefault(full, type("Inert", (Inert,), {"name": full}))

    def persistent_load(self, identity: Any) -> Any:
        return identity


def legacy_size(file: IO[bytes]) -> int:
    """The size that a file in torch's old format should have: five pickles, then each storage."""
    sizes = {}

    class Storages(Outline):
        def persistent_load(self, identity: Any) -> Any:
            if identity[0] == "storage":
                kind = identity[1].name.rpartition(".")[2].removesuffix("Storage")
                sizes[identity[2]] = 8 + identity[4] * _STORAGE_ITEMSIZES.get(kind, 1)
            return identity

    for _ in range(5):
        Storages(file).load()
    return file.tell() + int(sum(sizes.values()))


class PickledTensor(NamedTuple):
    key: str
    shape: tuple[int, ...]
    record: str | None
    """The archive's name for its storage; None if that is too small for it, or there is none."""


def tensors_in(outline: Any) -> Iterator[PickledTensor]:
    """The dense tensors in the outline of what `torch.save` pickled."""
    seen = set()
    pending = [("", outline)]
    while pending:
        key, node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        children: list[tuple[Any, Any]] = []
        if isinstance(node, Inert):
            name, args = node.name, node.args
            if name == "torch._tensor._rebuild_from_type_v2":
                name, args = args[0].name, args[2]
            if name == "torch._utils._rebuild_meta_tensor_no_storage":
                yield PickledTensor(key, tuple(args[1]), None)
            elif name in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
                (_, _, record, _, held), offset, shape, strides = args[:4]
                last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
                yield PickledTensor(key, tuple(shape), record if 0 in shape or last < held else None)
            else:
                children = [*(("", each) for each in (*args, node.state)), *node.items.items()]
        elif isinstance(node, dict):
            children = list(node.items())
        elif isinstance(node, list | tuple):
            children = list(enumerate(node))
        pending += [(f"{key}.{name}".strip(".")[:300], child) for name, child in reversed(children)]
