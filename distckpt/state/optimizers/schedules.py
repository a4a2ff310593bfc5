"""Moving a learning-rate schedule to another base rate, at the position that it has reached."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.optim import lr_scheduler as torch_schedulers

from distckpt.errors import StateMismatchError

_SCALABLE = {
    getattr(torch_schedulers, name)
    for name in (
        *("LambdaLR", "MultiplicativeLR", "StepLR", "MultiStepLR", "ConstantLR", "LinearLR", "ExponentialLR"),
        *("PolynomialLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "ReduceLROnPlateau"),
        *("SequentialLR", "ChainedScheduler"),
    )
}


def require_scalable(schedulers: Mapping[str, Any]) -> None:
    """`schedulers` are those of one optimizer, by item name."""
    for name, scheduler in schedulers.items():
        for part in _parts(scheduler):
            if type(part) not in _SCALABLE:
                problem = f"is a {type(part).__name__}"
            elif getattr(part, "eta_min", 0) and _is_combined(part, schedulers):
                problem = f"combines a {type(part).__name__} that has an eta_min with another scheduler"
            else:
                continue
            raise StateMismatchError(
                f"state[{name!r}] {problem}, whose schedule cannot be scaled to a new rate. "
                "Leave 'lr' out of keep_options; or, for a new schedule, make it after resume()."
            )


def hides_base(schedulers: Mapping[str, Any]) -> bool:
    """Whether the rate may have changed with no record of the one that it began at."""
    return bool(schedulers) and all(
        type(each) is torch_schedulers.ReduceLROnPlateau for each in schedulers.values()
    )


def rebase(group: dict[str, Any], index: int, old: float, new: float, schedulers: Collection[Any]) -> None:
    """Give the group the rate that it would have now, had its schedule begun at `new` instead of `old`."""
    parts = [part for scheduler in schedulers for part in _parts(scheduler)]
    floor = max((getattr(each, "eta_min", 0) for part in schedulers for each in _running(part)), default=0)
    rate = floor + (float(group["lr"]) - floor) / (old - floor) * (new - floor) if old != floor else new
    if float(group["lr"]) == old:
        rate = new  # with no rounding
    rate = max([rate, *(part.min_lrs[index] for part in parts if hasattr(part, "min_lrs"))])
    assign(group, "lr", rate)
    if "initial_lr" in group:
        assign(group, "initial_lr", new)
    for part in parts:
        for attribute, value in (("base_lrs", new), ("_last_lr", rate)):
            if index < len(getattr(part, attribute, ())):
                assign(getattr(part, attribute), index, value)


def assign(container: Any, key: Any, value: Any) -> None:
    """Set an option in the form that it has. A tensor stays the same one, which a captured step holds."""
    old = container[key]
    if isinstance(old, torch.Tensor):
        old.fill_(value)
    elif isinstance(old, list | tuple) and isinstance(value, list) and len(old) == len(value):
        items = list(old)
        for at, each in enumerate(value):
            assign(items, at, each)
        container[key] = type(old)(items)
    else:
        container[key] = value


def _parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _parts(inner)


def _running(scheduler: Any) -> Iterator[Any]:
    """The parts that set the rate at the present position."""
    inner = getattr(scheduler, "_schedulers", ())
    if isinstance(scheduler, torch_schedulers.SequentialLR):
        inner = [inner[bisect_right(scheduler._milestones, scheduler.last_epoch)]]
    yield scheduler
    for each in inner:
        yield from _running(each)


def _is_combined(part: Any, schedulers: Mapping[str, Any]) -> bool:
    """Whether another scheduler changes the rate in the same steps as `part`."""
    chains = (each for top in schedulers.values() for each in _parts(top))
    return len(schedulers) > 1 or any(
        isinstance(each, torch_schedulers.ChainedScheduler) and part in _parts(each) for each in chains
    )
