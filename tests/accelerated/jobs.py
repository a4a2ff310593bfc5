"""A training loop under accelerate that records all that it sees, for the CPU and the XLA tests."""

import os
import random
import threading

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import distckpt

SAMPLES = 22
_BUILDING = threading.Lock()


class Samples(Dataset):
    """Each begins with its index. With `noisy`, the rest comes from all three global generators."""

    def __init__(self, noisy, length=SAMPLES):
        self.noisy, self.length, self.reads = noisy, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        noise = [random.random(), np.random.rand(), torch.rand(()).item()] if self.noisy else [0.1, 0.2, 0.3]
        return torch.tensor([index, *noise], dtype=torch.float32)


class Stream(IterableDataset):
    def __init__(self, noisy):
        self.samples = Samples(noisy)

    def __iter__(self):
        return (self.samples[index] for index in torch.randperm(SAMPLES).tolist())


class Counter:
    def __init__(self):
        self.total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def accelerator_on_cpu(**options):
    """In a rank of tests.support.ranks, or alone."""
    from accelerate import Accelerator

    if torch.distributed.is_initialized():
        rank, size = str(torch.distributed.get_rank()), str(torch.distributed.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    return Accelerator(cpu=True, **options)


def build(accelerator, seed, *, noisy=False, stream=False, batch_size=2, **loader_options):
    from accelerate.utils import set_seed

    with _BUILDING:  # XLA's replicas may be threads, which share the global generators
        set_seed(seed)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1)).to(accelerator.device)
        set_seed(10 * seed, device_specific=True)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
        dataset = Stream(noisy) if stream else Samples(noisy)
        loader = DataLoader(dataset, batch_size, **{"shuffle": not stream, **loader_options})
        prepared = accelerator.prepare(model, optimizer, scheduler, loader)
    accelerator.register_for_checkpointing(counter := Counter())
    state = dict(zip(("model", "optimizer", "scheduler", "loader"), prepared, strict=True))
    return {"accelerator": accelerator, **state, "progress": {"epoch": 0}}, counter


def train_batch(state, batch):
    accelerator, model = state["accelerator"], state["model"]
    with accelerator.accumulate(model):
        accelerator.backward(model(batch / SAMPLES).square().mean())
        state["optimizer"].step()
        state["scheduler"].step()
        state["optimizer"].zero_grad()


def train(accelerator, root, *, seed=0, epochs=2, save=False, load=None, sync=lambda: None, **options):
    """Returns each step's batch and the final state. Every batch is a step, and so is each epoch's end.

    With `save`, every step that can be saved is. With neither that nor `load`, distckpt is not involved.
    """
    state, counter = build(accelerator, seed, **options)
    manager = distckpt.CheckpointManager(root, state, save_every=1, timeout=30) if save or load else None
    step = manager.load(load).step if load else 0
    seen = {}

    def finish_step(value):
        nonlocal step
        step += 1
        seen[step] = value
        counter.total += step
        if save is True or (save and step in save):
            manager.maybe_save(step)

    while state["progress"]["epoch"] < epochs:
        for batch in state["loader"]:
            train_batch(state, batch)
            finish_step(batch.cpu().tolist())
        state["progress"]["epoch"] += 1
        finish_step("end of epoch")
    sync()
    weights = [parameter.detach().cpu().tolist() for parameter in state["model"].parameters()]
    if manager is not None:
        manager.close()
    return seen, (weights, state["scheduler"].get_last_lr(), counter.total, accelerator.step)


def after(step, run):
    """What a run that resumes at `step` should see of `run`."""
    seen, final = run
    return {later: value for later, value in seen.items() if later > step}, final
