"""The one experiment that these tests repeat: does a resumed run go on as an uninterrupted one does?"""

import torch

import distckpt
from distckpt import CheckpointManager
from tests.support import models
from tests.support.models import assert_same, train, whole
from tests.support.ranks import run_alone, run_ranks

FORMATS = ["full", "sharded"]


def build(strategy="none", seed=0, **options):
    """With a fused optimizer if possible: DTensor takes long over each operator that is new to it."""
    if not strategy.endswith("tp"):
        options.setdefault("optimizer", lambda model: torch.optim.AdamW(model.parameters(), 0.02, fused=True))
    return models.build(strategy, seed, **options)


def on(ranks, function):
    """Each rank's result, from new processes. With `ranks` 0, from one that has no process group."""
    return run_ranks(ranks, lambda _: function()) if ranks else [run_alone(function)]


def save(root, state, step=1, **options):
    with CheckpointManager(root, state, **options) as manager:
        return manager.save(step)


def load(root, state, **options):
    return distckpt.load(root, state, **options)


def check_resume(root, ranks, make, *, step=train, before=2, after=2, observe=whole, **options):
    """`make(seed)` builds a state, and `step(state)` trains it once and returns what it saw."""

    def go_on(state):
        return {"seen": [step(state) for _ in range(after)], "end": observe(state)}

    def first_life():
        runs = []
        for saves in (False, True):
            state = make(0)
            for _ in range(before):
                step(state)
            if saves:
                save(root, state, before, **options)
            runs.append(go_on(state))
        return runs

    def second_life():
        state = make(7)
        with CheckpointManager(root, state, **options) as manager:
            assert manager.resume() == before
        return go_on(state)

    lives = zip(on(ranks, first_life), on(ranks, second_life), strict=True)
    for rank, ((uninterrupted, saved), resumed) in enumerate(lives):
        assert_same(saved, uninterrupted, f"rank {rank} of the run that saved")
        assert_same(resumed, uninterrupted, f"rank {rank} of the resumed run")
    return resumed["end"]
