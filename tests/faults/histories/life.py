"""One life of a job: it resumes, and saves until it is killed. To add a mode, add a function to a table."""

import errno
import json
import math
import os
import random
import signal
import threading
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import distckpt
from distckpt import CheckpointError, CheckpointManager, CorruptCheckpointError, StorageError
from tests.faults.operations import WRITES, At, watching
from tests.support.stores import intercept, refusal

ROWS = 6
"""Divisible by every number of ranks."""
ROUNDS = 6
WRITES_IN_A_LIFE = 250
"""By rank 0, to each place: about five saves."""


def weights(content, diverged):
    whole = torch.arange(ROWS * 2, dtype=torch.float64).view(ROWS, 2) + 100 * content
    whole[-1, -1] = math.nan if diverged else 0
    return whole


def same(a, b):
    return torch.equal(a.nan_to_num(-1), b.nan_to_num(-1))


class Life:
    """All ranks throw the same dice. Rank 0 keeps the journal."""

    def __init__(self, world, seed, mirror_is_down):
        self.world, self.plan, self.mirror_is_down = world, world.plan, mirror_is_down
        self.dice, self.rank, self.seed = random.Random(seed), dist.get_rank(), seed
        self.next_version = world.next_version
        self.tag = {"version": 0, "content": 0, "diverged": False}
        self.model, mesh = torch.nn.Module(), init_device_mesh("cpu", (dist.get_world_size(),))
        self.shards = [self.mine(torch.zeros(ROWS, 2, dtype=torch.float64)).clone() for _ in range(2)]
        for name, shard in zip(("weight", "frozen"), self.shards, strict=True):
            tensor = DTensor.from_local(shard, mesh, [Shard(0)], run_check=False)
            self.model.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=name == "weight"))
        self.step = self.in_flight = 0

    def mine(self, whole):
        return whole.chunk(dist.get_world_size())[self.rank]

    def note(self, event, *details):
        if self.rank == 0:
            with self.world.journal.open("a") as file:
                file.write(json.dumps([event, *details]) + "\n")

    def live(self):
        dice, world = self.dice, self.world
        options = {name: dice.random() < 0.5 for name in ("async_save", "reuse_unchanged")}
        options |= {"format": dice.choice(["full", "sharded"]), "metric": "loss", **self.plan.keep}
        options |= {"mirror": world.mirror if self.plan.mirrored else None, "on_resize": "reset"}
        options["disk_copies"] = 2 if self.plan.on_disks else None
        state = {"model": self.model, "tag": self.tag}
        self.manager = CheckpointManager(world.root_of(self.rank), state, **options)
        self.loaded("resumed", self.manager.resume())
        for table in (OPENINGS, *[ROUND] * ROUNDS):
            (mode,) = dice.choices(list(table), list(table.values()))
            (go_on if self.plan.on_disks and mode in NEED_A_WHOLE_ROOT else mode)(self)
        self.wait()
        with suppress(*[StorageError] * self.mirror_is_down):
            self.manager.close()

    def loaded(self, event, step):
        self.step, tag = step, self.tag
        if tag["version"]:
            assert same(self.shards[0], self.mine(weights(tag["content"], tag["diverged"]))), "a mixture"
            assert same(self.shards[1], self.mine(weights(0, False))), "a mixture"
        self.note(event, tag["version"], step)

    def save(self, step, train=True):
        self.step, version = step, self.next_version
        self.next_version += 1
        self.tag["version"] = version
        if train:
            self.tag |= {"content": version, "diverged": self.plan.diverged(step)}
            self.shards[0].copy_(self.mine(weights(version, self.tag["diverged"])))
            self.shards[1].copy_(self.mine(weights(0, False)))
        self.note("began", version, step)
        checkpoint = self.manager.save(step, self.plan.metrics(step) if train else None)
        self.note("committed", version if checkpoint.committed else self.in_flight)
        self.in_flight = version

    def wait(self):
        with suppress(*[StorageError] * self.mirror_is_down):
            self.manager.wait()
        self.note("committed", self.in_flight)
        if self.plan.mirrored and not self.mirror_is_down:
            self.note("mirrored", self.in_flight)

    def on_rank_0(self, work, *args):
        """While nothing else touches the storage."""
        self.wait()
        if self.rank == 0:
            work(*args)
        dist.barrier()


def go_on(life):
    life.save(life.step + life.dice.choice([1, 1, 1, 2]))


def save_again(life):
    life.save(life.step or 1)


def roll_back(life):
    if earlier := life.manager.checkpoints()[:-1]:
        with suppress(*[CorruptCheckpointError] * bool(life.world.purged)):  # a purged twin may be newer
            life.loaded("rolled back", life.manager.load(life.dice.choice(earlier)).step)
    go_on(life)


def rerun(life):
    if life.step:
        life.note("mode", "reruns")
        life.save(life.step, train=False)


def rerun_with_a_smaller_total(life):
    if life.step > 3:
        life.note("mode", "reruns with a smaller total")
        life.save(life.step - life.dice.randint(1, 3))


def move_away(life):
    place = life.dice.choice(life.world.places[: 2 - life.mirror_is_down])
    life.note("mode", f"{place.name}s emptied under a job")
    life.on_rank_0(life.world.move_away, place, life.seed)
    go_on(life)
    if life.dice.random() < 0.5:
        life.on_rank_0(life.world.put_back, place, life.seed)


def amend(life):
    def work(change, choice):
        paths = [each.path for each in distckpt.list_checkpoints(life.world.root)]
        for path in random.Random(choice).sample(paths, min(len(paths), 1)):
            version = distckpt.read(path, only=["tag"])["tag"]["version"]
            if change == "unpinning":
                life.note(change, version)
                distckpt.unpin(path)
            elif change == "pinned":
                distckpt.pin(path)
                life.note(change, version)
            else:
                life.note("scoring", version)
                distckpt.add_metrics(path, {"late": version})
                life.note(change, version)

    def unless_too_late(*args):
        with suppress(CheckpointError):  # a killed job had begun to prune it
            work(*args)

    life.on_rank_0(unless_too_late, life.dice.choice(["pinned", "unpinning", "scored"]), life.dice.random())


OPENINGS = {go_on: 6, roll_back: 2, rerun: 2, rerun_with_a_smaller_total: 1}
ROUND = {go_on: 12, save_again: 2, Life.wait: 2, move_away: 1, amend: 3}
NEED_A_WHOLE_ROOT = {move_away, amend}


def live(rank, world, seed, mirror_is_down, mortal):
    """One rank. One of them kills all, in any order, around one of its writes."""
    processes = [None] * dist.get_world_size()
    dist.all_gather_object(processes, os.getpid())
    life, dice = Life(world, seed, mirror_is_down), random.Random(f"{seed} kill")
    killer_rank = dice.choice([0, 0, dice.randrange(len(processes))])
    others = [each for number, each in enumerate(processes) if number != killer_rank]
    first = dice.sample(others, dice.randint(0, len(others)))
    delays = [dice.choice([0, dice.random() / 200]) for _ in range(2)]

    def kill():
        life.note("killed")
        for delay, victims in zip(delays, (first, [*others, processes[killer_rank]]), strict=True):
            time.sleep(delay)
            for victim in victims:
                with suppress(ProcessLookupError):
                    os.kill(victim, signal.SIGKILL)

    killer = threading.Thread(target=kill)
    writes = WRITES_IN_A_LIFE * len(world.places) // (3 if killer_rank else 1)
    fuse = At(dice.randrange(writes), killer.start if any(delays) else kill)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("stat", "lstat", "scandir", "open", "mkdir") if mirror_is_down else ():
            intercept(patch, name, world.mirror, refusal(errno.EACCES))
        with watching(world.storage, WRITES if mortal and rank == killer_rank else (), fuse):
            life.live()
    if killer.is_alive():
        killer.join()
    dist.barrier()  # no rank may end, and give up its process id, while it can still be killed
