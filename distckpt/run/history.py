"""A run's checkpoints in order: as a pure function of entries, and as a root and its mirror hold them."""

from __future__ import annotations

import copy
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from distckpt.errors import Code, Failure, StorageError
from distckpt.format.manifest import Health, printable
from distckpt.run.catalog import Catalog, Condition, Entry, second_looks
from distckpt.run.mirror_view import MirrorView, warn_of_outage
from distckpt.run.retention import Retention, health_of, newest_healthy
from distckpt.storage import Storage

Lineage = list[tuple[int, int]]
_Choice = Callable[[list[Entry]], list[Entry]]
_Key = Callable[[Entry], Any]

_CHOOSE_A_STEP = "Choose a step; `distckpt ls` shows them."
_FEW_CHANGES = 32
_RECORDS_IN_A_PIECE = 128
# Two jobs that commit at the same moment share a sequence number, and all readers must still agree.
_ORDER = attrgetter("sequence", "step", "save_id")


class Timeline:
    def __init__(
        self, entries: Iterable[Entry], lineage: Sequence[tuple[int, int]] = (), held_from: float = math.inf
    ) -> None:
        """Of two copies of one checkpoint, the one that comes first in `entries` is preferred."""
        self.entries, self.held_from = list(entries), held_from
        self.lineage: Lineage = merged(
            {*lineage, *(span for each in self.entries if each.manifest for span in each.manifest.superseded)}
        )
        self.newest_sequence = max((each.sequence for each in self.entries), default=0)
        self.unsound = [each for each in self.entries if each.condition is not Condition.COMMITTED]
        committed = [each for each in reversed(self.entries) if each.condition is Condition.COMMITTED]
        if self.lineage:
            committed = [each for each in committed if not self.is_superseded(each)]
        self.loadable = sorted(committed, key=_ORDER)
        """Oldest first, with mirrored copies, and with the replaced ones that are not yet removed."""
        newest = {each.step: each for each in self.loadable}
        self.live = [each for each in self.loadable if newest[each.step] is each]
        """The run's checkpoints: one for each step, oldest first."""
        self._given = list(lineage)
        self._views: dict[object, tuple[_Choice, _Key, list[Entry]]] = {}

    def updated(
        self, entries: Iterable[Entry], lineage: Sequence[tuple[int, int]] = (), held_from: float = math.inf
    ) -> Timeline:
        """What the constructor gives for these, without a look at each entry that this one has too.

        Another thread may meanwhile read this one's attributes, but not call its methods.
        """
        entries = list(entries)
        if (entries, list(lineage), held_from) == (self.entries, self._given, self.held_from):
            return self
        gone, come = _differences(self.entries, entries)
        if len(gone) + len(come) <= _FEW_CHANGES:
            new = self._exchanged(entries, gone, come)
            # The newest manifest carries on all that the others record, so these few nearly always tell.
            few = Timeline([*come, *new.live[-1:]], lineage)
            same = (few.lineage, few.spared) == (self.lineage, self.spared)
            if same and few.newest_sequence >= self.newest_sequence:
                new.newest_sequence, new.spared = few.newest_sequence, few.spared
                new._given, new.held_from = list(lineage), held_from
                return new
        return Timeline(entries, lineage, held_from)

    def _exchanged(self, entries: list[Entry], gone: set[Entry], come: set[Entry]) -> Timeline:
        """With its lists as they are for `entries`, if the lineage stays. It takes over our indexes."""
        copies, new = self._copies, copy.copy(self)
        del self._copies
        self._views, new.entries, new.loadable, new.live = {}, entries, self.loadable[:], self.live[:]
        if any(each.condition is not Condition.COMMITTED for each in gone | come):
            new.unsound = [each for each in entries if each.condition is not Condition.COMMITTED]
        usable = [
            each for each in come if each.condition is Condition.COMMITTED and not self.is_superseded(each)
        ]
        for step in {each.step for each in gone | come}:
            before = copies.pop(step, [])
            if after := [each for each in (*before, *usable) if each.step == step and each not in gone]:
                copies[step] = after
            if len(after) > 1:
                after.sort(key=lambda each: (_ORDER(each), -entries.index(each)))
            _exchange(new.loadable, before, after, _ORDER)
            _exchange(new.live, before[-1:], after[-1:], _ORDER)
            for choose, key, view in new._views.values():
                _exchange(view, choose(before[-1:]), choose(after[-1:]), key)
        return new

    @cached_property
    def _copies(self) -> dict[int, list[Entry]]:
        """`loadable`, by step."""
        copies: dict[int, list[Entry]] = {}
        for each in self.loadable:
            copies.setdefault(each.step, []).append(each)
        return copies

    def _view(self, name: object, choose: _Choice, key: _Key) -> list[Entry]:
        """Some of `live`, in the order of `key`."""
        if name not in self._views:
            self._views[name] = choose, key, choose(self.live)
        return self._views[name][2]

    def since(self, earlier: Timeline) -> list[Entry]:
        """The entries that `earlier` lacks."""
        return [] if earlier is self else sorted(_differences(earlier.entries, self.entries)[1], key=_ORDER)

    @property
    def highest_step(self) -> int:
        return max(self._copies, default=0)

    def at(self, step: int) -> list[Entry]:
        """The live checkpoint of a step, if there is one."""
        return self._copies.get(step, [])[-1:]

    def best(self, retention: Retention, count: int | None) -> list[Entry]:
        """That many of the live ones, best first."""
        return self._view(("best", retention), retention.ranked, retention.rank)[:count] if count else []

    def is_superseded(self, entry: Entry) -> bool:
        return any(first <= entry.sequence <= last for first, last in self.lineage)

    @property
    def damaged(self) -> list[Entry]:
        return [each for each in self.unsound if each.condition is Condition.DAMAGED]

    @cached_property
    def spared(self) -> set[str]:
        """The save ids of those that a save below the resumed step would have displaced."""
        return {save_id for each in self.entries if each.manifest for save_id in each.manifest.spared}

    def protection(self, entry: Entry) -> str | None:
        """Why it stays whatever retention says, if it does."""
        if entry.amendments.pinned:
            return "it is pinned."
        if entry.condition is not Condition.COMMITTED:
            return None
        if entry.save_id in self.spared:
            return "a later job saved below the step that it had resumed. Remove it by hand."
        return "a watcher has not finished with it." if entry.sequence >= self.held_from else None

    def expired(self, retention: Retention) -> list[Entry]:
        """The live checkpoints that may go."""
        return [each for each in self.unkept(retention) if not self.protection(each)]

    def unkept(self, retention: Retention) -> list[Entry]:
        """The live checkpoints that no rule of retention keeps."""
        if not (mortal := self._view(("mortal", retention), retention.mortal, _ORDER)):
            return []
        staying = set(self.contenders(retention))
        return [each for each in mortal if each not in staying]

    def contenders(self, retention: Retention) -> list[Entry]:
        return retention.contenders(self.live, self.best(retention, retention.keep_best))

    def replaced(self) -> list[Entry]:
        """Committed directories that may go because their step has been saved again."""
        if len(self.live) == len(self.loadable):
            return []
        healthy = newest_healthy(self.loadable)
        staying = {each.save_id for each in (*self.live, healthy) if each}
        return [each for each in self.loadable if each.save_id not in staying and not self.protection(each)]

    def health_of(self, entry: Entry) -> Health:
        return health_of([*(each for each in self.live if each.sequence < entry.sequence), entry])[-1]

    def way_back(self) -> str:
        """What to do about a checkpoint that is not healthy."""
        if (healthy := newest_healthy(self.loadable)) is None:
            return "No checkpoint is healthy."
        is_live = any(each.save_id == healthy.save_id for each in self.live)
        call = f"load({healthy.step})" if is_live else f"distckpt.load({healthy.url!r}, state)"
        return f"The newest healthy checkpoint is step {healthy.step}: {call} goes back to it."

    def statuses(self) -> dict[str, str]:
        """By name: ok, superseded, replaced, incomplete, damaged, newer or partial."""
        found = {
            entry.name: "superseded" if entry.condition is Condition.COMMITTED else entry.condition.value
            for entry in self.entries
        }
        found |= {entry.name: "replaced" for entry in self.loadable}
        return found | {entry.name: "ok" for entry in self.live}

    def require_readable(self) -> None:
        """A manifest that we cannot read might be the newest, or might supersede any other."""
        for entry in self.unsound:
            entry.require_readable()

    def damaged_since(self, entry: Entry | None) -> list[Entry]:
        """The damaged directories that were, as far as can be told, committed after `entry`."""
        if entry is None or entry.manifest is None:
            return self.damaged
        passed_over = entry.manifest.passed_over
        return [
            each
            for each in self.damaged
            if (
                each.sequence > entry.sequence and not self.is_superseded(each)
                if each.manifest
                else each.step >= entry.step and each.name not in passed_over and each.name != entry.name
            )
        ]

    def select(self, which: int | str, retention: Retention | None, root: str) -> Entry:
        """The checkpoint meant by a step, "latest" or "best", with no fallback past a damaged one.

        Without `retention`, "best" goes by the policy in the newest manifest.
        """
        *_, entry = self.meant_by(which, retention, root)
        if entry.condition is Condition.DAMAGED:
            raise no_fallback(entry)
        return entry

    def meant_by(self, which: int | str, retention: Retention | None, root: str) -> list[Entry]:
        """What `select` gives, or else the damaged directories that stand in its way."""
        self.require_readable()
        if which == "latest":
            entry = self.live[-1] if self.live else None
            damaged = self.damaged_since(entry)
        elif which == "best":
            entry = self._best(retention, root)
            damaged = [each for each in self.damaged if entry in (each, None)]
        else:
            entry = next((each for each in self.live if each.step == which), None)
            damaged = [each for each in self.damaged_since(entry) if each.step == which]
        if damaged:
            return damaged
        if entry is None:
            raise self._not_found(which, root).error()
        return [entry]

    def best_elsewhere(self) -> str | None:
        """Where the run's best checkpoint is, if the newest manifest knows of a better one than any here."""
        manifest = self.live[-1].manifest if self.live else None
        if manifest is None or (other := manifest.best_elsewhere) is None:
            return None
        retention = Retention.of(manifest)
        rank = other.score if retention.mode == "min" else -other.score, other.step
        if any(each.save_id == other.save_id for each in self.entries) or any(
            retention.rank(each) < rank for each in self.best(retention, 1)
        ):
            return None
        return f"the run's best checkpoint, step {other.step}, is only in the mirror: {printable(other.url)}."

    def _best(self, retention: Retention | None, root: str) -> Entry | None:
        """A damaged one competes too, unless its step has a good copy or was saved again."""
        if not self.live:
            return None
        assert self.live[-1].manifest is not None
        if retention is None and (elsewhere := self.best_elsewhere()):
            advice = "Give that path, or the mirror, in place of the root."
            raise Failure(Code.NOT_FOUND, elsewhere, advice, advice).error()
        retention = retention or Retention.of(self.live[-1].manifest)
        if retention.metric is None:
            cause = f"{root} has no best checkpoint, as no metric is set."
            advice = "Give the manager metric='val_loss' or the like."
            raise Failure(Code.NOT_FOUND, cause, advice, _CHOOSE_A_STEP).error()
        damaged = [each for each in self.damaged if each.manifest and not self.is_superseded(each)]
        by_step = {each.step: each for each in sorted([*damaged, *self.live], key=attrgetter("sequence"))}
        return next(iter(retention.ranked(list(by_step.values()))), None)

    def _not_found(self, which: int | str, root: str) -> Failure:
        not_found = partial(Failure, Code.NOT_FOUND)
        if not self.live:
            advice = "Check the path; only resume() accepts an empty root."
            return not_found(f"{root} holds no checkpoint.", advice, "Check the path.")
        if which == "best":
            cause = f"no checkpoint in {root} has the metric that ranks them."
            return not_found(cause, "Pass it in save(metrics=...).", _CHOOSE_A_STEP)
        for entry in self.entries:
            if entry.step == which and entry.condition is Condition.COMMITTED:
                return not_found(
                    f"step {which} was superseded by a rollback.",
                    f"To load it anyway: distckpt.load({entry.url!r}, state).",
                    f"To use it anyway, give its directory, {entry.url!r}.",
                )
        steps = ", ".join(str(each.step) for each in self.live[-20:])
        return not_found(
            f"{root} has no step {which}. It has {'..., ' if len(self.live) > 20 else ''}{steps}."
        )


def _differences(old: list[Entry], new: list[Entry]) -> tuple[set[Entry], set[Entry]]:
    """Those that have gone, and those that have come. Most often, both are near the end."""
    start = max(len(old) - _FEW_CHANGES, 0)
    if old[:start] != new[:start]:
        start = 0
    before, after = set(old[start:]), set(new[start:])
    return before - after, after - before


def _exchange(ordered: list[Entry], old: list[Entry], new: list[Entry], key: _Key) -> None:
    for each in old:
        del ordered[bisect_left(ordered, key(each), key=key)]
    for each in new:
        insort(ordered, each, key=key)


def no_fallback(entry: Entry) -> Exception:
    return Failure(
        Code.DAMAGED,
        f"step {entry.step} is damaged: {entry.problem}",
        "Load another step, or call resume(), which takes the newest good one.",
        "Choose another with --step; `distckpt ls` shows them.",
    ).error()


def merged(spans: Iterable[tuple[int, int]]) -> Lineage:
    lineage: Lineage = []
    for first, last in sorted(spans):
        if lineage and first <= lineage[-1][1] + 1:
            lineage[-1] = lineage[-1][0], max(last, lineage[-1][1])
        elif first <= last:
            lineage.append((first, last))
    return lineage


def name_steps(entries: Iterable[Entry]) -> str:
    """Such as "step 3" or "steps 3, 4, 5"."""
    steps = [str(step) for step in sorted({each.step for each in entries})]
    shown = steps if len(steps) <= 20 else [*steps[:10], "...", *steps[-10:]]
    return f"step{'s' * (len(steps) > 1)} {', '.join(shown)}"


def survey(storage: Storage) -> Timeline:
    catalog = Catalog(storage)
    catalog.survey()
    return Timeline(catalog.entries.values())


class History:
    """What a root and its mirror hold, as one timeline. It only reads."""

    def __init__(self, root: Storage, mirror: MirrorView | None = None) -> None:
        self.root, self.catalog, self.mirror = root, Catalog(root), mirror
        self._local = self._mirrored = self._both = Timeline([])
        self._key: object = None
        """What `_local` was made from."""
        self._packed: dict[int, tuple[list[Entry], bytes]] = {}
        self.newest_sequence = 0
        """The highest ever seen. The root may lose its checkpoints for a while, and get them back."""
        self.last_seen: Entry | None = None
        """The newest checkpoint ever seen."""

    def local(self) -> Timeline:
        """The root's own checkpoints, under the lineage of both places."""
        if self.mirror:
            self._mirrored = self._mirrored.updated(self.mirror.entries)
        lineage = self._mirrored.lineage
        held_from = min(self.catalog.held_from, self.mirror.held_from if self.mirror else math.inf)
        key = self.catalog.version, lineage, held_from
        if self._key != key:
            self._key, self._local = (
                key,
                self._local.updated(self.catalog.entries.values(), lineage, held_from),
            )
        return self._local

    def timeline(self) -> Timeline:
        timeline = self.local()
        if self.mirror:
            entries = timeline.entries + self._mirrored.entries
            timeline = self._both = self._both.updated(entries, held_from=timeline.held_from)
        self.newest_sequence = max(self.newest_sequence, timeline.newest_sequence)
        if timeline.live and timeline.live[-1].sequence >= (self.last_seen.sequence if self.last_seen else 0):
            self.last_seen = timeline.live[-1]
        return timeline

    def packed(self, entries: list[Entry]) -> bytes:
        """Their records as a MessagePack array. Of a long one, most pieces are as they were last time."""
        pieces = [b"\xdd" + len(entries).to_bytes(4, "big")]
        for start in range(0, len(entries), _RECORDS_IN_A_PIECE):
            piece = entries[start : start + _RECORDS_IN_A_PIECE]
            if start not in self._packed or self._packed[start][0] != piece:
                self._packed[start] = piece, b"".join([each.packed_record for each in piece])
            pieces.append(self._packed[start][1])
        return b"".join(pieces)

    def survey(self) -> StorageError | None:
        """Look at both places afresh. Returns the mirror's outage, if it has one."""
        self.catalog.survey()
        self._await_files()
        try:
            if self.mirror:
                self.mirror.survey()
        except StorageError as error:
            warn_of_outage(error)
            return error
        return None

    def recheck(self, entry: Entry, damage: str | None = None) -> Entry:
        """Look at a directory of the root or the mirror afresh, noting damage that a load has found."""
        mirror = None if entry.storage is self.root else self.mirror
        if damage is not None:
            (mirror or self).catalog.mark_damaged(entry, damage)
        if mirror:
            return mirror.recheck(entry)
        self.catalog.recheck([entry.name])
        return self.catalog.entries[entry.name]

    def _await_files(self) -> None:
        """Before the newest checkpoints are given up for lack of a file, give it time to show here."""
        looks = second_looks()
        while any(each.lacks_files for each in self.catalog.entries.values()):
            timeline = Timeline(self.catalog.entries.values())
            newer = timeline.damaged_since(timeline.live[-1] if timeline.live else None)
            if not any(each.lacks_files for each in newer) or not next(looks, False):
                return
            self.catalog.survey()
