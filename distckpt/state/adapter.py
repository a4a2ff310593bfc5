"""The contract between the pipelines and each kind of live object, and how an adapter builds its snapshot."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch

from distckpt.errors import UnsupportedValueError, concerning
from distckpt.format.index import NEEDS_VERSION_2, Dims, Sharing, Tree
from distckpt.format.memory import Unusable
from distckpt.format.snapshot import Field, ItemSnapshot, Piece, SavedItem, Shards, Targets
from distckpt.format.values.encoder import Encoder
from distckpt.state.composites import Splitter
from distckpt.state.shards import Locator, resolved

MODULE, OPTIMIZER, VALUE = "module", "optimizer", "value"
"""Kinds of item. A module has a field for each key, and a value has one field, which is named VALUE too."""

STRIDES_NOTE = "strides."
"""Before the key of a tensor that is not laid out row by row. Kernels round differently on other strides."""

HOME_NOTE = "home."
WAS_SHARDED, WAS_ON_DEVICE = "sharded", "device"


T = TypeVar("T")
Locate = Callable[[torch.Tensor], Shards]


class Outline(NamedTuple):
    """What a capture made of an item's tensors. It refers to none of them, so it keeps no memory alive."""

    structure: object
    """All that it depends on."""
    fields: dict[str, Field]
    notes: dict[str, str]
    tensors: list[tuple[str, Shards, int, Dims | None]]
    """The key, the shards less their piece, the tensor's place in the item, and the piece's offsets."""


@dataclass(frozen=True)
class Context:
    """The calling rank's place among those that checkpoint together, and what the user allows."""

    rank: int
    world_size: int
    allow_pickle: bool
    outlines: dict[str, Outline] | None = None
    """By item, those of a manager's last save."""


@dataclass
class Verdict:
    """What an object's own loading code makes of the saved keys. `Restore.apply` fills in the findings."""

    offered: dict[str, Callable[[], None]] = field(default_factory=dict)
    """The unclaimed keys that it will be given, each with a way to withdraw it if another rank claims it."""
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)
    hint: str = ""
    """What to try if keys do not fit."""


@dataclass(frozen=True)
class Restore:
    """A load of one item that has been checked and has changed nothing yet."""

    targets: Targets
    apply: Callable[[], None]
    """Finishes the load, once the targets of all items are filled."""
    missing: list[str] = field(default_factory=list)
    """Keys that the object has and the checkpoint lacks."""
    unclaimed: list[str] = field(default_factory=list)
    """Saved keys that this rank has no place for. They are unexpected if no other rank has one either."""
    mismatched: dict[str, str] = field(default_factory=dict)
    """Keys that do not fit, each with the reason, such as "saved (4, 8), expected (4, 16)"."""
    verdict: Verdict = field(default_factory=Verdict)
    is_late: bool = False
    """Whether to apply it after the others. Such a one runs no collective."""
    unpack: Callable[[], None] = lambda: None
    """The start of `apply`, which fills tensors from the targets. Other items may hold those."""


class Adapter(ABC):
    """One item of the state, for the length of one call.

    Every rank calls its adapters in the same order, on the user's thread, and goes on to the next one
    after an error, so `capture`, `prepare` and `Restore.apply` may run their wrapper's collectives.
    """

    handles_resize: bool = False
    """On a new number of ranks, `prepare` gets this rank's copy, or rank 0's for a new rank, and
    `on_resize` does not apply."""

    @abstractmethod
    def capture(self) -> ItemSnapshot:
        """Flatten the object without changing it. Raises `UnsupportedValueError` naming the key."""

    @abstractmethod
    def prepare(self, saved: SavedItem) -> Restore:
        """Match `saved` against the object without changing it. What does not fit is left out and listed."""

    def check(self) -> None:  # noqa: B027
        """Refuse now what no save could take. It runs no collective, and none of the object's code."""

    def pass_over(self, loading: Collection[str]) -> None:  # noqa: B027
        """A load is about to fill the items `loading`, and this is not among them. Runs no collective."""

    def busy(self) -> str | None:
        """Why a save at this moment could not be resumed exactly, if so. The same on all ranks."""
        return None


class Wrapping(Adapter):
    """Passes each call on to another adapter. Subclasses override what they change."""

    def __init__(self, inner: Adapter) -> None:
        self.inner, self.handles_resize = inner, inner.handles_resize

    def capture(self) -> ItemSnapshot:
        return self.inner.capture()

    def prepare(self, saved: SavedItem) -> Restore:
        return self.inner.prepare(saved)

    def check(self) -> None:
        self.inner.check()

    def pass_over(self, loading: Collection[str]) -> None:
        self.inner.pass_over(loading)

    def busy(self) -> str | None:
        return self.inner.busy()


def innermost(adapter: Adapter) -> Adapter:
    return innermost(adapter.inner) if isinstance(adapter, Wrapping) else adapter


class Capture:
    """Gives every tensor a key of its own, and tied tensors the same one."""

    def __init__(self, name: str, kind: str, allow_pickle: bool, locator: Locator | None = None) -> None:
        self.snapshot = ItemSnapshot(kind)
        self.locator = locator or Locator()
        self.as_data = False
        """Whether dataclasses and the like are saved as data even where pickle is allowed."""
        self.as_table: Callable[[Encoder, Any], Tree | None] | None = None
        """See `Encoder`."""
        self.named: set[str] = set()
        """The keys of the tensors in a container that have trees of their own, unlike those in tables."""
        self._name = name
        self._allow_pickle = allow_pickle
        self._stored: dict[Hashable, tuple[Tree, torch.Tensor]] = {}
        self._composites: dict[str, None] = {}
        self.is_apart: Callable[[torch.Tensor], bool] = lambda _: False
        """Tells the ordinary DTensors whose shards on other ranks may be composite."""

    def add(self, field: str, value: Any, sharing: Sharing, path: str | None = None) -> None:
        """Add a field whose tensors are shared as it is."""
        tree = self.encode(value, field if path is None else path, lambda t: self.locator.locate(t, sharing))
        self.snapshot.fields[field] = Field(tree, sharing)

    def encode(self, value: Any, path: str, locate: Locate) -> Tree:
        try:
            if isinstance(value, torch.Tensor):
                return {"tensor": stored} if type(stored := self._put(path, value, locate)) is str else stored
            return self._encode_data(value, path, locate, is_part=False)
        except UnsupportedValueError as error:
            raise concerning(f"in state[{self._name!r}],", error) from None

    def add_or_repeat(
        self, outlines: dict[str, Outline], values: Sequence[Any], roles: object, add: Callable[[], None]
    ) -> None:
        """Call `add`, which adds `values`; or if their structure is as it last was, repeat what it did then.

        `roles` is all that `add` looks at besides the tensors themselves. No tensor may be added later.
        """
        fields, notes, tensors = self.snapshot.fields, self.snapshot.notes, self.snapshot.tensors
        last = outlines.pop(self._name, None)
        values = [*values, *(tensor for _, tensor in self._stored.values())]  # they may be tied to those
        if (survey := self.locator.survey(values)) is None:
            add()
            return
        forms, local = survey
        structure = self.snapshot.kind, list(tensors), roles, forms
        if last is not None and last.structure == structure:
            fields.update(last.fields)
            notes.update(last.notes)
            for key, shards, place, at in last.tensors:
                pieces = [] if at is None else [Piece(at, local[place].data)]
                tensors[key] = msgspec.structs.replace(shards, pieces=pieces)
            outlines[self._name] = last
            return
        before = len(fields), len(notes), len(tensors)
        add()
        places = {id(tensor): place for place, tensor in enumerate(values)}
        sources = {key: places[id(tensor)] for key, tensor in self._stored.values()}
        bare = []
        for key, shards in _after(before[2], tensors).items():
            if [data.shape for _, data in shards.pieces] not in ([], [local[sources[key]].shape]):
                return  # its pieces are not simply its local tensor
            at = shards.pieces[0].offsets if shards.pieces else None
            bare.append((key, msgspec.structs.replace(shards, pieces=()), sources[key], at))
        outlines[self._name] = Outline(structure, _after(before[0], fields), _after(before[1], notes), bare)

    def forget_ties(self) -> None:
        """Tensors from now on are stored again, even if they have been met."""
        self._stored.clear()

    def _encode_data(self, value: Any, path: str, locate: Locate, is_part: bool = True) -> Tree:
        """`is_part` says that the value belongs to a composite tensor."""
        as_data = is_part or self.as_data
        encoder = Encoder(path, lambda at, t: self._put(at, t, locate), self._allow_pickle, as_data=as_data)
        encoder.as_table, encoder.on_key = None if is_part else self.as_table, self.named.add
        tree = encoder.encode(value)
        if encoder.needs_version_2:
            self.snapshot.notes.update(NEEDS_VERSION_2)
        return tree

    def _split(self, path: str, tensor: torch.Tensor) -> Tree:
        self._composites[key := free_key(path, self._composites)] = None
        self.snapshot.notes.update(NEEDS_VERSION_2)
        if (is_sharded := self.locator.is_dtensor(tensor)) or not tensor.is_cpu:
            self.snapshot.notes[HOME_NOTE + key] = WAS_SHARDED if is_sharded else WAS_ON_DEVICE
        return Splitter(self.locator, self._encode_data, self.snapshot.notes).split(key, tensor)

    def _put(self, path: str, tensor: torch.Tensor, locate: Locate) -> Tree:
        """The tensor's key, or a composite one's tree."""
        identity = self.locator.identity(tensor)
        if stored := self._stored.get(identity):
            return stored[0]
        key = free_key(path, self.snapshot.tensors)
        try:
            if self.locator.is_composite(tensor) or self.is_apart(tensor):
                self._stored[identity] = self._split(key, tensor), tensor
                return self._stored[identity][0]
            self.snapshot.tensors[key] = resolved(locate(tensor))
        except Unusable as problem:
            raise concerning(repr(key), problem) from None
        if not (shards := self.snapshot.tensors[key]).spread and _has_odd_strides(shards.pieces[0].data):
            self.snapshot.notes[STRIDES_NOTE + key] = " ".join(map(str, shards.pieces[0].data.stride()))
        self._stored[identity] = key, tensor
        return key


def _after(count: int, entries: dict[str, T]) -> dict[str, T]:
    return dict(islice(entries.items(), count, None))


def _has_odd_strides(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous() and 1 not in tensor.shape:
        return False
    return tensor.stride() != torch.empty(tensor.shape, device="meta").stride()


def free_key(path: str, taken: dict[str, Any]) -> str:
    """A name for safetensors that is not in use. Paths can clash, as those of {1: a, "1": b} do."""
    base = key = (path if path.isascii() else path.encode(errors="backslashreplace").decode()) or "value"
    count = 1
    while key in taken or key == "__metadata__":
        count += 1
        key = f"{base}#{count}"
    return key


def home_notes(tensors: Mapping[str, Shards]) -> dict[str, str]:
    """Where each tensor was that was not a whole one on the CPU."""
    return {
        HOME_NOTE + key: WAS_SHARDED if shards.spread else WAS_ON_DEVICE
        for key, shards in tensors.items()
        if shards.spread or not shards.pieces[0].data.is_cpu
    }
