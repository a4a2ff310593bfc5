"""A background save shortens Python's switch interval, and the program gets its own back."""

import errno
import os
import sys
import threading

import pytest
import torch

from distckpt import CheckpointManager, StorageError
from tests.core.test_coordination import on_data_writes

OWN = 0.004321


@pytest.fixture(autouse=True)
def own():
    before = sys.getswitchinterval()
    sys.setswitchinterval(OWN)
    yield sys.getswitchinterval()
    sys.setswitchinterval(before)


class HeldSave:
    """A background save that waits in its first write."""

    def __init__(self, monkeypatch, root, error=None):
        writing, self._gate = threading.Event(), threading.Event()

        def hold():
            writing.set()
            self._gate.wait()
            if error:
                raise error

        on_data_writes(monkeypatch, root, hold)
        self._manager = CheckpointManager(root, {"weight": torch.ones(2)}, async_save=True)
        self._manager.save(1)
        writing.wait()

    def finish(self):
        self._gate.set()
        self._manager.close()


def test_the_interval_is_short_until_the_last_save_has_ended_or_failed(tmp_path, monkeypatch, own):
    good = HeldSave(monkeypatch, tmp_path / "a")
    bad = HeldSave(monkeypatch, tmp_path / "b", OSError(errno.ENOSPC, "No space left on device"))
    good.finish()
    between = sys.getswitchinterval()
    with pytest.raises(StorageError):
        bad.finish()
    assert between < 1e-4 and sys.getswitchinterval() == own


def test_an_interval_that_the_program_sets_stays(tmp_path, monkeypatch):
    save = HeldSave(monkeypatch, tmp_path / "a")
    sys.setswitchinterval(1e-5)
    chosen = sys.getswitchinterval()
    save.finish()
    save = HeldSave(monkeypatch, tmp_path / "b")
    during = sys.getswitchinterval()
    save.finish()
    assert during == sys.getswitchinterval() == chosen


def test_a_child_that_is_forked_during_a_save_has_the_programs_interval(tmp_path, monkeypatch, own):
    save = HeldSave(monkeypatch, tmp_path)
    if (child := os.fork()) == 0:
        os._exit(sys.getswitchinterval() != own)
    save.finish()
    assert os.waitpid(child, 0)[1] == 0
