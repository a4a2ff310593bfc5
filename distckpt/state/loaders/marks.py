"""Positions of loaders that another library iterates, whether or not they have a state.

A mark holds all that decides the next batches: the random state, and the loaders' generators and states.
A position is a mark and the number of batches taken since. A loader that has a state gives a mark at any
time; for any other the mark is the epoch's start, and the batches since then are read again.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset, SequentialSampler

from distckpt.errors import StateMismatchError
from distckpt.state.loaders import torchdata
from distckpt.state.rng import host_state
from distckpt.state.torch_private import imported

Mark = dict[str, Any]

_END = object()


def take(loaders: Sequence[Any], mid_epoch: bool) -> Mark:
    return {
        "rng": host_state(),
        "generators": [each.get_state() for each in _generators(loaders)],
        "loaders": [copy.deepcopy(_state_of(each, mid_epoch)) for each in loaders],
    }


def apply(loaders: Sequence[Any], mark: Mark) -> None:
    """All but the random state, which the caller sets when the time has come."""
    for generator, state in zip(_generators(loaders), mark["generators"], strict=True):
        generator.set_state(state)
    for loader, state in zip(loaders, copy.deepcopy(mark["loaders"]), strict=True):
        if state is None:
            continue
        if not _is_torchdata(loader):
            loader.load_state_dict(state)
        elif misfits := torchdata.misfits(loader, state):
            raise StateMismatchError(f"the data loader does not fit its saved position: {misfits}")
        else:
            torchdata.set_position(loader, state)


def pass_over(batches: Iterator[Any], count: int) -> None:
    """With `next` alone: `iter` would start Lightning's fetcher over."""
    for passed in range(count):
        if next(batches, _END) is _END:
            raise StateMismatchError(
                f"the data loader was saved after {count} batches of its epoch, but has only {passed}. "
                "Restore the data, or resume from a checkpoint at the end of an epoch."
            )


def layout(loaders: Sequence[Any]) -> dict[str, Any]:
    """What has to be the same for a mark to apply."""
    return {"stateful": list(map(is_stateful, loaders)), "generators": len(_generators(loaders))}


def is_stateful(loader: Any) -> bool:
    if _is_torchdata(loader) and not isinstance(loader.dataset, IterableDataset):
        # Its state lacks the order of any other sampler, such as the wrapper that Lightning adds for DDP.
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        kind = type(sampler)
        known = kind in (SequentialSampler, DistributedSampler) or kind.__module__.startswith("torchdata.")
        return known or is_stateful(sampler)
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _generators(loaders: Sequence[Any]) -> list[torch.Generator]:
    sources = list(loaders)
    for source in sources:
        for name in ("batch_sampler", "sampler", "_sampler", "dataset", "generator"):
            inner = getattr(source, "__dict__", {}).get(name)
            if inner is not None and not any(inner is each for each in sources):
                sources.append(inner)
    return [each for each in sources if isinstance(each, torch.Generator)]


def _is_torchdata(loader: Any) -> bool:
    return isinstance(loader, imported("torchdata.stateful_dataloader", "StatefulDataLoader"))


def _state_of(loader: Any, mid_epoch: bool) -> Any:
    if not _is_torchdata(loader):
        return loader.state_dict() if is_stateful(loader) else None
    # Between epochs its state is the end of the last one, and loading that would give an empty epoch.
    needed = mid_epoch or isinstance(loader.dataset, IterableDataset)
    return torchdata.get_position(loader) if needed else None
