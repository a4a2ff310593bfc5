"""Optimizers and what goes with them, each against an uninterrupted run."""

import logging
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import distckpt
from distckpt import Replicated, StateMismatchError, UnsupportedValueError
from tests.state.harness import FORMATS, build, check_resume, load, on, save
from tests.support.models import Net, assert_same, loss_of, seed_all, train, whole, wrap

SPECIAL = {"LBFGS", "Muon", "Optimizer", "SparseAdam"}
ORDINARY = [name for name, kind in vars(optim).items() if isinstance(kind, type) and name not in SPECIAL]


def grouped(kind, **options):
    def make(model):
        matrices = [p for p in model.parameters() if p.ndim > 1]
        vectors = [p for p in model.parameters() if p.ndim <= 1]
        return kind([{"params": matrices}, {"params": vectors, "lr": 0.003}], **{"lr": 0.01, **options})

    return make


OPTIMIZERS = {name: grouped(getattr(optim, name)) for name in ORDINARY} | {
    "momentum": grouped(optim.SGD, momentum=0.9, nesterov=True),
    "amsgrad": grouped(optim.Adam, amsgrad=True, foreach=True),
    "fused": grouped(optim.AdamW, fused=True),
    "tensor-lr": lambda model: optim.Adam(model.parameters(), lr=torch.tensor(0.01)),
    "named": lambda model: optim.AdamW(model.named_parameters()),
    "Muon": lambda model: optim.Muon([p for p in model.parameters() if p.ndim == 2]),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_resumes(tmp_path, name):
    def step(state):
        losses = train(state)
        state["model"].zero_grad()
        return losses

    check_resume(tmp_path, 0, partial(build, "none", optimizer=OPTIMIZERS[name]), step=step)


def test_lbfgs_resumes_with_its_history(tmp_path):
    def step(state):
        def closure():
            state["optimizer"].zero_grad()
            loss = loss_of(state["model"])
            loss.backward()
            return loss

        return state["optimizer"].step(closure).item()

    make = partial(build, "none", optimizer=lambda model: optim.LBFGS(model.parameters(), lr=0.1, max_iter=3))
    assert check_resume(tmp_path, 0, make, step=step)["optimizer"]["state"]["gain"]["old_dirs"]


def test_two_optimizers_share_a_model_and_one_spans_two_models(tmp_path):
    def make(seed):
        seed_all(seed)
        table, first, second = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4), nn.Linear(4, 1)
        return {
            "first": nn.ModuleDict({"table": table, "layer": first}),
            "second": nn.ModuleDict({"layer": second}),
            "sparse": optim.SparseAdam(table.parameters()),
            "dense": optim.Adam([*first.parameters(), *second.parameters()]),
        }

    def step(state):
        first = state["first"]
        state["second"].layer(first.layer(first.table(torch.randint(9, (5,))))).square().sum().backward()
        for name in ("sparse", "dense"):
            state[name].step()
            state[name].zero_grad()

    check_resume(tmp_path, 0, make, step=step)
    found = distckpt.read(tmp_path)
    assert list(found["sparse"]["state"]) == ["table.weight"]
    assert found["dense"]["param_groups"][0]["params"] == [
        f"{item}.layer.{name}" for item in ("first", "second") for name in ("weight", "bias")
    ]


def test_adafactor_resumes_under_fsdp2(tmp_path):
    make = partial(build, "fsdp2", optimizer=lambda model: optim.Adafactor(model.parameters()))

    def torch_can_step_it():
        try:
            return bool(train(make(0)))
        except RuntimeError:
            return False

    if not all(on(2, torch_can_step_it)):
        pytest.skip("this torch cannot step Adafactor on sharded parameters")
    check_resume(tmp_path, 2, make)


def zero(model):
    return grouped(partial(ZeroRedundancyOptimizer, optimizer_class=optim.AdamW), fused=True)(model)


@pytest.mark.parametrize("format", FORMATS)
def test_zero_resumes_and_moves_to_other_wrappers_without_consolidating(tmp_path, format):
    def write():
        state = build("ddp", optimizer=zero)
        train(state, 2)
        save(tmp_path / "zero", state | {"optimizer": Replicated(state["optimizer"])}, format=format)
        return whole(state)

    def read():
        for strategy, optimizer in [("ddp", zero), ("fsdp2", grouped(optim.AdamW, fused=True))]:
            state = build(strategy, 7, optimizer=optimizer)
            load(tmp_path / "zero", state)
            assert_same(whole(state), saved)
            train(state)

    check_resume(tmp_path / "run", 2, partial(build, "ddp", optimizer=zero), format=format)
    saved = on(2, write)[0]
    on(3, read)


@pytest.mark.parametrize(("strategy", "ranks"), [("none", 0), ("fsdp1", 2), ("fsdp2", 2)])
def test_a_save_before_the_first_step_changes_nothing(tmp_path, strategy, ranks):
    check_resume(tmp_path, ranks, partial(build, strategy), before=0)
    assert distckpt.read(tmp_path)["optimizer"]["state"] == {}


def test_loading_step_zero_empties_a_trained_optimizer(tmp_path):
    state = build()
    save(tmp_path, state, 0)
    expected = train(state, 2)
    load(tmp_path, state)
    assert not state["optimizer"].state
    assert train(state, 2) == expected


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 3), ("fsdp1-orig", 2), ("fsdp2", 2)])
def test_gradients_are_left_alone_by_a_save_and_a_load(tmp_path, strategy, ranks):
    def gradients(state):
        grads = [p.grad for p in state["model"].parameters() if p.grad is not None]
        return [getattr(grad, "_local_tensor", grad).clone() for grad in grads]

    def run():
        state = build(strategy)
        train(state, 2)
        loss_of(state["model"]).backward()
        before = gradients(state)
        save(tmp_path, state)
        assert before
        assert_same(gradients(state), before)
        for backward in (True, False):
            fresh = build(strategy, 7)
            if backward:
                loss_of(fresh["model"]).backward()
            before = gradients(fresh)
            load(tmp_path, fresh)
            assert_same(gradients(fresh), before)
            assert_same(whole(fresh), whole(state))

    on(ranks, run)


class Heads(nn.Module):
    """`early` is frozen after the first step, and `late` joins at the fourth, when `early` thaws."""

    def __init__(self):
        super().__init__()
        self.body, self.early, self.late = nn.Linear(4, 4), nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, step):
        hidden = self.body(torch.randn(5, 4))
        return (self.early(hidden) + (self.late(hidden) if step >= 3 else 0)).square().mean()


@pytest.mark.parametrize(("strategy", "ranks"), [("none", 0), ("fsdp1-orig", 2), ("fsdp2", 2)])
def test_an_unused_head_and_a_frozen_one_resume_and_train_later(tmp_path, strategy, ranks):
    def step(state):
        count = state["progress"]["steps"]
        state["model"].early.requires_grad_(count == 0 or count >= 3)
        state["model"](count).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["progress"]["steps"] += 1

    make = partial(build, strategy, model=Heads, units=(nn.Linear,))
    end = check_resume(tmp_path, ranks, make, step=step, after=3)["optimizer"]["state"]
    assert [end[f"{name}.bias"]["step"] for name in ("body", "early", "late")] == [5, 3, 2]
    assert "late.bias" not in distckpt.read(tmp_path)["optimizer"]["state"]


def test_a_flat_parameter_warns_when_its_members_had_different_step_counts(tmp_path, caplog):
    state = build(model=Heads)
    state["model"](0).backward()
    state["optimizer"].step()
    save(tmp_path, state)

    def read():
        flat = build("fsdp1", 7, model=Heads)
        with caplog.at_level(logging.WARNING, "distckpt"):
            load(tmp_path, flat)
        return whole(flat)["optimizer"]["state"], caplog.text

    found, log = on(2, read)[0]
    assert "use_orig_params=True" in log
    assert_same(found["body.weight"], whole(state)["optimizer"]["state"]["body.weight"])
    assert not found["late.weight"]["exp_avg_sq"].any()


@pytest.mark.parametrize("registered", [False, True])
def test_a_parameter_outside_every_module_resumes(tmp_path, registered):
    def make(seed):
        seed_all(seed)
        model, temperature = Net(), nn.Parameter(torch.rand(()))
        state = {"model": model, "optimizer": optim.Adam([temperature, *model.parameters()], lr=0.1)}
        return state | {"temperature": temperature} if registered else state

    def step(state):
        temperature = state["optimizer"].param_groups[0]["params"][0]
        (loss_of(state["model"]) * temperature.exp()).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return temperature.item()

    check_resume(tmp_path, 0, make, step=step)


class Mixed(optim.Optimizer):
    """Keeps what torch's load_state_dict would cast or mangle."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "mode": "plain"})

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                signs = [torch.zeros_like(parameter, dtype=torch.int8)]
                state.update(master=parameter.float(), phase="warm", nested={"signs": signs})
            state["master"] -= self.param_groups[0]["lr"] * parameter.grad / self.state["calls"]
            state["nested"]["signs"][0] += parameter.grad.sign().to(torch.int8)
            parameter.copy_(state["master"])


class Counting(Mixed):
    count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] /= self.count
        super().step()

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state)


def hooked(parameters):
    optimizer = Mixed(parameters)
    optimizer.register_load_state_dict_post_hook(lambda it: it.param_groups[0].update(mode="loaded"))
    return optimizer


@pytest.mark.parametrize("kind", [Mixed, Counting])
def test_state_returns_with_its_own_dtypes_and_values(tmp_path, kind):
    make = partial(build, "none", model=lambda: Net().bfloat16(), optimizer=lambda m: kind(m.parameters()))
    assert check_resume(tmp_path, 0, make)["optimizer"]["state"]["gain"]["master"].dtype == torch.float32


def test_load_hooks_run_and_the_state_is_not_cast(tmp_path):
    make = partial(build, "none", model=lambda: Net().bfloat16(), optimizer=lambda m: hooked(m.parameters()))
    state, fresh = make(0), make(7)
    train(state)
    save(tmp_path, state)
    load(tmp_path, fresh)
    assert fresh["optimizer"].param_groups[0]["mode"] == "loaded"
    assert_same(whole(fresh)["optimizer"]["state"], whole(state)["optimizer"]["state"])


def test_a_tensor_learning_rate_stays_the_same_tensor_and_the_script_chooses_the_kernel(tmp_path):
    state = build(optimizer=OPTIMIZERS["tensor-lr"])
    train(state, 2)
    save(tmp_path, state)
    rate = torch.tensor(5.0)
    fresh = build(optimizer=lambda model: optim.Adam(model.parameters(), lr=rate, fused=True))
    load(tmp_path, fresh)
    (group,) = fresh["optimizer"].param_groups
    assert group["lr"] is rate and rate == state["optimizer"].param_groups[0]["lr"]
    assert group["fused"]
    train(fresh)


SCHEDULERS = {
    "SequentialLR": lambda it: lr_scheduler.SequentialLR(
        it, [lr_scheduler.LinearLR(it, total_iters=3), lr_scheduler.CosineAnnealingLR(it, 9)], [3]
    ),
    "OneCycleLR": lambda it: lr_scheduler.OneCycleLR(it, 0.1, total_steps=9),
    "LambdaLR": lambda it: lr_scheduler.LambdaLR(it, lambda step: 1 / (step + 1)),
    "ReduceLROnPlateau": lambda it: lr_scheduler.ReduceLROnPlateau(it, patience=2, threshold=0.9),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_a_scaler_and_an_ema_resume(tmp_path, name):
    def make(seed):
        seed_all(seed)
        model = Net()
        optimizer = optim.AdamW(model.parameters())
        return {
            "scheduler": SCHEDULERS[name](optimizer),
            "ema": AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)),
            "scaler": torch.amp.GradScaler("cpu", growth_interval=3),
            "optimizer": optimizer,
            "model": model,
        }

    def step(state):
        loss = loss_of(state["model"])
        state["scaler"].scale(loss).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["optimizer"].zero_grad()
        state["scheduler"].step(*[loss.item()] * (name == "ReduceLROnPlateau"))
        state["ema"].update_parameters(state["model"])
        return state["optimizer"].param_groups[0]["lr"]

    check_resume(tmp_path, 0, make, step=step, after=4)
    assert "module.gain" in distckpt.read(tmp_path)["ema"]


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (grouped(optim.SGD), "saved AdamW, expected SGD"),
        (grouped(optim.Adamax), "saved AdamW, expected Adamax"),
        (lambda model: optim.AdamW(model.parameters()), "in group 1"),
        (lambda model: grouped(optim.AdamW)(model.blocks), "embedding.weight"),
    ],
)
def test_another_optimizer_is_refused_and_left_untouched(tmp_path, other, named):
    state = build(optimizer=grouped(optim.AdamW))
    train(state)
    save(tmp_path, state)
    fresh = build(seed=7, optimizer=other)
    before = whole(fresh)
    with pytest.raises(StateMismatchError, match=named):
        load(tmp_path, fresh)
    assert_same(whole(fresh), before)


def test_zero_with_overlap_is_refused(tmp_path):
    def run():
        model = wrap(Net(), "ddp")
        zero = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, overlap_with_ddp=True, lr=0.1)
        with pytest.raises(UnsupportedValueError, match="overlap_with_ddp=False"):
            save(tmp_path, {"model": model, "optimizer": zero})

    on(2, run)


def test_training_goes_on_after_a_load_in_inference_mode(tmp_path):
    state, fresh = build(), build(seed=7)
    train(state)
    save(tmp_path, state)
    expected = train(state, 2)
    with torch.inference_mode():
        load(tmp_path, fresh)
    assert train(fresh, 2) == expected
