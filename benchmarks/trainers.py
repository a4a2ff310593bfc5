"""How long a save holds up a trainer: its own, and ours through `attach`."""

import logging
import shutil
import time
from itertools import pairwise

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from benchmarks.measuring import on_ranks, ratio, report, target, warm_free_memory
from distckpt import list_checkpoints
from distckpt.integrations import transformers
from distckpt.integrations.lightning import attach as attach_to_lightning

CONFIG = {"n_layer": 4, "vocab_size": 8192, "bos_token_id": 0, "eos_token_id": 0}
OURS = {"distckpt, async": {"async_save": True}, "distckpt": {}, "the trainer's own, not synced": None}


class Clock:
    """Times the gap between one optimizer step and the next batch. Every step is saved."""

    def __init__(self, root, is_ours):
        self.root, self.is_ours, self.marks = root, is_ours, []

    def step_begins(self):
        self.marks.append(time.perf_counter())
        # In a real run, the save before has long finished.
        step = len(self.marks) // 2
        while self.is_ours and step and step not in [each.step for each in list_checkpoints(self.root)]:
            time.sleep(0.05)

    def step_ends(self):
        warm_free_memory()
        self.marks.append(time.perf_counter())

    def pauses(self):
        """The first save, which allocates the host buffer, is left out."""
        return [after - before for before, after in pairwise(self.marks)][1::2][1:]


def rows(steps):
    return [{"input_ids": row, "labels": row} for row in torch.randint(8192, (steps, 4))]


def hugging_face(root, steps, options, clock):
    class Timing(TrainerCallback):
        def on_step_begin(self, *_, **__):
            clock.step_begins()

        def on_step_end(self, *_, **__):
            clock.step_ends()

    arguments = TrainingArguments(
        str(root),
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=1,
        save_steps=1,
        save_total_limit=1,
        report_to=[],
        disable_tqdm=True,
    )
    model = GPT2LMHeadModel(GPT2Config(**CONFIG))
    trainer = Trainer(model, arguments, train_dataset=rows(steps), callbacks=[Timing()])
    trainer.remove_callback(PrinterCallback)
    if options is not None:
        transformers.attach(trainer, **options)
    trainer.train()


def lit(root, steps, options, clock):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = GPT2LMHeadModel(GPT2Config(**CONFIG))

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    class Timing(pl.Callback):
        def on_train_batch_start(self, *_):
            clock.step_begins()

        def on_train_batch_end(self, *_):
            clock.step_ends()

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [Timing(), pl.callbacks.ModelCheckpoint(root, every_n_train_steps=1)]
    trainer = pl.Trainer(
        accelerator="cpu", max_steps=steps, callbacks=callbacks, default_root_dir=root, **quiet
    )
    if options is not None:
        attach_to_lightning(trainer, **options)
    trainer.fit(Module(), torch.utils.data.DataLoader(rows(steps)))


def pause(setting):
    for title, run in (("transformers' Trainer", hugging_face), ("Lightning's Trainer", lit)):
        times = {}
        for name, options in OURS.items():

            def measure(_, run=run, options=options):
                clock = Clock(root := setting.disk / "run", options is not None)
                run(root, min(setting.rounds, 3) + 2, options, clock)
                shutil.rmtree(root)
                return clock.pauses()

            times[name] = on_ranks(1, measure)[0]
        report(f"Pause of a save under {title}: GPT-2 of 4 layers with AdamW, 425 MB, one process", times)
        ours, *_, own = OURS
        target("async pause, to the trainer's own", ratio(times, ours, own), at_most=1 / 3)
