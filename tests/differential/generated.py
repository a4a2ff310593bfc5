"""Training loops composed at random from layers, wrappers, optimizers, schedulers and values."""

import random
from collections import Counter, deque
from functools import partial

import numpy as np
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler, swa_utils

from tests.differential.oracle import Case
from tests.state.test_optimizer_state import Lazy, Masters, Outer
from tests.support.models import wrap

WIDTH = 5


class Growing(nn.Linear):
    """Has a buffer that grows and changes its dtype, and takes it back as it was saved."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("seen", torch.zeros(0, dtype=torch.int64))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x.detach().mean()[None]])
        return super().forward(x) + self.seen.mean()

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen = state[prefix + "seen"].clone()
        super()._load_from_state_dict(state, prefix, *rest)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.calls = []

    def forward(self, x):
        self.calls.append(random.random())
        return super().forward(x) / (1 + sum(self.calls))

    def get_extra_state(self):
        return list(self.calls)

    def set_extra_state(self, state):
        self.calls = state


class Image(nn.Conv2d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 2)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return super().forward(x[..., None, None].expand(-1, -1, 2, 2)).flatten(1)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def renaming():
    def out(_, state, prefix, *rest):
        state[prefix + "kernel"] = state.pop(prefix + "weight")

    def back(_, state, prefix, *rest):
        state[prefix + "weight"] = state.pop(prefix + "kernel")

    layer = linear()
    layer.register_state_dict_post_hook(out)
    layer.register_load_state_dict_pre_hook(back)
    return layer


def negating():
    def negate(_, state, prefix, *rest):
        state[prefix + "bias"] = -state[prefix + "bias"]

    layer = linear()
    layer.register_state_dict_post_hook(negate)
    layer.register_load_state_dict_pre_hook(negate)
    return layer


LAYERS = {
    "linear": linear,
    "tied": tied,
    "batch norm": partial(nn.BatchNorm1d, WIDTH),
    "dropout": partial(nn.Dropout, 0.2),
    "frozen": lambda: linear().requires_grad_(False),
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "checkpointed": lambda: checkpoint_wrapper(linear()),
    "extra state": Counting,
    "growing": Growing,
    "channels last": Image,
    "renaming": renaming,
    "negating": negating,
}
UNTRAINABLE = {
    "ddp": {"growing"},
    "fsdp1": {"frozen", "renaming"},
    "fsdp1-orig": {"renaming"},
    "fsdp2": {"channels last"},
}
"""What torch itself cannot train or save under a wrapper."""

OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, lr=0.01, fused=True),
    "momentum": partial(optim.SGD, lr=0.01, momentum=0.9),
    "amsgrad": partial(optim.Adam, amsgrad=True, foreach=True),
    "tensor rate": lambda groups: optim.Adam(groups, lr=torch.tensor(0.01)),
    "NAdam": optim.NAdam,
    "Adagrad": optim.Adagrad,
    "ASGD": optim.ASGD,
    "inner": Outer,
}
ONE_GROUP = {"master weights": Masters, "lazy attributes": Lazy}

SCHEDULERS = {
    "none": None,
    "cosine": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    "steps": partial(lr_scheduler.MultiStepLR, milestones=[1, 4]),
    "sequence": lambda it: lr_scheduler.SequentialLR(
        it, [lr_scheduler.LinearLR(it, total_iters=2), lr_scheduler.ExponentialLR(it, 0.9)], [2]
    ),
}

VALUES = {
    "list": (list, lambda old, loss: [*old, loss]),
    "deque": (partial(deque, maxlen=2), lambda old, loss: deque([*old, loss], old.maxlen)),
    "counter": (Counter, lambda old, loss: old + Counter([round(loss, 1)])),
    "array": (partial(np.zeros, 2), lambda old, loss: np.append(old, loss)),
    "tensor": (lambda: torch.tensor(0), lambda old, loss: old + torch.tensor(loss)),
    "matrix": (partial(torch.rand, 3, 3), lambda old, loss: torch.linalg.qr(old @ old + loss).Q),
    "nested": (lambda: None, lambda old, loss: {(1, "a"): loss, 2: [old]}),
}


def generate(seed, ranks):
    """A description and a case. `ranks` is 0 for a process with no process group."""
    choose = random.Random(seed)
    strategy = choose.choice(["ddp", "zero", "fsdp1", "fsdp1-orig", "fsdp2", "none"]) if ranks else "none"
    wrapper = "ddp" if strategy == "zero" else strategy
    layers = choose.choices(sorted(LAYERS.keys() - UNTRAINABLE.get(wrapper, set())), k=choose.randint(1, 4))
    kinds = OPTIMIZERS | ({} if "frozen" in layers or strategy == "fsdp1-orig" else ONE_GROUP)
    optimizer = "AdamW" if strategy == "zero" else choose.choice(list(kinds))
    groups = 1 if optimizer in ONE_GROUP or strategy == "fsdp1" else choose.randint(1, 2)
    scheduler, values = choose.choice(list(SCHEDULERS)), choose.sample(list(VALUES), 2)
    dtype = choose.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])
    averaged, order = wrapper == "none" and "growing" not in layers and choose.random() < 0.3, choose.random()
    options = {"format": choose.choice(["full", "sharded"]), "async_save": choose.random() < 0.3}

    def make():
        plain = nn.Sequential(linear(), *(LAYERS[name]() for name in layers), linear())
        plain._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        state = {"model": wrap(plain, wrapper, units=(Counting, Growing))}
        parameters = list(state["model"].parameters())
        zero = partial(ZeroRedundancyOptimizer, optimizer_class=optim.AdamW, lr=0.01)
        members = [{"params": parameters[start::groups]} for start in range(groups)]
        state["optimizer"] = (zero if strategy == "zero" else kinds[optimizer])(members)
        state["progress"] = {name: VALUES[name][0]() for name in values}
        if SCHEDULERS[scheduler]:
            state["scheduler"] = SCHEDULERS[scheduler](state["optimizer"])
        if averaged:
            state["average"] = swa_utils.AveragedModel(plain)
        names = random.Random(order).sample(list(state), len(state))
        return {name: state[name] for name in names}, partial(_step, state, dtype)

    description = f"seed {seed}: {strategy}, {layers}, {dtype}, {optimizer}, {scheduler}, {values}, {options}"
    return description, Case(make, before=choose.randint(0, 3), after=3, options=options)


def _step(state, dtype):
    loss = (state["model"](torch.randn(4, WIDTH, dtype=dtype)) - np.random.rand()).square().mean()
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    if "scheduler" in state:
        state["scheduler"].step()
    if "average" in state:
        state["average"].update_parameters(state["model"])
    progress = state["progress"]
    progress.update({name: VALUES[name][1](old, loss.item()) for name, old in progress.items()})
    return loss.item(), dict(progress)
