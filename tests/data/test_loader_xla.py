"""ResumableLoader on torch_xla's replicas, which have no process group."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from distckpt import CheckpointManager, ResumableLoader
from tests.xla.conftest import xla  # noqa: F401

pytestmark = pytest.mark.xla


def one_batch(rank, root):
    loader = ResumableLoader(range(16), 2, collate_fn=list)
    with CheckpointManager(root, {"loader": loader}) as manager, ThreadPoolExecutor(1) as helper:
        step = manager.resume()
        batch = helper.submit(next, iter(loader)).result()  # to XLA, any helper thread is rank 0
        manager.save(step + 1)
    return batch


def test_replicas_divide_the_data_and_resume_on_another_number(xla, tmp_path):  # noqa: F811
    assert xla.replicas(4, one_batch, tmp_path) == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert xla.replicas(2, one_batch, tmp_path) == [[8, 10], [9, 11]]
