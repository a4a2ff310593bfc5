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
    """Load a checkpoint into live objects, with no manager and no write access. Every rank calls it.

    Args:
        path: A checkpoint's directory, or a root for its newest. It may also be a Hugging Face model's
            folder, a safetensors file or a torch file, which fills the state's only module or "model".
        state: Names for the live objects, as for `CheckpointManager`.
        only: The names of the items to load. No other is read or changed, and neither is the random state.
        strict: False loads what fits, and lists the rest in the result's `missing`, `unexpected` and
            `mismatched`.
        rename: Maps prefixes of saved module keys to live ones, or to None to drop them. The longest match
            counts. It may also be a function of the saved key.
        allow_shape_change: Globs of live keys that may have another shape. The part that both shapes share is
            loaded, and that parameter's optimizer state starts afresh.
        on_resize: For state that differs between ranks, on a new number of them: "error" raises, and "reset"
            leaves those items as they are.
        allow_pickle: Whether pickles are loaded, which runs code from the file.
        storage_options: Passed to fsspec, for a URL.
        timeout: Seconds that the storage may make no progress, or a rank be absent, before an error.
        process_group: The ranks that make the call, if not all of them.
        distributed: False if this process makes the call alone.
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
    """A checkpoint as `{item: state dict}`, with whole CPU tensors and rank 0's per-rank state.

    It needs no model and no process group.

    Args:
        path: A checkpoint's directory, or a root for its newest.
        only: The names of the items to read.
        allow_pickle: Whether pickles are loaded, which runs code from the checkpoint.
        storage_options: Passed to fsspec, for a URL.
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

    Args:
        obj: Sharded and XLA tensors in its dicts, lists and tuples are gathered. Inside any other object they
            are refused.
        path: The file, which is replaced in one step. A name that ends in `.safetensors` takes a flat dict of
            tensors. Any other gives torch's format.
        storage_options: Passed to fsspec, for a URL.
        timeout: Seconds that the storage may make no progress, or a rank be absent, before an error.
        process_group: The ranks that make the call, if not all of them.
        distributed: False if this process makes the call alone.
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
