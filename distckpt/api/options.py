"""The manager's options as one frozen value, and the checks on the arguments of all public calls."""

import math
import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

from distckpt.checkpoint import Checkpoint
from distckpt.errors import name_ranks
from distckpt.format.manifest import Format, step_number
from distckpt.loading.fitting import Changes
from distckpt.loading.renaming import Rename
from distckpt.run.retention import Retention
from distckpt.saving.schedule import Schedule
from distckpt.storage import PathLike

T = TypeVar("T")

ON_RESIZE = ("error", "reset")


@dataclass(frozen=True, kw_only=True)
class Options:
    """All checked. docs/api.md describes them."""

    format: Format | None
    """None for "auto"."""
    retention: Retention
    save_every: Schedule
    save_on_signals: tuple[signal.Signals, ...]
    async_save: bool
    reuse_unchanged: bool
    mirror: PathLike | None
    disk_copies: int | None
    on_resize: str
    timeout: float
    storage_options: Mapping[str, Any] | None
    allow_pickle: bool

    def as_text(self) -> dict[str, str]:
        """Those that must be the same on all ranks. Paths and credentials may differ between nodes."""
        shown = {**vars(self.retention), **vars(self), "retention": None, "storage_options": None}
        shown["format"] = self.format or "auto"
        shown["save_on_signals"] = [each.name for each in self.save_on_signals]
        shown["mirror"] = None if self.mirror is None else "set"
        return {name: repr(value) for name, value in shown.items()}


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


def item_names(only: Iterable[str] | None, argument: str = "only") -> list[str] | None:
    """The `only` argument as a list. One name may be given bare."""
    if only is None:
        return None
    names = [only] if isinstance(only, str) else list(only) if isinstance(only, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must list item names, as in {argument}=['model'], not {only!r}.")
    return names


def option_names(keep_options: Iterable[str] | None) -> list[str]:
    """Names, or text that lists them, as it comes from a command line."""
    if keep_options is None or isinstance(keep_options, str):
        return (keep_options or "").replace(",", " ").split()
    names = list(keep_options) if isinstance(keep_options, Iterable) else [keep_options]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"keep_options must list optimizer options, as in ['lr'], not {keep_options!r:.80}.")
    return names


def changes(rename: object, allow_shape_change: object) -> Changes:
    """The arguments that say how the saved modules differ from the live ones. One glob may be given bare."""
    if isinstance(rename, Mapping):
        valid = all(isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items())
    else:
        valid = rename is None or callable(rename)
    if not valid:
        raise TypeError(
            "rename must map saved prefixes to live ones, as in rename={'': 'backbone.'}, or be a function "
            f"of the saved key, not {rename!r:.100}."
        )
    given = () if allow_shape_change is None else allow_shape_change
    globs = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(
            "allow_shape_change must list globs of keys, as in allow_shape_change=['head.*'], "
            f"not {given!r:.100}."
        )
    return Changes(cast(Rename | None, rename), cast(tuple[str, ...], globs))


def kept_items(slim_to: Iterable[str] | None, state: object) -> tuple[str, ...] | None:
    """A mistyped name would cost the very item that was meant to stay."""
    if (names := item_names(slim_to, "slim_to")) is None:
        return None
    if isinstance(state, Mapping) and (unknown := [name for name in names if name not in (*state, "rng")]):
        raise ValueError(
            f"slim_to names {unknown[0]!r}, which is not in the state. Its items are {list(state)}."
        )
    return tuple(sorted(names))


def storage_options(options: object) -> Mapping[str, Any] | None:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict for fsspec, not {type(options).__name__}.")
    return options


def require_same(options: list[dict[str, str]]) -> None:
    """Given each rank's options, as text."""
    for name, first in options[0].items():
        if others := [rank for rank, each in enumerate(options) if each[name] != first]:
            raise ValueError(
                f"{name} is {first} on rank 0, but {options[others[0]][name]} on {name_ranks(others[:1])}. "
                "Every rank must pass the same options."
            )
