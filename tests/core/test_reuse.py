import errno
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import distckpt
from distckpt import CheckpointManager
from tests.support.models import assert_same, whole, wrap
from tests.support.ranks import run_ranks
from tests.support.servers import s3  # noqa: F401
from tests.support.stores import intercept, refusal


def mostly_frozen(strategy="none", seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(400, 400).requires_grad_(False) for _ in range(4)), nn.Linear(400, 8))
    return {"model": wrap(model, strategy)}


def nudge(state, layer=-1):
    with torch.no_grad():
        getattr(state["model"], "module", state["model"])[layer].weight.add_(1)


def new_share(checkpoint):
    """The part of a checkpoint's bytes that it shares with no other."""
    files = [path.stat() for path in Path(checkpoint.path).rglob("*") if path.is_file()]
    return sum(file.st_size for file in files if file.st_nlink == 1) / checkpoint.size_bytes


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize(
    ("strategy", "format"), [("ddp", "full"), ("ddp", "sharded"), ("fsdp2", "sharded"), ("fsdp2", "full")]
)
def test_a_frozen_backbone_is_linked_and_outlives_its_source(tmp_path, strategy, format, async_save):
    def rank_main(rank, seed):
        state = mostly_frozen(strategy, seed)
        with CheckpointManager(
            tmp_path, state, format=format, reuse_unchanged=True, async_save=async_save
        ) as manager:
            first = manager.resume() + 1
            for step in (first, first + 1):
                nudge(state)
                manager.save(step)
        return whole(state)

    run_ranks(2, rank_main, 0)
    expected = run_ranks(2, rank_main, 1)[0]
    *older, newest = checkpoints = distckpt.list_checkpoints(tmp_path)
    assert [new_share(each) < 0.05 for each in checkpoints] == [True] * 4
    for checkpoint in older:
        shutil.rmtree(checkpoint.path)
    assert_same(distckpt.read(newest.path, only=["model"]), expected)


def test_content_decides_not_requires_grad(tmp_path):
    state = {"x": {"still": torch.rand(500_000), "moving": torch.rand(100)}} | mostly_frozen()
    with CheckpointManager(tmp_path, state, reuse_unchanged=True) as manager:
        for step in (1, 2, 3):
            nudge(state, layer=0)
            state["x"]["moving"] += 1
            saved = manager.save(step)
            assert_same(distckpt.read(saved.path, only=list(state)), whole(state))
    assert new_share(saved) < 0.16  # one layer of four


def test_the_same_bytes_in_another_shape_are_not_reused(tmp_path):
    state = {"x": {"w": torch.zeros(6, 4)}}
    with CheckpointManager(tmp_path, state, reuse_unchanged=True) as manager:
        for step, tensor in enumerate(
            [torch.zeros(6, 4), torch.zeros(4, 6), torch.zeros(4, 6, dtype=torch.int32)]
        ):
            state["x"]["w"] = tensor
            saved = manager.save(step)
            (file,) = Path(saved.path, "x").iterdir()
            assert file.stat().st_nlink == 1


@pytest.mark.parametrize("victim", ["model/*", "part-*"])
@pytest.mark.parametrize("damage", ["flip", "delete"])
def test_a_damaged_file_is_never_carried_forward(tmp_path, victim, damage):
    state = mostly_frozen()
    with CheckpointManager(tmp_path, state, reuse_unchanged=True, keep_last=1) as manager:
        file = max(Path(manager.save(1).path).glob(victim), key=lambda path: path.stat().st_size)
        data = file.read_bytes()
        file.unlink() if damage == "delete" else file.write_bytes(
            data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        )
        manager.save(2)
    assert_same(distckpt.read(tmp_path, only=["model"]), whole(state))


def test_storage_without_links_gets_the_tensors_written(tmp_path, monkeypatch):
    intercept(monkeypatch, "link", tmp_path, refusal(errno.ENOTSUP))
    state = mostly_frozen()
    with CheckpointManager(tmp_path, state, reuse_unchanged=True) as manager:
        manager.save(1)
        assert new_share(manager.save(2)) == 1
    assert_same(distckpt.read(tmp_path, only=["model"]), whole(state))


def test_a_bucket_copies_them_server_side(s3, monkeypatch):  # noqa: F811
    from distckpt.storage import open_directory

    kind, uploaded = type(open_directory(s3.url, s3.options)), []
    write = kind.write
    monkeypatch.setattr(kind, "write", lambda *args: (uploaded.append(args[3]), write(*args))[1])
    state = mostly_frozen()
    with CheckpointManager(
        s3.url, state, reuse_unchanged=True, keep_last=1, storage_options=s3.options
    ) as manager:
        manager.save(1)
        nudge(state)
        uploaded.clear()
        size = manager.save(2).size_bytes
    assert 0 < sum(uploaded) < 0.05 * size
    assert_same(distckpt.read(s3.url, only=["model"], storage_options=s3.options), whole(state))
