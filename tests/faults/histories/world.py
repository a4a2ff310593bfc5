"""A run's storage, and what befalls it between two lives. To add a mode, add a function to the table."""

import itertools
import json
import shutil
from pathlib import Path

import distckpt
from distckpt.run.history import survey
from distckpt.storage import open_directory
from tests.faults.histories.life import same, weights


class World:
    def __init__(self, directory, plan):
        self.plan, self.journal, self.storage = plan, Path(directory, "journal"), Path(directory, "storage")
        self.root, self.mirror = self.storage / "root", self.storage / "mirror"
        self.places = [self.root, self.mirror][: 1 + plan.mirrored]
        self.next_version = 1
        self.purged = set()
        """The inodes of directories."""
        self.scored = set()
        """The versions that were given a late metric in the root."""
        self._versions = {}
        for place in self.places:
            place.mkdir(parents=True)

    def root_of(self, rank):
        return self.root

    def events(self):
        return BETWEEN_LIVES

    def prepare(self, model, dice, ranks):
        """Without a mirror, nothing orders a job after checkpoints that it has never seen."""
        if not self.plan.mirrored or not self.resumable(model, *self.places):
            for place in self.places:
                self.put_back(place)

    def look(self):
        """After a life."""

    def may_lose(self, model, place):
        """Beside what retention lets go of."""
        return set()

    def recorded(self, *places):
        return self.visible(*places)

    def whole_in(self, *folders):
        """The version of each directory that has a manifest, once it has been read in full."""
        found = {}
        for manifest in (path for folder in folders for path in folder.glob("step-*/manifest.json")):
            if (key := (manifest.stat().st_ino, text := manifest.read_text())) not in self._versions:
                state, written = distckpt.read(manifest.parent), json.loads(text)
                tag, step = state["tag"], written["step"]
                assert same(state["model"]["weight"], weights(tag["content"], self.plan.diverged(step)))
                written["metrics"].pop("late", None)  # it may be inherited
                assert written["metrics"] == self.plan.metrics(step), f"{manifest} has other metrics"
                self._versions[key] = tag["version"]
            found[manifest.parent] = self._versions[key]
        return found

    def visible(self, *places):
        return set(self.whole_in(*places).values())

    def resumable(self, model, *places):
        found = self.whole_in(*places)
        slim = {path for path in found if json.loads((path / "manifest.json").read_text())["slim"]}
        too_early = {found[path] for path in slim} - model.may_shrink
        assert not too_early, f"versions {too_early} were slimmed"
        return model.resumable(self.recorded(*places), {found[path] for path in found.keys() - slim})

    def holdings(self, place):
        """With those that have been moved away."""
        return self.visible(place, *self.storage.glob(f"away-{place.name}-*"))

    def require_no_damage(self):
        for place in self.places:
            for entry in survey(open_directory(place)).damaged:
                assert Path(entry.url).stat().st_ino in self.purged, entry.problem

    def require_scores(self):
        versions = self.whole_in(self.root)
        for each in distckpt.list_checkpoints(self.root):
            version = versions[Path(each.path)]
            assert version not in self.scored or each.metrics["late"] == version, f"{each.path} lost a metric"

    def move_away(self, place, label):
        _merge(place, self.storage / f"away-{place.name}-{label}")

    def put_back(self, place, label="*"):
        for away in list(self.storage.glob(f"away-{place.name}-{label}")):
            _merge(away, place)
            away.rmdir()

    def purge(self, directory):
        self.purged.add(directory.stat().st_ino)
        for file in [path for path in directory.rglob("*") if path.is_file()]:
            file.unlink()


def _merge(source, target):
    """Where two directories have one name, the one that comes gets another."""
    target.mkdir(exist_ok=True)
    for path in sorted(source.glob("step-*")):
        names = itertools.chain(
            [path.name], (f"{path.name.partition('.')[0]}.{n}" for n in itertools.count(1))
        )
        path.rename(target / next(name for name in names if not (target / name).exists()))


def _one_of_two(world, dice):
    """A place whose loss leaves the run a checkpoint in the other."""
    lost, other = dice.sample(world.places, 2) if world.plan.mirrored else (None, None)
    return lost if other and world.visible(other) else None


def nothing(world, dice):
    return ()


def lose_for_a_while(world, dice):
    if place := _one_of_two(world, dice):
        world.move_away(place, dice.getrandbits(32))
        yield f"{place.name}s lost for a while"


def lose_for_good(world, dice):
    if place := _one_of_two(world, dice):
        shutil.rmtree(place)
        place.mkdir()
        yield f"{place.name}s lost for good"


def bring_back(world, dice):
    if any(world.storage.glob(f"away-{(place := dice.choice(world.places)).name}-*")):
        world.put_back(place)
        yield f"{place.name}s that came back"


def purge_some(world, dice):
    if len(whole := sorted(world.whole_in(*world.places))) > 1:
        for directory in dice.sample(whole, dice.randint(1, len(whole) - 1)):
            world.purge(directory)
        yield "purges"


BETWEEN_LIVES = {nothing: 10, lose_for_a_while: 3, lose_for_good: 1, bring_back: 3, purge_some: 1}
"""With their weights. Each yields what it has done, to be counted."""
