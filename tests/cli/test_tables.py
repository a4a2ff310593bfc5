"""The commands, and `save_file`, on a replay buffer that is stored as a table."""

import collections

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import distckpt
from tests.cli.support import at, data_file, flip, save
from tests.data.bulk import described


@pytest.fixture
def replay():
    seen = [np.full(2, row, "f4") for row in range(1201)]
    steps = [(seen[row], row % 4, torch.tensor([row / 4]), seen[row + 1]) for row in range(1200)]
    return {"steps": collections.deque(steps, 5000), "size": 1200}


def test_inspect_diff_and_verify_go_by_columns(tmp_path, cli, replay):
    save(tmp_path, {"replay": replay}, 1)
    shown = cli("inspect", tmp_path, "--item", "replay")
    assert "1,200 values: 0, 1, 2, 3, 0" in shown.out and len(shown.rows) < 30
    tensors = cli("inspect", tmp_path, "--item", "replay", "--json").json["items"][0]["tensors"]
    assert {row["key"]: row["shape"] for row in tensors} == {
        "steps.*.0": [1200, 2],
        "steps.*.2": [1200],
        "steps.*.3": [1, 2],
    }

    def changed(step):
        save(tmp_path, {"replay": replay}, step)
        report = cli("diff", at(tmp_path, step - 1), at(tmp_path, step), "--item", "replay", "--json").json
        return [(row["key"], row["elements"]) for row in report["items"][0]["differences"]]

    assert changed(2) == []
    replay["steps"][5][0][1] = replay["steps"][5][2][0] = -1
    assert changed(3) == [("steps.*.0", 1), ("steps.*.2", 1)]
    replay["steps"][999] = (replay["steps"][999][0], 9, *replay["steps"][999][2:])
    assert changed(4) == [("steps.*.1", None)]
    cli("verify", at(tmp_path, 4))
    flip(data_file(at(tmp_path, 4), "replay"))
    cli("verify", at(tmp_path, 4), status=1)


def test_it_goes_through_export_import_and_save_file(tmp_path, cli, replay):
    root, expected = save(tmp_path / "run", {"replay": replay}), described(replay, {})
    cli("export", root, tmp_path / "out.pt")
    assert described(torch.load(tmp_path / "out.pt", weights_only=False), {}) == expected
    cli("export", root, tmp_path / "half.pt", "--dtype", "float16")
    assert repr(torch.load(tmp_path / "half.pt", weights_only=False)["steps"][6][2]) == repr(
        torch.tensor([1.5]).half()
    )
    cli("export", root, tmp_path / "dcp", "--format", "dcp")
    assert "replay.steps" in dcp.FileSystemReader(tmp_path / "dcp").read_metadata().state_dict_metadata
    assert "steps" in cli("export", root, tmp_path / "out.safetensors", status=2).err

    distckpt.save_file({"replay": distckpt.read(root)["replay"], "step": 3}, tmp_path / "file.pt")
    cli("import", tmp_path / "file.pt", tmp_path / "imported", "--allow-pickle")
    assert len(list((at(tmp_path / "imported", 3) / "replay").iterdir())) == 1
    assert "steps.*.0" in cli("inspect", tmp_path / "imported").out
    distckpt.load(tmp_path / "imported", {"replay": (fresh := {})}, only=["replay"])
    assert described(fresh, {}) == expected
