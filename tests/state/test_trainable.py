"""`Trainable`: checkpoints that leave out the frozen base, and know it again."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import distckpt
from distckpt import CheckpointManager, StateMismatchError, Trainable, UnsupportedValueError
from distckpt.format import memory
from tests.core.helpers import fails
from tests.state.harness import on
from tests.support.models import assert_same


class Lora(nn.Module):
    def __init__(self, width, base):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(base)
            self.first, self.second = (nn.Linear(width, width).requires_grad_(False) for _ in "12")
        self.second.bias = self.first.bias
        self.down, self.up = nn.Linear(width, 4, bias=False), nn.Linear(4, width, bias=False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.second(self.first(x) + self.up(self.down(x)))


def make(wrapper="none", width=33, base=0, seed=0):
    torch.manual_seed(seed)
    model = Lora(width, base)
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif wrapper == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    elif wrapper == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], 0.01, fused=True
    )
    return {"model": Trainable(model), "optimizer": optimizer}


def train(state, steps=2, width=33):
    losses = []
    for _ in range(steps):
        loss = state["model"].module(torch.randn(4, width)).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        losses.append(loss.item())
    return losses


def first_job(root, *arguments, change=lambda model: None, **options):
    state = make(*arguments)
    with CheckpointManager(root, state, **options) as manager:
        train(state)
        change(state["model"].module)
        manager.save(2)
    return train(state)


def second_job(root, *arguments, **choices):
    state = make(*arguments, seed=7, **choices)
    with CheckpointManager(root, state) as manager:
        assert manager.resume() == 2
        manager.save(3)
    return train(state)


@pytest.mark.parametrize(("ranks", "wrapper"), [(0, "none"), (2, "ddp"), (2, "fsdp1"), (2, "fsdp2")])
def test_it_resumes_exactly_with_no_frozen_weight_saved(tmp_path, ranks, wrapper):
    expected = on(ranks, lambda: first_job(tmp_path, wrapper, async_save=True))
    assert on(ranks, lambda: second_job(tmp_path, wrapper)) == expected
    assert list(distckpt.read(tmp_path)["model"]) == ["calls", "down.weight", "up.weight"]


def test_the_base_is_known_on_any_layout_and_another_is_refused(tmp_path):
    on(2, lambda: first_job(tmp_path, "fsdp2"))
    saved = distckpt.read(tmp_path)["model"]

    def load(wrapper):
        with fails(StateMismatchError) as failure:
            distckpt.load(tmp_path, make(wrapper, base=1), strict=False)
        assert (
            "other base weights than the checkpoint was trained on, in 'first.bias' and 3 more"
            in failure.message
        )
        return distckpt.load(tmp_path, make(wrapper, seed=7)).missing

    assert on(3, lambda: load("fsdp2")) + on(3, lambda: load("fsdp1")) == [()] * 6
    unmarked = make(seed=7)["model"].module
    distckpt.load(tmp_path, {"model": unmarked}, only="model")
    assert_same(unmarked.state_dict(), Lora(33, 0).state_dict() | saved)


def test_a_frozen_weight_that_changed_on_one_rank_is_saved(tmp_path):
    def change(model):
        if torch.distributed.get_rank() == 1:
            model.second.weight.data.to_local()[0, 0] += 1  # which no version counter sees

    expected = on(2, lambda: first_job(tmp_path, "fsdp2", change=change))
    assert on(2, lambda: second_job(tmp_path, "fsdp2")) == expected
    assert list(distckpt.read(tmp_path)["model"]) == ["calls", "second.weight", "down.weight", "up.weight"]


def test_going_back_to_before_a_frozen_weight_changed_is_refused(tmp_path):
    state = make()
    with CheckpointManager(tmp_path, state) as manager:
        manager.save(1)
        state["model"].module.first.weight.neg_()
        with pytest.raises(StateMismatchError, match=r"in 'first\.weight'\. Nothing was changed"):
            manager.load(1)


def test_its_size_is_that_of_what_trains_and_a_save_streams_no_frozen_byte(tmp_path, monkeypatch):
    state, streamed, bytes_of = make(width=2000), [], memory.bytes_of
    with CheckpointManager(tmp_path, state) as manager:
        empty = CheckpointManager(tmp_path / "empty", {}).save(1).size_bytes
        train(state, 1, 2000)
        monkeypatch.setattr(
            memory, "bytes_of", lambda tensor: streamed.append(tensor.nbytes) or bytes_of(tensor)
        )
        saved = manager.save(1)
    trained = 3 * 2 * 4 * 2000 * 4
    assert trained < saved.size_bytes - empty < 1.05 * trained
    assert trained <= sum(streamed) < 2 * trained + empty
    assert json.loads(Path(saved.path, "manifest.json").read_text())["format_version"] == 2


def test_what_has_no_base_is_refused_by_the_constructor(tmp_path):
    with pytest.raises(UnsupportedValueError, match="only a module has base weights"):
        CheckpointManager(tmp_path, {"x": Trainable({})})
    with pytest.raises(UnsupportedValueError, match="Load them first"):
        CheckpointManager(tmp_path, {"model": Trainable(nn.Linear(2, 2, device="meta"))})


@pytest.mark.parametrize("base", ["float", "bitsandbytes", "torchao"])
def test_a_peft_model_on_a_plain_or_a_quantized_base(tmp_path, base):
    peft = pytest.importorskip("peft")
    library = pytest.importorskip("torch" if base == "float" else base)

    def build(seed, base_seed=0):
        torch.manual_seed(base_seed)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
        if base == "bitsandbytes":
            model[2] = library.nn.Linear4bit(64, 64, compute_dtype=torch.float32, quant_type="nf4").to("cpu")
        elif base == "torchao":
            quantization = pytest.importorskip("torchao.quantization")
            quantization.quantize_(model[2], quantization.Int8WeightOnlyConfig())
        torch.manual_seed(seed)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], r=2))
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)
        return {"model": Trainable(model), "optimizer": optimizer}

    with CheckpointManager(tmp_path, state := build(1)) as manager:
        train(state, 2, 64)
        manager.save(2)
    expected = train(state, 2, 64)
    with CheckpointManager(tmp_path, state := build(2)) as manager:
        manager.resume()
    assert train(state, 2, 64) == expected
    assert [key.split(".")[3] for key in distckpt.read(tmp_path)["model"]] == ["lora_A", "lora_B"]
    with pytest.raises(StateMismatchError, match="other base weights"):
        distckpt.load(tmp_path, build(2, base_seed=1))


def test_a_new_head_under_peft_resumes_without_its_seed_and_the_base_is_still_checked(tmp_path, caplog):
    peft = pytest.importorskip("peft")

    def build(base, head):
        torch.manual_seed(base)
        model = nn.Sequential(nn.Linear(4, 4))
        torch.manual_seed(head)
        model.add_module("head", nn.Linear(4, 2))
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], modules_to_save=["head"]))

    first, second, x = build(0, 1), build(0, 2), torch.ones(4)
    with CheckpointManager(tmp_path, {"model": Trainable(first)}) as manager:
        manager.save(1)
    distckpt.load(tmp_path, {"model": second})
    assert torch.equal(second(x), first(x))
    assert "head.original_module" in caplog.text
    with pytest.raises(StateMismatchError, match=r"other base weights.*0\.base_layer"):
        distckpt.load(tmp_path, {"model": build(3, 2)})
