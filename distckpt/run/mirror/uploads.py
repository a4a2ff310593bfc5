"""Sharing out a copy to the mirror, so that every rank uploads the files that it wrote.

What another rank cannot do, perhaps because only rank 0 can reach the mirror, falls back to rank 0.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress

import msgspec
from msgspec.msgpack import decode, encode

from distckpt.comm.agents import Dispatcher, NoAnswer
from distckpt.errors import (
    CheckpointError,
    Code,
    CorruptCheckpointError,
    Failure,
    RankTimeoutError,
    StorageError,
)
from distckpt.format.manifest import MANIFEST, join, part_name
from distckpt.format.stored import Source, StoredCheckpoint
from distckpt.process.bounded import StalledError
from distckpt.run.catalog import markers_in
from distckpt.run.commit import Draft
from distckpt.run.disks.union import Disks
from distckpt.run.transfers import FileSet, Progress, Shares, copy_files, verify_files, writer_of
from distckpt.storage import Storage

logger = logging.getLogger("distckpt")

_DONE, _UNSEEN, _STALLED = b"done", b"unseen", b"stalled"


class UploaderLost(StorageError):
    """A rank fell silent, and may still write to the directory. The copy has to start again in another."""


class _Upload(msgspec.Struct, frozen=True, array_like=True):
    files: FileSet
    directory: str
    marker: str


def upload(files: FileSet, source: Source, mirror: Storage, directory: str, progress: Progress) -> None:
    """Verified at both ends. `CorruptCheckpointError` means that the source is damaged."""
    copy_files(original := files.open(source), files.wanted, mirror, directory, progress)
    try:
        verify_files(files.open(mirror, directory), files.wanted, original, progress)
    except CorruptCheckpointError as error:
        raise StorageError(f"what was written did not read back the same: {error}") from error


def upload_for_rank_0(root: Storage, mirror: Storage, message: bytes, progress: Progress) -> bytes:
    job = decode(message, type=_Upload)
    if job.marker not in mirror.listing(job.directory).files:
        return _UNSEEN
    try:
        upload(job.files, root.reporting_to(progress), mirror.reporting_to(progress), job.directory, progress)
    except StalledError:
        return _STALLED
    finally:
        with suppress(StorageError):  # files that arrive behind a sweep would look like a damaged checkpoint
            present = mirror.listing(job.directory).files
            if MANIFEST not in present and not markers_in(present):
                mirror.remove([join(job.directory, path) for path in job.files.wanted])
    return _DONE


class Uploaders:
    """On rank 0."""

    def __init__(self, dispatcher: Dispatcher, ranks: int) -> None:
        self.dispatcher, self._ranks = dispatcher, ranks
        self._lost: set[int] = set()
        """Ranks that are not asked again."""
        self._proven: set[int] = set()
        self._has_warned = False

    def share_out(
        self, source: StoredCheckpoint, shares: Shares, draft: Draft, progress: Progress
    ) -> Collection[str]:
        """Have the ranks, this one included, upload the checkpoint. Returns the files that none could."""
        untried = self._places(source)
        left: list[str] = []
        while untried:
            tasks = self._assign(source, untried)
            left += untried.keys() - {path for paths in tasks.values() for path in paths}
            failed = self._run(
                source, {rank: shares.select(each) for rank, each in tasks.items()}, draft, progress
            )
            untried = {
                path: [ranks for ranks in untried[path] if rank not in ranks]
                for rank in failed
                for path in tasks[rank]
            }
        return left

    def _places(self, source: StoredCheckpoint) -> dict[str, list[Collection[int]]]:
        """For each file, the ranks of each disk that has it, along with its checksums."""
        if not isinstance(disks := source.source, Disks):
            return {path: [range(self._ranks)] for path in source.files}
        holders = disks.copies(source.directory, source.manifest).holders
        return {
            path: [
                disks.placement.disks[disk]
                for disk in holders[path]
                if file.checksum or disk in holders.get(part_name(writer_of(path), source.save_id), ())
            ]
            for path, file in source.files.items()
        }

    def _assign(
        self, source: StoredCheckpoint, places: dict[str, list[Collection[int]]]
    ) -> dict[int, list[str]]:
        tasks: dict[int, list[str]] = defaultdict(list)
        load: Counter[int] = Counter()
        for path in sorted(places, key=lambda path: -source.files[path].size):
            rank: int | None = writer_of(path)
            is_own = source.manifest.format == "sharded" and any(rank in ranks for ranks in places[path])
            if not is_own or rank in self._lost:
                able = (each for ranks in places[path] for each in ranks if each not in self._lost)
                rank = min(able, key=load.__getitem__, default=None)
            if rank is not None:
                tasks[rank].append(path)
                load[rank] += source.files[path].size
        return tasks

    def _run(
        self, source: StoredCheckpoint, tasks: dict[int, FileSet], draft: Draft, progress: Progress
    ) -> list[int]:
        """The ranks that failed. No rank is still at work when it returns or raises, unless it is lost."""
        errors: list[CheckpointError] = []

        def own() -> None:
            try:
                if 0 in tasks:
                    upload(tasks[0], source.source, draft.storage, draft.name, progress)
            except CheckpointError as error:
                errors.append(error)

        requests = {
            rank: encode(_Upload(files, draft.name, draft.marker)) for rank, files in tasks.items() if rank
        }
        try:
            answers = self.dispatcher.ask(requests, progress, own)
        except RankTimeoutError as error:  # the store has gone, and with it every rank
            answers = dict.fromkeys(requests, NoAnswer(Failure.of(error), True))
        silent = {rank: each.may_go_on for rank, each in answers.items() if isinstance(each, NoAnswer)}
        self._lost |= silent.keys()
        if any(silent.values()) or _STALLED in answers.values():
            self._lost |= {rank for rank, each in answers.items() if each == _STALLED}
            raise UploaderLost(f"the upload to {draft.storage.url(draft.name)} was not finished.")
        if errors and not isinstance(errors[0], CorruptCheckpointError):
            raise errors[0]
        for rank, each in answers.items():
            if each == _DONE:
                self._proven.add(rank)
            elif isinstance(each, Failure):
                self._note(rank, each)
        return [0] * len(errors) + [rank for rank, each in answers.items() if each != _DONE]

    def _note(self, rank: int, failure: Failure) -> None:
        """One that has never reached the mirror probably cannot, and each try would hold up a copy."""
        if failure.code is not Code.DAMAGED and rank not in self._proven:
            self._lost.add(rank)
        if not self._has_warned:
            self._has_warned = True
            logger.warning("rank %d could not upload its share, so another does: %s", rank, failure.cause)
