"""The record that describes a checkpoint to users."""

from __future__ import annotations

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
