"""What Fabric has set up, straight in a manager's state."""

import importlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distckpt
from tests.support.ranks import run_alone, run_ranks
from tests.trainer.lit import LOADERS, Forked


def train(root, package, loader, last):
    """Saves at `last` alone, in mid-epoch or on an epoch's last batch."""
    placement = {"devices": 2, "strategy": "ddp", "plugins": [Forked()]} if dist.is_initialized() else {}
    fabric = importlib.import_module(package).Fabric(accelerator="cpu", **placement)
    fabric.launch()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 4))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.05))
    batches = fabric.setup_dataloaders(LOADERS[loader]())
    with distckpt.CheckpointManager(
        root, {"model": model, "optimizer": optimizer, "loader": batches}
    ) as manager:
        step = manager.resume()
        while True:
            for batch in batches:
                fabric.backward((model(batch) - batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                if (step := step + 1) == last:
                    manager.save(step)
                    return dict(model.state_dict())


@pytest.mark.parametrize(
    ("ranks", "package", "loader"),
    [
        (2, "lightning.fabric", "plain"),
        (1, "lightning.fabric", "plain"),
        (1, "lightning_fabric", "torchdata"),
        (1, "lightning.fabric", "stream"),
    ],
)
def test_a_resumed_loop_equals_one_that_never_stopped(tmp_path, ranks, package, loader):
    pytest.importorskip(package)

    def run(root, last):
        if ranks == 1:
            return run_alone(train, tmp_path / root, package, loader, last)
        return run_ranks(ranks, lambda _: train(tmp_path / root, package, loader, last))[0]

    for last in (3, 5, 12, 14):
        run("stopped", last)
    torch.testing.assert_close(run("stopped", 27), run("whole", 27), rtol=0, atol=0)
