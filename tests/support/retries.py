"""Retries without the waiting."""

import math
import time

from distckpt.storage import retry


def hurry_retries(monkeypatch):
    """Waits count in full against the timeout, but take a moment, so a lasting fault fails quickly."""
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.0005)
    monkeypatch.setattr(retry, "LONGEST_WAIT", math.inf)
    monkeypatch.setattr(retry, "sleep", lambda seconds: time.sleep(min(seconds / 16, 0.005)))
