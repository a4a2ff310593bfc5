"""The mean of several checkpoints' weights, a few tensors at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from distckpt.convert.export.source import BATCH_BYTES, ItemReader
from distckpt.errors import StateMismatchError, UnsupportedValueError
from distckpt.format.memory import SLAB, bytes_of
from distckpt.format.reporting import some
from distckpt.format.snapshot import TensorSpec
from distckpt.format.stored import StoredCheckpoint
from distckpt.state.trainable import BASE_NOTE


class MeanReader(ItemReader):
    """Floating tensors are averaged. Counters and other values are those of the first checkpoint."""

    def __init__(self, checkpoints: Sequence[StoredCheckpoint], name: str) -> None:
        first, *rest = checkpoints
        super().__init__(first, name)
        self._others = []
        for stored in rest:
            steps = f"steps {first.manifest.step} and {stored.manifest.step}"
            if name not in stored.index.items:
                raise StateMismatchError(f"of {steps}, only one has {name!r}. Average fewer checkpoints.")
            self._others.append(other := ItemReader(stored, name))
            if differing := {key for key, _ in self.saved.tensors.items() ^ other.saved.tensors.items()}:
                raise StateMismatchError(
                    f"{steps} do not hold the same tensors of {name!r}: see {some(sorted(differing))}. "
                    "Average fewer checkpoints."
                )
            if other.saved.notes.get(BASE_NOTE) != self.saved.notes.get(BASE_NOTE):
                raise StateMismatchError(
                    f"{steps} were trained on different bases. Average fewer checkpoints."
                )

    def read(self, keys: Sequence[str], batch_bytes: int | None = None) -> Iterator[torch.Tensor]:
        share = (batch_bytes or BATCH_BYTES) // (len(self._others) + 1)
        own, others = super().read(keys, share), [each.read(keys, share) for each in self._others]
        for key in keys:
            yield self._mean(key, next(own), others)

    def value(self, place: Callable[[str, TensorSpec], torch.Tensor], allow_pickle: bool) -> Any:
        at_once = dict.fromkeys(self.saved.tensors)

        def streamed(key: str, spec: TensorSpec) -> torch.Tensor:
            at_once.pop(key, None)
            return place(key, spec)

        value, keys = super().value(streamed, allow_pickle), list(at_once)
        for other in self._others:
            for key, own, theirs in zip(keys, super().read(keys), other.read(keys), strict=True):
                if bytes_of(own) != bytes_of(theirs):
                    raise self._no_mean(key, "is part of an array or of a sparse or quantized tensor")
        return value

    def _no_mean(self, key: str, why: str) -> Exception:
        return UnsupportedValueError(
            f"{self.name}/{key} {why} and differs between the checkpoints, so it has no mean. "
            "Export one checkpoint."
        )

    def _mean(self, key: str, first: torch.Tensor, others: list[Iterator[torch.Tensor]]) -> torch.Tensor:
        if first.itemsize == 1 or not (first.is_floating_point() or first.is_complex()):
            differs = [bytes_of(next(other)) != bytes_of(first) for other in others]
            # Counters may differ. Quantized weights mean nothing beside the mean of their scales.
            if any(differs) and (first.itemsize == 1 or first.ndim > 1):
                raise self._no_mean(key, f"is of the dtype {first.dtype}")
            return first
        total = first.to(torch.complex128 if first.is_complex() else torch.float64, copy=True)
        for other in others:
            _add(total, next(other))
        return first.copy_(total.div_(len(others) + 1))


def _add(total: torch.Tensor, tensor: torch.Tensor) -> None:
    """In slabs, since torch would first cast all of it."""
    count = SLAB // total.itemsize
    for into, part in zip(total.view(-1).split(count), tensor.view(-1).split(count), strict=True):
        into.add_(part)
