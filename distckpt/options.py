"""Checking the arguments of the public calls."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from distckpt.checkpoint import Checkpoint
from distckpt.runtime.failure import name_ranks

T = TypeVar("T")

ON_RESIZE = ("error", "reset")


def one_of(name: str, value: T, choices: Sequence[T]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def flag(name: str, value: object) -> bool:
    """A string such as "false" would count as true."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def seconds(timeout: object) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}.")
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive, finite number of seconds, not {timeout!r}.")
    return float(timeout)


def step_number(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"step must be a whole number, the count of finished steps, not {step!r}.")
    if not 0 <= (number := operator.index(step)) < 2**63:
        raise ValueError(f"step must be from 0 to 2**63 - 1, not {number}.")
    return number


def which_checkpoint(which: Any) -> int | str:
    if isinstance(which, Checkpoint):
        return which.step
    if not isinstance(which, str | os.PathLike):
        return step_number(which)
    if (text := str(which).strip()).isdecimal():  # as it comes from a command line
        return step_number(int(text))
    if text not in ("latest", "best"):
        raise ValueError(
            f"which must be a step, 'latest' or 'best', not {which!r}. For a path, use distckpt.load()."
        )
    return text


def item_names(only: Iterable[str] | None) -> list[str] | None:
    """The `only` argument as a list. One name may be given bare."""
    if only is None:
        return None
    names = [only] if isinstance(only, str) else list(only) if isinstance(only, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"only must list item names, as in only=['model'], not {only!r}.")
    return names


def storage_options(options: object) -> Mapping[str, Any] | None:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict for fsspec, not {type(options).__name__}.")
    return options


def as_text(**options: object) -> dict[str, str]:
    return {name: repr(value) for name, value in options.items()}


def require_same(options: list[dict[str, str]]) -> None:
    """Given each rank's options, as text."""
    for name, first in options[0].items():
        if others := [rank for rank, each in enumerate(options) if each[name] != first]:
            raise ValueError(
                f"{name} is {first} on rank 0, but {options[others[0]][name]} on {name_ranks(others[:1])}. "
                "Every rank must pass the same options."
            )
