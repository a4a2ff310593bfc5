"""What an export needs to write a PEFT model's adapter, noted while PEFT is there to be asked."""

import importlib
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import torch

from distckpt.state.models import ModuleTree
from distckpt.state.torch_private import imported
from distckpt.state.transformers_private import is_model

logger = logging.getLogger("distckpt")

NOTE = "peft"
"""JSON: the active adapter's `name` and `config`, the `others`, the `prefix` that its keys lack, and the keys
that are `renamed` in another way than `usual_key` says. Where it cannot be exported, only the `problem`."""

_EMBEDDING = re.compile(r"\.(embed_tokens|lm_head)\.base_layer\.")


def usual_key(key: str, name: str, prefix: str) -> str | None:
    """A module's key in the file of the adapter `name`, or None if it is the base model's."""
    parts = key.split(".")
    if name not in parts[1:]:
        return None
    at = len(parts) - 1 - parts[::-1].index(name)
    return prefix + ".".join(parts[: at - (parts[at - 1] == "modules_to_save")] + parts[at + 1 :])


def notes_on(tree: ModuleTree, state: Mapping[str, Any]) -> dict[str, str]:
    model: Any = tree.root
    wraps = isinstance(model, imported("peft.peft_model", "PeftModel"))
    if not (wraps or is_model(model)):
        return {}
    try:
        with tree.unwrapped():
            return {NOTE: json.dumps(_described(model, wraps, tree, state), default=sorted, sort_keys=True)}
    except Exception as error:
        logger.debug("the adapter's description is left out of the checkpoint", exc_info=True)
        return {NOTE: json.dumps({"problem": f"{error!s:.200}"})}


def _described(model: Any, wraps: bool, tree: ModuleTree, state: Mapping[str, Any]) -> dict[str, Any]:
    name = (model.active_adapters if wraps else model.active_adapters())[0]
    config, prefix = model.peft_config[name], "" if wraps else "base_model.model."
    others = [each for each in model.peft_config if each != name]
    keys = _prompt_keys(name, state) if config.is_prompt_learning else _tuner_keys(model, name, state)
    keys = {key: prefix + new for key, new in keys.items()}
    for key, value in state.items():
        # PEFT would leave out what trains beside the adapter, but loads it if it is there.
        changes = id(value) in tree.buffers or getattr(value, "requires_grad", False)
        of_adapter = not {name, *others, "original_module"}.isdisjoint(key.split("."))
        if (changes or _EMBEDDING.search(key)) and not (of_adapter or config.is_prompt_learning):
            keys.setdefault(key, prefix + key)
    base = model.get_base_model() if wraps else model
    kind = next(each for each in type(base).__mro__ if not each.__module__.startswith("torch.distributed"))
    settings = config.to_dict() | {"inference_mode": True}
    if config.task_type is None:
        settings["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    renamed = {key: keys.get(key) for key in state if keys.get(key) != usual_key(key, name, prefix)}
    return {"name": name, "others": others, "config": settings, "prefix": prefix, "renamed": renamed}


def _tuner_keys(model: Any, name: str, state: Mapping[str, Any]) -> dict[str, str]:
    """PEFT sorts stand-ins, so that it neither gathers nor copies the real tensors."""
    if any(getattr(module, "_tp_info", None) for module in model.modules()):
        raise ValueError("PEFT gathers an adapter under transformers' tensor parallelism itself")
    stand_ins = {
        key: torch.empty(value.shape, device="meta")
        for key, value in state.items()
        if isinstance(value, torch.Tensor)
    }
    keys = {id(value): key for key, value in stand_ins.items()}
    chosen = importlib.import_module("peft").get_peft_model_state_dict(
        model, state_dict=dict(stand_ins), adapter_name=name, save_embedding_layers=False
    )
    if made := [new for new, value in chosen.items() if id(value) not in keys]:
        raise ValueError(f"PEFT computes {made[0]!r} while it saves")
    return {keys[id(value)]: new for new, value in chosen.items()}


def _prompt_keys(name: str, state: Mapping[str, Any]) -> dict[str, str]:
    table = f"prompt_encoder.{name}.embedding.weight"
    if [key for key in state if key.startswith(f"prompt_encoder.{name}.")] != [table]:
        raise ValueError("PEFT runs the prompt's encoder while it saves")
    heads = {key: usual_key(key, name, "") or key for key in state if f".modules_to_save.{name}." in key}
    return heads | {table: "prompt_embeddings"}
