"""A saved module as its adapter is shown it: under other names, in other shapes, with its ties found."""

import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from distckpt.format.index import Dims, Tree
from distckpt.format.manifest import parse
from distckpt.format.memory import SLAB, Unusable, copy_into, host_bytes, region
from distckpt.format.snapshot import Piece, SavedItem, Targets, TensorSpec
from distckpt.loading.composites import Composite, minus, overlap
from distckpt.loading.renaming import Rename, new_name, sources
from distckpt.state.adapter import MODULE, Restore, free_key
from distckpt.state.models import ModuleTree
from distckpt.state.shards import Locator
from distckpt.state.targets import tensor_key
from distckpt.state.trainable import BASE_NOTE


class LiveModule:
    """The module that is loaded into."""

    def __init__(self, tree: ModuleTree) -> None:
        self.tree, self.locator = tree, Locator()
        self.state: dict[str, Any] = tree.state_dict()
        self.tensors = {
            key: each
            for key, each in self.state.items()
            if isinstance(each, torch.Tensor) and not is_lazy(each)
        }
        self.shapes = {
            key: tuple(self.tensors[key].shape) if key in self.tensors else None for key in self.state
        }

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """For each tensor's key, all the keys of that tensor."""
        tied: dict[Hashable, list[str]] = {}
        for key, tensor in self.tensors.items():
            tied.setdefault(self.locator.identity(tensor), []).append(key)
        return {key: keys for keys in tied.values() for key in keys}

    def parameter_name(self, key: str) -> str:
        """The one of a tied parameter's keys that optimizers know it by."""
        return next((each for each in self.names.get(key, ()) if each in self.tree.parameters), key)

    def pieces(self, key: str) -> Sequence[Piece]:
        try:
            return self.tree.locate(self.tensors[key], self.locator).pieces
        except Unusable:  # the adapter reports it
            return []


class ModuleView:
    def __init__(self, saved: SavedItem, fields: Mapping[str, Tree], live: LiveModule) -> None:
        self.live, self._saved = live, saved
        self.fields, self._tensors = dict(fields), dict(saved.tensors)
        self._notes = dict(saved.notes)
        self.saved_keys = set(fields)
        self.origins = {key: key for key in fields}
        """The saved key that each one came from."""
        self.refused: dict[str, str] = {}
        self.optional: Callable[[str], bool] = lambda _: False
        """Whether the checkpoint may lack a live key."""
        self.excused: list[str] = []
        """Those that it does lack."""
        self.reshaped: dict[str, tuple[Dims, Dims]] = {}
        """The saved shape and the live one."""
        self._composites: dict[str, Composite] = {}

    def shape(self, key: str) -> Dims | None:
        tensor = self.tensor(key)
        return None if tensor is None else tensor.spec.shape

    def tensor(self, key: str) -> Composite | None:
        if (source := tensor_key(self.fields.get(key))) is None or source not in self._tensors:
            return None
        return self._composites.get(source) or Composite.of(source, self._tensors[source])

    def put(self, key: str, tensor: Composite) -> None:
        source = free_key(f"{key}:made", self._tensors)
        self._composites[source], self._tensors[source] = tensor, tensor.spec
        self.fields[key] = {"tensor": source}

    def rename(self, rename: Rename) -> None:
        self.move((key, new_name(rename, key)) for key in self.fields)
        if BASE_NOTE in self._notes:
            base = parse(self._notes[BASE_NOTE].encode(), dict[str, str], "the note on the base weights")
            moved = sources((key, new_name(rename, key)) for key in base)
            self._notes[BASE_NOTE] = json.dumps({name: base[key] for name, key in moved.items()})

    def move(self, pairs: Iterable[tuple[str, str | None]]) -> None:
        """Keep only these keys, under their new names. One may get several."""
        moved = sources(pairs)
        self.fields = {name: self.fields[key] for name, key in moved.items()}
        self.origins = {name: self.origins[key] for name, key in moved.items()}

    def find_ties(self, fill: Callable[[Targets], None]) -> None:
        """Other tools store a tied tensor twice. The copies are one if this rank's parts are equal."""
        for key, names in self.live.names.items():
            first = next((name for name in names if name in self.fields), key)
            one, other = self.tensor(first), self.tensor(key)
            if one is None or other is None or one == other or one.spec != other.spec:
                continue
            boxes = [(offsets, tuple(data.shape)) for offsets, data in self.live.pieces(key)]
            if one.spec.shape != self.live.shapes[key]:
                boxes = [((0,) * len(one.spec.shape), one.spec.shape)]
            if all(_equal(one.box(*box), other.box(*box), fill) for box in boxes):
                self.fields[key] = self.fields[first]

    def reshape(self, globs: Sequence[str], without_values: Callable[[str], bool]) -> None:
        made: dict[tuple[str | None, Dims], Tree] = {}
        for key, live in self.live.tensors.items():
            saved, shape = self.tensor(key), tuple(live.shape)
            if saved is None or saved.spec.shape == shape or len(saved.spec.shape) != len(shape):
                continue
            if not any(fnmatchcase(name, glob) for name in self.live.names[key] for glob in globs):
                continue
            if without_values(key) and any(
                new > old for new, old in zip(shape, saved.spec.shape, strict=True)
            ):
                del self.fields[key]
                self.refused[key] = (
                    f"saved {saved.spec.shape}, expected {shape}, and on the meta device the rest would "
                    "have no values; give it storage and initialise it before the load"
                )
                continue
            self.reshaped[key] = saved.spec.shape, shape
            if (alike := (tensor_key(self.fields[key]), shape)) not in made:
                windows = saved.box((0,) * len(shape), shape).windows
                self.put(key, Composite(TensorSpec(live.dtype, shape), windows))
            self.fields[key] = made.setdefault(alike, self.fields[key])

    def item(self) -> SavedItem:
        return replace(self._saved, kind=MODULE, fields=self.fields, tensors=self._tensors, notes=self._notes)

    def finish(self, restore: Restore) -> Restore:
        """From the adapter's load of `item`, the load of what was really saved."""
        targets = restore.targets
        for key in self.reshaped:
            _keep_values(self.live.pieces(key), targets.get(tensor_key(self.fields[key]) or "", []))
        for made, tensor in self._composites.items():
            for piece in targets.pop(made, ()):
                for source, part in tensor.reads(piece):
                    targets.setdefault(source, []).append(part)
        self.excused = list(filter(self.optional, restore.missing))
        missing = [key for key in restore.missing if not (key in self.refused or self.optional(key))]
        return replace(restore, missing=missing, mismatched=restore.mismatched | self.refused)


def _keep_values(live: Sequence[Piece], targets: Sequence[Piece]) -> None:
    """Where the read goes through a copy, the part that it leaves alone must start as the live values."""
    for at, target in targets:
        for offsets, data in live:
            if target.device == data.device and target.data_ptr() == data.data_ptr():
                continue
            if shared := overlap(at, tuple(target.shape), offsets, tuple(data.shape)):
                low, sizes = shared
                with torch.no_grad():
                    copy_into(region(target, minus(low, at), sizes), region(data, minus(low, offsets), sizes))


def _equal(one: Composite, other: Composite, fill: Callable[[Targets], None]) -> bool:
    dtype, shape = one.spec
    rows = max(SLAB // max(torch.Size(shape[1:]).numel() * dtype.itemsize, 1), 1)
    for row in range(0, shape[0] if shape else 1, rows):
        offsets = (row, *(0,) * len(shape))[: len(shape)]
        sizes = (min(rows, shape[0] - row), *shape[1:]) if shape else ()
        slabs = [torch.empty(sizes, dtype=dtype, device="cpu") for _ in (one, other)]
        for tensor, slab in zip((one, other), slabs, strict=True):
            for source, piece in tensor.reads(Piece(offsets, slab)):
                fill({source: [piece]})
        if bytes(host_bytes(slabs[0])) != bytes(host_bytes(slabs[1])):
            return False
    return True
