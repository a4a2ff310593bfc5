"""What the rest of distckpt may ask of a place that holds files.

Paths are relative to the storage's own directory and use "/"; "" is that directory. Every method
retries passing faults itself, and raises `StorageError` for what remains. No answer is older than its call.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

from distckpt.errors import Code, StorageError

T = TypeVar("T")

Content = Callable[[], Iterable[bytes | memoryview]]
"""Yields a file's bytes from the start, and is called again for each retry.

A buffer is valid only until the next one is asked for. What it raises passes through unchanged.
"""

Span = tuple[int, int]
"""The bytes from `start` up to, not including, `end`."""

TEMPORARY_PREFIX = ".distckpt-tmp-"
"""How the name of a file starts while `publish` is writing it."""

DEFAULT_TIMEOUT = 600.0
"""Seconds, for the calls that take no `timeout`."""

_HELD_OPEN = (".nfs", ".fuse_hidden", ".smbdelete", ".__smb", ".__afs")


def is_held_open(path: str) -> bool:
    """Whether a file system gave a removed file this name, to keep it until its last reader closes it."""
    return path.rpartition("/")[2].startswith(_HELD_OPEN)


class fetched_once(cached_property[T]):
    """For a property that calls the storage.

    Before Python 3.12 all instances share one lock, so a call that hangs would stop those to other places.
    """

    def __get__(self, instance: Any, owner: type[Any] | None = None) -> Any:
        return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


class MissingFileError(StorageError):
    """The storage answered, and the file is not there or ends before the bytes asked for."""


class StorageFullError(StorageError):
    """The disk or the quota is full."""

    _code = Code.NO_SPACE


class Listing(NamedTuple):
    """The names directly inside a directory. A link counts as what it points to, or else as a file."""

    directories: list[str]
    files: list[str]


class FileInfo(NamedTuple):
    size: int
    modified: float | None
    """Seconds since the epoch, where the storage says."""


class Reader(Protocol):
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer` from `offset` on, or raise `MissingFileError`."""


class Storage(ABC):
    """A directory, local or behind a URL. Safe to use from several threads."""

    parallel_files: int = 1
    """How many files are worth reading or writing at once."""

    syncs_late: bool = False
    """Whether written files reach their real home only later, as on Google Drive."""

    has_directories: bool = True
    """Whether a directory exists in its own right. An object store may go on listing one that has gone."""

    spans_disks: bool = False
    """Whether it is the disks of several nodes, seen as one. Nodes may leave, and return with old files."""

    caution: str | None = None
    """Why this is a poor place to keep a run's checkpoints."""

    timeout: float | None = None
    """The caller's, within which passing faults are retried. Without one, that goes on for a short while."""

    timeout_if_throttled: float = DEFAULT_TIMEOUT
    """Stands in for a `timeout` of None while the server asks us to slow down."""

    on_progress: Callable[[], None] = staticmethod(lambda: None)
    """Called, from any thread, whenever an operation or a part of a long one has succeeded."""

    before_retry: Callable[[], None] = staticmethod(lambda: None)
    """May raise, to end an operation that no one waits for any more."""

    def reporting_to(self, progress: Callable[[], None]) -> Storage:
        """The same place, over the same connections, with `progress` as its `on_progress`."""
        twin = copy.copy(self)
        twin.on_progress = progress
        return twin

    def within(self, timeout: float | None) -> Storage:
        """The same place, over the same connections, with this `timeout`."""
        twin = copy.copy(self)
        twin.timeout = timeout
        return twin

    def threads_for(self, size: int) -> int:
        """How many files to move at once, when they hold `size` bytes together."""
        return self.parallel_files

    @abstractmethod
    def url(self, path: str = "") -> str:
        """The absolute path or URL to show users, free of credentials."""

    @abstractmethod
    def blocking_file(self) -> str | None:
        """The URL of a file that stands where this directory, or one of its parents, should be."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether this directory is there. On an object store, whether anything lies below it."""

    @abstractmethod
    def listing(self, path: str = "") -> Listing:
        """What a directory holds now; nothing, if it does not exist."""

    @abstractmethod
    def walk(self, path: str) -> dict[str, FileInfo]:
        """Every file at any depth below a directory, by its path relative to that directory.

        Links inside it to other directories are not entered. Empty if it does not exist.
        """

    @abstractmethod
    def size(self, path: str) -> int | None:
        """That of a file, or None if none is there. It works where a directory cannot be listed."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """The space left, or None where the storage does not report a figure that can be trusted."""

    @abstractmethod
    def make_directory(self, path: str) -> None:
        """Create a directory and its missing parents, durably. It may exist already."""

    @abstractmethod
    def sync_directory(self, path: str) -> None:
        """Make the files created in, and removed from, a directory survive a power cut."""

    @abstractmethod
    def write(self, path: str, content: Content, size: int) -> None:
        """Stream `size` bytes to a file, front to back, and sync them. Its directory must have been made.

        The file's name is durable only after `sync_directory`. A failure leaves no partial file.
        """

    @abstractmethod
    def publish(self, path: str, content: Content, size: int | None = None) -> None:
        """Create or replace a file durably and in one step: readers see the old one or all of the new.

        It also removes the temporary files that killed writers have left in the same directory.
        """

    @abstractmethod
    def duplicate(self, source: str, path: str) -> bool:
        """Hard-link a file or copy it server-side. False, with nothing created, if neither can be done."""

    @abstractmethod
    def read(self, path: str, limit: int) -> bytes:
        """A whole file, or its first `limit` bytes if it is longer."""

    @abstractmethod
    def open(self, path: str, spans: Sequence[Span]) -> AbstractContextManager[Reader]:
        """Open a file for one thread to read. `spans`, ascending, is what it will need, for read-ahead."""

    @abstractmethod
    def remove(self, paths: Sequence[str]) -> None:
        """Remove files; those already gone are fine. Removes a link itself, and never goes through one."""

    @abstractmethod
    def remove_directory(self, path: str) -> None:
        """Remove a directory with the empty directories and links in it. Any file, and its folder, stays."""

    @abstractmethod
    def unlink_if_link(self, path: str) -> bool:
        """If `path` is a symbolic link, remove the link alone and return True."""
