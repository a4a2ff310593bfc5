"""A small model, the ways to wrap it, a training loop, and comparison of whole states.

    state = build("fsdp2", seed=0)       # {"model", "optimizer", "scheduler", "progress"}
    losses = train(state, steps=3)       # draws on the global RNG, so it resumes only with it
    assert_same(whole(state), other)     # whole() is collective, and the same under any wrapper

Nothing here goes through distckpt, so it can judge it.
"""

import copy
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, WIDTH = 11, 7  # odd, so that shards are uneven
WRAPPER_NAMES = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 12)
        self.down = nn.Linear(12, WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).relu()))


class Net(nn.Module):
    """Has tied weights, dropout, a buffer that each rank moves its own way, and a one-row parameter."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(1, WIDTH) + 0.5)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, tokens):
        x = self.embedding(tokens) * self.gain
        if self.training:
            self.mean.lerp_(x.detach().mean((0, 1)).to(self.mean.dtype), 0.1)
        return self.head(self.blocks(x - self.mean.to(x.dtype)))


def wrap(model, strategy, units=(Block,), **options):
    """none, ddp, fsdp1, fsdp1-orig, fsdp2, tp; on 4 ranks also fsdp1-hybrid, hsdp and fsdp2-tp."""
    if strategy == "none":
        return model
    if strategy == "ddp":
        return DistributedDataParallel(model, **options)
    device = torch.get_default_device()
    if strategy in ("fsdp1-hybrid", "hsdp", "fsdp2-tp"):
        mesh = init_device_mesh(
            device.type, (2, dist.get_world_size() // 2), mesh_dim_names=("outer", "inner")
        )
    else:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("inner",))
    if strategy.startswith("fsdp1"):
        if strategy == "fsdp1-hybrid":
            options |= {"device_mesh": mesh, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
        return FullyShardedDataParallel(
            model,
            device_id=device,
            auto_wrap_policy=ModuleWrapPolicy(units),
            use_orig_params=strategy == "fsdp1-orig",
            **options,
        )
    blocks = [module for module in model.modules() if isinstance(module, units)]
    if strategy in ("tp", "fsdp2-tp"):
        for block in blocks:
            parallelize_module(block, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if strategy == "tp":
            return model
        mesh = mesh["outer"]
    else:
        assert strategy in ("fsdp2", "hsdp"), strategy
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build(strategy="none", seed=0, *, model=Net, optimizer=None, **options):
    """A fresh training state. Ranks have equal weights and, if their batches differ, unequal RNG."""
    seed_all(seed)
    wrapped = wrap(model(), strategy, **options)
    optimizer = (optimizer or (lambda m: torch.optim.AdamW(m.parameters(), lr=0.02)))(wrapped)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3, 5], gamma=0.7)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    sharing_a_batch = {"tp": ranks, "fsdp2-tp": ranks // 2}.get(strategy, 1)
    seed_all(1000 * (seed + 1) + rank // sharing_a_batch)
    return {"model": wrapped, "optimizer": optimizer, "scheduler": scheduler, "progress": {"steps": 0}}


def loss_of(model):
    """The loss on a batch that is drawn from torch's, NumPy's and Python's RNG."""
    tokens = (torch.randint(VOCABULARY, (4, 6)) + np.random.randint(VOCABULARY)) % VOCABULARY
    logits = model(tokens[:, :-1]).flatten(0, 1).float()
    return nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), label_smoothing=random.random() / 10)


def train(state, steps=1):
    """Take some steps, and return this rank's losses."""
    losses = []
    for _ in range(steps):
        loss = loss_of(state["model"])
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["progress"]["steps"] += 1
        losses.append(loss.item())
    return losses


def whole(state):
    """Copies of a state's contents, with whole tensors under plain names. Buffers are this rank's."""
    models = [item for item in state.values() if isinstance(item, nn.Module)]
    result = {}
    for name, item in state.items():
        if isinstance(item, nn.Module):
            result[name] = _model(item)
        elif isinstance(item, torch.optim.Optimizer):
            result[name] = _optimizer(item, models)
        elif isinstance(item, torch.Generator):
            result[name] = item.get_state()
        else:
            result[name] = _copy(item.state_dict() if hasattr(item, "state_dict") else item)
    return result


def aligned(model):
    """A copy in torch's own memory. `from_pretrained` leaves the weights at their offsets in a mapped file,
    and some CPUs round a product differently there.
    """
    return copy.deepcopy(model)


def assert_same(actual, expected, path="state"):
    """Equal in type, dtype, shape and every bit. The order of a dict's keys does not count."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), f"{path} is {actual!r}"
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert torch.equal(_bits(actual), _bits(expected)), f"{path}: {actual} != {expected}"
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{path}: {set(actual) ^ set(expected)}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, path, strict=True)
    else:
        assert type(actual) is type(expected) and actual == expected, f"{path}: {actual!r} != {expected!r}"


def _bits(tensor):
    flat = tensor.detach().resolve_conj().resolve_neg().flatten()
    return torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat).view(torch.uint8)


def _copy(value):
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return copy.deepcopy(value)


def _plain(name):
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def _model(model):
    return {_plain(key): _copy(value) for key, value in model.state_dict().items()}


def _optimizer(optimizer, models):
    groups = [
        {key: _copy(value) for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]
    names, states = {}, {}
    for index, model in enumerate(models):
        prefix = f"{index}." if len(models) > 1 else ""
        names |= {value: prefix + _plain(name) for name, value in model.named_parameters()}
    local = getattr(optimizer, "optim", optimizer)
    for index, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        if local.state.get(parameter):
            states[names.get(parameter, index)] = _copy(local.state[parameter])
    if local is not optimizer:
        states = {name: own for part in _from_all(states) for name, own in part.items()}
    elif models and FullyShardedDataParallel.fsdp_modules(models[0]):
        states = _unflattened(states, models[0])
    return {"state": states, "param_groups": groups}


def _from_all(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _unflattened(states, model):
    """FSDP1's own gathering is wrong on CPU, so the ranks' runs are joined here."""
    parts = _from_all(states, FullyShardedDataParallel.fsdp_modules(model)[0].process_group)
    joined = {}
    for name in {name: None for part in parts for name in part}:
        runs = [part[name] for part in parts if name in part]
        joined[name] = {
            key: torch.cat([run[key] for run in runs]) if getattr(value, "ndim", 0) else value
            for key, value in runs[0].items()
        }
    result = {}
    for prefix, unit in model.named_modules():
        if isinstance(unit, FullyShardedDataParallel) and unit._handle is not None:
            flat, start = unit._handle.flat_param, 0
            for member, shape in zip(flat._fqns, flat._shapes, strict=True):
                name = _plain(f"{prefix}.{member}".lstrip("."))
                source = name if unit._use_orig_params else _plain(f"{prefix}._flat_param".lstrip("."))
                if source in joined:
                    result[name] = {
                        key: value[start : start + shape.numel()].view(shape)
                        if getattr(value, "ndim", 0)
                        else value
                        for key, value in joined[source].items()
                    }
                start += 0 if unit._use_orig_params else shape.numel()
    return result
