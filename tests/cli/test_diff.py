import math

import pytest
import torch

from distckpt import PerRank, read
from distckpt.cli import distance
from distckpt.format.datafile import DTYPES
from tests.cli.support import at, data_file, flip, save
from tests.support.ranks import run_ranks


def differences(report, item):
    (found,) = (each for each in report["items"] if each["name"] == item)
    return {row["key"]: row for row in found["differences"] if not row["rank"]}


def compare(cli, tmp_path, a, b):
    roots = save(tmp_path / "a", {"x": a}), save(tmp_path / "b", {"x": b})
    assert "x: " in cli("diff", *roots).out
    return differences(cli("diff", *roots, "--item", "x", "--json").json, "x")


def test_diff_measures_what_training_changed(cli, sharded, trained, monkeypatch):
    monkeypatch.setattr(distance, "_ELEMENTS_AT_ONCE", 10)
    report = cli("diff", sharded, sharded, "--step", 1, "--step", "latest", "--json").json
    assert (report["a"]["step"], report["b"]["step"], report["same"]) == (1, 2, False)
    found = differences(report, "model")
    for key, before in trained[1]["model"].items():
        change = trained[2]["model"][key].double() - before
        assert found[key]["elements"] == change.count_nonzero()
        assert found[key]["max_abs"] == change.abs().max()
        assert found[key]["relative"] == pytest.approx(change.norm() / before.double().norm())
    assert differences(report, "progress")["steps"] == {
        "key": "steps",
        "rank": None,
        "a": {"value": 1},
        "b": {"value": 2},
        "elements": None,
        "max_abs": 1,
        "relative": 1,
    }
    assert ["steps", "1", "->", "2", "1", "1"] in cli("diff", sharded, at(sharded, 2), "--step", 1).rows


def test_a_checkpoint_equals_itself_in_another_layout(cli, sharded, tmp_path):
    assert cli("diff", sharded, at(sharded, 2), "--json").json["same"]
    full = save(tmp_path / "full", {"model": read(sharded)["model"]})
    result = cli("diff", sharded, full, "--item", "model")
    assert "model: the same" in result.out
    assert "the first 1 rank" in result.out


def test_diff_reports_keys_shapes_dtypes_and_types(cli, tmp_path):
    ones = torch.ones(2)
    a = {"gone": ones, "shape": ones, "cast": ones, "kind": ones, "one": 1, "equal": [1.5, "x"], "none": None}
    b = {
        "new": None,
        "shape": torch.ones(3),
        "cast": ones.half(),
        "kind": 1,
        "one": True,
        "equal": [1.5, "x"],
    }
    found = compare(cli, tmp_path, a, b)
    assert set(found) == {"gone", "new", "none", "shape", "cast", "kind", "one"}
    assert (found["gone"]["b"], found["new"]["a"], found["new"]["b"]) == (None, None, {"value": None})
    assert found["shape"]["b"] == {"dtype": "float32", "shape": [3]}
    assert (found["cast"]["elements"], found["cast"]["max_abs"]) == (0, 0)


def test_diff_is_exact_at_the_edges_of_numbers(cli, tmp_path):
    nan, inf = math.nan, math.inf
    cases = {
        "same": ([nan, inf], [nan, inf]),
        "beside": ([nan, inf, 2.0], [nan, inf, 3.0]),
        "diverged": ([1.0], [nan]),
        "from zero": ([0.0], [1.0]),
        "sign": ([0.0], [-0.0]),
        "large": ([2**62], [2**62 + 1]),
        "empty": ([], []),
    }
    a, b = ({key: torch.tensor(both[side]) for key, both in cases.items()} for side in (0, 1))
    found = compare(cli, tmp_path, a, b)
    assert {key: (row["elements"], row["max_abs"], row["relative"]) for key, row in found.items()} == {
        "beside": (1, 1, 0.5),
        "diverged": (1, "nan", "nan"),
        "from zero": (1, 1, "inf"),
        "sign": (1, 0, 0),
        "large": (1, 1, 2**-62),
    }


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_diff_counts_elements_of_every_dtype(cli, tmp_path):
    def tensors(last):
        return {
            name: torch.tensor([0] * (3 * dtype.itemsize - 1) + [last], dtype=torch.uint8).view(
                getattr(torch, name)
            )
            for name, dtype in DTYPES.items()
        }

    found = compare(cli, tmp_path, tensors(0), tensors(1))
    assert {key: row["elements"] for key, row in found.items()} == dict.fromkeys(DTYPES, 1)


def test_diff_finds_what_changed_on_one_rank_alone(cli, tmp_path):
    def job(rank):
        for name, offset in (("a", 0), ("b", rank)):
            save(tmp_path / name, {"x": PerRank({"t": torch.tensor([1.0 + offset]), "n": offset})})

    run_ranks(2, job)
    (item,) = cli("diff", tmp_path / "a", tmp_path / "b", "--item", "x", "--json").json["items"]
    assert [(row["key"], row["rank"], row["max_abs"]) for row in item["differences"]] == [
        ("t", 1, 1),
        ("n", 1, 1),
    ]


def test_diff_does_not_pass_damage_off_as_a_difference(cli, sharded):
    flip(file := data_file(at(sharded, 1)))
    assert str(file) in cli("diff", at(sharded, 1), at(sharded, 2), status=1).err
