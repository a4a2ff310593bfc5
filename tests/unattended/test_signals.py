"""Every test that sends a signal runs in a process of its own."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2

import pytest

from distckpt import CheckpointManager, Preempted, StorageError
from distckpt.process.signals import parse_signals
from distckpt.state.values.adapter import TensorAdapter
from tests.support.models import assert_same, build, train, whole
from tests.support.ranks import FORK, run_alone, run_ranks, try_ranks
from tests.support.stores import intercept
from tests.unattended.support import Gate, Hook, Outage, Run, names_in, steps_in


def send(*numbers):
    """To this thread, so that they have arrived on return. The process's would go to its main thread."""
    for number in numbers:
        signal.raise_signal(number)


def stopped_at(run, steps, metrics=None):
    with pytest.raises(Preempted) as stop:
        for step in steps:
            run.step(step, metrics)
    return stop.value.step


@pytest.mark.parametrize(
    "form", [SIGTERM, 15, "15", "SIGTERM", "term", " Sigterm\n", ["TERM", SIGTERM], {15}, iter(["TERM"])]
)
def test_a_signal_may_be_given_in_any_usual_way(form):
    assert parse_signals(form) == (SIGTERM,)


def test_text_may_list_several_signals_or_none():
    assert parse_signals("USR1, sigterm") == parse_signals(["TERM", "SIGUSR1"]) == (SIGUSR1, SIGTERM)
    assert parse_signals("") == parse_signals(None) == ()


@pytest.mark.parametrize(
    ("form", "kind", "message"),
    [
        ("KILL", ValueError, "no process can catch it"),
        ([SIGTERM, signal.SIGSTOP], ValueError, "no process can catch it"),
        ("SEGV", ValueError, "cannot finish its step"),
        ("CHLD", ValueError, "a healthy job receives it"),
        ("TREM", ValueError, "'TREM', which is no signal"),
        (0, ValueError, "no signal"),
        (-15, ValueError, "no signal"),
        (True, TypeError, "signals or their names"),
        (b"TERM", TypeError, "signals or their names"),
    ],
)
def test_a_signal_that_cannot_work_is_refused(root, form, kind, message):
    with pytest.raises(kind, match=message):
        Run(root, save_on_signals=form)


def test_threads_other_than_the_main_one_each_save_on_a_signal_and_give_the_handler_back(root):
    def job():
        heard, together = [], threading.Barrier(2)
        signal.signal(SIGTERM, lambda *_: heard.append("earlier"))

        def replica(name):
            with pytest.raises(Preempted) as stop, Run(root / name, save_on_signals="TERM,USR1") as run:
                for step in range(1, 9):
                    together.wait()
                    if (step, name) == (3, "a"):
                        send(SIGTERM, SIGTERM)
                    together.wait()
                    run.step(step)
            return stop.value.code, steps_in(root / name)

        with ThreadPoolExecutor() as pool:
            assert list(pool.map(replica, "ab")) == [(143, [3])] * 2
        assert not heard and threading.active_count() == 1
        send(SIGTERM)
        return heard

    assert run_alone(job) == ["earlier"]


@pytest.mark.parametrize("case", ["dropped", "forked"])
def test_a_watch_from_another_thread_does_not_keep_a_signal_from_ending_a_process(root, case):
    def job(_):
        with ThreadPoolExecutor() as pool:
            runs = [pool.submit(Run, root, save_on_signals="TERM").result()]
        if case == "dropped":
            runs.clear()
            gc.collect()
        elif pid := os.fork():
            os._exit(-os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        send(SIGTERM)

    assert abs(try_ranks(1, job, process_group=False)[0].exitcode) == SIGTERM


@pytest.mark.parametrize(("strategy", "async_save"), [("ddp", False), ("fsdp2", True)])
def test_a_signal_to_one_rank_mid_backward_stops_all_at_that_step_and_loses_nothing(
    root, strategy, async_save
):
    options = {"save_on_signals": "TERM", "save_every": 2, "async_save": async_save}

    def interrupted(rank):
        state = build(strategy)

        def signal_in_backward(_module, _inputs, output):
            if rank == 1 and state["progress"]["steps"] == 2:
                output.register_hook(lambda _: send(SIGTERM, SIGTERM))

        state["model"].register_forward_hook(signal_in_backward)
        with CheckpointManager(root, state, **options) as manager:
            for step in range(1, 7):
                train(state)
                manager.maybe_save(step)

    def resumed(_):
        state = build(strategy)
        losses, expected = train(state, 6), whole(state)
        state = build(strategy, seed=1)
        with CheckpointManager(root, state, **options) as manager:
            assert manager.resume() == 3
        assert train(state, 3) == losses[3:]
        assert_same(whole(state), expected)

    stops = [outcome.error for outcome in try_ranks(2, interrupted)]
    assert [(type(stop), stop.step, stop.code) for stop in stops] == [(Preempted, 3, 143)] * 2
    run_ranks(2, resumed)


def test_the_exit_status_is_128_plus_the_signal(root):
    def job():
        run = Run(root, save_on_signals=["TERM", "USR1"])
        send(SIGUSR1)
        assert names_in(root) == []  # the handler itself does nothing
        run.step(1)

    process = FORK.Process(target=job)
    process.start()
    process.join(60)
    assert (process.exitcode, steps_in(root)) == (128 + SIGUSR1, [1])


@pytest.mark.parametrize("async_save", [False, True])
def test_signals_during_a_scheduled_save_stop_the_job_with_that_save(root, async_save):
    def job(rank):
        hook = Hook(lambda: rank == 0 and send(SIGTERM, SIGINT, SIGTERM))
        with Run(
            root, {"hook": hook}, save_every=2, save_on_signals="TERM INT", async_save=async_save
        ) as run:
            return stopped_at(run, range(1, 9), lambda: {"loss": 1}), names_in(root), run.latest().metrics

    assert run_ranks(2, job) == [(2, ["step-00000002"], {"loss": 1})] * 2


def test_more_signals_do_not_disturb_the_save_that_the_first_asked_for(root, monkeypatch):
    def job(rank):
        with Run(root, save_on_signals="TERM USR2", format="sharded") as run:
            intercept(monkeypatch, "fsync", root, lambda real, file: (send(SIGTERM, SIGUSR2), real(file)))
            send(*[SIGTERM][:rank])
            return stopped_at(run, [1, 2]), steps_in(root)

    assert run_ranks(2, job) == [(1, [1])] * 2


@pytest.mark.parametrize("async_save", [False, True])
def test_a_step_that_is_saved_or_just_resumed_is_not_saved_again(root, async_save):
    def job():
        with Run(root, save_on_signals="TERM", async_save=async_save) as run:
            run.save(5, loss=2)
            send(SIGTERM)
            assert stopped_at(run, [5]) == 5
        with Run(root, save_on_signals="TERM", async_save=async_save) as run:
            send(SIGTERM)
            assert stopped_at(run, [run.resume()]) == 5
            return names_in(root), run.latest().metrics

    assert run_alone(job) == (["step-00000005"], {"loss": 2})


def test_a_signal_straight_after_a_rollback_makes_the_rollback_last(root):
    def job():
        with Run(root, save_on_signals="TERM") as run:
            run.save(1)
            run.save(2)
            run.load(1)
            send(SIGTERM)
            stopped_at(run, [1])
            return run.resume()

    assert run_alone(job) == 1


def test_after_a_signal_numbers_are_recorded_but_no_time_goes_to_a_callable(root):
    def job():
        with Run(root, save_every=1, save_on_signals="TERM") as run:
            send(SIGTERM)
            stopped_at(run, [1], lambda: pytest.fail("evaluated"))
            assert run.step(2)  # whoever catches Preempted can go on
            send(SIGTERM)
            stopped_at(run, [3], {"loss": 4})
            return [each.metrics for each in run.checkpoints()]

    assert run_alone(job) == [{}, {}, {"loss": 4}]


def test_a_signal_waits_until_the_state_can_be_saved(root, monkeypatch):
    def job(rank):
        with Run(root, save_on_signals="TERM") as run:
            monkeypatch.setattr(TensorAdapter, "busy", lambda _: "accumulating" if run.value < 3 else None)
            send(*[SIGTERM][:rank])
            return stopped_at(run, range(1, 9))

    assert run_ranks(2, job) == [3, 3]


def test_no_rank_stops_before_the_mirror_has_the_step(root, tmp_path, monkeypatch):
    mirror = tmp_path / "mirror"

    def job(rank):
        with Run(root, mirror=mirror, save_on_signals="TERM", async_save=True) as run:
            Gate(monkeypatch, mirror).open_soon()
            send(*[SIGTERM][:rank])
            return stopped_at(run, [1]), steps_in(mirror)

    assert run_ranks(2, job) == [(1, [1])] * 2


def test_preempted_is_not_raised_for_a_step_that_is_not_safe(root, tmp_path, monkeypatch):
    def job(place, message):
        with Run(root, mirror=tmp_path / "mirror", save_on_signals="TERM") as run:
            outage = Outage(monkeypatch, place, on=True)
            send(SIGTERM)
            with pytest.raises(StorageError, match=message):
                run.step(1)
            outage.on = False
            return stopped_at(run, [2])

    assert run_alone(job, root, "Step 1 was not saved") == 2
    root.rename(tmp_path / "first root")
    (tmp_path / "mirror").rename(tmp_path / "first mirror")
    assert run_alone(job, tmp_path / "mirror", "step 1 did not reach the mirror") == 2


def test_a_kill_during_the_last_save_leaves_the_previous_checkpoint(root, monkeypatch):
    def job(_):
        def die_on_data(real, file):
            return send(SIGKILL) if ".safetensors" in os.readlink(f"/proc/self/fd/{file}") else real(file)

        run = Run(root, keep_last=1, save_on_signals="TERM")
        run.save(1)
        intercept(monkeypatch, "fsync", root, die_on_data)
        send(SIGTERM)
        run.step(2)

    assert try_ranks(1, job, process_group=False)[0].exitcode == -SIGKILL
    with Run(root) as run:
        assert (run.resume(), run.value) == (1, 1)


@pytest.mark.parametrize("first", [0, 1])
def test_two_managers_share_a_signal_and_give_it_back_in_either_order(tmp_path, first):
    def job():
        heard = []
        signal.signal(SIGTERM, lambda *_: heard.append("earlier"))
        runs = [Run(tmp_path / name, save_on_signals="TERM USR1") for name in "ab"]
        send(SIGTERM)
        assert [stopped_at(run, [1]) for run in runs] == [1, 1]
        runs.pop(first).close()
        send(SIGTERM)
        assert (stopped_at(runs[0], [2]), heard) == (2, [])
        runs[0].close()
        send(SIGTERM)
        return heard, signal.getsignal(SIGUSR1)

    assert run_alone(job) == (["earlier"], signal.SIG_DFL)


def test_the_earlier_handler_returns_however_the_manager_ends(root, tmp_path):
    def job():
        heard = []
        signal.signal(SIGTERM, lambda *_: heard.append("earlier"))
        (tmp_path / "file").touch()
        with pytest.raises(ValueError, match="is a file"):
            Run(tmp_path / "file", save_on_signals="TERM")
        send(SIGTERM)
        with pytest.raises(KeyError), Run(root, save_on_signals="TERM"):
            raise KeyError
        send(SIGTERM)
        thread = threading.Thread(target=Run(root, save_on_signals="TERM").close)
        thread.start()
        thread.join()
        send(SIGTERM)
        with Run(root, save_on_signals="TERM"):
            signal.signal(SIGTERM, lambda *_: heard.append("later"))
        send(SIGTERM)
        return heard

    assert run_alone(job) == ["earlier"] * 3 + ["later"]


def test_a_signal_that_no_maybe_save_saw_is_reported(root, caplog):
    def job():
        with Run(root, save_on_signals="TERM"):
            send(SIGTERM)
        return caplog.text

    assert "SIGTERM arrived, but the manager was closed" in run_alone(job)


def test_forked_children_can_still_be_terminated(root):
    def job():
        with Run(root, save_on_signals="TERM") as run:
            for _ in range(3):
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
                child.start()
                child.terminate()
                child.join()
                assert child.exitcode == -SIGTERM
            assert not run.step(1)

    run_alone(job)
