"""A small training job for the XLA tests."""

import copy
import threading

import torch
from torch import nn

import distckpt

STEPS = 4
_SEEDING = threading.Lock()


class Network(nn.Module):
    """Sizes that no number of devices divides, a parameter smaller than the mesh, a tie and a buffer."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(19, 19)
        self.dropout = nn.Dropout(0.3)
        self.second = nn.Linear(19, 19)
        self.head = nn.Linear(19, 2)
        self.register_buffer("seen", torch.zeros(3))
        self.tie()

    def tie(self):
        self.second.weight = self.first.weight
        return self

    def forward(self, inputs):
        self.seen += inputs[0, :3]
        return self.head(self.second(self.dropout(self.first(inputs)).relu()))


def network(seed, device="cpu"):
    with _SEEDING:  # replicas are threads, and share torch's generator
        torch.manual_seed(seed)
        model = Network()
    return copy.deepcopy(model).to(device).tie()


def batch(step, rank, device):
    return torch.randn(8, 19, generator=torch.Generator().manual_seed(100 * step + rank)).to(device)


def shard(model, layout):
    """Lay the model out under SPMD: "fsdp" for FSDPv2, or the shape of a mesh."""
    import torch_xla.runtime as xr
    from torch_xla.distributed import spmd
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

    count = xr.global_runtime_device_count()
    if layout == "fsdp":
        mesh = spmd.Mesh(list(range(count)), (count,), ("fsdp",))
        return SpmdFullyShardedDataParallel(model, mesh=mesh)
    mesh = spmd.Mesh(list(range(count)), layout, ("rows", "columns"))
    spmd.mark_sharding(model.first.weight, mesh, ("rows", "columns"))
    spmd.mark_sharding(model.head.weight, mesh, (None, "rows"))
    spmd.mark_sharding(model.head.bias, mesh, (("rows", "columns"),))
    return model


def build(seed, device="xla", layout=None):
    model = network(seed, device)
    model = shard(model, layout) if layout else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    return {"model": model, "optimizer": optimizer}


def train_step(state, step, rank=0):
    """Leaves the step pending on XLA, as loops do that let their loader end it."""
    model, optimizer = state["model"], state["optimizer"]
    device = next(model.parameters()).device
    model(batch(step, rank, device)).square().mean().backward()
    if device.type == "xla":
        import torch_xla.core.xla_model as xm

        xm.optimizer_step(optimizer)
    else:
        optimizer.step()
    optimizer.zero_grad()


def train(rank, root, *, seed=0, save_at=None, layout=None, **options):
    """Train on XLA up to STEPS, from the root's checkpoint if any, and return the final state."""
    import torch_xla

    state = build(seed, torch_xla.device(), layout)
    torch_xla.manual_seed(1000 * seed + rank)
    with distckpt.CheckpointManager(root, state, timeout=30, **options) as manager:
        done = manager.resume()
        for step in range(done + 1, STEPS + 1):
            torch_xla.sync()
            train_step(state, step, rank)
            if step == save_at:
                manager.save(step)
    torch_xla.sync()
    return done, contents(state)


def contents(state):
    """The model and the optimizer as CPU tensors by plain names, taken without distckpt."""
    model = getattr(state["model"], "module", state["model"])
    found = {key: value.cpu().clone() for key, value in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        own = state["optimizer"].state.get(parameter, {})
        found |= {f"{name}/{key}": value.cpu().clone() for key, value in own.items()}
    return found


def read(path):
    """A checkpoint in the form of `contents`."""
    saved = distckpt.read(path, only=["model", "optimizer"])
    states = saved["optimizer"]["state"]
    return dict(saved["model"]) | {f"{name}/{key}": own[key] for name, own in states.items() for key in own}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def save_from_cpu(root):
    state = build(0, "cpu")
    for step in (1, 2):
        train_step(state, step)
    with distckpt.CheckpointManager(root, state) as manager:
        manager.save(2)
    return contents(state)


def load_on_cpu(root):
    state = build(5, "cpu")
    distckpt.load(root, state)
    return contents(state)
