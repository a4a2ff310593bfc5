"""Exports of a fine-tune: a PEFT adapter, and the mean of several checkpoints."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from distckpt import CheckpointManager, Trainable
from tests.cli.support import at, data_file, flip, save
from tests.support.models import assert_same, wrap
from tests.support.ranks import run_ranks

TOKENS = torch.arange(16).view(2, 8)


def llama(kind="LlamaForCausalLM"):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    return getattr(transformers, kind)(transformers.LlamaConfig(vocab_size=30, pad_token_id=29, **sizes))


def nudge(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.rand_like(parameter) / 10 * parameter.requires_grad)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


ADAPTERS = {
    "lora": ("LoraConfig", {"r": 2, "task_type": "CAUSAL_LM"}),
    "dora": ("LoraConfig", {"r": 2, "use_dora": True, "target_modules": ["q_proj", "embed_tokens"]}),
    "a new head": ("LoraConfig", {"r": 2, "task_type": "SEQ_CLS"}),
    "ia3": ("IA3Config", {"task_type": "CAUSAL_LM"}),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}),
}


@pytest.mark.parametrize("mark", [lambda model: model, Trainable], ids=["whole", "trainable"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_opens_with_peft_and_gives_the_same_logits(cli, tmp_path, name, mark):
    peft = pytest.importorskip("peft")
    base = llama("LlamaForSequenceClassification" if name == "a new head" else "LlamaForCausalLM")
    model = peft.get_peft_model(copy.deepcopy(base), getattr(peft, ADAPTERS[name][0])(**ADAPTERS[name][1]))
    with CheckpointManager(tmp_path / "run", {"model": mark(model)}) as manager:
        nudge(model)
        manager.save(1)
    cli("export", tmp_path / "run", tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    ours, theirs = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("ours", "theirs"))
    assert_same({key: each for key, each in ours.items() if "embed_tokens.base_layer" not in key}, theirs)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path / "ours")), logits(model))


@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp1-orig"])
def test_a_sharded_adapter_goes_with_what_trained_beside_it(cli, tmp_path, strategy):
    peft, base = pytest.importorskip("peft"), llama()

    def rank_main(rank):
        model = peft.get_peft_model(base, peft.LoraConfig(r=2), adapter_name="mine")
        model.add_adapter("spare", peft.LoraConfig(r=3))
        base.model.norm.requires_grad_(True)
        nudge(model)
        expected = logits(model)
        save(tmp_path / "run", {"model": wrap(model, strategy, units=(type(base.model.layers[0]),))})
        return expected

    expected, _ = run_ranks(2, rank_main)
    assert "Left out: 'spare'" in cli("export", tmp_path / "run", tmp_path / "out").out
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path / "out")), expected)


def test_an_adapter_that_transformers_added_opens_with_peft(cli, tmp_path):
    peft, model = pytest.importorskip("peft"), llama()
    model.add_adapter(peft.LoraConfig(r=2))
    nudge(model)
    cli("export", save(tmp_path / "run", {"model": model}), tmp_path / "out")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), tmp_path / "out")), logits(model))


def test_a_folder_that_nothing_could_open_is_not_written(cli, tmp_path):
    peft, frozen = pytest.importorskip("peft"), llama()
    frozen.model.requires_grad_(False)
    encoder = peft.PromptEncoderConfig(num_virtual_tokens=2, encoder_hidden_size=4, task_type="CAUSAL_LM")
    cases = {
        "as Trainable": Trainable(frozen),
        "without the config": dict(peft.get_peft_model(llama(), peft.LoraConfig()).state_dict()),
        "prompt's encoder": peft.get_peft_model(llama(), encoder),
        "no tensors": nn.Identity(),
    }
    for text, item in cases.items():
        assert text in cli("export", save(tmp_path / text, {"model": item}), tmp_path / "out", status=2).err
        assert not (tmp_path / "out").exists()
    assert "strict=False" in cli("export", tmp_path / "as Trainable", tmp_path / "part.safetensors").out
    assert list(load_file(tmp_path / "part.safetensors")) == ["lm_head.weight"]


LOSSES = {1: 0.2, 2: 0.9, 3: 0.1, 4: 0.5}


@pytest.fixture
def run(tmp_path):
    model, saved = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5)).bfloat16(), {}
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    with CheckpointManager(tmp_path / "run", state, metric="loss") as manager:
        for step, loss in LOSSES.items():
            nudge(model)
            model(torch.rand(4, 3).bfloat16())
            manager.save(step, {"loss": loss})
            saved[step] = copy.deepcopy(model.state_dict())
    return tmp_path / "run", saved


@pytest.mark.parametrize(
    ("flags", "steps"), [([], [4, 3, 2]), (["--step", "best"], [3, 1, 4]), (["--step", "3"], [3, 2, 1])]
)
def test_an_average_is_the_mean_of_the_floats_and_the_first_ones_counters(cli, run, tmp_path, flags, steps):
    root, saved = run
    report = cli("export", root, tmp_path / "mean.safetensors", "--average", "3", "--json", *flags).json
    assert [each["step"] for each in report["averaged"]] == sorted(steps)
    expected = {
        key: torch.stack([saved[step][key] for step in steps]).double().mean(0).to(first.dtype)
        if first.is_floating_point()
        else first
        for key, first in saved[steps[0]].items()
    }
    assert_same(load_file(tmp_path / "mean.safetensors"), expected)


def test_an_average_that_cannot_be_made_is_refused(cli, run, tmp_path):
    root, out = run[0], tmp_path / "mean.pt"
    assert "4 checkpoints" in cli("export", root, out, "--average", "5", status=2).err
    assert "at least one" in cli("export", root, out, "--average", "0", status=2).err
    assert "Give its root" in cli("export", at(root, 4), out, "--average", "2", status=2).err
    assert "only a model" in cli("export", root, out, "--average", "2", "--item", "optimizer", status=2).err
    flip(data_file(at(root, 3)))
    assert "checksum" in cli("export", root, out, "--average", "2", status=1).err
    for step in (5, 6):
        save(root, {"model": {"w": torch.tensor([step], dtype=torch.int8)}}, step)
    assert "no mean" in cli("export", root, out, "--average", "2", status=2).err
    assert "the same tensors" in cli("export", root, out, "--average", "3", status=2).err
    assert not out.exists()
