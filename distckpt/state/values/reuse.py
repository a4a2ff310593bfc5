"""Where a value's tensors are read to: the live ones where they fit, and else new ones like those saved."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch

from distckpt.format.index import Dims, Sharing, Tree
from distckpt.format.memory import Unusable
from distckpt.format.values.encoder import Encoder
from distckpt.format.values.tables import levels
from distckpt.state.adapter import HOME_NOTE, WAS_ON_DEVICE, WAS_SHARDED, free_key
from distckpt.state.models import Models
from distckpt.state.shards import on_xla
from distckpt.state.targets import LoadTargets
from distckpt.state.values.handover import Handover


def is_trained(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


class TensorReuse:
    """Called with a saved tensor's key, it gives the tensor that this will be read into."""

    def __init__(
        self,
        load: LoadTargets,
        models: Models,
        live: Any,
        path: str = "",
        must_stay: Callable[[torch.Tensor], bool] = is_trained,
        must_wait: Callable[[torch.Tensor, bool], bool] = lambda *_: False,
    ) -> None:
        """`must_stay` tells the tensors that others hold, so that new ones could not take their places.

        `must_wait` gets a tensor and whether it must stay, and tells those that other paths lead to as well.
        """
        models.settle()
        load.classes.learn(live, models.items)
        self.needs_strides = False
        """Whether a live tensor with other strides than the saved one is passed over."""
        self.handover: Handover | None = None
        """Given if the value goes to loading code."""
        self._must_wait = must_wait
        self._intake = load
        self._models = models
        self._live = _tensors_in(live, path)
        self._must_stay = must_stay
        self._taken: set[Hashable] = set()
        self._composites: dict[str, Any] = {}

    def __call__(self, key: str) -> torch.Tensor:
        load = self._intake
        spec = load.spec(key)
        if (tensor := self._live.get(key)) is None:
            return self._new(key)
        keeps_layout = self._must_stay(tensor) or load.locator.is_spread(tensor)
        try:
            shards = load.locator.locate(tensor, Sharing.COMPARED)
        except Unusable as problem:
            if keeps_layout and load.locator.is_composite(tensor):
                return cast(torch.Tensor, self.composite({"tensor": key}))
            if not keeps_layout:
                return self._new(key)
            load.mismatched[key] = str(problem)
            return tensor
        if keeps_layout and shards.shape != spec.shape:
            load.misfit(key, spec.shape, shards.shape)
            return tensor
        borrowed = self._is_borrowed(tensor)
        if keeps_layout and borrowed:
            return self._like(key, tensor)
        restrided = self.needs_strides and load.strides(key) not in (None, tensor.stride())
        if not keeps_layout and (
            borrowed or restrided or (shards.dtype, shards.shape) != spec or not _is_writable(tensor)
        ):
            return self._new(key) if tensor.is_cpu else load.fresh(key, tensor.device)
        self._taken.add(load.locator.identity(tensor))
        if self.handover and not keeps_layout and self.handover.takes(tensor):
            return self.handover.add(tensor, load.fresh(key, tensor.device))
        load.bind(key, shards)
        if self.handover:
            load.after_reading.append(partial(self.handover.watch, key, tensor, shards.pieces))
        return tensor

    def composite(self, tree: Tree) -> Any:
        """The same for a sparse or quantized tensor, or a subclass."""
        load = self._intake
        node = load.composites.node(tree)
        if node.key not in self._composites:
            like = live = self._live.get(node.key)
            if like is not None and self._fills(tree, like):
                self._composites[node.key] = like
            else:
                home = load.saved.notes.get(HOME_NOTE + node.key)
                if like is None and home == WAS_SHARDED:
                    like = self._models.parameter_like(node.key, node.shape)
                elif like is None and home == WAS_ON_DEVICE:
                    like = torch.empty(0, device=self._models.device)
                new = load.composites.new(tree, like)
                self._composites[node.key] = live if new is None else new
        return self._composites[node.key]

    def _fills(self, tree: Tree, live: torch.Tensor) -> bool:
        composites, must_stay = self._intake.composites, self._must_stay(live)
        if self._is_borrowed(live) or not (must_stay or composites.are_alike(tree, live)):
            return False
        try:
            composites.fill(tree, live)
        except Unusable as problem:
            if not must_stay:
                return False
            self._intake.mismatched[composites.node(tree).key] = str(problem)
        self._taken.add(self._intake.locator.identity(live))
        return True

    def _is_borrowed(self, tensor: torch.Tensor) -> bool:
        """A fresh object's tensors may be one another, or a model's, where the saved ones had parted."""
        identity, must_stay = self._intake.locator.identity(tensor), self._must_stay(tensor)
        if identity in self._taken or self._must_wait(tensor, must_stay):
            return True
        return not must_stay and self._models.hold(identity)

    def _new(self, key: str) -> torch.Tensor:
        """For a tensor that the fresh object lacks, as an EMA may before its first update."""
        home, shape = self._intake.saved.notes.get(HOME_NOTE + key), self._intake.spec(key).shape
        if home == WAS_SHARDED and (parameter := self._sharded_like(key, shape)) is not None:
            if not self._intake.locator.is_dtensor(parameter):
                return self._intake.fresh(key, parameter.device)
            return self._like(key, parameter.detach())
        return self._intake.fresh(key, self._models.device if home == WAS_ON_DEVICE else "cpu")

    def _sharded_like(self, key: str, shape: Dims) -> torch.Tensor | None:
        """An object that bundles a model with its optimizer has the only parameters to go by."""
        if (parameter := self._models.parameter_like(key, shape)) is not None:
            return parameter
        is_dtensor = self._intake.locator.is_dtensor
        return next((each for each in self._live.values() if is_dtensor(each) and each.shape == shape), None)

    def _like(self, key: str, other: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty_like(other, dtype=self._intake.spec(key).dtype)
        self._intake.bind(key, self._intake.locator.locate(tensor, Sharing.COMPARED))
        return tensor


class _Finder(Encoder):
    def pickled(self, value: Any, what: str) -> Tree:
        return None


def _without_tensors(_: Encoder, container: Any) -> Tree | None:
    """Something in the place of a long container that need not be searched."""
    held = container.values() if isinstance(container, dict) else container
    return None if any(issubclass(kind, torch.Tensor) for kind, _ in levels(held)) else "nothing"


def _tensors_in(value: Any, path: str) -> dict[str, torch.Tensor]:
    """The tensors in a value, under the keys that a save would give them, were none tied."""
    found: dict[str, torch.Tensor] = {}

    def put(at: str, tensor: torch.Tensor) -> str:
        found[free_key(at, found)] = tensor
        return at

    # What a fresh object holds beside its tensors is about to be replaced, and need not be savable.
    finder = _Finder(path, put, allow_pickle=True, as_data=True)
    finder.as_table = _without_tensors
    with suppress(TypeError):
        finder.encode(value)
    return found


def _is_writable(tensor: torch.Tensor) -> bool:
    return on_xla(tensor) or (
        not tensor.requires_grad and (tensor.is_contiguous() or 0 not in tensor.stride())
    )
