"""A real Trainer with a tiny GPT-2. transformers is imported once here, and each run is a forked process."""

import gc
import os
import signal
import tempfile
import threading

import pytest
import torch
import torch.distributed as dist

transformers = pytest.importorskip("transformers")

from tqdm import tqdm  # noqa: E402
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments  # noqa: E402

from distckpt.integrations.transformers import CheckpointCallback, latest_checkpoint  # noqa: E402
from tests.support.ranks import run_alone, run_ranks, try_ranks  # noqa: E402

# tqdm's own lock would be shared by all forks, and a rank that is killed may be holding it.
tqdm.set_lock(threading.RLock())
tqdm.monitor_interval = 0

CONFIG = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}


def tiny_model(seed=0):
    torch.manual_seed(seed)
    return GPT2LMHeadModel(GPT2Config(**CONFIG, bos_token_id=0, eos_token_id=0))


# The first save in a process builds tables for half a second. Forked runs inherit them.
with tempfile.TemporaryDirectory() as scratch:
    tiny_model().save_pretrained(scratch)


def texts(low, high, count):
    tokens = torch.randint(low, high, (count, 6), generator=torch.Generator().manual_seed(low))
    return [{"input_ids": row, "labels": row} for row in tokens]


def make_trainer(output_dir, callbacks=(), model=None, **arguments):
    """It is evaluated on labels that training never has, so its eval_loss gets worse with every step."""
    gc.freeze()  # else the Trainer's collection walks, and copies, all that was inherited
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        # transformers 4 resumes onto the device "cpu:0", which torch.load refuses.
        os.environ.update(MASTER_ADDR="127.0.0.1", ACCELERATE_TORCH_DEVICE="cpu")
    defaults = {
        "use_cpu": True,
        "max_steps": 8,
        "save_steps": 2,
        "eval_steps": 2,
        "eval_strategy": "steps",
        "learning_rate": 0.02,
        "per_device_train_batch_size": 2,
        "report_to": [],
        "disable_tqdm": True,
        "ddp_timeout": 30,
    }
    return Trainer(
        model=model or tiny_model(),
        args=TrainingArguments(str(output_dir), **defaults | arguments),
        train_dataset=texts(1, 3, 64),
        eval_dataset=[row | {"labels": row["labels"] + 8} for row in texts(1, 3, 4)],
        callbacks=list(callbacks),
    )


def train(output_dir, keep=None, *, resume=latest_checkpoint, before=(), prepare=None, **arguments):
    """Train to the end. `keep` holds the callback's options; None leaves the callback out."""
    callbacks = [*before, *([] if keep is None else [CheckpointCallback(**keep)])]
    trainer = make_trainer(output_dir, callbacks, **arguments)
    if prepare:
        prepare(trainer)
    start = resume(output_dir) if callable(resume) else resume
    trainer.train(resume_from_checkpoint=start and str(start))
    return {
        "start": start and os.path.basename(start),
        "weights": {key: value.clone() for key, value in trainer.model.state_dict().items()},
        "losses": {log["step"]: log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log},
    }


def alone(*args, **options):
    return run_alone(lambda: train(*args, **options))


def on_two(*args, **options):
    return run_ranks(2, lambda _: train(*args, **options))


def errors(count, *args, **options):
    """What each rank raised."""
    outcomes = try_ranks(count, lambda _: train(*args, **options), process_group=count > 1)
    return [outcome.error for outcome in outcomes]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class After(TrainerCallback):
    """Acts once the Trainer has saved `step`. Placed first, it acts before the folder is sealed."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_save(self, args, state, control, **_):
        if state.global_step == self.step and state.is_world_process_zero:
            self.action(os.path.join(args.output_dir, f"checkpoint-{self.step}"))


def steps(output_dir):
    return sorted(int(path.name.partition("-")[2]) for path in output_dir.glob("checkpoint-*"))


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
