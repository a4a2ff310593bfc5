"""`attach` on the Hugging Face Trainer. The oracle is a Trainer that was neither attached nor stopped."""

import os
import shutil
import time
from signal import SIGKILL, SIGTERM

import pytest
import torch

import distckpt
from tests.support.ranks import run_alone
from tests.support.servers import s3  # noqa: F401
from tests.trainer.attached import assert_same, attach, attempt, on, plain_trainer, texts, train, transformers
from tests.trainer.runs import CheckpointCallback, flip, make_trainer

BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}


def saved(root, **options):
    return [each.step for each in distckpt.list_checkpoints(root, **options)]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Its own checkpoints are in the folder, for tests to copy."""
    output = tmp_path_factory.mktemp("whole")
    return on(1, output) | {"output": output}


def test_a_killed_run_goes_on_from_its_mirror_on_an_empty_disk(tmp_path, s3):  # noqa: F811
    options = {"async_save": True, "mirror": s3.url, "storage_options": s3.options, "keep_last": 2}

    def mirrored():
        while 4 not in saved(s3.url, storage_options=s3.options):
            time.sleep(0.05)

    killed = attempt(2, tmp_path / "a", options, stop=(6, SIGKILL, mirrored))
    assert [each.exitcode for each in killed] == [-SIGKILL] * 2
    shutil.rmtree(tmp_path / "a")
    resumed = on(2, tmp_path / "a", options)
    assert resumed["trained"] == [5, 6, 7, 8]
    assert_same(resumed, on(2, tmp_path / "whole"))
    assert saved(s3.url, storage_options=s3.options) == [6, 8]


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_sigterm_at_any_step_saves_and_the_run_ends_as_if_it_never_came(tmp_path, strategy):
    arguments = {"eval_strategy": strategy, "save_strategy": strategy, "max_steps": 11}
    for step in (1, 2, 5, 7):  # an epoch has five
        [stopped] = attempt(1, tmp_path / "a", {}, stop=(step, SIGTERM), **arguments)
        assert isinstance(stopped.error, distckpt.Preempted), stopped.trace
        assert saved(tmp_path / "a")[-1] == step
    assert_same(on(1, tmp_path / "a", {}, **arguments), on(1, tmp_path / "whole", **arguments))


def test_a_stream_resumes_in_its_second_pass(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(texts(1, 8, 12))

    def build(*args, **arguments):
        trainer = plain_trainer(*args, **arguments)
        trainer.train_dataset = Stream()
        return trainer

    for step in (3, 4):
        attempt(1, tmp_path / "a", {}, stop=(step, SIGTERM), build=build)
    resumed = on(1, tmp_path / "a", {}, build=build)
    assert resumed["trained"] == [5, 6, 7, 8]
    assert_same(resumed, on(1, tmp_path / "whole", build=build))


@pytest.mark.parametrize("accumulation", [2, 4])
def test_a_signal_to_one_rank_stops_both_and_one_rank_goes_on(tmp_path, accumulation):
    stopped = attempt(2, tmp_path, {}, stop=(4, SIGTERM))
    assert [each.error.step for each in stopped] == [4, 4]
    before = distckpt.read(tmp_path)
    resumed = on(1, tmp_path, {}, gradient_accumulation_steps=accumulation)
    assert resumed["trained"] == [5, 6, 7, 8]
    assert list(resumed["evaluations"]) == [2, 4, 6, 8]
    assert before["scheduler"]["last_epoch"] == 4
    assert {int(each["step"]) for each in distckpt.read(tmp_path)["optimizer"]["state"].values()} == {8}


def test_the_best_model_and_early_stopping_outlive_a_restart(tmp_path):
    def run(launch, output, options, **more):
        patience = transformers.EarlyStoppingCallback(2)
        return launch(1, output, options, callbacks=[patience], save_total_limit=1, **BEST, **more)

    expected = run(on, tmp_path / "whole", None)
    assert expected["trained"][-1] == 6
    run(attempt, tmp_path / "a", {"async_save": True}, stop=(5, SIGTERM))
    for trained in ([6], []):
        resumed = run(on, tmp_path / "a", {"async_save": True})
        assert resumed["trained"] == trained
        assert_same(resumed, expected)
        assert saved(tmp_path / "a") == [2, 6]
        assert resumed["best"] == distckpt.list_checkpoints(tmp_path / "a")[0].path


def test_a_finished_run_trains_no_further_and_save_model_still_works(tmp_path, whole):
    def again():
        trainer = plain_trainer(tmp_path, [])
        attach(trainer)
        trainer.train()
        trainer.save_model(tmp_path / "final")
        return trainer.state.global_step, type(trainer.model).from_pretrained(tmp_path / "final").state_dict()

    assert_same(on(1, tmp_path, {"save_every": 3}), whole)
    assert saved(tmp_path) == [3, 6, 8]
    step, weights = run_alone(again)
    assert step == 8
    torch.testing.assert_close(weights, whole["weights"], rtol=0, atol=0)


def test_a_run_begun_without_us_goes_on_from_its_own_checkpoint(tmp_path, whole):
    for name in ("stock", "ours"):
        shutil.copytree(whole["output"] / "checkpoint-2", tmp_path / name / "checkpoint-2")
    expected = on(1, tmp_path / "stock", resume=tmp_path / "stock" / "checkpoint-2", **BEST)
    options = {"root": tmp_path / "root"}
    attempt(1, tmp_path / "ours", options, stop=(5, SIGTERM), **BEST)
    assert saved(tmp_path / "root") == [4, 5]
    assert_same(on(1, tmp_path / "ours", options, **BEST), expected)


def test_a_given_path_wins_and_a_damaged_checkpoint_is_passed_over(tmp_path, whole):
    on(1, tmp_path / "a", {})
    fourth, last = (distckpt.list_checkpoints(tmp_path / "a")[at].path for at in (1, -1))
    flip(next((tmp_path / "a" / os.path.basename(last) / "optimizer").glob("*.safetensors")))
    for output, resume, first in (("a", None, 7), ("b", fourth, 5), ("a", fourth, 5)):
        resumed = on(1, tmp_path / output, {}, resume=resume)
        assert resumed["trained"][0] == first
        assert_same(resumed, whole)
    assert on(1, tmp_path / "a", {}, resume=whole["output"] / "checkpoint-2")["trained"][0] == 3


@pytest.mark.parametrize(
    ("setting", "options", "advice"),
    [
        ({"deepspeed": "zero3.json"}, {}, "DeepSpeed.*CheckpointCallback"),
        ({"save_only_model": True}, {}, "save_only_model"),
        ({"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
        ({"push_to_hub": True}, {}, "hub_strategy='end'"),
        (BEST, {"metric": "accuracy", "keep_last": 1}, "Leave metric out"),
        ({}, {"keep_lst": 1}, "no option 'keep_lst'"),
        ({}, {"keep_last": 0}, "keep_last"),
    ],
)
def test_what_cannot_be_served_is_refused_by_attach(tmp_path, setting, options, advice):
    def run():
        trainer = make_trainer(tmp_path)
        vars(trainer.args).update(setting)
        with pytest.raises((ValueError, TypeError), match=advice):
            attach(trainer, **options)

    run_alone(run)


def test_resuming_nothing_or_sealing_too_is_refused_before_the_first_step(tmp_path):
    def run():
        trainer = make_trainer(tmp_path)
        attach(trainer)
        with pytest.raises(distckpt.CheckpointNotFoundError, match="Leave it out"):
            trainer.train(resume_from_checkpoint=True)
        with pytest.raises(ValueError, match="give its options to attach"):
            train(tmp_path, {}, callbacks=[CheckpointCallback()])

    run_alone(run)


def test_a_release_with_other_private_methods_is_refused_at_once(tmp_path):
    def run():
        transformers.Trainer._load_optimizer_and_scheduler = lambda self, folder, strict: None
        with pytest.raises(distckpt.CheckpointError, match=r"_load_optimizer_and_scheduler.*has changed"):
            attach(make_trainer(tmp_path))

    run_alone(run)


def test_keep_options_holds_for_a_given_path_too_and_is_checked_in_the_first_job(tmp_path, whole, caplog):
    def rate(output):
        return distckpt.read(tmp_path / output)["optimizer"]["param_groups"][0]["initial_lr"]

    keep, second = {"keep_options": ["lr"]}, tmp_path / "a" / "step-00000002"
    on(1, tmp_path / "a", keep, max_steps=2)
    for count, output in ((2, "b"), (1, "a")):
        on(count, tmp_path / output, keep, resume=second, learning_rate=1e-5, max_steps=3)
        assert rate(output) == 1e-5

    def from_its_own():
        train(tmp_path / "c", keep, resume=whole["output"] / "checkpoint-2", max_steps=3)
        return caplog.text

    assert "takes effect when the run is restarted" in run_alone(from_its_own)
    [refused] = attempt(1, tmp_path / "d", {"keep_options": ["rate"]})
    assert isinstance(refused.error, distckpt.StateMismatchError), refused.trace
    assert saved(tmp_path / "d") == []


def test_a_slim_best_is_loaded_at_the_end(tmp_path):
    run = on(1, tmp_path / "a", {"slim_to": ["model"], "keep_last": 1}, max_steps=4, **BEST)
    assert_same(run, on(1, tmp_path / "whole", max_steps=4, **BEST))
    assert "optimizer" not in os.listdir(run["best"])


def test_an_evaluation_loader_with_persistent_workers_draws_no_second_seed(tmp_path):
    def build(*args, **arguments):
        trainer = plain_trainer(
            *args, dataloader_num_workers=1, dataloader_persistent_workers=True, **arguments
        )
        trainer.data_collator = transformers.default_data_collator
        return trainer

    for step in (1, 3):
        attempt(1, tmp_path / "a", {}, stop=(step, SIGTERM), build=build)
    assert_same(on(1, tmp_path / "a", {}, build=build), on(1, tmp_path / "whole", build=build))
