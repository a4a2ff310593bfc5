"""Bulk data between replicas that are threads of one process, and have no process group."""

import pytest
import torch

import distckpt
from distckpt.comm.connections import GlooConnection

pytestmark = pytest.mark.xla

SIZE = 1 << 19


def save_and_resume(rank, root, async_save):
    import torch_xla

    received = []
    if rank == 0:
        receive = GlooConnection.receive
        GlooConnection.receive = lambda self, into: received.append(len(into)) or receive(self, into)
    state = {"x": {"own": torch.full((SIZE,), float(rank)).to(torch_xla.device())}}
    with distckpt.CheckpointManager(root, state, format="full", async_save=async_save) as manager:
        manager.save(1)
        state["x"]["own"].fill_(9)
        manager.resume()
    return state["x"]["own"].cpu().unique().tolist(), sum(received)


@pytest.mark.parametrize("async_save", [False, True])
def test_thread_replicas_send_their_tensors_over_gloo(xla, tmp_path, async_save):
    values, received = zip(*xla.replicas(4, save_and_resume, tmp_path, async_save), strict=True)
    assert values == ([0], [1], [2], [3])
    assert received[0] == 3 * SIZE * 4
