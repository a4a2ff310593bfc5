import os

import pytest

from distckpt.storage import retry


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 1e-5)


@pytest.fixture(autouse=True)
def idle_fsync(monkeypatch):
    """The calls are still made, and watched, but thousands of saves need not wait for the disk."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def root(tmp_path):
    return tmp_path.resolve() / "run"
