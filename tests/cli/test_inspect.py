import datetime
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch

from distckpt.cli.leaves import describe
from tests.cli.support import at, flip, save


def test_inspect_shows_dtypes_shapes_sharding_ties_and_ranks(cli, sharded, trained):
    report = cli("inspect", sharded, "--step", "best", "--json").json
    assert (report["step"], report["format"], report["world_size"]) == (1, "sharded", 2)
    assert [item["name"] for item in report["items"]] == [*trained[1], "rng"]
    model = report["items"][0]
    assert list(model) == ["name", "kind", "per_rank", "size_bytes", "tensors", "values"]
    tensors = {row["key"]: row for row in model["tensors"]}
    assert {key: row["shape"] for key, row in tensors.items()} == {
        key: list(tensor.shape) for key, tensor in trained[1]["model"].items()
    }
    assert tensors["head.weight"] == {
        "key": "head.weight",
        "ranks": None,
        "dtype": "float32",
        "shape": [11, 7],
        "shards": 2,
        "sharded_dims": [0],
        "tied_to": "embedding.weight",
    }
    assert [row["ranks"] for row in model["tensors"] if row["key"] == "mean"] == [[0], [1]]
    assert {"key": "param_groups.0.eps", "ranks": None, "value": 1e-8} in report["items"][1]["values"]


def test_inspect_abridges_long_items_until_one_is_named(cli, sharded):
    overview = cli("inspect", at(sharded, 2))
    assert ["embedding.weight", "float32", "[11,", "7]", "2", "shards,", "dim", "0"] in overview.rows
    assert ["steps", "2"] in overview.rows
    assert "--item optimizer shows them all" in overview.out
    named = cli("inspect", sharded, "--item", "optimizer").out
    assert "state.blocks.1.down.bias.exp_avg_sq" in named
    assert "shows them all" not in named
    assert "scheduler" not in named


def test_inspect_finds_tensors_and_values_at_any_depth(cli, tmp_path):
    notes = {
        "queue": deque([torch.ones(2)]),
        "deep": [({"x": np.arange(3)}, 2)],
        1: "number",
        "1": "text",
        "day": datetime.date(2026, 1, 2),
        "where": Path("/a"),
        "worst": float("inf"),
        "empty": {},
        "long": list(range(1000)),
    }
    save(tmp_path, {"notes": notes})
    (item,) = cli("inspect", tmp_path, "--item", "notes", "--json").json["items"]
    assert [row["key"] for row in item["tensors"]] == ["queue.0", "deep.0.0.x"]
    result = cli("inspect", tmp_path)
    for row in (
        ["1", "'number'"],
        ["1#2", "'text'"],
        ["day", "2026-01-02"],
        ["worst", "inf"],
        ["empty", "{}"],
    ):
        assert row in result.rows
    assert max(map(len, result.out.splitlines()[1:])) < 100


@pytest.mark.parametrize(
    "tree", [{}, {"dict": 3}, {"dict": [[1]]}, {"tuple": None}, {"scalar": []}, {"new": [1], "tags": 2}]
)
def test_a_malformed_value_is_shown_as_it_is(tree):
    assert describe(tree).startswith(f"{next(iter(tree), '')}(")


def test_inspect_reports_a_damaged_index(cli, sharded):
    flip(next(at(sharded, 2).glob("index-*")))
    assert "index-" in cli("inspect", sharded, status=1).err
