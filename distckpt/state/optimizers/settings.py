"""The optimizer options that a script asks for, beside those that a checkpoint brings back.

A checkpoint notes two values for each option: what its job's script asked for, and the base that the run was
following. They differ when a job has resumed without `keep_options` after its script was changed.
"""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch.optim import Optimizer

from distckpt.errors import StateMismatchError
from distckpt.format.snapshot import SavedItem
from distckpt.state.adapter import Adapter, Restore, Wrapping, innermost
from distckpt.state.optimizers import schedules
from distckpt.state.optimizers.adapter import OptimizerAdapter
from distckpt.state.optimizers.allocation import KERNEL_CHOICES

logger = logging.getLogger("distckpt")

_NOTE = "settings"
_USUAL = ("lr", "weight_decay", "eps", "betas", "momentum")
"""Without a note, only these are compared: optimizers keep counters among their other options."""
_CYCLED = ("betas", "momentum")

Values = dict[str, Any]


class _Group(msgspec.Struct, frozen=True):
    script: Values
    base: Values


_Followed = dict[int, _Group]
"""By the index of a live group, the note on the saved one that it follows."""


class Settings:
    """Follows the optimizers of one state, from when they are first seen."""

    def __init__(self, warns: bool) -> None:
        self._warns = warns
        self.notes: dict[str, dict[str, str]] = {}
        """What a save adds to the notes of each optimizer."""
        self._groups: dict[str, list[_Group]] = {}
        self._loaded: dict[str, _Followed] = {}
        """Of the optimizers that the load under way has filled."""

    def follow(self, adapters: Mapping[str, Adapter], keep: Collection[str] = ()) -> dict[str, Adapter]:
        """The same adapters, ready for `after_load`. Refuses what cannot be kept."""
        optimizers = _optimizers(adapters)
        known = {
            option for each in optimizers.values() for group in each.param_groups for option in _values(group)
        }
        if optimizers and (unknown := [option for option in keep if option not in known]):
            raise StateMismatchError(
                f"keep_options has {unknown[0]!r}, which no optimizer in `state` has. "
                f"Choose from {sorted(known)}."
            )
        followed = dict(adapters)
        for name, optimizer in optimizers.items():
            groups = self._groups.setdefault(name, [])
            for group in optimizer.param_groups[len(groups) :]:
                groups.append(_Group(_values(group), _values(group)))
            if "lr" in keep:
                schedules.require_scalable(_schedulers(adapters, optimizer))
            if cycled := [
                each for each in _CYCLED if each in keep and "max_momentum" in optimizer.param_groups[0]
            ]:
                raise StateMismatchError(
                    f"a scheduler sets {cycled[0]!r} of state[{name!r}] at every step. "
                    "Leave it out of keep_options."
                )
            plateau = "lr" in keep and schedules.hides_base(_schedulers(adapters, optimizer))
            followed[name] = _ReadingNote(adapters[name], name, self._loaded, needs_note=plateau)
        self._renew_notes()
        return followed

    def after_load(self, adapters: Mapping[str, Adapter], keep: Collection[str] | None) -> None:
        """Put back the options in `keep`, and warn of other changes. With None, do neither."""
        for name, optimizer in _optimizers(adapters).items():
            if (saved := self._loaded.pop(name, None)) is None:
                continue
            groups, schedulers, ignored = self._groups[name], _schedulers(adapters, optimizer), {}
            for index, (group, ours) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
                theirs = saved.get(index) or _unnoted(group, ours, schedulers)
                base = ours.script | {key: value for key, value in theirs.base.items() if key in ours.script}
                for option, value in ours.script.items():
                    if option in (keep or ()) and value != base[option]:
                        _change(optimizer, index, option, base[option], value, schedulers)
                        base[option] = value
                    elif value != base[option] and value != theirs.script.get(option, value):
                        ignored[option] = f"{option}={value}, but the run goes on with {base[option]}"
                groups[index] = _Group(ours.script, base)
            if ignored and keep is not None and self._warns:
                logger.warning(
                    "for state[%r], this script asks for %s. To use the script's, "
                    "call resume(keep_options=%r).",
                    name,
                    "; and for ".join(ignored.values()),
                    [*keep, *ignored],
                )
        self._renew_notes()

    def _renew_notes(self) -> None:
        self.notes = {
            name: {_NOTE: msgspec.json.encode(each).decode()} for name, each in self._groups.items()
        }


class _ReadingNote(Wrapping):
    def __init__(self, inner: Adapter, name: str, loaded: dict[str, _Followed], needs_note: bool) -> None:
        super().__init__(inner)
        self._name, self._loaded, self._needs_note = name, loaded, needs_note

    def prepare(self, saved: SavedItem) -> Restore:
        restore, note = self.inner.prepare(saved), saved.notes.get(_NOTE, "")
        if self._needs_note and not _decode(note):
            raise StateMismatchError(
                f"this checkpoint does not say from which rate ReduceLROnPlateau began, so the rate of "
                f"state[{self._name!r}] cannot be scaled. Resume without keep_options, "
                "then set each group's 'lr'."
            )

        groups = dict(enumerate(_decode(note)))
        if pairs := getattr(innermost(self.inner), "pairs", None):
            groups = {index: groups[pair] for index, pair in enumerate(pairs) if pair in groups}

        def apply() -> None:
            restore.apply()
            self._loaded[self._name] = groups

        return replace(restore, apply=apply)


def _optimizers(adapters: Mapping[str, Adapter]) -> dict[str, Optimizer]:
    inner = {name: innermost(adapter) for name, adapter in adapters.items()}
    return {
        name: each.optimizer
        for name, each in inner.items()
        if isinstance(each, OptimizerAdapter) and hasattr(each.optimizer, "param_groups")
    }


def _schedulers(adapters: Mapping[str, Adapter], optimizer: Optimizer) -> dict[str, Any]:
    """The items that drive this optimizer, which they may hold through a wrapper."""
    objects = {name: getattr(innermost(adapter), "obj", None) for name, adapter in adapters.items()}
    return {
        name: each
        for name, each in objects.items()
        if hasattr(each, "step")
        and getattr(getattr(each, "optimizer", None), "param_groups", None) is optimizer.param_groups
    }


def _values(group: Mapping[str, Any]) -> Values:
    """A group's plain options, as JSON would give them back. Under a scheduler, "lr" is the base rate."""
    values = {**group, "lr": group["initial_lr"]} if "initial_lr" in group else dict(group)
    plain = {
        key: _plain(value)
        for key, value in values.items()
        if isinstance(key, str) and key not in ("params", "param_names", "initial_lr", *KERNEL_CHOICES)
    }
    return {key: value for key, value in plain.items() if value is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return None if None in (items := list(map(_plain, value))) else items
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta:
        value = value.item()
    if isinstance(value, float):
        return float(value) if abs(value) < float("inf") else None
    return value if type(value) is bool or (type(value) is int and abs(value) < 2**63) else None


def _decode(note: str) -> list[_Group]:
    with suppress(msgspec.DecodeError, RecursionError):  # a note is no part of the state
        groups = msgspec.json.decode(note, type=list[_Group])
        if all(type(group.base.get("lr", 0)) in (int, float) for group in groups):
            return groups
    return []


def _unnoted(group: Mapping[str, Any], ours: _Group, schedulers: Mapping[str, Any]) -> _Group:
    """What the loaded options themselves show, for a checkpoint that has no note on this group."""
    base = _values(group)
    for option in _CYCLED if "max_momentum" in group else ():
        base.pop(option, None)
    if schedules.hides_base(schedulers):
        base.pop("lr", None)
    return _Group({key: value for key, value in base.items() if key in _USUAL}, base)


def _change(
    optimizer: Optimizer, index: int, option: str, old: Any, new: Any, schedulers: Mapping[str, Any]
) -> None:
    group = optimizer.param_groups[index]
    if option == "lr":
        schedules.rebase(group, index, old, new, schedulers.values())
    else:
        schedules.assign(group, option, new)
