"""`attach` on Lightning's Trainer. The oracle is a Trainer that was neither attached nor stopped."""

import shutil
import time
from signal import SIGKILL, SIGTERM

import pytest
import torch

import distckpt
from distckpt.cli import main
from tests.support.ranks import run_alone, run_ranks
from tests.support.servers import s3  # noqa: F401
from tests.trainer.lit import ROWS, assert_same, attach, attempt, classes, fit, make_trainer, on, pl

RANKED = {"monitor": "val_loss"}


def saved(root, **options):
    return [each.step for each in distckpt.list_checkpoints(root, **options)]


def preempt(count, root, step, options=None, **arguments):
    for each in attempt(count, root, options or {}, stop=(step, SIGTERM), **arguments):
        assert isinstance(each.error, distckpt.Preempted), each.trace
        assert each.error.step == step


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_a_killed_run_goes_on_from_its_mirror_on_an_empty_disk(tmp_path, s3, wrapper):  # noqa: F811
    options = {"async_save": True, "mirror": s3.url, "storage_options": s3.options}
    arguments = {"saver": {"every_n_train_steps": 2}, "wrapper": wrapper, "loader": "torchdata"}

    def mirrored():
        while 4 not in saved(s3.url, storage_options=s3.options):
            time.sleep(0.05)

    killed = attempt(2, tmp_path / "a", options, stop=(6, SIGKILL, mirrored), **arguments)
    assert [each.exitcode for each in killed] == [-SIGKILL] * 2, killed[0].trace
    shutil.rmtree(tmp_path / "a")
    resumed = on(2, tmp_path / "a", options, **arguments)
    assert resumed["trained"] == [5, 6, 7, 8, 9]
    # Lightning's own save of FSDP1 crashes on CPUs.
    assert_same(resumed, on(2, tmp_path / "whole", **arguments | {"saver": {"save_top_k": 0}}))
    assert saved(s3.url, storage_options=s3.options) == [9]


@pytest.mark.parametrize(
    "arguments",
    [
        {"loader": "plain"},
        {"loader": "plain", "max_steps": 17, "val_check_interval": 4, "enable_progress_bar": True},
        {"loader": "torchdata", "reload_dataloaders_every_n_epochs": 1},
        {"loader": "torchdata", "package": "pytorch_lightning"},
        {"loader": "stream"},
        {"loader": "combined"},
        {"loader": "workers"},
    ],
    ids=str,
)
def test_sigterm_at_any_step_saves_and_the_run_ends_as_if_it_never_came(tmp_path, arguments):
    pytest.importorskip(arguments.get("package", "lightning"))
    for step in (2, 3, 6, 8):
        preempt(1, tmp_path / "a", step, **arguments)
    resumed = on(1, tmp_path / "a", {}, **arguments)
    assert resumed["trained"][0] == 9
    assert_same(resumed, on(1, tmp_path / "whole", **arguments))
    assert on(1, tmp_path / "a", {}, **arguments)["trained"] == []


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_save_in_the_middle_of_accumulation_keeps_the_gradients(tmp_path, wrapper):
    arguments = {"val_check_interval": 3, "saver": RANKED, "wrapper": wrapper, "max_epochs": 2}
    attempt(2, tmp_path / "a", {}, stop=(2, SIGKILL, lambda: None), **arguments)
    resumed = on(2, tmp_path / "a", {}, **arguments)
    assert len(resumed["seen"]) == 18
    assert_same(resumed, on(2, tmp_path / "whole", **arguments))


def test_a_run_that_max_steps_stopped_can_be_made_longer(tmp_path):
    on(1, tmp_path / "a", {}, max_steps=8)
    assert_same(on(1, tmp_path / "a", {}, max_steps=14), on(1, tmp_path / "whole", max_steps=14))


@pytest.mark.parametrize(("loader", "wrapper"), [("resumable", "fsdp2"), ("plain", "ddp")])
def test_a_run_on_two_ranks_finishes_its_epoch_on_one(tmp_path, loader, wrapper):
    def first(_):
        seen = []

        class Note(pl.Callback):
            def on_train_batch_start(self, trainer, module, batch, index):
                seen.extend(batch[:, 0].tolist())

        with pytest.raises(distckpt.Preempted):
            fit(tmp_path, {}, stop=(2, SIGTERM), loader=loader, wrapper=wrapper, callbacks=[Note()])
        return seen

    before = [each for seen in run_ranks(2, first) for each in seen]
    resumed = on(1, tmp_path, {}, loader=loader, max_epochs=2)
    assert resumed["trained"] == list(range(3, 11))
    assert {int(each["step"]) for each in distckpt.read(tmp_path)["optimizer"]["state"].values()} == {10}
    if loader == "resumable":
        assert sorted(before + resumed["seen"]) == sorted(ROWS[:, 0].tolist() * 2)


def test_logged_metrics_rank_checkpoints_and_early_stopping_outlives_a_restart(tmp_path):
    def best_loss(trainer, module):
        return trainer.validate(module, datamodule=trainer.datamodule, ckpt_path="best", verbose=False)

    def arguments():
        stopping = pl.callbacks.EarlyStopping("val_loss", patience=2)
        return {"saver": RANKED, "callbacks": [stopping], "max_epochs": 9, "then": best_loss}

    expected = on(1, tmp_path / "whole", **arguments())
    assert expected["trained"][-1] == 18
    preempt(1, tmp_path / "a", 14, {"async_save": True}, **arguments())
    for trained in ([15, 16, 17, 18], []):
        resumed = on(1, tmp_path / "a", {"async_save": True}, **arguments())
        assert (resumed["trained"], resumed["then"]) == (trained, expected["then"])
        assert_same(resumed, expected)
    best, last = distckpt.list_checkpoints(tmp_path / "a")
    assert (best.step, last.step, best.path) == (6, 18, resumed["best"])
    assert best.metrics["val_loss"] == expected["then"][0]["val_loss"]


def test_a_run_begun_without_us_goes_on_from_its_own_checkpoint(tmp_path):
    def logged(folder):
        return {"logger": pl.loggers.CSVLogger(tmp_path / folder), "saver": RANKED}

    own = on(1, tmp_path / "a", max_epochs=1, **logged("a"))["best"]
    expected = on(1, tmp_path / "stock", ckpt_path=own, **logged("stock"))
    preempt(1, tmp_path / "a", 14, **logged("a"))
    assert_same(on(1, tmp_path / "a", {}, **logged("a")), expected)


def test_a_given_path_wins_and_save_every_replaces_the_schedule(tmp_path):
    options = {"save_every": 5, "keep_last": 9}
    whole = on(1, tmp_path / "a", options)
    assert saved(tmp_path / "a") == [5, 10, 15, 18]
    for output in ("b", "a"):
        resumed = on(1, tmp_path / output, options, ckpt_path=tmp_path / "a" / "step-00000010")
        assert resumed["trained"][0] == 11
        assert_same(resumed, whole)


def test_what_cannot_be_served_is_refused_by_attach(tmp_path):
    def run():
        saver = pl.callbacks.ModelCheckpoint
        deepspeed = make_trainer(tmp_path)
        deepspeed.strategy.__class__ = pl.strategies.DeepSpeedStrategy
        for trainer, advice in [
            (deepspeed, "DeepSpeed.*'fsdp'"),
            (make_trainer(tmp_path, [pl.callbacks.StochasticWeightAveraging(0.1)]), "own checkpoints"),
            (make_trainer(tmp_path, [pl.callbacks.LearningRateFinder()]), "Tuner"),
            (make_trainer(tmp_path, [saver(monitor="a"), saver(monitor="b")]), "save_weights_only=True"),
        ]:
            with pytest.raises(ValueError, match=advice):
                attach(trainer)
        attach(make_trainer(tmp_path, [saver(monitor="a"), saver(monitor="b", save_weights_only=True)]))
        type(deepspeed.fit_loop.epoch_loop).advance = lambda self: None
        with pytest.raises(distckpt.CheckpointError, match=r"advance\(data_fetcher\) has changed"):
            attach(make_trainer(tmp_path))

    run_alone(run)


def test_the_tuner_neither_resumes_nor_saves(tmp_path):
    def run():
        Module, Data, _ = classes(pl)
        trainer, module = make_trainer(tmp_path), Module()
        module.lr = 0.1
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), module.lr)
        attach(trainer)
        pl.tuner.Tuner(trainer).lr_find(module, datamodule=Data("plain"), num_training=3)
        assert saved(tmp_path) == []
        trainer.fit(module, datamodule=Data("plain"))

    run_alone(run)
    assert saved(tmp_path) == [18]


def test_an_export_opens_with_load_from_checkpoint(tmp_path):
    trained = on(2, tmp_path / "a", {}, wrapper="fsdp2", max_epochs=1)
    assert main(["export", str(tmp_path / "a"), str(tmp_path / "model.ckpt")]) == 0
    record = torch.load(tmp_path / "model.ckpt", weights_only=True)
    assert (record["global_step"], record["hyper_parameters"]) == (3, {"width": 8})
    module = classes(pl)[0].load_from_checkpoint(tmp_path / "model.ckpt")
    assert_same({"weights": module.state_dict()}, trained)
    assert module.scale == pytest.approx(0.99**6)
    with distckpt.CheckpointManager(tmp_path / "b", {"model": module.net}) as manager:
        manager.save(1)
    assert main(["export", str(tmp_path / "b"), str(tmp_path / "other.ckpt")]) == 2


def test_weights_that_a_callback_puts_in_the_checkpoint_return(tmp_path):
    if not hasattr(pl.callbacks, "WeightAveraging"):
        pytest.skip("this release has no WeightAveraging")
    arguments = {"callbacks": [pl.callbacks.WeightAveraging()], "max_epochs": 2}
    preempt(1, tmp_path / "a", 4, **arguments)
    export = ["export", str(tmp_path / "a"), str(tmp_path / "model.ckpt")]
    assert (main([*export, "--dtype", "float16"]), main(export)) == (2, 0)
    assert_same(on(1, tmp_path / "a", {}, **arguments), on(1, tmp_path / "whole", **arguments))


@pytest.mark.parametrize(("saver", "options", "step"), [({}, {}, 12), (RANKED, {"slim_to": ["model"]}, 6)])
def test_best_loads_unranked_or_slim_and_leaves_the_best_path_right(tmp_path, saver, options, step):
    def best(trainer, module):
        trainer.validate(module, datamodule=trainer.datamodule, ckpt_path="best", verbose=False)
        return module.state_dict()

    run = on(1, tmp_path / "a", options, saver=saver, max_epochs=2, then=best)
    assert_same(run, on(1, tmp_path / "whole", saver=saver, max_epochs=2, then=best))
    assert run["best"] == str(tmp_path / "a" / f"step-{step:08}")


def test_a_run_that_met_its_threshold_in_the_first_epoch_trains_no_further(tmp_path):
    stopping = pl.callbacks.EarlyStopping("val_loss", stopping_threshold=100.0)
    if not hasattr(stopping, "stopping_reason_message"):
        pytest.skip("this release does not record why it stopped")
    assert [len(on(1, tmp_path, {}, callbacks=[stopping])["trained"]) for _ in range(2)] == [6, 0]


def test_an_export_beside_the_script_is_not_taken_for_a_run_to_resume(tmp_path):
    on(1, tmp_path, {"root": tmp_path / "a"}, max_steps=1)
    assert main(["export", str(tmp_path / "a"), str(tmp_path / "best.ckpt")]) == 0
    assert on(1, tmp_path, {"root": tmp_path / "b"}, max_steps=1)["trained"] == [1]


def test_a_validation_loader_with_persistent_workers_draws_no_second_seed(tmp_path):
    for step in (2, 6):
        preempt(1, tmp_path / "a", step, loader="persistent")
    assert_same(on(1, tmp_path / "a", {}, loader="persistent"), on(1, tmp_path / "b", loader="persistent"))
