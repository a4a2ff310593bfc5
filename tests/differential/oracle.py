"""One run, resumed twice: by distckpt, and by a `torch.save` on each rank."""

import enum
import io
import random
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

import distckpt
from distckpt import CheckpointManager, StateMismatchError, UnsupportedValueError
from tests.support.models import assert_same, seed_all


class Case(NamedTuple):
    make: Callable[[], tuple[dict, Callable[[], object]]]
    """Builds a state, and a function that trains it for a step and returns what it saw."""
    before: int = 4
    after: int = 4
    options: Mapping = {}


class Result(enum.Enum):
    EXACT = "exact, as torch.save is"
    BETTER = "exact, and torch.save is not"
    PICKLED = "refused, and exact with allow_pickle"
    NEITHER = "neither is exact"
    REFUSED = "refused"
    DIFFERENT = "DIFFERENT"
    BROKEN = "cannot train here"


def compare(case, root):
    """This rank's result, and a word on why. Exact means equal to the run that saved and went on."""
    try:
        state, step = _build(case, 0)
        for _ in range(case.before):
            step()
    except Exception as error:
        return Result.BROKEN, repr(error)
    plain = _attempt(_torch_save, state)
    try:
        with CheckpointManager(root, state, **case.options) as manager:
            manager.save(case.before)
    except UnsupportedValueError as error:
        return Result.REFUSED, str(error)
    except distckpt.CheckpointError as error:
        return Result.DIFFERENT, repr(error)
    if isinstance(expected := _attempt(_go_on, case, state, step), Exception):
        return Result.BROKEN, repr(expected)

    def resume(load):
        state, step = _build(case, 7)
        load(state)
        assert_same(_go_on(case, state, step), expected)

    theirs = _attempt(resume, lambda state: _torch_load(state, plain))
    ours = _attempt(
        resume, lambda state: distckpt.load(root, state, allow_pickle="allow_pickle" in case.options)
    )
    if ours is None:
        return (Result.EXACT, "") if theirs is None else (Result.BETTER, repr(theirs))
    if isinstance(ours, StateMismatchError | UnsupportedValueError):
        return Result.REFUSED, str(ours)
    same_way = theirs is not None and (isinstance(ours, AssertionError) or type(ours) is type(theirs))
    return Result.NEITHER if same_way else Result.DIFFERENT, repr(ours)


def _attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return error


def _build(case, seed):
    seed_all(seed)
    built = case.make()
    seed_all(1000 * (seed + 1) + (torch.distributed.get_rank() if torch.distributed.is_initialized() else 0))
    return built


def _go_on(case, state, step):
    seen = [step() for _ in range(case.after)]
    modules = [item for item in state.values() if isinstance(item, nn.Module)]
    return seen, [_numbers(tensor) for each in modules for tensor in (*each.parameters(), *each.buffers())]


def _numbers(tensor):
    """This rank's part of a tensor, as plain tensors."""
    if isinstance(tensor, DTensor):
        return _numbers(tensor.to_local())
    if hasattr(tensor, "__tensor_flatten__"):
        return [_numbers(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
    return tensor.data.as_subclass(torch.Tensor).clone()


def _local(item):
    return item.optim if isinstance(item, ZeroRedundancyOptimizer) else item


def _torch_save(state):
    items = {
        name: item if isinstance(item, dict) else _local(item).state_dict() for name, item in state.items()
    }
    torch.save((items, random.getstate(), np.random.get_state(), torch.get_rng_state()), data := io.BytesIO())
    return data.getvalue()


def _torch_load(state, data):
    if isinstance(data, Exception):
        raise data
    items, python, numpy, generator = torch.load(io.BytesIO(data), weights_only=False)
    for name, item in state.items():
        (item.update if isinstance(item, dict) else _local(item).load_state_dict)(items[name])
        if _local(item) is not item:
            for group, own in zip(item.param_groups, item.optim.param_groups, strict=True):
                group["lr"] = own["lr"]
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(generator)
