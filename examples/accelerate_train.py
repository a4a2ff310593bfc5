"""Train a small language model with accelerate. Stop it, run it again, and it continues bit for bit.

launch_scripts/accelerate_launch.sh configs/accelerate/cpu.yaml --root runs/accelerate --steps 200
"""

from __future__ import annotations

import argparse
import logging

import torch
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin, set_seed
from language_model import LanguageModel, datasets
from torch.utils.data import DataLoader

from distckpt import CheckpointManager


def train(root: str, steps: int, save_every: int, accumulate: int) -> None:
    # On XLA the loader runs ahead of the loop, so its end must not decide when gradients are applied.
    plugin = GradientAccumulationPlugin(num_steps=accumulate, sync_with_dataloader=False)
    accelerator = Accelerator(gradient_accumulation_plugin=plugin)
    set_seed(0)
    model = LanguageModel(layers=1, width=64, heads=4, context=64, dropout=0.1).to(accelerator.device)
    model.head.weight = model.embedding.weight  # a move to XLA unties them
    set_seed(1, device_specific=True)  # for dropout
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    loader = DataLoader(datasets(context=64)[0], batch_size=8, shuffle=True, drop_last=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

    state = {
        "accelerator": accelerator,
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
    }
    with CheckpointManager(root, state, keep_last=2) as manager:
        step = manager.resume()
        accelerator.print(
            f"starting after step {step} on {accelerator.num_processes} x {accelerator.device.type}"
        )
        while step < steps:
            for tokens, targets in loader:
                with accelerator.accumulate(model):
                    loss = model(tokens, targets)
                    accelerator.backward(loss)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if not accelerator.sync_gradients:
                    continue
                step += 1
                if step % save_every == 0 or step == steps:
                    manager.save(step, metrics={"loss": loss})
                if step == steps:
                    break
    accelerator.end_training()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--root", default="runs/accelerate", help="a directory or an fsspec URL")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--accumulate", type=int, default=2, help="batches per step")
    logging.basicConfig()
    logging.getLogger("distckpt").setLevel(logging.INFO)
    train(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
