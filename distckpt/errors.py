"""Every error that distckpt raises, and the typed `Failure` behind it.

Each error also extends the built-in that callers already catch. Code that has to decide something about
an error looks at `Failure.of(error)`. Only `Failure.render` turns one into text.
"""

from __future__ import annotations

import enum
import signal
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby

from distckpt.checkpoint import describe_size


class Code(enum.Enum):
    UNEXPECTED = enum.auto()
    """Not an error of ours: the user's code or another library raised it."""
    ABANDONED = enum.auto()
    """This rank stopped because another one failed."""
    REFUSED = enum.auto()
    BAD_VALUE = enum.auto()
    BAD_TYPE = enum.auto()
    BAD_PATH = enum.auto()
    NOT_FOUND = enum.auto()
    DAMAGED = enum.auto()
    NEWER_FORMAT = enum.auto()
    MISMATCH = enum.auto()
    UNSUPPORTED = enum.auto()
    CONFLICT = enum.auto()
    STORAGE = enum.auto()
    NO_SPACE = enum.auto()
    TIMEOUT = enum.auto()


class CheckpointError(Exception):
    """The base of all distckpt errors."""

    _code = Code.REFUSED


class CheckpointPathError(CheckpointError, ValueError):
    """A path is of the wrong kind, such as a file where a directory is needed."""

    _code = Code.BAD_PATH


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """The checkpoint that was asked for does not exist."""

    _code = Code.NOT_FOUND


class CorruptCheckpointError(CheckpointError, ValueError):
    """A checkpoint's files are missing, malformed or fail their checksums."""

    _code = Code.DAMAGED


class StateMismatchError(CheckpointError, ValueError):
    """A checkpoint does not fit the objects that it should be loaded into."""

    _code = Code.MISMATCH


class UnsupportedValueError(CheckpointError, TypeError):
    """The state holds something that cannot be saved, or cannot be loaded safely."""

    _code = Code.UNSUPPORTED


class StepConflictError(CheckpointError, RuntimeError):
    """A save disagrees with the root's history, with another job or with another rank."""

    _code = Code.CONFLICT


class StorageError(CheckpointError, OSError):
    """The storage is full, forbidden or unreachable. It says nothing about a checkpoint's health."""

    _code = Code.STORAGE


class RankTimeoutError(CheckpointError, TimeoutError):
    """A rank did not arrive, or fell silent, for longer than `timeout`."""

    _code = Code.TIMEOUT


class Preempted(SystemExit):
    """A signal asked the job to stop, and `step` is saved. The exit status is 128 plus the signal."""

    def __init__(self, signum: int, step: int) -> None:
        super().__init__(128 + signum)
        self.signal = signum
        self.step = step

    def __reduce__(self) -> tuple[type[Preempted], tuple[int, int]]:
        return type(self), (self.signal, self.step)

    def __str__(self) -> str:
        return (
            f"stopped by signal {self.signal} ({signal.strsignal(self.signal)}) after saving step {self.step}"
        )


_CLASSES: dict[Code, type[Exception]] = {
    **{kind._code: kind for kind in CheckpointError.__subclasses__()},
    Code.NO_SPACE: StorageError,
    Code.BAD_VALUE: ValueError,
    Code.BAD_TYPE: TypeError,
}


class Result(enum.Enum):
    NOT_SAVED = enum.auto()
    PERHAPS_SAVED = enum.auto()
    SAVED = enum.auto()
    PARTLY_LOADED = enum.auto()


@dataclass(frozen=True)
class Outcome:
    """Where a failed call has left the checkpoint, or the live objects."""

    result: Result
    step: int = 0
    intact: int | None = None
    """The newest step before this save."""
    size: int | None = None
    """The bytes that the save needs, once that is known."""

    def render(self, code: Code) -> str:
        if self.result is Result.PARTLY_LOADED:
            return "The objects in `state` may be partly overwritten: load again before using them."
        if self.result is Result.SAVED:
            return f"Step {self.step} was saved."
        if self.result is Result.PERHAPS_SAVED:
            return f"Step {self.step} may have been saved; resume() takes it if it was."
        earlier = "there is no earlier checkpoint" if self.intact is None else f"step {self.intact} is intact"
        text = f"Step {self.step} was not saved; {earlier}."
        if self.size is not None and code in (Code.STORAGE, Code.NO_SPACE):
            remedy = "free that much" if code is Code.NO_SPACE else "mend the storage"
            text += f" It needs {describe_size(self.size)} ({self.size} bytes): {remedy}, then save again."
        return text


@dataclass(frozen=True)
class Failure:
    """An error as data, which can cross to another rank and be raised there as the same class."""

    code: Code
    cause: str
    advice: str = ""
    command_advice: str | None = None
    """What the command line says in place of `advice`, where that names a Python call."""
    names_action: bool = False
    """Whether `cause` reads on from a rank's name, as "could not write ..." does."""
    phase: str = ""
    """What the rank was doing, such as "writing"."""
    ranks: tuple[int, ...] = ()
    others: tuple[int, ...] = ()
    """Ranks that failed in some other way."""
    outcome: Outcome | None = None

    @classmethod
    def of(cls, error: BaseException, phase: str = "", *, in_arguments: bool = False) -> Failure:
        """With `in_arguments`, a ValueError or TypeError is one of our own checks, and keeps its class."""
        if isinstance(failure := getattr(error, "_failure", None), Failure):
            return replace(failure, phase=failure.phase or phase)
        text = str(error)
        if isinstance(error, CheckpointError):
            return cls(error._code, text, phase=phase)
        if in_arguments and isinstance(error, ValueError | TypeError):
            return cls(Code.BAD_VALUE if isinstance(error, ValueError) else Code.BAD_TYPE, text, phase=phase)
        return cls(Code.UNEXPECTED, ": ".join(filter(None, [type(error).__name__, text])), phase=phase)

    def error(self, kind: type[Exception] | None = None) -> Exception:
        """The exception to raise: of the public class for its code, unless `kind` names a narrower one."""
        error = (kind or _CLASSES.get(self.code, CheckpointError))(self.render())
        vars(error)["_failure"] = self
        return error

    def summary(self) -> str:
        """What happened and on which ranks, with no word on what to do or what is safe."""
        unexpected = self.code is Code.UNEXPECTED
        text = f"failed while {self.phase}: {self.cause}" if unexpected else self.cause
        joint = " " if unexpected or self.names_action else ": "
        return f"{name_ranks(self.ranks)}{joint}{text}" if self.ranks else text

    def render(self, *, for_command_line: bool = False) -> str:
        advice = self.command_advice if for_command_line and self.command_advice is not None else self.advice
        lines = [
            f"{self.summary()} {advice}" if advice else self.summary(),
            f"({name_ranks(self.others)} failed too.)" if self.others else "",
            self.outcome.render(self.code) if self.outcome else "",
        ]
        return "\n".join(filter(None, lines))


def concerning(subject: str, error: BaseException) -> Exception:
    """The same failure, with `subject` ahead of its cause."""
    failure = Failure.of(error)
    return replace(failure, cause=f"{subject} {failure.cause}").error()


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 1, 2, 8-15"."""
    ordered = sorted(ranks)
    parts = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 4 else [str(rank) for rank in run]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(parts)}"
