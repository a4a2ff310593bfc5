"""Reading a torch file neither depends on the program's list of safe globals nor changes it."""

import argparse
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from distckpt.format.foreign.pickles import load_torch
from tests.support.ranks import run_alone


def saved():
    torch.save({"arguments": argparse.Namespace(rate=0.5), "array": np.arange(3)}, file := io.BytesIO())
    return file.getvalue()


def read(file):
    found = load_torch(file, "run.pt", allow_pickle=False)
    return found["arguments"].rate, found["array"].tolist()


def test_the_programs_own_entries_stay():
    def main():
        reconstruct = np.arange(3).__reduce__()[0]
        torch.serialization.add_safe_globals([argparse.Namespace, np.ndarray, np.dtype, reconstruct])
        before = set(torch.serialization.get_safe_globals())
        return read(io.BytesIO(saved())), set(torch.serialization.get_safe_globals()) ^ before

    assert run_alone(main) == ((0.5, [0, 1, 2]), set())


def test_a_read_in_another_thread_is_not_failed_by_one_that_ends_nor_inherited_by_a_fork():
    begun, other_ended = threading.Event(), threading.Event()

    class Slow(io.BytesIO):
        def read(self, *size):
            begun.set()
            other_ended.wait()
            return super().read(*size)

    before = set(torch.serialization.get_safe_globals())
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(read, Slow(saved()))
        begun.wait()
        try:
            assert run_alone(lambda: set(torch.serialization.get_safe_globals()) == before)
            assert read(io.BytesIO(saved())) == (0.5, [0, 1, 2])
        finally:
            other_ended.set()
        assert slow.result() == (0.5, [0, 1, 2])
    assert set(torch.serialization.get_safe_globals()) == before
