"""Starts each life, and holds its journal and what it left on the storage against the model."""

import gc
import itertools
import json
import logging
import random
import shutil
import signal
from collections import Counter
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from distckpt import CheckpointManager, CorruptCheckpointError, watch
from distckpt.storage import retry
from tests.faults.histories.life import live
from tests.faults.histories.model import Model, Plan, Save
from tests.faults.histories.world import BETWEEN_LIVES, World
from tests.support.ranks import try_ranks

LIVES_IN_A_RUN = 20


def soak(directory, kills, seed, report=lambda counts: None):
    """Returns counts of what happened. `report` gets them after each run."""
    counts = Counter()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retry, "FIRST_WAIT", 1e-5)  # purged files do not turn up late
        patch.setattr(logging.getLogger("distckpt"), "disabled", True)
        for number in itertools.count():
            world = World(Path(directory, f"run-{number}"), Plan.draw(f"{seed}-{number}"))
            try:
                _run(world, counts, kills)
            except AssertionError as error:
                journal = world.journal.read_text() if world.journal.exists() else ""
                raise AssertionError(f"in {world.storage}, {world.plan}: {error}\n{journal}") from error
            shutil.rmtree(world.storage.parent)
            report(counts)
            if counts["kills"] >= kills:
                break
    gc.unfreeze()
    return +counts


def _run(world, counts, kills):
    model, dice, ranks = Model(world.plan), random.Random(f"{world.plan.seed} world"), 2
    for number in itertools.count():
        last = number == LIVES_IN_A_RUN or counts["kills"] >= kills
        (event,) = dice.choices(list(BETWEEN_LIVES), list(BETWEEN_LIVES.values()))
        counts.update(event(world, dice))
        # Without a mirror, nothing orders a job after checkpoints that it has never seen.
        if not world.plan.mirrored or not world.resumable(model, *world.places):
            for place in world.places:
                world.put_back(place)
        if model.saves and not world.resumable(model, *world.places):
            break  # only slim ones are left
        mirror_is_down = (
            world.plan.mirrored and bool(world.resumable(model, world.root)) and dice.random() < 0.15
        )
        before, ranks = ranks, dice.choice([ranks] * 4 + [1, 2, 3])
        counts.update({"lives": 1, "lives with the mirror down": mirror_is_down, "resizes": ranks != before})
        _life(world, model, f"{world.plan.seed}-{number}", ranks, mirror_is_down, not last, counts)
        if last:
            break
    counts["runs that slim"] += bool(world.plan.keep["slim_to"])
    for place in world.places if world.resumable(model, *world.places) else ():
        for directory in place.glob("step-*"):
            world.purge(directory)
    mirror = world.mirror if world.plan.mirrored else None
    with (
        CheckpointManager(world.root, {"tag": {}}, mirror=mirror) as manager,
        pytest.raises(CorruptCheckpointError),
    ):
        manager.resume()


def _life(world, model, seed, ranks, mirror_is_down, mortal, counts):
    had = {place: world.holdings(place) for place in world.places}
    newest = world.resumable(model, *world.places[: 2 - mirror_is_down])
    in_sight = world.visible(*world.places[: 2 - mirror_is_down])
    world.journal.write_text("")
    is_watched = random.Random(f"{seed} watch").random() < 0.1
    counts["lives with a watcher"] += is_watched
    with closing(watch(world.root)) if is_watched else nullcontext():
        outcomes = try_ranks(ranks, live, world, seed, mirror_is_down, mortal)
    lines = [
        json.loads(line) for line in world.journal.read_text().splitlines(keepends=True) if line[-1] == "\n"
    ]
    killed = outcomes[0].exitcode == -signal.SIGKILL
    counts["kills"] += killed
    if not killed:
        assert all(each.finished and not each.error for each in outcomes), [each.trace for each in outcomes]

    has = {place: world.holdings(place) for place in world.places}
    committed = max([0, *has[world.root], *(line[1] for line in lines if line[0] == "committed")])
    loaded = parent = 0
    for event, *details in lines:
        match event, details:
            case "resumed", [version, step]:
                assert version == newest, f"life {seed} resumed version {version}, not {newest}"
                assert step == (model.saves[version].step if version else 0)
                loaded = parent = version
                model.resume(version)
                counts["resumes checked"] += 1
            case "rolled back", [version, step]:
                assert (version, step) in [(each.version, each.step) for each in model.ancestry(parent)]
                loaded = parent = version
                counts["rollbacks"] += 1
            case "began", [version, step]:
                world.next_version = version + 1
                if version <= committed:
                    model.commit(Save(version, step, parent), loaded, in_sight)
                    had[world.root].add(parent := version)
                    counts["commits"] += 1
            case "mirrored", [version] if version:
                had[world.mirror].add(version)
            case "pinned", [version]:
                model.pinned.add(version)
                counts["pins"] += 1
            case "unpinning", [version]:
                model.pinned.discard(version)
            case "scored", [version]:
                world.scored.add(version)
                model.score(version, parent)
                counts["late metrics"] += 1
            case "mode", [name]:
                counts[name] += 1
    for place in world.places:
        held = (model.may_go if is_watched else model.pinned) if place == world.root else set()
        model.require_kept(place.name, had[place], has[place], held)
    world.require_scores()
    world.require_no_damage()
