"""Rank 0's changes to a Trainer's output directory. Each order of operations is safe to cut off anywhere."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timezone

from distckpt.convert.foreign.folders import TRAINER_STATE, Kind, check_folder, layout_of
from distckpt.convert.foreign.seal import (
    SEAL,
    SUPERSEDED,
    WRITING,
    Folder,
    Seal,
    State,
    checksum_of,
    examine,
    folder_name,
    survey,
    verify,
)
from distckpt.errors import CorruptCheckpointError, StepConflictError, StorageError
from distckpt.format.foreign.source import Source
from distckpt.format.manifest import FileEntry, seal, storable_metrics
from distckpt.format.reporting import Meter
from distckpt.run.catalog import markers_in
from distckpt.run.commit import VISIBLE_WITHIN_SECONDS, delete
from distckpt.run.retention import Retention
from distckpt.storage import Storage
from distckpt.storage.base import TEMPORARY_PREFIX

logger = logging.getLogger("distckpt")


def newest_good(storage: Storage, progress: Callable[[], None]) -> str | None:
    faults = []
    for folder in reversed(survey(storage, Meter(lambda *_: progress()))):
        url = folder.source.url()
        if folder.state in (State.UNFINISHED, State.DELETED):
            logger.warning("passing over %s, which is %s", url, folder.state.value)
        elif folder.state is State.SUPERSEDED:
            faults.append(f"{url}: The run went on from an earlier step, so this folder is superseded.")
        elif problems := verify(folder).problems:
            faults.append(str(problems[0]))
            logger.warning("passing over %s, which is damaged. %s", url, problems[0])
        else:
            if folder.state is State.UNSEALED:
                logger.warning("%s has no seal. Its files are whole, but not all have checksums.", url)
            return url
    if faults:
        raise CorruptCheckpointError(
            "\n".join(
                [
                    f"{storage.url()} has checkpoints, and none is good:",
                    *faults,
                    "Restore one, or to start again remove them or use another output_dir.",
                ]
            )
        )
    return None


class Output:
    """One call of `train`, which starts from the step `start`."""

    def __init__(self, storage: Storage, start: int, progress: Callable[[], None]) -> None:
        self._storage, self._progress = storage, progress
        self._meter = Meter(lambda *_: progress())
        self._reached = start
        """The folders after this step are another history's."""
        self._has_diverged = False
        folders = self._folders(State.SEALED, State.UNSEALED)
        if not start and (later := [each for each in folders if each.step]):
            raise StepConflictError(
                f"{storage.url()} already has {later[-1].name}, and this run starts from step 0. "
                "To continue, call trainer.train(resume_from_checkpoint=latest_checkpoint(output_dir)). "
                "For a new run, use another output_dir."
            )
        if unsealed := [each.name for each in folders if each.state is State.UNSEALED]:
            logger.warning("rotation leaves alone the folders that have no seal: %s", ", ".join(unsealed))

    def announce(self, step: int, is_certain: bool) -> None:
        """Mark the folder that the Trainer is about to write, so that a kill leaves no doubt about it."""
        name = folder_name(step)
        if name in self._storage.listing().directories:
            if not is_certain or step <= self._reached:
                return
            # The Trainer writes into whatever is there, and old files would pass for new ones.
            self._diverge(step)
            delete(self._storage, name)
        self._storage.write(WRITING + name, list, 0)
        self._storage.sync_directory("")

    def withdraw(self, step: int) -> None:
        """The announced save did not come."""
        with suppress(StorageError):  # the next rotation removes it
            if folder_name(step) not in self._storage.listing().directories:
                self._storage.remove([WRITING + folder_name(step)])

    def unseal_if_rewritten(self, step: int) -> None:
        """A JIT checkpoint tells no callback, and its files would count as damage under the earlier seal."""
        source = Source.of_directory(self._storage, name := folder_name(step), self._meter)
        sealed = examine(source, step).seal
        if sealed is None or TRAINER_STATE not in source.sizes:
            return
        now = FileEntry(TRAINER_STATE, source.sizes[TRAINER_STATE], checksum_of(source, TRAINER_STATE))
        if now not in sealed.files:
            self._storage.remove([f"{name}/{SEAL}"])
            self._storage.sync_directory(name)

    def files_to_seal(self, step: int, last_files: set[str], needs_optimizer: bool) -> dict[str, int]:
        """Their sizes, once the last file of each rank shows here. Refuses a hollow folder."""
        deadline = time.monotonic() + VISIBLE_WITHIN_SECONDS
        while True:
            source = Source.of_directory(self._storage, folder_name(step), self._meter)
            if last_files <= source.sizes.keys() or time.monotonic() > deadline:
                break
            self._progress()
            time.sleep(0.2)
        problems = list(map(str, check_folder(source, Kind.TRAINER, deep=False).problems))
        if needs_optimizer and not layout_of(source.sizes).has_optimizer:
            problems.append(f"{source.url()}: The optimizer's state is missing.")
        problems += [
            f"{source.url(path)}: It is missing." for path in sorted(last_files - source.sizes.keys())
        ]
        if problems:
            raise CorruptCheckpointError(
                f"{problems[0]}\nThe Trainer could not resume from {source.name}, so it was not sealed. "
                "No earlier checkpoint was removed."
            )
        return {path: size for path, size in source.sizes.items() if _belongs(path)}

    def seal(
        self,
        step: int,
        metrics: dict[str, float],
        world_size: int,
        files: list[FileEntry],
        retention: Retention,
    ) -> None:
        storage, name = self._storage, folder_name(step)
        self._diverge(step)
        # The Trainer may have written into an old folder, whose markers would condemn the new one.
        stale = [SUPERSEDED, *markers_in(storage.listing(name).files)]
        storage.remove([f"{name}/{marker}" for marker in stale])
        for folder in {"", name, *(f"{name}/{file.path}".rpartition("/")[0] for file in files)}:
            storage.sync_directory(folder)
        data = seal(
            Seal(
                step=step,
                created=datetime.now(timezone.utc),
                world_size=world_size,
                metrics=storable_metrics(metrics),
                files=sorted(files, key=lambda file: file.path),
                metric=retention.metric,
                mode=retention.mode,
            )
        )
        storage.publish(f"{name}/{SEAL}", lambda: [data], len(data))
        self._reached = step
        with suppress(StorageError):  # the seal outranks it
            storage.remove([WRITING + name])

    def rotate(self, retention: Retention, spared: Iterable[int]) -> list[str]:
        """Remove what no rule keeps, and leftovers. Only sealed folders with all their files take part."""
        removed = []
        try:
            folders = survey(self._storage, self._meter)
            sealed = [each for each in folders if each.state is State.SEALED and not each.damage.problems]
            expired = [each for each in retention.expired(sealed) if each.step not in spared]
            for folder in [*expired, *filter(_is_leftover, folders)]:
                delete(self._storage, folder.name)
                removed.append(folder.name)
            kept = {WRITING + each.name for each in folders if each.seal is None and each.name not in removed}
            markers = [name for name in self._storage.listing().files if name.startswith(WRITING)]
            self._storage.remove([name for name in markers if name not in kept])
        except StorageError as error:
            logger.warning("rotation failed; the next save tries again: %s", error)
        return removed

    def _diverge(self, step: int) -> None:
        """With its first save, a run that went back leaves the later folders behind for good."""
        if self._has_diverged:
            return
        for folder in self._folders(State.SEALED, State.UNSEALED):
            if folder.step > self._reached and folder.step != step:
                self._storage.write(f"{folder.name}/{SUPERSEDED}", list, 0)
                self._storage.sync_directory(folder.name)
                logger.warning(
                    "%s is superseded, as the run went on from step %d. It stays until you remove it or its "
                    "step is saved again.",
                    folder.source.url(),
                    self._reached,
                )
        self._has_diverged = True

    def _folders(self, *states: State) -> list[Folder]:
        return [each for each in survey(self._storage, self._meter) if each.state in states]


def _is_leftover(folder: Folder) -> bool:
    """An unfinished folder that has the Trainer's last file may be whole, and is the user's to judge."""
    unfinished = folder.state is State.UNFINISHED and TRAINER_STATE not in folder.source.sizes
    return unfinished or folder.state is State.DELETED


def _belongs(path: str) -> bool:
    try:
        FileEntry(path, 0)
    except ValueError:  # no name of the Trainer's, and none that a seal can hold
        return False
    return not (path in (SEAL, SUPERSEDED) or markers_in([path]) or path.startswith(TEMPORARY_PREFIX))
