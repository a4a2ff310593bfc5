"""What passes between a save's stages and rank 0's coordinator."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from distckpt.format.manifest import FileEntry, Format, Manifest, Version
from distckpt.format.stored import StoredCheckpoint


class Announcement(msgspec.Struct, frozen=True, array_like=True):
    """What all ranks know of a save before they collect any state."""

    save_id: str
    path: str
    intact: int | None
    """The newest step before this save."""


class Destination(msgspec.Struct, frozen=True, array_like=True):
    name: str
    """The directory to write."""
    size: int
    """That of all tensors together."""
    previous: tuple[str, Manifest] | None
    """The checkpoint whose unchanged files may be reused."""
    intact: int | None
    """The newest step before this save, as of now."""


@dataclass(frozen=True)
class Written:
    """A save whose files are all there."""

    step: int
    metrics: dict[str, float]
    format: Format
    version: Version
    files: list[list[FileEntry]]
    """Each rank's."""
    nan_in: list[str]
    """Parameters and optimizer state that hold a NaN."""
    same_weights: Callable[[StoredCheckpoint, StoredCheckpoint, bool], bool]
    """Told to, it compares all of the state but the RNG."""
