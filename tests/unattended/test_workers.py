"""Data loader workers under signals that reach the whole job."""

import multiprocessing
import os
import signal
import subprocess
import time
from signal import SIGKILL, SIGTERM, SIGUSR1

import psutil
import pytest
from torch.utils.data import DataLoader

from distckpt import Preempted, ResumableLoader
from distckpt.process import workers
from tests.support.ranks import run_alone, try_ranks
from tests.unattended.support import Gate, Run, eventually, steps_in


def batches(kind=DataLoader):
    """An iteration whose two workers are up."""
    if kind == "torchdata":
        kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    iterator = iter(kind(range(10_000), batch_size=1, num_workers=2, multiprocessing_context="fork"))
    next(iterator), next(iterator)
    return iterator


def worker_ids():
    return [child.pid for child in multiprocessing.active_children()]


def send_from_outside(number, *targets):
    """As a launcher does: torch's workers treat their own parent's SIGTERM differently."""
    command = ["bash", "-c", 'kill -"$0" -- "$@"', *map(str, [int(number), *targets])]
    subprocess.run(command, check=True, start_new_session=True)


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("kind", "started", "whom", "number"),
    [
        (DataLoader, "after", "group", SIGTERM),
        (DataLoader, "after", "each", SIGUSR1),
        (DataLoader, "before", "group", SIGTERM),
        (ResumableLoader, "after", "each", SIGTERM),
        ("torchdata", "after", "group", SIGTERM),
        ("torchdata", "before", "group", SIGUSR1),
    ],
)
def test_workers_serve_until_the_last_step_is_saved_and_then_end(
    root, monkeypatch, kind, started, whom, number
):
    if kind == "torchdata":
        pytest.importorskip("torchdata.stateful_dataloader")
    monkeypatch.setattr(workers, "PATIENCE_SECONDS", 0.1)

    def job():
        os.setsid()
        iterator = batches(kind) if started == "before" else None
        with pytest.raises(Preempted), Run(root, save_on_signals=number) as run:
            iterator = iterator or batches(kind)
            send_from_outside(number, *([-os.getpid()] if whom == "group" else [os.getpid(), *worker_ids()]))
            time.sleep(0.3)
            assert [int(next(iterator)) for _ in range(20)] == list(range(2, 22))  # more than is prefetched
            run.step(1)
        assert [os.getpgid(pid) for pid in worker_ids()] == [os.getpid()] * 2
        kept.append(iterator)  # so that the exit has to end them
        return worker_ids()

    kept = []
    (outcome,) = try_ranks(1, lambda _: job(), process_group=False, deadline=30)
    assert (outcome.trace, outcome.exitcode, steps_in(root)) == ("", 0, [1])
    assert all(map(ended, outcome.value))


def test_workers_that_cannot_be_sheltered_die_without_ending_the_step(root):
    def job():
        iterator = batches()
        handler = signal.getsignal(signal.SIGCHLD)
        with pytest.raises(Preempted), Run(root, save_on_signals="TERM") as run:
            pids = worker_ids()
            send_from_outside(SIGTERM, os.getpid(), *pids)
            eventually(lambda: all(map(ended, pids)))
            run.step(1)
        return signal.getsignal(signal.SIGCHLD) is handler and iterator is not None

    assert run_alone(job)
    assert steps_in(root) == [1]


def test_a_worker_that_alone_is_signalled_still_dies_and_torch_reports_it(root, monkeypatch):
    monkeypatch.setattr(workers, "PATIENCE_SECONDS", 0.1)

    def job():
        with Run(root, save_on_signals="TERM") as run:
            _iterator = batches()
            with pytest.raises(RuntimeError, match=r"DataLoader worker .* exit code 143"):
                send_from_outside(SIGTERM, worker_ids()[0])
                time.sleep(20)
            return run.step(1)

    assert run_alone(job) is False


def test_a_killed_rank_leaves_no_workers_behind(root, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.worker.MP_STATUS_CHECK_INTERVAL", 0.1)

    def job(_):
        os.setsid()
        _before, _run, _after = batches(), Run(root, save_on_signals="TERM"), batches()
        (tmp_path / "pids").write_text(" ".join(map(str, worker_ids())))
        send_from_outside(SIGTERM, -os.getpid())
        os.kill(os.getpid(), SIGKILL)

    try_ranks(1, job, process_group=False, deadline=30)
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert len(pids) == 4
    eventually(lambda: all(map(ended, pids)))


@pytest.mark.parametrize("held_up", ["root", "mirror"])
def test_a_worker_does_not_wait_for_the_background_work_of_its_rank(root, tmp_path, monkeypatch, held_up):
    def job():
        with Run(root, mirror=tmp_path / "mirror", async_save=True) as run:
            gate = Gate(monkeypatch, tmp_path / held_up)
            run.save(1)
            assert gate.reached.wait(30)
            iterator = iter(DataLoader(range(2), num_workers=1, multiprocessing_context="fork"))
            (worker,) = multiprocessing.active_children()
            monkeypatch.setattr(worker, "terminate", lambda: stuck.append(worker.kill()))
            assert len(list(iterator)) == 2
            gate.opened.set()
        return stuck

    stuck = []
    assert run_alone(job) == []
