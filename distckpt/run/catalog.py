"""What a root holds, and in which condition. Only reads, and needs no torch."""

from __future__ import annotations

import enum
import math
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import filterfalse

import msgspec

from distckpt.checkpoint import Checkpoint, describe_age
from distckpt.errors import CheckpointPathError, CorruptCheckpointError
from distckpt.format.manifest import (
    LARGEST_MANIFEST,
    MANIFEST,
    Health,
    Manifest,
    NewerFormatError,
    check_size,
    join,
    parse,
    printable,
    read_manifest,
)
from distckpt.format.stored import StoredCheckpoint
from distckpt.process.threads import in_parallel
from distckpt.run.amendments import AMENDMENT, NOTICE, Amendments, read_amendments
from distckpt.run.holds import HOLD, is_live
from distckpt.storage import MissingFileError, Storage, retry
from distckpt.storage.base import TEMPORARY_PREFIX, FileInfo, Listing, is_held_open

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,18})(?:\.[1-9][0-9]{0,8})?")
_MARKER = re.compile(r"(in-progress-[0-9a-f]{16}\.json|deleting-[0-9a-f]{16})")

DELETING = "deleting-"
UNKNOWN_SEQUENCE = 2**63
"""Stands for that of a marker which cannot be read."""

_STUCK_AFTER = 2


class Condition(enum.Enum):
    COMMITTED = "committed"
    INCOMPLETE = "incomplete"
    DAMAGED = "damaged"
    NEWER = "newer"
    """Written in a later format. It is neither damaged nor ours to remove."""
    PARTIAL = "partial"
    """One node's part of a checkpoint that lies on several disks. It is neither, too."""


class Marker(msgspec.Struct, frozen=True):
    """Who is writing a directory."""

    host: str
    pid: int
    sequence: int
    """The sequence number that it means to commit with."""
    timeout: float
    updated: float
    """When it last made progress, in seconds since the epoch."""


@dataclass(frozen=True, eq=False)
class Entry:
    """One directory that is named like a checkpoint, or was pointed to as one."""

    storage: Storage
    name: str
    step: int
    condition: Condition
    manifest: Manifest | None = None
    problem: str = ""
    """What is wrong, naming the file, if it is damaged or newer."""
    size_bytes: int = 0
    markers: list[str] = field(default_factory=list)
    writer: Marker | None = None
    lacks_files: bool = False
    """Whether the damage is a file that is absent or short, which it may be only on this node, for now."""
    is_file: bool = False
    """Whether a file stands where the directory would be. We never write one, and never remove one."""
    amendments: Amendments = field(default_factory=Amendments)

    @cached_property
    def sequence(self) -> int:
        return self.manifest.sequence if self.manifest else 0

    @cached_property
    def save_id(self) -> str:
        return self.manifest.save_id if self.manifest else ""

    @cached_property
    def metrics(self) -> dict[str, float]:
        saved = self.manifest.metrics if self.manifest else {}
        return {name: float(value) for name, value in saved.items()} | self.amendments.metrics

    @cached_property
    def health(self) -> Health | None:
        """None if the release that wrote it recorded none."""
        return self.manifest.health if self.manifest else None

    @property
    def slim(self) -> list[str] | None:
        """The only items that it still has, if it has been slimmed."""
        return self.manifest.slim if self.manifest else None

    @property
    def url(self) -> str:
        return self.storage.url(self.name)

    def open(self) -> StoredCheckpoint:
        assert self.manifest is not None
        return StoredCheckpoint(self.storage, self.name, self.manifest)

    def record(self) -> Checkpoint:
        assert self.manifest is not None
        return Checkpoint(
            step=self.step,
            path=self.url,
            metrics=dict(self.metrics),
            format=self.manifest.format,
            world_size=self.manifest.world_size,
            size_bytes=self.size_bytes,
            created=self.manifest.created,
            pinned=self.amendments.pinned,
        )

    @cached_property
    def packed_record(self) -> bytes:
        return msgspec.msgpack.encode(self.record())

    def require_readable(self) -> None:
        if self.condition is Condition.NEWER:
            raise NewerFormatError(self.problem)
        if self.condition is Condition.PARTIAL:
            raise CheckpointPathError(self.problem)

    def damaged(self, problem: str, lacks_files: bool = False) -> Entry:
        return replace(self, condition=Condition.DAMAGED, problem=problem, lacks_files=lacks_files)

    def abandoned(self, newest_sequence: int) -> bool:
        """Whether it is incomplete and no one can still finish it: overtaken, or silent for too long."""
        if self.condition is not Condition.INCOMPLETE:
            return False
        writer = self.writer
        return (
            not writer or writer.sequence <= newest_sequence or time.time() - writer.updated > writer.timeout
        )

    @property
    def is_being_written(self) -> bool:
        """By its marker's age alone: a mirror may well be filled with older commits than those it has."""
        return self.condition is Condition.INCOMPLETE and not self.abandoned(newest_sequence=-1)

    @property
    def is_empty(self) -> bool:
        """A kill can leave a directory so, and so can a purge of a checkpoint."""
        return self.condition is Condition.INCOMPLETE and not self.markers

    def detail(self) -> str:
        """Why it is not a checkpoint that can be used."""
        if self.condition is not Condition.INCOMPLETE:
            return self.problem
        if (writer := self.writer) is None or not self.is_being_written:
            return "left by a save or a removal that did not finish."
        age = describe_age(writer.updated)
        return f"being written by process {writer.pid} on {writer.host}, active {age} ago."


def step_of(name: str) -> int | None:
    """The step in a directory's name, if it is named like ours."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def second_looks() -> Iterator[bool]:
    """Pause before each further look at files that another node wrote and this one does not see yet."""
    for attempt in range(retry.ATTEMPTS_IF_UNSEEN - 1):
        time.sleep(retry.FIRST_WAIT * 2**attempt)
        yield True


def held_from(names: Iterable[str]) -> float:
    """The sequence number from which watchers hold a root's checkpoints, given the names of its files."""
    holds = filter(None, map(HOLD.fullmatch, names))
    return min((int(hold["sequence"]) for hold in holds if is_live(hold)), default=math.inf)


def markers_in(names: Iterable[str]) -> list[str]:
    return [name for name in names if _MARKER.fullmatch(name)]


def examine(storage: Storage, name: str) -> Entry:
    """The condition of a directory in a root; with the name "", of the storage's own directory."""
    entry = _examine(storage, name, files := storage.walk(name))
    # A listing is no snapshot: beside a job that commits or prunes, a sound directory can look damaged.
    if entry.condition is Condition.DAMAGED:
        entry = _examine(storage, name, files := storage.walk(name))
    if entry.condition in (Condition.COMMITTED, Condition.DAMAGED) and any(map(AMENDMENT.fullmatch, files)):
        return replace(entry, amendments=read_amendments(storage, name, files, entry.save_id or None))
    return entry


def _examine(storage: Storage, name: str, files: dict[str, FileInfo]) -> Entry:
    size = sum(file.size for file in files.values())
    entry = Entry(storage, name, step_of(name) or 0, Condition.INCOMPLETE, None, "", size, markers_in(files))
    url = storage.url(path := join(name, MANIFEST))
    try:
        if MANIFEST not in files:
            raise MissingFileError
        check_size(files[MANIFEST].size, url)
        manifest = read_manifest(storage.read(path, LARGEST_MANIFEST + 1), url)
    except NewerFormatError as error:
        return replace(entry, condition=Condition.NEWER, problem=str(error))
    except (MissingFileError, CorruptCheckpointError) as error:
        # Where there is no rename, a kill can leave half a manifest beside the marker.
        if entry.markers or _holds_nothing(storage, name, files):
            return replace(entry, writer=_writer(entry, files))
        missing = isinstance(error, MissingFileError)
        return entry.damaged(f"{url} is missing." if missing else str(error), lacks_files=missing)
    if name and manifest.step != entry.step:
        return entry.damaged(f"{url} is that of step {manifest.step}; was the directory renamed?")
    size = files[MANIFEST].size + sum(file.size for file in manifest.files)
    entry = replace(
        entry, step=manifest.step, condition=Condition.COMMITTED, manifest=manifest, size_bytes=size
    )
    if (
        manifest.on_disks
        and not storage.spans_disks
        and any(each.path not in files for each in manifest.files)
    ):
        return replace(entry, condition=Condition.PARTIAL, problem=manifest.on_disks.refusal(entry.url))
    problem = first_mismatch(storage, name, manifest, files)
    return entry.damaged(problem, lacks_files=True) if problem else entry


def only_litter(paths: Iterable[str]) -> bool:
    """Whether all are removed files that a reader has open, temporaries, or amendments that came too late."""
    return all(
        is_held_open(path) or path.startswith(TEMPORARY_PREFIX) or AMENDMENT.fullmatch(path) for path in paths
    )


def _holds_nothing(storage: Storage, name: str, files: dict[str, FileInfo]) -> bool:
    """Our marker comes before any folder and goes after the last, so bare folders are what a purge leaves."""
    if not only_litter(files):
        return False
    if not storage.has_directories or any(map(is_held_open, files)):
        return True
    folders, names = storage.listing(name)
    return bool(markers_in(names)) or (not folders and only_litter(names))  # a writer may have come since


def _examine_file(storage: Storage, name: str) -> Entry:
    """Something with a step's name that is no directory."""
    entry = Entry(storage, name, step_of(name) or 0, Condition.DAMAGED)
    try:
        storage.read(name, 1)
    except MissingFileError:
        return replace(entry, problem=f"{entry.url} is a link that leads nowhere.")
    return replace(entry, problem=f"{entry.url} is a file, not a checkpoint's directory.", is_file=True)


def first_mismatch(storage: Storage, name: str, manifest: Manifest, files: dict[str, FileInfo]) -> str | None:
    for listed in manifest.files:
        found = files.get(listed.path)
        if found is None or found.size != listed.size:
            url = storage.url(join(name, printable(listed.path)))
            return (
                f"{url} is missing." if found is None else f"{url} has {found.size} bytes, not {listed.size}."
            )
    return None


def _writer(entry: Entry, files: dict[str, FileInfo]) -> Marker | None:
    writers = []
    for name in entry.markers:
        if not name.startswith("in-progress"):
            continue
        path = join(entry.name, name)
        try:
            writers.append(parse(entry.storage.read(path, 4096), Marker, path))
        except (MissingFileError, CorruptCheckpointError):  # cut short by a kill, or being written
            writers.append(Marker("unknown", 0, UNKNOWN_SEQUENCE, 600, files[name].modified or 0))
    return max(writers, key=lambda writer: writer.updated, default=None)


class Catalog:
    """A root's entries by name. A directory is written once, so a refresh reads only what is new."""

    def __init__(self, storage: Storage, failed_checksums: dict[str, str] | None = None) -> None:
        self.storage = storage
        self.entries: dict[str, Entry] = {}
        self.files: list[str] = []
        self.held_from = math.inf
        self.version = 0
        """Rises with every change of `entries`."""
        self._unsettled: set[str] = set()
        self._listing = Listing([], [])
        self._listed: set[str] = set()
        """The names in `_listing`, which is the last one."""
        self._doubtful: set[str] = set()
        """The only names on which that and `entries` may disagree."""
        self._numbered: set[str] = set()
        """The names like step-00000100.1."""
        self._not_directories: set[str] = set()
        self._vanished: set[str] = set()
        """Checkpoints that something else took away, and may put back."""
        self.removals: dict[str, int] = {}
        """How often we have tried to clear each name that is still there. The latest try comes last."""
        self.failed_checksums = {} if failed_checksums is None else failed_checksums
        """What was wrong, by directory and save id."""

    def refresh(self, ignore: str = "") -> None:
        listing = self.storage.listing()
        amended = self._newly_amended(listing.files)
        if listing != self._listing:
            listed = {*listing.directories, *listing.files}
            self._doubtful |= listed ^ self._listed
            self._listing, self._listed = listing, listed
        if not_directories := set(filter(_NAME.fullmatch, listing.files)):
            not_directories -= set(listing.directories)
        changed = amended | (not_directories ^ self._not_directories)
        self._not_directories = not_directories

        def is_there(name: str) -> bool:
            return name in self._listed and name != ignore and step_of(name) is not None

        for name in self._doubtful | {ignore}:
            if name not in self.entries:
                changed.add(name)
            elif not is_there(name):
                if self.entries[name].manifest and name not in self.removals:
                    self._vanished.add(name)
                self.forget(name)
        self.removals = {name: count for name, count in self.removals.items() if is_there(name)}
        self.recheck({*filter(is_there, changed), *filterfalse(self.is_stuck, self._unsettled)})
        self._doubtful, self.files, self.held_from = {ignore}, listing.files, held_from(listing.files)

    def refresh_amendments(self) -> None:
        """Like `refresh`, but blind to directories that have come or gone."""
        files = self.storage.listing().files
        self.recheck(self._newly_amended(files) & self.entries.keys())
        self.files, self.held_from = files, held_from(files)

    def _newly_amended(self, files: list[str]) -> set[str]:
        return {match["directory"] for match in map(NOTICE.fullmatch, set(files) - set(self.files)) if match}

    def note_removal(self, name: str) -> None:
        self.removals[name] = self.removals.pop(name, 0) + 1

    def is_stuck(self, name: str) -> bool:
        """Whether it outlasts our removals. There can be one for every save, so refreshes pass them by."""
        return self.removals.get(name, 0) >= _STUCK_AFTER

    def survey(self) -> None:
        """Refresh, taking nothing that looked wrong for granted, until a running job cannot mislead."""
        for _ in range(20):
            version = self.version
            self._unsettled |= {
                name for name, each in self.entries.items() if each.condition is not Condition.COMMITTED
            }
            self.refresh()
            # What looked incomplete may have been committed, and pruned again, since the listing.
            if self.version == version and (
                not self._unsettled or self.entries.keys() == _step_names(self.storage.listing())
            ):
                return

    def recheck(self, names: Iterable[str]) -> None:
        def look(name: str, _: object) -> Entry:
            return (_examine_file if name in self._not_directories else examine)(self.storage, name)

        for entry in in_parallel(look, list(names), 4 * self.storage.parallel_files):
            self.put(entry)

    def judged(self, entry: Entry) -> Entry:
        """The entry, as damaged if it has failed a checksum."""
        problem = self.failed_checksums.get(f"{entry.name}/{entry.save_id}/{entry.slim}")
        return entry.damaged(problem) if problem and entry.condition is Condition.COMMITTED else entry

    def put(self, entry: Entry) -> None:
        entry = self.judged(entry)
        old = self.entries.get(entry.name)
        if old is None or _state(old) != _state(entry):
            self.version += 1
        self.entries[entry.name] = entry
        self._doubtful.add(entry.name)
        if "." in entry.name:
            self._numbered.add(entry.name)
        unsettled = entry.condition is Condition.INCOMPLETE or entry.markers
        (self._unsettled.add if unsettled else self._unsettled.discard)(entry.name)

    def forget(self, name: str) -> None:
        self.version += self.entries.pop(name, None) is not None
        self._doubtful.add(name)
        self._numbered.discard(name)
        self._unsettled.discard(name)

    def mark_damaged(self, entry: Entry, problem: str) -> None:
        """Remember damage that a listing does not show."""
        self.failed_checksums[f"{entry.name}/{entry.save_id}/{entry.slim}"] = problem
        self.put(entry.damaged(problem))

    def unsettled(self) -> list[Entry]:
        """The entries that are incomplete, or still hold a marker."""
        return [self.entries[name] for name in self._unsettled]

    def free_name(self, step: int) -> str:
        """The name for a new directory: one past every other of its step."""
        plain = f"step-{step:08d}"
        names = (*self.entries.keys() & {plain}, *self._numbered, *self._vanished)
        taken = [name for name in names if name.startswith(plain) and step_of(name) == step]
        if not taken:
            return plain
        return f"{plain}.{1 + max(int(name.partition('.')[2] or 0) for name in taken)}"


def _state(entry: Entry) -> object:
    return entry.condition, entry.save_id, entry.amendments, entry.slim


def _step_names(listing: Listing) -> set[str]:
    return set(filter(_NAME.fullmatch, [*listing.directories, *listing.files]))
