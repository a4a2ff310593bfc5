"""The `checkpoint-N` folders of a Trainer's output directory, and the seal that vouches for one.

docs/format.md specifies the files that are named here.
"""

import enum
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal

import msgspec
import xxhash

from distckpt.convert.foreign.folders import TRAINER_FOLDER, Kind, check_folder
from distckpt.errors import CorruptCheckpointError
from distckpt.format.foreign.files import ALTERED
from distckpt.format.foreign.source import Findings, Source
from distckpt.format.manifest import LARGEST_MANIFEST, Count, FileEntry, unseal
from distckpt.format.reporting import Meter
from distckpt.run.catalog import markers_in
from distckpt.storage import Storage

SEAL = "distckpt-seal.json"
SUPERSEDED = "distckpt-superseded"
WRITING = ".distckpt-writing-"
"""Before a folder's name, beside the folder: a marker inside would be uploaded by `push_to_hub`."""

_TRAINERS_MARKER = "checkpoint-is-incomplete.txt"


class Seal(msgspec.Struct, frozen=True, kw_only=True):
    format_version: Literal[1] = 1
    step: Count
    created: Annotated[datetime, msgspec.Meta(tz=True)]
    world_size: Count
    metrics: dict[str, float | Literal["nan", "inf", "-inf"]]
    files: list[FileEntry]
    metric: str | None = None
    mode: Literal["min", "max"] = "min"


class State(enum.Enum):
    SEALED = "sealed"
    UNSEALED = "not sealed"
    UNFINISHED = "unfinished"
    DELETED = "partly deleted"
    SUPERSEDED = "superseded"


@dataclass
class Folder:
    source: Source
    step: int
    state: State
    seal: Seal | None = None
    damage: Findings = field(default_factory=Findings)
    """What the seal and the sizes alone show."""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def metrics(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.seal.metrics.items()} if self.seal else {}


def folder_name(step: int) -> str:
    return f"checkpoint-{step}"


def survey(storage: Storage, meter: Meter) -> list[Folder]:
    """An output directory's folders, by step."""
    listing = storage.listing()
    folders = [
        examine(Source.of_directory(storage, name, meter), int(found[1]), WRITING + name in listing.files)
        for name in listing.directories
        if (found := TRAINER_FOLDER.fullmatch(name))
    ]
    return sorted(folders, key=lambda folder: folder.step)


def examine(source: Source, step: int, is_marked: bool = False) -> Folder:
    names = source.sizes
    if not names or markers_in(names):
        return Folder(source, step, State.DELETED)
    if SEAL not in names:
        state = State.UNFINISHED if is_marked or _TRAINERS_MARKER in names else State.UNSEALED
        return Folder(source, step, State.SUPERSEDED if SUPERSEDED in names else state)
    folder = Folder(source, step, State.SUPERSEDED if SUPERSEDED in names else State.SEALED)
    try:
        folder.seal = unseal(source.head(SEAL, LARGEST_MANIFEST + 1), Seal, "The seal", newest=1)
    except CorruptCheckpointError as error:
        folder.damage = source.problem(SEAL, f"{error} {ALTERED}")
        return folder
    for file in folder.seal.files:
        if file.path not in names:
            folder.damage.add(source.problem(file.path, "The file is missing. It was there when sealed."))
        elif names[file.path] != file.size:
            explanation = f"It has {names[file.path]} bytes, and had {file.size} when sealed. {ALTERED}"
            folder.damage.add(source.problem(file.path, explanation))
    return folder


def checksum_of(source: Source, path: str) -> str:
    digest = xxhash.xxh3_64()
    for chunk in source.chunks(path):
        digest.update(chunk)
    return digest.hexdigest()


def verify(folder: Folder) -> Findings:
    """Every byte against the seal; without one, whatever the files' own formats allow."""
    source = folder.source
    if folder.damage.problems:
        return folder.damage
    if folder.seal is None:
        return check_folder(source, Kind.TRAINER, deep=True)
    findings = Findings()
    for file in folder.seal.files:
        if checksum_of(source, file.path) != file.checksum:
            findings.add(source.problem(file.path, f"It does not match its checksum in the seal. {ALTERED}"))
    return findings
