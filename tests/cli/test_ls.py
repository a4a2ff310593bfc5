import math
import os

import distckpt
from tests.cli.support import at, begin_save, data_file, make_newer, run_of, save


def test_ls_shows_step_age_size_metrics_best_and_latest(cli, tmp_path):
    run_of(tmp_path, {10: 0.5, 20: 0.25, 30: 0.75}, metric="loss")
    heading, *rows = cli("ls", tmp_path).rows
    assert heading == ["STEP", "AGE", "SIZE", "loss", "STATUS"]
    assert [[row[0], row[2], row[4], *row[5:]] for row in rows] == [
        ["10", "s", "kB", "0.5", "ok"],
        ["20", "s", "kB", "0.25", "best"],
        ["30", "s", "kB", "0.75", "latest"],
    ]


def test_ls_json_has_the_documented_shape(cli, tmp_path):
    run_of(tmp_path, {10: math.nan}, metric="loss")
    (saved,) = distckpt.list_checkpoints(tmp_path)
    assert cli("ls", tmp_path, "--json").json == {
        "root": str(tmp_path),
        "checkpoints": [
            {
                "path": saved.path,
                "step": 10,
                "created": saved.created.isoformat(),
                "format": "full",
                "world_size": 1,
                "size_bytes": saved.size_bytes,
                "metrics": {"loss": "nan"},
                "status": "ok",
                "detail": None,
                "latest": True,
                "best": False,
                "pinned": False,
                "slim": None,
            }
        ],
    }


def test_ls_tells_every_condition_apart_and_ignores_the_users_files(cli, tmp_path):
    root = run_of(tmp_path / "run", dict.fromkeys([1, 2, 3, 4, 9], 1.0))
    run_of(root, {3: 1.0, 5: 1.0}, back_to=4)
    data_file(at(root, 1)).unlink()
    make_newer(at(root, 2))
    begin_save(root, 6)
    begin_save(root, 7, silent_for=601)
    (root / "logs").mkdir()
    rows = cli("ls", root, "--json").json["checkpoints"]
    assert [(row["step"], row["status"]) for row in rows] == [
        (1, "damaged"),
        (2, "newer"),
        (3, "replaced"),
        (3, "ok"),
        (4, "ok"),
        (5, "ok"),
        (6, "incomplete"),
        (7, "incomplete"),
        (9, "superseded"),
    ]
    assert [row["step"] for row in rows if row["latest"]] == [5]
    text = cli("ls", root).out
    assert ".safetensors is missing" in text
    assert f"step-00000006: being written by process {os.getpid()}" in text
    assert "step-00000007: left by a save" in text


def test_ls_keeps_the_ranking_metric_among_many(cli, tmp_path):
    save(tmp_path, {"a": {}}, metrics={f"m{number}": number for number in range(10)}, metric="m9")
    result = cli("ls", tmp_path)
    assert result.rows[0] == ["STEP", "AGE", "SIZE", "m9", "m0", "m1", "m2", "STATUS"]
    assert "6 more metrics" in result.out


def test_ls_takes_an_empty_root_and_one_checkpoint(cli, tmp_path):
    assert cli("ls", tmp_path, "--json").json["checkpoints"] == []
    assert "holds no checkpoint" in cli("ls", tmp_path).out
    run_of(tmp_path, {1: 1.0, 2: 1.0})
    assert [row[0] for row in cli("ls", at(tmp_path, 1)).rows] == ["STEP", "1"]
