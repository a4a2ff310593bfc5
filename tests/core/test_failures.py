"""What an error says follows from typed facts, never from words that a path or a cause happens to hold."""

import errno

import pytest
import torch

import distckpt
from distckpt import CheckpointManager, StorageError
from distckpt.cli import main
from distckpt.errors import Code, Failure, Result
from tests.core.helpers import fails, raiser
from tests.core.test_coordination import on_data_writes
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(
    ("number", "code", "remedy"),
    [(errno.EACCES, Code.STORAGE, "mend the storage"), (errno.EDQUOT, Code.NO_SPACE, "free that much")],
)
def test_code_phase_and_outcome_reach_every_rank(tmp_path, number, code, remedy):
    def rank_main(rank):
        root = tmp_path / "no space left in the quota"
        with CheckpointManager(root, {"x": {"own": torch.tensor(rank)}}, format="sharded") as manager:
            manager.save(1)
            if rank == 1:
                on_data_writes(pytest.MonkeyPatch(), tmp_path, raiser(OSError(number, "refused")))
            with pytest.raises(StorageError, match=remedy) as caught:
                manager.save(2)
        return Failure.of(caught.value)

    (failure,) = set(run_ranks(2, rank_main))
    assert (failure.code, failure.phase, failure.ranks) == (code, "writing", (1,))
    assert (failure.outcome.result, failure.outcome.intact) == (Result.NOT_SAVED, 1)


def test_the_command_line_leaves_a_path_that_reads_like_advice_alone(tmp_path, capsys):
    root = tmp_path / "Give the manager metric=x"
    root.mkdir()
    assert main(["inspect", str(root)]) == 2
    assert capsys.readouterr().err == f"error: {root} holds no checkpoint. Check the path.\n"


def test_bad_metrics_on_one_rank_are_a_type_error_on_all(tmp_path):
    def rank_main(rank):
        with CheckpointManager(tmp_path, {"x": {}}) as manager, fails(TypeError) as failure:
            manager.save(1, {"loss": "low" if rank else 1})
        return failure.message

    (message,) = set(run_ranks(2, rank_main))
    assert message.startswith("rank 1: the metric 'loss' must be a single number")


@pytest.mark.parametrize("async_save", [False, True])
def test_memory_that_is_freed_after_it_was_collected_is_never_read(tmp_path, async_save):
    class Freeing:
        def state_dict(self):
            view.untyped_storage().resize_(0)
            return {}

        load_state_dict = state_dict

    view = torch.ones(1 << 20)
    manager = CheckpointManager(tmp_path, {"x": {"view": view}, "later": Freeing()}, async_save=async_save)
    with pytest.raises(distckpt.UnsupportedValueError, match="memory that was freed"), manager:
        manager.save(1)
