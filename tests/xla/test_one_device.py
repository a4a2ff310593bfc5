"""One XLA device, as in Colab."""

import threading

import pytest
import torch
from safetensors.torch import load_file

import distckpt
from distckpt.saving.staging import Stage
from tests.core.test_coordination import on_data_writes
from tests.support.ranks import run_alone
from tests.xla import training
from tests.xla.training import STEPS, assert_same, build, contents, train, train_step

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module")
def uninterrupted(xla, tmp_path_factory):
    return xla.alone(train, 0, tmp_path_factory.mktemp("plain"))[1]


@pytest.mark.parametrize("async_save", [False, True])
def test_a_save_in_the_middle_of_a_step_changes_nothing_and_resumes_exactly(
    xla, tmp_path, uninterrupted, async_save
):
    assert_same(xla.alone(train, 0, tmp_path, save_at=2, async_save=async_save), (0, uninterrupted))
    assert_same(xla.alone(train, 0, tmp_path, seed=1), (2, uninterrupted))


def test_a_checkpoint_from_xla_loads_without_it(xla, tmp_path):
    _, saved = xla.alone(train, 0, tmp_path, save_at=STEPS)
    assert_same(run_alone(training.load_on_cpu, tmp_path), saved)


def load_and_step(root):
    state = build(1)
    distckpt.load(root, state)
    loaded = contents(state)
    devices = {
        key: value.device.type for own in state["optimizer"].state.values() for key, value in own.items()
    }
    train_step(state, 3)
    return loaded, devices, contents(state)


def test_a_checkpoint_from_the_cpu_trains_on_xla(xla, tmp_path):
    saved = run_alone(training.save_from_cpu, tmp_path)
    loaded, devices, stepped = xla.alone(load_and_step, tmp_path)
    assert_same(loaded, saved)
    assert devices == {"step": "cpu", "exp_avg": "xla", "exp_avg_sq": "xla"}
    assert stepped["head.weight/step"] == 3
    assert not torch.equal(stepped["head.weight"], saved["head.weight"])


def samples():
    dtypes = (torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8, torch.bool)
    tensors = {str(dtype): torch.arange(6).reshape(2, 3).to(dtype) for dtype in dtypes}
    return tensors | {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "turned": torch.eye(2, 3).T}


def round_trip(root):
    state = {"values": {key: value.to("xla") for key, value in samples().items()}}
    with distckpt.CheckpointManager(root, state) as manager:
        manager.save(1)
        for value in state["values"].values():
            value.zero_()
        manager.load()
    assert all(value.is_xla for value in state["values"].values())
    return {key: value.cpu() for key, value in state["values"].items()}


def test_every_kind_of_tensor_returns_to_the_device(xla, tmp_path):
    assert_same(xla.alone(round_trip, tmp_path), samples())


def count_transfers(root):
    import torch_xla
    from torch_xla.debug import metrics

    model = torch.nn.ParameterList(torch.randn(5 + index) for index in range(200)).to("xla")
    with distckpt.CheckpointManager(root, {"model": model}) as manager:
        with torch.no_grad():
            for parameter in model:
                parameter.neg_()
        torch_xla.sync()
        metrics.clear_all()
        manager.save(1)
        manager.load()
    return [metrics.metric_data(name)[0] for name in ("TransferFromDeviceTime", "TransferToDeviceTime")]


def test_hundreds_of_tensors_move_in_a_few_transfers(xla, tmp_path):
    assert max(xla.alone(count_transfers, tmp_path)) < 15


def load_a_damaged_checkpoint(root):
    state = build(1)
    before = contents(state)
    with pytest.raises(distckpt.CorruptCheckpointError):
        distckpt.load(root, state)
    return contents(state), before


def test_a_damaged_checkpoint_never_reaches_the_device(xla, tmp_path):
    run_alone(training.save_from_cpu, tmp_path)
    victim = next(tmp_path.glob("*/model/*.safetensors"))
    data = victim.read_bytes()
    victim.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert_same(*xla.alone(load_a_damaged_checkpoint, tmp_path))


def save_files(folder):
    state = build(0)
    train_step(state, 1)
    for name in ("weights.pt", "weights.safetensors"):
        distckpt.save_file(state["model"].state_dict(), folder / name)
    return {key: value.cpu() for key, value in state["model"].state_dict().items()}


def test_save_file_writes_cpu_tensors(xla, tmp_path):
    weights = xla.alone(save_files, tmp_path)
    assert_same(dict(torch.load(tmp_path / "weights.pt")), weights)
    stored = load_file(tmp_path / "weights.safetensors")
    assert_same(stored | {"second.weight": stored["first.weight"]}, weights)


def save_while_changing(root):
    staged, copy, gate = [], Stage.copy, threading.Event()
    Stage.copy = lambda self, tensors: staged.extend(each.shape for each in tensors) or copy(self, tensors)
    on_data_writes(pytest.MonkeyPatch(), root, gate.wait)
    host = torch.ones(7, 3)
    values = {"uploaded": host.to("xla"), "computed": torch.ones(7, 5, device="xla"), "host": host}
    with distckpt.CheckpointManager(root, {"values": values}, async_save=True) as manager:
        manager.save(1)
        for tensor in values.values():
            tensor.add_(1).cpu()
        gate.set()
    return [tuple(shape) for shape in staged if len(shape) == 2]


def test_an_async_save_does_not_copy_the_host_copies_again(xla, tmp_path):
    assert xla.alone(save_while_changing, tmp_path) == [(7, 3)]
    assert [each.unique().tolist() for each in distckpt.read(tmp_path)["values"].values()] == [[1]] * 3
