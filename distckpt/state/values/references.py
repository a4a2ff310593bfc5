"""Which objects in a long live container the program can reach in any other way.

Only for those can it tell whether a load updates them or replaces them, and replacing is many times quicker.
"""

import sys
import weakref
from collections.abc import Collection
from itertools import compress
from typing import Any

import numpy as np

from distckpt.format.values import records
from distckpt.format.values.tables import MAPPINGS, SEQUENCES, by_type, held_by, levels
from distckpt.state.values.containers import is_mutable


def reachable_otherwise(rows: Collection[Any]) -> set[int]:
    """The `id`s of those that can change. `rows` are all that the container holds."""
    references, exposed = _references(rows)
    holder: list[object] = [[]]  # of a probe that nothing else holds
    references += holder
    ids = np.fromiter(map(id, references), np.uint64)
    _, first, inverse, counts = np.unique(ids, return_index=True, return_inverse=True, return_counts=True)
    # Each reference counts twice, as it is in our list too. The probe shows what the counting itself adds.
    extra = np.fromiter(map(sys.getrefcount, references), np.int64) - 2 * counts[inverse]
    is_held = (extra != extra[-1]) | np.fromiter(map(weakref.getweakrefcount, references), np.bool_)
    holder.clear()
    exposed += map(references.__getitem__, first[is_held[first]].tolist())
    return {id(each) for _, group in levels(exposed) for each in group if is_mutable(each)}


def _references(rows: Collection[Any]) -> tuple[list[Any], list[Any]]:
    """An entry for each reference to a container or an array; and what is always updated in place."""
    references: list[Any] = []
    exposed: list[Any] = []
    entered: set[int] = set()
    while rows:
        held: list[Any] = []
        for kind, group in by_type(rows):
            if kind is np.ndarray:
                references += group
                exposed += compress(group, map(_is_special, group))
            elif kind in (*SEQUENCES, *MAPPINGS) or records.kind_of(kind) in (
                records.DATACLASS,
                records.NAMED_TUPLE,
            ):
                references += group
                new = {key: each for each in group if (key := id(each)) not in entered}
                entered.update(new)
                held += held_by(kind, new.values())
            elif not issubclass(kind, np.generic):
                exposed += group
        rows = held
    return references, exposed


def _is_special(array: np.ndarray[Any, Any]) -> bool:
    """Whether it has memory or strides that a new one would lack."""
    return (
        array.base is not None or (array.ndim > 1 and not array.flags.c_contiguous) or array.dtype.hasobject
    )
