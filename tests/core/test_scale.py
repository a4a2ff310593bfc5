from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distckpt import CheckpointManager
from distckpt.comm import spreading, transport
from distckpt.comm.failures import compact, expanded
from distckpt.comm.store import Mailboxes, polls
from distckpt.errors import Code, Failure
from distckpt.format.datafile import BLOCK
from tests.core.test_sharing import count_bytes
from tests.support import crowd, simulation
from tests.support.ranks import run_alone, run_ranks


def test_documents_grow_no_faster_than_the_shards(tmp_path):
    shapes = {f"layers.{at}.weight": (1024, 8) for at in range(20)}
    few, many = (simulation.Job(tmp_path / str(ranks), shapes, ranks).document_sizes() for ranks in (16, 128))
    assert many["manifest"] <= 8 * few["manifest"]
    assert many["index"] <= 2 * few["index"]  # tensors share their layouts


def test_a_loading_rank_reads_only_the_blocks_that_it_needs(tmp_path):
    needed, read = simulation.Job(
        tmp_path, {"layers.0.weight": (84 * 1000, 2048)}, 84, moments=()
    ).load_one_tensor()
    assert needed <= read <= needed + 2 * BLOCK + 1024  # its rows begin and end inside a block


def test_traffic_at_rank_0_and_the_store_grows_no_faster_than_the_ranks(tmp_path):
    shapes = {"weight": (1 << 14, 1)}
    few, many = (run_alone(crowd.measure, tmp_path / str(ranks), shapes, ranks, True) for ranks in (24, 192))
    for work in ("start", "save", "failure"):
        for count in ("rank 0's bytes", "the store's bytes", "the store's requests"):
            # For each of the other ranks. Their numbers get longer.
            assert many[work][count] / 191 < 1.05 * few[work][count] / 23, (work, count)
    assert many["failure"]["largest command"] <= 16 << 10


@pytest.mark.parametrize("ranks", [1024, 16384])
def test_waiting_ranks_together_keep_to_what_a_store_can_answer(ranks):
    pauses = []
    list(islice(polls(ranks, sleep=pauses.append), 5))
    assert ranks / min(pauses) <= 100_001


@given(st.sets(st.integers(0, 40)), st.sets(st.integers(0, 40)))
def test_a_failure_keeps_its_ranks_through_the_store(ranks, others):
    failure = Failure(Code.STORAGE, "full", ranks=tuple(sorted(ranks)), others=tuple(sorted(others)))
    assert expanded(compact(failure)) == expanded(failure) == failure


def test_a_large_manifest_goes_down_a_tree_and_not_through_the_store(tmp_path):
    def rank_main(rank):
        state = {f"item{at}": {"x": torch.tensor([rank])} for at in range(20)}
        with CheckpointManager(tmp_path, state, format="sharded") as manager:
            manager.save(1)
            state["item7"]["x"].fill_(-1)
            spreading.MOST_THROUGH_THE_STORE, spreading._BRANCHES, transport.LARGEST_FETCH = 1000, 2, 5000
            counts, packed, pack = count_bytes(), [0], Mailboxes.pack
            Mailboxes.pack = lambda self, data: packed.append(len(data)) or pack(self, data)
            assert manager.resume() == 1 and state["item7"]["x"].item() == rank
        return counts["sent"], counts["received"], max(packed)

    sent, received, packed = zip(*run_ranks(4, rank_main), strict=True)
    size = received[1]
    assert size > 5000 and received == (0, size, size, size)
    assert [each // size for each in sent] == [2, 1, 0, 0] and max(packed) < size / 4
