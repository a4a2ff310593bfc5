import functools
import random
from pathlib import Path

import pytest

from tests.support.servers import NEED_MARKER

CHECKOUT = Path(__file__).parents[2]
MIB = 1 << 20
EVERYWHERE = ("local", "bare_store", "drive", "memory", "s3", "gcs", "seaweedfs", "rclone_mount")
EVERYWHERE += ("minio", "versioned_minio", "azurite", "sftp")


def on(*names):
    """Run a test with `place` and `storage` on each of the named fixtures."""
    places = [pytest.param(name, marks=[pytest.mark.servers] * (name in NEED_MARKER)) for name in names]
    return pytest.mark.parametrize("place", places, indirect=True)


@functools.cache
def noise(size):
    return random.Random(size).randbytes(size)


def through_one_buffer(data, piece=MIB):
    """Content whose buffers are overwritten as soon as the contract allows."""

    def content():
        buffer = bytearray(piece)
        for start in range(0, len(data), piece):
            size = min(piece, len(data) - start)
            buffer[:size] = data[start : start + size]
            yield memoryview(buffer)[:size]

    return content


def put(storage, path, data=b"data"):
    storage.make_directory(path.rpartition("/")[0])
    storage.write(path, through_one_buffer(data), len(data))


def get(storage, path):
    return storage.read(path, 1 << 30)


def read_range(storage, path, start, end):
    buffer = bytearray(end - start)
    with storage.open(path, [(start, end)]) as reader:
        reader.read_into(start, memoryview(buffer))
    return bytes(buffer)


def operations(storage):
    """One call of each method that has to reach the storage."""
    return [
        lambda: storage.listing(),
        lambda: storage.walk("step"),
        lambda: storage.exists(),
        lambda: storage.read("file", 10),
        lambda: read_range(storage, "file", 0, 4),
        lambda: storage.write("file", lambda: [b"data"], 4),
        lambda: storage.publish("file", lambda: [b"data"]),
        lambda: storage.remove(["file"]),
        lambda: storage.remove_directory("step"),
    ]
