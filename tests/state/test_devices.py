"""Where a load puts new tensors. The meta device and a mock generator stand in for an accelerator."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim

from distckpt.state import rng
from distckpt.state.models import Models
from distckpt.state.registry import adapt
from tests.state.harness import build, on
from tests.state.test_saved_items import ALONE, as_saved, fill
from tests.support.models import train


def loaded_on(device, kind, saved_options=(), **options):
    """The group and one parameter's state of a fresh optimizer on `device`, after a load."""
    model = nn.Linear(2, 2)
    model(torch.rand(2)).sum().backward()
    optimizer = kind(model.parameters())
    optimizer.step()
    optimizer.param_groups[0].update(saved_options)
    snapshot = adapt({"model": model, "optimizer": optimizer}, ALONE)["optimizer"].capture()
    model = nn.Linear(2, 2, device=device)
    optimizer = kind(model.parameters(), **options)
    restore = adapt({"model": model, "optimizer": optimizer}, ALONE)["optimizer"].prepare(as_saved(snapshot))
    fill(restore.targets, snapshot)
    restore.apply()
    return optimizer.param_groups[0], optimizer.state[model.weight]


@pytest.mark.parametrize(
    ("kind", "options", "name", "device"),
    [
        (optim.AdamW, {}, "step", "cpu"),
        (optim.AdamW, {"fused": True}, "step", "meta"),
        (optim.AdamW, {"capturable": True}, "step", "meta"),
        (optim.NAdam, {}, "mu_product", "cpu"),
        (optim.NAdam, {"capturable": True}, "mu_product", "meta"),
        (optim.ASGD, {}, "step", "meta"),
    ],
)
def test_counters_go_where_torch_would_have_made_them(kind, options, name, device):
    _, state = loaded_on("meta", kind, **options)
    assert state[name].device.type == device


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_optimizer_that_the_compiler_made_capturable_stays_so_on_a_device(device):
    group, state = loaded_on(device, optim.AdamW, {"capturable": True})
    assert (group["capturable"], state["step"].device.type) == (device != "cpu", device)


def test_device_generators_follow_a_rank_to_another_device(monkeypatch):
    states = [torch.tensor([number], dtype=torch.uint8) for number in (10, 11, 12)]
    devices = SimpleNamespace(
        device_count=lambda: len(states),
        get_rng_state=lambda index: states[index].clone(),
        set_rng_state=lambda state, index: states[index].copy_(state),
    )
    monkeypatch.setattr(rng, "_accelerator", lambda: ("cuda", devices))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 2)
    snapshot = adapt({}, ALONE)["rng"].capture()
    states[:] = [torch.zeros(1, dtype=torch.uint8) for _ in range(2)]
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 1)
    restore = adapt({}, ALONE)["rng"].prepare(as_saved(snapshot))
    fill(restore.targets, snapshot)
    restore.apply()
    assert [state.item() for state in states] == [10, 12]


def test_a_tensor_that_was_sharded_joins_its_parameter_when_that_is_not(monkeypatch):
    snapshot = adapt({"average": {"weight": torch.rand(2, 3)}}, ALONE)["average"].capture()
    snapshot.notes["home.weight"] = "sharded"
    monkeypatch.setattr(Models, "_by_shape", {(2, 3): {"weight": torch.empty(2, 3, device="meta")}})
    average = {}
    adapt({"average": average}, ALONE)["average"].prepare(as_saved(snapshot)).apply()
    assert average["weight"].is_meta


def test_a_rank_is_given_room_for_its_own_shards_only():
    def run():
        state, fresh = build("fsdp2"), build("fsdp2", seed=7)
        train(state)
        own = sum(parameter.to_local().numel() for parameter in fresh["model"].parameters())
        for name, copies in [("model", 1), ("optimizer", 2)]:
            saved = as_saved(adapt(state, ALONE)[name].capture())
            targets = adapt(fresh, ALONE)[name].prepare(saved).targets
            pieces = [piece.data for key in targets for piece in targets[key] if key != "mean"]
            assert sum(data.numel() for data in pieces if data.ndim) == copies * own

    on(2, run)
