"""Every error that distckpt raises. Each also extends the built-in that callers already catch."""

import signal


class CheckpointError(Exception):
    """The base of all distckpt errors."""


class CheckpointPathError(CheckpointError, ValueError):
    """A path is of the wrong kind, such as a file where a directory is needed."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """The checkpoint that was asked for does not exist."""


class CorruptCheckpointError(CheckpointError, ValueError):
    """A checkpoint's files are missing, malformed or fail their checksums."""


class StateMismatchError(CheckpointError, ValueError):
    """A checkpoint does not fit the objects that it should be loaded into."""


class UnsupportedValueError(CheckpointError, TypeError):
    """The state holds something that cannot be saved, or cannot be loaded safely."""


class StepConflictError(CheckpointError, RuntimeError):
    """A save disagrees with the root's history, with another job or with another rank."""


class StorageError(CheckpointError, OSError):
    """The storage is full, forbidden or unreachable. It says nothing about a checkpoint's health."""


class RankTimeoutError(CheckpointError, TimeoutError):
    """A rank did not arrive, or fell silent, for longer than `timeout`."""


class Preempted(SystemExit):
    """A signal asked the job to stop, and `step` is saved. The exit status is 128 plus the signal."""

    def __init__(self, signum: int, step: int) -> None:
        super().__init__(128 + signum)
        self.signal = signum
        self.step = step

    def __reduce__(self) -> tuple[type["Preempted"], tuple[int, int]]:
        return type(self), (self.signal, self.step)

    def __str__(self) -> str:
        return (
            f"stopped by signal {self.signal} ({signal.strsignal(self.signal)}) after saving step {self.step}"
        )
