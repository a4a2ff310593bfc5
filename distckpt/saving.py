"""The save pipeline: collect, plan, write, commit, prune."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial
from typing import Any

import msgspec

from distckpt.catalog.directory import Draft
from distckpt.catalog.entries import Entry
from distckpt.checkpoint import Checkpoint, describe_size
from distckpt.errors import CheckpointError, RankTimeoutError, StorageError
from distckpt.format import inventory
from distckpt.format.inventory import Tensors
from distckpt.format.manifest import FileEntry, Manifest
from distckpt.format.memory import synchronize
from distckpt.format.planners import Pieces
from distckpt.format.snapshot import ItemSnapshot, Piece
from distckpt.format.staging import Stage
from distckpt.format.stored import StoredCheckpoint
from distckpt.format.writer import CheckpointWriter
from distckpt.history import History, new_save_id
from distckpt.metrics import as_numbers, mean_over_ranks
from distckpt.runtime.failure import CHECKING_ARGUMENTS
from distckpt.runtime.ranks import Ranks, each_item
from distckpt.state.adapter import Adapter
from distckpt.storage import Storage
from distckpt.transfer.gathering import Gathering
from distckpt.transfer.planning import Planner
from distckpt.transfer.progress import reporting

logger = logging.getLogger("distckpt")


class Saved(msgspec.Struct, array_like=True):
    checkpoint: Checkpoint
    view: bytes
    """The run's checkpoints afterwards; see `History.view`."""


class _Announcement(msgspec.Struct, array_like=True):
    save_id: str
    path: str
    metrics: dict[str, float]
    intact: int | None
    """The newest step before this save."""


class _Destination(msgspec.Struct, array_like=True):
    name: str
    previous: tuple[str, Manifest] | None


@dataclass
class Job:
    """One save on one rank, from the moment its state is collected."""

    step: int
    announced: _Announcement
    started: float
    owned: dict[str, Pieces] = field(default_factory=dict)
    compared: Tensors = field(default_factory=dict)
    values: dict[str, bytes] = field(default_factory=dict)
    size: int = 0
    draft: Draft | None = None
    reported: bool = False
    committed: bool = False

    def piece_lists(self) -> list[list[Piece]]:
        compared = [shards.pieces for flat in self.compared.values() for shards in flat.values()]
        return [each.pieces for each in self.owned.values()] + compared


class Saver:
    def __init__(self, storage: Storage, history: History | None, planner: Planner, reuse: bool) -> None:
        """`history` is rank 0's."""
        self._storage, self._history, self._planner, self._reuse = storage, history, planner, reuse

    def collect(
        self,
        ranks: Ranks,
        step: int,
        metrics: Mapping[str, Any] | None,
        adapters: Callable[[], dict[str, Adapter]],
        stage: Stage | None,
    ) -> Job:
        """All that needs the live objects. With a stage, the job no longer refers to their memory."""
        started = time.perf_counter()
        announced = ranks.decide(
            CHECKING_ARGUMENTS,
            lambda: as_numbers(metrics),
            lambda offers: self._announce(step, mean_over_ranks(offers)),
            (dict[str, float], _Announcement),
        )
        job = Job(step, announced, started)
        with _explained(job):
            with ranks.together("collecting state"):
                snapshot = _capture(adapters())
                job.values = inventory.values(snapshot)
                if not stage:
                    every = (shards for item in snapshot.values() for shards in item.tensors.values())
                    synchronize(piece.data for shards in every for piece in shards.pieces)
            job.owned, job.compared = self._planner.share_out(ranks, snapshot)
            if stage:
                with ranks.together("copying state"):
                    stage.copy(job.piece_lists())
        return job

    def store(self, ranks: Ranks, job: Job) -> Saved:
        """The rest, which may run in the background."""
        with _explained(job), self._cleaning_up(ranks, job):
            agreed, job.size = self._planner.compare(ranks, job.compared, job.values)
            job.owned |= agreed
            destination = ranks.on_leader(
                "creating the directory", lambda: self._open(ranks, job), _Destination
            )
            with _unless_swept(ranks, job):
                files = self._write(ranks, job, destination)
                job.reported = True
                ranks.decide("committing", lambda: files, partial(self._commit, job), (list[FileEntry], None))
            job.committed = True
            return ranks.on_leader("pruning", lambda: self._conclude(job), Saved)

    def uncommitted(self, job: Job, world_size: int) -> Checkpoint:
        return Checkpoint(
            step=job.step,
            path=job.announced.path,
            metrics=dict(job.announced.metrics),
            format=self._planner.format,
            world_size=world_size,
            size_bytes=0,
            created=datetime.now(timezone.utc),
            committed=False,
        )

    def _write(self, ranks: Ranks, job: Job, destination: _Destination) -> list[FileEntry]:
        previous = StoredCheckpoint(self._storage, *destination.previous) if destination.previous else None
        writer = CheckpointWriter(
            self._storage, destination.name, job.announced.save_id, ranks.rank, ranks.progress, previous
        )
        gathering = Gathering(ranks, job.owned) if self._planner.format == "full" else None
        try:
            with gathering.serving() if gathering else nullcontext(), ranks.together("writing"):
                mine = job.owned
                if gathering:
                    mine = gathering.whole(self._planner.placement) if ranks.leads else {}
                files = writer.write(mine)
                if ranks.leads:
                    files.append(writer.write_index(self._planner.index))
        except BaseException:
            # Rank 0 may have cleaned up long ago. It cannot commit, as this rank never reports its files.
            if not ranks.leads:
                with suppress(CheckpointError):
                    self._storage.remove(writer.started)
            raise
        return files

    @contextmanager
    def _cleaning_up(self, ranks: Ranks, job: Job) -> Iterator[None]:
        try:
            with reporting(ranks, [self._storage]):
                yield
        except BaseException:
            if job.draft is not None:
                self.history.abort(job.draft)
            raise
        finally:
            ranks.on_beat = lambda: None

    # What follows runs on rank 0.

    @property
    def history(self) -> History:
        assert self._history is not None
        return self._history

    def _announce(self, step: int, metrics: dict[str, float]) -> _Announcement:
        history = self.history
        history.check_step(step)
        live = history.timeline().live
        metric = history.retention.metric
        if metric and metrics and metric not in metrics and not any(metric in each.metrics for each in live):
            logger.warning(
                "metric=%r, but step %d has only %s, and no checkpoint has it: "
                "none counts as best, or is kept as such.",
                metric,
                step,
                ", ".join(map(repr, metrics)),
            )
        path = self._storage.url(history.catalog.free_name(step))
        return _Announcement(new_save_id(), path, metrics, live[-1].step if live else None)

    def _open(self, ranks: Ranks, job: Job) -> _Destination:
        previous = self.history.previous if self._reuse else None
        job.draft = self.history.begin(job.step, 0 if previous else job.size, job.announced.save_id)
        job.draft.create({where.partition(":")[0] for where, _, _ in self._planner.placement.stored()})
        ranks.on_beat = job.draft.touch
        return _Destination(
            job.draft.name, (previous.name, previous.manifest) if previous and previous.manifest else None
        )

    def _commit(self, job: Job, files: list[list[FileEntry]]) -> None:
        assert job.draft is not None
        listed = sorted((file for each in files for file in each), key=lambda file: file.path)
        self.history.commit(
            job.draft, job.step, job.announced.metrics, self._planner.format, len(files), listed
        )

    def _conclude(self, job: Job) -> Saved:
        entry = self.history.previous
        assert entry is not None
        removed = self.history.prune(entry)
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s", self._summary(entry, time.perf_counter() - job.started, removed))
        return Saved(entry.record(), self.history.view())

    def _summary(self, entry: Entry, seconds: float, removed: list[Entry]) -> str:
        retention = self.history.retention
        facts = [f"{describe_size(entry.size_bytes)} in {seconds:.1f} s"]
        if retention.metric in entry.metrics:
            facts.append(f"{retention.metric}={entry.metrics[retention.metric]:.4g}")
            if [each.save_id for each in retention.ranked(self.history.timeline().live)[:1]] == [
                entry.save_id
            ]:
                facts.append("best")
        steps = [str(each.step) for each in removed if each.step != entry.step]
        gone = f"; removed step{'s' * (len(steps) > 1)} {', '.join(steps)}" if steps else ""
        return f"saved step {entry.step} ({', '.join(facts)}){gone}"


def why_busy(adapters: Mapping[str, Adapter]) -> str | None:
    reasons = ((name, adapter.busy()) for name, adapter in adapters.items())
    return next((f"{name!r} cannot be saved now: {reason}" for name, reason in reasons if reason), None)


def _capture(adapters: dict[str, Adapter]) -> dict[str, ItemSnapshot]:
    if reason := why_busy(adapters):
        raise CheckpointError(reason)
    return each_item("collecting", adapters, lambda _, adapter: adapter.capture())


@contextmanager
def _unless_swept(ranks: Ranks, job: Job) -> Iterator[None]:
    """Another job that commits sweeps this directory away, which at first looks like a storage fault."""
    try:
        yield
    except StorageError:
        ranks.on_leader("looking for another job", lambda: job.draft.require_intact() if job.draft else None)
        raise


@contextmanager
def _explained(job: Job) -> Iterator[None]:
    """Add to an error what is safe and what to do."""
    try:
        yield
    except CheckpointError as error:
        intact = job.announced.intact
        if job.committed:
            outcome = f"Step {job.step} was saved."
        elif job.reported and isinstance(error, RankTimeoutError):
            outcome = f"Step {job.step} may have been saved; resume() takes it if it was."
        else:
            outcome = f"Step {job.step} was not saved; " + (
                "there is no earlier checkpoint." if intact is None else f"step {intact} is intact."
            )
        if isinstance(error, StorageError) and not job.committed:
            need = f"It needs {describe_size(job.size)} ({job.size} bytes)"
            full = "no space left" in str(error).lower() or "quota" in str(error).lower()
            outcome += f" {need}: {'free that much' if full else 'mend the storage'}, then save again."
        error.args = (f"{error}\n{outcome}",)
        raise
