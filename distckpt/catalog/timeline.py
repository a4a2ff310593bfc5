"""A run's history, as a pure function of the entries in its root and its mirror."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter

from distckpt.catalog.entries import Condition, Entry
from distckpt.errors import CheckpointNotFoundError, CorruptCheckpointError
from distckpt.format.manifest import NewerFormatError
from distckpt.policy.retention import Retention

Lineage = list[tuple[int, int]]


class Timeline:
    def __init__(self, entries: Iterable[Entry], lineage: Sequence[tuple[int, int]] = ()) -> None:
        """Of two copies of one checkpoint, the one that comes first in `entries` is preferred."""
        self.entries = list(entries)
        self.lineage: Lineage = merged(
            {*lineage, *(span for each in self.entries if each.manifest for span in each.manifest.superseded)}
        )
        self.newest_sequence = max((each.sequence for each in self.entries), default=0)
        self.unsound = [each for each in self.entries if each.condition is not Condition.COMMITTED]
        committed = [each for each in reversed(self.entries) if each.condition is Condition.COMMITTED]
        if self.lineage:
            committed = [each for each in committed if not self.is_superseded(each)]
        # Two jobs that commit at the same moment share a sequence number, and all readers must still agree.
        self.loadable = sorted(committed, key=attrgetter("sequence", "step", "save_id"))
        """Oldest first, with mirrored copies, and with the replaced ones that are not yet removed."""
        newest = {each.step: each for each in self.loadable}
        self.live = [each for each in self.loadable if newest[each.step] is each]
        """The run's checkpoints: one for each step, oldest first."""

    def is_superseded(self, entry: Entry) -> bool:
        return any(first <= entry.sequence <= last for first, last in self.lineage)

    @property
    def damaged(self) -> list[Entry]:
        return [each for each in self.unsound if each.condition is Condition.DAMAGED]

    def replaced(self) -> list[Entry]:
        """Committed directories whose step has been saved again."""
        if len(self.live) == len(self.loadable):
            return []
        current = {each.save_id for each in self.live}
        return [each for each in self.loadable if each.save_id not in current]

    def require_readable(self) -> None:
        """A manifest that we cannot read might be the newest, or might supersede any other."""
        for entry in self.unsound:
            if entry.condition is Condition.NEWER:
                raise NewerFormatError(entry.problem)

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
            raise CheckpointNotFoundError(self._not_found(which, root))
        return [entry]

    def _best(self, retention: Retention | None, root: str) -> Entry | None:
        """A damaged one competes too, unless its step has a good copy or was saved again."""
        if not self.live:
            return None
        assert self.live[-1].manifest is not None
        retention = retention or self.live[-1].manifest.retention
        if retention.metric is None:
            raise CheckpointNotFoundError(
                f"{root} has no best checkpoint, as no metric is set. "
                "Give the manager metric='val_loss' or the like."
            )
        damaged = [each for each in self.damaged if each.manifest and not self.is_superseded(each)]
        by_step = {each.step: each for each in sorted([*damaged, *self.live], key=attrgetter("sequence"))}
        return next(iter(retention.ranked(list(by_step.values()))), None)

    def _not_found(self, which: int | str, root: str) -> str:
        if not self.live:
            return f"{root} holds no checkpoint. Check the path; only resume() accepts an empty root."
        if which == "best":
            return f"no checkpoint in {root} has the metric that ranks them. Pass it in save(metrics=...)."
        for entry in self.entries:
            if entry.step == which and entry.condition is Condition.COMMITTED:
                return (
                    f"step {which} was superseded by a rollback. "
                    f"To load it anyway: distckpt.load({entry.url!r}, state)."
                )
        steps = ", ".join(str(each.step) for each in self.live[-20:])
        return f"{root} has no step {which}. It has {'..., ' if len(self.live) > 20 else ''}{steps}."


def no_fallback(entry: Entry) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"step {entry.step} is damaged: {entry.problem}\n"
        "Load another step, or call resume(), which takes the newest good one."
    )


def merged(spans: Iterable[tuple[int, int]]) -> Lineage:
    lineage: Lineage = []
    for first, last in sorted(spans):
        if lineage and first <= lineage[-1][1] + 1:
            lineage[-1] = lineage[-1][0], max(last, lineage[-1][1])
        elif first <= last:
            lineage.append((first, last))
    return lineage
