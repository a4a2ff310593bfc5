"""A distributed data loader whose whole state is a position in one order that all ranks share."""

import hashlib
import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from distckpt.errors import StateMismatchError
from distckpt.state.rng import preserved, seed_rng

_OWN_OPTIONS = {
    "sampler": "it shuffles and splits the dataset between ranks itself",
    "batch_sampler": "it makes the batches itself",
    "generator": "its randomness comes from `seed`",
}


class _Cursor(NamedTuple):
    seed: int
    epoch: int
    position: int
    """How many samples of the epoch all ranks together have been handed."""


class ResumableLoader:
    """A distributed DataLoader whose position survives a restart, also on another number of ranks.

    One iteration is the rest of the current epoch. All ranks get the same number of batches, of at most
    `batch_size` samples each, and must take them in step. What the dataset and `collate_fn` draw from
    Python's, NumPy's and torch's CPU generators is seeded per batch, whatever the number of workers.

    Args:
        dataset: A map-style dataset, the same on every rank.
        batch_size: Samples per batch on each rank.
        shuffle: Whether each epoch has a new order.
        seed: Decides the order and the augmentation. The same on every rank; a checkpoint's replaces it.
        process_group: The ranks that divide the data, if not all of them (as with tensor parallel).
        distributed: False gives this process the whole dataset.
        **dataloader_options: For `torch.utils.data.DataLoader`, such as `num_workers` and `drop_last`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        process_group: dist.ProcessGroup | None = None,
        distributed: bool = True,
        **dataloader_options: Any,
    ) -> None:
        _check_arguments(dataset, dataloader_options)
        self.dataset = dataset
        self._cursor = _Cursor(_integer("seed", seed), 0, 0)
        drop_last = bool(dataloader_options.pop("drop_last", False))
        self._plan = _Plan(
            len(dataset), _integer("batch_size", batch_size), bool(shuffle), drop_last, self._cursor
        )
        if self._plan.batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        # Asked here, on the user's thread: to XLA, a thread that prefetches batches is always rank 0.
        self._place = _find_place(process_group) if distributed else (0, 1)
        self._loader = DataLoader(
            _Batches(dataset, dataloader_options.pop("collate_fn", None) or default_collate),
            batch_size=None,
            sampler=self._plan,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or each iter() would draw from the global one
            **dataloader_options,
        )

    @property
    def batch_size(self) -> int:
        return self._plan.batch_size

    @property
    def epoch(self) -> int:
        """The current epoch, from 0. It goes up when an iteration ends, not with its last batch."""
        return self._cursor.epoch

    def __len__(self) -> int:
        """The number of batches that each rank gets in a whole epoch."""
        self._settle()
        whole, rest = divmod(self._plan.length, self._plan.batch_size * self._plan.world_size)
        return whole + bool(rest and not self._plan.drop_last)

    def __iter__(self) -> Iterator[Any]:
        self._settle()
        while True:
            cursor = self._plan.start = self._cursor
            for batch in self._loader if self._plan.take(cursor.position) else ():
                position = cursor.position + self._plan.take(cursor.position)
                cursor = self._cursor = cursor._replace(position=position)
                yield batch
                if self._cursor is not cursor:
                    break  # a load, or another iterator, has moved on: what was prefetched is stale
            else:
                self._cursor = _Cursor(cursor.seed, cursor.epoch + 1, 0)
                return

    def state_dict(self) -> dict[str, Any]:
        """The position, which is the same on every rank."""
        return {**self._cursor._asdict(), "length": self._plan.length, "shuffle": self._plan.shuffle}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position. An iteration that is under way follows."""
        if reasons := misfits(self, state):
            listed = "; ".join(f"{key}: {reason}" for key, reason in reasons.items())
            raise StateMismatchError(f"the saved position does not fit this ResumableLoader ({listed})")
        self._cursor = _Cursor(*(state[key] for key in _Cursor._fields))

    def _settle(self) -> None:
        """Fix the rank, for a loader that was made before its process group, and check what depends on it."""
        plan = self._plan
        self._place = self._place or _find_place(None)
        if self._place is None and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            raise RuntimeError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but there is no process group, so all ranks would "
                "get the same batches. Call torch.distributed.init_process_group() first, or pass "
                "distributed=False to ResumableLoader."
            )
        plan.rank, plan.world_size = self._place or (0, 1)
        if len(self.dataset) != plan.length:
            raise ValueError(
                f"the dataset's length changed from {plan.length} to {len(self.dataset)}. "
                "Make a new ResumableLoader for it."
            )
        if not plan.take(0):
            raise ValueError(
                f"drop_last=True leaves no batch: the dataset has {plan.length} samples, and one step takes "
                f"{plan.batch_size} on each of {plan.world_size} rank(s). Lower batch_size."
            )


def misfits(loader: ResumableLoader, state: Mapping[str, Any]) -> dict[str, str]:
    """Why `state` is no position in `loader`'s data, by key."""
    own = loader.state_dict()
    reasons = {
        key: f"saved {state.get(key)!r:.50}, expected {type(value).__name__}"
        for key, value in own.items()
        if type(state.get(key)) is not type(value)
    }
    if reasons:
        return reasons
    if state["length"] != own["length"]:
        reasons["length"] = (
            f"saved for a dataset of {state['length']} samples, and this one has {own['length']}"
        )
    if state["shuffle"] != own["shuffle"]:
        reasons["shuffle"] = f"saved {state['shuffle']}, expected {own['shuffle']}"
    if not 0 <= state["position"] <= state["length"]:
        reasons["position"] = f"saved {state['position']}, which is outside the dataset"
    return reasons


@dataclass
class _Plan:
    """The sampler: this rank's batches from `start` to the end of its epoch, each with a seed."""

    length: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    start: _Cursor
    rank: int = 0
    world_size: int = 1

    def take(self, position: int) -> int:
        """How many samples the ranks together take in the step at `position`; 0 at the epoch's end."""
        left, step = self.length - position, self.batch_size * self.world_size
        if self.drop_last:
            return step if left >= step else 0
        if step < left < step + self.world_size and self.batch_size > 1:
            return left - self.world_size  # so that the last step has a sample for every rank
        return min(step, left)

    def __iter__(self) -> Iterator[tuple[list[int], bytes]]:
        seed, epoch, position = self.start
        order = None
        if self.shuffle:
            # RandomState's streams are frozen, so an upgrade of NumPy or torch keeps the order.
            order = np.random.RandomState(np.frombuffer(_digest(seed, epoch), "<u4")).permutation(self.length)
        while count := self.take(position):
            first = position + self.rank
            places = range(first, position + count, self.world_size) or [first % self.length]
            indices = list(places) if order is None else order[places].tolist()
            yield indices, _digest(seed, epoch, first)
            position += count


class _Batches(Dataset[Any]):
    """The dataset, indexed by what `_Plan` yields. To a `worker_init_fn` it passes for the dataset."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        vars(self).update(_dataset=dataset, _collate=collate)

    def __getitem__(self, batch: tuple[list[int], bytes]) -> Any:
        indices, seed = batch
        with nullcontext() if get_worker_info() else preserved():
            seed_rng(seed)
            if fetch := getattr(self._dataset, "__getitems__", None):
                return self._collate(fetch(indices))
            return self._collate([self._dataset[index] for index in indices])

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Batches, (self._dataset, self._collate)


def _unchanged(batch: Any) -> Any:
    return batch


def _digest(*numbers: int) -> bytes:
    return hashlib.sha256(",".join(map(str, numbers)).encode()).digest()


def _find_place(process_group: dist.ProcessGroup | None) -> tuple[int, int] | None:
    """This rank and the number of ranks, if anything has been launched. Not collective."""
    if process_group is None and "torch_xla" in sys.modules:
        from distckpt.process import xla

        if place := xla.place():
            return place
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if (rank := dist.get_rank(process_group)) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the ResumableLoader's process_group")
    return rank, dist.get_world_size(process_group)


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def _check_arguments(dataset: Any, options: dict[str, Any]) -> None:
    if isinstance(dataset, DataLoader):
        raise TypeError("ResumableLoader replaces a DataLoader: give it the dataset itself (loader.dataset)")
    if isinstance(dataset, IterableDataset) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise TypeError(
            f"ResumableLoader needs a dataset with __len__ and __getitem__, not {type(dataset).__name__}. "
            "For a stream, use torchdata's StatefulDataLoader."
        )
    if len(dataset) == 0:
        raise ValueError("the dataset is empty")
    for option, reason in _OWN_OPTIONS.items():
        if options.pop(option, None) is not None:
            raise TypeError(f"ResumableLoader takes no {option}: {reason}. Leave the option out.")
    if not options.get("in_order", True):
        raise ValueError(
            "ResumableLoader cannot keep its position with in_order=False. Leave the option out."
        )
