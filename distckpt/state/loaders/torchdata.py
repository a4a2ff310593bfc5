"""What torchdata's StatefulDataLoader needs, beyond its own state dict, to resume bit for bit.

Every use of its private attributes is here.
"""

import warnings
from collections.abc import Sized
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from distckpt.state.rng import preserved


def get_position(loader: Any) -> dict[str, Any]:
    sampler = _sampler(loader)
    if type(sampler) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler):
        warnings.warn(
            f"a StatefulDataLoader cannot save the order of torch's {type(sampler).__name__}, so an epoch "
            "that is resumed midway will repeat some samples and skip others. Use shuffle=True, or a "
            "sampler that has state_dict and load_state_dict.",
            stacklevel=1,
        )
    epoch = getattr(sampler, "epoch", None) if hasattr(sampler, "set_epoch") else None
    return {
        "state": _state_dict(loader),
        # The state dict has these only as of the epoch's start, and only once an epoch has started.
        "generators": [generator.get_state() for generator in _generators(loader)],
        "epoch": epoch if isinstance(epoch, int) else None,
        **_layout(loader),
    }


def misfits(loader: Any, position: Any) -> dict[str, str]:
    """Why `position` cannot be given to `loader`, by key. Torchdata would fail only at the next batch."""
    layout = _layout(loader)
    if type(position) is not dict or position.keys() != {"state", "generators", "epoch", *layout}:
        return {"*": "saved something else, expected a StatefulDataLoader"}
    reasons = {
        key: f"saved {position[key]!r:.50}, expected {value}"
        for key, value in layout.items()
        if type(position[key]) is not type(value) or position[key] != value
    }
    states = position["generators"]
    shapes = [getattr(state, "shape", None) for state in states] if type(states) is list else None
    if shapes != [generator.get_state().shape for generator in _generators(loader)]:
        reasons["generators"] = "saved with another shuffle, sampler or generator"
    return reasons


def set_position(loader: Any, position: dict[str, Any]) -> None:
    loader.next_iter_state = None
    vars(loader).pop("_get_iterator", None)
    loader.load_state_dict(position["state"])
    for generator, state in zip(_generators(loader), position["generators"], strict=True):
        generator.set_state(state)
    if position["epoch"] is not None and hasattr(_sampler(loader), "set_epoch"):
        _sampler(loader).set_epoch(position["epoch"])
    if loader.next_iter_state is not None:
        loader._get_iterator = _Reopen(loader)


class _Reopen:
    """Stands in once for the loader's way of making an iterator.

    That draws seeds, which the saved run had drawn already for the iterator that is now being rebuilt.
    Rebuilding it during the load would be too early: the user may yet call a `set_epoch`.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __call__(self) -> Any:
        loader = self._loader
        del loader._get_iterator
        if loader.next_iter_state is None:
            return loader._get_iterator()
        with preserved(_generators(loader)):
            iterator = loader._get_iterator()
            if iterator._finished:
                # A sampler that takes up its saved offset lazily would apply it to the next epoch.
                next(iterator._sampler_iter, None)
        return iterator


def _state_dict(loader: Any) -> Any:
    if loader._iterator is not None:
        return loader.state_dict()
    # Left to itself it would begin an epoch: draw seeds, shuffle and start workers, ahead of the run.
    loader._iterator = SimpleNamespace(state_dict=lambda: loader.next_iter_state or {})
    try:
        return loader.state_dict()
    finally:
        loader._iterator = None


def _layout(loader: Any) -> dict[str, int | None]:
    sized = isinstance(loader.dataset, Sized) and not isinstance(loader.dataset, IterableDataset)
    return {"length": len(loader.dataset) if sized else None, "num_workers": int(loader.num_workers)}


def _sampler(loader: Any) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def _generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in (loader, loader.batch_sampler, _sampler(loader)))
    return [generator for generator in found if isinstance(generator, torch.Generator)]
