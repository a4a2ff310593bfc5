"""The manifest, whose arrival commits a checkpoint, and the checksummed JSON files that it lists."""

from __future__ import annotations

import math
import re
from datetime import datetime
from typing import Annotated, Literal, TypeVar

import msgspec
import xxhash
from msgspec import Meta

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.policy.retention import Retention

T = TypeVar("T")

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
LARGEST_MANIFEST = 64 << 20
LARGEST_DOCUMENT = 1 << 30

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Token = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
"""A save id, or an XXH3-64 checksum."""
Format = Literal["full", "sharded"]

_SEAL = re.compile(rb'\{\n  "checksum": "([0-9a-f]{16})",')
_UNSAFE_PATH = re.compile(r"(\A|/)\.{0,2}(/|\Z)|[\\:\x00-\x1f\x7f]")


class NewerFormatError(CheckpointError):
    """A later release wrote this checkpoint. That is not damage."""


class FileEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    path: Annotated[str, Meta(max_length=1024)]
    size: Count
    checksum: Token | None = None
    """Of a JSON file. A data file's checksums are in the part file of the rank that wrote it."""

    def __post_init__(self) -> None:
        if not stays_inside(self.path):
            raise ValueError(f"the path {self.path!r} does not stay inside the checkpoint")


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: Literal[1] = 1
    save_id: Token
    step: Count
    sequence: Count
    """Its place in the order of the run's commits."""
    superseded: list[tuple[Count, Count]]
    """The sequence numbers, first to last, that rollbacks have left behind."""
    passed_over: list[str]
    """Damaged directories of later steps that were there at this commit, and so are older than it."""
    created: Annotated[datetime, Meta(tz=True)]
    format: Format
    world_size: Annotated[int, Meta(ge=1, le=2**24)]
    metrics: dict[str, float | Literal["nan", "inf", "-inf"]]
    retention: Retention
    files: list[FileEntry]


class _Versioned(msgspec.Struct):
    format_version: int


def stays_inside(path: str) -> bool:
    """Whether a path is relative, plain and of a length that every file system takes."""
    return not _UNSAFE_PATH.search(path) and all(len(name.encode()) <= 255 for name in path.split("/"))


def index_name(save_id: str) -> str:
    return f"index-{save_id}.json"


def part_name(writer: int, save_id: str) -> str:
    return f"part-{writer:05d}-{save_id}.json"


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def storable_metrics(metrics: dict[str, float]) -> dict[str, float | Literal["nan", "inf", "-inf"]]:
    return {
        name: value
        if math.isfinite(value)
        else "nan"
        if math.isnan(value)
        else "inf"
        if value > 0
        else "-inf"
        for name, value in metrics.items()
    }


def seal(document: msgspec.Struct) -> bytes:
    """Readable JSON whose first field is the checksum of every byte after that field."""
    rest = msgspec.json.format(msgspec.json.encode(document), indent=2)[1:] + b"\n"
    return b'{\n  "checksum": "%s",%s' % (checksum(rest).encode(), rest)


def looks_sealed(data: bytes) -> bool:
    return _SEAL.match(data) is not None


def check_size(size: int, url: str) -> None:
    if size > LARGEST_MANIFEST:
        raise CorruptCheckpointError(f"{url} is larger than the limit of {LARGEST_MANIFEST >> 20} MiB.")


def unseal(data: bytes, schema: type[T], url: str) -> T:
    """Check and parse what `seal` made. The seal and `format_version` stay the same in all versions."""
    check_size(len(data), url)
    match = _SEAL.match(data)
    if match is None or checksum(data[match.end() :]) != match[1].decode():
        raise CorruptCheckpointError(f"{url} {'does not match its checksum' if data else 'is empty'}.")
    if (version := parse(data, _Versioned, url).format_version) > FORMAT_VERSION:
        raise NewerFormatError(
            f"{url} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "The checkpoint is not damaged: upgrade distckpt to use it."
        )
    return parse(data, schema, url)


def read_manifest(data: bytes, url: str) -> Manifest:
    manifest = unseal(data, Manifest, url)
    paths = {file.path for file in manifest.files}
    if len(paths) < len(manifest.files) or MANIFEST in paths:
        raise CorruptCheckpointError(f"{url} is malformed: it lists itself, or a file twice.")
    if not 1 < manifest.created.year < 9999:  # it could not be shown in every time zone
        raise CorruptCheckpointError(f"{url} is malformed: its date is out of range.")
    # It would disown every checkpoint that the run went on to save.
    if any(last >= manifest.sequence for _, last in manifest.superseded):
        raise CorruptCheckpointError(f"{url} is malformed: it supersedes commits that come after it.")
    return manifest


def printable(text: str) -> str:
    """Text from a checkpoint, with whatever could drive a terminal or forge a log line spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def parse(data: bytes, schema: type[T], url: str) -> T:
    try:
        return msgspec.json.decode(data, type=schema)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{url} is malformed: {str(error)[:300]!r}") from None
