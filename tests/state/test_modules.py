"""What a module may hold, and what happens when it does not fit."""

import json
from functools import partial

import pytest
import torch
from torch import nn

import distckpt
from distckpt import CheckpointManager, StateMismatchError
from distckpt.state.adapter import Context
from distckpt.state.registry import adapt
from tests.state.harness import FORMATS, build, check_resume, load, on, save
from tests.support.models import Net, assert_same, seed_all, train, whole

DTYPES = [
    *(torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.int64, torch.int8, torch.uint8, torch.bool),
]


class Tagged(torch.Tensor):
    pass


def oddities(seed):
    seed_all(seed)
    model = nn.Module()
    tensors = {
        f"dtype{index}": (torch.rand(3, 2) * 5 - 1).abs().to(dtype) for index, dtype in enumerate(DTYPES)
    }
    tensors |= {
        "scalar": torch.rand(()),
        "empty": torch.rand(0, 3),
        "another_empty": torch.rand(0, 3),
        "transposed": torch.rand(3, 5).t(),
        "gapped": torch.rand(6, 8)[1::2, 2::3],
        "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "expanded": torch.rand(1, 4).expand(3, 4),
        "conjugate": torch.rand(3, dtype=torch.complex64).conj(),
        "negative": torch.rand(3, dtype=torch.complex64).conj().imag,
        "subclass": torch.rand(2).as_subclass(Tagged),
        "naïve/名": torch.rand(2),
    }
    tensors["overlapping"] = tensors["transposed"][1:3]
    for name, tensor in tensors.items():
        model.register_buffer(name, tensor)
    model.register_buffer("scratch", torch.rand(2), persistent=False)
    return {"model": model}


@pytest.mark.parametrize("format", FORMATS)
def test_every_dtype_and_memory_layout_returns_in_place(tmp_path, format):
    state, fresh = oddities(0), oddities(7)
    before = {name: (it.data_ptr(), it.stride()) for name, it in fresh["model"].named_buffers()}
    save(tmp_path, state, format=format)
    load(tmp_path, fresh)
    assert_same(whole(fresh), whole(state))
    assert_same(distckpt.read(tmp_path, only=["model"]), whole(state))
    assert {name: (it.data_ptr(), it.stride()) for name, it in fresh["model"].named_buffers()} == before
    assert not torch.equal(fresh["model"].scratch, state["model"].scratch)


@pytest.mark.parametrize(("dtype", "strategy"), [(torch.bfloat16, "fsdp2"), (torch.float64, "fsdp1")])
def test_training_in_another_dtype_resumes(tmp_path, dtype, strategy):
    check_resume(tmp_path, 2, partial(build, strategy, model=lambda: Net().to(dtype)))


def test_a_model_of_another_dtype_takes_the_values_cast(tmp_path):
    model, half = Net(), Net().bfloat16()
    save(tmp_path, {"model": model})
    load(tmp_path, {"model": half})
    assert_same(whole({"model": half}), whole({"model": model.bfloat16()}))


UNUSUAL = {
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))),
    "traced": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2))),
    "recurrent": lambda: nn.LSTM(2, 3),
    "spectral": lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
    "repeated": lambda: nn.Sequential(*[nn.Linear(2, 2)] * 2),
    "stateless": nn.ReLU,
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_modules_return(tmp_path, name):
    if name == "scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    model, fresh = UNUSUAL[name](), UNUSUAL[name]()
    save(tmp_path, {"model": nn.DataParallel(model)})
    load(tmp_path, {"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())


def test_saving_and_loading_leave_storage_resizable(tmp_path):
    state = build()
    save(tmp_path, state)
    load(tmp_path, state)
    assert all(parameter.untyped_storage().resizable() for parameter in state["model"].parameters())


class Remembering(Net):
    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, tokens):
        self.history.append(tokens.float().mean())
        return super().forward(tokens) / sum(self.history)

    def get_extra_state(self):
        return {"history": self.history, 3: "three"}

    def set_extra_state(self, state):
        assert state[3] == "three"
        self.history = state["history"]


@pytest.mark.parametrize(("strategy", "ranks"), [("none", 0), ("ddp", 2), ("fsdp1", 2)])
def test_extra_state_returns_to_its_rank_though_it_has_grown(tmp_path, strategy, ranks):
    check_resume(tmp_path, ranks, partial(build, strategy, model=Remembering))


def with_hooks():
    """Stores `gain` under another name, and derives an attribute from it at each load."""

    def rename(module, state, prefix, *_):
        state[f"{prefix}renamed"] = state.pop(f"{prefix}gain")

    def rename_back(module, state, prefix, *_):
        state[f"{prefix}gain"] = state.pop(f"{prefix}renamed")
        module.loads = 1

    model = Net()
    model.blocks[0].up = nn.utils.parametrizations.spectral_norm(model.blocks[0].up)
    model.register_state_dict_post_hook(rename)
    model.register_load_state_dict_pre_hook(rename_back)
    return model


@pytest.mark.parametrize(("strategy", "ranks"), [("none", 0), ("fsdp1", 2), ("fsdp2", 2)])
def test_a_modules_own_hooks_run(tmp_path, strategy, ranks):
    def model():
        hooked = with_hooks()
        if ranks:
            nn.utils.parametrize.remove_parametrizations(hooked.blocks[0].up, "weight")
        return hooked

    def step(state):
        assert hasattr(state["model"], "loads") == (state["progress"]["seed"] != seeds[-1])
        return train(state)

    def make(seed):
        seeds.append(seed)
        state = build(strategy, seed, model=model)
        state["progress"]["seed"] = seed
        return state

    seeds = []
    check_resume(tmp_path, ranks, make, step=step, observe=lambda state: None)
    assert "renamed" in distckpt.read(tmp_path)["model"]


def test_a_state_dict_that_holds_copies_loads_through_the_module(tmp_path):
    class Doubled(nn.Linear):
        def state_dict(self):
            return {"twice": self.weight * 2}

        def load_state_dict(self, state):
            self.weight.data = state["twice"] / 2

    model, fresh = Doubled(2, 3), Doubled(2, 3)
    save(tmp_path, {"model": model})
    load(tmp_path, {"model": fresh})
    assert torch.equal(fresh.weight, model.weight)


def test_a_module_that_resizes_its_buffers_on_load_may(tmp_path):
    observers = pytest.importorskip("torch.ao.quantization.observer")
    used, fresh = observers.PerChannelMinMaxObserver(), observers.PerChannelMinMaxObserver()
    used(torch.rand(3, 4))
    save(tmp_path, {"model": used})
    load(tmp_path, {"model": fresh})
    assert_same(fresh.max_val, used.max_val)


def test_a_lazy_module_takes_its_shapes_from_the_checkpoint(tmp_path):
    def lazy():
        model = Net()
        model.blocks[1].down = nn.Sequential(nn.LazyLinear(7), nn.LazyBatchNorm1d())
        return model

    def make(seed):
        state = build("none", seed, model=lazy)
        if not seed:
            train(state)
        return state

    check_resume(tmp_path, 0, make)


def untied():
    model = Net()
    model.head.weight = nn.Parameter(torch.rand(11, 7))
    return model


def test_tied_weights_stay_tied_and_fill_an_untied_model(tmp_path):
    model, tied, apart = Net(), Net(), untied()
    save(tmp_path, {"model": model})
    for fresh in (tied, apart):
        load(tmp_path, {"model": fresh})
        assert_same(fresh.state_dict(), model.state_dict())
    assert tied.head.weight is tied.embedding.weight


def test_untied_weights_do_not_fit_a_tied_model(tmp_path):
    model, tied = untied(), Net()
    save(tmp_path, {"model": model})
    with pytest.raises(StateMismatchError, match=r"head\.weight.*ties"):
        load(tmp_path, {"model": tied})
    assert len(load(tmp_path, {"model": tied}, strict=False).mismatched) == 1
    assert torch.equal(tied.head.weight, model.embedding.weight)


def test_a_state_dict_and_a_module_stand_for_each_other(tmp_path):
    model, fresh, found = Remembering(), Remembering(), {}
    model.history.append(torch.rand(()))
    save(tmp_path / "dict", {"model": model.state_dict()})
    load(tmp_path / "dict", {"model": fresh})
    save(tmp_path / "module", {"model": fresh})
    load(tmp_path / "module", {"model": found})
    assert_same(found, dict(model.state_dict()))


def test_a_tied_model_loads_a_state_dict_that_has_only_one_of_the_names(tmp_path):
    model, fresh = Net(), Net()
    save(tmp_path, {"model": {k: v for k, v in model.state_dict().items() if k != "embedding.weight"}})
    load(tmp_path, {"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())


def altered():
    model = Net()
    model.blocks[0].up, model.blocks[0].down = nn.Linear(7, 10), nn.Linear(10, 7)
    model.blocks[1].norm = nn.RMSNorm(7)
    model.register_buffer("added", torch.rand(2))
    return model


@pytest.mark.parametrize(("strategy", "ranks"), [("none", 0), ("fsdp1-orig", 2), ("fsdp2", 2)])
def test_a_mismatch_lists_the_keys_and_changes_nothing_unless_it_is_allowed(tmp_path, strategy, ranks):
    def write():
        state = build(model=altered)
        save(tmp_path, state, 1)  # it would fit, and must not be fallen back on
        with CheckpointManager(tmp_path, state := build()) as manager:
            manager.load(only=["progress"])
            train(state, 2)
            manager.save(2)
        return whole(state)

    def read():
        state = build(strategy, 7, model=altered)
        train(state)
        before, rng = whole(state), torch.get_rng_state()
        with CheckpointManager(tmp_path, state) as manager:
            with pytest.raises(StateMismatchError) as caught:
                manager.resume()
            for key in ("added", "blocks.1.norm.bias", "blocks.0.up.weight", "(12, 7)", "(10, 7)"):
                assert key in str(caught.value)
            assert_same((whole(state), torch.get_rng_state()), (before, rng))
            report = manager.load(strict=False)
        assert [key for key in report.missing if "added" in key] == list(report.missing) != []
        assert all("blocks.1.norm.bias" in key for key in report.unexpected) and len(report.unexpected) == 2
        assert len(report.mismatched) == 6
        after = whole(state)
        for key, source in [("blocks.0.up.weight", before), ("blocks.1.up.weight", saved)]:
            assert_same(after["model"][key], source["model"][key])
            assert_same(after["optimizer"]["state"][key], source["optimizer"]["state"][key])
        train(state)

    (saved,) = on(0, write)
    on(ranks, read)


def test_only_the_model_warm_starts_a_fine_tune(tmp_path):
    state = build()
    train(state, 2)
    save(tmp_path, state)
    fresh = build(seed=7)
    expected = whole(fresh) | {"model": whole(state)["model"]}, torch.get_rng_state()
    load(tmp_path, fresh, only=["model"])
    assert_same((whole(fresh), torch.get_rng_state()), expected)


def capture(model):
    return adapt({"model": model}, Context(0, 1, False))["model"].capture()


def test_a_capture_takes_the_live_memory_and_marks_what_is_frozen():
    model = Net()
    model.blocks[0].norm.requires_grad_(False)
    tensors = capture(model).tensors
    assert {key for key in tensors if tensors[key].frozen} == {"blocks.0.norm.weight", "blocks.0.norm.bias"}
    assert all(
        tensors[key].pieces[0].data.data_ptr() == model.state_dict()[key].data_ptr() for key in tensors
    )


@pytest.mark.slow
def test_a_transformers_config_goes_along_and_cannot_fail_a_save():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2))
    config = json.loads(capture(torch.compile(model, backend="eager")).notes["config.json"])
    assert (config["architectures"], config["n_embd"]) == (["GPT2LMHeadModel"], 8)
    model.config.oddity = object()
    assert "config.json" not in capture(model).notes
