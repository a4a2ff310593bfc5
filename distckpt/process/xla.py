"""XLA's runtime as this thread sees it: its place, its pending work and its seed.

Import this only once torch_xla is imported.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from distckpt.process import xla_private as native

_MOST_DRAWS = 20_000  # far more random operations than one step has


def in_use() -> bool:
    """Whether XLA may be asked questions. SPMD has no launch that an early question could break."""
    return native.started() or bool(xr.is_spmd())


def place() -> tuple[int, int] | None:
    """The calling thread's rank and the number of ranks, if XLA knows of more than one."""
    if not in_use():
        return None
    if xr.is_spmd():
        rank, size = xr.process_index(), xr.process_count()
    else:
        rank, size = xr.global_ordinal(), native.replica_count()
    return (rank, size) if size > 1 else None


def flush() -> None:
    """Start the pending graph, whose collectives the other replicas need, without advancing the seed."""
    with seed_kept():
        torch_xla.sync()


def get_seed() -> tuple[int, int]:
    """The seed that this step began with, and the number of random operations traced since.

    `xm.get_rng_state` alone does not suffice within a step: the next operation follows from it, but the
    next step follows from the seed that this one began with.
    """
    running = xm.get_rng_state()
    base = native.rewind_seed()
    for draws in range(_MOST_DRAWS):
        if xm.get_rng_state() == running:
            return base, draws
        _draw()
    xm.set_rng_state(running)  # a program that never ends a step needs only this one
    return running, 0


def set_seed(base: int, draws: int = 0) -> None:
    xm.set_rng_state(base)
    for _ in range(draws):
        _draw()


@contextmanager
def seed_kept() -> Iterator[None]:
    seed = get_seed()
    try:
        yield
    finally:
        set_seed(*seed)


def _draw() -> None:
    torch.empty((), device=torch_xla.device()).uniform_()  # only traced: nothing keeps the result
