"""Two nodes on which one path leads to different disks."""

import os

import pytest
import torch

import distckpt
from distckpt import CheckpointPathError
from distckpt.comm import transport
from tests.faults.job import Job, Model, files_in, fill, resumed
from tests.support.models import assert_same, build, train, whole
from tests.support.ranks import run_ranks


def on_two_nodes(tmp_path, function):
    """The root "run" is relative, and each rank works in a directory of its own."""

    def node(rank):
        (tmp_path / f"node-{rank}").mkdir(exist_ok=True)
        os.chdir(tmp_path / f"node-{rank}")
        return function(rank)

    return run_ranks(2, node, launcher=True)


@pytest.mark.parametrize(("strategy", "format"), [("ddp", "full"), ("fsdp2", "full"), ("fsdp2", "auto")])
def test_a_run_saves_prunes_and_resumes_exactly_through_rank_0(tmp_path, strategy, format):
    def run(rank):
        state = build(strategy)
        with distckpt.CheckpointManager("run", state, format=format, keep_last=1) as manager:
            for step in (1, 2):
                train(state)
                assert manager.save(step).format == "full"
        saved, losses = whole(state), train(state, 2)
        state = build(strategy, seed=1)
        with distckpt.CheckpointManager("run", state, format="full") as manager:
            assert manager.resume() == 2
        assert_same(whole(state), saved)
        assert train(state, 2) == losses

    on_two_nodes(tmp_path, run)
    assert os.listdir(tmp_path / "node-0/run") == ["step-00000002"]
    assert os.listdir(tmp_path / "node-1") == []


def test_sharded_is_refused_at_start_up_on_all_ranks(tmp_path):
    def run(rank):
        with pytest.raises(CheckpointPathError, match=r"rank 1 cannot use rank 0's .*format='full'"):
            Job("run", format="sharded", timeout=4)

    on_two_nodes(tmp_path, run)
    assert files_in(tmp_path) == {}


def test_a_sharded_checkpoint_that_was_copied_to_rank_0_alone_loads(tmp_path):
    def run(rank):
        fill(tmp_path / "node-0/run", [1], format="sharded")
        model = Model()
        assert distckpt.load("run", {"model": model}).format == "sharded"
        return model.version()

    assert on_two_nodes(tmp_path, run) == [1, 1]


def test_another_runs_checkpoint_of_the_same_name_on_a_node_is_not_mixed_in(tmp_path):
    with Job(tmp_path / "node-1/run") as job:
        job.commit(1, 7)

    def run(rank):
        fill("run", [1], format="full", async_save=True)
        return resumed("run", format="full")

    assert on_two_nodes(tmp_path, run) == [(1, 1)] * 2


def test_damage_to_what_only_rank_1_reads_makes_both_fall_back(tmp_path):
    def run(rank):
        state = {"own": {"value": torch.zeros(1 << 19)}}  # two blocks for each rank
        with distckpt.CheckpointManager("run", state, format="full") as manager:
            for step in (1, 2):
                state["own"]["value"].fill_(10 * step + rank)
                manager.save(step)
            if rank == 0:
                needle = torch.full((4,), 21.0).numpy().tobytes()
                for path in tmp_path.glob("node-0/run/step-00000002/**/*.safetensors"):
                    path.write_bytes(path.read_bytes().replace(needle, bytes(16), 1))
            transport.LARGEST_FETCH = 300_001  # so that blocks and requests do not line up
            return manager.resume(), state["own"]["value"].unique().tolist()

    assert on_two_nodes(tmp_path, run) == [(1, [10]), (1, [11])]
