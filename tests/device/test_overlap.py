"""Blocking saves and loads keep the device copying while they write and read."""

import errno
import os
from pathlib import Path

import pytest
import torch

import distckpt
from distckpt import CheckpointManager, CorruptCheckpointError
from distckpt.format import pinned, writer
from distckpt.format.datafile import VerifiedFile
from distckpt.format.memory import SLAB
from tests.device.stand_in import NAME
from tests.state.harness import load, save
from tests.support.stores import intercept

ops = torch.ops.stand_in
FLOATS = SLAB // 4


def on_host():
    """Tensors that take several slabs, share one, or take none."""
    with torch.device("cpu"):
        return {
            "long": torch.rand(3 * FLOATS + 5),
            "transposed": torch.rand(1500, 1500).T,
            "scalar": torch.tensor(3.0),
            "empty": torch.rand(0, 4),
            **{f"odd {at}": torch.randint(99, (at,), dtype=torch.int8) for at in range(1, 5)},
            **{f"small {at}": torch.rand(FLOATS // 10, dtype=torch.float64) for at in range(8)},
        }


def spread(tensors, change=lambda tensor: tensor):
    """Over both devices and the host, which then meet in one file."""
    places = [NAME, f"{NAME}:1", NAME, "cpu"]
    return {key: change(each).to(places[at % 4]) for at, (key, each) in enumerate(tensors.items())}


def is_same(found, expected):
    return all(torch.equal(found[key].cpu(), each) for key, each in expected.items())


def survives_a_save(root, **options):
    save(root, {"x": spread(expected := on_host())}, **options)
    return is_same(distckpt.read(root)["x"], expected)


def survives_a_load(root):
    save(root, {"x": (expected := on_host())})
    load(root, {"x": (live := spread(expected, torch.zeros_like))})
    return is_same(live, expected)


@pytest.mark.parametrize("survives", [survives_a_save, survives_a_load])
@pytest.mark.parametrize("can_pin", [True, False])
def test_every_byte_arrives(tmp_path, survives, can_pin):
    if not can_pin:
        pinned.allocate = lambda size, pinned, real=pinned.allocate: real(size, False)
    assert survives(tmp_path) and bool(ops.locked_bytes()) == can_pin


@pytest.mark.parametrize("survives", [survives_a_save, survives_a_load])
def test_a_missing_wait_for_a_buffer_would_show(tmp_path, survives):
    pinned._Buffer.mark = lambda self: None
    assert not survives(tmp_path)


def test_the_next_slab_is_on_its_way_while_one_is_written(tmp_path):
    def write(real, descriptor, data):
        if "/w/" in os.readlink(f"/proc/self/fd/{descriptor}") and len(data) > 4096:
            started.add((ops.downloaded_bytes() - before) // SLAB)
        return real(descriptor, data)

    weights, started, before = torch.rand(4 * FLOATS), set(), ops.downloaded_bytes()
    intercept(pytest.MonkeyPatch(), "write", tmp_path, write)
    save(tmp_path, {"w": weights})
    assert started == {2, 3, 4}


def test_the_last_slab_is_on_its_way_while_the_next_is_read(tmp_path):
    def read_into(self, extent, *rest, real=VerifiedFile.read_into):
        if extent.size == 4 * SLAB:
            events.append("read")
        real(self, extent, *rest)

    def wait(self, real=pinned._Buffer.wait):
        events.extend(["wait"] * bool(self._events or self._devices))
        real(self)

    save(tmp_path, {"w": torch.ones(4 * FLOATS, device="cpu")})
    events, VerifiedFile.read_into, pinned._Buffer.wait = [], read_into, wait
    load(tmp_path, {"w": torch.zeros(4 * FLOATS)})
    assert events == ["read", "read", "wait", "read", "wait", "read", "wait", "wait"]


def test_files_take_turns_with_the_same_buffers(tmp_path):
    writer.FILE_BYTES = 1000
    state = {"x": {at: torch.rand(1000) for at in range(20)}}
    save(tmp_path, state)
    assert len(list(tmp_path.glob("*/x/*"))) == 20 and ops.locked_bytes() == 2 * SLAB
    load(tmp_path, state)
    assert ops.locked_bytes() == 4 * SLAB  # unlike CUDA, the stand-in hands out no cached memory


def test_a_write_that_is_tried_again_starts_from_its_first_slab(tmp_path):
    def write(real, descriptor, data):
        if os.fstat(descriptor).st_size > SLAB and faults:
            raise faults.pop()
        return real(descriptor, data)

    faults = [OSError(errno.EIO, "")]
    intercept(pytest.MonkeyPatch(), "write", tmp_path, write)
    assert survives_a_save(tmp_path) and not faults


def test_unchanged_files_and_nan_are_found_on_a_device(tmp_path):
    model = torch.nn.ParameterList([torch.rand(2 * FLOATS), torch.rand(9)])
    model[0].requires_grad_(False)
    with CheckpointManager(tmp_path, {"model": model}, reuse_unchanged=True, keep_last=1) as manager:
        manager.save(1)
        model[1].data.fill_(torch.nan)
        manager.save(2)
        assert [each.step for each in manager.checkpoints()] == [1, 2]
        assert manager.stats()["checkpoint/bytes_written"] < SLAB


def test_a_load_casts_as_the_host_does(tmp_path):
    save(tmp_path, {"model": (model := torch.nn.Linear(30, 30))})
    load(tmp_path, {"model": (half := torch.nn.Linear(30, 30).bfloat16())})
    assert torch.equal(half.weight.cpu(), model.weight.cpu().bfloat16())


def test_no_copy_of_a_failed_load_lands_later(tmp_path):
    save(tmp_path, {"w": torch.ones(2 * FLOATS, device="cpu")})
    (file,) = Path(tmp_path).glob("*/w/*")
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    with pytest.raises(CorruptCheckpointError):
        load(tmp_path, {"w": (weights := torch.zeros(2 * FLOATS))})
    with torch.Stream(NAME) as side:
        ops.fill_late(weights, 7)
    side.synchronize()
    torch.accelerator.synchronize()
    assert weights.cpu().unique().tolist() == [7]
