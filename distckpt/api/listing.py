"""The public calls that only look at a root. They need no torch."""

from collections.abc import Mapping
from typing import Any

from distckpt.checkpoint import Checkpoint
from distckpt.process.places import keeping_threads, open_directory
from distckpt.run.history import survey
from distckpt.run.roots import require_root
from distckpt.storage import PathLike, require_directory


@keeping_threads()
def list_checkpoints(root: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> list[Checkpoint]:
    """A root's committed checkpoints, oldest first. Only reads, and is safe beside a running job.

    Args:
        root: A run's directory or URL.
        storage_options: Passed to fsspec, for a URL.
    """
    storage = open_directory(root, storage_options)
    require_directory(storage, for_writing=False)
    require_root(storage)
    timeline = survey(storage)
    timeline.require_readable()
    return [entry.record() for entry in timeline.live]
