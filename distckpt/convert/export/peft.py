"""A PEFT model's adapter, as a folder for `PeftModel.from_pretrained`."""

from collections.abc import Mapping
from typing import Any

import msgspec

from distckpt.convert.export.files import Output
from distckpt.convert.export.safetensors import json_file, safetensors_files, weights_of
from distckpt.convert.export.source import Feed
from distckpt.errors import UnsupportedValueError
from distckpt.format.manifest import parse
from distckpt.format.reporting import some
from distckpt.state.modules.peft_notes import usual_key

_REMEDY = "Load the checkpoint into the PEFT model and call its save_pretrained, or export to a .pt file."


class _Note(msgspec.Struct):
    name: str = ""
    others: list[str] = []
    config: dict[str, Any] = {}
    prefix: str = ""
    renamed: dict[str, str | None] = {}
    problem: str | None = None


def adapter_folder(
    item: str, state: Mapping[str, Any], note_text: str, whole: bool, feed: Feed, notes: list[str]
) -> Output:
    """Unless the checkpoint is `whole`, all that it has of the base model has changed, and goes along."""
    note = parse(note_text.encode(), _Note, f"the note on the adapter of {item!r}")
    if note.problem is not None:
        raise UnsupportedValueError(
            f"the adapter of {item!r} cannot be exported without its model: {note.problem!r}. {_REMEDY}"
        )
    weights = {}
    for key, value in state.items():
        name = note.renamed.get(key, usual_key(key, note.name, note.prefix))
        if name is None and not whole and {note.name, *note.others}.isdisjoint(key.split(".")):
            name = None if "original_module" in key.split(".") else note.prefix + key
        if name is not None:
            weights[name] = value
    if not any(usual_key(key, note.name, "") for key in state):
        raise UnsupportedValueError(
            f"the adapter {note.name!r} of {item!r} was frozen, so the checkpoint has none of it. {_REMEDY}"
        )
    notes.append("This is the adapter alone: open it with PeftModel.from_pretrained(base_model, folder).")
    if note.others:
        notes.append(f"It is the active one, {note.name!r}. Left out: {some(note.others)}.")
    files = safetensors_files({"adapter_model.safetensors": weights_of(item, weights, feed)}, feed)
    return Output([*files, json_file("adapter_config.json", note.config)], r"adapter_model\.bin")


def require_no_adapter(item: str, state: Mapping[str, Any]) -> None:
    """For a model that was saved with no note on its adapter."""
    wrapped = [key for key in state if key.startswith("base_model.model.")]
    has_layers = any(".base_layer." in key for key in state)
    if (has_layers and wrapped) or any(".lora_" in key for key in (state if has_layers else wrapped)):
        raise UnsupportedValueError(
            f"{item!r} holds PEFT's layers, but was saved without the config of their adapter, so "
            f"from_pretrained could not open the folder. {_REMEDY}"
        )
