"""Live objects to and from flat tensors and values, with one adapter for each kind."""

from distckpt.state.declared import PerRank, Replicated
from distckpt.state.imported import module_snapshot, optimizer_snapshot, value_snapshot
from distckpt.state.items import adapt, check_names
from distckpt.state.reading import rebuild
from distckpt.state.shards import shards_of

__all__ = [
    "PerRank",
    "Replicated",
    "adapt",
    "check_names",
    "module_snapshot",
    "optimizer_snapshot",
    "rebuild",
    "shards_of",
    "value_snapshot",
]
