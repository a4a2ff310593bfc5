"""A script whose optimizer options have changed since the checkpoint."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr

from distckpt import CheckpointManager, StateMismatchError
from tests.frozen import contents
from tests.support.models import assert_same
from tests.support.ranks import run_ranks

SCHEDULES = {
    "none": None,
    "lambda": lambda o: lr.LambdaLR(o, lambda step: min(step / 5, 1)),
    "multiplicative": lambda o: lr.MultiplicativeLR(o, lambda _: 0.9),
    "step": lambda o: lr.StepLR(o, 2, 0.5),
    "multistep": lambda o: lr.MultiStepLR(o, [2, 6]),
    "constant": lambda o: lr.ConstantLR(o, 0.5, 6),
    "linear": lambda o: lr.LinearLR(o, 0.1, total_iters=7),
    "exponential": lambda o: lr.ExponentialLR(o, 0.9),
    "polynomial": lambda o: lr.PolynomialLR(o, 20, 2),
    "cosine": lambda o: lr.CosineAnnealingLR(o, 10, 1e-5),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3, 2, 1e-5),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, factor=0.5, patience=1),
    "warming": lambda o: lr.SequentialLR(o, [lr.LinearLR(o, 0.1), lr.CosineAnnealingLR(o, 9, 1e-5)], [6]),
    "warmed": lambda o: lr.SequentialLR(o, [lr.LinearLR(o, 0.1), lr.CosineAnnealingLR(o, 9, 1e-5)], [2]),
    "chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o, 0.5, 6), lr.ExponentialLR(o, 0.9)]),
}


def job(root, last, rate=1e-3, schedule=None, keep=None, **options):
    """One life of a script. Returns the rates of its steps, and its state."""
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": rate * 3}]
    optimizer = torch.optim.AdamW(groups, rate, **options)
    state = {"model": model, "optimizer": optimizer} | (
        {"scheduler": schedule(optimizer)} if schedule else {}
    )
    rates = []
    with CheckpointManager(root, state) as manager:
        for _ in range(manager.resume(keep_options=keep), last):
            rates += [float(group["lr"]) for group in optimizer.param_groups]
            model(torch.randn(2)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if scheduler := state.get("scheduler"):
                scheduler.step(*[1.0] * isinstance(scheduler, lr.ReduceLROnPlateau))
        manager.save(last)
    return rates, state


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_the_schedule_goes_on_as_if_it_had_begun_at_the_new_rate_and_restarts_are_exact(
    tmp_path, schedule, caplog
):
    expected, _ = job(tmp_path / "oracle", 12, 1e-4, schedule)
    job(tmp_path / "once", 4, 1e-3, schedule)
    shutil.copytree(tmp_path / "once", tmp_path / "often")
    rates, once = job(tmp_path / "once", 12, 1e-4, schedule, ["lr"])
    assert rates == pytest.approx(expected[8:], rel=1e-9)
    for last in (6, 9, 12):
        _, often = job(tmp_path / "often", last, 1e-4, schedule, ["lr"])
    assert_same(often["model"].state_dict(), once["model"].state_dict())
    assert not caplog.messages


@pytest.mark.parametrize("schedule", ["none", "cosine", "plateau"])
def test_a_changed_option_earns_one_warning_whose_remedy_works_even_later(tmp_path, schedule, caplog):
    schedule = SCHEDULES[schedule]
    old, new = (job(tmp_path / str(rate), 8, rate, schedule)[0] for rate in (1e-3, 1e-4))
    job(tmp_path / "run", 2, 1e-3, schedule)
    job(tmp_path / "run", 3, 1e-3, schedule)
    assert not caplog.messages
    assert job(tmp_path / "run", 4, 1e-4, schedule, weight_decay=0.5)[0] == old[6:8]
    assert job(tmp_path / "run", 5, 1e-4, schedule, weight_decay=0.5)[0] == old[8:10]
    (warning,) = caplog.messages
    assert "weight_decay=0.5, but the run goes on with 0.01" in warning
    assert "resume(keep_options=['lr', 'weight_decay'])" in warning
    rates, state = job(tmp_path / "run", 8, 1e-4, schedule, ["lr", "weight_decay"], weight_decay=0.5)
    assert rates == pytest.approx(new[10:], rel=1e-9)
    assert [group["weight_decay"] for group in state["optimizer"].param_groups] == [0.5, 0.5]


def test_tensors_and_tuples_keep_their_form(tmp_path):
    job(tmp_path, 2, torch.tensor(0.5))
    rate = torch.tensor(0.25)
    _, state = job(tmp_path, 2, rate, keep="lr, betas", betas=(0.5, 0.75))
    group = state["optimizer"].param_groups[0]
    assert (group["lr"] is rate, rate.item(), group["betas"]) == (True, 0.25, (0.5, 0.75))


@pytest.mark.parametrize(
    ("schedule", "keep", "text"),
    [
        (lambda o: lr.OneCycleLR(o, 0.1, 20), ["lr"], r"state\['scheduler'\] is a OneCycleLR"),
        (lambda o: lr.OneCycleLR(o, 0.1, 20), ["betas"], "a scheduler sets 'betas'"),
        (
            lambda o: lr.ChainedScheduler([lr.CosineAnnealingLR(o, 9, 1e-5), lr.StepLR(o, 2)]),
            ["lr"],
            "eta_min",
        ),
        (None, ["learning_rate"], "no optimizer in `state` has. Choose from .*'lr'"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name_in_the_first_job(tmp_path, schedule, keep, text):
    with pytest.raises(StateMismatchError, match=text):
        job(tmp_path, 2, schedule=schedule, keep=keep)
    assert job(tmp_path, 2, schedule=schedule)[0]


@pytest.mark.parametrize("keep", [None, ["lr"]])
def test_a_released_checkpoint_is_judged_by_its_own_options(tmp_path, keep, caplog):
    shutil.copytree(Path(contents.__file__).parent / "format-1/sharded", tmp_path / "run")

    def rank_main(rank):
        state = contents.state("fsdp2", rank, False)
        group = state["optimizer"].param_groups[0]
        saved_base, group["initial_lr"] = group["initial_lr"], 0.125
        with CheckpointManager(tmp_path / "run", state) as manager:
            manager.resume(keep_options=keep)
        return group["lr"] / (0.125 / saved_base if keep else 1), caplog.text.count("keep_options")

    assert run_ranks(2, rank_main) == [(0.25, keep is None), (0.25, 0)]
