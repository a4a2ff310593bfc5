"""Which saved parameter and which saved group each live one is."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn.parameter import is_lazy

from distckpt.state.models import Part
from distckpt.state.saved import GROUP, LOOSE, STATE, SavedOptimizer
from distckpt.state.targets import LoadTargets

_UNNAMED = re.compile(r"unnamed\.\d+\.(\d+)")
_FABRIC = re.compile(r"(?<=\.)_forward_module\.")


class Slot(NamedTuple):
    """One tensor in the optimizer's groups."""

    group: int
    parameter: torch.Tensor
    parts: list[Part]
    loose: bool
    """No module in the state holds it, so its value is saved with the optimizer."""
    ours: bool
    """False if its state is all on other ranks."""


def use_live_names(load: LoadTargets, slots: Sequence[Slot]) -> None:
    """Rename what was saved under other names than today's."""
    fields = load.saved.fields
    keys = {key for key in fields if key.startswith(STATE)}
    numbered = [f"{STATE}#{number}" for number in range(len(keys))]
    if keys and keys == set(numbered):
        _rename(load, _by_position(load, numbered, slots))
    elif leaked := [key for key in keys if _FABRIC.search(key)]:
        # Release 0.1.0 took Lightning Fabric's wrapper for a part of the model.
        live = {STATE + part.name for slot in slots for part in slot.parts}
        _rename(load, {key: _FABRIC.sub("", key) for key in leaked if key not in live})


def pair_groups(load: LoadTargets, slots: Sequence[Slot], count: int) -> list[int | None]:
    """For each of `count` live groups, the saved one that most of its parameters were in, if any.

    Parameters with no name are known by their group's number, so they are renamed to follow it.
    """
    source = SavedOptimizer(load)
    named = {name: each.group for name, each in source.parameters.items() if not _UNNAMED.fullmatch(name)}
    votes: list[Counter[int]] = [Counter() for _ in range(count)]
    for slot in slots:
        votes[slot.group].update(named[part.name] for part in slot.parts if part.name in named)
    pairs = [each.most_common(1)[0][0] if each else None for each in votes]
    _pair_the_nameless(pairs, source, slots, taken={*named.values()})
    for index in range(count):
        # As on a pipeline stage whose parameters are new, or all elsewhere.
        if pairs[index] is None and count == len(source.groups) and index in source.groups.keys() - pairs:
            pairs[index] = index if _in_place(pairs) else None
    if not _in_place(pairs):
        _follow(load, source, pairs)
    if (known := [each for each in pairs if each is not None]) != sorted(set(known)):
        # No group is simply new or gone, so nothing else need stop a strict load.
        for index, saved in enumerate(pairs):
            if saved not in (None, index):
                load.misfit(f"{GROUP}{index}", f"as group {saved}", f"as group {index}")
    return pairs


def _in_place(pairs: Sequence[int | None]) -> bool:
    return all(saved in (None, index) for index, saved in enumerate(pairs))


def _pair_the_nameless(
    pairs: list[int | None], source: SavedOptimizer, slots: Sequence[Slot], taken: set[int]
) -> None:
    """Groups that are empty, or hold only parameters with no name, are known by their shapes."""
    saved: dict[int, list[object]] = {index: [] for index in sorted(source.groups.keys() - taken)}
    for parameter in source.parameters.values():
        saved.get(parameter.group, []).append(parameter.shape)
    for same_place in (True, False):
        for index in (index for index, each in enumerate(pairs) if each is None):
            own = [slot for slot in slots if slot.group == index]
            shapes = [None if is_lazy(slot.parameter) else list(slot.parameter.shape) for slot in own]
            alike = [each for each in saved if saved[each] == shapes and (each == index or not same_place)]
            if alike and all(slot.loose for slot in own):
                pairs[index] = alike[0]
                del saved[alike[0]]


def _follow(load: LoadTargets, source: SavedOptimizer, pairs: Sequence[int | None]) -> None:
    names: dict[str, str] = {}
    for name, parameter in source.parameters.items():
        if found := _UNNAMED.fullmatch(name):
            group = pairs.index(parameter.group) if parameter.group in pairs else f"gone.{parameter.group}"
            names |= {kind + name: f"{kind}unnamed.{group}.{found[1]}" for kind in (STATE, LOOSE)}
    _rename(load, names)


def _by_position(load: LoadTargets, numbered: list[str], slots: Sequence[Slot]) -> dict[str, str]:
    """An optimizer imported from torch.save has #0, #1, ... for names. Pair them in order, as torch would."""
    saved = f"{len(numbered)} parameters known only by position"
    if any(part.member and part.member.original is None for slot in slots for part in slot.parts):
        load.misfit("param_groups", saved, "FSDP's flat parameters; pass it use_orig_params=True")
    elif len(numbered) != len(slots):
        load.misfit("param_groups", saved, len(slots))
    else:
        return {key: STATE + slot.parts[0].name for key, slot in zip(numbered, slots, strict=True)}
    return {}


def _rename(load: LoadTargets, names: dict[str, str]) -> None:
    fields = {names.get(key, key): tree for key, tree in load.saved.fields.items()}
    load.saved = replace(load.saved, fields=fields)
