"""What rank 0 may ask of one disk. Each is a small message: bulk data goes from node to node."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.msgpack import decode, encode

from distckpt.format.manifest import checksum
from distckpt.storage import MissingFileError, Storage
from distckpt.storage.base import FileInfo, Listing


def request(operation: Callable[..., object], *arguments: object) -> bytes:
    return encode((operation.__name__, arguments))


def perform(disk: Storage, message: bytes, progress: Callable[[], None]) -> bytes:
    name, arguments = decode(message, type=tuple[str, list[Any]])
    return encode(_OPERATIONS[name](disk.reporting_to(progress), *arguments))


def listing(disk: Storage, path: str) -> Listing:
    directories, files = disk.listing(path)
    return Listing(list(filter(_is_text, directories)), list(filter(_is_text, files)))


def walk(disk: Storage, path: str) -> dict[str, FileInfo]:
    return {name: info for name, info in disk.walk(path).items() if _is_text(name)}


def size(disk: Storage, path: str) -> int | None:
    return disk.size(path)


def free_bytes(disk: Storage) -> int | None:
    return disk.free_bytes()


def read(disk: Storage, path: str, limit: int) -> bytes | None:
    with suppress(MissingFileError):
        return disk.read(path, limit)
    return None


def digest(disk: Storage, path: str, limit: int) -> str | None:
    return None if (data := read(disk, path, limit)) is None else checksum(data)


def read_span(disk: Storage, path: str, start: int, end: int) -> bytearray | None:
    data = bytearray(end - start)
    with suppress(MissingFileError), disk.open(path, [(start, end)]) as reader:
        reader.read_into(start, memoryview(data))
        return data
    return None


def make_directory(disk: Storage, path: str) -> None:
    disk.make_directory(path)


def sync_directory(disk: Storage, path: str) -> None:
    disk.sync_directory(path)


def write(disk: Storage, path: str, data: bytes, in_one_step: bool) -> None:
    """A disk that has joined the run lately lacks the older directories, and is given no piece of them."""
    directory, is_inside, _ = path.partition("/")
    if not is_inside or directory in disk.listing().directories:
        (disk.publish if in_one_step else disk.write)(path, lambda: [data], len(data))


def remove(disk: Storage, paths: list[str]) -> None:
    disk.remove(paths)


def remove_directory(disk: Storage, path: str) -> None:
    disk.remove_directory(path)


def unlink_if_link(disk: Storage, path: str) -> bool:
    return disk.unlink_if_link(path)


def _is_text(name: str) -> bool:
    """A name that is not UTF-8 is none of ours, and no message can hold it."""
    return name.isascii() or name == name.encode(errors="replace").decode()


_READS = listing, walk, size, free_bytes, read, digest, read_span
_CHANGES = make_directory, sync_directory, write, remove, remove_directory, unlink_if_link
_OPERATIONS: dict[str, Callable[..., object]] = {each.__name__: each for each in (*_READS, *_CHANGES)}
