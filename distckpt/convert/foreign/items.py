"""From whatever a script once saved to the items of a checkpoint. Every choice made here is reported."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from distckpt.checkpoint import describe_size
from distckpt.convert.foreign.snapshots import module_snapshot, optimizer_snapshot, value_snapshot
from distckpt.errors import Failure, UnsupportedValueError
from distckpt.format.foreign.contents import (
    EXTRA,
    Candidate,
    is_module,
    is_optimizer,
    is_scheduler,
    without_wrappers,
)
from distckpt.format.memory import stream
from distckpt.format.reporting import counted, some
from distckpt.format.snapshot import ItemSnapshot
from distckpt.state.registry import check_names

_SUFFIX = re.compile(r"[_-]?state([_-]?dicts?|s)?\Z")


@dataclass(frozen=True)
class Carried:
    item: str
    source: str
    detail: str


@dataclass(frozen=True)
class Omitted:
    source: str
    reason: str


class Items:
    """Turns candidates into snapshots, and keeps the account."""

    def __init__(self) -> None:
        self.snapshots: dict[str, ItemSnapshot] = {}
        self.carried: list[Carried] = []
        self.omitted: list[Omitted] = []
        self.notes: list[str] = []
        self._model_keys: list[set[str]] = []

    def add_all(self, candidates: list[Candidate]) -> None:
        # Models first, since optimizers are matched to their keys.
        for item, source, value, container in sorted(candidates, key=lambda each: not is_module(each.value)):
            name = self._free_name(item)
            if item == EXTRA and isinstance(value, Mapping) and not is_module(value):
                value = {
                    k: each for k, each in value.items() if self._can_store(container or source, k, each)
                }
            try:
                snapshot, detail = self._snapshot(name, source, value)
            except UnsupportedValueError as error:
                if is_module(value):
                    raise UnsupportedValueError(f"{source} cannot be imported: {error}") from None
                self.omitted.append(Omitted(source, _cannot_store(error)))
                continue
            self.snapshots[name] = snapshot
            self.carried.append(Carried(name, source, detail))

    def _snapshot(self, name: str, source: str, value: Any) -> tuple[ItemSnapshot, str]:
        if is_module(value):
            keys = self._unwrapped(name, list(value))
            self._model_keys.append(set(keys))
            snapshot = module_snapshot(name, dict(zip(keys, value.values(), strict=True)))
            if equal := _equal_tensors(snapshot):
                snapshot.notes["equal"] = json.dumps(equal)
            return snapshot, _tensors(snapshot)
        if is_optimizer(value):
            named, how = self._named(name, value)
            snapshot = optimizer_snapshot(name, named)
            count = sum(len(group["params"]) for group in named["param_groups"])
            return snapshot, f"{counted(count, 'parameter')}, matched by {how}; {_tensors(snapshot)}"
        snapshot = value_snapshot(name, value)
        detail = counted(len(value), "value") if isinstance(value, Mapping) else type(value).__name__
        return snapshot, f"{detail}; {_tensors(snapshot)}" if snapshot.tensors else detail

    def _can_store(self, source: str, key: Any, value: Any) -> bool:
        try:
            value_snapshot(EXTRA, {key: value})
        except UnsupportedValueError as error:
            self.omitted.append(Omitted(f"{source}[{key!r:.100}]", _cannot_store(error)))
            return False
        return True

    def _free_name(self, wanted: Any) -> str:
        safe = re.sub(r"[^\w-]+", "_", str(wanted)).strip("_")
        base = (_SUFFIX.sub("", safe) or safe or "item")[:30]
        for name in (base, f"old_{base}", *(f"{base}_{n}" for n in range(2, len(self.snapshots) + 3))):
            try:
                check_names([*self.snapshots, name])
            except ValueError:
                continue
            break
        return name

    def _unwrapped(self, name: str, keys: list[str]) -> list[str]:
        plain, prefixes = without_wrappers(keys)
        if prefixes:
            self.notes.append(f"Removed {some(prefixes, 5)} from the keys of {name!r}: wrappers add those.")
        return plain

    def _named(self, name: str, saved: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        """torch's form with a name for each parameter: its own if known, else "#" and its position."""
        groups = saved["param_groups"]
        given = list(dict.fromkeys(key for group in groups for key in group["params"]))
        how = "name"
        if all(isinstance(key, str) for key in given):
            names = self._known(given) or without_wrappers(given)[0]
        else:
            recorded = [each for group in groups for each in group.get("param_names", ())]
            if not (len(recorded) == len(given) and (names := self._known(recorded))):
                names, how = [f"#{index}" for index in range(len(given))], "position"
                self.notes.append(
                    f"{name!r} has no parameter names, so a load matches its state by position, as "
                    "torch does: build the optimizer with the same parameters in the same groups and order."
                )
        # DCP has made the numbers text.
        renamed = {str(key): new for key, new in zip(given, names, strict=True)}
        state = {renamed.get(str(key), key): each for key, each in saved.get("state", {}).items()}
        if not all(isinstance(state.get(each, {}), Mapping) for each in names):
            raise UnsupportedValueError("a parameter's state is not a dict")
        groups = [{**group, "params": [renamed[str(key)] for key in group["params"]]} for group in groups]
        return {**saved, "state": state, "param_groups": groups}, how

    def _known(self, names: list[str]) -> list[str]:
        """These parameter names as one of the models has them; none if no model has them all."""
        if not all(isinstance(each, str) for each in names) or len(set(names)) < len(names):
            return []
        choices = (names, without_wrappers(names)[0])
        return next((each for each in choices for keys in self._model_keys if keys.issuperset(each)), [])


def undo_text_keys(value: Any, path: str, notes: list[str]) -> None:
    """DCP makes every dict's keys text. Mend the case that is certain, and name the others."""
    if is_optimizer(value) or not isinstance(value, dict | list):
        return
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if (
            isinstance(each, dict)
            and each
            and all(re.fullmatch(r"-?[0-9]{1,18}", str(name)) for name in each)
        ):
            if key == "milestones" and is_scheduler(value):
                value[key] = Counter({int(step): count for step, count in each.items()})
                continue
            notes.append(f"The keys of {some([f'{path}{key}'])} are text in DCP, and may have been numbers.")
        undo_text_keys(each, f"{path}{key}.", notes)


def _equal_tensors(snapshot: ItemSnapshot) -> dict[str, str]:
    """For each tensor, an earlier one with the same bytes.

    Many formats store tied weights twice. Equal is not tied, so both are kept, and a model that ties the
    two learns from this that it may take either.
    """
    alike = defaultdict(list)
    for key, shards in snapshot.tensors.items():
        data = shards.pieces[0].data
        corner = data[(slice(4),) * data.ndim]
        alike[shards.dtype, shards.shape, _digest(corner)].append((key, data))
    equal = {}
    for group in alike.values():
        first: dict[bytes, str] = {}
        for key, data in group if len(group) > 1 else ():
            if (original := first.setdefault(_digest(data), key)) != key:
                equal[key] = original
    return equal


def _digest(tensor: torch.Tensor) -> bytes:
    digest = xxhash.xxh3_128()
    for buffer in stream(tensor):
        digest.update(buffer)
    return digest.digest()


def _tensors(snapshot: ItemSnapshot) -> str:
    size = sum(shards.pieces[0].data.nbytes for shards in snapshot.tensors.values())
    return f"{counted(len(snapshot.tensors), 'tensor')}, {describe_size(size)}"


def _cannot_store(error: UnsupportedValueError) -> str:
    cause = Failure.of(error).cause
    return f"It cannot be stored without a pickle, and an imported checkpoint holds none: {cause}"
