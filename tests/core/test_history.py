"""What the world does around a job: folders moved away, purges, reruns, and a second manager."""

import errno
import json
import os
import queue
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch

import distckpt
from distckpt import (
    CheckpointError,
    CheckpointManager,
    CorruptCheckpointError,
    StepConflictError,
    StorageError,
    UnsupportedValueError,
)
from distckpt.cli import main
from distckpt.format import stored, writer
from distckpt.run.commit import Draft
from distckpt.storage import retry
from distckpt.storage.local import LocalStorage
from tests.core.helpers import Hooked, names, raiser, steps
from tests.faults.operations import CHANGES, READS, in_a_fork, watching
from tests.support.models import build, train
from tests.support.ranks import run_ranks
from tests.support.stores import intercept, refusal
from tests.unattended.support import Gate, Run, steps_in


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 1e-5)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def root(tmp_path):
    return tmp_path.resolve() / "run"


def fill(root, numbers, **options):
    with Run(root, **options) as run:
        run.resume()
        for step in numbers:
            run.save(step)


def resumed(root, **options):
    with Run(root, **options) as run:
        return run.resume(), run.value


def move_all(source, target):
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        path.rename(target / path.name)


def purge(directory):
    for path in list(directory.rglob("*")):
        if path.is_file():
            path.unlink()


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("first", [10, 11])
def test_commits_made_while_the_earlier_ones_are_away_still_follow_them(root, tmp_path, restart, first):
    fill(root, range(1, 11 if restart else 1), keep_last=2)
    with Run(root, keep_last=2) as run:
        for step in range(run.resume() + 1, 11):
            run.save(step)
        move_all(root, tmp_path / "away")
        for step in range(first, first + 2):
            run.save(step, value=-step)
    move_all(tmp_path / "away", root)
    assert resumed(root) == (first + 1, -first - 1)
    fill(root, [20], keep_last=2)
    assert steps_in(root) == [first + 1, 20]


def test_a_rollback_is_not_forgotten_while_its_record_is_away(root, tmp_path):
    fill(root, [1, 2, 3])
    with Run(root) as run:
        run.load(1)
        run.save(4)
        move_all(root, tmp_path / "away")
        run.save(5)
    shutil.rmtree(tmp_path / "away/step-00000004")
    move_all(tmp_path / "away", root)
    assert steps_in(root) == [1, 5]


def test_a_save_follows_checkpoints_that_were_behind_broken_links(root, tmp_path, caplog):
    fill(root, [1, 2, 3, 4])
    (archive := tmp_path / "archive").mkdir()
    for name in names(root)[1:]:
        (root / name).rename(archive / name)
        (root / name).symlink_to(archive / name)
    archive.rename(tmp_path / "unmounted")
    fill(root, [50])
    assert "step-00000004 is a link that leads nowhere" in caplog.text
    (tmp_path / "unmounted").rename(archive)
    assert resumed(root) == (50, 50)


@pytest.mark.parametrize("silent_for", [0, 10**6], ids=["a fresh marker", "an expired one"])
def test_a_killed_save_passes_on_that_checkpoints_were_out_of_sight(root, tmp_path, silent_for):
    def save_and_die():
        with Run(root) as run:
            run.resume()
            Draft.check = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            run.save(40)

    fill(root, [1, 2, 3, 4])
    (archive := tmp_path / "archive").mkdir()
    for name in names(root)[1:]:
        (root / name).rename(archive / name)
        (root / name).mkdir()
    assert in_a_fork(save_and_die) == -signal.SIGKILL
    assert names(root) == ["step-00000001", "step-00000040"]
    (marker,) = root.glob("*/in-progress-*")
    writer = json.loads(marker.read_text())
    marker.write_text(json.dumps(writer | {"updated": writer["updated"] - silent_for}))
    fill(root, [50])
    shutil.copytree(archive, root, dirs_exist_ok=True)
    assert resumed(root) == (50, 50)


@pytest.mark.parametrize("gone", [["step-00000002"], ["step-00000001", "step-00000002"]])
def test_a_manager_says_when_what_it_saw_has_gone(root, caplog, gone):
    with Run(root) as run:
        run.save(1)
        run.save(2)
        for name in gone:
            shutil.rmtree(root / name)
        assert run.resume() == 2 - len(gone)
    assert f"Step 2 was at {root}/step-00000002, and has gone" in caplog.text


def break_link(path):
    shutil.rmtree(path)
    path.symlink_to("elsewhere")


def break_inner_links(path):
    for file in [each for each in path.rglob("*") if each.is_file()]:
        file.unlink()
        file.symlink_to("elsewhere")


def make_file(path):
    shutil.rmtree(path)
    path.write_text("../archive")


@pytest.mark.parametrize("harm", [purge, break_link, break_inner_links, make_file])
def test_what_no_crash_leaves_is_damage(root, caplog, harm):
    fill(root, [1, 2, 3])
    harm(root / "step-00000003")
    assert resumed(root) == (2, 2)
    assert "passing over step 3, which is damaged" in caplog.text
    with pytest.raises(CorruptCheckpointError, match="step 3 is damaged"):
        distckpt.read(root)
    fill(root, [3])
    assert resumed(root) == (3, 3)
    assert len(names(root)) == 3 + (harm is make_file)


@pytest.mark.parametrize("harm", [purge, break_link, break_inner_links])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_run_whose_files_are_all_gone_does_not_start_again(root, tmp_path, harm, mirrored):
    options = {"mirror": tmp_path / "mirror"} if mirrored else {}
    fill(root, [1, 2], **options)
    for path in list(options.get("mirror", root).iterdir()):
        harm(path)
    if mirrored:
        shutil.rmtree(root)
    with pytest.raises(CorruptCheckpointError, match="none that can be resumed"):
        resumed(root, **options)


@pytest.mark.parametrize(("empty", "step"), [([1], 2), ([2], 1), ([1, 2], 0)])
def test_an_empty_directory_is_mentioned_if_it_is_later(root, caplog, empty, step):
    fill(root, [1, 2])
    for number in empty:
        shutil.rmtree(path := root / f"step-{number:08d}")
        path.mkdir()
    assert resumed(root)[0] == step
    assert ("Nothing is left in" in caplog.text and "step-00000002" in caplog.text) == (2 in empty)


@pytest.mark.parametrize("hidden", [".nfs000000000123abcd00000001", ".fuse_hidden0000000200000001"])
@pytest.mark.parametrize("held", ["weights", "manifest.json"])
def test_a_file_that_a_reader_holds_open_is_no_damage_and_goes_later(root, monkeypatch, caplog, hidden, held):
    def unlink(real, path):
        if Path(path).name == hidden:
            refusal(errno.EBUSY)(real)
        os.rename(path, Path(path).with_name(hidden)) if held in Path(path).parts else real(path)

    with Run(root, keep_last=1) as run:
        run.save(1)
        with monkeypatch.context() as patch:
            intercept(patch, "unlink", root / "step-00000001", unlink)
            for step in (2, 3, 4):
                run.save(step)
        (leftover,) = root.rglob(hidden)
        assert main(["verify", str(root), "--step=latest"]) == 0 and resumed(root) == (4, 4)
        leftover.unlink()  # the reader closes it
        assert resumed(root) == (4, 4)
        run.save(5)
    assert names(root) == ["step-00000005"] and not caplog.text


def test_a_held_file_with_no_marker_beside_it_is_swept(root):
    fill(root, [1])
    (root / "step-00000002/model").mkdir(parents=True)
    (root / "step-00000002/model/.nfs0000000000000001").write_bytes(b"data")
    assert distckpt.read(root)["weights"][0] == 1
    fill(root, [3])
    assert names(root) == ["step-00000001", "step-00000003"]


@pytest.mark.parametrize("keep_last", [None, 1])
@pytest.mark.parametrize("refused", [["unlink", "rmdir"], ["rmdir"]], ids=["no deletes", "names linger"])
def test_what_cannot_be_deleted_does_not_make_each_save_dearer(root, monkeypatch, refused, keep_last):
    def linger(real, path):
        if not Path(path).name.startswith("step-"):
            real(path)

    counts = []
    with Run(root, keep_last=keep_last) as run:
        with monkeypatch.context() as patch:
            for name in refused:
                intercept(patch, name, root, refusal(errno.EACCES) if "unlink" in refused else linger)
            for step in range(1, 21):
                with watching(root, [*CHANGES, *READS], lambda *_: counts.append(step)):  # noqa: B023
                    run.save(step)
        assert counts.count(20) <= counts.count(8) + 2
        run.save(21)
    assert len(names(root)) == (keep_last or 21)
    assert not [*root.rglob("in-progress-*"), *root.rglob("deleting-*")]


def job(root, total, **options):
    with Run(root, metric="loss", save_every=100, **options) as run:
        for step in range(run.resume() + 100, total + 1, 100):
            run.step(step, {"loss": 1 / step})
        run.manager.save(total)
        return run


def test_a_finished_job_that_is_run_again_keeps_its_best(root):
    for _ in range(3):
        best = job(root, 200, keep_best=1).best()
        assert (best.step, best.metrics) == (200, {"loss": 1 / 200})


def test_other_weights_inherit_no_metrics(root):
    job(root, 200)
    with Run(root) as run:
        assert run.save(run.resume(), value=7).metrics == {}


@pytest.mark.parametrize("changed", [False, True])
def test_metrics_are_inherited_across_a_change_of_layout(root, changed):
    def first(_):
        train(state := build("fsdp2"))
        with CheckpointManager(root, state) as manager:
            manager.save(1, {"loss": 0.5})

    run_ranks(2, first)
    with CheckpointManager(root, state := build(), on_resize="reset") as manager:
        manager.resume()
        list(state["model"].parameters())[-1].data.view(-1)[-1] += changed
        assert manager.save(1).metrics == ({} if changed else {"loss": 0.5})


@pytest.mark.parametrize("async_save", [False, True])
def test_a_rerun_with_a_smaller_total_leaves_every_step_what_it_was(root, caplog, async_save):
    job(root, 200)
    before = sorted(root.rglob("step-*/*"))
    for _ in range(2):
        with Run(root, async_save=async_save) as run:
            run.resume()
            run.manager.save(100)
            assert run.wait().step == 200 and steps(run.checkpoints()) == [100, 200]
    assert "step 100 was not saved again: the state is still that of step 200" in caplog.text
    assert sorted(root.rglob("step-*/*")) == before and len(names(root)) == 2
    with Run(root) as run:
        assert (run.resume(), run.value) == (200, 200)
        assert (run.load(100).metrics, run.value) == ({"loss": 0.01}, 100)


@pytest.mark.parametrize("change", [None, "optimizer", "value", "one rank's value", "metrics"])
def test_a_save_below_the_resumed_step_commits_if_anything_in_it_is_new(root, change):
    def rank_main(rank):
        state = build("fsdp2") | {"phase": {"all": 1}, "own": distckpt.PerRank(own := {"rank": rank})}
        with CheckpointManager(root, state) as manager:
            for step in (1, 2):
                train(state)
                manager.save(step)
            manager.resume()
            state["optimizer"].param_groups[0]["lr"] *= 1 + (change == "optimizer")
            state["phase"]["all"] += change == "value"
            own["rank"] += rank * (change == "one rank's value")
            return manager.save(1, {"loss": 1} if change == "metrics" else None).step, manager.resume()

    assert run_ranks(2, rank_main) == [(1, 1) if change else (2, 2)] * 2


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_save_below_the_resumed_step_loses_nothing(root, tmp_path, caplog, mirrored):
    options = {"mirror": tmp_path / "mirror"} if mirrored else {}
    job(root, 200, keep_last=2, **options)
    with Run(root, keep_last=1, **options) as run:
        run.resume()
        run.save(100, value=7)
    job(root, 100, keep_last=1, **options)
    assert "step 100 was saved after step 200 was loaded" in caplog.text
    assert "resume() takes step 100. It was saved after step 200" in caplog.text
    assert main(["prune", str(root)]) == 0
    for place in (root, *options.values()):
        assert [distckpt.read(place / f"step-00000{n}")["weights"][0] for n in ("100", "200.1")] == [100, 200]
    with Run(root, **options) as run:
        run.load(200)
        run.save(300)
        assert steps(run.checkpoints()) == [100, 200, 300] and run.load(100).metrics == {"loss": 0.01}


@pytest.mark.parametrize("async_save", [False, True])
def test_a_rollback_by_another_manager_warns_there_and_is_told_truly_here(root, caplog, async_save):
    with Run(root, keep_last=3, async_save=async_save) as trainer:
        for step in (1, 2, 3):
            trainer.save(step)
        trainer.wait()
        with Run(root) as evaluator:
            evaluator.load(1, only=["weights"])
            evaluator.save(1, val=0.1)
        assert "That is a rollback, and supersedes steps 2, 3" in caplog.text
        with pytest.raises(StepConflictError, match=r"(?s)supersedes steps 2, 3.*step 1 is intact") as caught:
            trainer.save(4)
            trainer.wait()
    assert resumed(root) == (1, 1) and "A rollback has superseded steps 2, 3" in caplog.text
    assert f"distckpt.load('{root}/step-00000003', state)" in str(caught.value)
    assert distckpt.load(root / "step-00000003", {"weights": torch.zeros(64)}).step == 3


@pytest.mark.parametrize(
    ("fails_in", "async_save"), [("state", False), ("storage", False), ("storage", True)]
)
@pytest.mark.parametrize("harm", [purge, shutil.rmtree])
def test_a_failed_save_calls_no_lost_checkpoint_intact(root, monkeypatch, harm, fails_in, async_save):
    with Run(root, {"hooked": (hooked := Hooked())}, async_save=async_save) as run:
        run.save(1)
        run.save(2)
        run.wait()
        harm(root / "step-00000002")
        if fails_in == "state":
            hooked.hook = raiser(KeyError())
        else:
            monkeypatch.setattr(LocalStorage, "publish", raiser(StorageError("it is away.")))
        with pytest.raises(CheckpointError, match="Step 3 was not saved; step 1 is intact"):
            run.save(3)
            run.wait()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: torch.ones([1] * 65), "'d/v' has more than 64 dimensions"),
        (lambda: torch.empty(0, 2**60), "'d/v' has the shape"),
        (lambda: {"k" * 6000: torch.ones(2)}, "Use a shorter one"),
    ],
)
def test_what_a_load_would_refuse_is_not_committed(root, monkeypatch, value, message):
    monkeypatch.setattr(writer, "LARGEST_HEADER", 10_000)
    with CheckpointManager(root, {"d": (values := {"v": 0})}, keep_last=1) as manager:
        manager.save(1)
        values["v"] = value()
        with pytest.raises(UnsupportedValueError, match=f"(?s){message}.*step 1 is intact"):
            manager.save(2)
    assert names(root) == ["step-00000001"] and distckpt.read(root)["d"] == {"v": 0}


def test_long_keys_are_spread_over_files_whose_headers_can_be_read(root, monkeypatch):
    for module in (writer, stored):
        monkeypatch.setattr(module, "LARGEST_HEADER", module.LARGEST_HEADER // 1000)
    monkeypatch.setattr(writer, "FILE_NAME_CHARACTERS", writer.FILE_NAME_CHARACTERS // 1000)
    values = {f"{number} " + "\x01" * 500: torch.tensor(number) for number in range(100)}
    with CheckpointManager(root, {"d": values}) as manager:
        manager.save(1)
    assert distckpt.read(root)["d"] == values


def test_an_item_may_be_named_like_a_step(root):
    with CheckpointManager(root, {"step-00000007": torch.ones(2)}) as manager:
        assert distckpt.read(manager.save(1).path)["step-00000007"].tolist() == [1, 1]


@pytest.mark.parametrize("every", [5, 10])
def test_milestones_and_the_best_reach_a_slow_mirror_while_the_job_runs(root, tmp_path, monkeypatch, every):
    """A copy takes as long as three saves."""
    copies, ended, mirror = queue.Queue(), threading.Event(), tmp_path / "mirror"

    def hold(real, path, *args):
        if Path(path).name.startswith("step-") and not ended.is_set():
            copies.put(go := threading.Event())
            go.wait(60)
        real(path, *args)

    intercept(monkeypatch, "mkdir", mirror, hold)
    with Run(root, mirror=mirror, keep_last=1, keep_best=1, keep_every=every, metric="loss") as run:
        for step in range(1, 62):
            run.save(step, loss=0.1 if step == 7 else 1)
            if step % 3 == 1:
                copy = copies.get(timeout=60)
            elif step % 3 == 0:
                copy.set()
        arrived = steps_in(mirror)
        ended.set()
        copy.set()
    assert {7, *range(every, 46, every)} <= set(arrived) and arrived[-1] >= 46


def test_a_checkpoint_that_was_away_when_its_turn_came_is_mirrored_once_it_is_back(
    root, tmp_path, monkeypatch
):
    gate = Gate(monkeypatch, mirror := tmp_path / "mirror")
    with Run(root, mirror=mirror) as run:
        run.save(1)
        assert gate.reached.wait(60)
        move_all(root, tmp_path / "away")
        gate.opened.set()
        with pytest.raises(StorageError, match="step-00000001 has been removed"):
            run.wait()
        move_all(tmp_path / "away", root)
    assert steps_in(mirror) == [1]
