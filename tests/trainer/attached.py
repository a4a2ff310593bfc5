"""Attached runs of the Trainer whose result depends on every part of the state."""

import os
import signal

import torch
import torch.distributed as dist

from tests.support.ranks import run_alone, run_ranks, try_ranks
from tests.trainer.runs import TrainerCallback, make_trainer, texts, transformers

from distckpt.integrations.transformers import attach  # isort: skip


def masking(rows):
    """Draws from the global generator, as a masked language model's collator does."""
    tokens, labels = (torch.stack([row[name] for row in rows]) for name in ("input_ids", "labels"))
    return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.2), "labels": labels}


class Watch(TrainerCallback):
    """Notes the steps that are trained, and sends its own process a signal during one."""

    def __init__(self, stop):
        self.stop, self.trained = stop, []

    def on_optimizer_step(self, args, state, control, **_):
        self.trained.append(state.global_step + 1)
        if self.stop and self.stop[0] == self.trained[-1]:
            self.stop[2:] and self.stop[2]()
            if self.stop[1] == signal.SIGKILL or args.process_index == args.world_size - 1:
                os.kill(os.getpid(), self.stop[1])


def plain_trainer(output, callbacks, **arguments):
    """Each rank has five batches to an epoch on two ranks, so the last step of each is short."""
    trainer = make_trainer(output, callbacks, **{"gradient_accumulation_steps": 2} | arguments)
    trainer.train_dataset, trainer.data_collator = texts(1, 8, 20), masking
    return trainer


def train(output, options=None, *, stop=None, resume=None, build=plain_trainer, callbacks=(), **arguments):
    """`options` are those of `attach`; None leaves it out."""
    watch = Watch(stop)
    trainer = build(output, [watch, *callbacks], **{"logging_steps": 3} | arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    if options is not None:
        attach(trainer, **options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    history = trainer.state.log_history
    return {
        "trained": watch.trained,
        "weights": {key: value.clone() for key, value in trainer.model.state_dict().items()},
        "evaluations": {log["step"]: log["eval_loss"] for log in history if "eval_loss" in log},
        "losses": {log["step"]: log["loss"] for log in history if "loss" in log},
        "best": trainer.state.best_model_checkpoint,
    }


def on(count, *args, **options):
    if count == 1:
        return run_alone(lambda: train(*args, **options))
    return run_ranks(count, lambda _: (train(*args, **options), dist.barrier())[0])[0]


def attempt(count, *args, **options):
    return try_ranks(count, lambda _: train(*args, **options), process_group=count > 1)


def assert_same(run, expected):
    torch.testing.assert_close(run["weights"], expected["weights"], rtol=0, atol=0)
    assert run["evaluations"] == expected["evaluations"]
    torch.testing.assert_close(run["losses"], expected["losses"], rtol=1e-6, atol=0)
