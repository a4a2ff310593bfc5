"""Objects with `state_dict` and `load_state_dict`, plain dicts, tensors and generators.

Each is saved as one value, so ranks whose dicts have different keys get their own dicts back.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from distckpt.errors import StateMismatchError
from distckpt.format.index import Sharing
from distckpt.format.snapshot import ItemSnapshot, SavedItem
from distckpt.state.adapter import VALUE, Adapter, Capture, Context, Restore, home_notes
from distckpt.state.models import Models
from distckpt.state.saved import whole_value
from distckpt.state.targets import LoadTargets, tensor_key
from distckpt.state.values.reuse import TensorReuse, is_trained


class StatefulAdapter(Adapter):
    """Subclasses for other objects override `get` and `put`."""

    sharing = Sharing.COMPARED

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
        capture = Capture(self.name, VALUE, self.context.allow_pickle)
        capture.add(VALUE, self.get(), self.sharing, path="")
        capture.snapshot.notes.update(home_notes(capture.snapshot.tensors))
        return capture.snapshot

    def prepare(self, saved: SavedItem) -> Restore:
        load = LoadTargets(saved, self.context.allow_pickle)
        value = whole_value(load, TensorReuse(load, self.models, self.reusable(), must_stay=self._must_stay))
        return self._restore(load, value)

    def _restore(self, load: LoadTargets, value: Any) -> Restore:
        return load.finish(partial(self.put, value))

    def _must_stay(self, tensor: torch.Tensor) -> bool:
        return is_trained(tensor)


class DictAdapter(StatefulAdapter):
    def get(self) -> Any:
        return self.obj if type(self.obj) in (dict, OrderedDict, Counter) else dict(self.obj)

    def put(self, value: Any) -> None:
        _refill(self.obj, value, set())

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
        return super()._restore(load, {**value, **kept})


class TensorAdapter(StatefulAdapter):
    def get(self) -> Any:
        return self.obj

    def put(self, value: Any) -> None:
        """It was read in place."""

    def prepare(self, saved: SavedItem) -> Restore:
        if saved.kind != VALUE or tensor_key(saved.fields.get(VALUE)) != VALUE:
            return LoadTargets(saved, False).wrong_kind("a tensor")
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


def _refill(live: MutableMapping[Any, Any], saved: Mapping[Any, Any], used: set[int]) -> None:
    """Make `live` equal to `saved`, keeping the containers in it, to which the caller may hold references."""
    used.add(id(live))
    before = dict(live)
    live.clear()
    for key, value in saved.items():
        old: Any = before.get(key)
        if type(old) is type(value) and id(old) not in used:
            if isinstance(old, dict):
                _refill(old, value, used)
                if isinstance(old, defaultdict):
                    old.default_factory = value.default_factory
                elif isinstance(old, OrderedDict):
                    old.__dict__ = vars(value)
                value = old
            elif isinstance(old, list | set) or (isinstance(old, deque) and old.maxlen == value.maxlen):
                used.add(id(old))
                old.clear()
                (old.update if isinstance(old, set) else old.extend)(value)
                value = old
        live[key] = value
