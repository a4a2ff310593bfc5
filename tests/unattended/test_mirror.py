"""The mirror, on local directories, which tests can hold up and break at will."""

import errno
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch.distributed as dist

import distckpt
from distckpt import (
    CheckpointPathError,
    CorruptCheckpointError,
    RankTimeoutError,
    StepConflictError,
    StorageError,
)
from distckpt.cli import main
from distckpt.run.mirror import worker as mirror_module
from tests.support.ranks import run_alone, run_ranks, try_ranks
from tests.support.stores import intercept, path_of, refusal
from tests.unattended.support import Gate, Outage, Run, eventually, flip_a_byte, names_in, steps_in


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


def mirrored(root, mirror, *steps, **options):
    """Save each step, and let it arrive."""
    with Run(root, mirror=mirror, **options) as run:
        run.resume()
        for step in steps:
            run.save(step)
            run.wait()


def resumed(root, mirror):
    with Run(root, mirror=mirror) as run:
        return run.resume(), run.value


def contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("options", [{"format": "full"}, {"format": "sharded", "async_save": True}])
def test_the_mirror_ends_up_the_same_as_the_root_byte_for_byte(root, mirror, options):
    def job(rank):
        with Run(root, mirror=mirror, keep_last=2, reuse_unchanged=True, **options) as run:
            for step in range(1, 5):
                run.save(step, value=rank)
        return steps_in(mirror)

    assert run_ranks(2, job) == [[3, 4]] * 2
    assert contents(mirror) == contents(root)


def test_training_outruns_a_slow_mirror_which_skips_to_what_retention_keeps(root, mirror, monkeypatch):
    gate = Gate(monkeypatch, mirror)
    with Run(root, mirror=mirror, keep_last=1, keep_best=1, keep_every=5, metric="loss") as run:
        run.save(1, loss=9)
        assert gate.reached.wait(30)
        for step in range(2, 9):
            run.save(step, loss=abs(step - 3))
        assert steps_in(root) == [1, 3, 5, 8]  # step 1 is being copied
        gate.opened.set()
    assert [int(name[5:]) for name in gate.passed] == [1, 8, 5, 3]
    assert steps_in(root) == steps_in(mirror) == [3, 5, 8]


def test_the_mirror_holds_a_whole_checkpoint_at_every_moment(root, mirror, monkeypatch):
    mirrored(root, mirror, 1)
    seen = []

    def look_after(real, *args, **kwargs):
        real(*args, **kwargs)
        seen.append(int(distckpt.read(mirror)["weights"][0]))

    for name in ("fsync", "replace", "unlink", "rmdir"):
        intercept(monkeypatch, name, mirror, look_after)
    mirrored(root, mirror, 2, keep_last=1)
    assert seen == sorted(seen) and set(seen) == {1, 2}
    assert names_in(mirror) == ["step-00000002"]


def test_replacements_and_rollbacks_reach_the_mirror(root, mirror, tmp_path):
    mirrored(root, mirror, 1, 2, 5)
    with Run(root, mirror=mirror) as run:
        run.load(2)
        run.save(3)
        run.wait()
        run.save(3, value=33)
    assert names_in(mirror) == names_in(root)
    with Run(tmp_path / "new machine", mirror=mirror) as run:
        assert (run.resume(), run.value) == (3, 33)
        assert [each.step for each in run.checkpoints()] == [1, 2, 3]


def test_a_run_goes_on_from_the_mirror_as_one_history(root, mirror):
    options = {"mirror": mirror, "keep_last": 1, "keep_best": 1, "metric": "loss"}
    with Run(root, **options) as run:
        run.save(1, loss=1)
        run.save(2, loss=2)
    shutil.rmtree(root)
    with Run(root, **options) as run:
        with pytest.raises(StepConflictError, match=r"resume\(\)"):
            run.save(1)
        assert run.resume() == 2
        run.save(3, loss=3)
        assert [each.step for each in run.checkpoints()] == [1, 3]
        run.wait()
        assert (run.load("best").path, run.value) == (str(mirror / "step-00000001"), 1)
    assert (steps_in(root), steps_in(mirror)) == ([3], [1, 3])


def test_back_on_an_old_machine_the_newer_work_in_the_mirror_wins(root, mirror, tmp_path, monkeypatch):
    mirrored(root, mirror, 1)
    outage = Outage(monkeypatch, mirror, on=True)
    with pytest.raises(StorageError), Run(root, mirror=mirror) as run:
        for step in range(run.resume() + 1, 6):
            run.save(step)
    outage.on = False
    with Run(tmp_path / "second machine", mirror=mirror) as run:
        assert run.resume() == 1
        run.save(100)
    assert resumed(root, mirror) == (100, 100)
    assert steps_in(mirror) == [1, 100]


def test_work_done_during_an_outage_supersedes_what_the_mirror_was_hiding(
    root, mirror, tmp_path, monkeypatch
):
    mirrored(root, mirror, 1)
    mirrored(tmp_path / "second machine", mirror, 8, 9)
    outage = Outage(monkeypatch, mirror, on=True)
    with Run(root, mirror=mirror, keep_last=2) as run:
        assert run.resume() == 1
        run.save(2)
        outage.on = False
    assert resumed(tmp_path / "third machine", mirror) == (2, 2)


def test_an_outage_warns_and_is_caught_up_with_unasked(root, mirror, monkeypatch, caplog):
    monkeypatch.setattr(mirror_module, "RETRY_SECONDS", 0.05)
    outage = Outage(monkeypatch, mirror)
    with Run(root, mirror=mirror) as run:
        outage.on = True
        run.save(1)
        eventually(lambda: "will be caught up with later" in caplog.text)
        outage.on = False
        eventually(lambda: (mirror / "step-00000001" / "manifest.json").exists())


def test_close_raises_on_all_ranks_if_the_newest_did_not_arrive_and_a_restart_catches_up(
    root, mirror, monkeypatch
):
    def job(_):
        outage = Outage(monkeypatch, mirror)
        run = Run(root, mirror=mirror, keep_last=2)
        run.save(1)
        run.wait()
        outage.on = True
        for step in (2, 3, 4):
            run.save(step)
        with pytest.raises(StorageError, match=r"step 4 did not reach the mirror .*\nIt is intact in"):
            run.close()
        run.close()

    run_ranks(2, job)
    assert steps_in(mirror) == [1]
    mirrored(root, mirror, keep_last=2)
    assert steps_in(mirror) == [3, 4]


def test_an_outage_after_the_newest_has_arrived_is_no_error(root, mirror, monkeypatch):
    outage = Outage(monkeypatch, mirror)
    with Run(root, mirror=mirror) as run:
        run.save(1)
        run.wait()
        outage.on = True
    outage.on = False
    assert steps_in(mirror) == [1]


def test_with_nothing_local_an_unreachable_mirror_is_no_reason_to_start_again(
    root, mirror, monkeypatch, caplog
):
    mirrored(root, mirror, 1)
    shutil.rmtree(root)
    outage = Outage(monkeypatch, mirror, on=True)
    with Run(root, mirror=mirror) as run:
        assert "will be caught up with later" in caplog.text
        with pytest.raises(StorageError, match="cannot be reached"):
            run.resume()
        outage.on = False
        assert (run.resume(), run.value) == (1, 1)


def test_a_mirror_that_cannot_be_written_warns_at_once_and_can_still_be_resumed(
    root, mirror, monkeypatch, caplog
):
    def read_only(real, path, flags, *args, **kwargs):
        return refusal(errno.EROFS)(real) if flags & os.O_CREAT else real(path, flags, *args, **kwargs)

    mirrored(root, mirror, 1)
    shutil.rmtree(root)
    intercept(monkeypatch, "open", mirror, read_only)
    with Run(root, mirror=mirror) as run:
        assert "read-only file system" in caplog.text
        assert run.resume() == 1


def test_a_mirror_that_hangs_is_given_up_on_after_the_timeout(root, mirror, monkeypatch):
    gate = Gate(monkeypatch, mirror)
    with Run(root, mirror=mirror, timeout=0.3) as run:
        run.save(1)
        with pytest.raises(StorageError, match=r"no progress for 0\.3 s"):
            run.wait()
        gate.opened.set()
        eventually(lambda: steps_in(mirror))


def test_a_mirror_that_hangs_from_the_start_does_not_keep_the_job_from_training(root, mirror, monkeypatch):
    def job(_):
        intercept(monkeypatch, "stat", mirror, lambda *_: threading.Event().wait())
        with pytest.raises(KeyboardInterrupt), Run(root, mirror=mirror, timeout=1.5) as run:
            run.save(1)
            raise KeyboardInterrupt

    run_ranks(2, job)
    assert steps_in(root) == [1]


def test_resume_gives_up_on_a_mirror_that_has_begun_to_hang_since_the_start(root, mirror, monkeypatch):
    def job():
        with Run(root, mirror=mirror, timeout=0.3) as run:
            intercept(monkeypatch, "scandir", mirror, lambda *_: threading.Event().wait())
            with pytest.raises(StorageError, match="did not answer"):
                run.resume()

    mirrored(root, mirror, 1)
    shutil.rmtree(root)
    run_alone(job, deadline=20)


def test_a_copy_that_arrives_changed_is_never_committed(root, mirror, monkeypatch):
    def spoil(real, descriptor):
        real(descriptor)
        if (path := Path(path_of(descriptor))).match("weights/*.safetensors"):
            flip_a_byte(path.parents[1])

    mirrored(root, mirror, 1)
    intercept(monkeypatch, "fsync", mirror, spoil)
    with pytest.raises(StorageError, match="did not read back the same"):
        mirrored(root, mirror, 2, keep_last=1)
    assert names_in(mirror) == ["step-00000001"]


def test_damage_in_the_root_is_not_copied_and_displaces_nothing(root, mirror, monkeypatch):
    mirrored(root, mirror, 1)
    gate = Gate(monkeypatch, mirror)
    run = Run(root, mirror=mirror, keep_last=1)
    flip_a_byte(run.save(run.resume() + 1).path)
    gate.opened.set()
    with pytest.raises(CorruptCheckpointError, match="step 2 did not reach"):
        run.close()
    assert names_in(mirror) == ["step-00000001"]
    assert resumed(root, mirror) == (1, 1)


@pytest.mark.parametrize("damage", [flip_a_byte, lambda path: (path / "manifest.json").write_text("{")])
@pytest.mark.parametrize(("places", "step"), [(["root"], 2), (["mirror"], 2), (["root", "mirror"], 1)])
def test_resume_takes_the_newest_good_checkpoint_from_either_place(
    root, mirror, tmp_path, damage, places, step
):
    mirrored(root, mirror, 1, 2)
    for place in places:
        damage(tmp_path / place / "step-00000002")
    assert resumed(root, mirror) == (step, step)
    mirrored(root, mirror, 2)
    assert resumed(tmp_path / "new machine", mirror) == (2, 2)
    assert len(names_in(mirror)) == 2


def test_a_copy_that_loses_a_file_is_made_again(root, mirror):
    with Run(root, mirror=mirror) as run:
        run.save(1)
        run.wait()
        shutil.rmtree(mirror / "step-00000001" / "weights")
    assert len(names_in(mirror)) == 1
    assert resumed(root.with_name("new machine"), mirror) == (1, 1)


def test_a_copy_that_failed_its_load_stays_out_of_the_history(root, mirror):
    mirrored(root, mirror, 1, 2, 9)
    shutil.rmtree(root)
    flip_a_byte(mirror / "step-00000009")
    with Run(root, mirror=mirror) as run:
        assert run.resume() == 2
        assert (run.wait(), run.latest().step) == (None, 2)


def test_a_copy_that_fails_its_load_during_an_upload_displaces_nothing(root, mirror, monkeypatch):
    mirrored(root, mirror, 1, 2)
    shutil.rmtree(root)
    gate = Gate(monkeypatch, mirror)
    with Run(root, mirror=mirror, keep_last=2) as run:
        run.save(run.resume() + 1)
        assert gate.reached.wait(30)
        flip_a_byte(mirror / "step-00000002")
        with pytest.raises(CorruptCheckpointError):
            run.load(2)
        gate.opened.set()
    assert steps_in(mirror) == [1, 2, 3]


def test_another_job_on_the_same_mirror_is_detected_and_left_alone(root, mirror, tmp_path):
    with pytest.raises(StepConflictError, match="another job"), Run(root, mirror=mirror, keep_last=1) as run:
        mirrored(tmp_path / "other", mirror, 7)
        run.save(1)
    assert (steps_in(root), steps_in(mirror)) == ([1], [7])


@pytest.mark.parametrize("held_at", ["step-00000002", "weights"])
def test_two_managers_that_copy_the_same_checkpoint_do_not_remove_each_others(
    root, mirror, monkeypatch, held_at
):
    reached, go = threading.Event(), threading.Event()

    def hold_the_first(real, path, *args, **kwargs):
        if Path(path).name == held_at and not reached.is_set():
            reached.set()
            assert go.wait(30)
        return real(path, *args, **kwargs)

    mirrored(root, mirror, 1)
    intercept(monkeypatch, "mkdir", mirror, hold_the_first)
    with Run(root, mirror=mirror, keep_last=1) as run:
        run.save(run.resume() + 1)
        assert reached.wait(30)
        mirrored(root, mirror, keep_last=1)
        (copy,) = distckpt.list_checkpoints(mirror)
        shutil.rmtree(root)  # so that only that copy can keep the run alive
        go.set()
    assert distckpt.list_checkpoints(mirror) == [copy]
    assert resumed(root, mirror) == (2, 2)


def test_a_copy_that_loses_to_a_sweep_takes_its_manifest_back(root, mirror, monkeypatch):
    def sweep_first(real, source, target):
        if Path(target).name == "manifest.json":
            Path(target).with_name(f"deleting-{'0' * 16}").touch()
        return real(source, target)

    intercept(monkeypatch, "replace", mirror, sweep_first)
    with pytest.raises(StepConflictError):
        mirrored(root, mirror, 1)
    assert list(mirror.rglob("manifest.json")) == []


def test_opening_and_resuming_delete_nothing_in_the_mirror(root, mirror):
    mirrored(root, mirror, 1, 2, 3)
    mirrored(root, mirror, keep_last=1)
    assert steps_in(mirror) == [1, 2, 3]


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("ending", ["no close", "exception"])
def test_the_last_checkpoint_arrives_before_the_process_ends(root, mirror, monkeypatch, ending, async_save):
    def job():
        gates = [Gate(monkeypatch, place) for place in (root, mirror)]
        run = Run(root, mirror=mirror, async_save=async_save)
        gates[0].open_soon(0.1)
        gates[1].open_soon(0.4)
        run.save(1)
        if ending == "exception":
            with pytest.raises(KeyError), run:
                raise KeyError

    run_alone(job)
    assert steps_in(mirror) == [1]


def test_a_job_that_fails_after_an_outage_has_passed_still_mirrors_its_last_checkpoint(
    root, mirror, monkeypatch, caplog
):
    outage = Outage(monkeypatch, mirror)
    with pytest.raises(KeyError), Run(root, mirror=mirror) as run:
        outage.on = True
        run.save(1)
        eventually(lambda: "will be caught up with later" in caplog.text)
        outage.on = False
        raise KeyError
    assert steps_in(mirror) == [1]


def test_a_checkpoint_is_mirrored_even_if_a_rank_dies_as_it_commits(root, mirror, monkeypatch):
    def job(rank):
        processes = [None, None]
        dist.all_gather_object(processes, os.getpid())

        def kill_rank_1(real, source, target):
            if Path(target).name == "manifest.json":
                os.kill(processes[1], signal.SIGKILL)
            real(source, target)

        intercept(monkeypatch, "replace", root, kill_rank_1)
        with Run(root, mirror=mirror, timeout=1.5) as run:
            run.save(1)

    assert isinstance(try_ranks(2, job)[0].error, RankTimeoutError)
    assert steps_in(root) == steps_in(mirror) == [1]


def test_ctrl_c_does_not_wait_for_the_mirror_and_the_next_manager_catches_up(root, mirror, monkeypatch):
    gate = Gate(monkeypatch, mirror)
    with pytest.raises(KeyboardInterrupt), Run(root, mirror=mirror) as run:
        run.save(1)
        assert gate.reached.wait(30)
        raise KeyboardInterrupt
    gate.opened.set()
    eventually(lambda: all(thread.name != "distckpt-mirror" for thread in threading.enumerate()))
    assert steps_in(mirror) == []
    mirrored(root, mirror)
    assert contents(mirror) == contents(root)


def test_a_mirror_that_is_the_root_or_a_file_is_refused(root, tmp_path):
    root.mkdir()
    (tmp_path / "link").symlink_to(root)
    (tmp_path / "file").touch()
    for name, message in [("root", "itself"), ("link", "itself"), ("file", "is a file")]:
        with pytest.raises(CheckpointPathError, match=message):
            Run(root, mirror=tmp_path / name)
    assert names_in(root) == []


def test_a_mirror_on_drive_warns_against_keeping_only_one(root, drive, caplog):
    mirrored(root, drive.url, 1, 2, keep_last=1)
    assert "keep_last=2 or more" in caplog.text
    assert steps_in(drive.url) == [2]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_root_that_lacks_the_runs_best_does_not_offer_another_as_best(root, tmp_path, mode, capsys):
    mirror, sign = tmp_path / "mirror", 1 if mode == "min" else -1
    options = {"mirror": mirror, "keep_last": 1, "keep_best": 1, "metric": "loss", "mode": mode}
    with Run(root, **options) as run:
        run.save(1, loss=sign)
        run.save(2, loss=sign * 3)
    shutil.rmtree(root)
    with Run(root, **options) as run:
        run.resume()
        run.save(3, loss=sign * 2)
    assert main(["path", str(root), "--step", "best"]) != 0 and main(["ls", str(root)]) == 0
    output = capsys.readouterr()
    assert output.err.count(f"{mirror}/step-00000001") == 2 and "best" not in output.out
    assert main(["path", str(mirror), "--step", "best"]) == 0
    assert capsys.readouterr().out.strip().endswith("step-00000001")

    with Run(root, **options) as run:
        run.resume()
        run.save(4, loss=0)
    assert main(["path", str(root), "--step", "best"]) == 0
    assert capsys.readouterr().out.strip().endswith("step-00000004")
