"""Modules under any wrapper, by the keys of the unwrapped model."""

import json
import logging
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import msgspec
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from distckpt.format.index import Sharing
from distckpt.format.memory import Unusable
from distckpt.format.snapshot import Field, ItemSnapshot, SavedItem
from distckpt.state import torch_private
from distckpt.state.accounting import check_module, check_state_dict
from distckpt.state.adapter import MODULE, VALUE, Adapter, Capture, Context, Restore, home_notes
from distckpt.state.models import Models, ModuleTree
from distckpt.state.modules import ddp, peft_notes
from distckpt.state.modules.own_loading import OwnLoading
from distckpt.state.targets import LoadTargets, entries, malformed, tensor_key
from distckpt.state.values.handover import Handover
from distckpt.state.values.reuse import TensorReuse

logger = logging.getLogger("distckpt")

_EXTRA_STATE = "_extra_state"


class ModuleAdapter(Adapter):
    def __init__(self, name: str, module: nn.Module, context: Context, models: Models) -> None:
        self.name = name
        self.module = module
        self.context = context
        self.models = models
        self.unchanged: Collection[str] = ()
        """Keys that the checkpoint leaves out, and that are known to hold what it would have."""

    @cached_property
    def tree(self) -> ModuleTree:
        return self.models.tree(self.module)

    def check(self) -> None:
        check_module(self.name, self.tree, self.models)

    def capture(self) -> ItemSnapshot:
        tree = self.tree
        capture = Capture(self.name, MODULE, self.context.allow_pickle, self.models.locator)
        snapshot = capture.snapshot
        if not tree.is_all_in(state := tree.state_dict()):
            check_state_dict(self.name, tree, self.models, state)
        if (outlines := self.context.outlines) is None or tree.flattened:
            self._add(capture, state)
        else:
            roles = [
                (
                    key,
                    id(each) in tree.buffers,
                    tree.replicated.get(id(each)),
                    is_parameter and each.requires_grad,
                    is_parameter,
                )
                for key, each in state.items()
                for is_parameter in [isinstance(each, nn.Parameter)]
            ]
            capture.add_or_repeat(outlines, list(state.values()), roles, partial(self._add, capture, state))
        for kind in dict.fromkeys(map(type, tree.modules.values())):
            snapshot.notes.update(torch_private.version_note(kind))
        if config := _transformers_config(tree.root):
            snapshot.notes["config.json"] = config
        if getattr(tree.root, "peft_config", None):
            snapshot.notes.update(peft_notes.notes_on(tree, state))
        if tree.ddp:
            snapshot.notes.update(ddp.notes_on(tree.ddp))
        return snapshot

    def _add(self, capture: Capture, state: dict[str, Any]) -> None:
        """What it looks at, apart from the tensors, has to be among the roles in `capture`."""
        tree, snapshot = self.tree, capture.snapshot
        locate = partial(tree.locate, locator=capture.locator)
        for key, value in state.items():
            count = len(snapshot.tensors)
            sharing = Sharing.BUFFER if id(value) in tree.buffers else Sharing.COMPARED
            snapshot.fields[key] = Field(capture.encode(value, key, locate), sharing)
            if isinstance(value, nn.Parameter) and not value.requires_grad and key in snapshot.tensors:
                snapshot.tensors[key] = msgspec.structs.replace(snapshot.tensors[key], frozen=True)
            if sharing is Sharing.BUFFER and tensor_key(snapshot.fields[key].tree) is None:
                for part in list(islice(reversed(snapshot.tensors), len(snapshot.tensors) - count)):
                    if not (shards := snapshot.tensors[part]).spread:  # of a sparse buffer, say
                        snapshot.tensors[part] = msgspec.structs.replace(shards, sharing=sharing)
            if not (isinstance(value, nn.Parameter) or id(value) in tree.buffers):
                added = islice(reversed(snapshot.tensors.items()), len(snapshot.tensors) - count)
                snapshot.notes.update(home_notes(dict(added)))

    def prepare(self, saved: SavedItem) -> Restore:
        load = LoadTargets(saved, self.context.allow_pickle)
        fields = saved.fields if saved.kind == MODULE else entries(saved.fields.get(VALUE))
        if fields is None:
            return load.wrong_kind("a module or its state dict")
        live = self.tree.state_dict()
        own = None
        if any(map(torch_private.has_own_loading, self.tree.modules.values())):
            own = OwnLoading(self.name, self.tree, self.models, load, live)
        loaded: dict[str, Any] = own.loaded if own else {}
        sources: dict[Hashable, str] = {}
        equal, handover = _equal_tensors(saved), Handover(self.tree.root, self.models)
        for key, value in live.items():
            if key in self.unchanged:
                loaded[key] = value
            elif key not in fields:
                load.missing.append(key)
            elif _is_extra(key, value):
                load.classes.learn_from_owner(self.tree.modules.get(key.removesuffix(_EXTRA_STATE)))
                reuse = TensorReuse(load, self.models, value, key)
                reuse.handover = handover
                loaded[key] = load.decode(fields[key], reuse)
            elif load.composites.concerns(fields[key], value) and not is_lazy(value):
                try:
                    is_given = own is not None and own.needs_copy(key, value)
                    loaded[key] = (load.composites.like if is_given else load.composites.fill)(
                        fields[key], value
                    )
                    sources[load.locator.identity(value)] = key
                except Unusable as problem:
                    load.mismatched[key] = str(problem)
            elif (source := tensor_key(fields[key])) is None:
                if own and own.decides(key) and own.is_computed(value):
                    loaded[key] = own.value(fields[key])
                else:
                    load.misfit(key, "a value that is no tensor", "a tensor")
            else:
                try:
                    loaded[key] = self._place(load, key, value, source, sources, equal, own)
                except Unusable as problem:
                    load.mismatched[key] = str(problem)
        # The other names of a tied tensor lack nothing once one of its names is loaded.
        load.missing = [
            key
            for key in load.missing
            if not (isinstance(live[key], torch.Tensor) and load.locator.identity(live[key]) in sources)
        ]
        load.unclaimed = [key for key in fields if key not in live]
        finish = partial(handover.run, own.apply if own else partial(self._set_extra_state, loaded))
        if own is None:
            return load.finish(partial(self._apply, finish, saved.notes))
        own.defer(fields)
        return replace(load.finish(partial(self._apply, finish, saved.notes)), verdict=own.verdict)

    def _place(
        self,
        load: LoadTargets,
        key: str,
        live: torch.Tensor,
        source: str,
        sources: dict[Hashable, str],
        equal: dict[str, Any],
        own: OwnLoading | None,
    ) -> torch.Tensor:
        """Have the saved tensor `source` read, and return what the module is then to load for `key`."""
        shape = load.spec(source).shape
        if is_lazy(live):
            return load.fresh(source)
        shards = self.tree.locate(live, load.locator)
        if shards.shape != shape:
            if own and own.decides(key):
                return own.copy(key, live, source)
            raise Unusable(f"saved {shape}, expected {shards.shape}")
        identity = load.locator.identity(live)
        known, first = identity in sources, sources.setdefault(identity, source)
        if equal.get(first, first) != equal.get(source, source) and not (own and own.is_computed(live)):
            raise Unusable(f"saved apart from {first!r}, but this model ties the two")
        if own and own.needs_copy(key, live):
            return own.copy(key, live, source)
        if not known:
            load.bind(source, shards)
        return live

    def _apply(self, finish: Callable[[], None], notes: dict[str, str]) -> None:
        tree = self.tree
        ddp.restore(tree.ddp, notes, self.context.world_size)
        for wrapper in tree.fsdp1:
            torch_private.drop_gathered_parameters(wrapper)
        finish()

    def _set_extra_state(self, loaded: dict[str, Any]) -> None:
        """The tensors are in place. load_state_dict would copy each onto itself, in quadratic time."""
        for prefix, module in self.tree.modules.items():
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
