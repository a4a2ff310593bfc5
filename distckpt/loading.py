"""The load pipeline: choose, match, read, apply."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import msgspec

from distckpt.catalog.entries import Entry
from distckpt.checkpoint import Checkpoint
from distckpt.errors import CheckpointError, CorruptCheckpointError, StateMismatchError, StorageError
from distckpt.format.manifest import MANIFEST, Manifest
from distckpt.format.reader import CheckpointReader
from distckpt.format.stored import StoredCheckpoint, join
from distckpt.runtime.collector import collector_paused
from distckpt.runtime.ranks import Ranks, each_item
from distckpt.state.adapter import Adapter, Restore
from distckpt.storage import MissingFileError, Storage
from distckpt.transfer.progress import reporting
from distckpt.transfer.relay import RelayedSource, relaying

logger = logging.getLogger("distckpt")

_RNG = "rng"
_LISTED = 20
_OVERWRITTEN = "The objects in `state` may be partly overwritten: load again before using them."


class Spoilage:
    """The items that a failed load may have left partly overwritten, until a later one has filled them."""

    def __init__(self) -> None:
        self._spared: dict[str, set[str]] = {}
        """For each such item, the keys that no failed load had anything for."""

    def begin(self, restores: Mapping[str, Restore]) -> None:
        for name, restore in restores.items():
            if restore.targets and name != _RNG:
                self._spared[name] = self._spared.get(name, _unfilled(restore)) & _unfilled(restore)

    def end(self, restores: Mapping[str, Restore]) -> None:
        for name, restore in restores.items():
            if _unfilled(restore) <= self._spared.get(name, set()):
                self._spared.pop(name, None)

    def require_none(self) -> None:
        if self._spared:
            raise CheckpointError(
                f"a load that failed may have left {', '.join(map(repr, self._spared))} partly overwritten. "
                "Load a checkpoint that has all of that, or build the objects and the manager again."
            )


def _unfilled(restore: Restore) -> set[str]:
    return {*restore.missing, *restore.mismatched}


@dataclass(frozen=True)
class Request:
    adapters: Callable[[], dict[str, Adapter]]
    only: Collection[str] | None
    strict: bool
    on_resize: str
    spoilage: Spoilage = field(default_factory=Spoilage)
    leader_alone: bool = False
    """Whether rank 0 does all the writing, so that other ranks may never have had access to the storage."""


class Choice(msgspec.Struct):
    """The checkpoint that rank 0 has picked."""

    record: Checkpoint
    name: str
    manifest: Manifest
    in_mirror: bool

    @classmethod
    def of(cls, entry: Entry, in_mirror: bool = False) -> Choice:
        assert entry.manifest is not None
        return cls(entry.record(), entry.name, entry.manifest, in_mirror)


class _Findings(msgspec.Struct, array_like=True):
    """How a checkpoint fits the objects of one rank."""

    items: list[str]
    """The items that it means to load."""
    missing: list[str]
    unclaimed: dict[str, list[str]]
    mismatched: dict[str, str]
    resized: list[str]
    """Per-rank items that cannot follow a change in the number of ranks."""


_Report = tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]


class Chooser(Protocol):
    """Rank 0's part in a load."""

    def next(self, damage: str | None) -> Choice | None:
        """The checkpoint to try, given what was wrong with the last one."""

    def done(self) -> bytes:
        """Called when the load has succeeded; the result goes to all ranks."""


@collector_paused()
def load(
    ranks: Ranks, call: str, storages: Sequence[Storage], chooser: Chooser, request: Request
) -> tuple[Checkpoint | None, bytes]:
    """Try checkpoints, all ranks together, until one is undamaged. `storages` are the root and the mirror."""
    damage: str | None = None
    touched = False
    while True:
        if damage is not None:
            gc.collect()  # the last attempt's error still holds the optimizer state that it allocated
        with _overwriting(touched), ranks.meeting(call), reporting(ranks, storages):
            choice = ranks.on_leader("choosing a checkpoint", partial(chooser.next, damage), Choice | None)
            try:
                loaded = _load(ranks, storages[choice.in_mirror], choice, request) if choice else None
            except CorruptCheckpointError as error:
                damage, touched = str(error).partition("\n")[0], touched or _OVERWRITTEN in str(error)
                continue
            if touched:
                with ranks.together("falling back"):
                    request.spoilage.require_none()
            return loaded, ranks.on_leader("finishing", chooser.done, bytes)


def _load(ranks: Ranks, storage: Storage, choice: Choice, request: Request) -> Checkpoint:
    """Nothing is changed until all is known to fit."""
    restores: dict[str, Restore] = {}
    with ranks.together("opening the checkpoint"):
        reader = CheckpointReader(_open(ranks, storage, choice, request.leader_alone), ranks.progress)
    with _sharing(ranks, reader.stored):
        with ranks.together("reading the index"):
            saved_items = list(reader.stored.index.items)
        missing, unexpected, mismatched = ranks.decide(
            "matching state",
            lambda: _match(ranks, reader, request, restores),
            lambda findings: _judge(findings, saved_items, choice.record, request),
            (_Findings, _Report),
        )
        request.spoilage.begin(restores)
        with _overwriting(), ranks.together("reading"):
            reader.fill({name: restore.targets for name, restore in restores.items()})
    with _overwriting(), ranks.together("restoring state"):
        each_item("restoring", restores, lambda _, restore: restore.apply())
    request.spoilage.end(restores)
    return replace(choice.record, missing=missing, unexpected=unexpected, mismatched=mismatched)


def _open(ranks: Ranks, storage: Storage, choice: Choice, leader_alone: bool) -> StoredCheckpoint:
    if ranks.leads:
        return StoredCheckpoint(storage, choice.name, choice.manifest)
    visible = False
    with suppress(StorageError if leader_alone else MissingFileError):
        visible = choice.manifest.save_id.encode() in storage.read(join(choice.name, MANIFEST), 4096)
    return StoredCheckpoint(RelayedSource(ranks, storage, visible), choice.name, choice.manifest)


def _sharing(ranks: Ranks, stored: StoredCheckpoint) -> AbstractContextManager[None]:
    return relaying(ranks, stored) if ranks.leads else nullcontext()


def _match(
    ranks: Ranks, reader: CheckpointReader, request: Request, restores: dict[str, Restore]
) -> _Findings:
    items, saved_size = reader.stored.index.items, reader.stored.manifest.world_size
    adapters = {
        name: each for name, each in request.adapters().items() if not request.only or name in request.only
    }
    findings = _Findings(list(adapters), [], {}, {}, [])
    views = {}
    for name, adapter in adapters.items():
        if name not in items:
            findings.missing += [name] if name != _RNG or request.only else []
        elif saved_size == ranks.size or (adapter.handles_resize and ranks.rank < saved_size):
            views[name] = reader.item(name, ranks.rank)
        elif adapter.handles_resize or not items[name].per_rank:
            views[name] = reader.item(name, 0)
        else:
            findings.resized.append(name)
    restores |= each_item("matching", views, lambda name, saved: adapters[name].prepare(saved))
    for name, restore in restores.items():
        findings.missing += [_key(name, key) for key in restore.missing]
        findings.unclaimed[name] = restore.unclaimed
        findings.mismatched |= {_key(name, key): why for key, why in restore.mismatched.items()}
    return findings


def _key(item: str, key: str) -> str:
    return f"{item}/{key}" if key else item


def _judge(
    findings: list[_Findings], saved_items: list[str], record: Checkpoint, request: Request
) -> _Report:
    """Unite the ranks' findings. A saved key is unexpected only if no rank has a place for it."""
    wanted = {name for each in findings for name in each.items}
    if unknown := [name for name in request.only or () if name not in wanted]:
        raise StateMismatchError(f"only names {', '.join(map(repr, unknown))}, which `state` does not have.")
    if resized := list(dict.fromkeys(name for each in findings for name in each.resized)):
        change = f"step {record.step} was saved by {record.world_size} ranks and is loaded by {len(findings)}"
        if request.on_resize == "error":
            raise StateMismatchError(
                f"{change}, but {', '.join(map(repr, resized))} holds state for each rank. "
                "Nothing was changed. "
                "Use the same number of ranks, or pass on_resize='reset' to leave such items as they are."
            )
        logger.warning(
            "%s, so the per-rank state of %s is not restored.", change, ", ".join(map(repr, resized))
        )
    missing = tuple(dict.fromkeys(key for each in findings for key in each.missing))
    mismatched = {key: why for each in findings for key, why in each.mismatched.items()}
    unexpected = [] if request.only else [name for name in saved_items if name not in wanted]
    for name in saved_items:
        if lists := [each.unclaimed[name] for each in findings if name in each.unclaimed]:
            nowhere = set(lists[0]).intersection(*lists[1:])
            unexpected += [_key(name, key) for key in lists[0] if key in nowhere]
    problems = {
        "missing from the checkpoint": list(missing),
        "unexpected in the checkpoint": unexpected,
        "mismatched": [f"{key} ({why})" for key, why in mismatched.items()],
    }
    if listing := "".join(f"\n  {title}: {_some(keys)}" for title, keys in problems.items() if keys):
        if request.strict:
            raise StateMismatchError(
                f"{record.path} does not fit the state:{listing}\nNothing was changed. Pass strict=False to "
                "load what fits, or only=[...] to load some of the items."
            )
        logger.warning("%s fits the state only in part:%s", record.path, listing)
    return missing, tuple(unexpected), tuple(mismatched)


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else ""
    return ", ".join(key if key.isprintable() else repr(key) for key in keys[:_LISTED]) + more


@contextmanager
def _overwriting(active: bool = True) -> Iterator[None]:
    """Tensors are read in place, so an error from here on has to say so."""
    try:
        yield
    except CheckpointError as error:
        if active and _OVERWRITTEN not in str(error):
            error.args = (f"{error}\n{_OVERWRITTEN}",)
        raise
