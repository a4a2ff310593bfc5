"""Pretrained models from transformers, and a LoRA fine-tune."""

import pytest
import torch
import torch.distributed as dist
import xxhash

import distckpt
from tests.state.harness import check_resume, load, on
from tests.support.models import assert_same, seed_all, whole, wrap

pytestmark = pytest.mark.slow


def downloaded(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def pretrained_or_random(kind, path, seed):
    """The resumed run starts from other weights, so that it has only the checkpoint to go by."""
    seed_all(seed)
    model = kind.from_pretrained(path).train()
    for parameter in model.parameters() if seed else ():
        parameter.data.fill_(seed)
    return model


def state_of(model, seed):
    seed_all(seed + dist.get_rank() if dist.is_initialized() else seed)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)}


def stepper(batch):
    def step(state):
        loss = state["model"](**batch()).loss
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return loss.item()

    return step


def digest(state):
    """Of this rank's weights and moments, which are too large to send back whole."""
    hasher = xxhash.xxh3_64()
    for parameter in state["model"].parameters():
        for tensor in (parameter, *state["optimizer"].state.get(parameter, {}).values()):
            hasher.update(getattr(tensor, "_local_tensor", tensor).detach().clone().flatten().numpy())
    return hasher.hexdigest()


def text(vocabulary):
    tokens = torch.randint(vocabulary, (1, 8))
    return {"input_ids": tokens, "labels": tokens}


def test_pretrained_vit_resumes(tmp_path):
    kind = pytest.importorskip("transformers").ViTForImageClassification
    path = downloaded("google/vit-base-patch16-224")

    def make(seed):
        return state_of(pretrained_or_random(kind, path, seed), seed)

    def images():
        pixels = torch.rand(1, 3, 32, 32)
        return {"pixel_values": pixels, "labels": torch.randint(1000, (1,)), "interpolate_pos_encoding": True}

    check_resume(tmp_path, 0, make, step=stepper(images), before=1, after=1, observe=digest)


def test_pretrained_gpt2_resumes_under_fsdp2(tmp_path):
    kind = pytest.importorskip("transformers").GPT2LMHeadModel
    path = downloaded("openai-community/gpt2")

    def make(seed):
        model = pretrained_or_random(kind, path, seed)
        return state_of(wrap(model, "fsdp2", units=type(model.transformer.h[0])), seed)

    check_resume(tmp_path, 2, make, step=stepper(lambda: text(50257)), before=1, after=1, observe=digest)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1-orig", "fsdp2"])
def test_a_lora_fine_tune_resumes_and_loads_unwrapped(tmp_path, strategy):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    kind = transformers.GPT2LMHeadModel

    def make(seed, strategy=strategy):
        seed_all(seed)
        sizes = {
            "n_layer": 2,
            "n_embd": 16,
            "n_head": 2,
            "vocab_size": 50,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }
        base = kind(transformers.GPT2Config(**sizes))
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=3, lora_dropout=0.1, fan_in_fan_out=True)
        units = (type(base.transformer.h[0]),)
        return state_of(wrap(peft.get_peft_model(base, config), strategy, units=units), seed)

    def unwrapped():
        load(tmp_path, state := make(3, "none"))
        found = distckpt.read(tmp_path)
        assert_same(whole(state)["model"], found["model"])
        assert len(found["optimizer"]["state"]) == 4
        assert all("lora_" in name for name in found["optimizer"]["state"])

    check_resume(tmp_path, 2, make, step=stepper(lambda: text(50)), observe=digest)
    on(0, unwrapped)
