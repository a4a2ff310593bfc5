"""Opening storage under a deadline. Nothing above this layer opens it in another way.

A collective call passes the threads of its ranks, which have its `timeout`. Any other gets `TIMEOUT`.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from distckpt.process.bounded import BoundedStorage, StorageThreads
from distckpt.storage import PathLike, Storage, paths
from distckpt.storage.base import DEFAULT_TIMEOUT

T = TypeVar("T")

TIMEOUT = DEFAULT_TIMEOUT

_kept: ContextVar[StorageThreads] = ContextVar("kept")


@contextmanager
def keeping_threads() -> Iterator[None]:
    """What is opened in the block reuses its threads until the block ends. Otherwise each call starts one."""
    with closing(StorageThreads(TIMEOUT)) as threads:
        token = _kept.set(threads)
        try:
            yield
        finally:
            _kept.reset(token)


def open_directory(
    location: PathLike, options: Mapping[str, Any] | None = None, threads: StorageThreads | None = None
) -> Storage:
    """With `threads`, passing faults are retried within their timeout; without, only for a short while."""
    storage = _resolved(location, options, chosen := threads or _default_threads())
    return BoundedStorage(storage.within(threads.timeout if threads else None), chosen)


def open_file(
    location: PathLike,
    options: Mapping[str, Any] | None = None,
    threads: StorageThreads | None = None,
    *,
    for_writing: bool,
) -> tuple[Storage, str]:
    """The storage of a file's directory, and the file's name."""
    url = _resolved(location, options, chosen := threads or _default_threads()).url()
    timeout = threads.timeout if threads else None
    directory, name = chosen.run(
        lambda: f"reach {url}",
        lambda _: paths.open_file(location, options, for_writing=for_writing, timeout=timeout),
    )
    return BoundedStorage(directory, chosen), name


def in_time(storage: Storage, verb: str, path: str, work: Callable[[], T]) -> T:
    """Run, under the storage's deadline, what reaches one of its files by another way than through it."""
    return storage.run(verb, path, lambda *_: work()) if isinstance(storage, BoundedStorage) else work()


def real_path(path: str) -> str:
    """With its links followed. A URL only loses its last slash."""
    if "://" in path:
        return path.rstrip("/")
    return _default_threads().run(lambda: f"reach {path}", lambda _: os.path.realpath(path))


def _resolved(location: PathLike, options: Mapping[str, Any] | None, threads: StorageThreads) -> Storage:
    """Only a local path with ".." in it needs the storage to say what it means."""
    if ".." not in (text := str(location)) or "://" in text:
        return paths.open_directory(location, options)
    return threads.run(lambda: f"reach {text}", lambda _: paths.open_directory(location, options))


def _default_threads() -> StorageThreads:
    if (threads := _kept.get(None)) is None:
        (threads := StorageThreads(TIMEOUT)).close()
    return threads
