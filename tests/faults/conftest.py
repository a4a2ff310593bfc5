import os

import pytest

from tests.support.retries import hurry_retries


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    hurry_retries(monkeypatch)


@pytest.fixture(autouse=True)
def idle_fsync(monkeypatch):
    """The calls are still made, and watched, but thousands of saves need not wait for the disk."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def root(tmp_path):
    return tmp_path.resolve() / "run"
