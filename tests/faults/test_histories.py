import pytest

from distckpt.run import retention
from tests.faults.histories.driver import soak


def test_runs_lose_nothing_to_kills_purges_and_lost_storage(tmp_path):
    counts = soak(tmp_path.resolve(), kills=40, seed=4)
    assert counts["kills"] == 40 and counts["commits"] > 40 and counts["resumes checked"] > 20


def test_the_soak_notices_when_no_healthy_checkpoint_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "newest_healthy", lambda _: None)
    with pytest.raises(AssertionError, match=r"has lost|were slimmed"):
        soak(tmp_path.resolve(), kills=300, seed=0)
