"""Attached runs of Lightning's Trainer whose result depends on every part of the state."""

import gc
import importlib
import logging
import os
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, IterableDataset

pytest.importorskip("lightning")

import lightning.pytorch as pl
from lightning.fabric.plugins.environments import LightningEnvironment
from torchdata.stateful_dataloader import StatefulDataLoader

import distckpt
from distckpt.integrations.lightning import attach
from tests.support.ranks import run_alone, run_ranks, try_ranks

ROWS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


def noisy(rows):
    return torch.stack(rows) + torch.rand(())


class Stream(IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < len(ROWS):
            self.at += 1
            yield ROWS[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


LOADERS = {
    "plain": lambda: DataLoader(ROWS, 2, shuffle=True, collate_fn=noisy),
    "torchdata": lambda: StatefulDataLoader(ROWS, batch_size=2, shuffle=True, collate_fn=noisy),
    "workers": lambda: DataLoader(ROWS, 2, shuffle=True, collate_fn=noisy, num_workers=1),
    "persistent": lambda: DataLoader(ROWS, 2, shuffle=True, num_workers=1, persistent_workers=True),
    "combined": lambda: [LOADERS["plain"](), StatefulDataLoader(ROWS[:10], 2, shuffle=True)],
    "resumable": lambda: distckpt.ResumableLoader(ROWS, 2, shuffle=True),
    "stream": lambda: StatefulDataLoader(Stream(), 2, collate_fn=noisy),
}


def classes(pl):
    class Module(pl.LightningModule):
        def __init__(self, width=8, activation=nn.Tanh):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(4, width), activation(), nn.Dropout(0.2), nn.Linear(width, 4))
            self.scale, self.seen = 1.0, []

        def configure_model(self):
            if self._device_mesh is not None:
                fully_shard(self.net, mesh=self._device_mesh["data_parallel"])

        def training_step(self, batch):
            batch = sum(batch) if isinstance(batch, list) else batch
            self.scale *= 0.99
            self.seen += batch[:, 0].tolist()
            loss = (self.net(batch) - batch * self.scale * self.trainer.datamodule.gain).square().mean()
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch):
            """Training takes the output away from this target."""
            self.log("val_loss", (self.net(batch) + batch).square().mean(), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            steps = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [
                {"scheduler": steps, "interval": "step"},
                {"scheduler": plateau, "monitor": "val_loss"},
            ]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["scale"] = self.scale

        def on_load_checkpoint(self, checkpoint):
            self.scale = checkpoint["scale"]

    class Data(pl.LightningDataModule):
        def __init__(self, loader):
            super().__init__()
            self.loader, self.gain = loader, 1.0

        def train_dataloader(self):
            return LOADERS[self.loader]()

        def val_dataloader(self):
            kept = self.loader == "persistent"
            return DataLoader(ROWS[:4], 2, num_workers=int(kept), persistent_workers=kept)

        def state_dict(self):
            return {"gain": self.gain}

        def load_state_dict(self, state):
            self.gain = state["gain"]

    class Watch(pl.Callback):
        """Notes the steps that are trained, and sends its own process a signal during one."""

        def __init__(self, stop):
            self.stop, self.trained = stop, []

        def on_train_epoch_start(self, trainer, module):
            trainer.datamodule.gain += 0.1 * torch.rand(()).item() + 0.1 * trainer.global_rank

        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.trained.append(trainer.global_step + 1)
            if self.stop and self.stop[0] == self.trained[-1]:
                self.stop[2:] and self.stop[2]()
                if self.stop[1] == signal.SIGKILL or trainer.global_rank == trainer.world_size - 1:
                    os.kill(os.getpid(), self.stop[1])

    return Module, Data, Watch


class Forked(LightningEnvironment):
    """The ranks exist already."""

    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


class Fsdp1(pl.strategies.FSDPStrategy):
    """Lightning lets only a subclass run on CPUs, and FSDP must then be told the device."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def make_trainer(output, callbacks=(), pl=pl, wrapper="ddp", **arguments):
    gc.freeze()
    torch.serialization.add_safe_globals([nn.Tanh])  # for Lightning's own files
    warnings.simplefilter("ignore")
    logging.getLogger(pl.__name__).setLevel(logging.ERROR)
    if dist.is_initialized():
        size = dist.get_world_size()
        strategies = {
            "ddp": lambda: "ddp",
            "fsdp1": Fsdp1,
            "fsdp2": lambda: pl.strategies.ModelParallelStrategy(size, 1),
        }
        arguments |= {"devices": size, "strategy": strategies[wrapper](), "plugins": [Forked()]}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "default_root_dir": output,
    }
    return pl.Trainer(callbacks=list(callbacks), **quiet | defaults | arguments)


def fit(output, options=None, *, stop=None, loader="plain", saver=None, package=pl.__name__, **arguments):
    """`options` are those of `attach`; None leaves it out. One rank has six steps to an epoch."""
    pl = importlib.import_module(package)
    Module, Data, Watch = classes(pl)
    torch.manual_seed(0)
    module, watch = Module(), Watch(stop)
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    path, then = arguments.pop("ckpt_path", None), arguments.pop("then", None)
    callbacks = [watch, pl.callbacks.ModelCheckpoint(**saver or {}), *arguments.pop("callbacks", ())]
    trainer = make_trainer(output, callbacks, pl, **arguments)
    if options is not None:
        attach(trainer, **options)
    trainer.fit(module, datamodule=Data(loader), ckpt_path=path)
    with FullyShardedDataParallel.summon_full_params(trainer.model):
        weights = {
            key: (each.full_tensor() if hasattr(each, "full_tensor") else each).detach().clone()
            for key, each in module.named_parameters()
        }
    return {
        "trained": watch.trained,
        "seen": module.seen,
        "weights": weights,
        "best": trainer.checkpoint_callback.best_model_path,
        "then": then and then(trainer, module),
    }


def on(count, *args, **options):
    if count == 1:
        return run_alone(lambda: fit(*args, **options))
    return run_ranks(count, lambda _: (fit(*args, **options), dist.barrier())[0])[0]


def attempt(count, *args, **options):
    return try_ranks(count, lambda _: fit(*args, **options), process_group=count > 1)


def assert_same(run, expected):
    torch.testing.assert_close(run["weights"], expected["weights"], rtol=0, atol=0)
