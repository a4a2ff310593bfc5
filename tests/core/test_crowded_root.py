"""In a root with many checkpoints, a save does no more work and misses nothing."""

import math
import os
import shutil
import sys
import time
from dataclasses import replace
from datetime import datetime, timezone

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distckpt
from distckpt import StepConflictError
from distckpt.format.manifest import Manifest
from distckpt.run import history
from distckpt.run.amendments import Amendments
from distckpt.run.catalog import Condition, Entry
from distckpt.run.history import Timeline
from distckpt.run.retention import Retention
from distckpt.storage import local, open_directory, posix
from tests.core.helpers import names, steps
from tests.support.crowds import fill
from tests.support.stores import intercept
from tests.unattended.support import Run, eventually

RULES = {"keep_last": 1, "keep_best": 1, "keep_every": 100, "metric": "loss"}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "CROWDED", 1)
    return tmp_path / "run"


def test_a_save_runs_no_more_lines_in_a_larger_root(tmp_path):
    def lines(count):
        fill(root := tmp_path / str(count), range(100, 100 * count + 1, 100))
        seen = []

        def note(frame, *_):
            seen.append(None)
            return note if "/distckpt/run/" in frame.f_code.co_filename else seen.pop()

        with Run(root, **RULES) as run:
            for step in range(100 * count + 1, 100 * count + 5):
                seen.clear()
                sys.settrace(note)
                run.save(step, loss=1 / step)
                sys.settrace(None)
            assert steps(run.checkpoints()) == [*range(100, step, 100), step]
        return len(seen)

    assert lines(128 + 300) < lines(44) + 100  # one pass over the entries would add hundreds


def test_what_others_do_between_two_saves_is_noticed(root):
    fill(root, [100, 200])
    with Run(root, **RULES) as run:
        distckpt.pin(run.save(201, loss=1))
        distckpt.add_metrics(run.save(202, loss=1), {"loss": 0})
        run.save(203, loss=1)
        watcher = distckpt.watch(root, metric="score")
        run.save(204, loss=1)
        assert steps(run.checkpoints()) == [100, 200, 201, 202, 203, 204] and run.best().step == 202
        watcher.close()
        shutil.rmtree(root / "step-00000100")
        run.save(205, loss=1)
        assert steps(run.checkpoints()) == [200, 201, 202, 205]
        with Run(root) as other:
            other.resume()
            other.save(150)
        with pytest.raises(StepConflictError, match="another job has saved step 150"):
            run.save(206)
    assert "step-00000205" in names(root)


def once_cached(storage, monkeypatch):
    """List until a listing reads nothing."""
    if posix.mount_of(storage.url())[1] not in local._OWN_DISKS:
        pytest.skip("the temporary directory is not on a local disk")
    scans = []
    intercept(monkeypatch, "scandir", storage.url(), lambda real, path: scans.append(path) or real(path))
    eventually(lambda: (scans.clear(), storage.listing(), not scans)[-1])


def test_a_listing_shows_every_change_at_once(root, tmp_path, monkeypatch):
    (root / "first").mkdir(parents=True)
    (root / "link").symlink_to(target := tmp_path / "target")
    once_cached(storage := open_directory(root), monkeypatch)
    assert storage.listing() == (["first"], ["link"])
    target.mkdir()
    assert storage.listing() == (["first", "link"], [])
    for number in range(300):  # many fall into one tick of the clock
        (root / str(number)).touch()
        assert storage.listing().files == [str(number)]
        (root / str(number)).unlink()
    once_cached(storage, monkeypatch)
    root.rename(tmp_path / "away")
    assert storage.listing() == ([], [])


@pytest.mark.parametrize("doubt", ["nfs4", "fuse.rclone", "the same tick", "whole seconds"])
def test_a_directorys_times_are_not_trusted_where_they_may_stand_still(root, monkeypatch, doubt):
    (root / "first").mkdir(parents=True)
    changed = 10**18 + (doubt != "whole seconds")
    frozen = os.stat_result(os.stat(root), {"st_ctime_ns": changed})
    monkeypatch.setattr(posix, "status", lambda _: frozen)
    monkeypatch.setattr(posix, "mount_of", lambda _: ("/", "ext4" if " " in doubt else doubt))
    monkeypatch.setattr(time, "clock_gettime_ns", lambda _: changed + (doubt != "the same tick"))
    storage = open_directory(root)
    for number in range(3):
        (root / str(number)).touch()
        assert len(storage.listing().files) == number + 1


MANIFEST = Manifest(
    save_id="",
    step=0,
    sequence=0,
    superseded=[],
    passed_over=[],
    created=datetime.now(timezone.utc),
    format="full",
    world_size=1,
    metrics={},
    retention=Retention(),
    files=[],
)


@st.composite
def entries(draw):
    step, sequence = draw(st.integers(0, 5)), draw(st.integers(1, 8))
    manifest = msgspec.structs.replace(
        MANIFEST,
        save_id=draw(st.sampled_from("ab")),
        step=step,
        sequence=sequence,
        superseded=draw(st.sampled_from([[], [], [], [(2, 3)]])),
        spared=draw(st.sampled_from([[], [], [], ["a"]])),
        metrics=draw(st.sampled_from([{}, {"loss": 1}, {"loss": 2}, {"loss": "nan"}])),
        slim=draw(st.sampled_from([None, None, ["model"]])),
    )
    entry = Entry(None, "", step, Condition.COMMITTED, manifest)
    incomplete = replace(entry, condition=Condition.INCOMPLETE, manifest=None)
    pinned = replace(entry, amendments=Amendments(pinned=True))
    return draw(st.sampled_from([entry, entry, entry, pinned, entry.damaged("?"), incomplete]))


EDITS = st.tuples(st.integers(0, 9), st.integers(0, 1), st.lists(entries(), max_size=2))


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(EDITS, st.sampled_from([[], [], [(5, 5)]]), st.sampled_from([math.inf, 4])), min_size=8
    )
)
def test_an_updated_timeline_is_the_one_that_would_be_built_anew(edits):
    rules = Retention(keep_last=1, keep_best=2, keep_every=3, metric="loss")

    def facts(each):
        lists = each.entries, each.unsound, each.loadable, each.live, [each.at(step) for step in range(6)]
        return lists, each.lineage, each.spared, each.newest_sequence, each.expired(rules)

    timeline, now = Timeline([]), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "_FEW_CHANGES", 3)
        for (at, count, new), lineage, held_from in edits:
            before, was = timeline, facts(Timeline(now, timeline._given, timeline.held_from))
            now[at : at + count] = new
            timeline = timeline.updated(now, lineage, held_from)
            assert facts(timeline) == facts(Timeline(now, lineage, held_from)) and facts(before) == was
            assert timeline.unkept(rules) == rules.expired(timeline.live)
            assert timeline.best(rules, 9) == rules.ranked(timeline.live)
            assert set(timeline.since(before)) == set(new)
