"""From the user's `state` to one adapter for each item, by an ordered table of the kinds of object."""

import importlib
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from distckpt.errors import UnsupportedValueError
from distckpt.format.values.encoder import encode
from distckpt.state import rng as rng_item
from distckpt.state.adapter import Adapter, Context
from distckpt.state.declared import PerRank, Replicated, declared
from distckpt.state.hooked import Hooked, HookedAdapter
from distckpt.state.loaders.adapter import LoaderAdapter, ResumableAdapter, TorchdataAdapter
from distckpt.state.loaders.fabric import FabricLoaderAdapter
from distckpt.state.loaders.resumable import ResumableLoader
from distckpt.state.models import Models
from distckpt.state.modules.adapter import ModuleAdapter
from distckpt.state.optimizers.adapter import OptimizerAdapter
from distckpt.state.optimizers.scheduler import SchedulerAdapter
from distckpt.state.torch_private import imported
from distckpt.state.trainable import Trainable, trainable_module
from distckpt.state.values.adapter import (
    DictAdapter,
    GeneratorAdapter,
    ObjectAdapter,
    PlainAdapter,
    PlainItems,
    StatefulAdapter,
    TensorAdapter,
)

_MAX_NAME_BYTES = 128
_FORBIDDEN = re.compile(r'[/\\:*?"<>|\x00-\x1f\x7f\ud800-\udfff]')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com[1-9]|lpt[1-9])(\..*)?")


Claim = Callable[[str, Any, Context, Models], Adapter | None]
"""From an item's name and object to its adapter, or to None if the object is of another kind."""

_LIBRARIES = {
    "deepspeed": "distckpt.state.deepspeed",
    "accelerate": "distckpt.state.accelerate.adapter",
    "torch_xla": "distckpt.state.xla.adapter",
}
"""Our module for each library that wraps objects. It is used only if the user has imported the library.

Its `unwrap` takes the library's wrapper off an object, its `claim` comes ahead of `_KINDS`, and its `wrap`
may put an adapter of its own around any other.
"""


def _has_state_dict(obj: Any) -> bool:
    owner = type(obj) if isinstance(obj, Mapping) else obj
    return all(callable(getattr(owner, method, None)) for method in ("state_dict", "load_state_dict"))


def _of(kind: Any, adapter: Claim) -> Claim:
    return lambda name, obj, context, models: (
        adapter(name, obj, context, models) if isinstance(obj, kind) else None
    )


def _data_loader(name: str, obj: Any, context: Context, models: Models) -> Adapter:
    if isinstance(obj, imported("torchdata.stateful_dataloader", "StatefulDataLoader")):
        return TorchdataAdapter(name, obj, context, models)
    if _has_state_dict(obj):
        return LoaderAdapter(name, obj, context, models)
    raise UnsupportedValueError(
        f"state[{name!r}] is a plain DataLoader, which does not know its position, so a resumed run would "
        "start its epoch again. Use distckpt.ResumableLoader, or torchdata's StatefulDataLoader."
    )


def _fabric_loader(name: str, obj: Any, context: Context, models: Models) -> Adapter | None:
    kinds = (
        imported(f"{each}.wrappers", "_FabricDataLoader") for each in ("lightning.fabric", "lightning_fabric")
    )
    return FabricLoaderAdapter(name, obj, context, models) if isinstance(obj, tuple(kinds)) else None


def _class(name: str, obj: Any, context: Context, models: Models) -> Adapter:
    raise UnsupportedValueError(f"state[{name!r}] is the class {obj.__name__}. Pass an instance of it.")


def _stateful(name: str, obj: Any, context: Context, models: Models) -> Adapter | None:
    return StatefulAdapter(name, obj, context, models) if _has_state_dict(obj) else None


def _object(name: str, obj: Any, context: Context, models: Models) -> Adapter | None:
    return ObjectAdapter(name, obj, context, models) if ObjectAdapter.takes(obj) else None


def _dict(name: str, obj: Any, context: Context, models: Models) -> Adapter:
    _check_not_stale(name, obj)
    return DictAdapter(name, obj, context, models)


_KINDS: list[Claim] = [
    _of(ResumableLoader, ResumableAdapter),
    _of(DataLoader, _data_loader),
    _of(torch.nn.Module, ModuleAdapter),
    _of(torch.optim.Optimizer, OptimizerAdapter),
    _of(torch.optim.lr_scheduler.LRScheduler, SchedulerAdapter),
    _of(torch.Tensor, TensorAdapter),
    _of(torch.Generator, GeneratorAdapter),
    _of(Hooked, HookedAdapter),
    _fabric_loader,
    _of(type, _class),
    _stateful,
    _object,
    _of(MutableMapping, _dict),
]
"""The first that claims an object decides."""


def adapt(state: Mapping[str, Any], context: Context, *, rng: bool = True) -> dict[str, Adapter]:
    """Adapters for one save or load, in the order of `state`, and last the one for the RNG."""
    if not isinstance(state, Mapping):
        raise UnsupportedValueError(
            f"state is a {type(state).__name__}. Pass a dict that names each object, "
            'such as {"model": model, "optimizer": optimizer}.'
        )
    check_names(state)
    libraries = [importlib.import_module(ours) for name, ours in _LIBRARIES.items() if name in sys.modules]
    claims = [*(library.claim for library in libraries), *_KINDS]
    given = {name: unmarked(name, item) for name, item in state.items()}
    models = Models({name: obj for name, obj in given.items() if isinstance(obj, torch.nn.Module)})
    models.items = list(given.values())

    def wrapped(obj: Any, adapter: Adapter) -> Adapter:
        for library in libraries:
            adapter = library.wrap(obj, adapter)
        return adapter

    adapters: dict[str, Adapter] = {}
    plain_items = PlainItems(state, models)
    for name, obj in given.items():
        plain = obj
        for library in libraries:
            plain = library.unwrap(plain)
        if (
            inner := next(filter(None, (claim(name, plain, context, models) for claim in claims)), None)
        ) is None:
            raise UnsupportedValueError(f"state[{name!r}] {_remedy(name, plain)}")
        if isinstance(inner, PlainAdapter):
            inner.join(plain_items)
        adapters[name] = wrapped(obj, inner)
        if isinstance(state[name], PerRank | Replicated):
            partitioned = isinstance(inner, OptimizerAdapter) and inner.is_partitioned()
            adapters[name] = declared(state[name], adapters[name], context.rank, partitioned)
    if rng:
        adapters[rng_item.NAME] = wrapped(None, rng_item.RngAdapter(context))
    return adapters


def in_order(adapters: Mapping[str, Adapter], names: Sequence[str]) -> dict[str, Adapter]:
    """The adapters in the order of rank 0's `names`, so that the collectives that they may run match.

    Items that rank 0 lacks follow by name, and the RNG stays last.
    """
    places = {name: place for place, name in enumerate(names)}
    order = sorted(adapters, key=lambda name: (name == rng_item.NAME, places.get(name, len(places)), name))
    return {name: adapters[name] for name in order}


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


def unmarked(name: str, item: Any) -> Any:
    if isinstance(item, PerRank | Replicated):
        item = item.obj
        if isinstance(item, PerRank | Replicated):
            raise UnsupportedValueError(f"state[{name!r}] is marked twice. Use one PerRank or Replicated.")
    return trainable_module(name, item) if isinstance(item, Trainable) else item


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
    in_a_dict = (
        f'it in a dict, as in progress = {{{name!r}: ...}} and state["progress"] = progress, and read '
        "it from there after a load"
    )
    try:
        encode(obj, name, lambda key, _: key, allow_pickle=False)
    except UnsupportedValueError:
        return (
            f"{kind} Give its class state_dict() and load_state_dict(), or make it a dataclass. Or else pass "
            f"allow_pickle=True, and keep {in_a_dict}."
        )
    return f"{kind} Keep {in_a_dict}."
