"""Objects with `state_dict` and `load_state_dict`, and plain values: dicts, configs, tensors and generators.

Each is saved as one value, so ranks whose dicts have different keys get their own dicts back.
"""

import json
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np
import torch

from distckpt.errors import StateMismatchError, UnsupportedValueError
from distckpt.format.index import Sharing
from distckpt.format.snapshot import Field, ItemSnapshot, SavedItem
from distckpt.format.values import generators, records
from distckpt.format.values.table_encoder import NoTable, as_table
from distckpt.format.values.tables import Pool
from distckpt.format.values.types import LEAVES, NAMESPACES
from distckpt.state.adapter import VALUE, Adapter, Capture, Context, Restore, home_notes
from distckpt.state.models import Models
from distckpt.state.packs import pack
from distckpt.state.saved import whole_value
from distckpt.state.targets import LoadTargets, tensor_key
from distckpt.state.values import aliases, containers
from distckpt.state.values.handover import Handover
from distckpt.state.values.paths import Paths
from distckpt.state.values.reuse import TensorReuse, is_trained
from distckpt.state.values.updates import SHARED_FIELD, SHARED_NOTE, Updates

_FEW = 1000


def capture_value(
    name: str, value: Any, sharing: Sharing, allow_pickle: bool, *, as_data: bool = False
) -> tuple[ItemSnapshot, Pool]:
    """An item that is one value, and what its tables hold."""

    def attempt(with_tables: bool) -> tuple[ItemSnapshot, Pool]:
        capture, pool = Capture(name, VALUE, allow_pickle), Pool()
        capture.as_data, capture.as_table = as_data, partial(as_table, pool) if with_tables else None
        capture.add(VALUE, value, sharing, path="")
        capture.snapshot.notes.update(home_notes(tensors := capture.snapshot.tensors))
        tensors.update({key: msgspec.structs.replace(tensors[key], copied=True) for key in pool.blocks})
        if pool.packs:
            pack(pool, tensors, capture.named)
        return capture.snapshot, pool

    with suppress(NoTable):
        return attempt(True)
    return attempt(False)


class StatefulAdapter(Adapter):
    """Subclasses for other objects override `get` and `put`."""

    sharing = Sharing.COMPARED
    as_data = False
    """See `Capture`."""

    def __init__(self, name: str, obj: Any, context: Context, models: Models) -> None:
        self.name = name
        self.obj = obj
        self.context = context
        self.models = models

    def get(self) -> Any:
        """The state to save."""
        return self.obj.state_dict()

    def put(self, value: Any) -> None:
        """Take on a saved state."""
        self.obj.load_state_dict(value)

    def reusable(self) -> Any:
        """A state whose tensors a load may fill. The object may have none to give before it has been used."""
        with suppress(Exception):
            return self.get()
        return None

    def capture(self) -> ItemSnapshot:
        snapshot, _ = self._capture(self.get())
        if snapshot.tensors and type(self) is StatefulAdapter:
            snapshot.notes.update(aliases.note_on(self.obj))
        return snapshot

    def _capture(self, value: Any) -> tuple[ItemSnapshot, Pool]:
        return capture_value(self.name, value, self.sharing, self.context.allow_pickle, as_data=self.as_data)

    def prepare(self, saved: SavedItem) -> Restore:
        load = LoadTargets(saved, self.context.allow_pickle)
        load.classes.learn_from_owner(self.obj)
        reuse = TensorReuse(load, self.models, self.reusable(), "", self._must_stay, self._must_wait(load))
        reuse.needs_strides = not isinstance(self, PlainAdapter)  # its load_state_dict may keep what it gets
        if type(self) is not StatefulAdapter:
            return self._restore(load, whole_value(load, reuse))
        reuse.handover = handover = Handover(self.obj, self.models)
        restore = self._restore(load, whole_value(load, reuse))
        return replace(restore, apply=partial(handover.run, restore.apply))

    def _restore(self, load: LoadTargets, value: Any) -> Restore:
        return load.finish(partial(self.put, value))

    def _must_stay(self, tensor: torch.Tensor) -> bool:
        return is_trained(tensor)

    def _must_wait(self, load: LoadTargets) -> Callable[[torch.Tensor, bool], bool]:
        were_apart = aliases.were_apart(self.obj, load.saved)
        return lambda tensor, must_stay: not must_stay and were_apart(tensor)


class PlainItems:
    """The items of one call that have no loading code. They may share objects with each other."""

    def __init__(self, state: Mapping[str, Any], models: Models) -> None:
        self.state, self._models = state, models
        self.objects: dict[str, Any] = {}
        self._captured: dict[str, tuple[ItemSnapshot, Pool]] = {}

    @cached_property
    def updates(self) -> Updates:
        return Updates(self.objects, self.state, self._models)

    def note(self, name: str, snapshot: ItemSnapshot, pool: Pool, has_peers: bool) -> None:
        """Once all items are captured, tell each snapshot which of its paths lead to what others do too.

        A note is the same for all ranks, so with `has_peers`, or with more to say, it goes into a field.
        """
        self._captured[name] = snapshot, pool
        if has_peers or pool.batches:
            snapshot.fields[SHARED_FIELD] = Field([], Sharing.BUFFER)
        if len(self._captured) < len(self.objects):
            return
        pools = {name: pool for name, (_, pool) in self._captured.items()}
        paths = Paths(self.objects, self._models, pools) if self._may_share() else None
        while self._captured:
            name, (snapshot, _) = self._captured.popitem()
            labels = json.dumps(paths.labels[name], sort_keys=True) if paths else "{}"
            if SHARED_FIELD in snapshot.fields:
                overlaps = msgspec.json.encode(sorted(paths.overlaps[name]) if paths else []).decode()
                snapshot.fields[SHARED_FIELD].tree.extend([labels, overlaps])
            else:
                snapshot.notes[SHARED_NOTE] = labels

    def _may_share(self) -> bool:
        """Most states have only numbers and text, in dicts and lists of their own."""
        pending, seen = list(self.objects.values()), set()
        while pending:
            if type(value := pending.pop()) not in (dict, list) or id(value) in seen:
                return True
            seen.add(id(value))
            held = value.values() if type(value) is dict else value
            if not (kinds := set(map(type, held))) <= {*LEAVES, dict, list} or len(seen) > _FEW:
                return True
            pending += [] if kinds <= LEAVES else [each for each in held if type(each) not in LEAVES]
        return False


class PlainAdapter(StatefulAdapter):
    """An item with no loading code. The registry has it `join` the others."""

    peers: PlainItems

    def join(self, peers: PlainItems) -> None:
        self.peers, peers.objects[self.name] = peers, self.obj

    def get(self) -> Any:
        return self.obj

    def put(self, value: Any) -> None:
        self.peers.updates.apply(self.name)

    def capture(self) -> ItemSnapshot:
        snapshot, pool = self._capture(self.get())
        self.peers.note(self.name, snapshot, pool, self.context.world_size > 1)
        return snapshot

    def _restore(self, load: LoadTargets, value: Any) -> Restore:
        (updates := self.peers.updates).offer(self.name, value, load)
        return replace(super()._restore(load, value), is_late=updates.waits_for_modules(self.name))

    def _must_wait(self, load: LoadTargets) -> Callable[[torch.Tensor, bool], bool]:
        return self.peers.updates.must_wait(self.name, load)


class ObjectAdapter(PlainAdapter):
    """A dataclass, a config, a random generator or the like."""

    as_data = True

    @staticmethod
    def takes(obj: Any) -> bool:
        kind = type(obj)
        if isinstance(obj, np.generic | dict):
            return False
        if isinstance(obj, Mapping):
            return records.kind_of(kind) == records.OMEGACONF
        return kind in generators.KINDS or kind in NAMESPACES.values() or records.kind_of(kind) is not None

    def join(self, peers: PlainItems) -> None:
        if not (containers.has_content(self.obj) or isinstance(peers.state, MutableMapping)):
            raise UnsupportedValueError(
                f"state[{self.name!r}] is a {type(self.obj).__name__}, which a load has to replace. "
                "Make the state a dict."
            )
        super().join(peers)

    def _restore(self, load: LoadTargets, value: Any) -> Restore:
        if not containers.can_take(self.obj, value):
            found = records.name_of(type(value)).removeprefix("builtins.")
            other = "another form of " * (type(value) is type(self.obj))
            load.misfit("", f"{other}a {found}", f"a {type(self.obj).__name__}")
            return Restore({}, lambda: None, mismatched=load.mismatched)
        return super()._restore(load, value)


class DictAdapter(PlainAdapter):
    def get(self) -> Any:
        return self.obj if type(self.obj) in (dict, OrderedDict, Counter) else dict(self.obj)

    def _capture(self, value: Any) -> tuple[ItemSnapshot, Pool]:
        snapshot, pool = super()._capture(value)
        if type(self.obj) is defaultdict:
            pool.stands_for(self.obj, value)
        return snapshot, pool

    def _restore(self, load: LoadTargets, value: Any) -> Restore:
        if not isinstance(value, Mapping):
            load.targets.clear()
            return load.wrong_kind("a dict")
        # Other entries that the saved dict lacks were deleted before the save, and go.
        kept = {
            key: item
            for key, item in self.obj.items()
            if key not in value and isinstance(item, torch.Tensor) and self._must_stay(item)
        }
        load.missing = list(map(str, kept))
        load.pool.stands_for(whole := {**value, **kept}, value)
        return super()._restore(load, whole)


class TensorAdapter(PlainAdapter):
    def put(self, value: Any) -> None:
        """It was read in place."""

    def prepare(self, saved: SavedItem) -> Restore:
        load, tree = LoadTargets(saved, False), saved.fields.get(VALUE)
        if saved.kind != VALUE or not (tensor_key(tree) == VALUE or load.composites.concerns(tree, self.obj)):
            return load.wrong_kind("a tensor")
        return super().prepare(saved)

    def _must_stay(self, tensor: torch.Tensor) -> bool:
        return True


class GeneratorAdapter(StatefulAdapter):
    def get(self) -> Any:
        return self.obj.get_state()

    def put(self, value: Any) -> None:
        try:
            self.obj.set_state(value)
        except RuntimeError as error:
            raise StateMismatchError(f"state[{self.name!r}] refused its saved state: {error}") from error

    def _restore(self, load: LoadTargets, value: Any) -> Restore:
        state = self.get()
        if not isinstance(value, torch.Tensor) or (value.dtype, value.shape) != (state.dtype, state.shape):
            load.targets.clear()
            return load.wrong_kind(f"the state of a generator on {self.obj.device.type}")
        return super()._restore(load, value)
