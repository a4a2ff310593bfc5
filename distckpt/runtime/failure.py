"""An error in a form that can cross to another rank and be raised there as the same class."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import groupby

import msgspec

from distckpt import errors

_CLASSES: dict[str, type[Exception]] = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, errors.CheckpointError)
} | {"ValueError": ValueError, "TypeError": TypeError}

CHECKING_ARGUMENTS = "checking the arguments"
"""The one phase in which ValueError and TypeError keep their class."""


class Failure(msgspec.Struct, frozen=True):
    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException, doing: str) -> Failure:
        text = str(error).encode(errors="backslashreplace").decode()
        if isinstance(error, errors.CheckpointError) or doing == CHECKING_ARGUMENTS:
            for kind in type(error).__mro__:
                if _CLASSES.get(kind.__name__) is kind:
                    return cls(kind.__name__, text)
        cause = f"{type(error).__name__}: {text}" if text else type(error).__name__
        return cls("CheckpointError", f"failed while {doing}: {cause}")

    def error(self) -> Exception:
        return _CLASSES[self.kind](self.message)


ABANDONED = Failure("CheckpointError", "stopped because another rank failed.")


def timed_out(message: str) -> Failure:
    return Failure("RankTimeoutError", message)


def blame(failures: Mapping[int, Failure]) -> Failure:
    """The one failure that all ranks raise, with the ranks that it happened on."""
    failures = {rank: failure for rank, failure in failures.items() if failure != ABANDONED} or failures
    # Damage makes a resume fall back, which must not happen while anything else is wrong as well.
    first = min(failures, key=lambda rank: (failures[rank].kind == "CorruptCheckpointError", rank))
    failure = failures[first]
    alike = [rank for rank, other in failures.items() if other == failure]
    joint = " " if failure.message.startswith(("could not ", "failed ", "did not ", "left ")) else ": "
    message = f"{name_ranks(alike)}{joint}{failure.message}"
    if others := failures.keys() - alike:
        message += f"\n({name_ranks(others)} failed too.)"
    return Failure(failure.kind, message)


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 1, 2, 8-15"."""
    ordered = sorted(ranks)
    parts = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 4 else [str(rank) for rank in run]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(parts)}"
