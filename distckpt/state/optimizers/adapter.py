"""Optimizers, by parameter name. Nothing here steps one or looks at a gradient."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from distckpt.errors import UnsupportedValueError
from distckpt.format.index import Sharing
from distckpt.format.memory import Unusable
from distckpt.format.snapshot import Field, ItemSnapshot, SavedItem, Shards
from distckpt.state import composites, torch_private
from distckpt.state.adapter import (
    OPTIMIZER,
    STRIDES_NOTE,
    VALUE,
    Adapter,
    Capture,
    Context,
    Restore,
    home_notes,
)
from distckpt.state.fsdp1 import member_shards, run_of
from distckpt.state.models import Models, Part
from distckpt.state.optimizers.allocation import KERNEL_CHOICES, StateTargets
from distckpt.state.optimizers.attributes import Attributes, require_accounted_for
from distckpt.state.optimizers.groups import Slot, pair_groups, use_live_names
from distckpt.state.saved import ATTRIBUTES, CLASS, CONVERTED, EXTRA, GROUP, LOOSE, STATE, SavedOptimizer
from distckpt.state.shards import Locator
from distckpt.state.targets import LoadTargets, entries, tensor_key
from distckpt.state.values.adapter import StatefulAdapter
from distckpt.state.values.reuse import TensorReuse

logger = logging.getLogger("distckpt")

_STOCK = {name for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
_WRAPPERS = [
    ("lightning.fabric.wrappers", "_FabricOptimizer"),
    ("lightning_fabric.wrappers", "_FabricOptimizer"),
    ("lightning.pytorch.core.optimizer", "LightningOptimizer"),
    ("pytorch_lightning.core.optimizer", "LightningOptimizer"),
]
"""Classes that pose as their `optimizer` and add no state."""
_STALE_COPY = (
    "the optimizer copied the weights when it was built, and the checkpoint has no such copy that fits; "
    "load the model alone, then build the optimizer, and load again with strict=False"
)


class OptimizerAdapter(Adapter):
    def __init__(self, name: str, optimizer: Optimizer, context: Context, models: Models) -> None:
        while isinstance(optimizer, tuple(torch_private.imported(*path) for path in _WRAPPERS)):
            optimizer = optimizer.optimizer  # type: ignore[attr-defined]
        self.name = name
        self.optimizer = optimizer
        self.context = context
        self.models = models
        self.local = optimizer
        """The optimizer that has this rank's state."""
        zero = torch_private.imported("torch.distributed.optim", "ZeroRedundancyOptimizer")
        if isinstance(optimizer, zero):
            self.local = getattr(optimizer, "optim", optimizer)
            if self.local is optimizer or not isinstance(self.local, Optimizer):
                raise UnsupportedValueError(
                    f"state[{name!r}] is a ZeroRedundancyOptimizer with overlap_with_ddp=True, whose state "
                    "cannot be restored into a new one. Build it with overlap_with_ddp=False."
                )
        self.pairs: list[int | None] | None = None
        """Once a load that moves groups is prepared: the saved group that each of the optimizer's follows."""
        self._as_a_whole = StatefulAdapter(name, optimizer, context, models)

    def is_partitioned(self) -> bool:
        """Whether each rank may have state for parameters that the others have none for."""
        slots = self._slots()
        return self.local is not self.optimizer or any(slot.parts[0].member for slot in slots)

    def check(self) -> None:
        if type(self.local).state_dict is Optimizer.state_dict and not hasattr(self.local, "state"):
            self._state_dict()

    def capture(self) -> ItemSnapshot:
        packed = self._state_dict()
        states = _by_parameter(packed, self.local)
        kind = VALUE if states is None else OPTIMIZER
        capture = Capture(self.name, kind, self.context.allow_pickle, self.models.locator)
        if self._is_custom():
            capture.is_apart = composites.mixed_shards(self.local, capture.locator)
        if states is None:
            capture.add(
                VALUE,
                packed if self.local is self.optimizer else self._as_a_whole.get(),
                Sharing.COMPARED,
                path="",
            )
            capture.snapshot.notes.update(home_notes(capture.snapshot.tensors))
        else:
            self._capture_by_name(capture, packed, states)
        if self._is_custom():
            require_accounted_for(self.name, self.local, packed)
            Attributes(self.name, self.local, self.models).capture(capture, self._stored(packed))
        return capture.snapshot

    def prepare(self, saved: SavedItem) -> Restore:
        load = LoadTargets(saved, self.context.allow_pickle)
        if saved.kind == VALUE and (
            torch_private.optimizer_has_own_loading(self.local)
            or "param_groups" in (entries(saved.fields.get(VALUE)) or ())
        ):
            restore = self._as_a_whole.prepare(saved)
        elif saved.kind == OPTIMIZER:
            restore = self._prepare_by_name(load)
        else:
            return load.wrong_kind("an optimizer")
        # Attributes may list their tensors by position, so they need the very same parameters.
        fits = self._is_custom() and not (restore.missing or restore.mismatched or self.pairs)
        if ATTRIBUTES not in saved.fields or not fits:
            restore.unclaimed.extend(saved.fields.keys() & {ATTRIBUTES})
            copies = self._weight_copies(self._stored)
            restore.mismatched.update({f"{ATTRIBUTES}.{name}": _STALE_COPY for name in copies})
            return restore
        load = LoadTargets(saved, self.context.allow_pickle)
        rest = load.finish(Attributes(self.name, self.local, self.models).prepare(load))

        def apply() -> None:
            restore.apply()
            rest.apply()

        for key, pieces in rest.targets.items():
            restore.targets.setdefault(key, []).extend(pieces)
        return replace(restore, apply=apply, mismatched=rest.mismatched)

    def pass_over(self, loading: Collection[str]) -> None:
        if self.context.rank or self.models.modules.keys().isdisjoint(loading):
            return
        if names := self._weight_copies(lambda packed: None):
            logger.warning(
                "state[%r] is not being loaded, and has a copy of the weights in %s. Its next step may "
                "overwrite the loaded weights with that copy. Build it after the load.",
                self.name,
                ", ".join(names),
            )

    def _weight_copies(self, restored: Callable[[Any], Any]) -> list[str]:
        """The attributes that hold one. From the state dict, `restored` gives what the load will replace."""
        if self._is_custom():
            with suppress(Exception):  # some have no state dict to give before their first step
                return Attributes(self.name, self.local, self.models).weight_copies(
                    restored(self._state_dict())
                )
        return []

    def _is_custom(self) -> bool:
        """Torch's own optimizers keep nothing outside their state dicts."""
        return not type(self.local).__module__.startswith("torch.optim.")

    def _state_dict(self) -> Any:
        try:
            return self.local.state_dict()
        except (AttributeError, KeyError) as error:
            if type(self.local).state_dict is not Optimizer.state_dict:
                raise
            raise UnsupportedValueError(
                f"state[{self.name!r}] is a {type(self.local).__name__} that torch's state_dict cannot "
                f"describe ({error!r}): it has not called Optimizer.__init__, or has state for a tensor that "
                "is in none of its groups. Give it a state_dict and a load_state_dict of its own."
            ) from error

    def _stored(self, packed: Any) -> list[Any]:
        """All that is saved of the optimizer, apart from its attributes."""
        by_name = _by_parameter(packed, self.local) is not None
        return [packed, [group["params"] for group in self.local.param_groups] if by_name else []]

    def _capture_by_name(self, capture: Capture, packed: Any, states: dict[int | None, Any]) -> None:
        capture.add(CLASS, type(self.local).__name__, Sharing.COMPARED)
        groups = packed["param_groups"] if self.local is self.optimizer else self.optimizer.param_groups
        for index, group in enumerate(groups):
            capture.add(f"{GROUP}{index}", group_options(group), Sharing.COMPARED)
        extra = {key: value for key, value in packed.items() if key not in ("state", "param_groups")}
        if unowned := states.get(None):
            extra["state"] = unowned
        if extra:
            capture.add(EXTRA, extra, Sharing.COMPARED)
        capture.snapshot.notes.update(home_notes(capture.snapshot.tensors))
        if any(_is_converted(own, states.get(id(key))) for key, own in _state_of(self.local).items()):
            capture.add(CONVERTED, True, Sharing.COMPARED)
        add = partial(self._add_states, capture, slots := self._slots(), states)
        if self.context.outlines is None or self._is_custom() or not (found := _structure(slots, states)):
            add()
        else:
            capture.add_or_repeat(self.context.outlines, *found, add)

    def _add_states(self, capture: Capture, slots: list[Slot], states: dict[int | None, Any]) -> None:
        """What it looks at, `_structure` has to list."""
        fields, tensors, notes = capture.snapshot.fields, capture.snapshot.tensors, capture.snapshot.notes
        for group, parameter, parts, loose, ours in slots:
            if loose:
                capture.add(LOOSE + parts[0].name, parameter, Sharing.COMPARED)
            for part in parts if ours else ():
                if part.member is not None:
                    capture.forget_ties()  # a flat parameter's state is that of each of its members
                key, count = STATE + part.name, len(tensors)
                is_own = part.member is not None and composites.has_mixed_runs(self.local, part.member)
                locate = partial(_locate, capture.locator, parameter, Part(part.name) if is_own else part)
                tree = capture.encode(states.get(id(parameter), {}), key, locate)
                fields[key] = Field([group, _shape(parameter, part), tree], Sharing.COMPARED)
                if not (is_lazy(parameter) or parameter.is_contiguous()):
                    _note_mirrors(
                        notes, parameter, dict(islice(reversed(tensors.items()), len(tensors) - count))
                    )

    def _prepare_by_name(self, load: LoadTargets) -> Restore:
        slots, groups = self._slots(), self.optimizer.param_groups
        use_live_names(load, slots)
        if load.mismatched:
            return load.finish(lambda: None)
        pairs = pair_groups(load, slots, len(groups))
        load.classes.learn_from_owner(self.local)
        source = SavedOptimizer(load)
        targets = StateTargets(load, source, self.local, TensorReuse(load, self.models, None))
        options = {}
        for index, (group, pair) in enumerate(zip(groups, pairs, strict=True)):
            if pair is None:
                load.missing.append(f"{GROUP}{index}")
                continue
            options[index] = targets.options(pair, group, shared=pairs.count(pair) > 1)
            kind = source.fields.get(CLASS)
            if kind != type(self.local).__name__ and _is_foreign(options[index], self.local, kind):
                load.targets.clear()
                load.misfit(CLASS, kind or "another optimizer", type(self.local).__name__)
                return load.finish(lambda: None)
        self.pairs = self.models.regrouped[id(groups)] = None if pairs == sorted(source.groups) else pairs
        claimed = {ATTRIBUTES, CLASS, CONVERTED, EXTRA, *(f"{GROUP}{pair}" for pair in pairs)}
        states = []
        for slot in slots:
            claimed.update(STATE + part.name for part in slot.parts)
            if slot.loose:
                claimed.add(key := LOOSE + slot.parts[0].name)
                _bind_loose(load, key, slot.parameter)
            fitting = [part for part in slot.parts if _fits(load, source, slot, part, pairs[slot.group])]
            if fitting and slot.ours:
                group = options.get(slot.group) or self.optimizer.param_groups[slot.group]
                live = _state_of(self.local).get(slot.parameter, {})
                states.append((slot, targets.states(slot.parameter, slot.parts, fitting, group, live)))
        load.unclaimed = [key for key in source.fields if key not in claimed]
        extra = source.mapping(source.fields.get(EXTRA), targets.new)
        return load.finish(partial(self._apply, options, states, extra, CONVERTED in source.fields))

    def _slots(self) -> list[Slot]:
        groups = self.optimizer.param_groups
        named = self.models.parts([parameter for group in groups for parameter in group["params"]])
        local = {id(parameter) for group in self.local.param_groups for parameter in group["params"]}
        slots, seen = [], set()
        for index, group in enumerate(groups):
            unnamed = 0
            for parameter in group["params"]:
                if id(parameter) in seen:
                    continue
                seen.add(id(parameter))
                parts = named.get(id(parameter)) or [Part(f"unnamed.{index}.{unnamed}")]
                unnamed += id(parameter) not in named
                member = parts[0].member
                elsewhere = member is not None and not parts[0].elements and 0 not in member.shape
                ours = id(parameter) in local and not elsewhere
                slots.append(Slot(index, parameter, parts, id(parameter) not in named, ours))
        return slots

    def _apply(
        self,
        options: dict[int, dict[str, Any]],
        states: list[tuple[Slot, list[dict[Any, Any]]]],
        extra: dict[Any, Any],
        converted: bool,
    ) -> None:
        local = self.local
        loaded = {slot.parameter: self._merge(slot, parts) for slot, parts in states}
        kept = {key: state for key, state in _state_of(local).items() if isinstance(key, torch.Tensor)}
        state = {key: own for key, own in (kept | loaded).items() if own}
        for index, saved in options.items():
            for optimizer in {self.optimizer, local}:
                group = optimizer.param_groups[index]
                if kept and not state:  # back to before the first step, at which some add counters
                    for key in (
                        group_options(group).keys() - saved.keys() - getattr(local, "defaults", {}).keys()
                    ):
                        del group[key]
                group.update(saved)
        if torch_private.optimizer_has_own_loading(local):
            _load_state_dict(local, state, extra)
            if not converted:
                _undo_casts(local, state)
        else:
            # load_state_dict would cast the state to the parameters' dtypes, in quadratic time.
            local.state.clear()
            local.state.update(state | extra.get("state", {}))
            local.__setstate__({"state": local.state, "param_groups": local.param_groups})

    def _merge(self, slot: Slot, states: list[dict[Any, Any]]) -> dict[Any, Any]:
        """One state for a flat parameter, from those of its members."""
        fullest = max(states, key=len)
        if len(states) > 1 and any(not _alike(state, fullest) for state in states):
            logger.warning(
                "state[%r]: %s and the parameters that FSDP has flattened with it were saved at different "
                "step counts, and now share one. Pass use_orig_params=True to keep them apart.",
                self.name,
                slot.parts[0].name,
            )
        return fullest


def _state_of(optimizer: Optimizer) -> Mapping[Any, Any]:
    """One that wraps another may have none."""
    return getattr(optimizer, "state", {})


def _structure(slots: list[Slot], states: dict[int | None, Any]) -> tuple[list[Any], list[object]] | None:
    """The values that are saved for the parameters, and their roles. None if roles cannot describe them."""
    values: list[Any] = []
    roles: list[object] = []
    for group, parameter, parts, loose, ours in slots:
        state = states.get(id(parameter), {}) if ours else {}
        if parts[0].member is not None or is_lazy(parameter) or set(map(type, state)) - {str}:
            return None
        values += (parameter, *state.values()) if loose else state.values()
        strides = None if parameter.is_contiguous() else parameter.stride()
        roles.append((group, parts, loose, ours, parameter.shape, strides, *state))
    return values, roles


def _note_mirrors(notes: dict[str, str], parameter: torch.Tensor, added: Mapping[str, Shards]) -> None:
    """State with no noted strides gets those of the live parameter, as fused kernels need it to."""
    for key, shards in added.items():
        if shards.shape == parameter.shape and not shards.spread:
            notes.pop(STRIDES_NOTE + key, None)
            if (strides := shards.pieces[0].data.stride()) != parameter.stride():
                notes[STRIDES_NOTE + key] = " ".join(map(str, strides))


def _alike(one: Mapping[Any, Any], other: Mapping[Any, Any]) -> bool:
    return one.keys() == other.keys() and ("step" not in one or bool(one["step"] == other["step"]))


def _by_parameter(packed: Any, optimizer: Optimizer) -> dict[int | None, Any] | None:
    """Each parameter's state by its `id`, and the rest under None. None for a state dict of another form."""
    try:
        owners = {
            number: id(parameter)
            for saved, group in zip(packed["param_groups"], optimizer.param_groups, strict=True)
            for number, parameter in zip(saved["params"], group["params"], strict=True)
        }
        states: dict[int | None, Any] = {None: {}}
        for number, state in packed["state"].items():
            if number in owners:
                states[owners[number]] = dict(state)
            else:
                states[None][number] = state
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return states


def _is_converted(kept: Any, saved: Mapping[Any, Any] | None) -> bool:
    return saved is not None and any(kept.get(key) is not value for key, value in saved.items())


def _shape(parameter: torch.Tensor, part: Part) -> list[int] | None:
    if part.member is not None:
        return list(part.member.shape)
    return None if is_lazy(parameter) else list(parameter.shape)


def _locate(locator: Locator, parameter: torch.Tensor, part: Part, tensor: torch.Tensor) -> Shards:
    """State that mirrors its parameter is shared as the parameter is."""
    if part.group is not None:
        if part.member is None:
            if tensor.shape == parameter.shape:
                return locator.locate(tensor, Sharing.WRAPPED, part.group)
        elif tensor.shape == (part.elements,):
            return member_shards(part.member, run_of(part.member, tensor), part.group)
    return locator.locate(tensor, Sharing.COMPARED)


def _is_foreign(saved: Mapping[str, Any], optimizer: Optimizer, kind: object) -> bool:
    """Whether an optimizer of another class, or of one that was not recorded, cannot stand for this one."""
    if isinstance(kind, str) and (pair := {kind, type(optimizer).__name__}) <= _STOCK:
        return pair != {"Adam", "AdamW"}  # Adamax, say, has Adam's options and another state
    lacking = (
        getattr(optimizer, "defaults", {}).keys()
        - saved.keys()
        - {*KERNEL_CHOICES, "differentiable", "maximize"}
    )
    # A state dict from an older torch lacks options too, but has none that this optimizer does not know.
    unknown = saved.keys() - optimizer.param_groups[0].keys() - {"initial_lr"}
    return bool(lacking and (kind or unknown))


def _fits(load: LoadTargets, source: SavedOptimizer, slot: Slot, part: Part, group: int | None) -> bool:
    key, shape = STATE + part.name, _shape(slot.parameter, part)
    if (saved := source.parameters.get(part.name)) is None:
        load.missing.append(key)
        return False
    if shape is None:
        pass
    elif saved.shape is not None and saved.shape != shape:
        load.misfit(key, f"for the shape {saved.shape!r:.100}", shape)
    elif saved.shape is None or part.member is not None:
        # Factored state has a length of 1 on some axes, and cannot be flattened.
        for found in source.shapes(part.name):
            if len(found) == len(shape) and any(
                size != whole and (size != 1 or part.member) for size, whole in zip(found, shape, strict=True)
            ):
                load.misfit(key, found, tuple(shape))
    fits = key not in load.mismatched
    if fits and saved.group != group:  # its state follows it, but the options that it had cannot
        load.misfit(key, f"in group {saved.group}", f"beside those saved in group {group}")
    return fits


def _bind_loose(load: LoadTargets, key: str, parameter: torch.Tensor) -> None:
    tree = load.saved.fields.get(key)
    if (source := tensor_key(tree)) is None and not load.composites.concerns(tree, parameter):
        load.missing.append(key)
        return
    try:
        if source is None or load.composites.concerns(tree, parameter):
            load.composites.fill(tree, parameter)
            return
        shards = load.locator.locate(parameter, Sharing.COMPARED)
    except Unusable as problem:
        load.mismatched[key] = str(problem)
        return
    if shards.shape == load.spec(source).shape:
        load.bind(source, shards)
    else:
        load.misfit(key, load.spec(source).shape, shards.shape)


def _load_state_dict(optimizer: Optimizer, state: dict[torch.Tensor, Any], extra: dict[Any, Any]) -> None:
    """Go through a subclass's own loading and the hooks."""
    numbers: dict[torch.Tensor, int] = {}
    groups = [
        {**group, "params": [numbers.setdefault(parameter, len(numbers)) for parameter in group["params"]]}
        for group in optimizer.param_groups
    ]
    packed = {numbers[key]: dict(own) for key, own in state.items() if key in numbers}
    optimizer.load_state_dict({**extra, "state": packed | extra.get("state", {}), "param_groups": groups})


def _undo_casts(optimizer: Optimizer, state: dict[torch.Tensor, Any]) -> None:
    """torch's load_state_dict casts tensors to their parameter's dtype, and takes strings for sequences."""
    for parameter, saved in state.items():
        now = _state_of(optimizer).get(parameter, {})
        now.update({key: value for key, value in saved.items() if key in now and _was_cast(value, now[key])})


def _was_cast(saved: Any, now: Any) -> bool:
    if isinstance(saved, torch.Tensor):
        return isinstance(now, torch.Tensor) and now.dtype != saved.dtype
    if isinstance(saved, dict):
        return isinstance(now, dict) and any(_was_cast(saved[key], now.get(key)) for key in saved)
    if isinstance(saved, list | tuple):
        return type(now) is type(saved) and any(map(_was_cast, saved, now))
    return isinstance(saved, str) and isinstance(now, str) and now.startswith("<generator object")


def group_options(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group without its parameters, whose `param_names` depend on the wrapper."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
