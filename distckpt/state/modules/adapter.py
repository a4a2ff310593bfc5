"""Modules under any wrapper, by the keys of the unwrapped model."""

import json
import logging
from collections import OrderedDict
from collections.abc import Hashable
from functools import cached_property, partial
from itertools import islice
from typing import Any

import msgspec
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from distckpt.errors import StateMismatchError
from distckpt.format.index import Sharing
from distckpt.format.memory import Unusable
from distckpt.format.snapshot import Field, ItemSnapshot, SavedItem
from distckpt.state import torch_private
from distckpt.state.adapter import MODULE, VALUE, Adapter, Capture, Context, Restore, home_notes
from distckpt.state.models import Models, ModuleTree, accepts
from distckpt.state.modules import ddp
from distckpt.state.targets import LoadTargets, entries, malformed, tensor_key
from distckpt.state.values.reuse import TensorReuse

logger = logging.getLogger("distckpt")

_EXTRA_STATE = "_extra_state"


class ModuleAdapter(Adapter):
    def __init__(self, name: str, module: nn.Module, context: Context, models: Models) -> None:
        self.name = name
        self.module = module
        self.context = context
        self.models = models

    @cached_property
    def tree(self) -> ModuleTree:
        return self.models.tree(self.module)

    def capture(self) -> ItemSnapshot:
        tree = self.tree
        capture = Capture(self.name, MODULE, self.context.allow_pickle, self.models.locator)
        snapshot = capture.snapshot
        locate = partial(tree.locate, locator=capture.locator)
        for key, value in tree.state_dict().items():
            count = len(snapshot.tensors)
            sharing = Sharing.BUFFER if id(value) in tree.buffers else Sharing.COMPARED
            snapshot.fields[key] = Field(capture.encode(value, key, locate), sharing)
            if isinstance(value, nn.Parameter) and not value.requires_grad and key in snapshot.tensors:
                snapshot.tensors[key] = msgspec.structs.replace(snapshot.tensors[key], frozen=True)
            if _is_extra(key, value):
                added = islice(reversed(snapshot.tensors.items()), len(snapshot.tensors) - count)
                snapshot.notes.update(home_notes(dict(added)))
        if config := _transformers_config(tree.root):
            snapshot.notes["config.json"] = config
        if tree.ddp:
            snapshot.notes.update(ddp.notes_on(tree.ddp))
        return snapshot

    def prepare(self, saved: SavedItem) -> Restore:
        load = LoadTargets(saved, self.context.allow_pickle)
        fields = saved.fields if saved.kind == MODULE else entries(saved.fields.get(VALUE))
        if fields is None:
            return load.wrong_kind("a module or its state dict")
        live = self.tree.state_dict()
        loaded: dict[str, Any] = OrderedDict()
        vars(loaded)["_metadata"] = getattr(live, "_metadata", None)
        sources: dict[Hashable, str] = {}
        equal = _equal_tensors(saved)
        for key, value in live.items():
            if key not in fields:
                load.missing.append(key)
            elif _is_extra(key, value):
                loaded[key] = load.decode(fields[key], TensorReuse(load, self.models, value, key))
            elif (source := tensor_key(fields[key])) is None:
                load.misfit(key, "a value that is no tensor", "a tensor")
            else:
                try:
                    loaded[key] = self._place(load, key, value, source, sources, equal)
                except Unusable as problem:
                    load.mismatched[key] = str(problem)
        # The other names of a tied tensor lack nothing once one of its names is loaded.
        load.missing = [
            key
            for key in load.missing
            if not (isinstance(live[key], torch.Tensor) and load.locator.identity(live[key]) in sources)
        ]
        load.unclaimed = [key for key in fields if key not in live]
        return load.finish(partial(self._apply, loaded, saved.notes))

    def _place(
        self,
        load: LoadTargets,
        key: str,
        live: torch.Tensor,
        source: str,
        sources: dict[Hashable, str],
        equal: dict[str, Any],
    ) -> torch.Tensor:
        """Have the saved tensor `source` read, and return what the module is then to load for `key`."""
        shape = load.spec(source).shape
        if is_lazy(live):
            return load.fresh(source)
        shards = self.tree.locate(live, load.locator)
        if shards.shape != shape:
            owner = self.tree.buffers.get(id(live))
            if owner is not None and torch_private.has_own_loading(owner):
                return load.fresh(source)  # such a module, a quantization observer say, resizes it
            raise Unusable(f"saved {shape}, expected {shards.shape}")
        identity = load.locator.identity(live)
        if identity not in sources:
            sources[identity] = source
            load.bind(source, shards)
        elif equal.get(sources[identity], sources[identity]) != equal.get(source, source):
            raise Unusable(f"saved apart from {sources[identity]!r}, but this model ties the two")
        return live

    def _apply(self, loaded: dict[str, Any], notes: dict[str, str]) -> None:
        tree = self.tree
        ddp.restore(tree.ddp, notes, self.context.world_size)
        for wrapper in tree.fsdp1:
            torch_private.drop_gathered_parameters(wrapper)
        if any(map(torch_private.has_own_loading, tree.modules.values())):
            with tree.unwrapped():
                try:
                    _load_state_dict(tree.root, loaded)
                except RuntimeError as error:
                    raise StateMismatchError(
                        f"state[{self.name!r}] refused its saved state and is partly loaded: {error}"
                    ) from error
            return
        # The tensors are in place. load_state_dict would copy each onto itself, in quadratic time.
        for prefix, module in tree.modules.items():
            if prefix + _EXTRA_STATE in loaded:
                module.set_extra_state(loaded[prefix + _EXTRA_STATE])


def _equal_tensors(saved: SavedItem) -> dict[str, Any]:
    """An import notes, for each tensor, the first with the same content: its source may have undone a tie."""
    try:
        return dict(json.loads(saved.notes.get("equal", "{}")))
    except (RecursionError, TypeError, ValueError) as error:
        raise malformed("its note of equal tensors is no mapping") from error


def _is_extra(key: str, value: Any) -> bool:
    """Whether an entry of a state dict may have any form, unlike a parameter or buffer."""
    return not isinstance(value, torch.Tensor) or key.rpartition(".")[2] == _EXTRA_STATE


def _load_state_dict(module: nn.Module, state: dict[str, Any]) -> None:
    if accepts(module.load_state_dict, "strict"):
        module.load_state_dict(state, strict=False)
    else:
        module.load_state_dict(state)


def _transformers_config(model: Any) -> str | None:
    if not isinstance(model, torch_private.imported("transformers.modeling_utils", "PreTrainedModel")):
        return None
    try:
        config = json.loads(model.config.to_json_string())
        # FSDP2 gives a module a class of its own, made on the spot.
        kinds = (kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))
        config["architectures"] = [next(kinds).__name__]
        return json.dumps(config, indent=2, sort_keys=True) + "\n"
    except Exception:
        logger.debug("the model's config is left out of the checkpoint", exc_info=True)
        return None
