"""Loading and saving without a manager."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist

from distckpt.api import options
from distckpt.checkpoint import Checkpoint
from distckpt.comm.failures import Call
from distckpt.comm.ranks import Ranks, connected
from distckpt.errors import CheckpointNotFoundError
from distckpt.format.reader import CheckpointReader
from distckpt.loading.guard import PartialLoadGuard
from distckpt.loading.matching import LoadRequest
from distckpt.loading.pipeline import load_state
from distckpt.loading.renaming import Rename
from distckpt.loading.replicas import warn_of_first_replica
from distckpt.loading.selection import Selection, with_checkpoint
from distckpt.loading.weights import Weights, find_weights, load_weights
from distckpt.process.places import keeping_threads, open_directory, open_file
from distckpt.run.catalog import Entry
from distckpt.run.coordinator import Run
from distckpt.saving.single_file import write_file
from distckpt.state.adapter import Context
from distckpt.state.registry import adapt
from distckpt.state.saved import rebuild
from distckpt.storage import PathLike, Storage


def load(
    path: PathLike,
    state: Mapping[str, Any],
    *,
    only: Iterable[str] | None = None,
    strict: bool = True,
    rename: Rename | None = None,
    allow_shape_change: Iterable[str] | None = None,
    on_resize: str = "error",
    allow_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = 600,
    process_group: dist.ProcessGroup | None = None,
    distributed: bool = True,
) -> Checkpoint:
    """Load a checkpoint directory, or a root's newest, into live objects. Every rank calls it.

    `path` may also be another tool's weights, which fill the state's module: a Hugging Face model's folder,
    a safetensors file or a torch file. It needs no write access.
    The arguments are those of `CheckpointManager` and its `load`.
    """
    call, distributed = Call("distckpt.load"), options.flag("distributed", distributed)
    with connected(call, process_group, distributed, options.seconds(timeout)) as ranks:
        with ranks.meeting(call), ranks.checking_arguments():
            storage = open_directory(path, options.storage_options(storage_options), ranks.storage_threads)
            storage = storage.reporting_to(ranks.progress)
            adapters = adapt(
                state, Context(ranks.rank, ranks.size, options.flag("allow_pickle", allow_pickle))
            )
            request = LoadRequest(
                lambda: adapters,
                options.item_names(only),
                options.flag("strict", strict),
                options.one_of("on_resize", on_resize, options.ON_RESIZE),
                options.changes(rename, allow_shape_change),
            )
            found = find_weights(storage) if ranks.leads else None
            selection = Selection.at(storage) if ranks.leads and found is None else None
            weights = ranks.broadcast(found, Weights | None)
        if weights is not None:

            def as_file() -> tuple[Storage, str]:
                return _open_file(ranks, path, storage_options, for_writing=False)

            return load_weights(ranks, call, storage, weights, as_file, request, allow_pickle)
        run = Run(storage, None, None, None)
        loaded = load_state(ranks, call, run, selection, request, PartialLoadGuard()).checkpoint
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
        warn_of_first_replica(reader.stored.index, items, "This is the first replica's.")
        reader.fill({name: restore.targets for name, (_, restore) in items.items()})
        for _, restore in items.values():
            restore.apply()
        return {name: value for name, (value, _) in items.items()}

    with keeping_threads():
        storage = open_directory(path, options.storage_options(storage_options))
        return with_checkpoint(storage, "latest", read_items)


def save_file(
    obj: Any,
    path: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float = 600,
    process_group: dist.ProcessGroup | None = None,
    distributed: bool = True,
) -> None:
    """The safe form of `torch.save`. Every rank calls it, and rank 0's object is written.

    Sharded and XLA tensors are gathered, and the file is replaced in one step. A name that ends in
    `.safetensors` gives safetensors, any other torch's format.
    """
    call, distributed = Call("distckpt.save_file"), options.flag("distributed", distributed)
    with connected(call, process_group, distributed, options.seconds(timeout)) as ranks, ranks.meeting(call):
        with ranks.checking_arguments():
            target = None
            if ranks.leads:
                target = _open_file(ranks, path, options.storage_options(storage_options), for_writing=True)
        write_file(ranks, obj, target)


def _open_file(
    ranks: Ranks, path: PathLike, given: Mapping[str, Any] | None, *, for_writing: bool
) -> tuple[Storage, str]:
    directory, name = open_file(path, given, ranks.storage_threads, for_writing=for_writing)
    return directory.reporting_to(ranks.progress), name
