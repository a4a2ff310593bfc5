"""How every command describes a checkpoint, ours or a Trainer's: in JSON, and as a row of `ls`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from distckpt.checkpoint import describe_age, describe_size
from distckpt.cli import arguments
from distckpt.cli.terminal import Cell, Styled, json_number
from distckpt.run.catalog import Entry


class Facts(NamedTuple):
    path: str
    step: int
    created: datetime | None
    format: str | None
    world_size: int | None
    size_bytes: int
    metrics: Mapping[str, float]

    @classmethod
    def of(cls, entry: Entry) -> Facts:
        own = cls(entry.url, entry.step, None, None, None, entry.size_bytes, entry.metrics)
        if (manifest := entry.manifest) is None:
            return own
        return own._replace(created=manifest.created, format=manifest.format, world_size=manifest.world_size)

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "created": self.created.isoformat() if self.created else None,
            "metrics": {name: json_number(value) for name, value in self.metrics.items()},
        }

    def row(self, metrics: Sequence[str], status: str, marks: Sequence[str]) -> list[Cell]:
        """Under `headings`. Marks, such as "best", take the place of the status."""
        return [
            str(self.step),
            describe_age(self.created.timestamp()) if self.created else "",
            describe_size(self.size_bytes),
            *(f"{self.metrics[name]:.6g}" if name in self.metrics else "" for name in metrics),
            Styled(", ".join(marks), "bold green") if marks else arguments.styled(status),
        ]


def headings(metrics: Sequence[str]) -> list[str]:
    return [">STEP", ">AGE", ">SIZE", *(f">{name}" for name in metrics), "STATUS"]
