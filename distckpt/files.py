"""`save_file`: one object into one file, safely."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from distckpt import options
from distckpt.catalog.finding import PathLike
from distckpt.errors import UnsupportedValueError
from distckpt.format.index import Sharing
from distckpt.format.memory import synchronize
from distckpt.format.planners import Deferred, Pieces
from distckpt.format.single import safetensors_content, torch_content
from distckpt.format.snapshot import ItemSnapshot, Shards, TensorSpec
from distckpt.runtime.failure import CHECKING_ARGUMENTS
from distckpt.runtime.ranks import connected
from distckpt.state.shards import Locator, shards_of
from distckpt.storage import Storage, open_file
from distckpt.transfer.gathering import Gathering
from distckpt.transfer.planning import Planner
from distckpt.transfer.progress import reporting

_ITEM = "obj"


def save_file(
    obj: Any,
    path: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = 600,
    process_group: dist.ProcessGroup | None = None,
    distributed: bool = True,
) -> None:
    """The safe form of `torch.save`. Every rank calls it, and rank 0's object is written.

    Sharded and XLA tensors are gathered, and the file is replaced in one step. A name that ends in
    `.safetensors` gives safetensors, any other torch's format.
    """
    call = "distckpt.save_file()"
    distributed, timeout = options.flag("distributed", distributed), options.seconds(timeout)
    with connected(call, process_group, distributed, timeout) as ranks, ranks.meeting(call):
        with ranks.together(CHECKING_ARGUMENTS):
            if ranks.leads:
                storage, name = open_file(path, options.storage_options(storage_options), for_writing=True)
        with ranks.together("collecting tensors"):
            found = _Tensors(obj, ranks.leads)
        planner = Planner("full")
        owned, compared = planner.share_out(ranks, {_ITEM: ItemSnapshot("value", tensors=found.shards)})
        gathering = Gathering(ranks, owned | planner.compare(ranks, compared, {})[0])
        with gathering.serving(), ranks.together("writing"):
            if ranks.leads:
                with reporting(ranks, [storage]):
                    _write(obj, found, gathering.whole(planner.placement), storage, name)


class _Tensors:
    """The tensors in an object that have to be brought to rank 0's host. All others are only checked."""

    def __init__(self, obj: Any, leads: bool) -> None:
        self.shards: dict[str, Shards] = {}
        self.keys: dict[int, str] = {}
        self._locator = Locator()
        self._plain: list[torch.Tensor] = []
        _map_tensors(obj, "", self._note)
        if any(_on_xla(piece.data) for shards in self.shards.values() for piece in shards.pieces):
            from distckpt.state.xla import to_host

            to_host(self.shards)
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
        return self._locator.is_spread(tensor) or _on_xla(tensor)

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


def _on_xla(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "xla"


def _write(obj: Any, found: _Tensors, whole: dict[str, Pieces], storage: Storage, name: str) -> None:
    def gathered(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in found.keys:
            return tensor
        pieces = whole[f"{_ITEM}:{found.keys[id(tensor)]}"]
        return pieces.produce() if isinstance(pieces, Deferred) else pieces.pieces[0].data

    size = None
    if name.lower().endswith(".safetensors"):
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
