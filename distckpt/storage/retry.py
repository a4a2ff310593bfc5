"""Which faults pass, how long to wait for that, and what to say about those that stay."""

import errno
import logging
import math
import os
import random
import socket
from collections.abc import Callable, Iterator
from enum import Enum, auto
from time import monotonic, sleep
from typing import NamedTuple, TypeVar

import tenacity

from distckpt.errors import CheckpointError, CheckpointPathError, Failure, StorageError
from distckpt.storage.base import Content, MissingFileError, Storage, StorageFullError

T = TypeVar("T")
logger = logging.getLogger("distckpt")

FIRST_WAIT = 0.1
"""Seconds before the second attempt. Each later wait doubles, up to `LONGEST_WAIT`."""
LONGEST_WAIT = 10.0
PATIENCE = 20.0
"""Seconds for a fault to pass, where the caller has no timeout."""
ATTEMPTS_IF_UNSEEN = 5

_AFTERMATH = 10.0
"""For this many seconds after giving up, retries are brief: cleaning up must not take a timeout again."""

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
    LAGGING = auto()
    """Unseen, on a mount that keeps its listings for seconds."""
    LOGIN = auto()
    """The credentials were refused, and a new client may find newer ones."""
    MISSING = auto()
    FULL = auto()
    LASTING = auto()


_ATTEMPTS = {Kind.PASSING: math.inf, Kind.UNSEEN: ATTEMPTS_IF_UNSEEN, Kind.LAGGING: 9, Kind.LOGIN: 2}


class Fault(NamedTuple):
    kind: Kind
    reason: str
    pause: float | None = None
    """If the server asks us to slow down: the seconds that it names, or 0."""


NO_SAFE_REPLACE = (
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
    no_answer = isinstance(error, socket.gaierror) and code == socket.EAI_AGAIN  # from the name server
    return Fault(Kind.PASSING if no_answer else Kind.LASTING, reason)


def checked(path: str) -> str:
    """Refuse a relative path that could lead out of its directory."""
    if path and ("\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/"))):
        raise CheckpointPathError(f"{path!r} is not a plain path inside the checkpoint directory.")
    return path


class RetryingStorage(Storage):
    """The handling of faults that all backends share."""

    _progressed = -math.inf
    _gave_up = -math.inf

    def _diagnose(self, error: BaseException) -> Fault:
        return diagnose(error)

    def _cause(self, error: Exception) -> Exception | None:
        """What may be chained to the error that users see."""
        return None if isinstance(error, FaultError) else error

    def _retry(self, verb: str, path: str, operation: Callable[[], T]) -> T:
        """Run `operation` until it succeeds, or raise "could not <verb> <url>: <reason>"."""
        url = self.url(path)
        try:
            result = self._attempts(verb, url)(operation)
        except _CallersError as carrier:
            failure = carrier.error
        except CheckpointError:
            raise
        except Exception as error:
            failure = self._failure(verb, url, error)
        else:
            if verb == "write":
                self._gave_up = -math.inf
            return result
        # Raised out here so that the original, which may quote credentials, is not its context.
        raise failure

    def _run(self, verb: str, path: str, operation: Callable[[], T]) -> T:
        """Retry a short operation, and report it as progress."""
        result = self._retry(verb, path, operation)
        self.on_progress()
        return result

    def _patience(self, throttled: bool = False) -> float:
        """Seconds to go on trying. They end before the timeout, so that the ranks hear the real cause."""
        if self.timeout is None and not throttled:
            return PATIENCE
        timeout = self.timeout or self.timeout_if_throttled
        return timeout - min(timeout / 4, 2 + timeout / 50)

    def _has_just_given_up(self) -> bool:
        return self.timeout is not None and monotonic() - self._gave_up < _AFTERMATH

    def _attempts(self, verb: str, url: str) -> tenacity.Retrying:
        since, wait, throttled = monotonic(), 0.0, False
        brief = self._has_just_given_up()

        def worth_another(state: tenacity.RetryCallState) -> bool:
            nonlocal since, wait, throttled
            error = state.outcome.exception() if state.outcome else None
            if not isinstance(error, Exception) or isinstance(error, CheckpointError):
                return False
            kind, reason, pause = self._diagnose(error)
            attempt, throttled = state.attempt_number, throttled or pause is not None
            if attempt == 1:  # what a long write got done before its first fault was no waiting
                since = max(since, self._progressed)
            patience = min(1, self._patience() / 10) if brief else self._patience(throttled)
            left = patience - max(monotonic() - since, state.idle_for)
            if self.timeout is None and attempt < 3:  # one silent connection outlasts the patience
                left = max(left, 1)
            wait = max(min(_back_off(attempt), left), pause or 0)
            if attempt >= _ATTEMPTS.get(kind, 1) or left <= 0 or wait > left:
                return False
            if attempt == 1 and kind is Kind.PASSING:
                logger.warning("could not %s %s: %s; trying again for up to %.0f s", verb, url, reason, left)
            return True

        def rest(seconds: float) -> None:
            sleep(seconds)
            self.before_retry()

        return tenacity.Retrying(retry=worth_another, wait=lambda _: wait, sleep=rest)

    def _failure(self, verb: str, url: str, error: Exception) -> Exception:
        kind, reason, pause = self._diagnose(error)
        if kind is Kind.PASSING:
            self._gave_up = monotonic()
            asked = f"; the server asks for a pause of {pause:.0f} s" if pause else ""
            tried = "repeatedly" if self.timeout is None else f"as long as timeout={self.timeout:g} allows"
            reason += f" (tried {tried}{asked})"
        missing = kind in (Kind.MISSING, Kind.UNSEEN) and verb == "read"
        raised = MissingFileError if missing else StorageFullError if kind is Kind.FULL else StorageError
        failure = Failure(raised._code, f"could not {verb} {url}: {reason}", names_action=True).error(raised)
        failure.__cause__ = self._cause(error)
        return failure

    def _progress(self) -> None:
        """Report progress from inside `_retry`."""
        self._progressed = monotonic()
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


def _back_off(attempt: int) -> float:
    # tenacity's own jitter draws from the global generator, which belongs to the training run.
    return min(FIRST_WAIT * 2.0 ** min(attempt - 1, 64), LONGEST_WAIT) * random.SystemRandom().uniform(0.6, 1)
