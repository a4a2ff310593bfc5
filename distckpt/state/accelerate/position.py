"""Where a loader that accelerate has prepared stands in its epoch, and the way back to there.

Such a loader does not count its batches, and on XLA a thread runs far ahead of the training loop. So the
loader is given a subclass whose `__iter__` counts what the loop has received. To resume, the epoch begins
again from the generators' states at its start, and the batches that were already seen are passed over.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard, SeedableRandomSampler
from torch.utils.data import IterableDataset

from distckpt.errors import StateMismatchError
from distckpt.state.rng import host_state, preserved, set_host_state, xla_seed_kept

logger = logging.getLogger("distckpt")

_END = object()


@dataclass
class _Record:
    """Kept on the loader. It must not refer back to it: in a cycle, the loader's workers would linger."""

    epoch: dict[str, Any] | None = None
    """The epoch under way: how it began, and how far it has come."""
    loads: int = 0
    restored: bool = False
    seen: bool = False
    generators_lag: bool = False
    """Whether the loader's generators reach their saved states only as the epoch is passed over."""


class Position:
    """The `state_dict` that the loader lacks. From the first one on, the loader counts its batches."""

    def __init__(self, loader: Any) -> None:
        kind: Any = type(loader)
        if kind.__module__ != __name__:  # a copy has the record, but accelerate's class
            loader._distckpt_record = _Record()
            # The loader overrides `__class__` to pass for a DataLoader.
            vars(object)["__class__"].__set__(loader, _counting(kind))
        self._record: _Record = loader._distckpt_record
        self._shard = getattr(loader, "dataloader", loader)  # XLA's wrapper holds the real one
        self._runs_ahead = self._shard is not loader

    def state_dict(self) -> dict[str, Any]:
        if not self._record.seen and any(
            each is self._shard for each in self._shard.gradient_state.dataloader_references
        ):
            logger.warning(
                "a prepared data loader was iterated before the CheckpointManager was created, and is saved "
                "as at the start of an epoch. Create the manager before calling iter() on the loader."
            )
        state = {**(self._record.epoch or self._beginning(None)), "layout": self.layout()}
        # Others may draw from them too, as a validation loader does that was given the same generator.
        unknown = self._runs_ahead or self._record.generators_lag
        return {**state, "generators_now": None if unknown else self._generator_states()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._record.epoch = dict(state)
        self._record.generators_lag = self._runs_ahead or state["generators_now"] is None
        if not self._record.generators_lag:
            self._set_generators(state["generators_now"])
        self._shard.iteration = state["epoch"]
        self._record.loads += 1
        self._record.restored = self._record.seen = True

    def end_epoch(self) -> None:
        """For a loop that takes an epoch's batches by count, and so never sees the iteration end."""
        self._record.epoch = None

    def layout(self) -> dict[str, Any]:
        """What has to be the same for a position to mean the same."""
        try:
            length = len(self._shard)
        except TypeError:
            length = None
        return {"batches per epoch": length, "generators": len(self._generators())}

    def iterate(self, loader: Any, plain: Any) -> Iterator[Any]:
        """`plain(loader)` with every batch counted. An iteration that is under way follows a load."""
        self._record.seen = True
        loads = -1
        while True:
            if loads != self._record.loads:
                loads = self._record.loads
                batches, epoch = self._begin(loader, plain)
            before = host_state()
            if (batch := next(batches, _END)) is _END:
                self._record.epoch = None
                return
            # The loader reads one batch ahead, so the next one is made from `before`, not from what is saved.
            epoch.update(batches=epoch["batches"] + 1, rng_before_last=before)
            self._record.epoch = epoch
            yield batch

    def _begin(self, loader: Any, plain: Any) -> tuple[Iterator[Any], dict[str, Any]]:
        record = self._record
        if record.restored and (saved := record.epoch):
            kept = () if record.generators_lag else self._generators()
            record.restored = record.generators_lag = False
            with preserved(kept):
                self._rewind(saved)
                if saved["batches"]:
                    return self._pass_over(loader, plain, saved), saved
        record.epoch = self._beginning(host_state())
        return plain(loader), record.epoch

    def _pass_over(self, loader: Any, plain: Any, saved: dict[str, Any]) -> Iterator[Any]:
        count = saved["batches"]
        with xla_seed_kept(), self._without_reading(count - 1):
            set_host_state(saved["rng_at_start"])
            batches: Iterator[Any] = plain(loader)
            passed = sum(1 for _ in islice(batches, count - 1))
            if passed:
                set_host_state(saved["rng_before_last"])
            if next(batches, _END) is _END:
                raise StateMismatchError(
                    f"the data loader was saved after {count} batches of its epoch, but has only {passed}. "
                    "Restore the data, or leave the loader out with load(only=[...])."
                )
        return batches

    def _beginning(self, rng: Any) -> dict[str, Any]:
        base = self._shard.base_dataloader
        return {
            "epoch": self._shard.iteration,
            "batches": 0,
            "generators": self._generator_states(),
            "seeds": [sampler.initial_seed for sampler in self._seedable()],
            "iterator_exists": base._iterator is not None and (base.persistent_workers or _primed(base)),
            "primed": _primed(base),
            "rng_at_start": rng,
        }

    def _rewind(self, saved: dict[str, Any]) -> None:
        base = self._shard.base_dataloader
        # A new iterator draws its workers' seed and a kept one does not, which shifts the shuffle.
        if saved["primed"] and hasattr(base, "state_dict"):
            if not _primed(base):
                base._iterator = None
                self._shard.set_epoch(self._shard.iteration)
                base.state_dict()  # primes it, as in `prepare`
        else:
            if _primed(base):
                base._initial_iter_for_state_dict = False
            if not saved["iterator_exists"]:
                base._iterator = None
            elif base._iterator is None:
                iter(base)
        for sampler, seed in zip(self._seedable(), saved["seeds"], strict=False):
            sampler.initial_seed = seed
        self._set_generators(saved["generators"])

    def _generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators()]

    def _set_generators(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators(), states, strict=True):
            generator.set_state(state)

    @contextmanager
    def _without_reading(self, count: int) -> Iterator[None]:
        """Give blanks for the first batches where that changes nothing: no worker or stream has a state."""
        base = self._shard.base_dataloader
        stateless = not (
            base.num_workers or isinstance(base.dataset, IterableDataset) or hasattr(base, "state_dict")
        )
        if not (stateless and isinstance(self._shard, DataLoaderShard)):
            yield
            return

        def batches() -> Iterator[Any]:
            real = iter(base)
            return chain((0 for _ in islice(real._sampler_iter, count)), real)

        vars(base)["__iter__"] = batches  # accelerate calls it by name
        try:
            yield
        finally:
            del vars(base)["__iter__"]

    def _sources(self) -> list[Any]:
        """The loader, and the samplers and datasets nested in it."""
        found = [self._shard.base_dataloader]
        for source in found:
            for name in ("batch_sampler", "sampler", "dataset"):
                inner = getattr(source, "__dict__", {}).get(name)
                if inner is not None and not any(inner is each for each in found):
                    found.append(inner)
        return found

    def _seedable(self) -> list[Any]:
        return [source for source in self._sources() if isinstance(source, SeedableRandomSampler)]

    def _generators(self) -> list[torch.Generator]:
        # A seedable sampler makes its generator late, and reseeds it for every epoch.
        held = (
            getattr(source, "generator", None)
            for source in self._sources()
            if not isinstance(source, SeedableRandomSampler)
        )
        return list({id(each): each for each in held if isinstance(each, torch.Generator)}.values())


@cache
def _counting(kind: Any) -> type:
    def __iter__(self: Any) -> Iterator[Any]:
        return Position(self).iterate(self, kind.__iter__)

    return type(kind.__name__, (kind,), {"__iter__": __iter__, "__module__": __name__})


def _primed(base: Any) -> bool:
    """Whether a StatefulDataLoader has made the iterator of its first epoch in advance."""
    return bool(getattr(base, "_initial_iter_for_state_dict", False))
