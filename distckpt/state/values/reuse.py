"""Where a value's tensors are read to: the live ones where they fit, and else new ones like those saved."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch

from distckpt.format.index import Sharing
from distckpt.format.memory import Unusable
from distckpt.format.values.encoder import encode
from distckpt.state.adapter import HOME_NOTE, WAS_ON_DEVICE, WAS_SHARDED, free_key
from distckpt.state.models import Models
from distckpt.state.shards import on_xla
from distckpt.state.targets import LoadTargets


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
    ) -> None:
        """`must_stay` tells the tensors that others hold, so that new ones could not take their places."""
        models.settle()
        self._intake = load
        self._models = models
        self._live = _tensors_in(live, path)
        self._must_stay = must_stay
        self._taken: set[Hashable] = set()

    def __call__(self, key: str) -> torch.Tensor:
        load = self._intake
        spec = load.spec(key)
        if (tensor := self._live.get(key)) is None:
            return self._new(key)
        keeps_layout = self._must_stay(tensor) or load.locator.is_spread(tensor)
        try:
            shards = load.locator.locate(tensor, Sharing.COMPARED)
        except Unusable as problem:
            if not keeps_layout:
                return self._new(key)
            load.mismatched[key] = str(problem)
            return tensor
        if keeps_layout and shards.shape != spec.shape:
            load.misfit(key, spec.shape, shards.shape)
            return tensor
        # A fresh object's tensors may be one another, or a model's, where the saved ones had parted.
        identity = load.locator.identity(tensor)
        borrowed = identity in self._taken or (not self._must_stay(tensor) and self._models.hold(identity))
        if keeps_layout and borrowed:
            return self._like(key, tensor)
        if not keeps_layout and (
            borrowed or (shards.dtype, shards.shape) != spec or not _is_writable(tensor)
        ):
            return self._new(key) if tensor.is_cpu else load.fresh(key, tensor.device)
        self._taken.add(identity)
        load.bind(key, shards)
        return tensor

    def _new(self, key: str) -> torch.Tensor:
        """For a tensor that the fresh object lacks, as an EMA may before its first update."""
        home, shape = self._intake.saved.notes.get(HOME_NOTE + key), self._intake.spec(key).shape
        if home == WAS_SHARDED and (parameter := self._models.parameter_like(key, shape)) is not None:
            if not self._intake.locator.is_dtensor(parameter):
                return self._intake.fresh(key, parameter.device)
            return self._like(key, parameter.detach())
        return self._intake.fresh(key, self._models.device if home == WAS_ON_DEVICE else "cpu")

    def _like(self, key: str, other: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty_like(other, dtype=self._intake.spec(key).dtype)
        self._intake.bind(key, self._intake.locator.locate(tensor, Sharing.COMPARED))
        return tensor


def _tensors_in(value: Any, path: str) -> dict[str, torch.Tensor]:
    """The tensors in a value, under the keys that a save would give them, were none tied."""
    found: dict[str, torch.Tensor] = {}

    def put(at: str, tensor: torch.Tensor) -> str:
        found[free_key(at, found)] = tensor
        return at

    # What a fresh object holds beside its tensors is about to be replaced, and need not be savable.
    with suppress(TypeError):
        encode(value, path, put, allow_pickle=True)
    return found


def _is_writable(tensor: torch.Tensor) -> bool:
    return on_xla(tensor) or (
        not tensor.requires_grad and (tensor.is_contiguous() or 0 not in tensor.stride())
    )
