"""What each kind of value holds, and how a live one takes on the content of a saved one."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash

from distckpt.errors import UnsupportedValueError
from distckpt.format.index import Sharing, Tree
from distckpt.format.memory import Unusable, stream
from distckpt.format.values import generators, records
from distckpt.format.values.encoder import Encoder
from distckpt.format.values.tables import levels
from distckpt.format.values.types import FEWEST_ROWS, LEAVES, NAMESPACES
from distckpt.state import composites, torch_private
from distckpt.state.shards import Locator, dense, on_xla, resolved

_DICTS = (dict, OrderedDict, Counter, defaultdict)
_LISTED = {*_DICTS, list, tuple, deque}
_WITH_FIELDS = (records.DATACLASS, records.PYDANTIC, records.NAMED_TUPLE)
_MUTABLE = {*_DICTS, list, set, deque, np.ndarray, *NAMESPACES.values(), *generators.KINDS}


def entries(value: Any, is_item: bool = False) -> Mapping[Any, Any]:
    """What a value holds, by key, position or name. Numbers and text are left out.

    So is all that a long container holds, if no part of it can change.
    """
    kind = type(value)
    if kind is np.ndarray or (kind in _LISTED and len(value) >= FEWEST_ROWS and not holds_mutable(value)):
        return {}
    if kind in _DICTS or (
        is_item and isinstance(value, Mapping) and records.kind_of(kind) != records.OMEGACONF
    ):
        held = value
    elif kind in (list, tuple, deque):
        held = {} if LEAVES.issuperset(map(type, value)) else dict(enumerate(value))
    elif kind in NAMESPACES.values():
        held = vars(value)
    else:
        held = records.take_apart(value).data if records.kind_of(kind) in _WITH_FIELDS else {}
    return {key: each for key, each in held.items() if type(each) not in LEAVES}


def entries_holding(value: Any, ids: set[int]) -> Mapping[Any, Any]:
    """Those of its `entries` that are or hold one of these objects, and some of their neighbours."""
    if not ids:
        return {}
    if len(held := entries(value)) < FEWEST_ROWS:
        return held
    keys, values, size = list(held), list(held.values()), 1 + len(held) // 1024
    found: dict[Any, Any] = {}
    for start in range(0, len(keys), size):
        part = values[start : start + size]
        if not all(ids.isdisjoint(map(id, group)) for _, group in levels(part)):
            found.update(zip(keys[start : start + size], part, strict=True))
    return found


def holds_mutable(container: Any) -> bool:
    held = container.values() if isinstance(container, dict) else container
    return any(is_mutable(next(iter(group))) for _, group in levels(held))


def is_mutable(value: Any) -> bool:
    """Whether it is of a type that a load updates in place."""
    if type(value) in _MUTABLE or isinstance(value, torch.Tensor):
        return True
    kind = records.kind_of(type(value))
    return kind == records.OMEGACONF or (kind in _WITH_FIELDS[:2] and not records.is_frozen(value))


def has_content(item: Any) -> bool:
    """Whether `refill` can change an item. A frozen dataclass counts, since nothing could take its place."""
    return records.kind_of(type(item)) in (None, records.DATACLASS, records.PYDANTIC, records.OMEGACONF)


def is_writable(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary tensor with memory of its own for each element."""
    with suppress(Unusable):
        return 0 not in dense(tensor).stride() or tensor.is_contiguous()
    return False


def can_take(live: Any, saved: Any) -> bool:
    """Whether `refill` can make `live` equal to `saved`. Neither is a tensor."""
    kind = type(live)
    if records.kind_of(kind) == records.OMEGACONF and type(saved) in (kind, dict):
        with suppress(Exception):  # a typed config may turn a value down, or convert it
            _update_config(trial := copy.deepcopy(live), data := _config_data(saved))
            return (result := _config_data(trial)) == data or equal(result, data)
        return False
    if kind is not type(saved):
        return False
    if kind in generators.KINDS:
        return generators.can_follow(live, saved)
    if kind is np.ndarray:
        return bool(live.flags.writeable and (live.dtype, live.shape) == (saved.dtype, saved.shape))
    return kind is not deque or bool(live.maxlen == saved.maxlen)


def refill(target: Any, saved: Any, changed: Mapping[Any, Any], kept: Collection[str] = ()) -> Any:
    """Give `target` the content of `saved`, with other values for the `changed` entries.

    `target` may be `saved` itself, and keeps its `kept` fields. A tuple is returned anew.
    """
    kind, record_kind = type(target), records.kind_of(type(target))
    if record_kind in _WITH_FIELDS and kind is type(saved):
        record, own = records.take_apart(saved), records.take_apart(target).data
        record.data.update({**changed, **{name: own[name] for name in kept if name in own}})
        if record_kind == records.NAMED_TUPLE:
            return records.put_together(kind, record)
        records.refill(target, record)
    elif record_kind == records.OMEGACONF:
        _update_config(target, _config_data(saved))
    elif kind in generators.KINDS:
        generators.follow(target, saved)
    elif kind in NAMESPACES.values():
        refill(vars(target), vars(saved), changed)
    elif isinstance(target, MutableMapping):
        pairs = {**saved, **changed}
        target.clear()
        if kind is dict:
            target.update(pairs)
        else:
            for key, each in pairs.items():
                target[key] = each
        if isinstance(target, defaultdict) and isinstance(saved, defaultdict):
            target.default_factory = saved.default_factory
        elif kind is OrderedDict and type(saved) is OrderedDict:
            target.__dict__ = dict(vars(saved))
    else:
        items = [changed.get(at, each) for at, each in enumerate(saved)] if changed else saved
        items = list(items) if items is target else items
        if kind is tuple:
            return tuple(items)
        target.clear()
        (target.update if kind is set else target.extend)(items)
    return target


def equal(one: Any, other: Any) -> bool:
    """In types and bits. Of a sharded tensor, it looks at this rank's shard."""
    if one is other:
        return True
    if (kind := type(one)) is type(other):  # the commonest, without the work of encoding them
        if kind in LEAVES:
            return bool(repr(one) == repr(other) if kind is float else one == other)
        if kind is tuple:
            return len(one) == len(other) and all(map(equal, one, other))
        if kind is np.ndarray and one.dtype.kind in "biufc" and one.size < 4096:
            return (one.dtype, one.shape) == (other.dtype, other.shape) and one.tobytes() == other.tobytes()
    try:
        (tree, tensors), (other_tree, others) = _flat(one), _flat(other)
    except UnsupportedValueError:
        return False
    return tree == other_tree and all(
        _digest(mine) == _digest(theirs) for mine, theirs in zip(tensors, others, strict=True)
    )


def _digest(tensor: torch.Tensor) -> bytes:
    digest = xxhash.xxh3_128()
    for buffer in stream(tensor.cpu() if on_xla(tensor) else tensor):
        digest.update(buffer)
    return digest.digest()


def _flat(value: Any) -> tuple[bytes, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []
    locator = Locator()

    def put(_: str, tensor: torch.Tensor) -> Tree:
        if locator.is_composite(tensor):
            local = torch_private.local_tensor(tensor) if locator.is_dtensor(tensor) else tensor
            return [list(tensor.shape), encoder.encode(tuple(composites.take_apart(local)))]
        shards = resolved(locator.locate(tensor, Sharing.COMPARED))
        tensors.extend(data for _, data in shards.pieces)
        return [str(shards.dtype), shards.shape, [offsets for offsets, _ in shards.pieces]]

    encoder = Encoder("", put, allow_pickle=True, as_data=True)
    return msgspec.json.encode(encoder.encode(value)), tensors


def _config_data(config: Any) -> Any:
    return records.take_apart(config).data if records.kind_of(type(config)) else config


def _update_config(config: Any, data: Any) -> None:
    """Key by key, so that nested configs stay the same objects and keep their types. Nothing is resolved."""
    library, own = records.omegaconf(), _config_data(config)
    with library.flag_override(config, ["readonly", "struct"], False):
        if isinstance(data, dict):
            for key in own.keys() - data.keys():
                del config[key]
        elif len(own) > len(data):
            for _ in range(len(own) - len(data)):
                del config[len(config) - 1]
        for key, each in data.items() if isinstance(data, dict) else enumerate(data):
            if key not in (own if isinstance(own, dict) else range(len(own))):
                config.__setitem__(key, each) if isinstance(own, dict) else config.append(each)
            elif type(own[key]) is type(each) and type(each) in (dict, list):
                _update_config(config[key], each)
            elif not equal(own[key], each):
                config[key] = each
