import errno
import shutil
from types import SimpleNamespace

import pytest
import torch

import distckpt
from distckpt import CheckpointManager
from distckpt.cli import pruning
from distckpt.run.commit import delete
from tests.cli.support import at, begin_save, contents, data_file, flip, make_newer, run_of, steps_in
from tests.support.ranks import FORK
from tests.support.stores import intercept, refusal

LOSSES = {1: 0.5, 2: 0.1, 3: 0.9, 4: 0.2, 5: 0.8, 6: 0.7}


def while_it_waits(monkeypatch, action):
    """In place of the command's own pause alone: other code sleeps too."""
    monkeypatch.setattr(pruning, "time", SimpleNamespace(sleep=lambda _: action()))


def reasons(result, part="removed"):
    return {row["step"]: row["reason"] for row in result.json[part]}


def resumed(root):
    with CheckpointManager(root, {"model": {"w": torch.zeros(300)}}) as manager:
        return manager.resume()


@pytest.mark.parametrize(
    "rules",
    [
        {"keep_last": 2},
        {"keep_every": 3},
        {"keep_best": 2, "metric": "loss", "mode": "min"},
        {"keep_last": 1, "keep_best": 1, "metric": "loss", "mode": "max"},
        {},
    ],
    ids=str,
)
def test_prune_keeps_what_a_manager_would(cli, tmp_path, rules):
    flags = [text for name, value in rules.items() for text in (f"--{name.replace('_', '-')}", value)]
    cli("prune", run_of(tmp_path / "pruned", LOSSES), *flags)
    assert steps_in(tmp_path / "pruned") == steps_in(run_of(tmp_path / "managed", LOSSES, **rules))


def test_prune_follows_the_recorded_rules_and_flags_replace_one_each(cli, tmp_path):
    root = run_of(tmp_path / "run", LOSSES)
    shutil.copytree(root, tmp_path / "copy")
    run_of(root, {7: 0.6}, keep_last=2, keep_best=1, metric="loss")
    shutil.copytree(tmp_path / "copy", root, dirs_exist_ok=True)

    def kept(*flags):
        return [row["step"] for row in cli("prune", root, "--dry-run", "--json", *flags).json["kept"]]

    assert kept() == [2, 6, 7]
    assert kept("--keep-last", 1) == [2, 7]
    assert kept("--keep-best", 0) == [6, 7]
    assert kept("--mode", "max") == [3, 6, 7]


def test_a_dry_run_changes_nothing_and_tells_what_prune_then_does(cli, tmp_path):
    run_of(run_of(tmp_path, LOSSES), {5: 1.0}, back_to=4)
    data_file(at(tmp_path, 1)).unlink()
    begin_save(tmp_path, 7, silent_for=601)
    at(tmp_path, 8).mkdir()
    (tmp_path / "step-final").mkdir()
    (tmp_path / "step-final" / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    dry = cli("prune", tmp_path, "--keep-last", 3, "--dry-run", "--json")
    assert "Would remove 6" in cli("prune", tmp_path, "--keep-last", 3, "--dry-run").out
    assert contents(tmp_path) == before
    assert list(dry.json) == ["root", "dry_run", "retention", "removed", "spared", "kept"]
    assert reasons(dry) == {1: "damaged", 2: "expired", 5: "superseded", 6: "superseded"} | dict.fromkeys(
        [7, 8], "incomplete"
    )
    assert cli("prune", tmp_path, "--keep-last", 3, "--json").json == dry.json | {"dry_run": False}
    assert sorted(each.name for each in tmp_path.iterdir()) == [
        *(f"step-0000000{step}" for step in ("3", "4", "5.1")),
        "step-final",
    ]
    assert resumed(tmp_path) == 5


@pytest.mark.parametrize(
    "flags", [["--keep-best", 1], ["--keep-best", 1, "--metric", "los"], ["--metric", ""]]
)
def test_prune_refuses_to_rank_by_a_metric_that_was_not_saved(cli, tmp_path, flags):
    run_of(tmp_path, {1: 0.1, 2: 0.2})
    assert "Those saved are: loss" in cli("prune", tmp_path, *flags, status=2).err
    assert steps_in(tmp_path) == [1, 2]


def test_a_flipped_bit_in_the_newest_or_best_does_not_cost_the_good_ones(cli, tmp_path):
    run_of(tmp_path, LOSSES, metric="loss")
    for step in (2, 5, 6):
        flip(data_file(at(tmp_path, step)))
    result = cli("prune", tmp_path, "--keep-last", 1, "--keep-best", 1)
    assert "step 6 is damaged" in result.err
    assert steps_in(tmp_path) == [4]
    assert resumed(tmp_path) == 4


def test_with_no_good_checkpoint_the_damaged_and_superseded_stay(cli, tmp_path):
    run_of(run_of(tmp_path, {1: 1.0, 3: 1.0}), {2: 1.0}, back_to=1)
    flip(data_file(at(tmp_path, 2)))
    (at(tmp_path, 1) / "manifest.json").unlink()
    assert set(reasons(cli("prune", tmp_path, "--keep-last", 1, "--json"), "spared")) == {1, 2, 3}
    assert steps_in(tmp_path) == [1, 2, 3]
    with pytest.raises(distckpt.CorruptCheckpointError):
        resumed(tmp_path)


def test_the_only_record_of_a_rollback_stays_until_another_carries_it(cli, tmp_path):
    root = run_of(run_of(tmp_path / "run", {1: 1.0, 5: 1.0}), {2: 1.0}, back_to=1)
    shutil.copytree(at(root, 5), tmp_path / "elsewhere")
    data_file(at(root, 2)).unlink()
    assert "only record of a rollback" in cli("prune", root).out
    assert steps_in(root) == [1, 2]
    shutil.copytree(tmp_path / "elsewhere", at(root, 5))
    assert resumed(root) == 1
    run_of(root, {3: 1.0})
    assert reasons(cli("prune", root, "--json")) == {2: "damaged", 5: "superseded"}


def test_a_superseded_checkpoint_that_cannot_be_removed_does_not_come_back(cli, tmp_path, monkeypatch):
    run_of(run_of(tmp_path, {1: 1.0, 5: 1.0}), {2: 1.0, 3: 1.0}, back_to=1)
    with monkeypatch.context() as patch:
        intercept(patch, "unlink", at(tmp_path, 5), refusal(errno.EACCES))
        result = cli("prune", tmp_path, "--keep-last", 1, "--json", status=3)
    assert (list(reasons(result)), list(reasons(result, "spared"))) == ([1, 2], [5])
    assert "denied" in result.err
    assert resumed(tmp_path) == 3


@pytest.mark.parametrize("sequence", [1, 99])
def test_prune_spares_a_live_writer(cli, tmp_path, sequence):
    run_of(tmp_path, {1: 1.0, 2: 1.0})
    begin_save(tmp_path, 3, sequence=sequence, silent_for=500)
    assert "Spared step-00000003: being written" in cli("prune", tmp_path, "--keep-last", 1).out
    assert steps_in(tmp_path) == [2, 3]


def test_prune_spares_a_directory_whose_marker_is_about_to_arrive(cli, tmp_path, monkeypatch):
    at(tmp_path, 1).mkdir()
    while_it_waits(monkeypatch, lambda: begin_save(tmp_path, 1))
    assert list(reasons(cli("prune", tmp_path, "--json"), "spared")) == [1]
    assert (at(tmp_path, 1) / "model" / "half.safetensors").exists()


def test_prune_spares_a_checkpoint_whose_files_show_late(cli, tmp_path, monkeypatch):
    root = run_of(tmp_path / "run", {1: 1.0, 2: 1.0})
    hidden = (file := data_file(at(root, 2))).rename(tmp_path / "hidden")
    while_it_waits(monkeypatch, lambda: hidden.rename(file))
    assert list(reasons(cli("prune", root, "--json"), "spared")) == [2]
    cli("verify", at(root, 2))


def test_on_google_drive_the_newest_may_lack_files_for_long(cli, drive):
    run_of(drive.url, {1: 1.0, 2: 1.0, 3: 1.0})
    for step in (1, 3):
        data_file(at(drive.url, step)).unlink()
    assert "on their way" in cli("prune", drive.url).out
    assert steps_in(drive.url) == [2, 3]


def test_prune_spares_a_name_that_a_job_has_used_again(cli, tmp_path, monkeypatch):
    run_of(tmp_path, {1: 1.0, 2: 1.0})
    data_file(at(tmp_path, 2)).unlink()

    def carry_out(catalog, plan, real=pruning._carry_out):
        delete(catalog.storage, at(tmp_path, 2).name)
        run_of(tmp_path, {2: 1.0})
        return real(catalog, plan)

    monkeypatch.setattr(pruning, "_carry_out", carry_out)
    cli("prune", tmp_path)
    assert resumed(tmp_path) == 2


def test_prune_removes_nothing_beside_a_newer_format(cli, tmp_path):
    run_of(tmp_path, LOSSES)
    make_newer(at(tmp_path, 3))
    assert "upgrade distckpt" in cli("prune", tmp_path, "--keep-last", 1, status=3).err
    assert steps_in(tmp_path) == list(LOSSES)


def test_prune_removes_a_link_and_not_what_it_points_to(cli, tmp_path):
    root = run_of(tmp_path / "run", {1: 1.0, 2: 1.0})
    at(root, 1).symlink_to(at(root, 1).rename(tmp_path / "archive"))
    cli("prune", root, "--keep-last", 1)
    assert steps_in(root) == [2]
    cli("verify", tmp_path / "archive")


@pytest.mark.slow
@pytest.mark.parametrize("rules", [{}, {"keep_last": 3}], ids=str)
def test_commands_run_beside_a_job_that_saves_without_pause(cli, tmp_path, monkeypatch, rules):
    monkeypatch.setattr(pruning, "_SETTLING_SECONDS", 1.0)
    run_of(tmp_path, {1: 1.0})
    job = FORK.Process(target=run_of, args=(tmp_path, dict.fromkeys(range(2, 31), 1.0)), kwargs=rules)
    job.start()
    try:
        while job.is_alive():
            cli("prune", tmp_path, "--keep-last", 2)
            assert "damaged" not in cli("ls", tmp_path).out
    finally:
        job.join()
    assert job.exitcode == 0
    cli("prune", tmp_path, "--keep-last", 2)
    assert steps_in(tmp_path) == [29, 30]
    cli("verify", tmp_path)


@pytest.mark.parametrize("metric", ["loss", None])
def test_another_metric_does_not_inherit_the_runs_mode(cli, tmp_path, metric):
    with CheckpointManager(tmp_path, {"model": {"w": 1}}, metric=metric) as manager:
        for step, accuracy in enumerate([0.1, 0.9, 0.5], 1):
            manager.save(step, {"loss": 1 / step, "accuracy": accuracy})
    flags = "--keep-best", 1, "--metric", "accuracy"
    assert "--mode max" in cli("prune", tmp_path, *flags, status=2).err
    assert steps_in(tmp_path) == [1, 2, 3]
    cli("prune", tmp_path, *flags, "--mode", "max")
    assert steps_in(tmp_path) == [2, 3]


def test_prune_warns_when_no_checkpoint_has_the_metric_that_would_keep_it(cli, tmp_path):
    with CheckpointManager(tmp_path, {"x": {}}, keep_best=2, metric="val") as manager:
        manager.save(1)
    assert "none stays for being best" in cli("prune", tmp_path).err
