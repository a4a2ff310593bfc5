"""What only a device can show: streams, pinned memory, and where tensors and their fingerprints are."""

import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

import distckpt
from distckpt import CheckpointManager
from distckpt.format.snapshot import Piece
from distckpt.loading import pipeline as loading
from distckpt.saving import pipeline as saving
from distckpt.saving import single_file, staging
from distckpt.state import fingerprint
from tests.core.test_coordination import on_data_writes
from tests.device.stand_in import NAME
from tests.state.harness import build, check_resume, load, on, save
from tests.support.models import assert_same, wrap

ops = torch.ops.stand_in
PLACES = {
    "this device": {},
    "the other device": {"device": f"{NAME}:1"},
    "pinned": {"device": "cpu", "pin_memory": True},
}


def soon(value, place="this device"):
    """Zeros, which a kernel that is queued on a side stream will fill with `value`."""
    tensor = torch.zeros(4, **PLACES[place])
    with torch.Stream(NAME if tensor.is_cpu else tensor.device):
        ops.fill_late(tensor, value)
    return tensor


def saved(root, tensor, **options):
    save(root, {"w": tensor}, **options)
    return distckpt.read(root)["w"].tolist()


def filed(root, tensor):
    distckpt.save_file({"w": tensor}, root / "w.safetensors")
    return load_file(root / "w.safetensors")["w"].tolist()


def loaded(root, tensor):
    save(root, {"w": torch.ones(4, device="cpu")})
    load(root, {"w": tensor})
    for index in range(2):
        torch.accelerator.synchronize(index)
    return tensor.tolist()


CALLS = {
    "save": (saved, 1.0, saving),
    "async save": (partial(saved, async_save=True), 1.0, saving),
    "the copy of an async save": (partial(saved, async_save=True), 1.0, staging),
    "save_file": (filed, 1.0, single_file),
    "load": (loaded, 2.0, loading),
}
"""A call that should give ones, what the pending kernel writes, and the module that has to wait."""


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("call", ["save", "async save", "save_file", "load"])
def test_a_call_comes_after_what_other_streams_have_queued(tmp_path, call, place):
    work, value, _ = CALLS[call]
    assert work(tmp_path, soon(value, place)) == [1] * 4


@pytest.mark.parametrize("call", CALLS)
def test_any_missing_synchronisation_would_show(tmp_path, call):
    work, value, module = CALLS[call]
    module.synchronize = lambda tensors: None
    assert work(tmp_path, soon(value)) != [1] * 4


def test_replicas_are_fingerprinted_after_what_is_queued(tmp_path):
    def run():
        model, fresh = (wrap(nn.Linear(1, 4), "ddp") for _ in range(2))
        with CheckpointManager(tmp_path, {"model": model}, async_save=True) as manager:
            for step in (1, 2):
                with torch.Stream(NAME):
                    ops.fill_late(model.module.bias, (step - 1) * dist.get_rank())
                manager.save(step)
        load(tmp_path, {"model": fresh})
        return fresh.module.bias.tolist()

    assert on(2, run) == [[0] * 4, [1] * 4]


@pytest.mark.parametrize("async_save", [False, True])
def test_only_a_replicas_share_leaves_its_device(tmp_path, async_save):
    def run():
        model = wrap(nn.Sequential(*(nn.Linear(500, 500, bias=False) for _ in range(4))), "ddp")
        before = ops.downloaded_bytes()
        save(tmp_path, {"model": model}, format="sharded", async_save=async_save)
        return round((ops.downloaded_bytes() - before) / 1e6, 1)

    assert on(2, run) == [2, 2]


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex128])
def test_a_fingerprint_is_the_same_on_the_host_and_on_each_device(dtype):
    fingerprint._DEVICE_SLAB = 1000
    tensors = [
        torch.randn(shape, device="cpu").to(dtype) for shape in [(), (5, 3), (5, 3), (9000,), (70, 90)]
    ]
    pieces = [
        Piece((7,) * each.ndim, each.to(device)) for device in ("cpu", NAME, f"{NAME}:1") for each in tensors
    ]
    found = fingerprint.fingerprints(pieces)
    assert found == found[:5] * 3 and len(set(found[2:5])) == 3


def test_the_buffer_is_pinned_once_and_unlocked_when_it_is_no_longer_needed(tmp_path):
    values, locked = {"w": torch.rand(1000)}, []
    with CheckpointManager(tmp_path, {"values": values}, async_save=True) as manager:
        for step, size in enumerate([100_000, 100_000, 1_000_000]):
            values["w"] = torch.rand(size)
            manager.save(step)
            locked.append(ops.locked_bytes())
    assert 400_000 <= locked[0] == locked[1] < 4_000_000 <= locked[2] <= locked[0] + (1 << 22)
    assert ops.locked_bytes() == 0


def test_the_buffer_is_unlocked_after_a_write_that_outlasts_the_manager(tmp_path, monkeypatch):
    gate = threading.Event()
    on_data_writes(monkeypatch, tmp_path, gate.wait)
    with (
        pytest.raises(KeyError),
        CheckpointManager(tmp_path, {"w": torch.ones(4)}, async_save=True) as manager,
    ):
        manager.save(1)
        raise KeyError
    (writer,) = [each for each in threading.enumerate() if each.name == "distckpt-save"]
    assert ops.locked_bytes() > 0
    gate.set()
    writer.join()
    assert ops.locked_bytes() == 0 and distckpt.read(tmp_path)["w"].tolist() == [1] * 4


def test_an_async_save_goes_on_where_memory_cannot_be_pinned(tmp_path):
    def empty(*shape, pin_memory=False, real=torch.empty, **options):
        if pin_memory:
            raise RuntimeError("out of memory")
        return real(*shape, **options)

    torch.empty = empty
    assert saved(tmp_path, soon(1.0), async_save=True) == [1] * 4


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_optimizer_state_returns_to_the_devices_that_it_was_on(tmp_path, options):
    def observe(state):
        return [[str(each.device) for each in own.values()] for own in state["optimizer"].state.values()]

    make = partial(build, "none", optimizer=lambda model: torch.optim.AdamW(model.parameters(), **options))
    devices = check_resume(tmp_path, 0, make, observe=observe)
    assert devices[0] == [f"{NAME}:0" if options else "cpu", f"{NAME}:0", f"{NAME}:0"]


def test_fsdp2_with_cpu_offload_resumes(tmp_path):
    check_resume(tmp_path, 2, partial(build, "fsdp2", offload_policy=CPUOffloadPolicy()), async_save=True)


def test_generators_and_new_tensors_follow_a_rank_to_another_device(tmp_path):
    torch.manual_seed(1)
    save(tmp_path, {"model": nn.Linear(2, 2), "values": {"w": torch.ones(2)}})
    expected = torch.rand(3)
    torch.manual_seed(2)
    torch.accelerator.set_device_index(1)
    load(tmp_path, {"model": nn.Linear(2, 2), "values": (values := {})})
    assert values["w"].device == torch.device(NAME, 1)
    assert_same(torch.rand(3), expected)
