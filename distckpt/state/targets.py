"""Choosing where each tensor of a saved item is read to."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from distckpt.errors import CorruptCheckpointError
from distckpt.format.index import Dims, Tree
from distckpt.format.snapshot import Piece, SavedItem, Shards, Targets, TensorSpec
from distckpt.format.values.classes import Classes
from distckpt.format.values.decoder import decode
from distckpt.format.values.tables import Pool
from distckpt.state.adapter import STRIDES_NOTE, Restore
from distckpt.state.assembly import Assembly
from distckpt.state.packs import Packs
from distckpt.state.shards import Locator, on_xla


class LoadTargets:
    """One item's load while it is being prepared."""

    def __init__(self, saved: SavedItem, allow_pickle: bool, *, needs_classes: bool = True) -> None:
        """Without `needs_classes`, an object of an unknown class comes as plain data."""
        self.classes = Classes(optional=not needs_classes)
        self.composites = Assembly(self)
        self.after_reading: list[Callable[[], object]] = []
        self.saved = saved
        self.pool, self.packs = Pool(), Packs(partial(self.fresh, dense=True))
        self.locator = Locator()
        self.targets: Targets = {}
        self.missing: list[str] = []
        self.unclaimed: list[str] = []
        self.mismatched: dict[str, str] = {}
        self._allow_pickle = allow_pickle
        self.given: dict[str, torch.Tensor] = {}
        """By key, the tensors that `decode` has put into values."""
        self._arrays: dict[str, torch.Tensor] = {}
        self._staged: list[tuple[torch.Tensor, torch.Tensor]] = []

    def spec(self, key: str) -> TensorSpec:
        if (spec := self.packs.specs.get(key) or self.saved.tensors.get(key)) is None:
            raise malformed(f"it names the tensor {key!r:.200}, which it does not hold")
        return spec

    def bind(self, key: str, shards: Shards) -> None:
        """Read a saved tensor into live memory of its shape."""
        pieces = self.targets.setdefault(key, [])
        for offsets, data in shards.pieces:
            if not on_xla(data):
                if not data.is_contiguous() and 0 in data.stride():
                    # An expanded tensor has room for one slice only.
                    data = data[tuple(slice(None if step else 1) for step in data.stride())]
                if data.is_conj() or data.is_neg():
                    self._staged.append((data, torch.empty(data.shape, dtype=data.dtype, device="cpu")))
                    data = self._staged[-1][1]
            pieces.append(Piece(offsets, data))

    def strides(self, key: str) -> Dims | None:
        """Those that a tensor was saved with, if they were noted and give each element its own place."""
        if (note := self.saved.notes.get(STRIDES_NOTE + key)) is None:
            return None
        shape, words = self.spec(key).shape, note.split()
        if len(words) != len(shape) or not all(word.isdecimal() and len(word) < 16 for word in words):
            return None
        strides, span = tuple(map(int, words)), 1
        for step, size in sorted(zip(strides, shape, strict=True)):
            if size > 1 and step < span:
                return None
            span += (size - 1) * step
        # A few columns of a large matrix must not take that matrix's memory.
        return strides if 0 not in shape and span <= 64 * math.prod(shape) + 2**16 else None

    def fresh(self, key: str, device: torch.device | str = "cpu", *, dense: bool = False) -> torch.Tensor:
        """Read a saved tensor into a new, whole one, with the saved strides unless it is to be `dense`."""
        dtype, shape = self.spec(key)
        strides = None if dense or torch.device(device).type == "xla" else self.strides(key)
        with _outside_inference_mode():
            if strides is None:
                tensor = torch.empty(shape, dtype=dtype, device=device)
            else:
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        self.targets.setdefault(key, []).append(Piece((0,) * len(shape), tensor))
        return tensor

    def decode(
        self, tree: Tree, place: Callable[[str], torch.Tensor] | None = None, like: torch.Tensor | None = None
    ) -> Any:
        """The value of a tree. `place` gives the tensor for a key, and is asked once, so that ties return.

        A composite tensor comes from `place.composite` if there is one, and is otherwise laid out as `like`.
        """

        def get_tensor(key: str) -> torch.Tensor:
            if key not in self.given:
                with _outside_inference_mode():
                    self.given[key] = (place or self.fresh)(key)
            return self.given[key]

        return decode(
            tree,
            get_tensor,
            allow_pickle=self._allow_pickle,
            get_array=self._array,
            get_composite=getattr(place, "composite", None) or partial(self.composites.new, like=like),
            classes=self.classes,
            blocks=self.packs,
            pool=self.pool,
        )

    def forget(self, keys: Iterable[str]) -> None:
        """Have `decode` ask anew for these tensors, rather than tie them to those that it gave before."""
        for key in keys:
            self.given.pop(key, None)

    def _array(self, key: str) -> torch.Tensor:
        """However often a tree names an array, it takes its memory once."""
        if key not in self._arrays:
            self._arrays[key] = self.fresh(key, dense=True)
        return self._arrays[key]

    def misfit(self, key: str, saved: object, expected: object) -> None:
        self.mismatched[key] = f"saved {saved}, expected {expected}"

    def wrong_kind(self, expected: str) -> Restore:
        self.misfit("", f"an item of the kind {self.saved.kind!r:.50}", expected)
        return self.finish(lambda: None)

    def finish(self, apply: Callable[[], None]) -> Restore:
        self.packs.take(self.targets)

        def run() -> None:
            self.packs.unpack()
            for live, staged in self._staged:
                live.copy_(staged)
            for step in self.after_reading:
                step()
            apply()

        for record, fields in self.classes.lacking.values():
            self.missing += [f"{type(record).__name__}.{name}" for name in fields]
        return Restore(
            self.targets, run, self.missing, self.unclaimed, self.mismatched, unpack=self.packs.unpack
        )


def _outside_inference_mode() -> AbstractContextManager[None]:
    """Training could not go on with tensors made in inference mode."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def tensor_key(tree: Tree) -> str | None:
    """The key, if the tree is that of a bare tensor."""
    key = tree.get("tensor") if type(tree) is dict and len(tree) == 1 else None
    return key if type(key) is str else None


def entries(tree: Tree) -> dict[str, Tree] | None:
    """The trees of a dict's values, if the tree is that of a dict with text for keys."""
    match tree:
        case {"dict": list(pairs)} | {"ordered_dict": [list(pairs), _]}:
            if all(type(pair) is list and len(pair) == 2 and type(pair[0]) is str for pair in pairs):
                return dict(pairs)
    return None


def malformed(reason: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"a saved item is malformed: {reason}")
