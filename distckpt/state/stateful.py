"""Objects with `state_dict` and `load_state_dict`, plain dicts, tensors and generators.

Each is saved as one value, so ranks whose dicts have different keys get their own dicts back.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Mapping, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from distckpt.errors import StateMismatchError
from distckpt.format.index import Sharing
from distckpt.format.snapshot import ItemSnapshot, SavedItem, Shards
from distckpt.format.values import encode
from distckpt.state.adapter import Adapter, Context, Restore
from distckpt.state.capture import Capture, free_key
from distckpt.state.intake import VALUE, Intake, entries, tensor_key
from distckpt.state.models import Models
from distckpt.state.reading import whole_value
from distckpt.state.shards import Spread, Unusable, on_xla

_HOMES = "homes"
"""A field that says, of each tensor that was not a whole one on the CPU, where it was."""
_SHARDED, _DEVICE = "sharded", "device"


class StatefulAdapter(Adapter):
    """Subclasses for other objects override `get` and `put`."""

    sharing = Sharing.COMPARED

    def __init__(self, name: str, obj: Any, context: Context, models: Models | None = None) -> None:
        self.name = name
        self.obj = obj
        self.context = context
        self.models = models or Models()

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
        tensors = capture.snapshot.tensors
        if homes := {key: home for key, shards in tensors.items() if (home := _home(shards))}:
            capture.add(_HOMES, homes, self.sharing)
        return capture.snapshot

    def prepare(self, saved: SavedItem) -> Restore:
        intake = Intake(saved, self.context.allow_pickle)
        live = tensors_in(self.reusable())
        homes = entries(saved.fields.get(_HOMES)) if saved.kind == VALUE else None
        value = whole_value(intake, partial(self._place, intake, live, homes or {}, set()))
        return self._restore(intake, value)

    def _restore(self, intake: Intake, value: Any) -> Restore:
        return intake.finish(partial(self.put, value))

    def _must_stay(self, tensor: torch.Tensor) -> bool:
        """Whether others hold this tensor, so that a new one could not take its place."""
        return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)

    def _place(
        self,
        intake: Intake,
        live: dict[str, torch.Tensor],
        homes: dict[str, Any],
        taken: set[Hashable],
        key: str,
    ) -> torch.Tensor:
        spec = intake.spec(key)
        if (tensor := live.get(key)) is None:
            return self._new(intake, key, homes.get(key))
        identity = intake.locator.identity(tensor)
        stays = self._must_stay(tensor) or intake.locator.is_spread(tensor)
        try:
            shards = intake.locator.locate(tensor, self.sharing)
        except Unusable as problem:
            if not stays:
                return intake.fresh(key)
            intake.mismatched[key] = str(problem)
            return tensor
        if stays and shards.shape != spec.shape:
            intake.misfit(key, spec.shape, shards.shape)
            return tensor
        # A fresh object's tensors may be one another, or a model's, where the saved ones had parted.
        borrowed = identity in taken or (not self._must_stay(tensor) and self.models.hold(identity))
        if stays and borrowed:
            tensor = torch.empty_like(tensor)
            shards = intake.locator.locate(tensor, self.sharing)
        elif not stays and (borrowed or (shards.dtype, shards.shape) != spec or not _is_writable(tensor)):
            return intake.fresh(key, tensor.device)
        taken.add(identity)
        intake.bind(key, shards)
        return tensor

    def _new(self, intake: Intake, key: str, home: object) -> torch.Tensor:
        """For a tensor that the fresh object lacks, as an EMA may before its first update."""
        dtype, shape = intake.spec(key)
        if home == _SHARDED and (like := self.models.sharded_like(key, shape)) is not None:
            tensor = torch.empty_like(like, dtype=dtype)
            intake.bind(key, intake.locator.locate(tensor, self.sharing))
            return tensor
        return intake.fresh(key, self.models.device if home == _DEVICE else "cpu")


class DictAdapter(StatefulAdapter):
    def get(self) -> Any:
        return self.obj if type(self.obj) in (dict, OrderedDict, Counter) else dict(self.obj)

    def put(self, value: Any) -> None:
        _refill(self.obj, value, set())

    def _restore(self, intake: Intake, value: Any) -> Restore:
        if not isinstance(value, Mapping):
            intake.targets.clear()
            return intake.wrong_kind("a dict")
        # Other entries that the saved dict lacks were deleted before the save, and go.
        kept = {
            key: item
            for key, item in self.obj.items()
            if key not in value and isinstance(item, torch.Tensor) and self._must_stay(item)
        }
        intake.missing = list(map(str, kept))
        return super()._restore(intake, {**value, **kept})


class TensorAdapter(StatefulAdapter):
    def get(self) -> Any:
        return self.obj

    def put(self, value: Any) -> None:
        """It was read in place."""

    def prepare(self, saved: SavedItem) -> Restore:
        if saved.kind != VALUE or tensor_key(saved.fields.get(VALUE)) != VALUE:
            return Intake(saved, False).wrong_kind("a tensor")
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

    def _restore(self, intake: Intake, value: Any) -> Restore:
        state = self.get()
        if not isinstance(value, torch.Tensor) or (value.dtype, value.shape) != (state.dtype, state.shape):
            intake.targets.clear()
            return intake.wrong_kind(f"the state of a generator on {self.obj.device.type}")
        return super()._restore(intake, value)


def tensors_in(value: Any, path: str = "") -> dict[str, torch.Tensor]:
    """The tensors in a value, under the keys that a save would give them, were none tied."""
    found: dict[str, torch.Tensor] = {}

    def put(at: str, tensor: torch.Tensor) -> str:
        found[free_key(at, found)] = tensor
        return at

    # What a fresh object holds beside its tensors is about to be replaced, and need not be savable.
    with suppress(TypeError):
        encode(value, path, put, allow_pickle=True)
    return found


def _home(shards: Shards) -> str | None:
    if isinstance(shards, Spread):
        return _SHARDED
    return None if shards.pieces[0].data.is_cpu else _DEVICE


def _is_writable(tensor: torch.Tensor) -> bool:
    if on_xla(tensor):
        return True
    return not tensor.requires_grad and (tensor.is_contiguous() or 0 not in tensor.stride())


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
                value = old
            elif isinstance(old, list | set) or (isinstance(old, deque) and old.maxlen == value.maxlen):
                used.add(id(old))
                old.clear()
                (old.update if isinstance(old, set) else old.extend)(value)
                value = old
        live[key] = value
