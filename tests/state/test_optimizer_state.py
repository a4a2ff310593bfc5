"""State that is easy to miss: strides, tensors outside the state dict, and groups that have moved."""

import logging
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import nn, optim

import distckpt
from distckpt import StateMismatchError, UnsupportedValueError
from distckpt.state import torch_private
from tests.state.harness import build, check_resume, load, save
from tests.support.models import Net, assert_same, seed_all, train, whole


def test_state_returns_with_its_strides(tmp_path):
    def make(seed):
        seed_all(seed)
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": optim.SGD(model.parameters())}

    def strides(state):
        return [tensor.stride() for tensor in state["optimizer"].state[state["model"].weight].values()]

    state, fresh = make(0), make(7)
    weight = state["model"].weight
    state["optimizer"].state[weight] = {
        "mirror": torch.rand_like(weight),
        "contiguous": torch.rand(weight.shape),
        "factor": torch.linalg.qr(torch.rand(4, 4)).Q,
        "columns": torch.rand(6, 6)[:, :2],
        "column": torch.rand(1, 5).t(),
    }
    fresh["optimizer"].state[fresh["model"].weight] = {"factor": torch.eye(4)}
    save(tmp_path, state)
    load(tmp_path, fresh)
    assert strides(fresh) == strides(state)
    assert_same(whole(fresh), whole(state))
    assert distckpt.read(tmp_path)["optimizer"]["state"]["weight"]["factor"].is_contiguous()

    contiguous = nn.Conv2d(3, 4, 2)
    load(tmp_path, {"model": contiguous, "optimizer": (other := optim.SGD(contiguous.parameters()))})
    assert other.state[contiguous.weight]["mirror"].is_contiguous()


def test_an_object_with_loading_code_gets_the_saved_strides(tmp_path):
    class Factor:
        def __init__(self, matrix):
            self.matrix = matrix

        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            self.matrix = state["matrix"]

    saved, fresh = Factor(torch.rand(3, 3).t()), Factor(torch.eye(3))
    save(tmp_path, {"factor": saved})
    load(tmp_path, {"factor": fresh})
    assert fresh.matrix.stride() == (1, 3) and torch.equal(fresh.matrix, saved.matrix)


def test_loading_step_zero_removes_the_counters_that_steps_have_added_to_a_group(tmp_path):
    state = build()
    save(tmp_path, state, 0)
    train(state)
    state["optimizer"].param_groups[0]["step"] = 1
    load(tmp_path, state)
    assert_same(whole(state)["optimizer"], whole(build())["optimizer"])


class Masters(optim.Optimizer):
    """Trains float32 copies of the weights, which it makes when it is built."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.masters = {p: p.detach().float().clone() for p in self.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self):
        for parameter, master in self.masters.items():
            parameter.copy_(master.sub_(parameter.grad, alpha=self.param_groups[0]["lr"]))


class Flat(optim.Optimizer):
    """Keeps its copies as views of one tensor."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.flat, self.views = self.copies()

    def copies(self):
        parameters = self.param_groups[0]["params"]
        flat = nn.utils.parameters_to_vector(parameters).detach().float()
        return flat, flat.split([p.numel() for p in parameters])

    @torch.no_grad()
    def step(self):
        if self.flat is None:
            self.flat, self.views = self.copies()
        parameters = self.param_groups[0]["params"]
        self.flat -= self.param_groups[0]["lr"] * torch.cat([p.grad.flatten() for p in parameters])
        for parameter, view in zip(parameters, self.views, strict=True):
            parameter.copy_(view.view_as(parameter))


class Outer(optim.Optimizer):
    """Leaves the state of the optimizer inside it out of its state dict, as many versions of SAM do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.inner = optim.Adam(self.param_groups)

    def step(self):
        self.inner.step()


class Lazy(optim.Optimizer):
    """Makes its momentum at the first step, under each parameter's `id`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.momentum, self.mean = defaultdict(int), None

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.momentum[id(parameter)] = parameter.grad + self.momentum[id(parameter)] / 2
            self.mean = parameter.grad.new_ones(()) if self.mean is None else self.mean * 0.99
            parameter -= self.param_groups[0]["lr"] * self.momentum[id(parameter)] * self.mean


def using(kind, strategy="none", dtype=torch.bfloat16):
    return partial(build, strategy, model=lambda: Net().to(dtype), optimizer=lambda m: kind(m.parameters()))


@pytest.mark.parametrize("kind", [Masters, Flat, Outer, Lazy])
def test_tensors_outside_the_state_dict_resume(tmp_path, kind):
    check_resume(tmp_path, 0, using(kind))


def test_sharded_copies_of_the_weights_resume(tmp_path):
    check_resume(tmp_path, 2, using(Masters, "fsdp2"))


def test_an_inner_optimizer_that_is_an_item_too_is_stored_once(tmp_path):
    state = using(Outer, dtype=torch.float32)(0)
    train(state)
    alone = save(tmp_path / "alone", state).size_bytes
    assert save(tmp_path / "both", state | {"inner": state["optimizer"].inner}).size_bytes < 1.3 * alone


def test_views_that_the_fresh_optimizer_lacks_are_left_out_with_a_warning(tmp_path, caplog):
    state, fresh = using(Flat)(0), using(Flat)(7)
    fresh["optimizer"].flat = fresh["optimizer"].views = None
    save(tmp_path, state)
    with caplog.at_level(logging.WARNING, "distckpt"):
        load(tmp_path, fresh)
    assert "flat, views" in caplog.text and fresh["optimizer"].flat is None
    assert train(fresh, 2) == (load(tmp_path, state) and train(state, 2))


def test_a_checkpoint_without_the_copies_is_refused_and_the_remedy_works(tmp_path, caplog):
    state = using(Masters, dtype=torch.float32)(0)
    train(state)
    masters = vars(state["optimizer"]).pop("masters")
    save(tmp_path, state)
    state["optimizer"].masters = masters
    expected = train(state, 2)
    fresh = using(Masters, dtype=torch.float32)(7)
    with pytest.raises(StateMismatchError, match=r"masters .the optimizer copied the weights"):
        load(tmp_path, fresh)
    with caplog.at_level(logging.WARNING, "distckpt"):
        load(tmp_path, fresh, only=["model"])
    assert "a copy of the weights in masters" in caplog.text
    fresh["optimizer"] = Masters(fresh["model"].parameters())
    fresh["scheduler"].optimizer = fresh["optimizer"]
    load(tmp_path, fresh, strict=False)
    assert train(fresh, 2) == expected


def test_torchaos_offloading_optimizer_resumes(tmp_path, monkeypatch):
    """It asks for CUDA's streams and pinned memory, so the CPU's take their place."""
    offload = pytest.importorskip("torchao.optim.cpu_offload")

    class Stream(torch.cpu.Stream):
        def record_event(self):
            return self

        def synchronize(self):
            pass

    empty_like = torch.empty_like
    monkeypatch.setattr(offload, "get_available_devices", lambda: ["xpu"])
    monkeypatch.setattr(
        torch, "empty_like", lambda *args, pin_memory=False, **rest: empty_like(*args, **rest)
    )
    for name, value in {"Stream": Stream, "current_stream": Stream, "stream": torch.cpu.stream}.items():
        monkeypatch.setattr(torch.xpu, name, value)

    def make(seed):
        seed_all(seed)
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
        return {"model": model, "optimizer": offload.CPUOffloadOptimizer(model.parameters(), minimal_size=8)}

    def step(state):
        state["model"](torch.randn(4, 8)).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()

    check_resume(tmp_path, 0, make, step=step, observe=lambda state: whole({"model": state["model"]}))


class Forgetful(optim.Adam):
    def state_dict(self):
        return {}


class Uninitialised(optim.Optimizer):
    def __init__(self, parameters):
        self.inner = optim.Adam(parameters)


def test_an_optimizer_that_cannot_be_accounted_for_is_refused_until_it_has_a_state_dict(tmp_path):
    state = using(Forgetful)(0)
    train(state)
    with pytest.raises(UnsupportedValueError, match="none of the tensors"):
        save(tmp_path, state)
    with pytest.raises(UnsupportedValueError, match="a load_state_dict of its own"):
        save(tmp_path, {"optimizer": Uninitialised(state["model"].parameters())})

    class Mended(Uninitialised):
        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)

    state["optimizer"], fresh = Mended(state["model"].parameters()), Mended(state["model"].parameters())
    state["optimizer"].inner.param_groups[0]["lr"] = 5.0
    save(tmp_path, {"model": state["model"], "optimizer": state["optimizer"]})
    load(tmp_path, {"model": state["model"], "optimizer": fresh})
    assert fresh.inner.param_groups[0]["lr"] == 5.0


RATES = {"a": 0.1, "b": 0.2, "loose": 0.3, "empty": 0.4, "new": 0.5}


def with_groups(seed, *order):
    seed_all(seed)
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in order if name not in ("loose", "empty")})
    members = {name: list(layer.parameters()) for name, layer in model.items()}
    members |= {"loose": [nn.Parameter(torch.rand(3))], "empty": []}
    optimizer = optim.Adam(
        [{"params": members[name], "lr": RATES[name] * (1 + seed), "name": name} for name in order]
    )
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    if order[0] != "new":
        return {"scheduler": scheduler, "model": model, "optimizer": optimizer}
    optimizer.register_load_state_dict_post_hook(lambda _: None)  # so its load_state_dict runs, and first
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def advance(state):
    """Two steps, and each group's rate and parameters after them."""
    groups = state["optimizer"].param_groups
    for _ in range(2):
        state["optimizer"].zero_grad()
        sum(parameter.sin().sum() for group in groups for parameter in group["params"]).backward()
        state["optimizer"].step()
        state["scheduler"].step()
    return {group["name"]: (group["lr"], [p.detach().clone() for p in group["params"]]) for group in groups}


@pytest.mark.parametrize(
    "order",
    ["new a b loose empty", "a new b loose empty", "a b loose empty new", "empty loose b a", "new b loose"],
)
def test_state_options_and_schedule_follow_their_parameters(tmp_path, order):
    state, fresh = with_groups(0, "a", "b", "loose", "empty"), with_groups(1, *order.split())
    advance(state)
    save(tmp_path, state)
    with pytest.raises(StateMismatchError):
        load(tmp_path, fresh)
    report = load(tmp_path, fresh, strict=False)
    expected, found = advance(state), advance(fresh)
    if "new" in order:
        assert found.pop("new")[0] == 2 * RATES["new"] / 5 and not report.mismatched
    assert_same(found, {name: expected[name] for name in found})


def test_a_kept_rate_is_scaled_from_that_of_the_group_that_it_follows(tmp_path):
    advance(state := with_groups(0, "a", "b"))
    save(tmp_path, state)
    with distckpt.CheckpointManager(tmp_path, fresh := with_groups(0, "new", "a", "b")) as manager:
        manager.load(strict=False)
        manager.save(2)
    with distckpt.CheckpointManager(tmp_path, fresh := with_groups(1, "new", "a", "b")) as manager:
        manager.resume(keep_options=["lr"])
    rates = {name: rate for name, (rate, _) in advance(fresh).items()}
    assert rates == pytest.approx({name: 2 * RATES[name] / 5 for name in rates})


def test_a_group_that_is_split_gives_its_options_to_both_halves(tmp_path):
    model = nn.Linear(2, 2)
    save(tmp_path, {"model": model, "optimizer": optim.Adam(model.parameters(), torch.tensor(0.25))})
    split = optim.Adam([{"params": each, "lr": torch.tensor(1.0)} for each in model.parameters()])
    load(tmp_path, {"model": model, "optimizer": split}, strict=False)
    first, second = (group["lr"] for group in split.param_groups)
    assert first == second == 0.25 and first is not second


def test_fabric_leaves_no_trace_and_checkpoints_that_have_one_load(tmp_path, monkeypatch):
    fabric = pytest.importorskip("lightning.fabric")

    def make(seed):
        state = build(seed=seed)
        setup = fabric.Fabric(accelerator="cpu").setup(state["model"], state["optimizer"])
        return state | dict(zip(("model", "optimizer"), setup, strict=True))

    train(state := make(0))
    save(tmp_path / "new", state)
    with monkeypatch.context() as patch:  # as release 0.1.0 did
        patch.delitem(torch_private._WRAPPERS, ("lightning.fabric.wrappers", "_FabricModule"))
        patch.setattr("distckpt.state.optimizers.adapter._WRAPPERS", [])
        save(tmp_path / "old", state)
    assert "gain" in distckpt.read(tmp_path / "new")["optimizer"]["state"]
    assert "_forward_module.gain" in distckpt.read(tmp_path / "old")["optimizer"]["state"]
    expected = train(state, 2)
    for name in ("old", "new"):
        for fresh in (make(7), build(seed=7)):
            load(tmp_path / name, fresh)
            assert train(fresh, 2) == expected
