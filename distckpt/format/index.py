"""The index: which values and tensors a checkpoint holds, whose they are, and who wrote each piece."""

from __future__ import annotations

import enum
from typing import Any

Tree = Any
"""A value as typed JSON; see `distckpt.format.values`."""

Dims = tuple[int, ...]


class Sharing(str, enum.Enum):
    """How the ranks' copies of one key relate."""

    WRAPPED = "wrapped"
    """Sharded or replicated by a wrapper: pieces at the same offsets are taken to be equal."""

    COMPARED = "compared"
    """Stored once if all ranks that have it agree, else per rank."""

    BUFFER = "buffer"
    """Like COMPARED, but on a new number of ranks everyone takes rank 0's."""

    PER_RANK = "per-rank"
    """Belongs to its rank even where the copies are equal."""
