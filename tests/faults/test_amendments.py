"""Pins, late metrics and watchers: beside a running job, and with a fault or a race at every operation."""

import errno
import itertools
import math
import os
import runpy
import shutil
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

import distckpt
from distckpt import CheckpointError, CheckpointNotFoundError, CheckpointPathError, StorageError
from distckpt.cli import main
from distckpt.run import amending, holds
from tests.core.helpers import names, steps
from tests.faults.job import damaged_in
from tests.faults.operations import CHANGES, READS, WRITES, At, failing, in_a_fork, watching
from tests.faults.test_neighbours import PHASES, Held
from tests.support.ranks import FORK, run_alone, run_ranks
from tests.support.servers import s3  # noqa: F401
from tests.support.stores import bare_store, local  # noqa: F401
from tests.unattended.support import Gate, Run, eventually, steps_in

BEST = {"keep_last": 1, "keep_best": 1, "metric": "val"}
CHANGE = {"pin": distckpt.pin, "metrics": lambda path: distckpt.add_metrics(path, {"val": 0.5})}


def fill(root, numbers, **options):
    with Run(root, **options) as run:
        run.resume()
        return [run.save(step) for step in numbers]


def amended(root):
    return [each.step for each in distckpt.list_checkpoints(root) if each.pinned or each.metrics]


@pytest.mark.parametrize("kind", ["local", "bare_store", "s3"])
def test_pins_and_late_metrics_count_from_the_managers_next_save(request, kind):
    place = request.getfixturevalue(kind)
    options = {"storage_options": place.options}
    with Run(place.url, **BEST | {"keep_last": 2}, **options) as run:
        first, second = run.save(1), run.save(2)
        distckpt.pin(first.path, **options)
        distckpt.add_metrics(second, {"val": 9, "f1": math.nan}, **options)
        distckpt.add_metrics(second, {"val": 0.5}, **options)
        for step in (3, 4, 5):
            run.save(step, val=1)
        assert [(each.step, each.pinned) for each in run.checkpoints()[:2]] == [(1, True), (2, False)]
        assert repr(run.best().metrics) == "{'val': 0.5, 'f1': nan}"
        distckpt.unpin(first, **options)
        run.save(6)
    assert steps_in(place.url, place.options) == [2, 5, 6]


def test_every_rank_hears_of_them(root):
    def job(rank):
        with Run(root, async_save=True, metric="val") as run:
            run.save(1)
            first = run.wait()
            if rank == 0:
                distckpt.add_metrics(first, {"val": 1})
            run.save(2)
        return run.best().step

    assert run_ranks(2, job) == [1, 1]


def test_a_pin_outlasts_a_replacement_a_rollback_damage_and_the_prune_command(root, tmp_path):
    saved = fill(root, [1, 2, 3])
    for each in saved:
        distckpt.pin(each)
    (root / "step-00000003/manifest.json").write_text("{")
    with Run(root, keep_last=1) as run:
        run.load(1)
        for step in (1, 3, 4):
            run.save(step, value=-1)
    assert main(["prune", str(root)]) == 0
    assert [distckpt.read(each.path)["weights"][0] for each in saved[:2]] == [1, 2]
    assert os.listdir(saved[2].path)
    shutil.copytree(saved[0].path, tmp_path / "other/step-00000001")
    assert amended(tmp_path / "other") == [1]


def test_they_reach_the_mirror_and_come_back_from_it(root, tmp_path):
    with Run(root, mirror=(mirror := tmp_path / "mirror"), **BEST | {"keep_last": 3}) as run:
        saved = [run.save(step) for step in (1, 2)]
        run.wait()
        distckpt.pin(saved[0])
        distckpt.add_metrics(mirror / "step-00000002", {"val": 1})
        run.wait()
        assert amended(root) == amended(mirror) == [1, 2]
        for step in range(3, 7):
            run.save(step)
        distckpt.unpin(saved[0])
        run.wait()
        run.save(7)
    assert steps_in(root) == steps_in(mirror) == [2, 5, 6, 7]


@pytest.mark.parametrize("reason", ["pinned", "best"])
def test_a_slow_mirror_hears_of_a_change_that_lets_a_checkpoint_go(root, tmp_path, monkeypatch, reason):
    with Run(root, mirror=(mirror := tmp_path / "mirror"), **BEST) as run:
        first = run.save(1, val=0 if reason == "best" else 9)
        if reason == "pinned":
            distckpt.pin(first)
        run.save(2, val=2)
        run.wait()
        gate = Gate(monkeypatch, mirror)
        run.save(3, val=1)
        assert gate.reached.wait(60)
        distckpt.unpin(first) if reason == "pinned" else distckpt.add_metrics(first, {"val": 9})
        run.save(4, val=2)
        gate.opened.set()
    assert run.best().step == 3
    assert steps_in(root) == steps_in(mirror) == [3, 4]


@pytest.mark.parametrize("change", CHANGE)
def test_a_checkpoint_is_not_taken_for_a_later_one_at_its_path(root, change):
    _, old = fill(root, [1, 2])
    shutil.rmtree(old.path)
    (new,) = fill(root, [2])
    assert new.path == old.path
    with pytest.raises(CheckpointNotFoundError, match="saved again"):
        CHANGE[change](old)
    assert amended(root) == []
    CHANGE[change](new)
    assert amended(root) == [2]


def test_a_save_that_is_under_way_is_not_said_to_be_pruned(root, monkeypatch):
    with Run(root, async_save=True) as run:
        gate = Gate(monkeypatch, root)
        started = run.save(1)
        try:
            with pytest.raises(CheckpointNotFoundError, match=r"wait\(\)"):
                distckpt.pin(started)
        finally:
            gate.opened.set()
        distckpt.pin(run.wait())
        distckpt.unpin(started)
    assert amended(root) == []


@pytest.mark.parametrize("change", CHANGE)
@pytest.mark.parametrize("fault", ["kill", "error"])
def test_a_fault_at_any_operation_leaves_it_made_or_not_and_a_job_sees_which(root, change, fault):
    def attempt(path, fuse):
        with watching(root, CHANGES if fault == "kill" else (*WRITES, *READS), fuse):
            CHANGE[change](path)
        return not fuse.fired

    outcomes = []
    for number in itertools.count():
        with Run(root, **BEST) as run:
            path = run.save(1).path
            if fault == "kill":
                status = in_a_fork(attempt, path, At(number, lambda: os.kill(os.getpid(), signal.SIGKILL)))
                assert status in (0, -signal.SIGKILL)
                returned = done = status == 0
            else:
                try:
                    returned, done = True, attempt(path, At(number, failing(errno.EFBIG)))
                except StorageError:
                    returned = done = False
            outcomes.append(made := amended(root) == [1])
            assert made >= returned and not damaged_in(root)
            run.save(2)
        assert steps_in(root) == [1, 2][not made :]
        shutil.rmtree(root)
        if done:
            break
    assert [key for key, _ in itertools.groupby(outcomes)] == [False, True]


@pytest.mark.parametrize("change", CHANGE)
@pytest.mark.parametrize("held", ["job", "change"])
def test_in_a_race_with_pruning_the_checkpoint_stays_or_the_call_raises(root, change, held):
    outcomes = set()
    for number in itertools.count():
        with Run(root, **BEST) as run:
            path = run.save(1).path
            work = {"job": lambda: run.save(2), "change": lambda: CHANGE[change](path)}  # noqa: B023
            first, second = Held(number, work.pop(held)), Held(-1, *work.values())
            with watching(root, PHASES, first):
                first.start()
                second.start()
                results = first.finish(), second.finish()
            job, result = results if held == "job" else results[::-1]
            assert job.step == 2 and (result is None or isinstance(result, CheckpointError)), results
            assert result or amended(root) == [1]
            assert not damaged_in(root)
            run.save(3)
        assert [name for name in names(root) if name[0] != "."] == [f"step-{n:08d}" for n in steps_in(root)]
        outcomes.add(result is None)
        shutil.rmtree(root)
        if not first.at.fired:
            break
    assert outcomes == {True, False}


def test_a_watcher_that_starts_at_any_point_of_a_save_keeps_what_it_is_given(root, monkeypatch):
    monkeypatch.setattr(amending, "second_looks", lambda: iter(lambda: bool(job.finish()), None))
    firsts = set()
    for number in itertools.count():
        with Run(root, keep_last=1) as run:
            run.save(1)
            with watching(root, PHASES, job := Held(number, lambda: run.save(2))):
                job.start()
                with closing(distckpt.watch(root, timeout=60)) as checkpoints:
                    first = next(checkpoints)
                    job.finish()
                    assert distckpt.read(first.path)["weights"][0] == first.step
        firsts.add(first.step)
        shutil.rmtree(root)
        if not job.at.fired:
            break
    assert firsts == {1, 2}


@pytest.mark.parametrize("kind", ["local", "s3"])
def test_slow_evaluators_see_every_checkpoint_and_their_scores_decide(request, caplog, kind):
    place = request.getfixturevalue(kind)
    options, started, go = {"storage_options": place.options}, FORK.Semaphore(0), FORK.Event()

    def evaluator(metric):
        checkpoints = distckpt.watch(place.url, metric=metric, timeout=60, **options)
        started.release()
        go.wait(60)
        for step, checkpoint in zip(range(1, 8), checkpoints, strict=False):
            assert distckpt.read(checkpoint.path, **options)["weights"][0] == step
            distckpt.add_metrics(checkpoint, {metric: abs(step - 3)}, **options)

    evaluators = [FORK.Process(target=evaluator, args=(metric,), daemon=True) for metric in ("val", "other")]
    for each in evaluators:
        each.start()
        assert started.acquire(timeout=60)

    def train():
        fill(place.url, range(1, 7), **BEST, **options)
        assert steps_in(place.url, place.options) == [1, 2, 3, 4, 5, 6]
        assert "4 checkpoints (steps 1, 2, 3, 4) stay only because a watcher" in caplog.text
        go.set()
        fill(place.url, [7], **BEST, **options)

    run_alone(train)
    for each in evaluators:
        each.join(60)
        assert each.exitcode == 0
    fill(place.url, [8], **BEST, **options)
    kept = distckpt.list_checkpoints(place.url, **options)
    assert steps(kept) == [3, 7, 8] and kept[0].metrics == {"val": 0, "other": 0}


def test_a_watcher_of_a_slow_mirror_gets_every_checkpoint(root, tmp_path, monkeypatch):
    checkpoints = distckpt.watch(mirror := tmp_path / "mirror", metric="val", timeout=60)
    gate = Gate(monkeypatch, mirror)
    with Run(root, mirror=mirror, **BEST) as run, closing(checkpoints):
        for step in range(1, 6):
            run.save(step)
        gate.opened.set()
        for step in range(1, 6):
            checkpoint = next(checkpoints)
            assert checkpoint.step == step
            distckpt.add_metrics(checkpoint, {"val": abs(step - 3)})
        checkpoints.close()
        run.wait()
        run.save(6)
        assert run.best().step == 3
    assert steps_in(root) == steps_in(mirror) == [3, 5, 6]


def test_a_killed_watchers_hold_lapses_and_the_next_one_goes_on_from_there(root):
    def die_at_the_second():
        for checkpoint in distckpt.watch(root, metric="val"):
            if checkpoint.step == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            distckpt.add_metrics(checkpoint, {"val": 1})

    fill(root, [1, 2, 3])
    assert in_a_fork(die_at_the_second) == -signal.SIGKILL
    assert steps(distckpt.watch(root, metric="val", timeout=0)) == [2, 3]
    fill(root, [4], **BEST)
    assert steps_in(root) == [1, 4] and not [*root.glob(".distckpt-watch-*")]


def test_a_hold_is_renewed_and_one_that_is_not_lapses(root, monkeypatch):
    monkeypatch.setattr(holds, "LEASE_SECONDS", 0.06)
    with closing(distckpt.watch(root)):
        first = set(root.iterdir())
        eventually(lambda: set(root.iterdir()) - first)
    assert names(root) == []
    for until, kept in ((time.time() + 600, [1, 2]), (time.time() - 1, [4])):
        hold = (
            root / f".distckpt-watch-{'0' * 16}-1-{'0' * 8}-from-0-until-{int(until)}"
        )  # on another machine
        hold.touch()
        fill(root, [kept[-1] - 1, kept[-1]], keep_last=1)
        assert main(["prune", str(root)]) == 0 and steps_in(root) == kept
        hold.unlink(missing_ok=True)


def test_a_damaged_late_metric_is_pointed_out_and_asked_for_again(root, caplog):
    distckpt.add_metrics(fill(root, [1])[0], {"val": 1})
    (file,) = root.glob("*/metrics-*")
    file.write_bytes(file.read_bytes().replace(b"1.0", b"0.0"))
    assert steps(distckpt.watch(root, metric="val", timeout=0)) == [1]
    assert f"need adding again: {file}" in caplog.text


def test_the_example_keeps_the_two_best_by_the_evaluators_scores(root, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["evaluate.py", *arguments, str(root)])
        runpy.run_path(Path(__file__).parents[2] / "examples/evaluate.py", run_name="__main__")

    with closing(distckpt.watch(root)):
        run("train", "--steps=60")
    run("evaluate", "--timeout=0")
    scores = {each.step: each.metrics["val_loss"] for each in distckpt.list_checkpoints(root)}
    run("train", "--steps=80")
    assert list(scores) == [20, 40, 60]
    assert steps_in(root) == sorted({*sorted(scores, key=scores.get)[:2], 60, 80})


def test_bad_arguments_are_refused(root):
    (saved,) = fill(root, [1])
    for call, kind, message in [
        (lambda: distckpt.pin(root), CheckpointPathError, "not one checkpoint's directory"),
        (lambda: distckpt.pin(root / "step-00000002"), CheckpointNotFoundError, "does not exist"),
        (lambda: distckpt.add_metrics(saved, {"val": "low"}), TypeError, "single number"),
        (lambda: distckpt.watch(saved.path), CheckpointPathError, "a root that holds many"),
        (lambda: distckpt.watch(root, timeout=math.nan), ValueError, "timeout"),
        (lambda: distckpt.watch(root, metric=["val"]), TypeError, "metric's name"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert names(root) == ["step-00000001"] and amended(root) == []


def test_a_watcher_of_the_root_does_not_list_what_the_mirror_is_about_to_prune(root, tmp_path):
    with closing(distckpt.watch(root)), Run(root, mirror=tmp_path / "mirror", keep_last=1) as run:
        run.save(1)
        shutil.rmtree(run.wait().path)
        run.save(2)
        assert steps(run.checkpoints()) == [2]
