"""From the user's `state` to one adapter for each item."""

from __future__ import annotations

import importlib
import re
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch

from distckpt.errors import UnsupportedValueError
from distckpt.state import rng as rng_item
from distckpt.state.adapter import Adapter, Context
from distckpt.state.declared import PerRank, PerRankAdapter, Replicated, ReplicatedAdapter
from distckpt.state.loader import loader_adapter
from distckpt.state.models import Models
from distckpt.state.modules import ModuleAdapter
from distckpt.state.optimizers import OptimizerAdapter
from distckpt.state.stateful import DictAdapter, GeneratorAdapter, StatefulAdapter, TensorAdapter

_MAX_NAME_BYTES = 128
_FORBIDDEN = re.compile(r'[/\\:*?"<>|\x00-\x1f\x7f\ud800-\udfff]')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com[1-9]|lpt[1-9])(\..*)?")


def adapt(state: Mapping[str, Any], context: Context, *, rng: bool = True) -> dict[str, Adapter]:
    """Adapters for one save or load, in the order of `state`, and last the one for the RNG."""
    if not isinstance(state, Mapping):
        raise UnsupportedValueError(
            f"state is a {type(state).__name__}. Pass a dict that names each object, "
            'such as {"model": model, "optimizer": optimizer}.'
        )
    check_names(state)
    accelerate, xla = _glue("accelerate", "accelerate"), _glue("xla", "torch_xla")
    given = {name: _unmarked(name, item) for name, item in state.items()}
    objects = {name: accelerate.unwrap(obj) if accelerate else obj for name, obj in given.items()}
    modules = {name: obj for name, obj in objects.items() if isinstance(obj, torch.nn.Module)}
    models = Models()
    models.adapters = {name: ModuleAdapter(name, module, context, models) for name, module in modules.items()}
    adapters: dict[str, Adapter] = {}
    for name, obj in objects.items():
        adapter = inner = (
            (accelerate and accelerate.claim(name, obj, context, models))
            or (xla and xla.claim(name, obj, context, modules))
            or loader_adapter(name, obj, context)
            or _adapter(name, obj, context, models)
        )
        if accelerate:
            adapter = accelerate.guard(given[name], adapter)
        if xla:
            adapter = xla.OnHost(adapter)
        marked = state[name] is not given[name]
        if marked and not (isinstance(inner, OptimizerAdapter) and inner.is_partitioned()):
            kind = PerRankAdapter if isinstance(state[name], PerRank) else ReplicatedAdapter
            adapter = kind(adapter, context.rank)
        adapters[name] = adapter
    if rng:
        adapter = rng_item.RngAdapter(context)
        adapters[rng_item.NAME] = xla.OnHost(adapter) if xla else adapter
    return adapters


def check_names(names: Iterable[object]) -> None:
    """Item names become folder names, on any filesystem."""
    seen: dict[str, str] = {}
    for name in names:
        if not isinstance(name, str):
            raise ValueError(f"the item name {name!r} is not a string. Name each item of state with text.")
        folded = unicodedata.normalize("NFC", name).casefold()
        if folded in seen:
            problem = f"and {seen[folded]!r} would be one folder on some filesystems"
        elif folded == rng_item.NAME:
            problem = "is taken by the random state that every checkpoint holds"
        elif not 0 < len(name.encode(errors="replace")) <= _MAX_NAME_BYTES:
            problem = f"must be 1 to {_MAX_NAME_BYTES} bytes long"
        elif found := _FORBIDDEN.search(name):
            problem = f"becomes a folder name, so it cannot contain {found.group()!r}"
        elif name != name.strip(". ") or folded.endswith(".json"):
            problem = "cannot begin or end with a dot or a space, or end in .json"
        elif _WINDOWS_DEVICE.fullmatch(folded):
            problem = "is one that Windows allows no folder"
        else:
            seen[folded] = name
            continue
        raise ValueError(f"the item name {name!r:.200} {problem}. Choose another name.")


def _unmarked(name: str, item: Any) -> Any:
    if isinstance(item, PerRank | Replicated):
        item = item.obj
        if isinstance(item, PerRank | Replicated):
            raise UnsupportedValueError(f"state[{name!r}] is marked twice. Use one PerRank or Replicated.")
    return item


def _glue(name: str, library: str) -> Any:
    """Our module for a library, if the user has imported that library."""
    return importlib.import_module(f"distckpt.state.{name}") if library in sys.modules else None


def _adapter(name: str, obj: Any, context: Context, models: Models) -> Adapter:
    if name in models.adapters:
        return models.adapters[name]
    if isinstance(obj, torch.optim.Optimizer):
        return OptimizerAdapter(name, obj, context, models)
    if isinstance(obj, torch.Tensor):
        return TensorAdapter(name, obj, context, models)
    if isinstance(obj, torch.Generator):
        return GeneratorAdapter(name, obj, context, models)
    if isinstance(obj, type):
        raise UnsupportedValueError(f"state[{name!r}] is the class {obj.__name__}. Pass an instance of it.")
    if all(
        callable(getattr(type(obj) if isinstance(obj, Mapping) else obj, method, None))
        for method in ("state_dict", "load_state_dict")
    ):
        return StatefulAdapter(name, obj, context, models)
    if isinstance(obj, MutableMapping):
        _check_not_stale(name, obj)
        return DictAdapter(name, obj, context, models)
    raise UnsupportedValueError(f"state[{name!r}] {_remedy(name, obj)}")


def _check_not_stale(name: str, obj: Mapping[Any, Any]) -> None:
    """Catch the habit from torch.save of passing state dicts. A module's is safe: it shares the memory."""

    def text(owner: str) -> str:
        return (
            f"state[{name!r}] is what {owner}.state_dict() returned: a copy that training does not keep up "
            f"to date, and that a load cannot hand back to the {owner}. Pass the {owner} itself."
        )

    match dict(obj):
        case {"state": _, "param_groups": [{"params": [int(), *_]}, *_]}:
            raise UnsupportedValueError(text("optimizer"))
        # `read` gives an optimizer with names for numbers, but these two just as they are here.
        case {"last_epoch": _, "_last_lr": _}:
            warnings.warn(text("scheduler"), stacklevel=1)
        case {"scale": _, "_growth_tracker": _}:
            warnings.warn(text("scaler"), stacklevel=1)


def _remedy(name: str, obj: Any) -> str:
    if obj is None:
        return "is None. Leave it out of the state."
    kind = f"is of the type {type(obj).__name__}, which cannot be restored in place."
    if isinstance(obj, list | tuple) and any(hasattr(item, "state_dict") for item in obj):
        return f"{kind} Give each of its objects a name of its own in the state."
    return (
        f'{kind} Keep it in a dict, as in progress = {{{name!r}: ...}} and state["progress"] = progress, and '
        "read it from there after a load; or give its class state_dict() and load_state_dict()."
    )
