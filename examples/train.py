"""Train a small language model. Stop it in any way, run it again, and it continues bit for bit.

python examples/train.py configs/single.yaml
launch_scripts/torchrun_single_node.sh 2 configs/fsdp2.yaml steps=500 root=runs/longer
"""

from __future__ import annotations

import argparse
import hashlib
import logging
import math
import os
import sys
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from language_model import Block, LanguageModel, datasets
from settings import Settings, SettingsError, read_settings
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from distckpt import CheckpointError, CheckpointManager, ResumableLoader

log = logging.getLogger("train")


def train(settings: Settings, device: torch.device) -> str:
    """Train up to `settings.steps`, from the newest checkpoint if any. Returns the weights' fingerprint."""
    torch.manual_seed(settings.seed)
    model = LanguageModel(settings.layers, settings.width, settings.heads, settings.context, settings.dropout)
    model = parallelize(model.to(device), settings.strategy, device)
    torch.manual_seed(settings.seed + 1 + (dist.get_rank() if dist.is_initialized() else 0))  # for dropout

    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule(step, settings))
    training, validation = datasets(settings.context)
    loader = ResumableLoader(
        training, settings.batch_size, shuffle=True, seed=settings.seed, num_workers=settings.workers
    )
    validation_loader = ResumableLoader(validation, settings.batch_size)

    def metrics() -> dict[str, float]:
        return {"val_loss": evaluate(model, validation_loader, device)}

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    with open_manager(settings, state) as manager:
        done = manager.resume()
        log.info("starting after step %d", done)
        for step, (tokens, targets) in zip(
            range(done + 1, settings.steps + 1), forever(loader), strict=False
        ):
            loss = model(tokens.to(device), targets.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if step % settings.log_every == 0:
                log.info("step %d: loss %.4f", step, loss.item())
            if step < settings.steps:
                manager.maybe_save(step, metrics)
            else:
                manager.save(step, metrics())
    return fingerprint(model)


def open_manager(settings: Settings, state: dict[str, object]) -> CheckpointManager:
    try:
        return CheckpointManager(
            settings.root,
            state,
            format=settings.format,
            keep_last=settings.keep_last,
            keep_best=settings.keep_best,
            keep_every=settings.keep_every,
            metric="val_loss",
            save_every=settings.save_every,
            save_on_signals=["SIGTERM", "SIGUSR1"],
            async_save=settings.async_save,
            mirror=settings.mirror,
            disk_copies=settings.disk_copies,
            timeout=settings.timeout,
        )
    except ValueError as error:
        raise SettingsError(error) from error


def parallelize(model: LanguageModel, strategy: str, device: torch.device) -> nn.Module:
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if strategy == "fsdp1":
        return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=device)
    if strategy == "fsdp2":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    return model


def schedule(step: int, settings: Settings) -> float:
    """A linear warm-up, then half a cosine."""
    return min((step + 1) / settings.warmup_steps, (1 + math.cos(math.pi * step / settings.steps)) / 2)


def forever(loader: ResumableLoader) -> Iterator[list[torch.Tensor]]:
    while True:
        yield from loader


@torch.no_grad()
def evaluate(model: nn.Module, loader: ResumableLoader, device: torch.device) -> float:
    """The loss on this rank's share of the data. The manager takes the mean over the ranks."""
    model.eval()
    losses = [
        (model(tokens.to(device), targets.to(device)).item(), len(tokens)) for tokens, targets in loader
    ]
    model.train()
    return sum(loss * count for loss, count in losses) / sum(count for _, count in losses)


def fingerprint(model: nn.Module) -> str:
    """A hash of every bit of the weights, gathered without distckpt so that it can vouch for it."""
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return hashlib.sha256(
        b"".join(weights[key].cpu().numpy().tobytes() for key in sorted(weights))
    ).hexdigest()


def choose_device(settings: Settings) -> torch.device:
    """A GPU if this node has one for each of its ranks, else the CPU."""
    visible = 0 if settings.device == "cpu" else torch.cuda.device_count()
    shared = visible >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # SLURM can show each task only the GPUs that are its own.
    bound = any(f"SLURM_{name}" in os.environ for name in ("GPUS_PER_TASK", "GPU_BIND", "TRES_BIND"))
    if not (shared or (visible and bound)):
        return torch.device("cpu")
    # Without these, even two uninterrupted runs differ.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) if shared else 0)
    torch.cuda.set_device(device)
    return device


def check_launch(settings: Settings) -> None:
    ranks = int(os.environ.get("WORLD_SIZE", 0))
    if settings.strategy == "single" and ranks > 1:
        raise SettingsError(f"strategy is single, but {ranks} ranks were launched. Use ddp, fsdp1 or fsdp2.")
    if settings.strategy != "single" and not ranks:
        raise SettingsError(
            f"strategy {settings.strategy} needs torchrun. Start it with "
            "launch_scripts/torchrun_single_node.sh, or add the argument strategy=single."
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config", help="a YAML file, such as those in configs/")
    parser.add_argument("overrides", nargs="*", default=[], metavar="NAME=VALUE", help="replaces a setting")
    arguments = parser.parse_args()
    rank = int(os.environ.get("RANK", 0))
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    for name in ("train", "distckpt"):
        logging.getLogger(name).setLevel(logging.INFO if rank == 0 else logging.WARNING)
    try:
        settings = read_settings(arguments.config, arguments.overrides)
        check_launch(settings)
        device = choose_device(settings)
        print(f"rank {rank} is process {os.getpid()}, on {device}\n", end="", flush=True)  # one write
        if settings.strategy != "single":
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=timedelta(seconds=settings.timeout))
        log.info("final weights: sha256 %s", train(settings, device))
    except (SettingsError, CheckpointError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
