"""`attach` on the Trainer's subclasses, with whole models and with PEFT."""

from signal import SIGTERM

import pytest
import torch

import distckpt
from tests.trainer.attached import assert_same, attempt, on, plain_trainer, transformers
from tests.trainer.runs import texts, tiny_model

trl = pytest.importorskip("trl")

from datasets import Dataset  # noqa: E402
from peft import LoraConfig, get_peft_model  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer  # noqa: E402

WORDS = ["<eos>", "<pad>", *"abcdefghijklmn"]
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 6,
    "save_steps": 2,
    "learning_rate": 0.02,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "report_to": [],
    "disable_tqdm": True,
}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<pad>")


def sentences(low):
    return [" ".join(WORDS[at] for at in row["input_ids"][:2]) + " " for row in texts(low, 16, 16)]


def lora():
    return LoraConfig(
        r=2, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1, task_type="CAUSAL_LM"
    )


def sft(output, callbacks, peft=False, **arguments):
    return SFTTrainer(
        tiny_model(),
        SFTConfig(str(output), **SETTINGS | arguments),
        train_dataset=Dataset.from_dict({"text": sentences(2)}),
        processing_class=tokenizer(),
        callbacks=callbacks,
        peft_config=lora() if peft else None,
    )


def dpo(output, callbacks, peft=False, **arguments):
    return DPOTrainer(
        tiny_model(),
        None if peft else tiny_model(),
        DPOConfig(str(output), **SETTINGS | arguments),
        train_dataset=Dataset.from_dict(
            {"prompt": sentences(2), "chosen": sentences(3), "rejected": sentences(4)}
        ),
        processing_class=tokenizer(),
        callbacks=callbacks,
        peft_config=lora() if peft else None,
    )


def seq2seq(output, callbacks, **arguments):
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
    return transformers.Seq2SeqTrainer(
        transformers.T5ForConditionalGeneration(config),
        transformers.Seq2SeqTrainingArguments(str(output), **SETTINGS | arguments),
        train_dataset=texts(2, 16, 16),
        callbacks=callbacks,
    )


@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (sft, {}),
        (sft, {"peft": True}),
        (dpo, {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        (dpo, {"peft": True}),
        (seq2seq, {}),
    ],
    ids=["sft", "sft-lora", "dpo-moving-reference", "dpo-lora", "seq2seq"],
)
def test_a_preempted_run_ends_as_one_that_never_stopped(tmp_path, build, arguments):
    [stopped] = attempt(1, tmp_path / "a", {"async_save": True}, stop=(3, SIGTERM), build=build, **arguments)
    assert isinstance(stopped.error, distckpt.Preempted), stopped.trace
    resumed = on(1, tmp_path / "a", {"async_save": True}, build=build, **arguments)
    assert resumed["trained"] == [4, 5, 6]
    assert_same(resumed, on(1, tmp_path / "whole", build=build, **arguments))
    if arguments.get("peft"):
        assert all("lora_" in key for key in distckpt.read(tmp_path / "a", only="model")["model"])


def test_an_adapter_on_two_ranks_resumes_on_one_and_the_best_is_loaded(tmp_path):
    def build(*args, **arguments):
        return plain_trainer(*args, model=get_peft_model(tiny_model(), lora()), **arguments)

    attempt(2, tmp_path, {}, stop=(4, SIGTERM), build=build, load_best_model_at_end=True)
    resumed = on(1, tmp_path, {}, build=build, load_best_model_at_end=True, gradient_accumulation_steps=4)
    assert resumed["trained"] == [5, 6, 7, 8]
    best = distckpt.read(resumed["best"], only="model")["model"]
    torch.testing.assert_close({key: resumed["weights"][key] for key in best}, dict(best), rtol=0, atol=0)
    assert 0 < len(best) < len(resumed["weights"])
