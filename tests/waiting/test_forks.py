"""Data loader workers that are forked in the middle of a save or a load."""

import gc
import os
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

import distckpt
from distckpt import CheckpointManager
from tests.core.helpers import Hooked
from tests.support.ranks import run_alone
from tests.support.stores import intercept, path_of
from tests.unattended.support import eventually


def files_of(pid, directory):
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            found.append(os.readlink(link))
    return [Path(path).name for path in found if path.startswith(str(directory))]


@pytest.mark.parametrize(
    ("call", "folder"), [("write", "weights"), ("write", "manifest"), ("preadv", "weights")]
)
def test_a_worker_keeps_the_programs_files_and_none_of_a_checkpoint(tmp_path, call, folder):
    def job():
        reached, forked = threading.Event(), threading.Event()

        def hold(real, descriptor, *args):
            if {"weights": "/weights/", "manifest": ".distckpt-tmp"}[folder] in path_of(descriptor):
                reached.set()
                forked.wait()
            return real(descriptor, *args)

        with CheckpointManager(tmp_path, {"weights": torch.ones(9)}) as manager, open(tmp_path / "log", "w"):
            intercept(pytest.MonkeyPatch(), call, tmp_path, hold)
            (thread := threading.Thread(target=lambda: (manager.save(1), manager.resume()))).start()
            reached.wait()
            batches = iter(DataLoader(range(9), num_workers=1))
            next(batches)
            forked.set()
            thread.join()
            eventually(lambda: files_of(batches._workers[0].pid, tmp_path) == ["log"])
            return manager.resume()

    assert run_alone(job) == 1


@pytest.mark.parametrize("enabled", [True, False])
def test_a_worker_gets_the_collector_as_the_program_had_it(tmp_path, enabled):
    def job():
        seen, item = [], Hooked()
        loader = DataLoader(range(1), num_workers=1, collate_fn=lambda _: gc.isenabled())
        item.load_state_dict = lambda _: seen.extend(loader)
        (gc.enable if enabled else gc.disable)()
        with CheckpointManager(tmp_path, {"item": item}) as manager:
            manager.save(1)
            manager.resume()
        return seen

    assert run_alone(job) == [enabled]


def test_a_worker_keeps_a_file_that_is_only_named_like_one_that_is_being_read(tmp_path):
    for name in ("weights", "data"):
        (tmp_path / name).mkdir()
        save_file(torch.nn.Linear(2, 2).state_dict(), tmp_path / name / "model.safetensors")
    (tmp_path / "link").symlink_to("weights")

    def job():
        reached, forked = threading.Event(), threading.Event()

        def hold(real, *args):
            reached.set()
            forked.wait()
            return real(*args)

        intercept(pytest.MonkeyPatch(), "preadv", tmp_path, hold)
        source, state = tmp_path / "link" / "model.safetensors", {"model": torch.nn.Linear(2, 2)}
        with open(tmp_path / "data" / "model.safetensors"):
            (thread := threading.Thread(target=distckpt.load, args=(source, state))).start()
            reached.wait()
            batches = iter(DataLoader(range(9), num_workers=1))
            next(batches)
            forked.set()
            thread.join()
            eventually(lambda: not files_of(batches._workers[0].pid, tmp_path / "weights"))
            return files_of(batches._workers[0].pid, tmp_path / "data")

    assert run_alone(job) == ["model.safetensors"]
