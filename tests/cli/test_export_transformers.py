import json

import pytest
import torch
from safetensors.torch import load_file

from distckpt import CheckpointManager
from distckpt.convert.export import files as export_files
from tests.cli.support import save
from tests.support.models import aligned, wrap
from tests.support.ranks import run_ranks

transformers = pytest.importorskip("transformers")

TOKENS = torch.arange(16).view(2, 8)
PIXELS = torch.linspace(-1, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)


def gpt2(**options):
    config = transformers.GPT2Config(
        vocab_size=51,
        n_positions=8,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        **options,
    )
    model = transformers.GPT2LMHeadModel(config)
    return model, {"input_ids": TOKENS, "labels": TOKENS}


def vit():
    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=24,
        image_size=8,
        patch_size=4,
        num_labels=3,
    )
    return transformers.ViTForImageClassification(config), {
        "pixel_values": PIXELS,
        "labels": torch.tensor([0, 2]),
    }


def pretrained(folder, loader=None, **options):
    model, report = (loader or transformers.AutoModelForCausalLM).from_pretrained(
        folder, output_loading_info=True, local_files_only=True, **options
    )
    assert not any(report.values()), report
    return model


def train_under_fsdp2(rank, make, root):
    torch.manual_seed(0)
    model, batch = make()
    blocks = tuple(
        {type(each) for each in model.modules() if type(each).__name__ in ("GPT2Block", "ViTLayer")}
    )
    assert blocks
    wrap(model, "fsdp2", blocks)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(2):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with CheckpointManager(root, {"model": model, "optimizer": optimizer}) as manager:
        assert manager.save(2).format == "sharded"
    with torch.no_grad():
        return model.eval()(**batch).logits


@pytest.mark.parametrize(
    ("make", "loader"), [(gpt2, "AutoModelForCausalLM"), (vit, "AutoModelForImageClassification")]
)
def test_a_model_trained_under_fsdp2_loads_with_the_same_logits(cli, tmp_path, monkeypatch, make, loader):
    untrained, batch = make()
    logits, _ = run_ranks(2, train_under_fsdp2, make, tmp_path / "run")
    cli("export", tmp_path / "run", tmp_path / "whole")
    monkeypatch.setattr(export_files, "SHARD_BYTES", 8000)
    cli("export", tmp_path / "run", tmp_path / "shards")
    cli("export", tmp_path / "run", tmp_path / "shards", "--force")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    for folder in ("whole", "shards"):
        model = pretrained(tmp_path / folder, getattr(transformers, loader))
        assert model.config.architectures == [type(untrained).__name__]
        with torch.no_grad():
            assert torch.equal(aligned(model)(**batch).logits, logits)


def test_a_tied_embedding_is_written_as_save_pretrained_writes_it(cli, tmp_path):
    model, _ = gpt2()
    cli("export", save(tmp_path / "run", {"model": model}), tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / each / "model.safetensors") for each in ("ours", "theirs"))
    assert set(ours) == set(theirs)
    loaded = pretrained(tmp_path / "ours")
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


@pytest.mark.parametrize("in_config", [False, True])
def test_ties_that_transformers_does_not_know_of_lose_nothing(cli, tmp_path, in_config):
    model, _ = gpt2(tie_word_embeddings=in_config)
    model.lm_head.weight = model.transformer.wte.weight
    model.transformer.h[1].mlp = model.transformer.h[0].mlp
    cli("export", save(tmp_path / "run", {"model": model}), tmp_path / "out")
    assert torch.equal(aligned(pretrained(tmp_path / "out"))(TOKENS).logits, model.eval()(TOKENS).logits)


@pytest.mark.parametrize(("flags", "dtype"), [([], "float32"), (["--dtype", "float16"], "float16")])
def test_the_config_gives_the_dtype_of_the_weights(cli, tmp_path, flags, dtype):
    model, _ = gpt2(dtype="bfloat16")
    cli("export", save(tmp_path / "run", {"model": model.float()}), tmp_path / "out", *flags)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == dtype
    assert pretrained(tmp_path / "out", dtype="auto").dtype == getattr(torch, dtype)
