"""Which faults pass, how long to wait for that, and what to say about those that stay."""

import errno
import logging
import os
import random
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple, TypeVar

import tenacity

from distckpt.errors import CheckpointError, CheckpointPathError, Failure, StorageError
from distckpt.storage.base import Content, MissingFileError, Storage, StorageFullError

T = TypeVar("T")
logger = logging.getLogger("distckpt")

FIRST_WAIT = 0.1
"""Seconds before the second attempt. Each later wait doubles, so all of them take about 20 s."""
ATTEMPTS = 9
ATTEMPTS_IF_UNSEEN = 5

_PASSING = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EINTR,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENOTCONN,
    errno.ESTALE,
}


class Kind(Enum):
    PASSING = auto()
    UNSEEN = auto()
    """Not there, though it should be: another node's work may not be visible here yet."""
    MISSING = auto()
    FULL = auto()
    LASTING = auto()


class Fault(NamedTuple):
    kind: Kind
    reason: str


NO_SAFE_REPLACE = Fault(
    Kind.LASTING,
    "it exists, and this file system refuses the rename that would replace it safely; "
    "remove it first or choose another name",
)


class FaultError(Exception):
    """Raised inside an operation that knows for itself what went wrong."""

    def __init__(self, kind: Kind, reason: str) -> None:
        super().__init__(reason)
        self.fault = Fault(kind, reason)


class _CallersError(BaseException):
    """Carries what the caller's own code raised past every handler for the storage's errors."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def diagnose(error: BaseException) -> Fault:
    """Judge an error by its built-in class and errno."""
    if isinstance(error, FaultError):
        return error.fault
    code = error.errno if isinstance(error, OSError) else None
    if code is not None and code in errno.errorcode and type(error).__module__ == "builtins":
        reason = os.strerror(code).lower()
    else:
        reason = str(error) or type(error).__name__
    if code in (errno.ENOSPC, errno.EDQUOT):
        return Fault(Kind.FULL, reason)
    if code in _PASSING or isinstance(error, ConnectionError | TimeoutError):
        return Fault(Kind.PASSING, reason)
    return Fault(Kind.LASTING, reason)


def checked(path: str) -> str:
    """Refuse a relative path that could lead out of its directory."""
    if path and ("\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/"))):
        raise CheckpointPathError(f"{path!r} is not a plain path inside the checkpoint directory.")
    return path


class RetryingStorage(Storage):
    """The handling of faults that all backends share."""

    def _diagnose(self, error: BaseException) -> Fault:
        return diagnose(error)

    def _cause(self, error: Exception) -> Exception | None:
        """What may be chained to the error that users see."""
        return None if isinstance(error, FaultError) else error

    def _retry(self, verb: str, path: str, operation: Callable[[], T]) -> T:
        """Run `operation` until it succeeds, or raise "could not <verb> <url>: <reason>"."""
        url = self.url(path)
        try:
            return self._attempts(verb, url)(operation)
        except _CallersError as carrier:
            failure = carrier.error
        except CheckpointError:
            raise
        except Exception as error:
            failure = self._failure(verb, url, error)
        # Raised out here so that the original, which may quote credentials, is not its context.
        raise failure

    def _run(self, verb: str, path: str, operation: Callable[[], T]) -> T:
        """Retry a short operation, and report it as progress."""
        result = self._retry(verb, path, operation)
        self.on_progress()
        return result

    def _attempts(self, verb: str, url: str) -> tenacity.Retrying:
        def worth_another(state: tenacity.RetryCallState) -> bool:
            error = state.outcome.exception() if state.outcome else None
            if not isinstance(error, Exception) or isinstance(error, CheckpointError):
                return False
            kind, reason = self._diagnose(error)
            allowed = {Kind.PASSING: ATTEMPTS, Kind.UNSEEN: ATTEMPTS_IF_UNSEEN}.get(kind, 1)
            if state.attempt_number == 1 and kind is Kind.PASSING:
                logger.warning("could not %s %s: %s; trying again", verb, url, reason)
            return state.attempt_number < allowed

        return tenacity.Retrying(retry=worth_another, wait=_back_off)

    def _failure(self, verb: str, url: str, error: Exception) -> Exception:
        kind, reason = self._diagnose(error)
        if kind is Kind.PASSING:
            reason += f" (tried {ATTEMPTS} times)"
        missing = kind in (Kind.MISSING, Kind.UNSEEN) and verb == "read"
        raised = MissingFileError if missing else StorageFullError if kind is Kind.FULL else StorageError
        failure = Failure(raised._code, f"could not {verb} {url}: {reason}", names_action=True).error(raised)
        failure.__cause__ = self._cause(error)
        return failure

    def _progress(self) -> None:
        """Report progress from inside `_retry`."""
        try:
            self.on_progress()
        except Exception as error:
            raise _CallersError(error) from None

    def _buffers(self, content: Content, size: int | None) -> Iterator[memoryview]:
        """Read `content` as flat bytes from inside `_retry`, and hold it to its stated size."""
        total = 0
        try:
            for buffer in content():
                view = memoryview(buffer)
                total += view.nbytes
                if size is not None and total > size:
                    break
                if view.nbytes:
                    yield view.cast("B")
            if size is not None and total != size:
                raise ValueError(f"the content is not of the {size} bytes that were announced")
        except Exception as error:
            raise _CallersError(error) from None


def _back_off(state: tenacity.RetryCallState) -> float:
    # tenacity's own jitter draws from the global generator, which belongs to the training run.
    return FIRST_WAIT * 2.0 ** (state.attempt_number - 1) * random.SystemRandom().uniform(0.6, 1.0)
