"""Checkpoints that stay only as the best or as milestones, with a fault or a race at every operation."""

import errno
import itertools
import json
import os
import shutil
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch

import distckpt
from distckpt import CheckpointError, CheckpointManager, CorruptCheckpointError, StateMismatchError
from distckpt.cli import main
from distckpt.run import slimming
from tests.faults.job import damaged_in, leftovers
from tests.faults.operations import CHANGES, READS, WRITES, At, failing, in_a_fork, watching
from tests.support.models import build, train, whole
from tests.support.ranks import run_ranks
from tests.support.servers import s3  # noqa: F401
from tests.support.stores import bare_store  # noqa: F401
from tests.unattended.support import Gate, Run, flip_a_byte, steps_in


def job(root, **options):
    options = {"keep_every": 10, "slim_to": ["weights"]} | options
    return Run(root, {"moments": torch.ones(128)}, **options)


def slim_steps(root, options=None):
    every = distckpt.list_checkpoints(root, storage_options=options)
    items = {each.step: distckpt.read(each.path, storage_options=options) for each in every}
    assert all(each["weights"][0] == step for step, each in items.items())
    return [step for step, each in items.items() if list(each) == ["weights"]]


def test_the_best_of_a_sharded_run_keeps_only_the_model_and_is_still_of_use(root, tmp_path):
    def run(rank):
        state = build("fsdp2")
        with CheckpointManager(root, state, keep_best=1, metric="loss", slim_to="model") as manager:
            train(state)
            path, weights = Path(manager.save(1, {"loss": 1}).path), whole(state)["model"]
            files = {file: file.stat().st_mtime_ns for file in path.glob("model/**/*.safetensors")}
            train(state)
            manager.save(2, {"loss": 2})
            assert {file: file.stat().st_mtime_ns for file in path.rglob("*.safetensors")} == files
            with pytest.raises(StateMismatchError, match=r"(?s)optimizer.*slim_to has kept only 'model'"):
                manager.load("best")
            manager.load("best", only=["model"])
            torch.testing.assert_close(whole(state)["model"], weights, rtol=0, atol=0)
            assert manager.best().size_bytes < manager.latest().size_bytes and manager.resume() == 2

    run_ranks(2, run)
    assert json.loads((root / "step-00000001/manifest.json").read_text())["format_version"] == 2
    assert main(["verify", str(root)]) == 0
    assert main(["export", str(root), str(tmp_path / "best.safetensors"), "--step=best"]) == 0


def test_what_resume_may_need_and_what_is_pinned_stay_whole(root):
    with job(root, keep_last=2) as run:
        distckpt.pin(run.save(10))
        for step, loss in ((20, 1), (30, 1), (40, "nan"), (50, "nan"), (60, "nan")):
            run.save(step, loss=float(loss))
    assert slim_steps(root) == [20, 40] and steps_in(root) == [10, 20, 30, 40, 50, 60]


def test_resume_takes_no_slim_checkpoint(root, caplog):
    with job(root) as run:
        distckpt.pin(run.save(10))
        run.save(20)
        flip_a_byte(run.save(30).path)
    with job(root) as run:
        assert run.resume() == 10 and "It passes over step 20" in caplog.text
        shutil.rmtree(root / "step-00000010")
        with pytest.raises(CorruptCheckpointError, match=r"load\(20, only=\['weights'\]\)"):
            run.resume()
        assert (run.load(20, only=["weights"]).step, run.value) == (20, 20)


def test_nothing_is_slimmed_for_a_checkpoint_that_has_lost_its_files(root):
    with job(root, keep_last=2) as run:
        run.save(10)
        shutil.rmtree(Path(run.save(20).path, "moments"))
        run.save(30)
    assert slim_steps(root) == []


def test_a_mirror_on_s3_ends_up_like_the_root(root, s3):  # noqa: F811
    with job(root, mirror=s3.url, storage_options=s3.options) as run:
        for step in (10, 20, 30, 31):
            run.save(step)
    assert slim_steps(root) == slim_steps(s3.url, s3.options) == [10, 20, 30]


def test_a_checkpoint_that_is_slimmed_as_its_copy_begins_still_arrives(root, tmp_path, monkeypatch):
    gate = Gate(monkeypatch, mirror := tmp_path / "mirror")
    with job(root, mirror=mirror) as run:
        run.save(10)
        assert gate.reached.wait(60)
        run.save(11)
        gate.opened.set()
    assert slim_steps(mirror) == [10] and steps_in(mirror) == [10, 11]


def test_storage_that_cannot_replace_a_file_keeps_them_whole_and_warns(bare_store, caplog):  # noqa: F811
    with job(bare_store.url) as run:
        for step in range(10, 90, 10):
            caplog.clear()
            run.save(step)
    assert slim_steps(bare_store.url) == []
    assert caplog.text.count("was not slimmed") == 3  # the last two, and one of the others in turn


@pytest.mark.parametrize("fault", ["kill", "error"])
def test_a_fault_at_any_operation_leaves_it_whole_or_slim_and_the_next_save_finishes(
    root, monkeypatch, fault
):
    def slim_all(*args, real=slimming.slim_all):
        with watching(root, CHANGES if fault == "kill" else (*WRITES, *READS), fuse):
            return real(*args)

    def save(step):
        with job(root) as run:
            run.resume()
            run.save(step)
        return not fuse.fired

    monkeypatch.setattr(slimming, "slim_all", slim_all)
    outcomes = set()
    for number in itertools.count():
        fuse = At(
            number,
            (lambda: os.kill(os.getpid(), signal.SIGKILL)) if fault == "kill" else failing(errno.EFBIG),
        )
        save(10)
        status = in_a_fork(save, 11) if fault == "kill" else not save(11)
        outcomes.add(tuple(slim_steps(root)))
        assert steps_in(root) == [10, 11] and not damaged_in(root)
        fuse = At(-1, None)
        save(12)
        assert slim_steps(root) == [10]
        assert [
            name
            for name in leftovers(root, distckpt.list_checkpoints(root))
            if ".distckpt-amended" not in name
        ] == []
        shutil.rmtree(root)
        if not status:
            break
    assert outcomes == {(), (10,)}


def test_a_pin_of_a_whole_checkpoint_at_any_point_of_its_slimming_keeps_it_whole_or_raises(root, monkeypatch):
    def slim_all(*args, real=slimming.slim_all):
        with watching(root, CHANGES, fuse):
            return real(*args)

    def pin():
        with suppress(CheckpointError):
            distckpt.pin(root / "step-00000010")
            pinned.append(slim_steps(root))

    monkeypatch.setattr(slimming, "slim_all", slim_all)
    outcomes = set()
    for number in itertools.count():
        fuse, pinned = At(number, pin), []
        with job(root) as run:
            run.save(10)
            run.save(11)
        assert pinned in ([], [slim_steps(root)])
        outcomes.add((bool(pinned), *slim_steps(root)))
        shutil.rmtree(root)
        if not fuse.fired:
            break
    assert outcomes == {(True,), (False, 10)}


def test_a_reader_that_slimming_overtakes_at_any_point_sees_no_damage(root):
    outcomes = set()
    for number in itertools.count():
        with job(root) as run:
            path = run.save(10).path
            with watching(root, ["scandir", "open"], fuse := At(number, partial(run.save, 11))):
                state = distckpt.read(path)
        assert state["weights"][0] == 10
        outcomes.add("moments" in state)
        shutil.rmtree(root)
        if not fuse.fired:
            break
    assert outcomes == {True, False}


def test_the_prune_command_slims_and_ls_shows_it(root, capsys):
    with job(root, slim_to=None) as run:
        run.save(10)
        run.save(11)
    assert main(["prune", str(root), "--slim-to=wieghts"]) == 2
    assert main(["prune", str(root), "--slim-to=weights", "--dry-run"]) == 0 and slim_steps(root) == []
    assert main(["prune", str(root), "--slim-to=weights"]) == 0 and slim_steps(root) == [10]
    assert "Slimmed step-00000010 to weights" in capsys.readouterr().out
    assert main(["ls", str(root)]) == 0 and capsys.readouterr().out.splitlines()[1].endswith("slim")


@pytest.mark.parametrize(("slim_to", "kind"), [(["modle"], ValueError), ([], TypeError), (True, TypeError)])
def test_a_bad_slim_to_is_refused(root, slim_to, kind):
    with pytest.raises(kind, match="slim_to"):
        job(root, slim_to=slim_to)


@pytest.mark.parametrize(("other", "kept"), [(1, [3]), (float("nan"), [1, 3])])
def test_a_slim_checkpoint_stays_while_it_is_the_newest_healthy_one(root, other, kept):
    with job(root, keep_every=None, keep_best=1, metric="loss") as run:
        run.save(1, loss=2, other=1)
        run.save(2, loss=3, other=1)
        run.load(1, only=["weights"])
        run.save(3, loss=1, other=other)
    assert steps_in(root) == kept
