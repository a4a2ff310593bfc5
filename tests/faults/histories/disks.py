"""A run with `disk_copies=2`. Its root, for the model, is what the next job's nodes hold between them."""

import json
import os
import shutil
from collections import defaultdict

from tests.faults.histories.world import World, nothing

NODES = "abcd"


class DiskWorld(World):
    def __init__(self, directory, plan):
        super().__init__(directory, plan)
        self.nodes = ["a", "b"]
        """Those of the next job, by rank. The others are away, with what they had."""
        self._known, self._lacking, self._fewest_copies = {}, set(), {}

    def root_of(self, rank):
        return self.storage / self.nodes[rank] / "run"

    def events(self):
        return {nothing: 6, lose_a_node: 4, lose_all_nodes: 1, lose_the_mirror: 1}

    def prepare(self, model, dice, ranks):
        """The nodes come in any order, and some may be others than last time, if a job can resume on them."""
        usual = list(dict.fromkeys(self.nodes + list(NODES)))
        for attempt in range(20):
            pool = usual[: ranks + (attempt > 0 or dice.random() < 0.2)]
            self.nodes = dice.sample(pool if attempt < 10 else usual, ranks)
            self.look()
            if not model.saves or self.resumable(model, *self.places):
                return

    def look(self):
        """Link each checkpoint of which the nodes have every file into `root`."""
        shutil.rmtree(self.root)
        self.root.mkdir()
        manifests, self._lacking, self._fewest_copies = defaultdict(list), set(), {}
        roots = [self.root_of(rank) for rank in range(len(self.nodes))]
        for path in (path for root in roots for path in root.glob("step-*/manifest.json")):
            manifests[path.parent.name].append((json.loads(path.read_text()), path))
        for name, found in manifests.items():
            manifest, path = max(found, key=lambda each: (each[0]["sequence"], bool(each[0]["slim"])))
            copies = {
                file["path"]: [each for root in roots if (each := root / name / file["path"]).exists()]
                for file in manifest["files"]
            }
            if not all(copies.values()):
                self._lacking.add(manifest["save_id"])
                continue
            for file, (first, *others) in {**copies, "manifest.json": [path]}.items():
                assert all(each.read_bytes() == first.read_bytes() for each in others), f"{first} differs"
                (self.root / name / file).parent.mkdir(parents=True, exist_ok=True)
                os.link(first, self.root / name / file)
            if not any(path.parent.glob("deleting-*")):  # whether that one may go is checked elsewhere
                self._fewest_copies[self.root / name] = min(len(found), *map(len, copies.values()))
        for path, version in self.whole_in(*self.places).items():
            self._known[json.loads((path / "manifest.json").read_text())["save_id"]] = version

    def recorded(self, *places):
        """A manifest tells of a rollback even where its checkpoint lacks a shard."""
        return super().recorded(*places) | {self._known[each] for each in self._lacking & self._known.keys()}

    def may_lose(self, model, place):
        """What a rollback has left behind goes from the disks too, unless all is to be kept."""
        keep = self.plan.keep
        prunes = place == self.root and (keep["keep_last"] or keep["keep_best"] or keep["keep_every"])
        return model.left_behind if prunes else set()

    def require_copies(self, model, acknowledged, is_settled):
        """Of what a save has reported. Once a save has ended in good order, of the earlier ones too."""
        line = {each.step: each.version for each in model.ancestry(max(acknowledged, default=0))}
        for path, version in self.whole_in(self.root).items():
            is_due = version in acknowledged or (is_settled and version in line.values())
            if is_due and path in self._fewest_copies:
                assert self._fewest_copies[path] >= min(2, len(self.nodes)), f"{path.name} lacks a copy"


def lose_a_node(world, dice):
    shutil.rmtree(world.storage / dice.choice(world.nodes), ignore_errors=True)
    yield "nodes wiped"


def lose_all_nodes(world, dice):
    if world.plan.mirrored and world.visible(world.mirror):
        for name in NODES:
            shutil.rmtree(world.storage / name, ignore_errors=True)
        yield "clusters wiped"


def lose_the_mirror(world, dice):
    if world.plan.mirrored and world.visible(world.root):
        shutil.rmtree(world.mirror)
        world.mirror.mkdir()
        yield "mirrors lost for good"
