"""The pipeline of `save_file`: one object into one file, safely."""

import copy
import logging
from collections import UserDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from distckpt.comm.ranks import Ranks
from distckpt.errors import UnsupportedValueError
from distckpt.format.index import Sharing
from distckpt.format.reporting import some
from distckpt.format.single_file import safetensors_content, torch_content
from distckpt.format.snapshot import ItemSnapshot, Shards, TensorSpec
from distckpt.saving import replicas
from distckpt.saving.gathering import gathering
from distckpt.saving.ownership import WriteAssignment
from distckpt.saving.plan import compare, holdings_of, make_plan, share_of
from distckpt.state.composites import ordinary
from distckpt.state.shards import Locator, on_xla, shards_of, synchronize
from distckpt.storage import Storage

logger = logging.getLogger("distckpt")

_ITEM = "obj"


def write_file(ranks: Ranks, obj: Any, target: tuple[Storage, str] | None) -> None:
    """Rank 0 has the `target`: a directory, and the file's name in it."""
    with ranks.together("collecting tensors"):
        obj = _map_tensors(obj, "", partial(_without_subclass, Locator(), {}, sharded_only=True))
        found = _Tensors(obj, ranks.leads)
        snapshot = {_ITEM: ItemSnapshot("value", tensors=found.shards)}
        plan = make_plan(ranks, holdings_of(snapshot), "full", "")
    if (differing := replicas.check(ranks, snapshot, plan, None)) and ranks.leads:
        logger.warning(
            "ranks hold different values of what a placement replicates: %s. The file gets the first "
            "replica's. If they should be equal, check that their gradients are synchronised. To keep each "
            "rank's, use a CheckpointManager.",
            some([key or "the tensor" for _, key in differing]),
        )
    with ranks.together("comparing tensors"):
        contents = compare(ranks, share := share_of(snapshot, {}, plan), plan)
        mine = ranks.scatter(contents.assignments if contents else [], list[WriteAssignment], None, None)[0]
    ownership = contents.ownership if contents else None
    with gathering(ranks, share.assigned(mine), ownership) as whole, ranks.together("writing"):
        if target is not None:
            _write(obj, found, whole, *target)


class _Tensors:
    """The tensors in an object that have to be brought to rank 0's host. All others are only checked."""

    def __init__(self, obj: Any, leads: bool) -> None:
        self.shards: dict[str, Shards] = {}
        self.keys: dict[int, str] = {}
        self._locator = Locator()
        self._plain: list[torch.Tensor] = []
        _map_tensors(obj, "", self._note)
        if any(on_xla(piece.data) for shards in self.shards.values() for piece in shards.pieces):
            from distckpt.state.xla.adapter import to_host

            self.shards = to_host(self.shards)
        if not leads:
            self.shards = {key: each for key, each in self.shards.items() if each.sharing is Sharing.WRAPPED}
        synchronize([*self._plain, *(piece.data for each in self.shards.values() for piece in each.pieces)])

    def _note(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        label = repr(path) if path else "the tensor"
        if not self.is_elsewhere(tensor):
            self.check(tensor, label)
            self._plain.append(tensor)
        elif id(tensor) not in self.keys:
            key = self.keys[id(tensor)] = path if path not in self.shards else f"{path}#{len(self.shards)}"
            self.shards[key] = shards_of(tensor, Sharing.COMPARED, label)
        return tensor

    def is_elsewhere(self, tensor: torch.Tensor) -> bool:
        return self._locator.is_spread(tensor) or on_xla(tensor)

    def check(self, tensor: torch.Tensor, label: str = "a tensor inside an object") -> None:
        """Refuse a tensor that torch.save would write without all of its values."""
        if self.is_elsewhere(tensor):
            raise UnsupportedValueError(
                f"{label} is sharded or on XLA, and only those in dicts, lists and tuples can be gathered. "
                "Pass the object's state_dict(), or a dict."
            )
        dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
        if dense and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            shards_of(tensor, Sharing.COMPARED, label)


def _write(obj: Any, found: _Tensors, whole: dict[str, Shards], storage: Storage, name: str) -> None:
    def gathered(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in found.keys:
            return tensor
        shards = whole[f"{_ITEM}:{found.keys[id(tensor)]}"]
        return shards.fetch() if shards.fetch else shards.pieces[0].data

    size = None
    if name.lower().endswith(".safetensors"):
        obj = _map_tensors(obj, "", partial(_without_subclass, Locator(), {}, sharded_only=False))
        content, size = safetensors_content(_specs(obj, found), lambda key: gathered(obj[key]))
    else:
        done: dict[int, torch.Tensor] = {}

        def once(tensor: torch.Tensor, _path: str) -> torch.Tensor:
            if id(tensor) not in done:
                done[id(tensor)] = gathered(tensor)
            return done[id(tensor)]

        content = torch_content(_map_tensors(obj, "", once) if found.keys else obj, found.check)
    storage.make_directory("")
    storage.publish(name, content, size)


def _without_subclass(
    locator: Locator, done: dict[int, Any], tensor: torch.Tensor, path: str, *, sharded_only: bool
) -> torch.Tensor:
    """Only ordinary tensors can be gathered, or go into safetensors. Some subclasses merely wrap one."""
    is_sharded = locator.is_dtensor(tensor)
    if not locator.is_composite(tensor) or (sharded_only and not is_sharded):
        return tensor
    weight: torch.Tensor | None = done.setdefault(id(tensor), ordinary(tensor, locator))
    if weight is None:
        reason = "whose shards cannot be joined" if is_sharded else "which safetensors cannot hold"
        remedy = "Save it with a CheckpointManager" if is_sharded else "Use a file name that ends in .pt"
        raise UnsupportedValueError(
            f"{repr(path) if path else 'the tensor'} is sparse, quantized or a tensor subclass, "
            f"{reason}. {remedy}."
        )
    return weight


def _specs(obj: Any, found: _Tensors) -> dict[str, TensorSpec]:
    remedy = "Pass a state_dict(), or use a file name that ends in .pt."
    if not isinstance(obj, dict | UserDict):
        raise UnsupportedValueError(
            f"safetensors holds a dict of tensors, not a {type(obj).__name__}. {remedy}"
        )
    for key, value in obj.items():
        if not (isinstance(key, str) and isinstance(value, torch.Tensor)):
            raise UnsupportedValueError(
                f"safetensors holds only tensors under names, and {key!r} is a {type(value).__name__}. "
                f"{remedy}"
            )
        if not found.is_elsewhere(value):
            shards_of(value, Sharing.COMPARED, repr(key))
    return {key: TensorSpec(value.dtype, tuple(value.size())) for key, value in obj.items()}


def _map_tensors(
    value: Any,
    path: str,
    change: Callable[[torch.Tensor, str], torch.Tensor],
    within: tuple[int, ...] = (),
) -> Any:
    """A copy of nested containers with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value, path)
    prefix, inside = f"{path}." if path else "", (*within, id(value))
    if id(value) in within:
        return value
    if isinstance(value, dict | UserDict):
        changed = {key: _map_tensors(each, f"{prefix}{key}", change, inside) for key, each in value.items()}
        if changed := {key: each for key, each in changed.items() if each is not value[key]}:
            value = copy.copy(value)
            for key, each in changed.items():
                value[key] = each
    elif isinstance(value, list | tuple):
        items = [_map_tensors(each, f"{prefix}{at}", change, inside) for at, each in enumerate(value)]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
