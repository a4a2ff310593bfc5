"""The limits and the tables of names that writing and reading values share. The names are permanent."""

from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Collection
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

MAX_DEPTH = 64
"""How many containers may lie one inside another."""

MAX_COLLISIONS = 1000
"""How many keys of one dict or set may have the same hash. Building it takes the square of this."""

FEWEST_ROWS = 16
"""A shorter container is never worth handling in bulk."""

MIN_INT, MAX_INT = -(2**63), 2**63 - 1

LEAVES = frozenset({type(None), bool, int, float, str, bytes})
"""The commonest types that hold nothing, and that a walk can pass over."""

COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}

NAMESPACES: dict[str, Any] = {"namespace": Namespace, "simple_namespace": SimpleNamespace}

PATHS: dict[str, Any] = {"path": type(Path()), "posix_path": PurePosixPath, "windows_path": PureWindowsPath}

FACTORIES: dict[str | None, Any] = {None: None} | {
    factory.__name__: factory
    for factory in (
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        list,
        tuple,
        set,
        dict,
        deque,
        Counter,
        OrderedDict,
    )
}
"""What a defaultdict may call for a missing key."""

TORCH_DTYPES = {
    str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype
}

NUMBERS: dict[str, Any] = {
    name: np.dtype(name).type
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
"""The NumPy types that torch has too."""

NUMPY_SCALARS: dict[str, Any] = {
    "longlong": np.longlong,
    "ulonglong": np.ulonglong,
    "str": np.str_,
    "bytes": np.bytes_,
    **NUMBERS,
}
"""The NumPy scalars that a Python value can stand for without loss."""


def collide(keys: Collection[Any]) -> bool:
    hashes = np.sort(np.fromiter(map(hash, keys), np.int64))
    return bool((hashes[MAX_COLLISIONS:] == hashes[:-MAX_COLLISIONS]).any())
