"""Exact resume under each wrapper, and loads across wrappers and numbers of ranks."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper, checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
)
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import distckpt
from tests.state.harness import FORMATS, build, check_resume, load, on, save
from tests.support import models
from tests.support.models import Block, Net, assert_same, loss_of, seed_all, train, whole, wrap

PLAIN_KEYS = set(Net().state_dict())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("strategy", "ranks"), [("none", 0), ("ddp", 2), ("fsdp1", 2), ("fsdp1-orig", 2), ("fsdp2", 2)]
)
def test_resume_is_exact(tmp_path, strategy, ranks, format):
    check_resume(tmp_path, ranks, partial(models.build, strategy), format=format)


@pytest.mark.parametrize(
    ("strategy", "ranks", "format"),
    [
        ("tp", 2, "sharded"),
        ("hsdp", 4, "full"),
        ("fsdp2-tp", 4, "sharded"),
        ("fsdp1-hybrid", 4, "sharded"),
        ("fsdp1", 1, "sharded"),
    ],
)
def test_resume_is_exact_on_other_layouts_and_the_checkpoint_loads_unwrapped(
    tmp_path, strategy, ranks, format
):
    def step(state):
        losses = train(state)
        state["progress"]["then"] = whole({"model": state["model"]})["model"]["blocks.0.up.weight"]
        return losses

    def alone():
        state = build(seed=3)
        load(tmp_path, state)
        assert_same(state["model"].blocks[0].up.weight, state["progress"]["then"])

    check_resume(tmp_path, ranks, partial(build, strategy), step=step, format=format)
    on(0, alone)


@pytest.mark.parametrize("format", FORMATS)
def test_a_checkpoint_loads_under_any_wrapper_on_any_number_of_ranks(tmp_path, format):
    strategies = ["ddp", "fsdp1", "fsdp1-orig", "fsdp2"]

    def write():
        states = {}
        for strategy in strategies:
            state = build(strategy)
            train(state, 2)
            save(tmp_path / strategy, state, format=format)
            states[strategy] = whole(state)
        return states

    def read(targets):
        for source, target in itertools.product(strategies, targets):
            state = build(target, seed=7)
            load(tmp_path / source, state)
            assert_same(whole(state), saved[source], f"{source} under {target}")
            train(state)

    saved = on(2, write)[0]
    on(0, partial(read, ["none"]))
    on(3, partial(read, strategies))
    on(4, partial(read, ["fsdp1" if format == "sharded" else "fsdp2"]))
    for strategy in strategies:
        found = distckpt.read(tmp_path / strategy)
        assert_same(found["model"], saved[strategy]["model"])
        assert_same(found["optimizer"]["state"], saved[strategy]["optimizer"]["state"])
        assert found["model"]["head.weight"] is found["model"]["embedding.weight"]


@pytest.mark.parametrize(("before", "hook"), [(1, None), (4, None), (2, fp16_compress_hook)])
def test_ddp_sums_in_the_same_order_after_a_resume_on_three_ranks(tmp_path, before, hook):
    def make(seed):
        state = build("ddp", seed, gradient_as_bucket_view=before == 4)
        if hook:
            state["model"].register_comm_hook(None, hook)
        return state

    check_resume(tmp_path, 3, make, before=before)


def evaluate_then_train(state):
    losses = train(state)
    with torch.no_grad():
        return [*losses, loss_of(state["model"]).item()]


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("ddp", {}),
        ("fsdp1", {"mixed_precision": MixedPrecision(param_dtype=torch.bfloat16)}),
        (
            "fsdp1",
            {"sharding_strategy": ShardingStrategy.NO_SHARD},
        ),
        ("fsdp1-orig", {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}),
        ("fsdp2", {"reshard_after_forward": False, "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}),
    ],
    ids=["ddp", "fsdp1-bf16", "fsdp1-no-shard", "fsdp1-shard-grad-op", "fsdp2-bf16"],
)
def test_a_forward_without_a_backward_may_precede_a_save_or_a_load(tmp_path, strategy, options):
    def make(seed):
        state = build(strategy, seed, **options)
        if seed:
            with torch.set_grad_enabled(strategy == "fsdp1-orig"):
                loss_of(state["model"])
        return state

    check_resume(tmp_path, 2, make, step=evaluate_then_train)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp1-orig", "fsdp2"])
def test_a_rollback_in_the_same_process_repeats_the_run_in_the_same_memory(tmp_path, strategy):
    def addresses(optimizer):
        tensors = [tensor for own in optimizer.state.values() for tensor in own.values()]
        return sorted(getattr(tensor, "_local_tensor", tensor).data_ptr() for tensor in tensors)

    def run():
        state = build(strategy)
        train(state, 2)
        save(tmp_path, state)
        expected = train(state, 2), whole(state)
        before = addresses(state["optimizer"])
        load(tmp_path, state)
        kept = len(set(before) & set(addresses(state["optimizer"])))
        assert kept == len(set(before)) if strategy != "fsdp1" else kept >= 2 * len(before) // 3
        assert_same((train(state, 2), whole(state)), expected)

    on(2, run)


def compiled(module):
    return torch.compile(module, backend="eager")


def nested():
    model = Net()
    model.blocks[0] = compiled(checkpoint_wrapper(model.blocks[0]))
    model.blocks[1] = checkpoint_wrapper(compiled(model.blocks[1]))
    return model


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1-orig", "fsdp2"])
def test_compile_and_activation_checkpointing_leave_no_trace_in_the_keys(tmp_path, strategy):
    nested()  # imports the compiler once, rather than in every rank

    def make(seed):
        torch.compiler.set_stance("force_eager")  # the wrappers are real, and nothing needs tracing
        unit = CheckpointWrapper if strategy == "fsdp2" else torch._dynamo.OptimizedModule
        state = build(strategy, seed, model=nested, units=(unit,))
        return state | {"model": compiled(state["model"])}

    check_resume(tmp_path, 2, make)
    found = distckpt.read(tmp_path)
    assert set(found["model"]) == PLAIN_KEYS
    assert set(found["optimizer"]["state"]) == {name for name, _ in Net().named_parameters()}


@pytest.mark.slow
def test_a_traced_model_resumes_and_a_save_does_not_recompile_it(tmp_path):
    def make(seed):
        state = build("none", seed, model=nested)
        return state | {"model": compiled(state["model"])}

    def step(state):
        with torch._dynamo.config.patch(error_on_recompile=state["progress"]["steps"] > 2 and bool(traced)):
            traced.append(True)
            return train(state)

    traced = []  # empty again in the resumed process, whose first step has to compile
    check_resume(tmp_path, 0, make, step=step, before=3, after=1)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp2"])
def test_a_module_may_merely_contain_wrapped_ones(tmp_path, strategy):
    def make(seed):
        seed_all(seed)
        pair = nn.ModuleDict({"module": wrap(Net(), strategy), "other": wrap(Net(), strategy)})
        seed_all(seed + dist.get_rank())
        return {"pair": pair, "optimizer": torch.optim.Adam(pair.parameters(), fused=True)}

    def step(state):
        losses = [loss_of(model) for model in state["pair"].values()]
        sum(losses).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return [loss.item() for loss in losses]

    check_resume(tmp_path, 2, make, step=step)
    keys = {f"{name}.{key}" for name in ("module", "other") for key in PLAIN_KEYS}
    assert set(distckpt.read(tmp_path)["pair"]) == keys


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1-orig", "fsdp2"])
def test_parameters_that_the_wrapper_ignores_return_to_their_own_rank(tmp_path, strategy):
    def make(seed):
        seed_all(seed)
        model = Net()
        if strategy == "ddp":
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["gain", ".gain"])
        options = {"fsdp1-orig": {"ignored_states": [model.gain]}, "fsdp2": {"ignored_params": {model.gain}}}
        model = wrap(model, strategy, **options.get(strategy, {}))
        seed_all(seed + dist.get_rank())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "progress": {"steps": 0}}

    def observe(state):
        return whole({"model": state["model"]})

    check_resume(tmp_path, 2, make, observe=observe)


@pytest.mark.parametrize("format", FORMATS)
def test_pipeline_stages_unite_into_one_model(tmp_path, format):
    def make(seed, stages=None):
        seed_all(seed)
        blocks = {str(index): Block() for index in range(4)}
        own = stages or [str(2 * dist.get_rank() + index) for index in range(2)]
        model = nn.ModuleDict({name: blocks[name] for name in own})
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def step(state):
        sum(block(torch.randn(3, 7)).square().sum() for block in state["model"].values()).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()

    def write():
        state = make(0)
        step(state)
        save(tmp_path / "parts", state, format=format)
        return whole(state)

    def read():
        state = make(5, list("0123"))
        load(tmp_path / "parts", state)
        return whole(state)

    check_resume(tmp_path / "run", 2, make, step=step, format=format)
    (first, second), (united,) = on(2, write), on(0, read)
    assert_same(united["model"], first["model"] | second["model"])
    assert_same(united["optimizer"]["state"], first["optimizer"]["state"] | second["optimizer"]["state"])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1"])
def test_stages_that_use_the_same_keys_keep_their_own_tensors(tmp_path, strategy):
    def make(seed):
        group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][dist.get_rank() // 2]
        return build(strategy, seed + dist.get_rank() // 2, process_group=group)

    check_resume(tmp_path, 4, make, observe=lambda state: whole({"model": state["model"]}), after=1)


def test_a_model_from_the_meta_device_loads_with_no_rank_holding_it_whole(tmp_path):
    def make(seed):
        if not seed:
            return build("fsdp2")

        def on_meta():
            with torch.device("meta"):
                return Net()

        def optimizer(model):
            model.to_empty(device="cpu")
            model.head.weight = model.embedding.weight
            assert model.embedding.weight.to_local().shape[0] < 11
            return torch.optim.AdamW(model.parameters(), lr=0.02, fused=True)

        return build("fsdp2", seed, model=on_meta, optimizer=optimizer)

    check_resume(tmp_path, 2, make)


def test_fsdp1_over_tensor_parallelism_is_refused(tmp_path):
    def run():
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
        block = parallelize_module(Block(), mesh["tensor"], {"up": ColwiseParallel()})
        model = FullyShardedDataParallel(
            block, device_id=torch.device("cpu"), device_mesh=mesh["data"], use_orig_params=True
        )
        with pytest.raises(distckpt.UnsupportedValueError, match=r"up\.weight.*Use fully_shard"):
            save(tmp_path, {"model": model})

    on(2, run)


def test_fsdp1_keeps_the_values_of_channels_last_parameters(tmp_path):
    def model():
        layers = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 2, 2)).to(memory_format=torch.channels_last)
        layers.scale = nn.Parameter(torch.rand(1))
        return layers

    def run():
        seed_all(0)
        plain = model()
        expected = whole({"model": plain})
        wrapped = FullyShardedDataParallel(plain, device_id=torch.device("cpu"))
        save(tmp_path, {"model": wrapped}, format="sharded")
        assert_same(distckpt.read(tmp_path, only=["model"]), expected)
        other = {"model": FullyShardedDataParallel(model(), device_id=torch.device("cpu"))}
        load(tmp_path, other)
        assert_same(whole(other), expected)

    on(3, run)
