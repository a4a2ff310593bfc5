import pytest

from distckpt.run import retention
from distckpt.run.history import History
from tests.faults.histories.driver import soak


def test_runs_lose_nothing_to_kills_purges_and_lost_storage(tmp_path):
    counts = soak(tmp_path.resolve(), kills=40, seed=4)
    assert counts["kills"] == 40 and counts["commits"] > 40 and counts["resumes checked"] > 20


def forget_what_was_seen(patch):
    patch.setattr(
        History,
        "newest_sequence",
        property(lambda self: self.local().newest_sequence, lambda *_: None),
        False,
    )


def keep_no_healthy_checkpoint(patch):
    patch.setattr(retention, "newest_healthy", lambda _: None)


@pytest.mark.parametrize(("fault", "seed"), [(forget_what_was_seen, 0), (keep_no_healthy_checkpoint, 0)])
def test_the_soak_notices_a_fault(tmp_path, monkeypatch, fault, seed):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=r"has lost|resumed version"):
        soak(tmp_path.resolve(), kills=300, seed=seed)
