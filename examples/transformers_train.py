"""The Hugging Face Trainer with distckpt as its engine. Stop it at any time, and run it again.

python examples/transformers_train.py runs/trainer
torchrun --nproc-per-node 2 examples/transformers_train.py runs/trainer --mirror s3://bucket/trainer
"""

import argparse
import logging
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from distckpt.integrations.transformers import attach


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir")
    parser.add_argument("--mirror")
    parser.add_argument("--steps", type=int, default=200)
    given = parser.parse_args(arguments)
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("distckpt").setLevel(logging.INFO)

    set_seed(0)
    text = torch.tensor(list(Path(__file__).read_bytes()))  # it learns its own source
    rows = [{"input_ids": row, "labels": row} for row in text.unfold(0, 32, 8)]
    config = GPT2Config(vocab_size=256, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    args = TrainingArguments(
        given.output_dir,
        use_cpu=not torch.accelerator.is_available(),
        max_steps=given.steps,
        learning_rate=3e-3,
        eval_strategy="steps",
        eval_steps=20,
        save_steps=20,
        save_total_limit=2,
        load_best_model_at_end=True,
        report_to=[],
    )
    trainer = Trainer(GPT2LMHeadModel(config), args, train_dataset=rows[16:], eval_dataset=rows[:12])
    attach(trainer, async_save=True, mirror=given.mirror)
    trainer.train()
    trainer.save_model(f"{given.output_dir}/final")


if __name__ == "__main__":
    main()
