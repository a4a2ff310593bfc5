"""Telling what kind of checkpoint another tool left at a path, and explaining what is wrong with it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distckpt.convert.foreign import seal
from distckpt.convert.foreign.dcp import check_dcp, is_dcp
from distckpt.convert.foreign.folders import TRAINER_FOLDER, Kind, check_folder, kind_of, layout_of
from distckpt.convert.foreign.seal import SEAL, Folder, State
from distckpt.errors import CheckpointPathError
from distckpt.format.foreign.files import SHARD, Form, check_file, form_of
from distckpt.format.foreign.source import Findings, Problem, Source, as_file, beside
from distckpt.format.reporting import Meter, Progress
from distckpt.process.places import open_directory
from distckpt.run.catalog import step_of
from distckpt.storage import PathLike, Storage

DCP = "DCP checkpoint"
OUTPUT = "Trainer output directory"


@dataclass(frozen=True)
class Diagnosis:
    path: str
    kind: str
    problems: list[Problem]
    notes: list[str]
    """What else to know, such as what could not be checked."""
    parts: list[Diagnosis] = field(default_factory=list)
    """The checkpoints of an output directory."""
    incomplete: bool = False
    """Whether it is left from a save or a removal, and so was not checked."""

    @property
    def ok(self) -> bool:
        return not self.problems and all(part.ok for part in self.parts)


class Found(NamedTuple):
    source: Source
    kind: Form | Kind | str
    file: str = ""
    """The name, where the checkpoint is a single file or an index."""

    @property
    def url(self) -> str:
        return self.source.url(self.file)

    @property
    def size(self) -> int:
        sizes = self.source.sizes
        if self.kind is Form.INDEX:
            return sum(size for path, size in sizes.items() if SHARD.fullmatch(path))
        return sizes[self.file] if self.file else sum(sizes.values())

    @property
    def label(self) -> str:
        return self.kind if isinstance(self.kind, str) else self.kind.value


def diagnose(
    path: PathLike,
    *,
    allow_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Diagnosis | None:
    """Check all that can be checked. None if `path` is no other tool's checkpoint of a kind known here."""
    meter = Meter(progress)
    if (found := identify(path, storage_options, meter)) is None:
        return None
    source = found.source
    meter.expect(found.size)
    with closing(source):
        findings = check(found, allow_pickle)
    folders = seal.survey(source.storage, meter) if not found.file else []
    parts = [_diagnose_part(folder, allow_pickle) for folder in folders]
    meter.finish()
    kind = OUTPUT if parts else found.label
    return Diagnosis(found.url, kind, findings.problems, findings.notes, parts)


def identify(path: PathLike, storage_options: Mapping[str, Any] | None, meter: Meter) -> Found | None:
    if file := as_file(path, storage_options):
        source, name = beside(file[0], meter), file[1]
        if name not in source.sizes:
            raise CheckpointPathError(
                f"{source.url(name)} is in a place that cannot be listed. Download it first."
            )
        form = form_of(source, name)
        return form and Found(source, form, name)
    storage = open_directory(path, storage_options)
    if not storage.exists():
        return None
    directories, files = storage.listing()
    if is_dcp(files):
        return Found(Source.of_directory(storage, "", meter), DCP)
    if any(step_of(name) is not None for name in directories):
        return None  # a root of ours
    kind: Kind | str | None = Kind.TRAINER if SEAL in files else kind_of(_own_name(storage), files)
    if any(map(TRAINER_FOLDER.fullmatch, directories)) and not layout_of(files).has_weights:
        kind = OUTPUT
    return None if kind is None else Found(Source.of_directory(storage, "", meter), kind)


def check(found: Found, allow_pickle: bool, to_read: list[str] | None = None) -> Findings:
    """`to_read` is for an import, which reads those parts of a folder next."""
    source, kind = found.source, found.kind
    if found.file:
        return check_file(source, found.file, deep=True, allow_pickle=allow_pickle)
    if kind == DCP:
        return check_dcp(source, "", deep=to_read is None, allow_pickle=allow_pickle)
    if not isinstance(kind, Kind):
        return Findings()
    folder = seal.examine(source, 0)
    if folder.state is State.DELETED:
        return source.problem(
            "", "Its removal had begun, so nothing vouches for what is left. Use another checkpoint."
        )
    if is_sealed := SEAL in source.sizes:
        findings = seal.verify(folder)
        if findings.problems:
            return findings
        if to_read is None:
            return Findings(notes=["Every file matches the seal."])
    # A seal shows that the Trainer can resume, which it may do from files that an import cannot use.
    return check_folder(source, kind, deep=not is_sealed, allow_pickle=allow_pickle, to_read=to_read or ())


def _diagnose_part(folder: Folder, allow_pickle: bool) -> Diagnosis:
    source = folder.source
    kind = kind_of(folder.name, [path for path in source.sizes if "/" not in path]) or Kind.TRAINER
    if folder.state in (State.UNFINISHED, State.DELETED):
        note = f"It is {folder.state.value}: latest_checkpoint passes over it, and it was not checked."
        return Diagnosis(source.url(), f"{kind.value}, {folder.state.value}", [], [note], incomplete=True)
    with closing(source):
        findings = check(Found(source, Kind.TRAINER if kind is Kind.MODEL else kind), allow_pickle)
    return Diagnosis(source.url(), f"{kind.value}, {folder.state.value}", findings.problems, findings.notes)


def _own_name(storage: Storage) -> str:
    return storage.url().rstrip("/").rpartition("/")[2]
