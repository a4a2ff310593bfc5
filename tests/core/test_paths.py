import errno
import os
import re
import signal
from collections import UserDict, namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import distckpt
from distckpt import CheckpointManager, CheckpointPathError, StorageError, UnsupportedValueError, save_file
from tests.core.helpers import fails, names, steps
from tests.support.models import assert_same, build, whole
from tests.support.ranks import run_ranks, try_ranks
from tests.support.stores import intercept, refusal

Pair = namedtuple("Pair", "first second")


def tree(root):
    return sorted(root.rglob("*"))


def suggested(message, tmp_path):
    """The last path that an error mentions."""
    return re.findall(rf"{tmp_path}[\w/.-]*\w|{tmp_path}", message)[-1]


@pytest.mark.parametrize(
    "root", ["file", "file/run", "model.pt", "new/model.safetensors", "run/step-00000001"]
)
def test_a_root_of_the_wrong_kind_is_refused_on_every_rank_with_one_that_works(tmp_path, root):
    (tmp_path / "file").write_text("mine")
    with CheckpointManager(tmp_path / "run", {"x": {}}) as manager:
        manager.save(1)
    before = tree(tmp_path)

    def rank_main(rank):
        with fails(CheckpointPathError) as failure:
            CheckpointManager(tmp_path / root, {"x": {}})
        return failure.message

    (message,) = set(run_ranks(2, rank_main))
    assert tree(tmp_path) == before
    with CheckpointManager(suggested(message, tmp_path), {"x": {}}) as manager:
        assert manager.save(2).committed


@pytest.mark.parametrize("path", ["results", "results/TPU/", "file/model.pt"])
def test_save_file_refuses_what_cannot_be_a_file_on_every_rank_with_a_path_that_works(tmp_path, path):
    (tmp_path / "results").mkdir()
    (tmp_path / "file").write_text("mine")
    before = tree(tmp_path)

    def rank_main(rank):
        with fails(CheckpointPathError) as failure:
            save_file({"w": torch.ones(2)}, f"{tmp_path}/{path}")
        assert tree(tmp_path) == before
        return failure.message

    (message,) = set(run_ranks(2, rank_main))
    save_file({"w": torch.ones(2)}, suggested(message, tmp_path))
    assert Path(suggested(message, tmp_path)).is_file()


@pytest.mark.parametrize("root", ["~/a/b", "a/b/", Path("a/b"), "./a//b", "file://{home}/a/b"])
def test_paths_work_as_people_type_them(tmp_path, monkeypatch, root):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    root = root.format(home=tmp_path) if isinstance(root, str) else root
    with CheckpointManager(root, {"x": {}}) as manager:
        assert manager.save(1).path == str(tmp_path / "a/b/step-00000001")
    assert steps(distckpt.list_checkpoints(root)) == [1]
    save_file(3, f"{root}/c/d.pt")
    assert torch.load(tmp_path / "a/b/c/d.pt") == 3


def test_a_url_that_path_has_mangled_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointPathError, match="gs://bucket/run"):
        CheckpointManager(Path("gs://bucket/run"), {"x": {}})
    with pytest.raises(CheckpointPathError, match=r"s3://bucket/a\.pt"):
        save_file({}, Path("s3://bucket/a.pt"))
    assert names(tmp_path) == []


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "tp"])
def test_save_file_gathers_shards_into_either_format(tmp_path, strategy):
    def rank_main(rank):
        state = build(strategy)
        weights = getattr(state["model"], "module", state["model"]).state_dict()
        save_file(weights, tmp_path / "model.safetensors")
        save_file({"model": weights, "more": [(weights["gain"], rank)]}, tmp_path / "model.pt")
        return whole(state)["model"]

    expected = run_ranks(3, rank_main)[0]
    assert_same(load_file(tmp_path / "model.safetensors"), expected)
    assert_same(torch.load(tmp_path / "model.pt"), {"model": expected, "more": [(expected["gain"], 0)]})


def test_save_file_takes_whatever_torch_save_takes(tmp_path):
    shared = torch.arange(3_000_000)
    save_file(
        Pair({"a": shared, "b": shared, "s": torch.eye(2).to_sparse()}, torch.nn.Linear(1, 1)), tmp_path / "x"
    )
    tensors, module = torch.load(tmp_path / "x", weights_only=False)
    assert tensors["a"] is tensors["b"] and torch.equal(tensors["a"], shared)
    assert tensors["s"].is_sparse and isinstance(module, torch.nn.Linear)


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return {"w": tensor}


@pytest.mark.parametrize(
    ("name", "make", "text"),
    [
        ("a.pt", freed, "'w' needs 16 bytes"),
        ("a.pt", lambda: SimpleNamespace(**freed()), "inside an object needs 16 bytes"),
        ("a.pt", lambda: {"w": torch.ones(2, device="meta")}, "meta device"),
        ("a.pt", lambda: {"f": lambda: 0}, "torch.save cannot"),
        ("a.safetensors", lambda: {"epoch": 3}, "'epoch' is a int"),
        ("a.safetensors", lambda: torch.nn.Linear(1, 1), "state_dict"),
        ("a.safetensors", lambda: {"z": torch.ones(1, dtype=torch.complex128)}, "complex128"),
    ],
)
def test_save_file_refuses_what_would_not_load_and_keeps_the_old_file(tmp_path, name, make, text):
    (tmp_path / name).write_text("old")
    with pytest.raises(UnsupportedValueError, match=text):
        save_file(make(), tmp_path / name)
    assert (names(tmp_path), (tmp_path / name).read_text()) == ([name], "old")


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize("operation", ["write", "fsync", "replace"])
def test_a_failed_save_file_leaves_the_old_file_and_nothing_else(tmp_path, name, operation):
    (tmp_path / name).write_text("old")

    def rank_main(rank):
        for each in (operation, "writev") if operation == "write" else (operation,):
            intercept(pytest.MonkeyPatch(), each, tmp_path, refusal(errno.ENOSPC))
        with pytest.raises(StorageError, match=r"rank 0 could not write .*no space left"):
            save_file({"w": torch.ones(1 << 20)}, tmp_path / name)

    run_ranks(2, rank_main)
    assert (names(tmp_path), (tmp_path / name).read_text()) == ([name], "old")


def test_a_killed_save_file_leaves_the_old_file(tmp_path):
    (tmp_path / "a.pt").write_text("old")

    def rank_main(rank):
        intercept(pytest.MonkeyPatch(), "fsync", tmp_path, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        save_file({"w": torch.ones(10)}, tmp_path / "a.pt")

    assert try_ranks(1, rank_main)[0].exitcode == -signal.SIGKILL
    assert (tmp_path / "a.pt").read_text() == "old"


def test_save_file_never_takes_a_shard_for_the_whole(tmp_path):
    def rank_main(rank):
        state = build("fsdp2")
        weights = state["model"].state_dict()
        for hidden in (SimpleNamespace(weights=weights), state["model"], state["optimizer"]):
            with pytest.raises(UnsupportedValueError):
                save_file(hidden, tmp_path / "hidden.pt")
        save_file(UserDict(weights), tmp_path / "model.safetensors")
        return whole(state)["model"]

    expected = run_ranks(2, rank_main)[0]
    assert names(tmp_path) == ["model.safetensors"]
    assert_same(load_file(tmp_path / "model.safetensors"), expected)
