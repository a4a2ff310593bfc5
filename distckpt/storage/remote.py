"""What all storages behind a URL share."""

import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from distckpt.storage.credentials import redact, without_credentials
from distckpt.storage.retry import Fault, Kind, RetryingStorage, checked, diagnose

BUSY_STATUSES = (408, 429, 500, 502, 503, 504)


class RemoteStorage(RetryingStorage):
    def __init__(self, protocol: str, path: str, options: Mapping[str, Any]) -> None:
        self._location = f"{protocol}://{path}"
        self._shown = without_credentials(self._location)
        self._options = dict(options)

    def url(self, path: str = "") -> str:
        return f"{self._shown.removesuffix('/')}/{checked(path)}" if path else self._shown

    def free_bytes(self) -> None:
        return None

    def sync_directory(self, path: str) -> None:
        checked(path)

    def _judge(self, error: BaseException) -> Fault:
        """Like `_diagnose`, but free to quote credentials."""
        return diagnose(error)

    def _diagnose(self, error: BaseException) -> Fault:
        fault = self._judge(error)
        reason = redact(fault.reason, self._location, self._options)
        return fault._replace(reason=" ".join(reason.split()).rstrip("."))

    def _cause(self, error: Exception) -> None:
        return None


def busy(reason: str, status: int, headers: Mapping[str, str] | None) -> Fault:
    """The fault for a server that cannot serve a request just now."""
    asked = next((value for name, value in (headers or {}).items() if name.lower() == "retry-after"), "")
    if asked.strip().isdecimal():
        return Fault(Kind.PASSING, reason, float(asked))
    with suppress(ValueError):
        return Fault(Kind.PASSING, reason, max(0, parsedate_to_datetime(asked).timestamp() - time.time()))
    return Fault(Kind.PASSING, reason, 0 if status in (429, 503) else None)


def broken_connection(error: BaseException) -> Fault:
    """It passes, unless the server's certificate is at fault."""
    seen: BaseException | None = error
    while seen is not None and not isinstance(seen, ssl.SSLCertVerificationError):
        seen = seen.__cause__ or seen.__context__
    return Fault(Kind.LASTING if seen else Kind.PASSING, diagnose(error).reason)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that libraries translated into it."""
    while error is not None:
        yield error
        error = error.__cause__
