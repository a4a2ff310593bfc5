"""The process's own random generators, which datasets and samplers draw from."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def borrowed_rng(generators: Iterable[torch.Generator] = ()) -> Iterator[None]:
    """Undo what the block does to Python's, NumPy's and torch's CPU generators, and to `generators`."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, *generators)]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in states:
            generator.set_state(state)


def seed_rng(seed: bytes) -> None:
    """Seed the three from 24 bytes. All are Mersenne Twisters, so each needs a part of its own."""
    random.seed(seed[:8])
    np.random.seed(np.frombuffer(seed[8:16], "<u4"))
    # Not torch.manual_seed, which would reseed the accelerators too.
    torch.default_generator.manual_seed(int.from_bytes(seed[16:24], "little"))
