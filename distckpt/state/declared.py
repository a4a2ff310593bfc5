"""The user's word on how the ranks' copies of an item relate."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from distckpt.format.index import Sharing
from distckpt.format.snapshot import Field, ItemSnapshot, Shards
from distckpt.state.adapter import Adapter, Wrapping


@dataclass(frozen=True)
class PerRank:
    """Marks an item of the state as each rank's own, even where the ranks' copies are equal.

    On a new number of ranks it follows `on_resize`. Tensors that a wrapper has sharded stay sharded.
    """

    obj: Any


@dataclass(frozen=True)
class Replicated:
    """Marks an item of the state as the same on all ranks: rank 0's is saved, and every rank loads it.

    Tensors that a wrapper has sharded stay sharded. Their replicas are not compared: the first is saved.
    """

    obj: Any


def declared(item: PerRank | Replicated, adapter: Adapter, rank: int, partitioned: bool) -> Adapter:
    """If the item is `partitioned`, ranks hold different parts of it, and all of those have to be kept."""
    if isinstance(item, PerRank):
        return adapter if partitioned else _PerRank(adapter, rank)
    return _Trusted(adapter if partitioned else _Replicated(adapter, rank))


class _Trusted(Wrapping):
    def capture(self) -> ItemSnapshot:
        snapshot = self.inner.capture()
        tensors = {key: msgspec.structs.replace(each, trusted=True) for key, each in snapshot.tensors.items()}
        return replace(snapshot, tensors=tensors)


class _Declared(Wrapping):
    def __init__(self, inner: Adapter, rank: int) -> None:
        super().__init__(inner)
        self._rank = rank

    def _capture_as(self, sharing: Sharing) -> ItemSnapshot:
        snapshot = self.inner.capture()
        fields = {key: Field(field.tree, sharing) for key, field in snapshot.fields.items()}
        tensors = {
            key: shards if _is_sharded(shards) else msgspec.structs.replace(shards, sharing=sharing)
            for key, shards in snapshot.tensors.items()
        }
        return ItemSnapshot(snapshot.kind, fields, tensors, snapshot.notes)


class _PerRank(_Declared):
    def capture(self) -> ItemSnapshot:
        return self._capture_as(Sharing.PER_RANK)


class _Replicated(_Declared):
    def capture(self) -> ItemSnapshot:
        snapshot = self._capture_as(Sharing.COMPARED)
        if self._rank == 0:
            return snapshot
        tensors = {key: shards for key, shards in snapshot.tensors.items() if _is_sharded(shards)}
        return ItemSnapshot(snapshot.kind, {}, tensors, snapshot.notes)


def _is_sharded(shards: Shards) -> bool:
    return shards.spread or [piece.data.shape for piece in shards.pieces] != [shards.shape]
