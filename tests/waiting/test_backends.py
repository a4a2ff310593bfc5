"""Process groups that do not carry a store as gloo's and NCCL's do."""

import pytest
import torch
import torch.distributed as dist

from distckpt import CheckpointError, CheckpointManager
from tests.support.ranks import run_ranks


class InPython(dist.ProcessGroup):
    """Made as torch_xla makes its own."""

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name


def join(rank, store):
    dist.Backend.register_backend("python", lambda _, *place: InPython(*place[:2]), devices="cpu")
    dist.init_process_group("python", store=store, rank=rank, world_size=2)


def save_and_resume(rank, root):
    own = torch.tensor(rank)
    with CheckpointManager(root, {"x": {"own": own}}) as manager:
        manager.save(1)
        own.fill_(9)
        return manager.resume(), int(own)


def test_a_group_that_is_written_in_python_can_checkpoint(tmp_path):
    def rank_main(rank):
        join(rank, dist.FileStore(str(tmp_path / "store"), 2))
        return save_and_resume(rank, tmp_path / "run")

    assert run_ranks(2, rank_main, process_group=False) == [(1, 0), (1, 1)]


def test_a_group_with_the_placeholder_store_of_mpi_is_refused_with_a_remedy(tmp_path):
    def rank_main(rank):
        join(rank, dist.Store())
        with pytest.raises(CheckpointError, match=r"has no store.*init_process_group with \"gloo\""):
            CheckpointManager(tmp_path / "run", {"x": {}})
        dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        return save_and_resume(rank, tmp_path / "run")

    assert run_ranks(2, rank_main, process_group=False) == [(1, 0), (1, 1)]
