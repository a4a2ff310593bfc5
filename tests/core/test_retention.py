import math
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import distckpt
from distckpt import CheckpointManager, CheckpointNotFoundError, CorruptCheckpointError, StepConflictError
from tests.core.helpers import names, steps


def save_losses(root, losses, **options):
    with CheckpointManager(root, {"x": {}}, metric="loss", **options) as manager:
        for step, loss in enumerate(losses, manager.resume() + 1):
            manager.save(step, None if loss is None else {"loss": loss})
        return steps(manager.checkpoints())


def test_best_and_last_are_rebuilt_after_a_restart(tmp_path):
    save_losses(tmp_path, [0.5, 0.1, 0.4], keep_best=2, keep_last=1)
    assert save_losses(tmp_path, [0.3, 0.9], keep_best=2, keep_last=1) == [2, 4, 5]
    assert names(tmp_path) == ["step-00000002", "step-00000004", "step-00000005"]


@pytest.mark.parametrize(
    ("options", "losses", "kept"),
    [
        ({}, [3, 2, 1], [1, 2, 3]),
        ({"keep_best": 1}, [1, 2, 3, 4], [1, 4]),
        ({"keep_best": 1, "mode": "max"}, [1, 5, 3, 4], [2, 4]),
        ({"keep_best": 1}, [2, 1, 1, 1], [2, 4]),
        ({"keep_best": 2}, [math.nan, None, 9, None], [3, 4]),
        ({"keep_last": 1}, [1, 2, math.inf, math.nan], [2, 4]),
        ({"keep_every": 3}, [None] * 7, [3, 6, 7]),
        ({"keep_last": 2, "keep_best": 1, "keep_every": 4}, [5, 1, 5, 5, 5, 5, 5], [2, 4, 6, 7]),
    ],
)
def test_the_rules_keep_exactly_these(tmp_path, options, losses, kept):
    assert save_losses(tmp_path, losses, **options) == kept
    assert names(tmp_path) == [f"step-{step:08d}" for step in kept]


def test_order_does_not_come_from_modification_times(tmp_path):
    save_losses(tmp_path, [None] * 3)
    for age, directory in enumerate(sorted(tmp_path.iterdir())):
        for path in (directory, *directory.rglob("*")):
            os.utime(path, (1e9 - age, 1e9 - age))
    assert save_losses(tmp_path, [None], keep_last=2) == [3, 4]


def test_the_users_own_files_are_never_touched(tmp_path):
    theirs = ["logs/a.txt", "step-1/a.txt", "step-00000001-best/a.txt", "manifest.json", "step-00000002"]
    theirs.append("step-000000001/a.txt")  # padded as we never pad
    for name in theirs:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    assert save_losses(tmp_path, [None] * 3, keep_last=1) == [3]
    assert [(tmp_path / name).read_text() for name in theirs] == ["mine"] * 6


def test_saving_a_step_again_replaces_it_and_inherits_metrics_while_they_still_hold(tmp_path):
    with CheckpointManager(tmp_path, {"x": (x := {})}) as manager:
        manager.save(500, {"loss": 1, "accuracy": 0.5})
        assert manager.save(500, {"loss": 2}).metrics == {"loss": 2, "accuracy": 0.5}
        assert names(tmp_path) == ["step-00000500.1"]
        manager.resume()
        assert manager.save(500).metrics == {"loss": 2, "accuracy": 0.5}
        manager.resume()
        x["weight"] = 1
        assert manager.save(500).metrics == {}
        assert names(tmp_path) == ["step-00000500.3"]


@pytest.mark.parametrize("step", [1, 2])
def test_forgetting_to_resume_cannot_overwrite_a_run(tmp_path, step):
    save_losses(tmp_path, [1, 2])
    manager = CheckpointManager(tmp_path, {"x": {}}, keep_last=1)
    with manager, pytest.raises(StepConflictError, match=r"already has step 2.*resume\(\)"):
        manager.save(step)
    assert names(tmp_path) == ["step-00000001", "step-00000002"]


def test_a_rollback_supersedes_for_good_and_deletes_none_of_it(tmp_path):
    save_losses(tmp_path, [0.5, 0.1, 0.1])
    with CheckpointManager(tmp_path, {"x": {}}, keep_best=1, metric="loss") as manager:
        manager.load(1)
        manager.save(2, {"loss": 0.6})
        with pytest.raises(CheckpointNotFoundError, match="superseded"):
            manager.load(3)
    assert save_losses(tmp_path, [0.4, 0.7], keep_best=1) == [3, 4]
    assert names(tmp_path) == ["step-00000002", "step-00000003", "step-00000003.1", "step-00000004"]
    assert [each.metrics["loss"] for each in distckpt.list_checkpoints(tmp_path)] == [0.4, 0.7]


def test_asking_for_the_best_never_gives_the_second_best_in_silence(tmp_path):
    save_losses(tmp_path, [0.3, 0.1, 0.2])
    next(tmp_path.glob("step-00000002/index-*")).unlink()
    with CheckpointManager(tmp_path, {"x": {}}, metric="loss") as manager:
        with pytest.raises(CorruptCheckpointError, match="step 2 is damaged"):
            manager.load("best")
        assert manager.load(manager.best()).step == 3
        manager.save(manager.load(1).step + 3, {"loss": 0.4})  # a rollback leaves the damage behind
        assert manager.load("best").step == 1


class RunModel(RuleBasedStateMachine):
    """A real manager beside the rules written as plainly as possible."""

    counts = st.none() | st.integers(1, 3)
    losses = st.sampled_from([None, math.nan, math.inf, 0.1, 0.2, 0.3])

    @initialize(
        last=counts, best=counts, every=st.none() | st.integers(3, 5), mode=st.sampled_from(["min", "max"])
    )
    def start(self, last, best, every, mode):
        self.last, self.best, self.every, self.mode = last, best, every, mode
        self.root = Path(tempfile.mkdtemp(dir="/dev/shm" if os.path.isdir("/dev/shm") else None))
        self.run = []  # (step, loss, content), in commit order
        self.superseded = self.saves = 0
        self.spared, self.hidden = set(), []  # contents; what stays though its step was saved again
        self.was_finite, self.healthy, self.judged = {}, {}, (False, True)
        self.manager = None
        self.restart()

    @rule()
    def restart(self):
        if self.manager:
            self.manager.close()
        self.state = {"x": {}}
        keep = {"keep_last": self.last, "keep_best": self.best, "keep_every": self.every}
        self.manager = CheckpointManager(self.root, self.state, metric="loss", mode=self.mode, **keep)
        self.has_loaded, self.base, self.own, self.loaded = False, None, set(), None
        if self.run:
            self.judged = self.was_finite[self.run[-1][2]], self.healthy[self.run[-1][2]]

    @rule(ahead=st.sampled_from([1, 1, 1, 2, 0, -1]), loss=losses)
    def save(self, ahead, loss):
        current = self.base or (self.run[-1] if self.run else (0,))
        step = max(current[0] + ahead, 0)
        self.saves += 1
        self.state["x"]["content"] = self.saves
        newest = max((each[0] for each in self.run), default=-1)
        if not self.has_loaded and (step < newest or (step == newest and self.run[-1][2] not in self.own)):
            with pytest.raises(StepConflictError):
                self.manager.save(step)
            return
        self.manager.save(step, {"loss": loss})
        if self.loaded in self.run + self.hidden and step < self.loaded[0]:
            self.spared |= {self.loaded[2], *(c for s, _, c in self.run if s == step and c < self.loaded[2])}
        if self.base:
            earlier = sorted(
                (each for each in self.run + self.hidden if each[2] <= self.base[2]), key=lambda each: each[2]
            )
            self.superseded += len(self.run + self.hidden) - len(earlier)
            self.keep(earlier)
            self.base = None
        for old_step, old_loss, content in self.run:
            if old_step == step and content in self.own and loss is None:
                loss = old_loss
        was_finite, _ = self.judged
        if loss is not None:
            self.judged = was_finite or math.isfinite(loss), math.isfinite(loss) or not was_finite
        self.was_finite[self.saves], self.healthy[self.saves] = self.judged
        self.keep([*self.hidden, *self.run, (step, loss, self.saves)])
        self.own.add(self.saves)
        self.keep([*self.hidden, *(each for each in self.run if self.stays(each))])

    def keep(self, checkpoints):
        checkpoints = sorted(checkpoints, key=lambda each: each[2])
        newest = {each[0]: each for each in checkpoints}
        self.run = [each for each in checkpoints if newest[each[0]] is each]
        staying = self.spared | set([each[2] for each in checkpoints if self.healthy[each[2]]][-1:])
        self.hidden = [each for each in checkpoints if each not in self.run and each[2] in staying]

    def ranking(self):
        scored = [each for each in self.run if each[1] is not None and not math.isnan(each[1])]
        return sorted(scored, key=lambda each: (each[1] if self.mode == "min" else -each[1], each[0]))

    def stays(self, each):
        finite = [other for other in self.run if other[1] is not None and math.isfinite(other[1])]
        return (
            (self.last, self.best, self.every) == (None, None, None)
            or each in self.run[-(self.last or 1) :]
            or each in self.ranking()[: self.best or 0]
            or (self.every and each[0] % self.every == 0)
            or each in finite[-1:]
            or each in [other for other in self.run if self.healthy[other[2]]][-1:]
            or each[2] in self.spared
        )

    @precondition(lambda self: self.run)
    @rule(back=st.integers(0, 3))
    def load(self, back):
        self.base = self.run[-1 - back % len(self.run)]
        step = self.manager.load(self.base[0]).step if back else self.manager.resume()
        assert (step, self.state["x"]["content"]) == self.base[::2]
        self.has_loaded, self.own, self.loaded = True, set(), self.base
        self.judged = self.was_finite[self.base[2]], self.healthy[self.base[2]]

    @invariant()
    def agrees(self):
        expected = repr([(step, None if loss is None else float(loss)) for step, loss, _ in self.run])
        for listed in (self.manager.checkpoints(), distckpt.list_checkpoints(self.root)):
            assert repr([(each.step, each.metrics.get("loss")) for each in listed]) == expected
        assert steps(filter(None, [self.manager.best()])) == [each[0] for each in self.ranking()[:1]]
        assert len(names(self.root)) == len(self.run + self.hidden) + self.superseded

    def teardown(self):
        if hasattr(self, "root"):
            self.manager.close()
            shutil.rmtree(self.root)


TestRunModel = RunModel.TestCase
TestRunModel.settings = settings(max_examples=40, stateful_step_count=25)


def test_a_mistyped_metric_is_pointed_out_before_it_costs_the_best(tmp_path, caplog):
    with CheckpointManager(tmp_path, {"x": {}}, keep_best=2, metric="val_loss") as manager:
        manager.save(1, {"eval_loss": 0.1})
        assert "metric='val_loss', but step 1 has only 'eval_loss'" in caplog.text
        caplog.clear()
        manager.save(2, {"val_loss": 0.1})
        manager.save(3, {"train_loss": 0.1})
    assert not caplog.text
