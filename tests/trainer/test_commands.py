"""The command line on the folders that `CheckpointCallback` seals."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.cli.conftest import cli  # noqa: F401
from tests.trainer.runs import GPT2LMHeadModel, alone, flip


@pytest.fixture(scope="module")
def _output(tmp_path_factory):
    output = tmp_path_factory.mktemp("sealed")
    alone(output, {"metric": "loss", "mode": "max"}, max_steps=6)
    return output


@pytest.fixture
def output(_output, tmp_path):
    """The loss rises with each of the steps 2, 4 and 6, and the callback takes the highest for best."""
    return shutil.copytree(_output, tmp_path / "output")


def test_ls_shows_each_folders_metrics_and_condition(cli, output):  # noqa: F811
    (output / "checkpoint-2" / "optimizer.pt").unlink()
    (output / "checkpoint-8").mkdir()
    rows = cli("ls", output, "--json").json["checkpoints"]
    assert [(row["step"], row["status"], row["best"], row["latest"]) for row in rows] == [
        (2, "damaged", False, False),
        (4, "ok", False, False),
        (6, "ok", True, True),
        (8, "incomplete", False, False),
    ]
    assert cli("ls", output).rows[0] == ["STEP", "AGE", "SIZE", "eval_loss", "STATUS"]
    assert "optimizer.pt" in cli("inspect", output, "--step", 2, status=1).err
    assert "2, 4, 6" in cli("inspect", output, "--step", 8, status=2).err


def test_inspect_shows_a_folder_by_step_or_by_path(cli, output):  # noqa: F811
    facts = cli("inspect", output, "--step", 4, "--json").json
    log = json.loads((output / "checkpoint-4" / "trainer_state.json").read_text())["log_history"]
    assert facts["metrics"]["eval_loss"] == log[-1]["eval_loss"]
    assert [each["name"] for each in facts["items"]] == ["model", "optimizer", "scheduler"]
    assert cli("inspect", output / "checkpoint-4", "--json").json == facts
    assert ["optimizer.pt", "optimizer"] in [row[::3] for row in cli("inspect", output).rows]


def test_export_gives_the_best_folders_model_and_refuses_damage(cli, output, tmp_path):  # noqa: F811
    report = cli("export", output, tmp_path / "best", "--step", "best", "--json").json
    assert report["source"] == {"path": str(output / "checkpoint-6"), "step": 6}
    exported, own = (
        GPT2LMHeadModel.from_pretrained(each) for each in (tmp_path / "best", output / "checkpoint-6")
    )
    torch.testing.assert_close(exported.state_dict(), own.state_dict(), rtol=0, atol=0)
    cli("export", output, output / "checkpoint-6", "--force", status=2)
    flip(output / "checkpoint-6" / "model.safetensors")
    assert "seal" in cli("export", output, tmp_path / "model.safetensors", status=1).err


@pytest.mark.parametrize(
    ("arguments", "best"), [({}, 2), ({"metric_for_best_model": "loss", "greater_is_better": True}, 4)]
)
def test_without_a_metric_in_the_seal_best_is_the_trainers_or_the_lowest_loss(cli, tmp_path, arguments, best):  # noqa: F811
    alone(tmp_path / "output", {}, max_steps=4, **arguments)
    cli("export", tmp_path / "output", tmp_path / "best.safetensors", "--step", "best")
    expected = load_file(tmp_path / "output" / f"checkpoint-{best}" / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "best.safetensors"), expected, rtol=0, atol=0)
