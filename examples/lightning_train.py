"""Lightning's Trainer with distckpt as its engine. Stop it at any time, and run it again.

python examples/lightning_train.py runs/lightning --devices 2 --mirror s3://bucket/lightning
distckpt export runs/lightning best.ckpt --step best
"""

import argparse
import logging

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from distckpt.integrations.lightning import attach


class Autoencoder(lightning.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, 16))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch), batch)

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self.net(batch), batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--mirror")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--strategy", default="auto")
    given = parser.parse_args(arguments)
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("distckpt").setLevel(logging.INFO)

    lightning.seed_everything(0)
    rows = torch.randn(576, 4) @ torch.randn(4, 16)
    training, validation = DataLoader(rows[64:], 32, shuffle=True), DataLoader(rows[:64], 32)
    trainer = lightning.Trainer(
        devices=given.devices,
        strategy=given.strategy,
        max_epochs=given.epochs,
        callbacks=[ModelCheckpoint(given.root, monitor="val_loss", save_top_k=2)],
        default_root_dir=given.root,
        logger=False,
    )
    attach(trainer, async_save=True, mirror=given.mirror)
    module = Autoencoder()
    trainer.fit(module, training, validation)
    trainer.validate(module, validation, ckpt_path="best")


if __name__ == "__main__":
    main()
