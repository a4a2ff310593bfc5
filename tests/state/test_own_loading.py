"""Modules with loading code of their own get what `load_state_dict` would give them."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from distckpt import CheckpointError, CheckpointManager, StateMismatchError
from tests.state.harness import load, on, save
from tests.support.models import assert_same, seed_all, whole, wrap

LAYOUTS = [("none", 0), ("fsdp1", 2), ("fsdp1-orig", 2), ("fsdp2", 2)]


def layers(seed=0):
    seed_all(seed)
    return nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))


def swap(module, state, prefix, *_):
    state["0.weight"], state["1.weight"] = state["1.weight"], state["0.weight"]


def convert(module, state, prefix, *_):
    state["0.weight"] = state.pop("old.kernel").t() * 2
    state.setdefault("1.bias", torch.ones(5))
    del state["obsolete"]


def pad(module, state, prefix, *_):
    state["1.bias"] = torch.cat([state["1.bias"], torch.zeros(2)])


def old_form(state):
    state["old.kernel"], state["obsolete"] = state.pop("0.weight"), [1, torch.ones(2)]
    del state["1.bias"]


CHANGES = {
    "swap": (swap, lambda state: None),
    "convert": (convert, old_form),
    "pad": (pad, lambda state: state.update({"1.bias": torch.rand(3)})),
}


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
def test_a_hook_gets_the_saved_keys_and_shapes(tmp_path, strategy, ranks):
    def hooked(name):
        model = layers(7)
        model.register_load_state_dict_pre_hook(CHANGES[name][0])
        return model

    def run():
        for name in CHANGES:
            state = {"model": wrap(hooked(name), strategy, units=(nn.Linear,))}
            report = load(tmp_path / name, state)
            assert report.missing + report.unexpected + report.mismatched == ()
            assert_same(whole(state), expected[name], name)

    expected = {}
    for name, (_, change) in CHANGES.items():
        change(saved := layers().state_dict())
        save(tmp_path / name, {"model": saved})
        (oracle := hooked(name)).load_state_dict(saved)
        expected[name] = whole({"model": oracle})
    on(ranks, run)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("strategy", "ranks"), [("none", 0), ("fsdp2", 2)])
def test_old_weight_norm_keys_load_into_the_parametrized_form(tmp_path, strategy, ranks):
    def model(seed, weight_norm):
        weight_norm((plain := layers(seed))[1])
        return plain

    def run():
        fresh = wrap(model(7, nn.utils.parametrizations.weight_norm), strategy, units=())
        load(tmp_path, {"model": fresh})
        assert torch.equal(fresh(torch.ones(5)), old(torch.ones(5)))

    save(tmp_path, {"model": (old := model(0, nn.utils.weight_norm))})
    on(ranks, run)


def test_a_hook_sees_the_values_that_it_replaces_and_may_keep_them(tmp_path):
    def blend(module, state, prefix, *_):
        state[prefix + "weight"] = (state[prefix + "weight"] + module.weight) / 2
        del state[prefix + "bias"]

    save(tmp_path, {"model": layers()})
    fresh = layers(7)
    fresh[1].register_load_state_dict_pre_hook(blend)
    (oracle := copy.deepcopy(fresh)).load_state_dict(layers().state_dict(), strict=False)
    assert load(tmp_path, {"model": fresh}, strict=False).missing == ("model/1.bias",)
    assert_same(fresh.state_dict(), oracle.state_dict())


class WithoutStrict(nn.Sequential):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize("hook", [True, False])
def test_what_the_code_turns_down_is_reported_and_counts_as_a_load_that_failed_halfway(tmp_path, hook):
    saved = layers().state_dict() | {"0.weight": torch.rand(2, 2), "1.stray": torch.rand(1)}
    del saved["1.bias"]
    save(tmp_path, {"model": saved})
    fresh = layers(7) if hook else WithoutStrict(*layers(7))
    if hook:
        fresh.register_load_state_dict_pre_hook(lambda *_: None)
    with CheckpointManager(tmp_path, {"model": fresh}) as manager:
        with pytest.raises(StateMismatchError, match=r"(?s)1\.bias.*1\.stray.*0\.weight.*partly loaded"):
            manager.resume()
        with pytest.raises(CheckpointError, match="partly overwritten"):
            manager.save(2)
    report = load(tmp_path, {"model": fresh}, strict=False)
    assert (report.missing, report.unexpected, report.mismatched) == (
        ("model/1.bias",),
        ("model/1.stray",),
        ("model/0.weight",),
    )
    assert torch.equal(fresh[0].weight, layers(7)[0].weight)
    assert torch.equal(fresh[1].weight, layers()[1].weight)


def test_a_mismatch_that_no_loading_code_sees_changes_nothing(tmp_path):
    save(tmp_path, {"model": layers().state_dict() | {"0.stray": torch.rand(1)}})
    fresh = layers(7)
    fresh[1].register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(StateMismatchError, match="Nothing was changed"):
        load(tmp_path, {"model": fresh})
    assert_same(fresh.state_dict(), layers(7).state_dict())


def test_a_pipeline_stages_hook_is_not_given_the_other_stages(tmp_path):
    def run():
        rank, seen = torch.distributed.get_rank(), []
        stage = nn.ModuleDict({str(rank): layers(7)[rank]})
        stage.register_load_state_dict_pre_hook(lambda _, state, *rest: seen.extend(state))
        load(tmp_path, {"model": stage})
        assert seen == [f"{rank}.weight", f"{rank}.bias"]
        assert torch.equal(stage[str(rank)].weight, layers()[rank].weight)

    save(tmp_path, {"model": layers()})
    on(2, run)


def test_loading_code_is_told_the_version_that_saved(tmp_path):
    def upgrade(self, state, prefix, metadata, *rest):
        if metadata["version"] < 2:
            state[prefix + "weight"] = -state[prefix + "weight"]
        nn.Linear._load_from_state_dict(self, state, prefix, metadata, *rest)

    old = type("Layer", (nn.Linear,), {"__module__": __name__})(2, 2)
    new = type(
        "Layer", (nn.Linear,), {"__module__": __name__, "_version": 2, "_load_from_state_dict": upgrade}
    )
    save(tmp_path / "old", {"model": old})
    load(tmp_path / "old", {"model": (first := new(2, 2))})
    save(tmp_path / "new", {"model": first})
    load(tmp_path / "new", {"model": (second := new(2, 2))})
    assert torch.equal(first.weight, -old.weight) and torch.equal(second.weight, -old.weight)


def test_an_entry_that_is_saved_and_never_loaded_returns_or_is_refused(tmp_path):
    def model(seed, entry):
        plain = layers(seed)
        plain.scale = torch.rand(2)
        plain.register_state_dict_post_hook(lambda it, state, *_: state.update(scale=entry(it.scale)))
        return plain

    def load_scale(module, state, *_):
        module.scale = state.pop("scale")

    save(tmp_path, {"model": (saved := model(0, torch.clone))})
    load(tmp_path, {"model": (fresh := model(7, torch.detach))})
    assert torch.equal(fresh.scale, saved.scale)
    with pytest.raises(StateMismatchError, match=r"model/scale.*pre-hook"):
        load(tmp_path, {"model": (fresh := model(7, torch.clone))})
    fresh.register_load_state_dict_pre_hook(load_scale)
    load(tmp_path, {"model": fresh})
    assert torch.equal(fresh.scale, saved.scale)


def test_a_metrics_state_may_change_its_dtype_and_shape(tmp_path):
    metrics = pytest.importorskip("torchmetrics")

    class Total(metrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("total", torch.tensor(0), "sum")

        def update(self, values, _):
            self.total = self.total + values.sum()

        def compute(self):
            return self.total

    def make():
        kinds = (Total, metrics.R2Score, metrics.MeanSquaredError, partial(metrics.SpearmanCorrCoef, 3))
        model = nn.ModuleList(kind() for kind in kinds)
        for metric in model:
            metric.persistent(True)
        return model

    used, fresh = make(), make()
    for metric in used:
        metric.update(torch.rand(5, 3, requires_grad=True).double(), torch.rand(5, 3).double())
    save(tmp_path, {"metrics": used})
    load(tmp_path, {"metrics": fresh})
    assert_same(fresh.state_dict(), used.state_dict())


@pytest.mark.parametrize("double", [False, True])
def test_a_4_bit_layer_takes_the_saved_scales(tmp_path, double):
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def make(seed):
        seed_all(seed)
        layer = bitsandbytes.nn.Linear4bit(128, 64, quant_type="nf4", compress_statistics=double)
        layer.weight.data.mul_(1 + seed)
        return nn.Sequential(layer.to("cpu"))

    saved, fresh = make(0), make(7)
    save(tmp_path, {"model": saved})
    load(tmp_path, {"model": fresh})
    assert_same(fresh.state_dict(), saved.state_dict())
    assert torch.equal(fresh(torch.ones(2, 128)), saved(torch.ones(2, 128)))
