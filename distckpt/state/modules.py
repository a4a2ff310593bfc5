"""Modules under any wrapper, by the keys of the unwrapped model."""

from __future__ import annotations

import json
import logging
from collections import OrderedDict
from collections.abc import Hashable
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from distckpt.errors import StateMismatchError
from distckpt.format.index import Sharing
from distckpt.format.snapshot import Field, ItemSnapshot, SavedItem
from distckpt.state import ddp, torch_private
from distckpt.state.adapter import Adapter, Context, Restore
from distckpt.state.capture import Capture
from distckpt.state.intake import MODULE, VALUE, Intake, entries, malformed, tensor_key
from distckpt.state.models import Models
from distckpt.state.placing import Placer, home_notes
from distckpt.state.shards import Unusable
from distckpt.state.survey import Survey, accepts

logger = logging.getLogger("distckpt")

_EXTRA_STATE = "_extra_state"


class ModuleAdapter(Adapter):
    def __init__(self, name: str, module: nn.Module, context: Context, models: Models | None = None) -> None:
        self.name = name
        self.module = module
        self.context = context
        self.models = models or Models()

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.module)

    def capture(self) -> ItemSnapshot:
        survey = self.survey
        capture = Capture(self.name, MODULE, self.context.allow_pickle, self.models.locator)
        snapshot = capture.snapshot
        locate = partial(survey.locate, locator=capture.locator)
        for key, value in survey.state_dict().items():
            count = len(snapshot.tensors)
            sharing = Sharing.BUFFER if id(value) in survey.buffers else Sharing.COMPARED
            snapshot.fields[key] = Field(capture.encode(value, key, locate), sharing)
            if isinstance(value, nn.Parameter) and not value.requires_grad and key in snapshot.tensors:
                snapshot.tensors[key].frozen = True
            if _is_extra(key, value):
                added = islice(reversed(snapshot.tensors.items()), len(snapshot.tensors) - count)
                snapshot.notes.update(home_notes(dict(added)))
        if config := _transformers_config(survey.root):
            snapshot.notes["config.json"] = config
        snapshot.notes.update(ddp.notes_on(survey.ddp))
        return snapshot

    def prepare(self, saved: SavedItem) -> Restore:
        intake = Intake(saved, self.context.allow_pickle)
        fields = saved.fields if saved.kind == MODULE else entries(saved.fields.get(VALUE))
        if fields is None:
            return intake.wrong_kind("a module or its state dict")
        live = self.survey.state_dict()
        loaded: dict[str, Any] = OrderedDict()
        vars(loaded)["_metadata"] = getattr(live, "_metadata", None)
        sources: dict[Hashable, str] = {}
        equal = _equal_tensors(saved)
        for key, value in live.items():
            if key not in fields:
                intake.missing.append(key)
            elif _is_extra(key, value):
                loaded[key] = intake.decode(fields[key], Placer(intake, self.models, value, key))
            elif (source := tensor_key(fields[key])) is None:
                intake.misfit(key, "a value that is no tensor", "a tensor")
            else:
                try:
                    loaded[key] = self._place(intake, key, value, source, sources, equal)
                except Unusable as problem:
                    intake.mismatched[key] = str(problem)
        # The other names of a tied tensor lack nothing once one of its names is loaded.
        intake.missing = [
            key
            for key in intake.missing
            if not (isinstance(live[key], torch.Tensor) and intake.locator.identity(live[key]) in sources)
        ]
        intake.unclaimed = [key for key in fields if key not in live]
        return intake.finish(partial(self._apply, loaded, saved.notes))

    def _place(
        self,
        intake: Intake,
        key: str,
        live: torch.Tensor,
        source: str,
        sources: dict[Hashable, str],
        equal: dict[str, Any],
    ) -> torch.Tensor:
        """Have the saved tensor `source` read, and return what the module is then to load for `key`."""
        shape = intake.spec(source).shape
        if is_lazy(live):
            return intake.fresh(source)
        shards = self.survey.locate(live, intake.locator)
        if shards.shape != shape:
            owner = self.survey.buffers.get(id(live))
            if owner is not None and torch_private.has_own_loading(owner):
                return intake.fresh(source)  # such a module, a quantization observer say, resizes it
            raise Unusable(f"saved {shape}, expected {shards.shape}")
        identity = intake.locator.identity(live)
        if identity not in sources:
            sources[identity] = source
            intake.bind(source, shards)
        elif equal.get(sources[identity], sources[identity]) != equal.get(source, source):
            raise Unusable(f"saved apart from {sources[identity]!r}, but this model ties the two")
        return live

    def _apply(self, loaded: dict[str, Any], notes: dict[str, str]) -> None:
        survey = self.survey
        ddp.restore(survey.ddp, notes, self.context.world_size)
        for wrapper in survey.fsdp1:
            torch_private.drop_gathered_parameters(wrapper)
        if any(map(torch_private.has_own_loading, survey.modules.values())):
            with survey.unwrapped():
                try:
                    _load_state_dict(survey.root, loaded)
                except RuntimeError as error:
                    raise StateMismatchError(
                        f"state[{self.name!r}] refused its saved state and is partly loaded: {error}"
                    ) from error
            return
        # The tensors are in place. load_state_dict would copy each onto itself, in quadratic time.
        for prefix, module in survey.modules.items():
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
