"""The record that describes a checkpoint to users."""

import time
from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """One checkpoint.

    Attributes:
        step: The number of finished steps.
        path: Its directory or URL.
        metrics: Those that it was saved with, and any from `add_metrics`.
        format: "full" or "sharded".
        world_size: The number of ranks that saved it.
        size_bytes: The size of all its files, or 0 if it has not committed.
        created: When it was saved, in UTC.
        committed: False only in what an async `save` returns.
        pinned: Whether `pin` keeps it from retention.
        missing: After a load, the items and keys that it lacks, such as "model/head.weight".
        unexpected: After a load, those that only it has.
        mismatched: After a load, those that do not fit.
    """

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
