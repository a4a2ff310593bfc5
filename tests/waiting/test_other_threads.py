"""Looking at what other threads do, or hold, neither stops nor breaks them."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from distckpt import CheckpointManager
from distckpt.process.activity import Activity
from tests.support.ranks import run_alone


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
