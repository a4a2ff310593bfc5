"""All nodes' disks as one root, on rank 0, so that commits, history and pruning work as on any storage.

A file is there if some disk has it. What rank 0 writes or removes (markers, manifests, pins) it writes or
removes on every disk before it goes on, so each disk passes through the same safe states as a whole root.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec.msgpack import decode

from distckpt.comm.agents import Dispatcher, NoAnswer
from distckpt.comm.failures import blame
from distckpt.comm.store import LARGEST_VALUE
from distckpt.errors import Code, CorruptCheckpointError, Failure, StorageError
from distckpt.format.manifest import (
    LARGEST_MANIFEST,
    MANIFEST,
    Manifest,
    NewerFormatError,
    is_intact,
    join,
    read_manifest,
)
from distckpt.process.bounded import StalledError
from distckpt.run.amendments import AMENDMENT
from distckpt.run.catalog import markers_in
from distckpt.run.disks import operations
from distckpt.run.disks.placement import Holders, Placement
from distckpt.storage import MissingFileError, Storage, StorageFullError
from distckpt.storage.base import Content, FileInfo, Listing, Reader, Span

logger = logging.getLogger("distckpt")


class Copies(NamedTuple):
    """Where a checkpoint's files lie."""

    holders: Holders
    damaged: Holders
    """The disks whose copy has the wrong size, or has failed a checksum."""


class Disks(Storage):
    spans_disks = True

    def __init__(self, own: Storage, placement: Placement, dispatcher: Dispatcher | None) -> None:
        """`own` is rank 0's disk. There is no `dispatcher` where that is the only one."""
        self._own, self.placement, self.dispatcher = own, placement, dispatcher
        self.on_progress, self.timeout = own.on_progress, own.timeout
        self.failed: set[tuple[int, str]] = set()
        """The disks and paths of copies that have failed a checksum."""
        self.uneven: set[str] = set()
        """Directories that were seen to lack a copy of something."""

    def copies(self, directory: str, manifest: Manifest) -> Copies:
        found, copies = self._walk(directory), Copies({}, {})
        for file in manifest.files:
            sizes, path = found.get(file.path, {}), join(directory, file.path)
            good = [
                at for at, info in sizes.items() if info.size == file.size and (at, path) not in self.failed
            ]
            copies.holders[file.path] = good
            if len(good) < len(sizes):
                copies.damaged[file.path] = [at for at in sizes if at not in good]
        return copies

    def own(self) -> Storage:
        """Rank 0's disk."""
        return self._own.reporting_to(self.on_progress)

    def note_damage(self, rank: int, directory: str, path: str, problem: str) -> None:
        """The copy on that rank's disk is passed over from now on, and the next save replaces it."""
        self.failed.add((self.placement.disk_of[rank], join(directory, path)))
        self.uneven.add(directory)
        logger.warning("passing over the copy on rank %d's disk: %s", rank, problem)

    def spread_documents(self, directory: str) -> None:
        """Give every disk a committed checkpoint's manifest, pins and late metrics."""
        self.make_directory(directory)
        for name in [MANIFEST, *filter(AMENDMENT.fullmatch, self._walk(directory))]:
            data = self.read(path := join(directory, name), LARGEST_MANIFEST)
            self._ask(None, operations.write, path, data, True)

    def url(self, path: str = "") -> str:
        return self._own.url(path)

    def blocking_file(self) -> str | None:
        return self._own.blocking_file()

    def exists(self) -> bool:
        return self._own.exists()

    def listing(self, path: str = "") -> Listing:
        each = self._ask(Listing, operations.listing, path).values()
        directories = [set(one.directories) for one in each]
        anywhere = set().union(*directories)
        if not path:
            self.uneven |= anywhere - set.intersection(*directories)
        return Listing(sorted(anywhere), sorted({name for one in each for name in one.files} - anywhere))

    def walk(self, path: str) -> dict[str, FileInfo]:
        """Where copies differ in size, a file has the one that the manifest gives, if some copy does."""
        found, listed = self._walk(path), {}
        sizes = {name: {info.size for info in infos.values()} for name, infos in found.items()}
        if any(len(each) > 1 for each in sizes.values()):
            self.uneven.add(path)
            with suppress(MissingFileError, CorruptCheckpointError, NewerFormatError):
                manifest = read_manifest(data := self.read(join(path, MANIFEST), LARGEST_MANIFEST), "")
                listed = {MANIFEST: len(data)} | {file.path: file.size for file in manifest.files}
        for name, infos in found.items():
            everywhere = name == MANIFEST or AMENDMENT.fullmatch(name)
            if len(infos) < (len(self.placement.disks) if everywhere else self.placement.copies):
                self.uneven.add(path)
        return {
            name: max(infos.values(), key=lambda info: (info.size == listed.get(name), info.size))
            for name, infos in found.items()
        }

    def size(self, path: str) -> int | None:
        sizes = self._ask(int | None, operations.size, path).values()
        return max((each for each in sizes if each is not None), default=None)

    def free_bytes(self) -> int | None:
        """More than this cannot fit. Less may not either, where one disk is fuller than the rest."""
        free = list(self._ask(int | None, operations.free_bytes).values())
        return None if None in free else int(sum(free)) // self.placement.copies

    def make_directory(self, path: str) -> None:
        self._ask(None, operations.make_directory, path)

    def sync_directory(self, path: str) -> None:
        self._ask(None, operations.sync_directory, path)

    def write(self, path: str, content: Content, size: int) -> None:
        self._ask(None, operations.write, path, b"".join(map(bytes, content())), False)

    def publish(self, path: str, content: Content, size: int | None = None) -> None:
        # A marker is renewed in the middle of a save's work, which must not wait for a node that has died.
        disks = [0] if markers_in([path.rpartition("/")[2]]) else None
        self._ask(None, operations.write, path, b"".join(map(bytes, content())), True, disks=disks)

    def duplicate(self, source: str, path: str) -> bool:
        return False

    def read(self, path: str, limit: int) -> bytes:
        """Of copies that differ, an intact one; and of a directory's manifests, the latest."""
        digests = self._ask(str | None, operations.digest, path, limit, one_will_do=True)
        first = {digest: disk for disk, digest in reversed(digests.items()) if digest is not None}
        if len(first) > 1 or len(digests) < len(self.placement.disks):
            self.uneven.add(path.partition("/")[0])
        found = self._ask(bytes | None, operations.read, path, limit, disks=sorted(first.values()))
        copies: list[bytes] = [data for data in found.values() if data is not None]
        if not copies:
            raise MissingFileError(f"could not read {self.url(path)}: no disk has it.")
        return max(copies, key=_standing) if len(copies) > 1 else copies[0]

    def open(self, path: str, spans: Sequence[Span]) -> AbstractContextManager[Reader]:
        """Another disk's file comes in control messages, which is slow. Loads and copies do not use this."""
        end = max((end for _, end in spans), default=0)
        for disks in ([0], None):
            for disk, size in self._ask(int | None, operations.size, path, disks=disks).items():
                if size is not None and size >= end and (disk, path) not in self.failed:
                    if disk == 0:
                        return self.own().open(path, spans)
                    return nullcontext(_RemoteReader(self, disk, path))
        raise MissingFileError(f"could not read {self.url(path)}: no disk has all of it.")

    def remove(self, paths: Sequence[str]) -> None:
        if paths:
            self._ask(None, operations.remove, list(paths))

    def remove_directory(self, path: str) -> None:
        self._ask(None, operations.remove_directory, path)

    def unlink_if_link(self, path: str) -> bool:
        return all(self._ask(bool, operations.unlink_if_link, path).values())

    def _walk(self, directory: str) -> dict[str, dict[int, FileInfo]]:
        found: dict[str, dict[int, FileInfo]] = defaultdict(dict)
        for disk, files in self._ask(dict[str, FileInfo], operations.walk, directory).items():
            for name, info in files.items():
                found[name][disk] = info
        return found

    def _ask(
        self,
        kind: Any,
        operation: Callable[..., object],
        *arguments: object,
        disks: Iterable[int] | None = None,
        one_will_do: bool = False,
    ) -> dict[int, Any]:
        """The answer of each of `disks`, or of all. It raises only once all of them have ended.

        With `one_will_do`, a disk that reports an error is left out if another has found something.
        """
        message = operations.request(operation, *arguments)
        every = self.placement.disks
        ranks = {disk: every[disk][0] for disk in (range(len(every)) if disks is None else disks)}
        answers: dict[int, bytes | Failure | NoAnswer] = {}

        def own() -> None:
            try:
                if 0 in ranks:
                    answers[0] = operations.perform(self._own, message, self.on_progress)
            except StorageError as error:
                failure = Failure.of(error)
                answers[0] = NoAnswer(failure, True) if isinstance(error, StalledError) else failure

        if self.dispatcher is None:
            own()
        else:
            requests = {rank: message for rank in ranks.values() if rank}
            answers.update(self.dispatcher.ask(requests, self.on_progress, own))
        found = {
            disk: decode(answer, type=kind)
            for disk, rank in ranks.items()
            if isinstance(answer := answers.get(rank), bytes)
        }
        _require_all(answers, but_errors=one_will_do and any(found.values()))
        return found


def _require_all(answers: Mapping[int, bytes | Failure | NoAnswer], but_errors: bool) -> None:
    silent = {rank: each.failure for rank, each in answers.items() if isinstance(each, NoAnswer)}
    if silent:
        raise blame(silent).error(StalledError)
    failures = {rank: each for rank, each in answers.items() if isinstance(each, Failure)}
    if failures and not but_errors:
        if (failure := blame(failures)).code is Code.NO_SPACE:
            raise failure.error(StorageFullError)
        raise replace(failure, code=Code.STORAGE).error()


def _standing(data: bytes) -> tuple[float, bool]:
    """A node that was away for a while may bring an older manifest under the same name."""
    try:
        manifest = read_manifest(data, "")
    except NewerFormatError:
        return float("inf"), False
    except CorruptCheckpointError:
        return -1, is_intact(data)
    return manifest.sequence, manifest.slim is not None


class _RemoteReader(NamedTuple):
    disks: Disks
    disk: int
    path: str

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for start in range(0, len(buffer), LARGEST_VALUE):
            piece = buffer[start : start + LARGEST_VALUE]
            span = offset + start, offset + start + len(piece)
            found = self.disks._ask(bytes | None, operations.read_span, self.path, *span, disks=[self.disk])
            if (data := found[self.disk]) is None:
                raise MissingFileError(f"could not read {self.disks.url(self.path)}: it has gone.")
            piece[:] = data
