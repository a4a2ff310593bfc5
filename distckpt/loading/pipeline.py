"""The load pipeline: choose, match, read, apply. Damage on any rank sends all to the next candidate."""

import gc
import sys
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec

from distckpt.checkpoint import Checkpoint
from distckpt.comm.failures import Call
from distckpt.comm.ranks import Ranks, each_item, outcome_on_failure
from distckpt.comm.spreading import from_leader
from distckpt.errors import Code, CorruptCheckpointError, Failure, Outcome, Result, StorageError
from distckpt.format.manifest import MANIFEST, Manifest, join
from distckpt.format.reader import CheckpointReader
from distckpt.format.relay import FallbackSource, PeerSource, relaying
from distckpt.format.stored import Source, StoredCheckpoint
from distckpt.loading.disks import from_disks, pass_over_damage, share_index
from distckpt.loading.guard import PartialLoadGuard
from distckpt.loading.matching import LoadRequest, Readable, conclude, match
from distckpt.loading.replicas import choose_replicas
from distckpt.loading.selection import Selection
from distckpt.loading.sharing import agree_on_access, read_once
from distckpt.process.terminal import ProgressLine
from distckpt.process.threads import collector_paused
from distckpt.run.coordinator import Run
from distckpt.run.disks.placement import Holders
from distckpt.state.adapter import Restore
from distckpt.state.registry import in_order
from distckpt.state.shards import synchronize
from distckpt.state.trainable import BASE_NOTE, fingerprint_weights, onto_base
from distckpt.storage import MissingFileError

_PARTLY_LOADED = Outcome(Result.PARTLY_LOADED)


class _Choice(msgspec.Struct, frozen=True):
    """The checkpoint that rank 0 has picked."""

    record: Checkpoint
    name: str
    manifest: Manifest
    in_mirror: bool
    holders: Holders | None
    """If it is on the nodes' own disks."""


class Loaded(NamedTuple):
    checkpoint: Checkpoint | None
    """None if the run has none yet."""
    records: bytes
    """The run's checkpoints, if it has a coordinator; see `Coordinator.records`."""


@collector_paused()
def load_state(
    ranks: Ranks,
    call: Call,
    run: Run,
    selection: Selection | None,
    request: LoadRequest,
    guard: PartialLoadGuard,
) -> Loaded:
    """Try checkpoints, all ranks together, until one is undamaged. Rank 0 has the `selection`."""
    damage, outcome, failure = None, None, None
    while True:
        if failure is not None:
            gc.collect()  # the last attempt's error still holds the optimizer state that it allocated
        with outcome_on_failure(outcome), ranks.meeting(call):
            choose = partial(_choose, run, selection, damage)
            choice = from_leader(ranks, "choosing a checkpoint", choose, _Choice | None)
            try:
                checkpoint = _load(ranks, run, choice, request, guard) if choice else None
            except (CorruptCheckpointError, StorageError) as error:
                failure = Failure.of(error)
                if failure.code is not Code.DAMAGED and not (choice and choice.holders):
                    raise
            else:
                with ranks.together("finishing"):
                    if outcome is not None:
                        guard.require_intact()
                    ranks.gather(None, None)
                    return Loaded(checkpoint, ranks.broadcast(_finish(run, selection), bytes))
        damage, outcome = failure.summary(), outcome or failure.outcome
        if choice and choice.holders:
            with outcome_on_failure(outcome), ranks.meeting(call):  # the failure has ended the last one
                if pass_over_damage(ranks, run, choice.name, choice.manifest, choice.holders):
                    damage = None
                elif failure.code is not Code.DAMAGED:
                    raise failure.error()


def _load(
    ranks: Ranks, run: Run, choice: _Choice, request: LoadRequest, guard: PartialLoadGuard
) -> Checkpoint:
    """Nothing is changed until all is known to fit."""
    with ranks.together("opening the checkpoint"):
        reader = CheckpointReader(_open(ranks, run, choice), ranks.progress)
        access = agree_on_access(ranks, reader.stored.source)
    served = run.root if choice.holders else reader.stored.source if ranks.leads else None
    with relaying(ranks, served) if served else nullcontext():
        if choice.holders:
            share_index(ranks, reader.stored)
        with ranks.together("reading the index"):
            reader.stored.index  # noqa: B018  # on every rank, before any adapter may run a collective
            adapters = request.adapters()
            order = ranks.broadcast(list(adapters), list[str])
            request = replace(request, adapters=partial(in_order, adapters, order))
        request = _onto_base(ranks, reader.stored, request)
        with ranks.together("matching state"):
            stored = reader.stored
            readable = Readable(
                stored.index.items, reader.item, reader.fill, lambda: reader.done, stored.manifest.slim
            )
            restores, record = match(ranks, readable, request, choice.record)
        choose_replicas(ranks, reader, {name: restore.targets for name, restore in restores.items()})
        guard.begin(restores)
        read_once(ranks, access, stored.index, restores, partial(read, ranks, readable))
    record = apply(ranks, restores, request, record)
    guard.end(restores)
    return record


def read(ranks: Ranks, readable: Readable, restores: Mapping[str, Restore]) -> None:
    targets = {name: restore.targets for name, restore in restores.items()}
    tensors = [piece.data for each in targets.values() for pieces in each.values() for piece in pieces]
    line = None
    if ranks.leads and sys.stderr and sys.stderr.isatty():
        line = ProgressLine("loading", readable.done, sum(each.nbytes for each in tensors))
    with (
        line or nullcontext(),
        ranks.together("reading", _PARTLY_LOADED, on_beat=line.draw if line else None),
    ):
        synchronize(tensors)
        readable.fill(targets)
        for restore in restores.values():
            restore.unpack()
        synchronize(tensors)


def apply(
    ranks: Ranks, restores: Mapping[str, Restore], request: LoadRequest, record: Checkpoint
) -> Checkpoint:
    with ranks.together("restoring state", _PARTLY_LOADED):
        in_turn = dict(sorted(restores.items(), key=lambda pair: pair[1].is_late))
        each_item("restoring", in_turn, lambda _, restore: restore.apply())
        return conclude(ranks, restores, request, record)


def _onto_base(ranks: Ranks, stored: StoredCheckpoint, request: LoadRequest) -> LoadRequest:
    """Where the checkpoint leaves out a module's base weights, find out which the module has now."""
    items = stored.index.items
    names = [name for name in request.only or items if name in items and BASE_NOTE in items[name].notes]
    if not names:
        return request
    with ranks.together("comparing the base weights"):
        now = fingerprint_weights(ranks, adapters := request.adapters(), names)
    return replace(request, adapters=lambda: onto_base(adapters, now))


def _choose(run: Run, selection: Selection | None, damage: str | None) -> _Choice | None:
    if selection is None or (entry := selection.next(damage)) is None:
        return None
    assert entry.manifest is not None
    in_mirror = run.leader is not None and entry.storage is not run.leader.history.root
    holders = (
        run.disks.copies(entry.name, entry.manifest).holders if run.placement and not in_mirror else None
    )
    return _Choice(entry.record(), entry.name, entry.manifest, in_mirror, holders)


def _open(ranks: Ranks, run: Run, choice: _Choice) -> StoredCheckpoint:
    """From the storage where this rank sees the very checkpoint that rank 0 does, and else from rank 0."""
    if choice.holders:
        return from_disks(ranks, run, choice.name, choice.manifest, choice.holders)
    storage = run.mirror if choice.in_mirror and run.mirror else run.root
    if ranks.leads:
        return StoredCheckpoint(storage, choice.name, choice.manifest)
    source: Source = PeerSource(ranks, 0, storage.url)
    # Where rank 0 may have done all the writing, other ranks may never have had access.
    with suppress(StorageError if run.format == "full" or choice.in_mirror else MissingFileError):
        if choice.manifest.save_id.encode() in storage.read(join(choice.name, MANIFEST), 4096):
            source = FallbackSource(storage, source)
    return StoredCheckpoint(source, choice.name, choice.manifest)


def _finish(run: Run, selection: Selection | None) -> bytes:
    if run.leader is None or selection is None:
        return b""
    if (entry := selection.entry) is not None:
        selection.report(entry)
    return run.leader.note_load(entry)
