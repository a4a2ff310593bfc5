"""What the frozen checkpoints hold. Every number is exact, so any torch on any CPU rebuilds the same."""

import math
import random
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import date, datetime, time, timedelta, timezone
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from distckpt import PerRank, ResumableLoader
from tests.support.models import wrap

DTYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64 "
DTYPES += "complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"


def values():
    return {
        "plain": [None, True, -7, -(2**70), 0.1, math.nan, -math.inf, 1 - 2j, "naïve", "\udcff", b"\0\xff"],
        "containers": [(1, [2]), {3}, frozenset({4}), deque([5], maxlen=3), {(6, 7): 8, 9: None}],
        "mappings": [OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, k=[1])],
        "paths": [Path("a/b"), PurePosixPath("/c"), PureWindowsPath("C:/d")],
        "namespaces": [Namespace(lr=0.5), SimpleNamespace(depth=2)],
        "times": [
            datetime(2026, 1, 2, 3, 4, tzinfo=timezone.utc),
            date(2026, 1, 2),
            time(3),
            timedelta(1, 2, 3),
        ],
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])],
        "numpy scalars": [np.float32(0.5), np.int8(-3), np.bool_(True), np.datetime64("2026-01-02")],
        "arrays": [np.arange(6).reshape(2, 3), np.array(["a", "bc"]), np.array([1, "x"], dtype=object)],
        "tensors": [torch.tensor([1.0, 2.0]).to(getattr(torch, name)) for name in DTYPES.split()],
        "shapes": [torch.tensor(3), torch.empty(0, 2)],
    }


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.embedding.weight
        self.register_buffer("seen", torch.zeros(2))


def state(strategy, rank, filled):
    """The objects as they were saved, or else fresh ones."""
    model = Model()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.arange(parameter.numel()).view_as(parameter) * filled)
        model.seen += (rank + 1) * filled
    model = wrap(model, strategy, **({"init_sync": False} if strategy == "ddp" else {}))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], gamma=0.5)
    loader = ResumableLoader(torch.arange(20), 2, shuffle=True, seed=3 * filled)
    if filled:
        optimizer.step()
        scheduler.step()
        for parameter in model.parameters():
            value = parameter.detach()
            optimizer.state[parameter] = {
                "step": torch.tensor(7.0),
                "exp_avg": value / 2,
                "exp_avg_sq": value * 4,
            }
        next(iter(loader))
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
        "values": values() if filled else {},
        "differing": {"rank": rank} if filled else {},
        "declared": PerRank({"offset": 5 * filled}),
    }


def seed(rank):
    random.seed(rank)
    np.random.seed(rank)
    torch.manual_seed(rank)


def draws():
    return random.random(), np.random.randint(10**9), torch.randint(10**9, ()).item()
