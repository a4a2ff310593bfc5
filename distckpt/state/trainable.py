"""Saving a module without the frozen weights that a new job gets from its base anyway.

Each weight that is left out leaves a fingerprint, which is the same on any layout. The ranks work these out
together, so they all leave out the same weights, and all notice another base.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import msgspec
import torch
import xxhash
from torch import nn

from distckpt.comm.ranks import Ranks, each_item
from distckpt.errors import Code, Failure, UnsupportedValueError
from distckpt.format.index import NEEDS_VERSION_2, Dims, Sharing, Tree
from distckpt.format.snapshot import ItemSnapshot, SavedItem
from distckpt.state import composites
from distckpt.state.adapter import Adapter, Restore, Wrapping, innermost
from distckpt.state.declared import PerRank, Replicated
from distckpt.state.fingerprint import combined, fingerprints
from distckpt.state.modules.adapter import ModuleAdapter
from distckpt.state.targets import malformed

logger = logging.getLogger("distckpt")

BASE_NOTE = "base"

Fingerprints = dict[str, dict[str, str]]
"""By item and key."""


@dataclass(frozen=True)
class Trainable:
    """Marks a module whose frozen weights need not be saved, as a new job loads the same base weights.

    Buffers and trainable parameters are saved, and so is any other weight that has changed since the manager
    was built. A load onto other base weights raises `StateMismatchError`.
    """

    module: nn.Module


class _Held(msgspec.Struct, array_like=True, gc=False):
    """What one rank has of one weight, which may consist of several tensors."""

    form: str
    elements: int
    pieces: list[tuple[int, Dims, int, int]]
    """Each one's tensor, offsets, number of elements and fingerprint."""


def marked_items(state: Mapping[str, Any]) -> list[str]:
    """The names of those that are `Trainable`, perhaps inside another mark."""
    return [
        name
        for name, item in state.items()
        if isinstance(item.obj if isinstance(item, PerRank | Replicated) else item, Trainable)
    ]


def trainable_module(name: str, marked: Trainable) -> nn.Module:
    if not isinstance(marked.module, nn.Module):
        raise UnsupportedValueError(
            f"state[{name!r}] is Trainable({type(marked.module).__name__}), and only a module has base "
            "weights. Pass the object itself."
        )
    return marked.module


def fingerprint_weights(
    ranks: Ranks, adapters: Mapping[str, Adapter], names: Collection[str], *, only_frozen: bool = False
) -> Fingerprints:
    """Those of the modules among `names`, on all ranks. Ends the phase.

    A weight that differs between ranks has none, so it is never left out.
    """
    modules = {name: each for name, each in adapters.items() if name in names and _module(each)}
    held = each_item("fingerprinting", modules, lambda name, each: _held(name, each, only_frozen, ranks))
    return ranks.decide(held, dict[str, dict[str, _Held]], _unite, Fingerprints)


def without_base(
    adapters: Mapping[str, Adapter], base: Fingerprints, now: Fingerprints
) -> dict[str, Adapter]:
    """Adapters that leave out the frozen weights which are `now` as in the `base`."""
    unchanged = {name: dict(each.items() & base.get(name, {}).items()) for name, each in now.items()}
    return {
        name: _LeavingOut(adapter, unchanged[name]) if unchanged.get(name) else adapter
        for name, adapter in adapters.items()
    }


def onto_base(adapters: Mapping[str, Adapter], now: Fingerprints) -> dict[str, Adapter]:
    """Adapters that accept a checkpoint's lack of the weights which the modules have `now`."""
    return {
        name: _CheckingBase(adapter, name, now[name]) if name in now else adapter
        for name, adapter in adapters.items()
    }


class _LeavingOut(Wrapping):
    def __init__(self, inner: Adapter, unchanged: dict[str, str]) -> None:
        super().__init__(inner)
        self._unchanged = unchanged

    def capture(self) -> ItemSnapshot:
        whole = self.inner.capture()
        fields = {key: field for key, field in whole.fields.items() if key not in self._unchanged}
        named = {key for field in fields.values() for key in _tensors_in(field.tree, whole)}
        note = msgspec.json.encode(self._unchanged, order="sorted").decode()
        tensors = {key: shards for key, shards in whole.tensors.items() if key in named}
        return ItemSnapshot(whole.kind, fields, tensors, whole.notes | NEEDS_VERSION_2 | {BASE_NOTE: note})


class _CheckingBase(Wrapping):
    def __init__(self, inner: Adapter, name: str, now: dict[str, str]) -> None:
        super().__init__(inner)
        self._name, self._now = name, now

    def prepare(self, saved: SavedItem) -> Restore:
        try:
            base = msgspec.json.decode(saved.notes[BASE_NOTE], type=dict[str, str])
        except (msgspec.DecodeError, RecursionError) as error:
            raise malformed("its note of the base weights is no mapping") from error
        module = _module(self)
        assert module is not None
        live = module.tree.state_dict()
        other = [key for key in base if key in live and self._now.get(key) != base[key]]
        if not all(_is_replaced(key, saved.fields) for key in other):
            other = [key for key in other if not _is_replaced(key, saved.fields)]
            more = f" and {len(other) - 1} more" if len(other) > 1 else ""
            raise Failure(
                Code.MISMATCH,
                f"state[{self._name!r}] has other base weights than the checkpoint was trained on, in "
                f"{other[0]!r:.200}{more}. Nothing was changed.",
                "Load the same base, in the same dtype, before you load the checkpoint.",
            ).error()
        if other and not module.context.rank:
            logger.warning(
                "state[%r] has other values in %.200r than the checkpoint was trained beside, as a new head "
                "has without a seed. PEFT uses the trained copy instead, except with the adapter disabled.",
                *(self._name, other[0]),
            )
        module.unchanged = base
        restore = self.inner.prepare(saved)
        return replace(restore, unclaimed=restore.unclaimed + [key for key in base if key not in live])


def _is_replaced(key: str, saved: Collection[str]) -> bool:
    """Whether it is the original that PEFT keeps of a module, of which a trained copy was saved."""
    owner, found, _ = key.partition(".original_module.")
    return bool(found) and any(each.startswith(f"{owner}.modules_to_save.") for each in saved)


def _module(adapter: Adapter) -> ModuleAdapter | None:
    return inner if isinstance(inner := innermost(adapter), ModuleAdapter) else None


def _held(name: str, adapter: Adapter, only_frozen: bool, ranks: Ranks) -> dict[str, _Held]:
    module = _module(adapter)
    assert module is not None
    if any(parameter.is_meta for parameter in module.module.parameters()):
        raise UnsupportedValueError(
            f"state[{name!r}] is on the meta device, so it has no base weights to compare. "
            "Load them first, as with distckpt.load(base, {'model': model})."
        )
    snapshot = adapter.capture()
    weights = {
        key: [snapshot.tensors[each] for each in _tensors_in(field.tree, snapshot)]
        for key, value in module.tree.state_dict().items()
        if isinstance(value, torch.Tensor) and not (only_frozen and value.requires_grad)
        if (field := snapshot.fields.get(key)) and field.sharing is not Sharing.BUFFER
    }
    pieces = [piece for tensors in weights.values() for shards in tensors for piece in shards.pieces]
    values = iter(fingerprints(pieces, ranks.progress))
    return {
        key: _Held(
            repr([(shards.dtype, tuple(shards.shape)) for shards in tensors]),
            sum(prod(shards.shape) for shards in tensors),
            [
                (number, tuple(offsets), data.numel(), next(values))
                for number, shards in enumerate(tensors)
                for offsets, data in shards.pieces
            ],
        )
        for key, tensors in weights.items()
    }


def _unite(offers: list[dict[str, dict[str, _Held]]]) -> Fingerprints:
    copies: dict[str, dict[str, list[_Held]]] = {
        name: defaultdict(list) for offer in offers for name in offer
    }
    for offer in offers:
        for name, weights in offer.items():
            for key, held in weights.items():
                copies[name][key].append(held)
    return {
        name: {key: value for key, each in weights.items() if (value := _whole(each)) is not None}
        for name, weights in copies.items()
    }


def _whole(copies: list[_Held]) -> str | None:
    """Replicas that agree count once. Any that differ make the pieces more than the whole."""
    pieces = {piece for each in copies for piece in each.pieces}
    if len({each.form for each in copies}) > 1 or sum(piece[2] for piece in pieces) != copies[0].elements:
        return None
    parts = defaultdict(list)
    for number, _, elements, value in pieces:
        if elements:
            parts[number].append(value)
    sums = [combined(parts[number]) for number in sorted(parts)]
    return xxhash.xxh3_64_hexdigest(f"{copies[0].form}{sums}".encode())


def _tensors_in(tree: Tree, snapshot: ItemSnapshot) -> Iterator[str]:
    match tree:
        case {"composite": [key, _, _, composites.SHARDS, _, _]}:  # only a note names this rank's parts
            yield from (each for each in snapshot.tensors if each.startswith(f"{key}@"))
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _tensors_in(child, snapshot)
    elif isinstance(tree, str) and tree in snapshot.tensors:
        yield tree
