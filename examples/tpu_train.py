"""Train a small language model with plain torch_xla. Stop it, run it again, and it continues.

launch_scripts/tpu_vm.sh --root runs/tpu             one replica per device
launch_scripts/tpu_vm.sh --root runs/tpu --spmd      one process per host, the model sharded with FSDPv2
"""

from __future__ import annotations

import argparse
import copy
import itertools
import logging
import multiprocessing
import os
import signal
import sys

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from language_model import LanguageModel, datasets
from torch_xla.distributed import spmd
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

from distckpt import CheckpointManager, ResumableLoader


def train(ordinal: int, model: LanguageModel, options: argparse.Namespace) -> None:
    logging.basicConfig()
    logging.getLogger("distckpt").setLevel(logging.INFO)
    device = torch_xla.device()
    model = _on_device(model, device)
    torch_xla.manual_seed(ordinal)  # for dropout
    batch_size = 8
    if options.spmd:
        count = xr.global_runtime_device_count()
        mesh = spmd.Mesh(list(range(count)), (count,), ("fsdp",))
        model = SpmdFullyShardedDataParallel(model, mesh=mesh, shard_output=lambda loss, mesh: None)
        batch_size *= count
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    # Under SPMD every host reads the whole batch, and XLA splits it.
    loader = ResumableLoader(
        datasets(context=64)[0], batch_size, shuffle=True, drop_last=True, distributed=not options.spmd
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with CheckpointManager(
        options.root, state, keep_last=2, save_every=options.save_every, save_on_signals=["SIGTERM"]
    ) as manager:
        for step in range(manager.resume() + 1, options.steps + 1):
            batch = [tensor.to(device) for tensor in next(batches)]
            if options.spmd:
                for tensor in batch:
                    spmd.mark_sharding(tensor, mesh, ("fsdp", None))
            loss = model(*batch)
            loss.backward()
            xm.optimizer_step(optimizer)
            optimizer.zero_grad()
            torch_xla.sync()
            if step < options.steps:
                manager.maybe_save(step, metrics={"loss": loss})
            else:
                manager.save(step, metrics={"loss": loss})


def _on_device(model: LanguageModel, device: torch.device) -> LanguageModel:
    model = copy.deepcopy(model).to(device)  # replicas may be threads of one process
    model.head.weight = model.embedding.weight  # the move unties them
    return model


def _pass_on(number: int, _frame: object) -> None:
    """With several chips, this process only launches the replicas. It has to outlive their last save."""
    if not (replicas := multiprocessing.active_children()):
        sys.exit(128 + number)
    for replica in replicas:
        if replica.pid is not None:
            os.kill(replica.pid, number)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--root", default="runs/tpu", help="a directory or an fsspec URL")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--spmd", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = LanguageModel(layers=1, width=64, heads=4, context=64, dropout=0.1)
    if options.spmd:
        xr.use_spmd()
        train(0, model, options)
    else:
        signal.signal(signal.SIGTERM, _pass_on)
        torch_xla.launch(train, (model, options), start_method="fork")


if __name__ == "__main__":
    main()
