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
from tests.faults.histories.disks import DiskWorld
from tests.faults.histories.life import live
from tests.faults.histories.model import Model, Plan, Save
from tests.faults.histories.world import World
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
            plan = Plan.draw(f"{seed}-{number}")
            world = (DiskWorld if plan.on_disks else World)(Path(directory, f"run-{number}"), plan)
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
        (event,) = dice.choices(list(events := world.events()), list(events.values()))
        counts.update(event(world, dice))
        before, ranks = ranks, dice.choice([ranks] * 4 + [1, 2, 3] + [3] * world.plan.on_disks)
        world.prepare(model, dice, ranks)
        if model.saves and not world.resumable(model, *world.places):
            break  # only slim ones are left, or the only disk has gone
        mirror_is_down = (
            world.plan.mirrored and bool(world.resumable(model, world.root)) and dice.random() < 0.15
        )
        counts.update({"lives": 1, "lives with the mirror down": mirror_is_down, "resizes": ranks != before})
        _life(world, model, f"{world.plan.seed}-{number}", ranks, mirror_is_down, not last, counts)
        if last:
            break
    counts["runs that slim"] += bool(world.plan.keep["slim_to"])
    if world.plan.on_disks:
        return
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
    is_watched = random.Random(f"{seed} watch").random() < 0.1 and not world.plan.on_disks
    counts["lives with a watcher"] += is_watched
    with closing(watch(world.root)) if is_watched else nullcontext():
        outcomes = try_ranks(ranks, live, world, seed, mirror_is_down, mortal)
    lines = [
        json.loads(line) for line in world.journal.read_text().splitlines(keepends=True) if line[-1] == "\n"
    ]
    killed = any(each.exitcode == -signal.SIGKILL for each in outcomes)
    counts.update({"kills": killed, "kills with disk_copies": killed and world.plan.on_disks})
    if not killed:
        assert all(each.finished and not each.error for each in outcomes), [each.trace for each in outcomes]

    world.look()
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
            case "scoring", [version]:
                model.score(version, parent)
            case "scored", [version]:
                world.scored.add(version)
                counts["late metrics"] += 1
            case "mode", [name]:
                counts[name] += 1
    for place in world.places:
        held = (model.may_go if is_watched else model.pinned) if place == world.root else set()
        model.require_kept(place.name, had[place], has[place], held, world.may_lose(model, place))
    if world.plan.on_disks:
        acknowledged = {line[1] for line in lines if line[0] == "committed"} - {0}
        world.require_copies(model, acknowledged, is_settled=not killed)
    world.require_scores()
    world.require_no_damage()
