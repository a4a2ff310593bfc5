"""The save pipeline. `collect` needs the live objects; `store` does the rest, perhaps in the background.

Each `ranks.together` is one exchange between the ranks: what fails in it on one is raised on all.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from functools import partial
from typing import Any

import msgspec

from distckpt.checkpoint import Checkpoint, describe_size
from distckpt.comm.agents import Dispatcher
from distckpt.comm.ranks import Ranks, each_item, outcome_on_failure
from distckpt.errors import CheckpointError, Failure, Outcome, RankTimeoutError, Result, StorageError
from distckpt.format.index import Index
from distckpt.format.manifest import FileEntry, as_numbers, mean_over_ranks
from distckpt.format.snapshot import ItemSnapshot, Shards
from distckpt.format.stored import StoredCheckpoint
from distckpt.format.weights import same_weights, trained
from distckpt.format.writer import CheckpointWriter
from distckpt.process.bounded import StalledError
from distckpt.process.terminal import ProgressLine
from distckpt.run.catalog import Entry
from distckpt.run.coordinator import Coordinator, Run
from distckpt.run.stages import Announcement, Destination, Written
from distckpt.saving import replicas
from distckpt.saving.copying import copy_to_peers, restore_copies
from distckpt.saving.gathering import gathering
from distckpt.saving.ownership import Key, Ownership, WriteAssignment
from distckpt.saving.plan import (
    Contents,
    Plan,
    Share,
    compare,
    holdings_of,
    live_tensors,
    make_plan,
    share_of,
    values_of,
)
from distckpt.saving.staging import Stage
from distckpt.state.adapter import Adapter
from distckpt.state.registry import in_order
from distckpt.state.shards import synchronize

logger = logging.getLogger("distckpt")

_Offer = tuple[dict[str, float], str | None, replicas.Evidence]
"""A rank's metrics; and if its plan still fits its state, the plan's id and its replicas' fingerprints."""

_Agreed = tuple[dict[str, float], list[Key] | None]
"""The mean of each metric; and if all ranks can go on with one plan, the replicas that differ."""


@dataclass(frozen=True)
class SaveRequest:
    step: int
    metrics: Mapping[str, Any] | None
    adapters: Callable[[], Mapping[str, Adapter]]
    reuse_unchanged: bool = False
    notes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """To add to those of the items, by name."""


@dataclass(frozen=True)
class Collected:
    """One rank's part of a save. After a copy to the stage, it no longer reads live memory."""

    step: int
    reuse_unchanged: bool
    started: float
    in_background: bool
    announced: Announcement
    not_saved: Outcome
    metrics: dict[str, float]
    plan: Plan
    share: Share

    def record(self, world_size: int) -> Checkpoint:
        """What is known of the checkpoint before it has committed."""
        return Checkpoint(
            step=self.step,
            path=self.announced.path,
            metrics=dict(self.metrics),
            format=self.plan.format,
            world_size=world_size,
            size_bytes=0,
            created=datetime.now(timezone.utc),
            committed=False,
        )


@dataclass(frozen=True)
class _Assigned:
    tensors: dict[str, Shards]
    """What this rank writes, or sends to rank 0 for a full checkpoint."""
    destination: Destination
    not_saved: Outcome
    contents: Contents | None
    """On rank 0."""


class _Files(msgspec.Struct, frozen=True, array_like=True):
    """What one rank has written."""

    entries: list[FileEntry]
    with_nan: set[str]
    reused: int
    """The bytes among them that it has linked or copied."""


class Saved(msgspec.Struct, frozen=True, array_like=True):
    checkpoint: Checkpoint
    records: bytes
    """The run's checkpoints afterwards; see `Coordinator.records`."""
    seconds: float
    bytes_written: int


def collect(
    ranks: Ranks, run: Run, request: SaveRequest, plan: Plan | None, stage: Stage | None
) -> Collected:
    """Opens the meeting. `plan` is the last save's, which stands until some rank's layout changes."""
    started = time.perf_counter()
    announced, order = ranks.on_leader(
        "checking the step",
        lambda: (
            run.coordinator.announce(request.step, look=stage is None),
            _names(request) if ranks.size > 1 else None,
        ),
        tuple[Announcement, list[str] | None],
    )
    not_saved = Outcome(Result.NOT_SAVED, request.step, announced.intact)
    with ranks.together("collecting state", not_saved):
        metrics, snapshot = _capture(request, order)
        holdings, values = holdings_of(snapshot), values_of(snapshot)
        offer: _Offer = metrics, None, {}
        if plan and plan.holdings == holdings:
            offer = metrics, plan.id, replicas.evidence_of(snapshot, plan, ranks.progress)
        metrics, differing = ranks.decide(offer, _Offer, partial(_agree, plan), _Agreed)
    if plan is None or differing is None:
        with ranks.together("planning", not_saved):
            plan = make_plan(ranks, holdings, run.format, announced.save_id, plan)
        differing = replicas.check(ranks, snapshot, plan, not_saved)
    share = share_of(snapshot, values, plan, differing)
    if stage is not None:
        with ranks.together("copying state", not_saved):
            share.copies.extend(stage.copy(share.tensors()))
    return Collected(
        request.step,
        request.reuse_unchanged,
        started,
        stage is not None,
        announced,
        not_saved,
        metrics,
        plan,
        share,
    )


def store(ranks: Ranks, run: Run, save: Collected) -> Saved:
    with _undone_on_failure(run):
        assigned = _assign(ranks, run, save)
        with _unless_swept(ranks, run, assigned.not_saved):
            files = _write(ranks, run, save, assigned)
            if run.placement:
                name, save_id = assigned.destination.name, save.announced.save_id
                copy_to_peers(ranks, run, name, save_id, files.entries, assigned.not_saved)
            entry, reused = _commit(ranks, run, save, files, assigned)
    with ranks.together("pruning", is_saved := Outcome(Result.SAVED, save.step)):
        ranks.gather(None, None)
        saved = _prune(run.coordinator, entry, save.started, reused) if entry else None
        saved = ranks.broadcast(saved, Saved)
    if run.placement:
        restore_copies(ranks, run, is_saved)
    return saved


def why_busy(adapters: Mapping[str, Adapter]) -> str | None:
    reasons = ((name, adapter.busy()) for name, adapter in adapters.items())
    return next((f"{name!r} cannot be saved now: {reason}" for name, reason in reasons if reason), None)


def _names(request: SaveRequest) -> list[str]:
    with suppress(Exception):  # it is raised again when the state is collected
        return list(request.adapters())
    return []


def _capture(
    request: SaveRequest, order: list[str] | None
) -> tuple[dict[str, float], dict[str, ItemSnapshot]]:
    """The metrics, and views of memory that is all there and that no stream is still writing to."""

    def items() -> dict[str, ItemSnapshot]:
        adapters = request.adapters() if order is None else in_order(request.adapters(), order)
        if reason := why_busy(adapters):
            raise CheckpointError(reason)
        return each_item("collecting", adapters, lambda _, adapter: adapter.capture())

    try:
        metrics = as_numbers(request.metrics)
    except Exception:
        with suppress(Exception):
            items()  # the other ranks' adapters may be waiting in a collective
        raise
    snapshot = items()
    for name in snapshot.keys() & request.notes.keys():
        snapshot[name].notes.update(request.notes[name])
    synchronize(live_tensors(snapshot))
    return metrics, snapshot


def _agree(plan: Plan | None, offers: list[_Offer]) -> _Agreed:
    means = mean_over_ranks([metrics for metrics, _, _ in offers])
    if plan is None or any(plan_id != plan.id for _, plan_id, _ in offers):
        return means, None
    return means, replicas.differing(plan, [evidence for _, _, evidence in offers])


def _assign(ranks: Ranks, run: Run, save: Collected) -> _Assigned:
    """Compare what may differ between ranks, give every piece a writer, and create the directory."""
    with ranks.together("comparing state", save.not_saved):
        save.share.adopt_copies()
        contents = compare(ranks, save.share, save.plan)
        if contents and contents.ownership.added_bytes:
            replicas.warn_once(contents.ownership, save.plan, save.step)
        created = _create(run.coordinator, save, contents.ownership) if contents else None
        everyones = contents.assignments if contents else []
        mine, destination = ranks.scatter(everyones, list[WriteAssignment], created, Destination)
    not_saved = replace(save.not_saved, size=destination.size, intact=destination.intact)
    return _Assigned(save.share.assigned(mine), destination, not_saved, contents)


def _create(coordinator: Coordinator, save: Collected, ownership: Ownership) -> Destination:
    size = ownership.size_bytes
    folders = {where.partition(":")[0] for where, _, _ in ownership.stored()}
    return coordinator.begin(save.step, save.announced.save_id, folders, size, save.reuse_unchanged)


def _write(ranks: Ranks, run: Run, save: Collected, assigned: _Assigned) -> _Files:
    contents, destination = assigned.contents, assigned.destination
    previous = StoredCheckpoint(run.root, *destination.previous) if destination.previous else None
    save_id = save.announced.save_id
    writer = CheckpointWriter(
        run.root, destination.name, save_id, ranks.rank, ranks.progress, previous, save.in_background
    )
    source: AbstractContextManager[dict[str, Shards]] = nullcontext(assigned.tensors)
    if save.plan.format == "full":
        source = gathering(
            ranks, assigned.tensors, contents.ownership if contents else None, assigned.not_saved
        )
    line = None
    if ranks.leads and not save.in_background and sys.stderr and sys.stderr.isatty():
        own = sum(piece.data.nbytes for shards in assigned.tensors.values() for piece in shards.pieces)
        size = destination.size if save.plan.format == "full" else own
        line = ProgressLine(f"saving step {save.step}", lambda: writer.done, size)

    def on_beat() -> None:
        if ranks.leads:
            run.coordinator.keep_alive()
        if line:
            line.draw()

    try:
        with (
            line or nullcontext(),
            source as tensors,
            ranks.together("writing", assigned.not_saved, on_beat=on_beat),
        ):
            files = writer.write(tensors)
            return _Files(
                [*files, writer.write_index(contents.index)] if contents else files,
                writer.with_nan,
                sum(writer.reused),
            )
    except BaseException:
        # Rank 0 may have cleaned up long ago. It cannot commit, as this rank never reports its files.
        if not ranks.leads:
            with suppress(CheckpointError):
                writer.remove_files()
                # Folders that this rank made behind that clean-up would look like a purged checkpoint.
                if not run.root.walk(destination.name):
                    run.root.remove_directory(destination.name)
        raise


def _commit(
    ranks: Ranks, run: Run, save: Collected, files: _Files, assigned: _Assigned
) -> tuple[Entry | None, int]:
    """Rank 0 gets the new entry and its reused bytes. A rank that hears no answer cannot know the result."""
    step, entry = save.step, None
    with ranks.together("committing", assigned.not_saved):
        with outcome_on_failure(None if ranks.leads else Outcome(Result.PERHAPS_SAVED, step)):
            everyones = ranks.gather(files, _Files)
        if assigned.contents:
            written = _as_a_whole(save, assigned.contents.index, everyones, ranks.progress)
            try:
                entry = run.coordinator.commit(written)
            except StorageError as error:
                # A rename that was asked for cannot be taken back, and one of several disks may have made it.
                is_unsure = isinstance(error, StalledError) or run.placement
                with outcome_on_failure(Outcome(Result.PERHAPS_SAVED, step) if is_unsure else None):
                    raise
        with outcome_on_failure(Outcome(Result.SAVED if entry else Result.PERHAPS_SAVED, step)):
            ranks.broadcast(None, None)
    return entry, sum(each.reused for each in everyones)


def _as_a_whole(
    save: Collected, index: Index, everyones: list[_Files], progress: Callable[[], None]
) -> Written:
    with_nan = {address for each in everyones for address in each.with_nan}
    return Written(
        step=save.step,
        metrics=save.metrics,
        format=save.plan.format,
        version=index.format_version,
        files=[each.entries for each in everyones],
        nan_in=trained(index, with_nan) if with_nan else [],
        same_weights=partial(same_weights, progress=progress),
    )


def _prune(coordinator: Coordinator, entry: Entry, started: float, reused: int) -> Saved:
    removed, retention = coordinator.prune([entry]), coordinator.retention
    seconds = time.perf_counter() - started
    if logger.isEnabledFor(logging.INFO) and coordinator.has_saved(entry):
        facts = [f"{describe_size(entry.size_bytes)} in {seconds:.1f} s"]
        if retention.metric in entry.metrics:
            facts.append(f"{retention.metric}={entry.metrics[retention.metric]:.4g}")
            best = coordinator.history.timeline().best(retention, 1)
            facts += ["best" for each in best if each.save_id == entry.save_id]
        steps = [str(each.step) for each in removed if each.step != entry.step]
        gone = f"; removed step{'s' * (len(steps) > 1)} {', '.join(steps)}" if steps else ""
        logger.info("saved step %d (%s)%s", entry.step, ", ".join(facts), gone)
    return Saved(entry.record(), coordinator.records(), seconds, entry.size_bytes - reused)


@contextmanager
def _undone_on_failure(run: Run) -> Iterator[None]:
    """By rank 0. With `disk_copies`, the other ranks stay to do that on their disks, even if they close."""
    disks = run.crew.disks if isinstance(run.crew.disks, Dispatcher) else None
    with disks.busy() if disks else nullcontext():
        try:
            yield
        except BaseException as error:
            if disks and isinstance(error, RankTimeoutError):
                disks.suspect_all()
            if run.leader:
                run.leader.abort()
            raise


@contextmanager
def _unless_swept(ranks: Ranks, run: Run, not_saved: Outcome) -> Iterator[None]:
    """Another job that commits sweeps this directory away, which at first looks like a storage fault."""
    try:
        yield
    except StorageError as error:
        outcome = Failure.of(error).outcome or not_saved
        ranks.on_leader(
            "looking for another job", lambda: run.coordinator.require_intact(not_saved.step), None, outcome
        )
        raise
