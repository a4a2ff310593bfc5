"""A run that diverges keeps a checkpoint from before it did."""

import math

import pytest
import torch

import distckpt
from distckpt import CheckpointManager
from distckpt.cli import main
from distckpt.format.datafile import DTYPES
from distckpt.format.memory import bytes_of
from distckpt.format.writer import _has_nan
from tests.core.helpers import steps
from tests.support.models import build, train
from tests.support.ranks import run_ranks

nan = math.nan


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", [name for name in DTYPES if "float" in name or "complex" in name])
def test_the_scan_agrees_with_torch(name):
    dtype = getattr(torch, name, None)
    if dtype is None or name == "float4_e2m1fn_x2":
        pytest.skip("it has no NaN, or this torch lacks it")
    bits = torch.randint(
        256, (3000, dtype.itemsize), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    bits[::3, -1] |= 0x7F  # the top of the range, where the NaNs are
    special = torch.tensor([math.inf, -math.inf, nan, -nan, -0.0]).to(dtype).view(torch.uint8)
    values = torch.cat([bits.flatten(), special]).view(dtype)
    expected = values.to(torch.complex128 if dtype.is_complex else torch.float64).isnan().tolist()
    assert [_has_nan(bytes_of(each), name) for each in values.split(1)] == expected
    assert _has_nan(bytes_of(values), name) and not all(expected)


@pytest.mark.parametrize("options", [{}, {"async_save": True, "reuse_unchanged": True}])
@pytest.mark.parametrize("metrics", [None, {"loss": 1.0}])
@pytest.mark.parametrize("spoiled", ["model", "optimizer", "buffer", "value"])
def test_the_last_step_without_nan_in_the_weights_survives(tmp_path, caplog, spoiled, metrics, options):
    model = torch.nn.BatchNorm1d(4)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    tensors = {"model": model.bias.data, "optimizer": optimizer.state[model.bias]["exp_avg"]}
    tensors |= {"buffer": model.running_mean, "value": torch.zeros(4)}
    state = {"model": model, "optimizer": optimizer, "value": tensors["value"]}
    for first in (1, 5):  # two jobs
        with CheckpointManager(tmp_path, state, keep_last=1, **options) as manager:
            manager.resume()
            for step in range(first, first + 4):
                if step == 3:
                    tensors[spoiled][-1] = nan
                manager.save(step, metrics)
    assert main(["prune", str(tmp_path)]) == 0
    counts = spoiled in ("model", "optimizer")
    assert steps(distckpt.list_checkpoints(tmp_path)) == ([2, 8] if counts else [8])
    assert [each.getMessage()[:23] for each in caplog.records] == [
        f"step {step} has NaN in {spoiled}"[:23] for step in (3, 4) if counts
    ]
    assert caplog.text.count("load(2) goes back") == 2 * counts


@pytest.mark.parametrize("format", ["full", "sharded"])
def test_a_nan_in_one_ranks_shard_counts(tmp_path, format):
    def job(rank):
        train(state := build("fsdp2"))
        with CheckpointManager(tmp_path, state, keep_last=1, format=format) as manager:
            manager.save(1)
            if rank == 1:
                max(state["model"].parameters(), key=torch.numel).data.to_local().view(-1)[-1] = nan
            manager.save(2)
            manager.save(3)
            return steps(manager.checkpoints())

    assert run_ranks(2, job) == [[1, 3]] * 2


@pytest.mark.parametrize(
    ("saves", "kept"),
    [
        ([{"loss": 1, "f1": nan}] * 2 + [{"loss": nan, "f1": nan}] * 3, [2, 5]),
        ([{"loss": 1}, {}, {"loss": nan}, {}, {}], [1, 2, 5]),
        ([{"val": 1}, {"val": math.inf}, {"loss": 1}, {"loss": 1}, {"loss": 1}], [1, 5]),
        ([{"loss": 1}, {"loss": nan}, {"loss": 2}, {}], [3, 4]),
        ([{"a": 1, "b": nan}, {"a": nan, "b": 1}, {}], [1, 3]),
    ],
    ids=["always NaN", "omitted", "others stay finite", "recovered", "never all finite"],
)
def test_a_metric_counts_once_it_has_been_finite_and_by_its_last_value(tmp_path, saves, kept):
    for step, metrics in enumerate(saves, 1):
        with CheckpointManager(tmp_path, {"x": {}}, keep_last=1) as manager:
            manager.resume()
            manager.save(step, metrics)
    assert steps(manager.checkpoints()) == kept


def test_the_only_healthy_checkpoint_is_not_replaced_away(tmp_path, caplog):
    with CheckpointManager(tmp_path, {"weights": (weights := torch.ones(2))}, keep_last=1) as manager:
        healthy = manager.save(1).path
        weights[0] = nan
        manager.save(1)
        assert f"distckpt.load({healthy!r}, state) goes back" in caplog.text
        manager.save(2)
        assert manager.load(1).path == healthy and weights.tolist() == [1, 1]
