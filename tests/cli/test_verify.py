import errno
import json
import shutil

import pytest
import torch

from distckpt.cli import verifying
from distckpt.format.datafile import BLOCK
from distckpt.run.commit import delete
from tests.cli.support import at, begin_save, data_file, flip, flip_tensor, make_newer, run_of, save
from tests.support.stores import intercept, refusal


def statuses(result):
    return {row["step"]: row["status"] for row in result.json["checkpoints"]}


def test_verify_passes_a_sound_root(cli, sharded):
    assert cli("verify", sharded, "--json").json == {
        "ok": True,
        "checkpoints": [
            {
                "path": str(at(sharded, n)),
                "step": n,
                "kind": "distckpt",
                "status": "ok",
                "problems": [],
                "notes": [],
            }
            for n in (1, 2)
        ],
    }


def test_a_flipped_bit_in_any_file_is_found_and_the_file_named(cli, sharded):
    files = [file for file in at(sharded, 1).rglob("*") if file.is_file()]
    assert len(files) > 8
    for file in files:
        for position in (0, file.stat().st_size // 2, -1):
            flip(file, position)
            result = cli("verify", sharded, "--json", status=1)
            assert statuses(result) == {1: "damaged", 2: "ok"}
            assert {each["file"] for each in result.json["checkpoints"][0]["problems"]} == {str(file)}
            flip(file, position)


def test_verify_names_every_damaged_tensor(cli, tmp_path):
    save(tmp_path, {"model": {"a": torch.ones(BLOCK // 2), "b": torch.ones(3), "c": torch.ones(3)}})
    file = data_file(at(tmp_path, 1))
    flip(file, -BLOCK // 2)
    flip_tensor(file, "c")
    (row,) = cli("verify", at(tmp_path, 1), "--json", status=1).json["checkpoints"]
    assert [each["tensor"] for each in row["problems"]] == ["a", "c"]
    assert f"{file.name} does not match its checksum, in tensor 'c'" in cli("verify", tmp_path, status=1).out


def test_verify_goes_on_past_missing_and_truncated_files(cli, sharded):
    cut, gone = data_file(at(sharded, 2)), data_file(at(sharded, 2), "optimizer")
    cut.write_bytes(cut.read_bytes()[:-1])
    gone.unlink()
    for step in ("2", "latest"):
        (row,) = cli("verify", sharded, "--step", step, "--json", status=1).json["checkpoints"]
        assert {each["file"] for each in row["problems"]} == {str(cut), str(gone)}
        assert all(each["tensor"] for each in row["problems"])
    assert statuses(cli("verify", sharded, "--step", "1", "--json")) == {1: "ok"}


@pytest.mark.parametrize("lost", [[2], [2, 4]])
def test_verify_reports_a_damaged_best_checkpoint(cli, tmp_path, lost):
    run_of(tmp_path, {1: 0.5, 2: 0.1, 3: 0.2, 4: 0.9}, metric="loss")
    for step in lost:
        data_file(at(tmp_path, step)).unlink()
    assert statuses(cli("verify", tmp_path, "--step", "best", "--json", status=1)) == {2: "damaged"}


def test_an_unfinished_save_fails_only_when_there_is_nothing_else(cli, tmp_path):
    begin_save(tmp_path, 2)
    cli("verify", tmp_path, status=1)
    run_of(tmp_path, {1: 1.0})
    assert statuses(cli("verify", tmp_path, "--json")) == {1: "ok", 2: "incomplete"}
    cli("verify", at(tmp_path, 2), status=1)


def test_a_newer_format_is_not_called_damage(cli, sharded):
    make_newer(at(sharded, 2))
    assert statuses(cli("verify", sharded, "--json", status=3)) == {1: "ok", 2: "newer"}


def test_a_storage_failure_is_not_called_damage(cli, sharded, monkeypatch):
    intercept(monkeypatch, "open", at(sharded, 2) / "model", refusal(errno.EACCES))
    assert "denied" in cli("verify", sharded, status=3).err


def test_a_checkpoint_pruned_during_verify_is_not_called_damage(cli, sharded, monkeypatch):
    def check(entry, advance, real=verifying.check):
        if entry.step == 1:
            delete(entry.storage, entry.name)
        return real(entry, advance)

    monkeypatch.setattr(verifying, "check", check)
    assert statuses(cli("verify", sharded, "--json")) == {2: "ok"}


def test_a_checkpoint_verifies_under_any_name(cli, sharded, tmp_path):
    copy = shutil.copytree(at(sharded, 2), tmp_path / "final")
    assert statuses(cli("verify", copy, "--json")) == {2: "ok"}
    (copy / "manifest.json").unlink()
    assert "manifest.json is missing" in cli("verify", copy, status=1).out


def test_verify_explains_another_tools_file(cli, tmp_path):
    file = tmp_path / "model.pt"
    torch.save({"w": torch.ones(1000)}, file)
    (row,) = cli("verify", file, "--json").json["checkpoints"]
    assert (row["path"], row["step"], row["status"]) == (str(file), None, "ok")
    file.write_bytes(file.read_bytes()[:2000])
    assert "cut short" in cli("verify", file, status=1).out


def test_verify_goes_through_a_trainers_output(cli, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    for step in (1, 2):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
    safetensors.save_file({"w": torch.ones(2)}, tmp_path / "checkpoint-1" / "model.safetensors")
    (tmp_path / "checkpoint-1" / "trainer_state.json").write_text(json.dumps({"global_step": 1}))
    rows = {row["path"]: row for row in cli("verify", tmp_path, "--json", status=1).json["checkpoints"]}
    assert set(rows) == {str(tmp_path / "checkpoint-1"), str(tmp_path / "checkpoint-2")}
    assert "rng_state.pth" in rows[str(tmp_path / "checkpoint-2")]["problems"][0]["message"]
