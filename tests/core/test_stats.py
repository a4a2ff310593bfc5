"""Numbers for a logger, and progress for a person."""

import io
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from distckpt import CheckpointManager
from distckpt.process import terminal
from tests.core.test_coordination import large_state, on_data_writes
from tests.support.ranks import run_ranks
from tests.support.stores import intercept


def numbers(manager):
    assert all(type(value) is float for value in manager.stats().values())
    return {key.removeprefix("checkpoint/"): value for key, value in manager.stats().items()}


def test_every_rank_has_the_last_saves_and_loads_numbers(tmp_path):
    def rank_main(rank):
        with CheckpointManager(tmp_path, large_state(rank), format="sharded") as manager:
            assert (manager.resume(), numbers(manager)) == (0, {})
            saved = manager.save(1)
            assert numbers(manager)["bytes_written"] == saved.size_bytes
            manager.resume()
        return sorted(key for key, value in numbers(manager).items() if value > 0)

    assert run_ranks(2, rank_main) == [["bytes_written", "load_seconds", "pause_seconds", "save_seconds"]] * 2


def test_an_async_save_counts_once_it_has_committed_and_reused_bytes_do_not(tmp_path, monkeypatch):
    gate = threading.Event()
    on_data_writes(monkeypatch, tmp_path, gate.wait)
    state = {"model": nn.Linear(500, 500).requires_grad_(False)}
    with CheckpointManager(tmp_path, state, async_save=True, reuse_unchanged=True) as manager:
        manager.save(1)
        assert list(numbers(manager)) == ["pause_seconds"]
        gate.set()
        while "save_seconds" not in numbers(manager):  # with no call that waits for it
            time.sleep(0.01)
        assert numbers(manager)["bytes_written"] > 1e6
        manager.save(2)
        files = [path.stat() for path in Path(manager.wait().path).rglob("*") if path.is_file()]
        assert (
            numbers(manager)["bytes_written"]
            == sum(each.st_size for each in files if each.st_nlink == 1)
            < 1e5
        )


def test_the_mirrors_lag_is_in_steps(tmp_path, monkeypatch):
    gate = threading.Event()
    with CheckpointManager(tmp_path / "run", {"x": torch.ones(3)}, mirror=tmp_path / "mirror") as manager:
        manager.save(10)
        manager.wait()
        assert numbers(manager)["mirror_lag_steps"] == 0
        on_data_writes(monkeypatch, tmp_path / "mirror", gate.wait)
        manager.save(30)
        assert numbers(manager)["mirror_lag_steps"] == 20
        gate.set()
    assert numbers(manager)["mirror_lag_steps"] == 0


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_on_rank_zeros_terminal_and_nowhere_else(tmp_path, monkeypatch, is_terminal):
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 0.1)

    def rank_main(rank):
        sys.stderr = screen = io.StringIO()
        screen.isatty = lambda: is_terminal
        with CheckpointManager(tmp_path, large_state(rank, 8), format="sharded") as manager:
            for name in ("write", "preadv"):
                intercept(monkeypatch, name, tmp_path, lambda real, *args: time.sleep(0.08) or real(*args))
            manager.save(7)
            manager.resume()
        return screen.getvalue().split("\r\x1b[K")

    shown, other = run_ranks(2, rank_main)
    assert other == [""] and shown[-1] == ""
    activities = {line.partition(":")[0] for line in shown if "% of 8." in line}
    assert activities == ({"saving step 7", "loading"} if is_terminal else set())
    assert is_terminal or shown == [""]
