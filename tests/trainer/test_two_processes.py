import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from distckpt import CheckpointPathError, CorruptCheckpointError, RankTimeoutError
from distckpt.convert.foreign.diagnosis import diagnose
from tests.support.models import assert_same
from tests.support.ranks import try_ranks
from tests.trainer.runs import After, die, errors, flip, latest_checkpoint, on_two, steps, train


def in_shards(trainer):
    save = trainer.model.save_pretrained
    trainer.model.save_pretrained = lambda *args, **options: save(*args, **options, max_shard_size=1500)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The run without the callback."""
    return on_two(tmp_path_factory.mktemp("plain"))[0]


def test_a_worsening_loss_keeps_the_first_and_the_last_and_changes_nothing(tmp_path, plain):
    result, _ = on_two(tmp_path, {"keep_last": 1, "keep_best": 1, "metric": "loss"})
    losses = list(result["losses"].values())
    assert losses == sorted(set(losses)) and len(losses) == 4
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-8"]
    assert_same(result, plain)
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-8")
    assert b"rng_state_1.pth" in (tmp_path / "checkpoint-8" / "distckpt-seal.json").read_bytes()
    assert diagnose(tmp_path).ok


def test_the_best_model_survives_to_be_loaded_at_the_end(tmp_path):
    from safetensors.torch import load_file

    result, _ = on_two(tmp_path, {"keep_last": 1}, load_best_model_at_end=True)
    assert steps(tmp_path) == [2, 8]
    best = load_file(tmp_path / "checkpoint-2" / "model.safetensors")
    assert_same({key: result["weights"][key] for key in best}, best)


@pytest.mark.parametrize(("rank", "file"), [(0, "optimizer.pt"), (1, "rng_state_1.pth")])
def test_a_kill_in_mid_save_costs_only_that_save(tmp_path, plain, rank, file):
    def job(_):
        save = torch.save

        def half_save(value, path):
            save(value, path)
            if path.endswith(f"checkpoint-6/{file}"):
                os.truncate(path, os.path.getsize(path) // 2)
                die()

        torch.save = half_save
        train(tmp_path, {"keep_last": 1})

    # Rank 1 sees at once that rank 0 has died. In the other case the launcher ends rank 0, as torchrun does.
    outcomes = try_ranks(2, job, abandon=[0] * rank)
    assert outcomes[rank].exitcode == -9
    assert rank == 1 or isinstance(outcomes[1].error, RankTimeoutError)
    assert steps(tmp_path) == [4, 6]
    assert [part.kind for part in diagnose(tmp_path).parts] == [
        "Trainer checkpoint, sealed",
        "Trainer checkpoint, unfinished",
    ]

    for result in on_two(tmp_path, {"keep_last": 1}):
        assert result["start"] == "checkpoint-4"
        assert_same(result["weights"], plain["weights"])
    assert os.listdir(tmp_path) == ["checkpoint-8"]


def test_a_damaged_shard_is_passed_over_and_saved_again(tmp_path, plain):
    on_two(tmp_path, {"keep_last": 2}, prepare=in_shards)
    shard = sorted((tmp_path / "checkpoint-8").glob("model-*.safetensors"))[1]
    flip(shard)
    assert [problem.file for problem in diagnose(tmp_path).parts[1].problems] == [str(shard)]

    for result in on_two(tmp_path, {"keep_last": 2}):
        assert result["start"] == "checkpoint-6"
        assert_same(result["weights"], plain["weights"])
    assert not shard.exists()
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-8")


def test_a_hollow_folder_is_refused_on_every_rank_and_displaces_nothing(tmp_path):
    hollow = After(4, lambda folder: Path(folder, "model.safetensors").unlink())
    for error in errors(2, tmp_path, {"keep_last": 1}, before=[hollow]):
        assert isinstance(error, CorruptCheckpointError)
        assert "hollow" in str(error) and "No earlier checkpoint was removed" in str(error)
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")


def test_every_rank_learns_that_no_checkpoint_is_good(tmp_path):
    (tmp_path / "checkpoint-3").mkdir()
    torch.save({}, tmp_path / "checkpoint-3" / "rng_state.pth")
    for outcome in try_ranks(2, lambda _: latest_checkpoint(tmp_path)):
        assert isinstance(outcome.error, CorruptCheckpointError) and "hollow" in str(outcome.error)


def test_an_output_dir_that_ranks_do_not_share_is_refused_before_training(tmp_path, monkeypatch):
    from distckpt.run import probe

    shares = probe.shares
    monkeypatch.setattr(probe, "shares", lambda storage, name, _: shares(storage, name, 0))
    for outcome in try_ranks(2, lambda _: train(tmp_path / f"node{dist.get_rank()}", {})):
        assert isinstance(outcome.error, CheckpointPathError) and "rank 1 cannot use" in str(outcome.error)
    assert os.listdir(tmp_path / "node0") == []
