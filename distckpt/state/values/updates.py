"""Making the fresh values equal to the saved ones, in place, so that the program's references stay live.

An object at several paths is updated in place only if those led to one object, with one value, at the save.
"""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import msgspec
import numpy as np
import torch

from distckpt.errors import StateMismatchError
from distckpt.format.values.tables import SEQUENCES
from distckpt.format.values.types import LEAVES, MAX_DEPTH
from distckpt.state import torch_private
from distckpt.state.models import Models
from distckpt.state.targets import LoadTargets, malformed
from distckpt.state.values import containers
from distckpt.state.values.paths import Labels, Paths, is_buffer, step

logger = logging.getLogger("distckpt")

SHARED_NOTE, SHARED_FIELD = "shared", "#shared"
"""An item has the note with its labels, or else the field with those and its overlaps; see `Paths`."""

_ABSENT = object()


@dataclass(eq=False)
class _Pair:
    """What one path leads to."""

    live: Any
    saved: Any
    labels: Labels | None
    """As they were at the save. None if the checkpoint does not say."""
    was_shared: bool
    is_pooled: bool
    """Whether its labels are those of a table's object, which may have been at several paths."""
    kept: list[str]
    """Fields that the saved record lacks."""
    entries: dict[Any, "_Pair"] = field(default_factory=dict)


class _Shared:
    """What a checkpoint says of the objects that an item's paths led to."""

    def __init__(self, name: str, load: LoadTargets) -> None:
        self._name, self._pool = name, load.pool
        match load.saved.fields.get(SHARED_FIELD, [load.saved.notes.get(SHARED_NOTE, "null"), "[]"]):
            case [str(labels), str(overlaps)]:
                self._overlaps = overlaps
                self.labels: dict[str, Labels] | None = _parse(labels, dict[str, Labels] | None)
            case _:
                raise malformed("its field of shared objects is no pair of texts")
        self._paths = sorted(self.labels or ())

    def labelled(self, saved: Any, path: str) -> Mapping[Any, Any]:
        """The entries of the value at `path` that a labelled path leads through."""
        start = bisect_left(self._paths, f"{path}[")
        inside = self._paths[start : bisect_left(self._paths, f"{path}\\", start)]  # the character after "["
        if not inside:
            return {}
        steps = {each[len(path) + 1 :].partition("]")[0] for each in inside}
        if type(saved) in SEQUENCES:
            places = (int(each) for each in steps if each.isdecimal() and len(each) < 20)
            rows = saved if type(saved) is not deque else list(saved)
            return {at: rows[at] for at in sorted(places) if at < len(rows) and type(rows[at]) not in LEAVES}
        return {
            key: each
            for key, each in containers.entries(saved).items()
            if repr(key).partition("]")[0] in steps
        }

    def pooled(self, saved: Any) -> Labels | None:
        if (number := self._numbers.get(id(saved))) is None:
            return None
        return Labels(f"{self._name}#{self._groups.get(number, number)}", f"{self._name}#{number}")

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return self._pool.numbers()

    @cached_property
    def _groups(self) -> dict[int, int]:
        return {number: run[0] for run in _parse(self._overlaps, list[list[int]]) for number in run}


class Updates:
    """One call's view of the items that are plain values."""

    def __init__(self, items: Mapping[str, Any], state: Mapping[str, Any], models: Models) -> None:
        self.items = items
        self._state, self._models = state, models
        self._roots: dict[str, _Pair] = {}
        self._claims: dict[object, list[_Pair]] = defaultdict(list)
        """The paths to each live object, or to each group of buffers."""
        self._in_place: dict[_Pair, bool] = {}
        self._firsts: dict[str, _Pair] = {}
        """For each object that was saved at several paths, the one that the others are to follow."""
        self._results: dict[int, Any] = {}
        self._filled: set[int] = set()
        self._read: set[int] = set()
        """The live tensors that were read into. Paths can clash, so that may have been for another."""

    @cached_property
    def paths(self) -> Paths:
        return Paths(self.items, self._models)

    def must_wait(self, name: str, load: LoadTargets) -> Callable[[torch.Tensor, bool], bool]:
        """Tells the live tensors of which only the saved values can say whether they are to be filled."""
        paths, labels = self.paths, _Shared(name, load).labels or {}
        sizes = Counter(paths.groups.values())

        def waits(tensor: torch.Tensor, must_stay: bool) -> bool:
            if tensor is self.items[name] or (group := paths.groups.get(id(tensor))) is None:
                return False
            if must_stay or group.is_owned:
                return not must_stay or id(tensor) in paths.in_modules
            # One tensor that only this item holds, and held at the same paths when it was saved.
            saved = {labels.get(path) if item == name else None for item, path in paths.found[id(tensor)]}
            return sizes[group] > 1 or len(saved) > 1 or None in saved

        return waits

    def offer(self, name: str, saved: Any, load: LoadTargets) -> None:
        """Announce an item's saved value, whose tensors may still be unread.

        In a table, what has no live counterpart and shares nothing with any needs no pair: it is taken as is.
        """
        shared, tables = _Shared(name, load), load.pool.containers.keys()
        labels = shared.labels
        self._read.update(filter(self.paths.objects.__contains__, map(id, load.given.values())))
        unfinished: list[tuple[_Pair, str, tuple[int, ...]]] = []
        met: set[int] = set()  # the tables' objects that have a live counterpart

        def pair(live: Any, saved: Any, path: str, within: tuple[int, ...]) -> _Pair:
            _, kept = load.classes.lacking.get(id(saved), (None, []))
            was_shared, inside = labels is None or path in labels, (*within, id(saved))
            in_table = labels is not None and not tables.isdisjoint(inside)
            pooled = None
            is_row = in_table and id(saved) not in tables
            if is_row and not was_shared and (live is not _ABSENT or id(saved) in met):
                met.update([id(saved)] if (pooled := shared.pooled(saved)) else ())
            own_labels = None if labels is None else pooled or labels.get(path) or Labels(path, path)
            result = _Pair(live, saved, own_labels, was_shared, pooled is not None, kept)
            if id(live) in self.paths.objects:
                self._claims[self._key(live)].append(result)
            if own_labels and (was_shared or pooled):
                first = self._firsts.setdefault(own_labels.object, result)
                if not within or (first.live is _ABSENT and live is not _ABSENT):
                    self._firsts[own_labels.object] = result
            if id(saved) in within or len(within) > MAX_DEPTH or is_buffer(saved):
                return result
            own = self.paths.entries(live, is_item=not within)
            labelled = shared.labelled(saved, path) if in_table else {}
            held = containers.entries(saved) if own or not in_table else labelled
            for key, each in held.items():
                if key not in kept and (not in_table or key in own or key in labelled):
                    result.entries[key] = pair(own.get(key, _ABSENT), each, step(path, key), inside)
            if in_table and (held is labelled or len(held) > len(result.entries)):
                unfinished.append((result, path, inside))
            return result

        self._roots[name] = pair(self.items[name], saved, repr(name), ())
        while met and unfinished:
            parent, path, inside = unfinished.pop()
            for key, each in containers.entries_holding(parent.saved, met).items():
                if key not in parent.entries and key not in parent.kept:
                    parent.entries[key] = pair(_ABSENT, each, step(path, key), inside)

    def waits_for_modules(self, name: str) -> bool:
        """Whether the item shares memory with one, which has to be loaded first."""
        labels = {each.group for each in self.paths.labels[name].values()}
        return any(self.paths.groups[key].label in labels for key in self.paths.in_modules)

    def apply(self, name: str) -> None:
        """Once the tensors of all items are read, and the modules are loaded."""
        root = self._roots[name]
        if (result := self._merge(root)) is not root.live:
            logger.warning(
                "state[%r] is a %s, which cannot be changed, so the saved one has taken its place in the "
                "state. Read it from there.",
                name,
                type(result).__name__,
            )
            mark = self._state[name]
            cast(MutableMapping[str, Any], self._state)[name] = (
                result if mark is root.live else type(mark)(result)
            )

    def _key(self, live: Any) -> object:
        return self.paths.groups.get(id(live), id(live))

    def _decide(self, claims: list[_Pair]) -> None:
        first = claims[0]
        if is_buffer(first.live):
            group = self.paths.groups.get(id(first.live))
            if group and group.is_owned:
                fates = [each.was_shared and containers.equal(each.live, each.saved) for each in claims]
            else:
                fates = [all(_were_one(first, each) for each in claims) and self._write(claims)] * len(claims)
        elif item := next((each for each in claims if each in self._roots.values()), None):
            names = [name for name, root in self._roots.items() if root in claims]
            if not all(containers.equal(item.saved, self._roots[name].saved) for name in names):
                raise StateMismatchError(
                    f"the items {names} are one object, and were saved apart. Give each its own."
                )
            fates = [each in self._roots.values() or _agree(item, each) for each in claims]
        else:
            agreed = all(_agree(first, each) for each in claims)
            fates = [agreed and containers.can_take(first.live, first.saved)] * len(claims)
        self._in_place.update(zip(claims, fates, strict=True))

    def _write(self, claims: list[_Pair]) -> bool:
        """Fill buffers that may overlap, and undo it unless each then holds what was saved for it."""
        # A saved tensor that is a live one was read in place, for this path or for one that it was tied to.
        if not all(
            self._read.isdisjoint((id(each.saved), id(each.live))) and self._fits(each) for each in claims
        ):
            return False
        pairs = [(self._local(each.live), self._local(each.saved)) for each in claims]
        before = [
            live.clone() if torch.is_tensor(live) else live.copy() for live, _ in pairs if len(pairs) > 1
        ]
        for live, saved in pairs:
            _copy(live, saved)
        if before and not all(containers.equal(live, saved) for live, saved in pairs):
            for (live, _), old in zip(pairs, before, strict=True):
                _copy(live, old)
            return False
        return True

    def _fits(self, pair: _Pair) -> bool:
        live, saved = pair.live, pair.saved
        if not (isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor)):
            return containers.can_take(live, saved)
        if (live.dtype, live.shape) != (saved.dtype, saved.shape) or live.requires_grad:
            return False
        live, saved = self._local(live), self._local(saved)
        return live.shape == saved.shape and containers.is_writable(live) and containers.is_writable(saved)

    def _local(self, buffer: Any) -> Any:
        is_dtensor = torch.is_tensor(buffer) and self._models.locator.is_dtensor(buffer)
        return torch_private.local_tensor(buffer) if is_dtensor else buffer

    def _merge(self, pair: _Pair) -> Any:
        """What the path is to lead to. Paths that led to one object at the save do so again."""
        first = pair
        if pair.labels and (pair.was_shared or pair.is_pooled) and pair not in self._roots.values():
            first = self._firsts[pair.labels.object]
        if first.saved is pair.saved:
            return self._update(first)
        result = self._update(pair)
        return self._update(first) if pair.saved is not pair.live and _agree(first, pair) else result

    def _update(self, pair: _Pair) -> Any:
        live, saved = pair.live, pair.saved
        if id(saved) in self._results:
            return self._results[id(saved)]
        if pair not in self._in_place and id(live) in self.paths.objects:
            self._decide(self._claims[self._key(live)])
        in_place = self._in_place.get(pair, False)
        if in_place and id(live) in self._filled:
            return live
        is_item = pair in self._roots.values()
        if is_buffer(saved):
            return self._results.setdefault(id(saved), live if in_place else saved)
        if containers.is_mutable(saved):
            self._results[id(saved)] = live if in_place else saved  # a pickled value may contain itself
        if in_place:
            self._filled.add(id(live))
        merged = {key: self._merge(each) for key, each in pair.entries.items()}
        changed = {key: each for key, each in merged.items() if each is not pair.entries[key].saved}
        if in_place and containers.has_content(live):
            return containers.refill(live, saved, changed, pair.kept)
        result = containers.refill(saved, saved, changed) if changed else saved
        unchanged = all(
            each is pair.entries[key].live
            for key, each in merged.items()
            if containers.is_mutable(each) or pair.entries[key].entries
        )
        if not containers.is_mutable(saved) and type(live) is type(result) and unchanged:
            return live if (is_item or merged) and containers.equal(live, result) else result
        return result


def _were_one(one: _Pair, other: _Pair) -> bool:
    return one.labels is None or other.labels is None or one.labels.group == other.labels.group


def _agree(one: _Pair, other: _Pair) -> bool:
    return _were_one(one, other) and containers.equal(one.saved, other.saved)


def _copy(target: Any, source: Any) -> None:
    if isinstance(target, np.ndarray):
        target[...] = source
    else:
        with torch.inference_mode():
            target.copy_(source)


def _parse(text: str, form: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=form)
    except (msgspec.MsgspecError, RecursionError, ValueError) as error:
        raise malformed("its note of shared objects is no mapping") from error
