"""From whatever a script once saved to the items of a checkpoint. Every choice made here is reported."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import xxhash

from distckpt.checkpoint import describe_size
from distckpt.convert.foreign.snapshots import module_snapshot, optimizer_snapshot, value_snapshot
from distckpt.convert.reporting import counted, some
from distckpt.errors import Failure, UnsupportedValueError
from distckpt.format.memory import stream
from distckpt.format.snapshot import ItemSnapshot
from distckpt.state.registry import check_names

EXTRA = "extra"
"""The item that collects loose values, such as the epoch."""

STEP_KEYS = ("step", "global_step", "global_steps", "steps", "iteration", "iter_num", "iter", "epoch")
_MODEL_KEYS = ("state_dict", "model_state_dict", "model_state", "net", "network", "module", "weights")

_WRAPPER = re.compile(
    r"(?:\A|(?<=\.))(_orig_mod|_orig_module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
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


class Candidate(NamedTuple):
    item: str
    source: str
    value: Any
    container: str = ""
    """What holds its values, if `source` is a list of them."""


def is_module(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and any(isinstance(each, torch.Tensor) for each in value.values())
        and all(_is_module_entry(key, each) for key, each in value.items())
    )


def _is_module_entry(key: Any, value: Any) -> bool:
    return isinstance(key, str) and (isinstance(value, torch.Tensor) or key.endswith("_extra_state"))


def is_optimizer(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and isinstance(groups := value.get("param_groups"), list)
        and isinstance(value.get("state", {}), Mapping)
        and all(isinstance(group, Mapping) and isinstance(group.get("params"), list) for group in groups)
    )


def is_scheduler(value: Any) -> bool:
    return isinstance(value, Mapping) and {"last_epoch", "_last_lr"} <= value.keys()


_ROLES = {"model": is_module, "optimizer": is_optimizer, "scheduler": is_scheduler}


def split(saved: Any, file: str) -> list[Candidate]:
    """The items in one saved object. The only model, optimizer or scheduler among them is named so."""
    loose: dict[Any, Any] = {}
    found = list(_entries(saved, "", file, loose))
    for role, fits in _ROLES.items():
        matching = [index for index, each in enumerate(found) if fits(each.value)]
        if role == "model":
            matching = [index for index in matching if found[index].item in _MODEL_KEYS] or matching
        if len(matching) == 1 and all(each.item != role for each in found):
            found[matching[0]] = found[matching[0]]._replace(item=role)
    if loose:
        found.append(Candidate(EXTRA, f"{file}: {some(loose, 8)}", loose, file))
    return found


def _entries(
    value: Any, name: str, source: str, loose: dict[Any, Any], depth: int = 0
) -> Iterator[Candidate]:
    if not isinstance(value, Mapping | type) and callable(getattr(value, "state_dict", None)):
        value = value.state_dict()
    if any(fits(value) for fits in _ROLES.values()):
        yield Candidate(name, source, value)
    elif isinstance(value, list | tuple) and value and any(all(map(fits, value)) for fits in _ROLES.values()):
        for index, each in enumerate(value):
            yield Candidate(f"{name}_{index}" if index else name, f"{source}[{index}]", each)
    elif isinstance(value, Mapping) and (depth == 0 or (depth < 4 and _is_bundle(value))):
        # A model's own keys may lie at the top, beside the optimizer and the rest.
        weights = {}
        if any("." in str(key) and is_module({key: each}) for key, each in value.items()):
            weights = {
                k: each for k, each in value.items() if k not in STEP_KEYS and _is_module_entry(k, each)
            }
            yield Candidate("model", source, weights)
        # Inner groups come last, so that of two values with one key, theirs is the one renamed.
        for key, each in sorted(value.items(), key=lambda pair: _is_bundle(pair[1])):
            if key not in weights:
                inner = f"{name}_{key}" if name and (key in loose or not _has_model(value)) else key
                yield from _entries(each, inner, f"{source}[{key!r:.100}]", loose, depth + 1)
    elif isinstance(value, Mapping) and value:
        yield Candidate(name, source, value)
    else:
        loose[name if depth else "value"] = value


def _has_model(value: Mapping[Any, Any]) -> bool:
    return any(map(is_module, value.values()))


def _is_bundle(value: Any) -> bool:
    """Whether it is a dict that only groups items, as against being one object's state."""
    optimizers = [is_optimizer(each) for each in value.values()] if isinstance(value, Mapping) else []
    return any(optimizers) and (all(optimizers) or _has_model(value))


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


def without_wrappers(keys: list[str]) -> tuple[list[str], list[str]]:
    """The keys as the bare model has them, and what was removed.

    A model may have a child called "module", so that goes only from the front of all keys at once.
    """
    prefixes = {f"{found}." for key in keys for found in _WRAPPER.findall(key)}
    plain = [_WRAPPER.sub("", key) for key in keys]
    while plain and all(key.startswith("module.") for key in plain):
        plain = [key.removeprefix("module.") for key in plain]
        prefixes.add("module.")
    return (plain, sorted(prefixes)) if len(set(plain)) == len(keys) else (keys, [])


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
