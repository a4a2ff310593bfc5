"""`check_resume` finds the state that a program keeps where no checkpoint can see it."""

import os
import tempfile
import time

import numpy as np
import pytest
import torch
from torch import nn

import distckpt
from distckpt import ResumableLoader, StateMismatchError
from tests.core.helpers import fails
from tests.state.harness import build, on
from tests.support.models import train


def job(model=None, each_step=lambda step, loss: None, batch=lambda: torch.randn(4, 3), **more):
    model = model or nn.Linear(3, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)

    def train_step(step):
        loss = model(batch()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        each_step(step, loss.detach())
        return loss

    return {"model": model, "optimizer": optimizer, **more}, train_step


def complaint(make, **options):
    with fails(StateMismatchError) as failure:
        distckpt.check_resume(make, **options)
    return failure.message


def endless(loader):
    while True:
        yield from loader


@pytest.mark.parametrize(("ranks", "strategy"), [(0, "none"), (2, "ddp"), (2, "fsdp1"), (2, "fsdp2")])
def test_a_sound_loop_passes_and_leaves_no_trace(tmp_path, ranks, strategy):
    def make():
        state = build(strategy)
        return state, lambda step: train(state)

    def run():
        tempfile.tempdir = str(tmp_path)
        before = torch.get_rng_state()
        distckpt.check_resume(make, steps=2, async_save=True)
        return torch.equal(before, torch.get_rng_state()), torch.are_deterministic_algorithms_enabled()

    assert set(on(ranks, run)) == {(True, False)}
    assert not list(tmp_path.glob("distckpt*"))


def test_a_clock_and_a_log_are_no_reason_to_complain():
    def make():
        progress, log = {}, []
        return job(
            each_step=lambda _, loss: (progress.update(at=time.time()), log.append(loss)), progress=progress
        )

    assert distckpt.check_resume(make) is None


def test_a_metric_that_is_not_persistent_is_named_though_the_loss_is_the_same():
    torchmetrics = pytest.importorskip("torchmetrics")

    def make(persistent=False):
        metric = torchmetrics.MeanMetric()
        metric.persistent(persistent)
        return job(each_step=lambda _, loss: metric.update(loss), metric=metric)

    message = complaint(make)
    assert "step 4 differs" in message and "Not restored: metric.mean_value, metric.weight" in message
    distckpt.check_resume(lambda: make(persistent=True))


def test_a_prefetched_batch_is_named():
    def make(keep=False):
        ahead = {"batch": torch.randn(4, 3)}

        def batch():
            current, ahead["batch"] = ahead["batch"], torch.randn(4, 3)
            return current

        return job(batch=batch, **({"ahead": ahead} if keep else {}))

    message = complaint(make)
    assert "step 4 differs" in message and "the loss" in message
    assert "Not restored: train_step.batch.ahead['batch']" in message
    distckpt.check_resume(lambda: make(keep=True))


class Noisy(torch.utils.data.Dataset):
    def __init__(self, own_generator):
        self.generator = np.random.default_rng(0) if own_generator else np.random

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.generator.random(3).astype("float32")


@pytest.mark.parametrize(
    ("workers", "named"), [(0, "Not restored: loader.dataset.generator"), (1, "read the dataset of loader,")]
)
def test_a_dataset_with_a_generator_of_its_own_is_named(workers, named):
    def make(own_generator=True):
        loader = ResumableLoader(Noisy(own_generator), 4, num_workers=workers)
        batches = endless(loader)
        return job(batch=lambda: next(batches), loader=loader)

    assert named in complaint(make)
    distckpt.check_resume(lambda: make(own_generator=False))


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("scale", torch.ones(3), persistent=False)
        self.calls = 0

    def forward(self, x):
        return super().forward(x * self.scale)


def test_a_buffer_that_to_empty_left_unset_is_named():
    def make():
        with torch.device("meta"):
            model = Scaled()
        model.to_empty(device="cpu").reset_parameters()
        return job(model)

    assert "never given values, as after to_empty(): model.scale." in complaint(make)


def test_what_one_rank_loses_is_raised_on_all():
    def make():
        model = Scaled()

        def count(step, loss):
            model.calls += torch.distributed.get_rank()

        return job(model, count)

    (message,) = set(on(2, lambda: complaint(make)))
    assert message.startswith("rank 1: after resuming from step 3, step 4 differs")
    assert "Not restored: model.calls" in message


def test_training_that_is_not_repeatable_is_called_so():
    def make():
        return job(batch=lambda: torch.tensor([list(os.urandom(3))]).float())

    assert complaint(make).startswith(
        "training is not repeatable: with no resume at all, two runs differ at step 1"
    )


@pytest.mark.parametrize(
    ("make", "options", "error", "text"),
    [
        (job(), {}, TypeError, "build must be a function"),
        (lambda: job()[0], {}, TypeError, r"must return \(state, train_step\)"),
        (job, {"steps": 0}, ValueError, "at least 1"),
        (job, {"mirror": "elsewhere"}, ValueError, "Leave that option out"),
    ],
)
def test_bad_arguments_are_refused(make, options, error, text):
    with pytest.raises(error, match=text):
        distckpt.check_resume(make, **options)


def test_a_scheduler_and_an_average_that_matter_only_later_earn_a_warning(recwarn):
    def make(keep=False):
        state, train_step = job()
        model, teacher = state["model"], nn.Linear(3, 1)
        scheduler = torch.optim.lr_scheduler.StepLR(state["optimizer"], 100)
        average = torch.optim.swa_utils.AveragedModel(model)

        def step(number):
            teacher.eval()(torch.ones(3)).backward()
            train_step(number)
            scheduler.step()
            average.update_parameters(model)

        return state | ({"scheduler": scheduler, "average": average} if keep else {}), step

    distckpt.check_resume(lambda: make(keep=True))
    assert not [each for each in recwarn if "training changes" in str(each.message)]
    with pytest.warns(UserWarning, match="training changes train_step.average, train_step.scheduler, which"):
        distckpt.check_resume(make)


def test_determinism_that_build_turns_on_stays_on():
    seen = []

    def make():
        torch.use_deterministic_algorithms(True)
        return job(each_step=lambda *_: seen.append(torch.are_deterministic_algorithms_enabled()))

    try:
        distckpt.check_resume(make)
    finally:
        torch.use_deterministic_algorithms(False)
    assert set(seen) == {True}


def test_only_what_is_lost_is_named():
    class Tally:
        __slots__ = "count"  # one name needs no tuple

    def make():
        tally = Tally()
        tally.count = 0

        def batch():
            tally.count += 1
            return torch.ones(4, 3) * tally.count

        return job(batch=batch)

    assert "Not restored: train_step.batch.tally.count.\n" in complaint(make)
