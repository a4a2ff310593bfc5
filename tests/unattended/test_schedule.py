import math
import time
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from distckpt import CheckpointError, CheckpointManager, StepConflictError
from distckpt.api import manager
from distckpt.saving import schedule
from distckpt.saving.schedule import Schedule
from distckpt.state.values.adapter import TensorAdapter
from tests.support.models import assert_same, build, loss_of, train, whole
from tests.support.ranks import run_ranks
from tests.unattended.support import Hook, Run, eventually, steps_in


@pytest.fixture
def clock(monkeypatch):
    """The schedule's clock, which stands still until a test moves it."""
    clock = SimpleNamespace(now=1000.0)
    for module in (schedule, manager):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"monotonic": lambda: clock.now}))
    return clock


@pytest.mark.parametrize(
    ("seconds", "forms"),
    [
        (90, ["90s", "90 sec", "90 Seconds", "1.5m", "1m30s", "0:01:30", timedelta(seconds=90)]),
        (900, ["15m", "15 min", "15mins", " 15  minutes\n", "15\u00a0min", "15 MIN", ".25h"]),
        (
            5400,
            ["1h30m", "1H30M", "1h 30m", "1.5 hours", "1 hr, 30 min", "1 hour and 30 minutes", "01:30:00"],
        ),
        (129600, ["1d12h", "1.5 days", "36:00:00"]),
        (0.25, ["250ms", "0.25s"]),
    ],
)
def test_durations_are_read_as_people_type_them(seconds, forms):
    assert [Schedule.parse(form, None) for form in forms] == [Schedule((), seconds)] * len(forms)


@pytest.mark.parametrize("form", [1000, np.int64(1000), "1000", " 1000\n", "1_000", "1000 steps"])
def test_a_whole_number_is_steps_even_as_text(form):
    assert Schedule.parse(form, None) == Schedule((1000,))


@pytest.mark.parametrize(
    ("kind", "message", "forms"),
    [
        (ValueError, "hours and minutes, or minutes and seconds", ["1:30", "15:00"]),
        (ValueError, "minutes, months or millions", ["1M", "15 M"]),
        (TypeError, "steps, seconds or a share", [900.0, 0.5, math.nan]),
        (ValueError, "more than zero", [0, -5, "0", "0s", timedelta(0), timedelta(seconds=-1)]),
        (
            ValueError,
            "such as '90s'",
            ["", "1h30", "1.5", "1e3", "1,000", "1,5h", "1h1,5m", "5k", "-5m", "h"],
        ),
        (ValueError, "such as '90s'", ["30m1h", "1m1m", "2 epochs", "1 month", "1:75:00", "inf s"]),
        (ValueError, "more than 100 characters", ["1h" * 100_000]),
        (TypeError, "such as '90s'", [True, [500], b"5m"]),
    ],
)
def test_an_ambiguous_or_senseless_interval_is_refused_before_anything_is_made(root, kind, message, forms):
    for form in forms:
        with pytest.raises(kind, match=message):
            Run(root, save_every=form)
    assert not root.exists()


def test_multiples_of_save_every_and_of_keep_every_are_due(root):
    with Run(root, save_every=4, keep_every=6, keep_last=1) as run:
        assert run.saves_among(range(17)) == [4, 6, 8, 12, 16]
    assert steps_in(root) == [6, 12, 16]


def test_nothing_is_due_without_a_schedule(root):
    with Run(root) as run:
        assert run.saves_among(range(50)) == []


def test_steps_that_jump_or_repeat_give_one_save_for_each_interval(root):
    with Run(root, save_every=10) as run:
        assert run.saves_among([3, 9, 12, 12, 18, 20, 20, 47]) == [12, 20, 47]


def test_the_step_schedule_keeps_its_grid_after_a_resume_and_a_rollback(root):
    with Run(root) as run:
        run.save(5)
        run.save(7)
    with Run(root, save_every=5) as run:
        assert run.saves_among(range(run.resume(), 16)) == [10, 15]
        assert run.saves_among(range(run.load(5).step, 11)) == [10]


def test_an_interval_of_time_starts_when_a_save_or_a_resume_ends(root, clock):
    def take(seconds):
        clock.now += seconds

    def minutes(steps):
        for step in steps:
            take(60)
            yield step

    with Run(root, {"slow": Hook(lambda: take(1000))}, save_every="3 min") as run:
        assert run.saves_among(minutes(range(1, 9))) == [3, 6]
        run.save(8)
        assert run.saves_among(minutes(range(9, 12))) == [11]
        take(1000)
        assert run.saves_among([11, 12]) == [12]
        take(1000)
        assert run.saves_among(minutes(range(run.resume() + 1, 17))) == [15]


def test_time_passes_on_the_real_clock(root):
    with Run(root, save_every="20ms") as run:
        time.sleep(0.03)
        assert run.step(1)


def test_only_the_clock_of_rank_0_counts(root, clock):
    def job(rank):
        with Run(root, save_every="1m") as run:
            saved = []
            for step in range(1, 10):
                clock.now += (20, 3600, 0)[rank]
                saved += run.saves_among([step])
            return saved

    assert run_ranks(3, job) == [[3, 6, 9]] * 3


def test_ranks_that_pass_different_steps_are_told(root):
    def job(rank):
        with Run(root, save_every="1h") as run, pytest.raises(StepConflictError, match="out of step"):
            run.step(1 + rank)

    run_ranks(2, job)


@pytest.mark.parametrize("save_every", [4, "4s"])
def test_a_save_that_is_due_waits_until_the_state_can_be_saved(root, clock, monkeypatch, save_every):
    busy = []
    monkeypatch.setattr(TensorAdapter, "busy", lambda _: "accumulating" if busy[-1] else None)
    with Run(root, save_every=save_every) as run:
        clock.now += 4
        saved = []
        for step in range(4, 8):
            busy.append(step < 6)
            saved += run.saves_among([step])
    assert saved == [6]


def test_a_call_that_does_not_save_touches_neither_the_state_nor_the_device(root, monkeypatch):
    def job(_):
        touched = []
        find_group = manager.find_group
        monkeypatch.setattr(
            manager,
            "find_group",
            lambda *args: replace(find_group(*args), flush=lambda: touched.append("flush")),
        )
        with Run(root, save_every="1h", save_on_signals="USR1", async_save=True) as run:
            run.save(1)
            assert touched
            touched.clear()
            monkeypatch.setattr(manager, "adapt", lambda *_: touched.append("state"))
            loss = torch.ones((), device="meta")  # reading it would raise
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                eventually(lambda: not run.manager.maybe_save(2, {"loss": loss}) and run.latest())
                assert not run.manager.maybe_save(3, lambda: touched.append("metrics"))
            return touched + [event.name for event in profile.events()]  # operators and collectives

    assert run_ranks(2, job) == [[], []]


def test_metrics_are_computed_on_every_rank_and_only_for_a_save(root):
    def job(rank):
        calls = []
        with Run(root, save_every=2) as run:
            for step in range(1, 4):
                run.step(step, lambda step=step: calls.append(step) or {"loss": rank})
            run.step(4, (lambda: {"loss": 7}) if rank else None)
            return calls, [each.metrics for each in run.checkpoints()]

    assert run_ranks(2, job) == [([2], [{"loss": 0.5}, {"loss": 7}])] * 2


def test_an_error_in_the_metrics_of_one_rank_is_raised_on_all_and_the_save_stays_due(root):
    def job(rank):
        with Run(root, save_every=2) as run:
            with pytest.raises(CheckpointError, match="rank 1 failed while computing metrics: ZeroDivision"):
                run.step(2, lambda: {"loss": 1 / (1 - rank)})
            return run.saves_among([3])

    assert run_ranks(2, job) == [[3], [3]]


def test_metrics_that_draw_random_numbers_do_not_change_the_run(root):
    state = build()
    train(state, 4)
    expected = whole(state)
    state = build()
    with CheckpointManager(root, state, save_every=2) as checkpoints:
        for step in range(1, 5):
            train(state)
            state["model"].eval()
            checkpoints.maybe_save(step, lambda: {"loss": loss_of(state["model"])})
            state["model"].train()
    assert_same(whole(state), expected)


@pytest.mark.parametrize("mirrored", [False, True])
def test_the_last_step_before_a_divergence_survives_and_is_named(root, tmp_path, caplog, mirrored):
    options = {"keep_last": 2, "save_every": 1, "mirror": tmp_path / "mirror" if mirrored else None}
    with Run(root, **options) as run:
        for step in range(1, 9):
            run.step(step, {"loss": 1 / step if step < 3 else math.nan})
    assert steps_in(options["mirror"] or root) == [2, 7, 8]
    with Run(tmp_path / "new machine" if mirrored else root, **options) as run:
        assert run.resume() == 8
        assert "may have diverged" in caplog.text and "load(2)" in caplog.text
        run.load(2)
        assert run.value == 2
        run.step(3, {"loss": 0.3})
        assert [each.step for each in run.checkpoints()] == [2, 3]
