"""The user's word on how the ranks' copies of an item relate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from distckpt.format.index import Sharing
from distckpt.format.snapshot import Field, ItemSnapshot, SavedItem, Shards
from distckpt.state.adapter import Adapter, Restore
from distckpt.state.shards import Spread


@dataclass(frozen=True)
class PerRank:
    """Marks an item of the state as each rank's own, even where the ranks' copies are equal.

    On a new number of ranks it follows `on_resize`. Tensors that a wrapper has sharded stay sharded.
    """

    obj: Any


@dataclass(frozen=True)
class Replicated:
    """Marks an item of the state as the same on all ranks: rank 0's is saved, and every rank loads it.

    Tensors that a wrapper has sharded stay sharded.
    """

    obj: Any


class _Declared(Adapter):
    def __init__(self, inner: Adapter, rank: int) -> None:
        self._inner = inner
        self._rank = rank
        self.handles_resize = inner.handles_resize

    def prepare(self, saved: SavedItem) -> Restore:
        return self._inner.prepare(saved)

    def busy(self) -> str | None:
        return self._inner.busy()

    def _capture_as(self, sharing: Sharing) -> ItemSnapshot:
        snapshot = self._inner.capture()
        snapshot.fields = {key: Field(field.tree, sharing) for key, field in snapshot.fields.items()}
        for shards in snapshot.tensors.values():
            if not _is_sharded(shards):
                shards.sharing = sharing
        return snapshot


class PerRankAdapter(_Declared):
    def capture(self) -> ItemSnapshot:
        return self._capture_as(Sharing.PER_RANK)


class ReplicatedAdapter(_Declared):
    def capture(self) -> ItemSnapshot:
        snapshot = self._capture_as(Sharing.COMPARED)
        if self._rank == 0:
            return snapshot
        tensors = {key: shards for key, shards in snapshot.tensors.items() if _is_sharded(shards)}
        return ItemSnapshot(snapshot.kind, {}, tensors)


def _is_sharded(shards: Shards) -> bool:
    return isinstance(shards, Spread) or [piece.data.shape for piece in shards.pieces] != [shards.shape]
