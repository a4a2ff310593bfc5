"""Every parameter is in the checkpoint at its full size, or the wrapper, placement or engine is refused."""

import gc
import sys
import types
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import distckpt
from distckpt import CheckpointManager, UnsupportedValueError
from tests.state.harness import FORMATS, build, load, on, save
from tests.support.models import Net, assert_same, loss_of, train, whole, wrap


def refused(root, state, match):
    """By the constructor."""
    with pytest.raises(UnsupportedValueError, match=match):
        CheckpointManager(root, state)


@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp1-orig", "fsdp2"])
def test_parts_of_a_sharded_model_are_saved_and_loaded_whole(tmp_path, strategy):
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)} if strategy == "fsdp2" else {}

    def parts(state):
        model = state["model"]
        with torch.no_grad():
            loss_of(model.eval())  # leaves the root's parameters gathered
        return {"embedding": model.embedding, "blocks": model.blocks, "up": model.blocks[1].up}

    def run():
        state, fresh = build(strategy, **options), build(strategy, seed=7, **options)
        train(state)
        expected, before = whole(state)["model"], whole(fresh)["model"]
        save(tmp_path, parts(state))
        load(tmp_path, parts(fresh))
        assert_same(whole(fresh)["model"], expected | {key: before[key] for key in ("gain", "mean")})
        return expected

    expected, saved = on(2, run)[0], distckpt.read(tmp_path)
    assert_same(saved["embedding"], {"weight": expected["embedding.weight"]})
    assert_same(saved["up"], {key: expected[f"blocks.1.up.{key}"] for key in ("weight", "bias")})


@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp1-orig"])
def test_an_optimizer_that_reaches_beyond_such_a_part_loses_nothing(tmp_path, strategy):
    def run():
        state, fresh = build(strategy), build(strategy, seed=7)
        train(state)
        save(tmp_path, {"part": state["model"].blocks[0].up, "optimizer": state["optimizer"]})
        load(tmp_path, {"part": fresh["model"].blocks[0].up, "optimizer": fresh["optimizer"]})
        loaded, expected = whole(fresh), whole(state)
        del loaded["model"]["mean"], expected["model"]["mean"]
        assert_same([loaded["model"], loaded["optimizer"]], [expected["model"], expected["optimizer"]])

    on(2, run)


@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp1-orig"])
def test_a_part_whose_wrapper_cannot_be_found_is_refused(tmp_path, strategy):
    def run():
        model = build(strategy)["model"]
        gc.freeze()
        refused(tmp_path, {"part": model.embedding}, "Embedding.*Put the wrapped model")
        save(tmp_path, {"model": model})

    on(2, run)


def split(module, state, prefix, _):
    state[prefix + "q"], state[prefix + "k"] = state.pop(prefix + "weight").chunk(2)


def to_host(module, state, prefix, _):
    state[prefix + "weight"] = state[prefix + "weight"].cpu()


def detach(module, state, prefix, _):
    state[prefix + "weight"] = state[prefix + "weight"].detach()


def test_hooks_that_need_values_under_fsdp1_are_refused_with_the_true_reason(tmp_path):
    def hooked(hook, strategy):
        torch.manual_seed(0)
        layer = nn.Linear(8, 12)
        layer.register_state_dict_post_hook(hook)
        return {"model": wrap(nn.Sequential(layer), strategy)}

    def run():
        for hook, reason in [(split, "'0.q' is computed from a parameter"), (to_host, "may need")]:
            with pytest.raises(UnsupportedValueError, match=f"{reason}.*Under FSDP1.*use fully_shard"):
                save(tmp_path / "refused", hooked(hook, "fsdp1"))
        save(tmp_path / "split", hooked(split, "fsdp2"))
        save(tmp_path / "detach", hooked(detach, "fsdp1"))

    on(2, run)
    for hook in (split, detach):
        expected = dict(hooked(hook, "none")["model"].state_dict())
        assert_same(distckpt.read(tmp_path / hook.__name__)["model"], expected)


@pytest.mark.parametrize("async_save", [False, True])
def test_a_view_that_another_item_frees_is_refused_by_key(tmp_path, async_save):
    def run():
        model = wrap(nn.Sequential(nn.Linear(64, 65)), "fsdp2", reshard_after_forward=False)
        save(tmp_path, {"model": model, "a": {"w": torch.zeros(65, 64)}})

        def gathered():
            with torch.no_grad():
                model(torch.ones(2, 64))
            return {"a": {"w": model[0].weight.detach()}, "model": model}

        with (
            CheckpointManager(tmp_path, state := {}, async_save=async_save) as manager,
            pytest.raises(UnsupportedValueError, match=r"state\['a'\], 'w'.*freed"),
        ):
            state.update(gathered())
            manager.save(2)
        load(tmp_path, state := gathered())
        assert_same(state["a"]["w"], torch.zeros(65, 64))

    on(2, run)


@pytest.mark.parametrize(
    ("grid", "shape", "placements"),
    [
        ((2,), (8,), [_StridedShard(0, split_factor=2)]),
        ((2,), (3, 12), [_StridedShard(1, split_factor=3)]),
        ((2, 2), (5, 8), [Shard(0), _StridedShard(1, split_factor=2)]),
        ((2, 2), (8, 3), [Replicate(), _StridedShard(0, split_factor=2)]),
        ((2, 2), (24,), [_StridedShard(0, split_factor=3), Shard(0)]),
        ((2, 2), (16,), [Shard(0), _StridedShard(0, split_factor=2)]),
    ],
    ids=str,
)
def test_a_packed_weight_keeps_its_order(tmp_path, grid, shape, placements):
    expected = torch.arange(float(torch.Size(shape).numel())).view(shape)
    save(tmp_path / "plain", {"w": expected})

    def run():
        mesh, local = init_device_mesh("cpu", grid), expected
        for placement, ranks, place in zip(placements, grid, mesh.get_coordinate(), strict=True):
            if not placement.is_replicate():
                parts = local.chunk(getattr(placement, "split_factor", 1), placement.dim)
                local = torch.cat([each.chunk(ranks, placement.dim)[place] for each in parts], placement.dim)
        packed = DTensor.from_local(
            torch.zeros_like(local), mesh, placements, shape=expected.shape, stride=expected.stride()
        )
        load(tmp_path / "plain", {"w": packed}, only=["w"])
        assert_same(packed.to_local(), local)
        if len(grid) == 1 and torch.__version__ >= "2.13":
            assert_same(distribute_tensor(expected, mesh, placements).to_local(), local)
        for format in FORMATS:
            save(tmp_path / format, {"w": packed}, format=format)
        distckpt.save_file({"w": packed}, tmp_path / "w.pt")

    on(torch.Size(grid).numel(), run)
    assert_same([distckpt.read(tmp_path / format)["w"] for format in FORMATS], [expected] * 2)
    assert_same(torch.load(tmp_path / "w.pt")["w"], expected)


class Reversed(Shard):
    """Another library's placement."""


def test_placements_that_are_not_understood_are_refused(tmp_path):
    def run():
        mesh = init_device_mesh("cpu", (2,))
        for placement in (Reversed(0), Partial()):
            tensor = DTensor.from_local(torch.rand(2), mesh, [placement])
            name = type(placement).__name__
            refused(tmp_path, {"model": nn.ParameterDict({"w": tensor})}, f"'w'.*{name}.*to_local")
            with pytest.raises(UnsupportedValueError, match=name):
                save(tmp_path, {"x": {"w": tensor}})
        save(tmp_path, {"x": {"w": tensor.to_local()}})

    on(2, run)


@pytest.mark.parametrize("kept", [0, 3])
def test_weights_that_an_unknown_wrapper_has_partitioned_are_refused(tmp_path, kept):
    model = Net()
    with CheckpointManager(tmp_path, {"model": model}) as manager:
        weight = model.blocks[0].up.weight
        full, weight.data = weight.data, weight.data.flatten()[:kept]
        with pytest.raises(UnsupportedValueError, match=r"blocks.0.up.weight.*does not know"):
            manager.save(1)
    refused(tmp_path, {"model": model}, r"blocks.0.up.weight.*does not know")

    model.register_state_dict_post_hook(lambda _, state, *__: state.update({"blocks.0.up.weight": full}))
    save(tmp_path, {"model": model})
    assert_same(distckpt.read(tmp_path)["model"]["blocks.0.up.weight"], full)


def test_a_state_dict_that_leaves_out_parameters_does_not_pass_in_silence(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("0.weight"))
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with pytest.raises(UnsupportedValueError, match=r"'0.weight', which an optimizer trains.*freeze"):
        save(tmp_path, state)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the state_dict")
        save(tmp_path, {**state, "first": model[0]})
    model[0].requires_grad_(False)
    with pytest.warns(UserWarning, match="leaves out the parameters '0.weight'"):
        save(tmp_path, state, 2)


def test_copies_of_other_tensors_do_not_make_up_for_a_parameter_that_is_left_out(tmp_path):
    def copy_all_but_one(module, state, *_):
        state.update({key: value.clone() for key, value in state.items()})
        del state["0.bias"]

    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_state_dict_post_hook(copy_all_but_one)
    with pytest.raises(UnsupportedValueError, match=r"out '0.bias', which an optimizer trains"):
        save(tmp_path, {"model": model, "optimizer": torch.optim.SGD(model.parameters())})


def test_deepspeed_is_refused_by_the_constructor(tmp_path, monkeypatch):
    """With classes that have DeepSpeed's names, as it cannot be installed from a wheel."""
    monkeypatch.setitem(sys.modules, "deepspeed", types.ModuleType("deepspeed"))
    engine = type("DeepSpeedEngine", (nn.Module,), {"__module__": "deepspeed.runtime.engine"})
    optimizer = type("DeepSpeedOptimizer", (), {"__module__": "deepspeed.runtime.base_optimizer"})
    partitioned = nn.Linear(2, 2)
    partitioned.bias.ds_id = 0
    for item in (type("Own", (engine,), {})(), nn.Sequential(engine()), optimizer(), partitioned):
        refused(tmp_path, {"item": item}, "item.*DeepSpeed.*save_checkpoint")
    save(tmp_path, {"item": nn.Linear(2, 2)})
