"""The contract between the save and load pipelines and each kind of live object."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from distckpt.format.snapshot import ItemSnapshot, SavedItem, Targets


@dataclass(frozen=True)
class Context:
    """The calling rank's place among those that checkpoint together, and what the user allows."""

    rank: int
    world_size: int
    allow_pickle: bool


@dataclass
class Restore:
    """A load of one item that has been checked and has changed nothing yet."""

    targets: Targets
    apply: Callable[[], None]
    """Finishes the load, once the targets of all items are filled."""
    missing: list[str] = field(default_factory=list)
    """Keys that the object has and the checkpoint lacks."""
    unclaimed: list[str] = field(default_factory=list)
    """Saved keys that this rank has no place for. They are unexpected if no other rank has one either."""
    mismatched: dict[str, str] = field(default_factory=dict)
    """Keys that do not fit, each with the reason, such as "saved (4, 8), expected (4, 16)"."""


class Adapter(ABC):
    """One item of the state, for the length of one call.

    Every rank calls its adapters in the same order, on the user's thread, and goes on to the next one
    after an error, so `capture`, `prepare` and `Restore.apply` may run their wrapper's collectives.
    """

    handles_resize: bool = False
    """On a new number of ranks, `prepare` gets this rank's copy, or rank 0's for a new rank, and
    `on_resize` does not apply."""

    @abstractmethod
    def capture(self) -> ItemSnapshot:
        """Flatten the object without changing it. Raises `UnsupportedValueError` naming the key."""

    @abstractmethod
    def prepare(self, saved: SavedItem) -> Restore:
        """Match `saved` against the object without changing it. What does not fit is left out and listed."""

    def busy(self) -> str | None:
        """Why a save at this moment could not be resumed exactly, if so. The same on all ranks."""
        return None
