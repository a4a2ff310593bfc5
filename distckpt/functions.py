"""Loading without a manager."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist

from distckpt import loading, options
from distckpt.catalog.entries import Entry
from distckpt.catalog.finding import PathLike, find, was_pruned, with_checkpoint
from distckpt.checkpoint import Checkpoint
from distckpt.errors import CheckpointNotFoundError, CorruptCheckpointError
from distckpt.format.reader import CheckpointReader
from distckpt.runtime.failure import CHECKING_ARGUMENTS
from distckpt.runtime.ranks import connected
from distckpt.state import adapt, rebuild
from distckpt.state.adapter import Context
from distckpt.storage import Storage, open_directory


def load(
    path: PathLike,
    state: Mapping[str, Any],
    *,
    only: Iterable[str] | None = None,
    strict: bool = True,
    on_resize: str = "error",
    allow_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = 600,
    process_group: dist.ProcessGroup | None = None,
    distributed: bool = True,
) -> Checkpoint:
    """Load a checkpoint directory, or a root's newest, into live objects. Every rank calls it.

    It needs no write access. The arguments are those of `CheckpointManager` and its `load`.
    """
    call = "distckpt.load()"
    with connected(
        call, process_group, options.flag("distributed", distributed), options.seconds(timeout)
    ) as ranks:
        with ranks.meeting(call), ranks.together(CHECKING_ARGUMENTS):
            storage = open_directory(path, options.storage_options(storage_options))
            adapters = adapt(
                state, Context(ranks.rank, ranks.size, options.flag("allow_pickle", allow_pickle))
            )
            request = loading.Request(
                lambda: adapters,
                options.item_names(only),
                options.flag("strict", strict),
                options.one_of("on_resize", on_resize, options.ON_RESIZE),
            )
        loaded, _ = loading.load(ranks, call, [storage], _PathChooser(storage), request)
    assert loaded is not None
    return loaded


def read(
    path: PathLike,
    *,
    only: Iterable[str] | None = None,
    allow_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """A checkpoint, or a root's newest, as `{item: state dict}` with whole CPU tensors.

    Per-rank state is rank 0's. It needs no model and no process group.
    """
    names, allow_pickle = options.item_names(only), options.flag("allow_pickle", allow_pickle)

    def read_items(entry: Entry) -> dict[str, Any]:
        reader = CheckpointReader(entry.open())
        saved = list(reader.stored.index.items)
        if absent := [name for name in names or () if name not in saved]:
            raise CheckpointNotFoundError(f"{entry.url} has no item {absent[0]!r}. It has {saved}.")
        items = {name: rebuild(reader.item(name), allow_pickle) for name in names or saved}
        reader.fill({name: targets for name, (_, targets) in items.items()})
        return {name: value for name, (value, _) in items.items()}

    return with_checkpoint(
        open_directory(path, options.storage_options(storage_options)), "latest", read_items
    )


class _PathChooser:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._entry: Entry | None = None

    def next(self, damage: str | None) -> loading.Choice:
        if self._entry is not None and not was_pruned(self._entry):
            raise CorruptCheckpointError(f"step {self._entry.step} is damaged: {damage}")
        self._entry = find(self._storage)
        return loading.Choice.of(self._entry)

    def done(self) -> bytes:
        return b""
