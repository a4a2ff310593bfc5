"""Loading another tool's weights: finding them at a path, and showing them as a checkpoint of one module."""

import re
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from typing import Any, NamedTuple

import msgspec

from distckpt.checkpoint import Checkpoint
from distckpt.comm.failures import Call
from distckpt.comm.ranks import Ranks
from distckpt.errors import (
    CheckpointNotFoundError,
    CheckpointPathError,
    CorruptCheckpointError,
    StateMismatchError,
    name_ranks,
)
from distckpt.format.foreign.files import SHARD, Form, form_of, shards_listed
from distckpt.format.foreign.source import Source
from distckpt.format.foreign.weights import WeightsReader
from distckpt.format.index import Item, Sharing
from distckpt.format.manifest import stays_inside
from distckpt.format.reporting import Meter, some
from distckpt.format.snapshot import ItemSnapshot
from distckpt.loading.matching import LoadRequest, Readable, match
from distckpt.loading.pipeline import apply, read
from distckpt.process.threads import collector_paused
from distckpt.run.catalog import step_of
from distckpt.run.roots import is_checkpoint_directory
from distckpt.state.adapter import MODULE, Capture, innermost
from distckpt.state.modules.adapter import ModuleAdapter
from distckpt.storage import Storage

_NAMES = [
    name + index
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
    )
    for index in ("", ".index.json")
]
"""What a model's folder starts from, in the order in which `from_pretrained` looks."""


class Weights(NamedTuple):
    folder: str | None
    """Where they are below the path that was given. None if that path is the file itself."""
    name: str = ""


def find_weights(storage: Storage) -> Weights | None:
    """None if the path may be a root or a checkpoint of ours, even a damaged one, or holds no weights."""
    if (file := storage.blocking_file()) is not None:
        return Weights(None) if file == storage.url() else None
    directories, files = storage.listing()
    folder = ""
    if {"refs", "snapshots"} <= set(directories) and "main" in storage.listing("refs").files:
        revision = storage.read("refs/main", 64).decode(errors="replace").strip()
        if re.fullmatch(r"[0-9a-f]+", revision):  # a model's folder in the Hub's cache
            files = storage.listing(folder := f"snapshots/{revision}").files
    name = next((name for name in _NAMES if name in files), None)
    shards = sorted(filter(SHARD.fullmatch, files))
    if not (name or shards or "adapter_config.json" in files):
        return None
    if any(step_of(each) is not None for each in directories) or is_checkpoint_directory(storage):
        return None
    if name is not None:
        return Weights(folder, name)
    if shards:
        raise CorruptCheckpointError(
            f"{storage.url(folder)} has shards ({some(shards)}) and no index of them. Fetch its .index.json."
        )
    raise CheckpointPathError(
        f"{storage.url(folder)} holds a PEFT adapter, and no whole model. Load the base model's folder, and "
        "open this one with PeftModel.from_pretrained."
    )


@collector_paused()
def load_weights(
    ranks: Ranks,
    call: Call,
    storage: Storage,
    found: Weights,
    as_file: Callable[[], tuple[Storage, str]],
    request: LoadRequest,
    allow_pickle: bool,
) -> Checkpoint:
    """Every rank reads for itself. `as_file` opens the same path as a file in a directory."""
    meter = Meter(lambda *_: ranks.progress())
    with ranks.meeting(call):
        with ranks.together("looking for the weights"):
            item = _module_item(request)
            storage, name = as_file() if found.folder is None else (storage, found.name)
            source = _files(Source(storage, found.folder or "", {}, meter), name)
        with closing(source):
            with ranks.together("opening the weights"):
                reader = WeightsReader(source, name, ranks.rank, ranks.size, allow_pickle)
                saved = reader.saved(partial(_flattened, item, allow_pickle))
                own = Checkpoint(
                    step=0,
                    path=source.url(name if found.folder is None else ""),
                    metrics={},
                    format="full",
                    world_size=1,
                    size_bytes=sum(source.sizes[each] for each in reader.files),
                    created=datetime.now(timezone.utc),
                )
                record = ranks.decide(own, Checkpoint, _the_same, Checkpoint)
            request = replace(
                request, only=request.only or [item], changes=replace(request.changes, foreign=True)
            )
            items: Mapping[str, Item] = {item: Item(MODULE, {}, {}, {})}
            readable = Readable(items, lambda *_: saved, reader.fill, lambda: reader.done)
            with ranks.together("matching state"):
                restores, record = match(ranks, readable, request, record)
            read(ranks, readable, restores)
            return apply(ranks, restores, request, record)


def _flattened(item: str, allow_pickle: bool, state: Mapping[str, Any]) -> ItemSnapshot:
    capture = Capture(item, MODULE, allow_pickle)
    for key, value in state.items():
        capture.add(key, value, Sharing.COMPARED)
    return capture.snapshot


def _module_item(request: LoadRequest) -> str:
    modules = [
        name
        for name, adapter in request.adapters().items()
        if isinstance(innermost(adapter), ModuleAdapter) and (not request.only or name in request.only)
    ]
    if "model" in modules or len(modules) == 1:
        return "model" if "model" in modules else modules[0]
    problem = f"the modules {some(modules, 10)}" if modules else "no module"
    raise StateMismatchError(
        f"another tool's weights fill one module, and the items to load hold {problem}. "
        'Pass that one alone, as in {"model": model}.'
    )


def _files(source: Source, name: str) -> Source:
    """With the sizes of the file, and of the shards that it lists. Its directory may hold much else."""
    if not source.look_for(name):
        raise CheckpointNotFoundError(
            f"{source.url(name)} cannot be seen from here. Every rank reads its own part of these weights: "
            "put them on a shared file system, in a bucket, or on each node."
        )
    if form_of(source, name) is None:
        raise CheckpointPathError(
            f"{source.url(name)} is a file, but neither safetensors nor one that torch.save wrote. "
            "Pass a file of weights, a model's folder, a checkpoint's directory or a root."
        )
    if form_of(source, name) is Form.INDEX:
        shards: set[str] = set()
        with suppress(msgspec.MsgspecError, ValueError, RecursionError):  # the reader says what is wrong
            shards.update(shards_listed(source, name).values())
        for shard in filter(stays_inside, shards):
            source.look_for(shard)
    return source


def _the_same(records: list[Checkpoint]) -> Checkpoint:
    if others := [rank for rank, each in enumerate(records) if each.size_bytes != records[0].size_bytes]:
        raise CheckpointPathError(
            f"{name_ranks(others)} and rank 0 see files of different sizes at {records[0].path}. "
            "Give every node the same weights."
        )
    return records[0]
