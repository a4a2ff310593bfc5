"""The record that describes a checkpoint to users."""

import time
from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """One checkpoint. The last three fields are filled by a load, with keys such as "model/head.weight"."""

    step: int
    path: str
    metrics: dict[str, float] = field(hash=False)
    format: str
    world_size: int
    size_bytes: int
    created: datetime
    committed: bool = True
    pinned: bool = False
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    mismatched: tuple[str, ...] = ()


def describe_size(size: float) -> str:
    """Such as "1.49 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.2f} TB"


def describe_age(since: float) -> str:
    """Such as "5 min", for a time in seconds since the epoch."""
    seconds = max(time.time() - since, 0)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
