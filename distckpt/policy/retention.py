"""Which checkpoints to keep."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar


class Scored(Protocol):
    @property
    def step(self) -> int: ...

    @property
    def metrics(self) -> Mapping[str, float]: ...


C = TypeVar("C", bound=Scored)


@dataclass(frozen=True)
class Retention:
    """The rules. Each method takes a run's checkpoints in commit order, oldest first."""

    keep_last: int | None = None
    keep_best: int | None = None
    keep_every: int | None = None
    metric: str | None = None
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_best", "keep_every"):
            object.__setattr__(self, name, _count(name, getattr(self, name)))
        if self.metric is not None and not isinstance(self.metric, str):
            raise TypeError(f"metric must be a metric's name, such as 'val_loss', not {self.metric!r}.")
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}.")
        if self.keep_best is not None and not self.metric:
            raise ValueError("keep_best needs to know what best means: pass metric='val_loss' or the like.")

    def ranked(self, checkpoints: Sequence[C]) -> list[C]:
        """Those that have the metric, best first. The earlier step wins a tie."""
        if (metric := self.metric) is None:
            return []
        sign = 1 if self.mode == "min" else -1
        scored = [each for each in checkpoints if not math.isnan(each.metrics.get(metric, math.nan))]
        return sorted(scored, key=lambda each: (sign * each.metrics[metric], each.step))

    def contenders(self, checkpoints: Sequence[C]) -> list[C]:
        """Those that stay by displacing others: the last, the best, and the newest healthy one."""
        best = self.ranked(checkpoints)[: self.keep_best] if self.keep_best else []
        healthy = newest_finite(checkpoints)
        return [*checkpoints[-(self.keep_last or 1) :], *best, *([] if healthy is None else [healthy])]

    def expired(self, checkpoints: Sequence[C]) -> list[C]:
        """Those that no rule keeps."""
        if not (self.keep_last or self.keep_best or self.keep_every):
            return []
        kept = {each.step for each in self.contenders(checkpoints)}
        every = self.keep_every
        return [each for each in checkpoints if (not every or each.step % every) and each.step not in kept]


def newest_finite(checkpoints: Sequence[C]) -> C | None:
    """The newest checkpoint that has metrics, all finite: the way back for a run that diverged."""
    for each in reversed(checkpoints):
        if each.metrics and all(map(math.isfinite, each.metrics.values())):
            return each
    return None


def _count(name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number or None, not {value!r}.")
    if not 0 < (count := operator.index(value)) < 2**63:
        raise ValueError(f"{name} must be at least 1, not {count}. Pass None to turn this rule off.")
    return count
