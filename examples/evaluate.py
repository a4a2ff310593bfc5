"""Training in one process, and a slower evaluator in another whose scores decide what is kept.

python examples/evaluate.py train runs/evaluated & python examples/evaluate.py evaluate runs/evaluated
"""

import argparse
import time

import torch

import distckpt


def loss_of(model: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    return (model(inputs).squeeze(1) - inputs.sum(1)).square().mean()


def train(root: str, steps: int) -> None:
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    state = {"model": model, "optimizer": optimizer}
    with distckpt.CheckpointManager(root, state, save_every=20, keep_best=2, metric="val_loss") as manager:
        for step in range(manager.resume() + 1, steps + 1):
            loss_of(model, torch.randn(32, 8)).backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.02)  # stands for a real model's step
            manager.maybe_save(step)


def evaluate(root: str, timeout: float) -> None:
    model = torch.nn.Linear(8, 1)
    inputs = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
    for checkpoint in distckpt.watch(root, metric="val_loss", timeout=timeout):
        distckpt.load(checkpoint.path, {"model": model}, only=["model"])
        with torch.no_grad():
            loss = loss_of(model, inputs)
        distckpt.add_metrics(checkpoint, {"val_loss": loss})
        print(f"step {checkpoint.step}: val_loss={loss:.4g}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["train", "evaluate"])
    parser.add_argument("root")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--timeout", type=float, default=30, help="how long the evaluator waits for more")
    given = parser.parse_args()
    train(given.root, given.steps) if given.role == "train" else evaluate(given.root, given.timeout)
