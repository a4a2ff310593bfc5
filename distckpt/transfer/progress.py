"""Tying the storage's progress to the ranks' deadlines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from distckpt.runtime.ranks import Ranks
from distckpt.storage import Storage


@contextmanager
def reporting(ranks: Ranks, storages: Sequence[Storage]) -> Iterator[None]:
    """Let what the storages get done count as this rank's progress."""
    for storage in storages:
        storage.on_progress = ranks.progress
    try:
        yield
    finally:
        for storage in storages:
            storage.on_progress = lambda: None
