"""Tensors are read in place, so a load that finds damage has already changed them."""

import weakref
from pathlib import Path

import pytest
import torch

from distckpt import CheckpointError, CheckpointManager, CorruptCheckpointError
from distckpt.format.reader import CheckpointReader
from tests.core.helpers import names
from tests.support.models import assert_same, build, train, whole


def damage(checkpoint, item):
    (file,) = Path(checkpoint.path, item).glob("*.safetensors")
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_half_loaded_objects_cannot_be_saved_until_a_load_has_filled_them(tmp_path):
    state = build()
    with CheckpointManager(tmp_path, state) as manager:
        train(state)
        damage(manager.save(1), "model")
        manager.save(2)
        with pytest.raises(CorruptCheckpointError, match="partly overwritten"):
            manager.load(1)
        manager.load(2, only=["optimizer"])
        with pytest.raises(CheckpointError, match="left 'model' partly overwritten"):
            manager.save(2)
        assert names(tmp_path) == ["step-00000001", "step-00000002"]
        manager.resume()
        assert manager.save(3).committed


def test_a_lenient_fallback_never_leaves_damaged_bytes_in_what_the_older_step_lacks(tmp_path):
    state = build()
    with CheckpointManager(tmp_path, state) as manager:
        manager.save(1)
        state["ema"] = torch.ones(4)
        damage(manager.save(2), "ema")
        with pytest.raises(CheckpointError, match="left 'ema' partly overwritten"):
            manager.resume(strict=False)


def test_a_lenient_fallback_works_where_both_steps_lack_the_same(tmp_path):
    state = build()
    with CheckpointManager(tmp_path, state) as manager:
        manager.save(1)
        expected = whole(state)["model"] | {"added": torch.ones(1)}
        train(state)
        damage(manager.save(2), "model")
        state["model"].register_buffer("added", torch.ones(1))
        assert manager.resume(strict=False) == 1
    assert_same(whole(state)["model"], expected)


def test_a_fallback_first_frees_what_the_failed_attempt_allocated(tmp_path, monkeypatch):
    state = build()
    with CheckpointManager(tmp_path, state) as manager:
        train(state)
        manager.save(1)
        damage(manager.save(2), "optimizer")
    fill, allocated = CheckpointReader.fill, []

    def watching(reader, targets):
        assert not any(tensor() is not None for tensor in allocated)
        allocated.extend(weakref.ref(pieces[0].data) for pieces in targets["optimizer"].values())
        fill(reader, targets)

    monkeypatch.setattr(CheckpointReader, "fill", watching)
    with CheckpointManager(tmp_path, build(seed=1)) as manager:
        assert manager.resume() == 1
    assert allocated
