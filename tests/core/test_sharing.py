"""State that many ranks need is read once, and no rank's traffic grows with their number."""

import os
import signal
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import distckpt
from distckpt import CheckpointManager, RankTimeoutError
from distckpt.comm import transport
from distckpt.comm.connections import GlooConnection
from distckpt.format.datafile import VerifiedFile
from distckpt.loading import sharing
from tests.support.ranks import run_ranks, try_ranks
from tests.support.servers import s3  # noqa: F401

SIZE = 6 * (1 << 20)
"""Of the weights of `Model`, nearly."""


class Model(nn.Module):
    def __init__(self, seed, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ParameterList(torch.rand(256, 256).to(dtype) for _ in range(20))
        self.transposed = nn.Parameter(torch.rand(512, 512).to(dtype).t())
        self.scalar, self.empty = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(0, 3))

    def equals(self, other):
        return all(torch.equal(a, b) for a, b in zip(self.parameters(), other.parameters(), strict=True))


def count_bytes():
    """What this rank reads from data files, and what it sends and receives over gloo."""
    counts = Counter()

    def count(owner, method, name):
        def counting(*arguments, real=getattr(owner, method)):  # noqa: B008
            counts[name] += len(arguments[-1])
            return real(*arguments)

        setattr(owner, method, counting)

    count(VerifiedFile, "read_into", "read")
    count(GlooConnection, "send", "sent")
    count(GlooConnection, "receive", "received")
    return counts


def on_disk(tmp_path, disk):
    (tmp_path / str(disk)).mkdir(exist_ok=True)
    os.chdir(tmp_path / str(disk))


def resume(root, rank, before_load=lambda: None, dtype=torch.float32, **options):
    own = torch.full((300_000,), float(rank))
    with CheckpointManager(root, {"model": Model(0), "own": {"x": own}}, **options) as manager:
        manager.save(1)
    model, own, counts = Model(rank + 1, dtype), torch.zeros_like(own), count_bytes()
    with CheckpointManager(root, {"model": model, "own": {"x": own}}, **options) as manager:
        before_load()
        assert manager.resume() == 1
    assert model.equals(Model(0, dtype)) and own.unique().tolist() == [rank]
    counts["read"] -= own.nbytes
    return counts


def test_ranks_split_the_reading_of_a_bucket(s3):  # noqa: F811
    def rank_main(rank):
        transport.LARGEST_FETCH = 200_000  # so that a tensor has several slabs
        return resume(s3.url, rank, storage_options=s3.options)

    counts = run_ranks(3, rank_main)
    assert SIZE < sum(each["read"] for each in counts) < 1.02 * SIZE
    for each in counts:
        assert each["read"] < SIZE / 2 and each["sent"] < SIZE and each["received"] < SIZE


@pytest.mark.parametrize("disks", [[0, 1], [0, 0, 1, 1, 2], [0, 1, 0, 2]], ids=str)
def test_on_separate_disks_no_rank_sends_the_model_twice(tmp_path, disks):
    def rank_main(rank):
        on_disk(tmp_path, disks[rank])
        return resume("run", rank, format="full")

    for rank, each in enumerate(run_ranks(len(disks), rank_main)):
        own_state = 0 if rank else 1_250_000 * len(disks)
        assert each["sent"] < 1.02 * SIZE + own_state
        assert each["read"] < (0.02 if disks[rank] else 1.02) * SIZE


def test_ranks_that_share_a_page_cache_exchange_nothing(tmp_path):
    for each in run_ranks(2, lambda rank: resume(tmp_path, rank)):
        assert each["read"] > SIZE and not each["sent"]


def test_a_rank_that_wants_another_dtype_reads_for_itself(tmp_path):
    def rank_main(rank):
        on_disk(tmp_path, rank)
        return resume("run", rank, dtype=torch.float64 if rank == 1 else torch.float32, format="full")["read"]

    assert [read > SIZE for read in run_ranks(3, rank_main)] == [True, True, False]


def test_hybrid_shards_are_shared_among_their_replicas(tmp_path):
    def rank_main(rank):
        on_disk(tmp_path, rank // 2)
        mesh = init_device_mesh("cpu", (2, 2))
        local = torch.arange(1 << 19) + rank % 2
        state = {"x": {"w": DTensor.from_local(local.clone(), mesh, [Replicate(), Shard(0)])}}
        with CheckpointManager("run", state, format="full") as manager:
            manager.save(1)
            state["x"]["w"].to_local().zero_()
            counts = count_bytes()
            manager.resume()
        assert torch.equal(state["x"]["w"].to_local(), local)
        return counts["read"] // local.nbytes

    assert run_ranks(4, rank_main) == [1, 1, 0, 0]


def test_tensors_that_overlap_in_memory_are_not_passed_on():
    memory = torch.zeros(100)
    views = [memory[:10], memory[10:60], memory[20:30], memory[50:70:2], memory[70:], torch.zeros(5)]
    wanted = [sharing._Wanted("x", str(at), ((0,), view)) for at, view in enumerate(views)]
    assert [each.key for each in sharing._with_memory_of_their_own(wanted)] == ["0", "4", "5"]


@pytest.mark.parametrize("victim", [1, 2])
def test_a_bit_that_flips_between_ranks_is_noticed_and_the_load_is_exact(tmp_path, victim, caplog):
    def flip(self, into, real=GlooConnection.receive):
        real(self, into)
        if len(into) == 1 << 18:
            into[5] ^= 1

    def rank_main(rank):
        on_disk(tmp_path, rank)
        resume(
            "run", rank, lambda: rank == victim and setattr(GlooConnection, "receive", flip), format="full"
        )
        return caplog.text

    assert f"data changed on its way to rank {victim}," in run_ranks(3, rank_main)[0]


def test_damage_in_the_part_of_one_rank_makes_all_fall_back(tmp_path):
    def rank_main(rank):
        on_disk(tmp_path, rank)
        for step in (1, 2):
            with CheckpointManager("run", {"model": Model(step)}, format="full") as manager:
                manager.save(step)
        for path in tmp_path.glob(f"{rank}/run/step-00000002/model/*.safetensors"):
            path.write_bytes(path.read_bytes()[:-4] + b"flaw")
        with CheckpointManager("run", {"model": (model := Model(9))}, format="full") as manager:
            return manager.resume(), model.equals(Model(1))

    assert run_ranks(3, rank_main) == [(1, True)] * 3


def test_a_rank_that_dies_in_the_ring_is_named_and_not_those_that_wait_behind_it(tmp_path):
    def rank_main(rank):
        on_disk(tmp_path, rank)
        with CheckpointManager("run", {"model": Model(0)}, format="full") as manager:
            manager.save(1)
        if rank == 1:
            sharing._Ring.receive = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
        distckpt.load("run", {"model": Model(1)}, timeout=3)

    outcomes = try_ranks(4, rank_main)
    for outcome in (outcomes[0], *outcomes[2:]):
        assert type(outcome.error) is RankTimeoutError, outcome.trace
        assert "rank 1 sent none of its data" in str(outcome.error)


def test_small_tensors_that_are_stored_in_packs_are_unpacked_only_once_they_have_arrived(tmp_path):
    def job(rank):
        on_disk(tmp_path, rank)
        torch.manual_seed(0)
        rows = [(torch.rand(256), number) for number in range(2500)]
        with CheckpointManager("run", {"replay": {"rows": rows}}) as manager:
            manager.save(1)
        with CheckpointManager("run", {"replay": (fresh := {"rows": []})}) as manager:
            manager.resume()
        return all(torch.equal(a[0], b[0]) for a, b in zip(fresh["rows"], rows, strict=True))

    assert run_ranks(2, job) == [True, True]


def test_a_tensor_that_has_other_dimensions_on_each_rank_is_not_shared(tmp_path):
    def job(rank):
        on_disk(tmp_path, rank)
        own = torch.full((2,) * (rank + 1), rank + 1)
        with CheckpointManager("run", {"own": {"tensor": own}}) as manager:
            manager.save(1)
        with CheckpointManager("run", {"own": (fresh := {})}) as manager:
            manager.resume()
        return torch.equal(fresh["tensor"], own)

    assert run_ranks(2, job) == [True, True]
