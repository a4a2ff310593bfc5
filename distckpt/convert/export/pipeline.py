"""A checkpoint's model, in the formats that other tools read. No format needs it all in memory."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distckpt.convert.export import files
from distckpt.convert.export.archive import Archive
from distckpt.convert.export.averaging import MeanReader
from distckpt.convert.export.dcp import dcp
from distckpt.convert.export.files import File, Output
from distckpt.convert.export.lightning import ckpt
from distckpt.convert.export.peft import adapter_folder, require_no_adapter
from distckpt.convert.export.safetensors import CONFIG, hugging_face, safetensors_files, weights_of
from distckpt.convert.export.source import Feed, ItemReader
from distckpt.errors import CheckpointNotFoundError, CheckpointPathError, UnsupportedValueError
from distckpt.format.index import Item
from distckpt.format.reporting import Progress
from distckpt.process.places import open_directory, open_file, real_path
from distckpt.run.catalog import Entry, step_of
from distckpt.state import rng
from distckpt.state.adapter import MODULE, OPTIMIZER
from distckpt.state.modules import peft_notes
from distckpt.state.trainable import BASE_NOTE
from distckpt.storage import Storage, require_directory

_SUFFIXES = {".safetensors": "safetensors", ".pt": "pt", ".pth": "pt", ".bin": "pt", ".ckpt": "ckpt"}


@dataclass(frozen=True)
class ExportReport:
    path: str
    format: str
    items: list[str]
    files: list[str]
    size_bytes: int
    notes: list[str]


def export_checkpoint(
    entry: Entry,
    out: str,
    *,
    averaged_with: Sequence[Entry] = (),
    items: Sequence[str],
    format: str | None,
    dtype: str | None,
    force: bool,
    allow_pickle: bool,
    progress: Progress,
) -> ExportReport:
    """`items` are among the checkpoint's; with none, the model goes, or for DCP all but the RNG.

    The weights are the mean of its own and those of `averaged_with`.
    """
    format = format or _SUFFIXES.get(os.path.splitext(out.rstrip("/"))[1].lower(), "hf")
    storage, name = _destination(entry, out, format)
    stored = entry.open()
    saved = stored.index.items
    names = list(items) or _default_items(saved, format)
    if len(names) > 1 and format != "dcp":
        raise UnsupportedValueError(
            f"the format {format} holds one item. Give --item once, or use --format dcp."
        )
    feed, cast = Feed(progress), getattr(torch, dtype) if dtype else None
    # Optimizer state does not survive a lower precision, so beside a model it stays as it is.
    weights = (
        names
        if len(names) == 1
        else [each for each in names if saved[each].kind == MODULE or each == "model"]
    )
    others = [each.open() for each in averaged_with]

    def contents(name: str) -> Any:
        if name not in weights:
            return feed.add(ItemReader(stored, name), None, allow_pickle)
        reader = MeanReader([stored, *others], name) if others else ItemReader(stored, name)
        return feed.add(reader, cast, allow_pickle)

    if others and (not weights or any(saved[each].kind == OPTIMIZER for each in weights)):
        raise UnsupportedValueError("only a model's weights can be averaged. Choose its item with --item.")
    state = {each: contents(each) for each in names}
    notes = [f"{each} was saved per rank; this is rank 0's." for each in names if _varies(saved[each])]
    notes += [
        f"The replicas of {each} differed between ranks; this is the first replica's."
        for each in names
        if saved[each].differing_replicas
    ]
    item = names[0]
    existing = storage.listing().files
    if format != "hf":
        notes += [
            f"{each} was saved without its frozen base weights: load this over them, with strict=False."
            for each in names
            if BASE_NOTE in saved[each].notes
        ]
    if format == "dcp":
        output = dcp(state, feed, existing)
    elif format in ("pt", "ckpt"):
        value = state[item]
        if format == "ckpt":
            value = ckpt(stored, value, feed, allow_pickle, is_changed=bool(others or cast))
        archive = Archive(value, feed)
        feed.expect(archive.stand_ins)
        output = Output([File(name, archive.content)], "")
    elif format == "safetensors":
        output = Output(safetensors_files({name: weights_of(item, state[item], feed)}, feed), "")
    else:
        output = _folder(item, state[item], saved[item].notes, feed, existing, notes)
    for file in output.files:  # any of them may be a link
        _require_outside_checkpoints(entry, storage.url(file.name))
    size = files.write(storage, output, existing, force)
    if overflowed := list(feed.overflowed):
        more = f" and {len(overflowed) - 1} more" if len(overflowed) > 1 else ""
        notes.append(f"Numbers too large for {dtype} became infinite, in {overflowed[0]!r}{more}.")
    return ExportReport(storage.url(name), format, names, [file.name for file in output.files], size, notes)


def _folder(
    item: str,
    state: Any,
    saved_notes: Mapping[str, str],
    feed: Feed,
    existing: Sequence[str],
    notes: list[str],
) -> Output:
    """For `from_pretrained`, which would fill whatever is lacking with random numbers."""
    whole = BASE_NOTE not in saved_notes
    if peft_notes.NOTE in saved_notes:
        return adapter_folder(item, state, saved_notes[peft_notes.NOTE], whole, feed, notes)
    if not whole:
        raise UnsupportedValueError(
            f"{item!r} was saved as Trainable, without its frozen base weights, so from_pretrained could not "
            "open the folder. Load the base and then this checkpoint into the model, save it without "
            "Trainable and export that; or export what it has to a .safetensors file."
        )
    weights, config = weights_of(item, state, feed), saved_notes.get(CONFIG)
    require_no_adapter(item, weights)
    if not config and CONFIG not in existing:
        notes.append(f"{item} was saved with no transformers config; from_pretrained needs a {CONFIG} here.")
    return hugging_face(weights, config, feed, existing)


def _default_items(saved: Mapping[str, Item], format: str) -> list[str]:
    names = [name for name in saved if name != rng.NAME]
    if format == "dcp" and names:
        return names
    models = (
        ["model"] if "model" in saved else [name for name in names if saved[name].kind == MODULE] or names
    )
    if len(models) != 1:
        raise CheckpointNotFoundError(
            f"no item is named 'model'. Choose one with --item; the items are: {', '.join(saved)}."
        )
    return models


def _varies(item: Item) -> bool:
    """Buffers aside: rank 0's are the model's."""
    return item.per_rank and max([*map(len, item.fields.values()), *map(len, item.tensors.values())]) > 1


def _destination(entry: Entry, out: str, format: str) -> tuple[Storage, str]:
    """The directory to write in, and the file's name if the export is one file."""
    if format in ("safetensors", "pt", "ckpt"):
        storage, name = open_file(out, for_writing=True)
    else:
        storage, name = open_directory(out), ""
        try:
            require_directory(storage, for_writing=True)
        except CheckpointPathError as error:
            if storage.syncs_late:
                raise
            raise CheckpointPathError(
                f"{storage.url()} is a file, lies under one or is named like one, but the format {format} is "
                "a folder. Give a folder's name, or for one file a name that ends in .safetensors or .pt."
            ) from error
    _require_outside_checkpoints(entry, storage.url(name))
    return storage, name


def _require_outside_checkpoints(entry: Entry, url: str) -> None:
    source, target = real_path(entry.url), real_path(url)
    root = source.rpartition("/")[0]
    beside = target.startswith(f"{root}/") and step_of(target[len(root) + 1 :].partition("/")[0]) is not None
    if beside or f"{target}/".startswith(f"{source}/"):
        raise CheckpointPathError(
            f"{url} is in a checkpoint's directory, which is written once and pruned "
            "as a whole. Export to another place."
        )
