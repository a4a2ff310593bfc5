"""From arguments to checkpoints, and how every command describes one."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from distckpt.cli.terminal import Styled, UsageError
from distckpt.errors import CheckpointNotFoundError, CheckpointPathError, CorruptCheckpointError
from distckpt.process.places import open_directory
from distckpt.run.catalog import Condition, Entry, examine, step_of
from distckpt.run.roots import is_checkpoint_directory
from distckpt.storage import Storage

_STYLES = {
    "ok": "green",
    "damaged": "bold red",
    "incomplete": "yellow",
    "newer": "yellow",
    "partial": "yellow",
}


def directory(path: str) -> Storage:
    """A directory that exists."""
    storage = open_directory(path)
    if (file := storage.blocking_file()) is not None:
        raise CheckpointPathError(
            f"{file} is a file, but a checkpoint's directory or a root is needed. "
            "For another tool's checkpoint, use `distckpt verify` or `distckpt import`."
        )
    if not storage.exists():
        raise CheckpointNotFoundError(f"{storage.url()} does not exist.")
    return storage


def source(path: str) -> Storage:
    """A directory to take a checkpoint from."""
    storage = directory(path)
    if is_checkpoint_directory(storage) and examine(storage, "").condition is Condition.INCOMPLETE:
        raise CorruptCheckpointError(
            f"{storage.url()} is not complete. Give its root to get the newest checkpoint that is."
        )
    return storage


def is_trainers(storage: Storage) -> bool:
    """Whether it is a Trainer's output directory with no checkpoint of ours, or a sealed folder in one.

    The modules that know those folders import torch, so their names are spelled out here.
    """
    listing = storage.listing()
    if any(step_of(name) is not None for name in listing.directories):
        return False
    return "distckpt-seal.json" in listing.files or any(
        re.fullmatch(r"checkpoint-(0|[1-9][0-9]{0,17})", name) for name in listing.directories
    )


def which(storage: Storage, step: str | None) -> int | str:
    """What `--step` means for this directory."""
    if step is None:
        return "latest"
    text = step.strip().lower()
    if text not in ("latest", "best") and not (text.isdecimal() and len(text) < 20):
        raise UsageError(f"argument --step: {step!r} is not a step, 'latest' or 'best'.")
    if is_checkpoint_directory(storage):
        raise CheckpointPathError(
            f"{storage.url()} is one checkpoint, and --step chooses among a root's. Leave one of the two out."
        )
    return int(text) if text.isdecimal() else text


def chosen_items(wanted: Sequence[str], saved: Collection[str]) -> list[str]:
    for name in wanted:
        if name not in saved:
            raise CheckpointNotFoundError(f"there is no item {name!r}. The items are: {', '.join(saved)}.")
    return list(dict.fromkeys(wanted or saved))


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.step, entry.sequence, entry.name))


def styled(status: str) -> Styled:
    return Styled(status, _STYLES.get(status, "dim"))


def label(entry: Entry) -> str:
    """Its directory's name."""
    return entry.url.rstrip("/").rpartition("/")[2]


def brief(entry: Entry) -> dict[str, Any]:
    """How every command's JSON names a checkpoint."""
    return {"path": entry.url, "step": entry.step}


def describe_metrics(metrics: Mapping[str, float]) -> str:
    return " ".join(f"{name}={value:.6g}" for name, value in metrics.items())
