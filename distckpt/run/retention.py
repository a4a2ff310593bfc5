"""Which checkpoints to keep."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol, TypeVar

from distckpt.format.manifest import Health, Manifest, Rules


class Scored(Protocol):
    @property
    def step(self) -> int: ...

    @property
    def metrics(self) -> Mapping[str, float]: ...


C = TypeVar("C", bound=Scored)


@dataclass(frozen=True)
class Retention(Rules):
    """The rules. Each method takes a run's checkpoints in commit order, oldest first."""

    @classmethod
    def of(cls, manifest: Manifest) -> Retention:
        """The rules that a checkpoint was saved with."""
        return cls(**vars(manifest.retention))

    @property
    def prunes(self) -> bool:
        """With no rule, everything stays."""
        return bool(self.keep_last or self.keep_best or self.keep_every)

    def ranked(self, checkpoints: Sequence[C]) -> list[C]:
        """Those that have the metric, best first. The earlier step wins a tie."""
        if (metric := self.metric) is None:
            return []
        scored = [each for each in checkpoints if not math.isnan(each.metrics.get(metric, math.nan))]
        return sorted(scored, key=self.rank)

    def rank(self, checkpoint: Scored) -> tuple[float, int]:
        """What `ranked` sorts by."""
        score = checkpoint.metrics[self.metric or ""]
        return score if self.mode == "min" else -score, checkpoint.step

    def contenders(self, checkpoints: Sequence[C], best: Sequence[C]) -> list[C]:
        """Those that stay by displacing others: the last, the best, and the ways back from a divergence."""
        # After a rollback to a slim checkpoint, that may be the newest healthy one.
        healthy = (each for each in reversed(checkpoints) if not _has_problem(each))
        return [*checkpoints[-1:], *self.resumable(checkpoints), *best, *filter(_is_slim, islice(healthy, 1))]

    def resumable(self, checkpoints: Sequence[C]) -> list[C]:
        """Those that stay whole. Slim ones take none of their places."""
        last = [*islice(_whole_newest_first(checkpoints), min(self.keep_last or 1, len(checkpoints)))]
        return [*reversed(last), *filter(None, (newest_finite(checkpoints), newest_healthy(checkpoints)))]

    def mortal(self, checkpoints: Sequence[C]) -> list[C]:
        """Those that stay only while they are among the `contenders`."""
        return [each for each in checkpoints if not self.is_milestone(each)] if self.prunes else []

    def expired(self, checkpoints: Sequence[C]) -> list[C]:
        """Those that no rule keeps."""
        best = self.ranked(checkpoints)[: self.keep_best or 0]
        kept = {each.step for each in self.contenders(checkpoints, best)}
        return [each for each in self.mortal(checkpoints) if each.step not in kept]

    def is_milestone(self, checkpoint: Scored) -> bool:
        return self.keep_every is not None and checkpoint.step % self.keep_every == 0


def newest_finite(checkpoints: Sequence[C]) -> C | None:
    """The newest whole checkpoint that has metrics, all finite."""
    for each in reversed(checkpoints):
        if each.metrics and all(map(math.isfinite, each.metrics.values())) and not _is_slim(each):
            return each
    return None


def newest_healthy(checkpoints: Sequence[C]) -> C | None:
    """Of those that are whole."""
    for each in _whole_newest_first(checkpoints):
        if (health := getattr(each, "health", None)) is None:
            break
        if not health.problem:
            return each
    judged = zip(reversed(checkpoints), reversed(health_of(checkpoints)), strict=True)
    return next((each for each, health in judged if not health.problem and not _is_slim(each)), None)


def _whole_newest_first(checkpoints: Sequence[C]) -> Iterator[C]:
    return (each for each in reversed(checkpoints) if not _is_slim(each))


def _is_slim(checkpoint: Scored) -> bool:
    return bool(getattr(checkpoint, "slim", None))


def _has_problem(checkpoint: Scored) -> bool:
    return bool((health := getattr(checkpoint, "health", None)) and health.problem)


def health_of(checkpoints: Sequence[Scored]) -> list[Health]:
    """That of each. One with no record of it is judged by its metrics, and by the ones before it."""
    found, health = [], Health()
    for each in checkpoints:
        health = getattr(each, "health", None) or health.followed_by(each.metrics)
        found.append(health)
    return found
