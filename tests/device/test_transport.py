"""Bulk data in a job whose process group has no backend for the CPU, as under NCCL alone."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from distckpt import CheckpointManager
from tests.core.test_sharing import count_bytes, on_disk
from tests.device.stand_in import NAME
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("async_save", [False, True])
def test_device_tensors_cross_over_gloo_though_the_job_has_no_gloo_group(tmp_path, async_save):
    def rank_main(rank):
        on_disk(tmp_path, rank)
        dist.init_process_group(f"{NAME}:gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1, device="cpu"))
        expected = torch.arange(1 << 19, device="cpu")
        own, common = (expected + rank).to(NAME), expected.to(NAME)
        sharded = DTensor.from_local(own, init_device_mesh(NAME, (3,)), [Shard(0)])
        state, counts = {"x": {"sharded": sharded, "common": common}}, count_bytes()
        with CheckpointManager("run", state, format="full", async_save=async_save) as manager:
            manager.save(1)
            own.zero_(), common.zero_()
            manager.resume()
        assert torch.equal(own.cpu(), expected + rank) and torch.equal(common.cpu(), expected)
        return counts["received"] // expected.nbytes, counts["read"] // expected.nbytes

    assert run_ranks(3, rank_main, process_group=False) == [(2, 2), (2, 1), (2, 1)]
