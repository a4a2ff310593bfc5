"""What all storages behind a URL share."""

from collections.abc import Iterator, Mapping
from typing import Any

from distckpt.storage.credentials import redact, without_credentials
from distckpt.storage.retry import Fault, RetryingStorage, checked, diagnose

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
        kind, reason = self._judge(error)
        return Fault(kind, " ".join(redact(reason, self._location, self._options).split()).rstrip("."))

    def _cause(self, error: Exception) -> None:
        return None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that libraries translated into it."""
    while error is not None:
        yield error
        error = error.__cause__
