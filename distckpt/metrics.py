"""Metrics as users pass them, and as they are recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

MOST_METRICS = 10_000


def as_numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """A metric that is None counts as not given."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"metrics must map names to numbers, as in {{'val_loss': 2.3}}, not {type(metrics).__name__}."
        )
    if len(metrics) > MOST_METRICS:
        raise ValueError(f"a checkpoint may have {MOST_METRICS} metrics; keep the rest in a dict in `state`.")
    return {_name(name): _number(name, value) for name, value in metrics.items() if value is not None}


def mean_over_ranks(metrics: Sequence[dict[str, float]]) -> dict[str, float]:
    given = defaultdict(list)
    for each in metrics:
        for name, value in each.items():
            given[name].append(value)
    # Averaging equal values could change their last bit.
    return {name: each[0] if len(set(each)) == 1 else sum(each) / len(each) for name, each in given.items()}


def _name(name: object) -> str:
    if not isinstance(name, str) or len(name) > 1000:
        raise TypeError(f"a metric's name must be a string of at most 1,000 characters, not {name!r:.80}.")
    return str(name)


def _number(name: str, value: Any) -> float:
    if hasattr(value, "full_tensor"):  # a DTensor's local value may be only a partial sum
        value = value.full_tensor()
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise TypeError(
        f"the metric {name!r} must be a single number, not {value!r:.80}. "
        "Reduce it to one, or keep it in a dict in `state`."
    )
