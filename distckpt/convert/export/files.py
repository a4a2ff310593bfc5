"""Writing an export's files so that readers find the earlier export, or all of the new one."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from distckpt.errors import CheckpointPathError, StorageError
from distckpt.storage import Storage
from distckpt.storage.base import Content

T = TypeVar("T")

SHARD_BYTES = 5_000_000_000
_LARGEST_INDEX = 1 << 30


class File(NamedTuple):
    name: str
    content: Content
    size: int | None = None


class Output(NamedTuple):
    files: list[File]
    """In order: the data, then the file that a reader starts from, then what goes with it."""
    replaces: str
    """A pattern for the names of the files that an earlier export of this kind consists of."""


def whole(name: str, data: bytes) -> File:
    return File(name, lambda: [data], len(data))


def in_shards(parts: Sequence[T], size_of: Callable[[T], int]) -> list[list[T]]:
    shards: list[list[T]] = [[]]
    room = SHARD_BYTES
    for part in parts:
        if size_of(part) > room and shards[-1]:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(part)
        room -= size_of(part)
    return shards


def write(storage: Storage, output: Output, existing: Sequence[str], force: bool) -> int:
    """Returns the bytes written. Data files must have names that are not among `existing`."""
    names = [file.name for file in output.files]
    old = sorted(name for name in existing if name in names or re.fullmatch(output.replaces, name))
    if old and not force:
        raise CheckpointPathError(f"{storage.url(old[0])} exists. Pass --force to replace it.")
    new_directory = not storage.exists()
    sizes: dict[str, int] = {}
    created: list[str] = []
    switch: tuple[str, bytes] | None = None  # the old file whose replacement makes readers use the new ones
    try:
        storage.make_directory("")
        for file in output.files:
            if file.name not in old:
                created.append(file.name)
            elif created and switch is None:
                switch = file.name, storage.read(file.name, _LARGEST_INDEX)
            storage.publish(file.name, _measured(file, sizes), file.size)
    except BaseException:
        with suppress(StorageError):
            if switch is None or storage.read(switch[0], _LARGEST_INDEX) == switch[1]:
                storage.remove(created[::-1])
            if new_directory:
                storage.remove_directory("")
        raise
    storage.remove([name for name in old if name not in names])
    return sum(sizes.values())


def _measured(file: File, sizes: dict[str, int]) -> Content:
    def content() -> Iterator[bytes | memoryview]:
        sizes[file.name] = 0
        for buffer in file.content():
            sizes[file.name] += len(buffer)
            yield buffer

    return content
