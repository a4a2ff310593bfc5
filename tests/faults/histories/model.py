"""What a run must still have, and what a resume must give. It knows nothing of sequences or manifests."""

import random
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Plan:
    """What stays the same over a run's lives. A step's loss and health depend on the step alone."""

    seed: str
    mirrored: bool
    keep: dict
    on_disks: bool

    @classmethod
    def draw(cls, seed):
        dice = random.Random(seed)
        counts = {"keep_last": [None, 1, 1, 2], "keep_best": [None, 1, 2], "keep_every": [None, None, 7]}
        counts["slim_to"] = [None, None, ("model", "tag")]
        mirrored, keep = dice.random() < 0.6, {name: dice.choice(each) for name, each in counts.items()}
        return cls(seed, mirrored, keep, on_disks=dice.random() < 0.4)

    def metrics(self, step):
        dice = random.Random(f"{self.seed} loss {step}")
        return {"loss": dice.random()} if dice.random() < 0.7 else {}

    def diverged(self, step):
        return random.Random(f"{self.seed} nan {step // 4}").random() < 0.25


@dataclass(frozen=True)
class Save:
    version: int
    """Rises with every save that is begun."""
    step: int
    parent: int
    """The version that the state was last loaded from or saved as; 0 in a new run."""


@dataclass
class Model:
    plan: Plan
    saves: dict = field(default_factory=dict)
    spared: dict = field(default_factory=dict)
    """Each with the save below the loaded step that is the reason."""
    pinned: set = field(default_factory=set)
    """In the root."""
    late: set = field(default_factory=set)
    """The versions that were given a metric after their commit."""
    may_go: set = field(default_factory=set)
    """The versions that retention has let go of."""
    may_shrink: set = field(default_factory=set)
    """Those that have been kept only as the best or as milestones, if at all."""
    left_behind: set = field(default_factory=set)
    """Those that a rollback has superseded, and whose step the run has passed since."""

    def ancestry(self, version):
        """Oldest first. What a rollback has left behind is not in it, and so never comes to `may_go`."""
        line = []
        while version:
            line.append(self.saves[version])
            version = line[-1].parent
        return line[::-1]

    def resume(self, version):
        """If all that came after a save below the loaded step is lost, so is the record of what it spared."""
        self.spared = {each: cause for each, cause in self.spared.items() if cause <= version}

    def commit(self, save, loaded, in_sight):
        self.saves[save.version] = save
        if loaded and save.parent == loaded and save.step < self.saves[loaded].step:
            earlier = [each.version for each in self.ancestry(loaded) if each.step == save.step]
            self.spared = dict.fromkeys({loaded, *earlier[-1:]} & in_sight, save.version) | self.spared
        self.retain(save.version)
        line = self.ancestry(save.version)
        passed = (each for each in self.saves.values() if each.step <= save.step and each not in line)
        self.left_behind |= {each.version for each in passed} - self.spared.keys()

    def score(self, version, newest):
        """A late metric counts from the manager's next call, which need not be a save."""
        self.late.add(version)
        self.retain(newest)

    def retain(self, newest):
        line = self.ancestry(newest)
        versions, (whole, lasting) = {each.version for each in line} - self.spared.keys(), self.kept(line)
        self.may_go |= versions - whole - lasting
        self.may_shrink |= versions - whole

    def resumable(self, versions, whole):
        """The newest of the `whole` ones that no later one among `versions` has left behind, or 0."""
        newest = {each.version for each in self.ancestry(max(versions, default=0))}
        return max(newest & whole, default=0)

    def kept(self, line):
        plan, newest = self.plan, {each.step: each for each in line}
        line = [each for each in line if newest[each.step] is each]
        last, best, every = (plan.keep[name] for name in ("keep_last", "keep_best", "keep_every"))
        scored = [each for each in line if plan.metrics(each.step)]
        healthy = [each for each in line if not plan.diverged(each.step)]
        # A late metric makes its checkpoint the newest that has metrics.
        newest_late = max((each.version for each in line if each.version in self.late), default=0)
        measured = [each for each in scored[-1:] if each.version >= newest_late]
        whole = [*line[-(last or 1) :], *measured, *healthy[-1:]] if last or best or every else line
        lasting = sorted(scored, key=lambda each: plan.metrics(each.step)["loss"])[: best or 0]
        lasting += [each for each in line if every and each.step % every == 0]
        return {each.version for each in whole}, {each.version for each in lasting}

    def require_kept(self, place, had, has, held, also_gone):
        lost = had - has - ((self.may_go | also_gone) - held)
        assert not lost, f"the {place} has lost {[self.saves[version] for version in sorted(lost)]}"
