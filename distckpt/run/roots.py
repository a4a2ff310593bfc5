"""For those who come from outside a job: telling a root from one checkpoint, and pruning from damage."""

import re
from contextlib import suppress

from distckpt.errors import Code, Failure
from distckpt.format.manifest import MANIFEST, looks_sealed
from distckpt.run.catalog import Condition, Entry, examine, step_of
from distckpt.storage import MissingFileError, Storage


def is_checkpoint_directory(storage: Storage) -> bool:
    """Whether a directory is one checkpoint, whole or not, rather than a root."""
    listing = storage.listing()
    has_index = any(re.fullmatch(r"index-[0-9a-f]{16}\.json", name) for name in listing.files)
    is_named = step_of(storage.url().rstrip("/").rpartition("/")[2]) is not None
    if any(step_of(name) is not None for name in listing.directories):
        return has_index and is_named  # an item may have any name
    if has_index or is_named:
        return True
    with suppress(MissingFileError):
        return MANIFEST in listing.files and looks_sealed(storage.read(MANIFEST, 64))
    return False


def require_root(storage: Storage) -> None:
    if is_checkpoint_directory(storage):
        url = storage.url().rstrip("/")
        instead = f"Pass {url.rpartition('/')[0]} instead"
        raise Failure(
            Code.BAD_PATH,
            f"{url} is one checkpoint's directory, but a root that holds many is needed.",
            f"{instead}; to load just this one, use distckpt.load(path, state).",
            f"{instead}.",
        ).error()


def was_pruned(entry: Entry) -> bool:
    """Whether what looked like damage was a running job removing or slimming the checkpoint."""
    now = examine(entry.storage, entry.name)
    slimmed = now.slim is not None and entry.slim is None
    return now.condition is Condition.INCOMPLETE or now.save_id not in ("", entry.save_id) or slimmed
