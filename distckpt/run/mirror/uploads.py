"""Sharing out a copy to the mirror, so that every rank uploads the files that it wrote.

What another rank cannot do, perhaps because only rank 0 can reach the mirror, falls back to rank 0.
"""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress

import msgspec
from msgspec.msgpack import decode, encode

from distckpt.comm.agents import Dispatcher, NoAnswer
from distckpt.errors import (
    CheckpointError,
    CorruptCheckpointError,
    Failure,
    StorageError,
)
from distckpt.format.manifest import MANIFEST, join, part_name
from distckpt.format.stored import Source, StoredCheckpoint
from distckpt.process.bounded import StalledError
from distckpt.run.catalog import markers_in
from distckpt.run.commit import Draft
from distckpt.run.disks.union import Disks
from distckpt.run.transfers import FileSet, Progress, Shares, copy_files, damage_in, verify_files, writer_of
from distckpt.storage import Storage

logger = logging.getLogger("distckpt")

_REST_SECONDS = 60
"""For how long a rank is passed over after it has failed."""


class UploaderLost(StorageError):
    """A rank fell silent, and may still write to the directory. The copy has to start again in another."""


class _Upload(msgspec.Struct, frozen=True, array_like=True):
    files: FileSet
    directory: str
    marker: str


class _Result(msgspec.Struct, frozen=True, array_like=True):
    done: bool = False
    may_go_on: bool = False
    damaged: dict[str, str] = {}
    """What is wrong with the rank's copies, by path."""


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
        return encode(_Result())
    try:
        root = root.reporting_to(progress)
        return encode(_attempt(job.files, root, mirror.reporting_to(progress), job.directory, progress))
    except StalledError:
        return encode(_Result(may_go_on=True))
    finally:
        with suppress(StorageError):  # files that arrive behind a sweep would look like a damaged checkpoint
            present = mirror.listing(job.directory).files
            if MANIFEST not in present and not markers_in(present):
                mirror.remove([join(job.directory, path) for path in job.files.wanted])


def _attempt(files: FileSet, source: Source, mirror: Storage, directory: str, progress: Progress) -> _Result:
    try:
        upload(files, source, mirror, directory, progress)
    except CorruptCheckpointError:
        parts = {part_name(writer_of(path), files.save_id) for path in files.wanted}
        suspects = [file.path for file in files.listed if file.path in parts or file.path in files.wanted]
        return _Result(damaged=damage_in(files.open(source), suspects, progress))
    return _Result(done=True)


class Uploaders:
    """On rank 0."""

    def __init__(self, dispatcher: Dispatcher, ranks: int, timeout: float) -> None:
        self.dispatcher, self._ranks, self._timeout = dispatcher, ranks, timeout
        self._passed_over: dict[int, float] = {}
        """By rank, until when it is not asked. That is checked only between two checkpoints."""
        self._proven: set[int] = set()

    def share_out(
        self, source: StoredCheckpoint, shares: Shares, draft: Draft, progress: Progress
    ) -> Collection[str]:
        """Have the ranks, this one included, upload the checkpoint. Returns the files that none could."""
        left, untried = set(source.files), self._places(source)
        while tasks := self._assign(source, untried):
            selected = {rank: shares.select(paths) for rank, paths in tasks.items()}
            results = self._run(source, selected, draft, progress)
            left -= {path for rank, paths in tasks.items() if results[rank].done for path in paths}
            if _note_damage(source, results):
                untried = {path: places for path, places in self._places(source).items() if path in left}
                continue
            untried = {
                path: [ranks for ranks in untried[path] if rank not in ranks]
                for rank, paths in tasks.items()
                for path in left.intersection(paths)
            }
        self._passed_over = {rank: end for rank, end in self._passed_over.items() if time.monotonic() < end}
        return sorted(left)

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
        away = self._passed_over
        for path in sorted(places, key=lambda path: -source.files[path].size):
            rank: int | None = writer_of(path)
            is_own = source.manifest.format == "sharded" and any(rank in ranks for ranks in places[path])
            if not is_own or rank in away:
                able = (each for ranks in places[path] for each in ranks if each not in away)
                rank = min(able, key=load.__getitem__, default=None)
            if rank is not None:
                tasks[rank].append(path)
                load[rank] += source.files[path].size
        return tasks

    def _run(
        self, source: StoredCheckpoint, tasks: dict[int, FileSet], draft: Draft, progress: Progress
    ) -> dict[int, _Result]:
        """No rank is still at work when it returns or raises, unless it raises `UploaderLost`."""
        results: dict[int, _Result] = {}
        errors: list[CheckpointError] = []

        def own() -> None:
            place = source.source.own() if isinstance(source.source, Disks) else source.source
            try:
                if 0 in tasks:
                    results[0] = _attempt(tasks[0], place, draft.storage, draft.name, progress)
            except CheckpointError as error:
                errors.append(error)

        requests = {
            rank: encode(_Upload(files, draft.name, draft.marker)) for rank, files in tasks.items() if rank
        }
        answers = self.dispatcher.ask(requests, progress, own)
        results |= {rank: self._result(rank, each, is_outage=bool(errors)) for rank, each in answers.items()}
        if any(each.may_go_on for each in results.values()):
            raise UploaderLost(f"the upload to {draft.storage.url(draft.name)} was not finished.")
        if errors:
            raise errors[0]
        return results

    def _result(self, rank: int, answer: bytes | Failure | NoAnswer, is_outage: bool) -> _Result:
        """A rank that has never reached the mirror probably cannot, and each try would hold up a copy."""
        rest = time.monotonic() + min(self._timeout, _REST_SECONDS)
        if isinstance(answer, Failure):
            if is_outage:
                return _Result()
            result, problem, rest = _Result(), answer.cause, rest if rank in self._proven else math.inf
        elif isinstance(answer, NoAnswer):
            result, problem = _Result(may_go_on=answer.may_go_on), answer.failure.summary()
        elif (result := decode(answer, type=_Result)).may_go_on:
            problem = "its storage made no progress."
        else:
            self._proven |= {rank} if result.done else set()
            return result
        self._passed_over[rank] = rest
        logger.warning("rank %d could not upload its share, so another does: %s", rank, problem)
        return result


def _note_damage(source: StoredCheckpoint, results: dict[int, _Result]) -> bool:
    """Whether some copy on the nodes' disks has been found damaged."""
    if not isinstance(disks := source.source, Disks):
        return False
    for rank, result in results.items():
        for path, problem in result.damaged.items():
            disks.note_damage(rank, source.directory, path, problem)
    return any(each.damaged for each in results.values())
