"""What the frozen checkpoints of format version 2 hold. They name these classes, so those never change."""

import dataclasses
import enum
import random
from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from tests.support.models import wrap


class Phase(enum.Enum):
    WARMUP = 1
    DECAY = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: list


class Name(str):
    pass


class Count(int):
    pass


class Rate(float):
    pass


@dataclasses.dataclass
class Progress:
    phase: Phase = Phase.WARMUP
    access: Access = Access.READ
    best: Point | None = None
    scalars: tuple[Name, Count, Rate] | None = None


class Parts(torch.Tensor):
    """With a context, it cannot be resharded."""

    def __new__(cls, codes, scales, context):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype)

    def __init__(self, codes, scales, context):
        self.codes, self.scales, self.context = codes, scales, context

    def __tensor_flatten__(self):
        return ["codes", "scales"], self.context

    @staticmethod
    def __tensor_unflatten__(parts, context, size, strides):
        return Parts(parts["codes"], parts["scales"], context)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        raise NotImplementedError(operator)


def state(rank, filled):
    """The objects as they were saved, or else fresh ones."""
    numbers = torch.arange(8.0).view(2, 4) * filled
    spec = DTensor.from_local(numbers, init_device_mesh("cpu", (2,)), [Shard(0)])._spec
    model, own = nn.Module(), numbers + rank * filled
    model.register_buffer(
        "coo", torch.sparse_coo_tensor([[1, 0, 1]], numbers[0, 1:], (2,), check_invariants=True)
    )
    model.register_buffer("csr", numbers.to_sparse_csr())
    model.register_buffer("bsc", numbers.to_sparse_bsc((1, 2)))
    shared, scalars = [filled], (Name("a"), Count(2), Rate(0.5))
    return {
        "model": model,
        "subclasses": {
            "whole": Parts(numbers.char(), numbers[:, 1].clone(), Phase(1 + filled)),
            "resharded": DTensor(Parts(own.char(), own * 2, None), spec, requires_grad=False),
            "in shards": DTensor(
                Parts(own.char(), own[0].clone(), [rank * filled]), spec, requires_grad=False
            ),
        },
        "quantized": {"it": torch.quantize_per_tensor(numbers, 0.5, 1, torch.qint8)} if filled else {},
        "progress": Progress(Phase.DECAY, Access(3), Point(1, [2]), scalars) if filled else Progress(),
        "generators": generators() if filled else {},
        "shared": {"best": shared, "last": shared} if filled else {},
    }


def configs(filled):
    import omegaconf
    import pydantic

    model = pydantic.create_model("Settings", lr=(float, 0.0), __config__={"extra": "allow"})
    return {
        "omegaconf": omegaconf.OmegaConf.create({"least": "${lr}", "lr": 0.5} if filled else {}),
        "pydantic": model(lr=0.5, more=[1]) if filled else model(),
    }


def generators():
    return {
        "python": random.Random(1),
        "torch": torch.Generator().manual_seed(2),
        "numpy": np.random.default_rng(3),
        "bits": np.random.Philox(4),
        "legacy": np.random.RandomState(5),
        "seed": np.random.SeedSequence(6),
    }


def draws(each):
    return [
        each["python"].random(),
        torch.randint(10**9, (), generator=each["torch"]).item(),
        each["numpy"].random(),
        each["bits"].random_raw(),
        each["legacy"].random(),
        each["seed"].generate_state(1).item(),
    ]


@torch.no_grad()
def tuned(strategy, filled, base=1):
    """A frozen layer, and one that trains."""
    model = nn.Sequential(nn.Linear(3, 5).requires_grad_(False), nn.Linear(5, 2))
    for parameter in model.parameters():
        scale = filled if parameter.requires_grad else base
        parameter.copy_(torch.arange(parameter.numel()).view_as(parameter) * scale)
    return wrap(model, strategy)


def replicas(rank, filled):
    """Under DDP, with equal biases, and weights and momentum that differ."""
    model = nn.Linear(2, 1)
    nn.init.constant_(model.weight, (rank + 1) * filled)
    nn.init.constant_(model.bias, 3 * filled)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    if filled:
        optimizer.state[model.weight]["momentum_buffer"] = model.weight.detach() / 2
    return {"model": wrap(model, "ddp", init_sync=False), "optimizer": optimizer}


class Masters(torch.optim.SGD):
    """Keeps a copy of the weights outside its state dict."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.masters = [each.detach().double() for each in self.param_groups[0]["params"]]


def with_masters(filled, lr):
    model = nn.Linear(2, 1, bias=False)
    nn.init.constant_(model.weight, filled)
    optimizer = Masters(model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    if filled:
        optimizer.step()
        scheduler.step()
        optimizer.masters[0] += 2**-40
        optimizer.state[model.weight]["factor"] = torch.arange(4.0).view(2, 2).t()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def long_containers():
    """Long enough to be stored as tables."""
    seen = [np.full(2, index, np.float32) for index in range(1501)]
    steps = [
        (seen[i], i % 4, np.float32(i / 2), seen[i + 1], {"t": torch.full((2,), i)}, "x" if i % 3 else None)
        for i in range(1500)
    ]
    points = [Point(i, [Phase(1 + i % 2)] * (i % 3)) for i in range(4096)]
    return {"steps": deque(steps, maxlen=2000), "now": seen[-1], "points": points}
