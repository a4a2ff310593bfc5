"""Looking at what other threads do, or hold, neither stops nor breaks them."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from distckpt import CheckpointManager
from distckpt.process.activity import Activity
from distckpt.process.threads import Task
from tests.support.ranks import FORK, run_alone


@pytest.mark.parametrize("collects", [True, False])
def test_the_heartbeat_survives_a_collection_that_falls_due_while_it_looks(collects):
    def main():
        (gc.enable if collects else gc.disable)()
        answers = []
        for threshold in range(1, 30):
            stop = threading.Event()
            with ThreadPoolExecutor(8) as threads:
                for _ in range(8):
                    threads.submit(stop.wait)
                gc.collect(0)
                garbage = [threading.local()]  # freeing one takes the lock on the list of threads
                garbage.append(garbage)
                del garbage
                gc.set_threshold(threshold)
                answers.append(Activity().is_busy(lambda: False))
                gc.set_threshold(700)
                stop.set()
        return all(answers), gc.isenabled()

    assert run_alone(main, deadline=30) == (True, collects)


def test_the_search_for_loader_workers_does_not_break_a_thread_that_builds_a_tuple(tmp_path):
    def main():
        batches = iter(torch.utils.data.DataLoader(range(4), num_workers=1))
        stop = threading.Event()

        def collate():
            while not stop.is_set():
                tuple([number] for number in range(1000))

        sys.setswitchinterval(1e-4)
        with ThreadPoolExecutor(1) as threads:
            collating = threads.submit(collate)
            try:
                for _ in range(3):
                    CheckpointManager(tmp_path, {"x": {}}, save_on_signals="TERM").close()
            finally:
                stop.set()
        return collating.exception(), len(list(batches))

    assert run_alone(main) == (None, 4)


def test_a_forked_rank_leaves_the_workers_of_its_parents_loader_alone(tmp_path):
    def rank():
        own = iter(torch.utils.data.DataLoader(range(4), num_workers=1))
        CheckpointManager(tmp_path, {"x": {}}, save_on_signals="TERM").close()
        assert len(list(own)) == 4

    def notebook():
        batches = iter(torch.utils.data.DataLoader(range(3), num_workers=1))
        (process := FORK.Process(target=rank)).start()
        process.join()
        return process.exitcode, len(list(batches))

    assert run_alone(notebook) == (0, 3)


def test_work_is_not_done_twice_if_a_signal_handler_raises_while_its_thread_starts():
    def main():
        done, start = [], threading.Thread.start

        def interrupted(thread):
            start(thread)
            thread.join()
            raise RuntimeError("DataLoader worker is killed")

        threading.Thread.start = interrupted
        with pytest.raises(RuntimeError, match="worker is killed"):
            Task(lambda: done.append(1), "distckpt-save")
        return done

    assert run_alone(main) == [1]


def test_work_is_done_at_once_if_no_thread_can_be_started():
    def main():
        threading.stack_size(1 << 60)
        return Task(threading.current_thread, "distckpt-save").result() is threading.current_thread()

    assert run_alone(main)
