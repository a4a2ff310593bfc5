"""`distckpt.load` on other tools' weights. The oracle is the tool that wrote them."""

import json
import os
import re
import shutil
import threading
from collections import deque
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import distckpt
from distckpt import (
    CheckpointNotFoundError,
    CheckpointPathError,
    CorruptCheckpointError,
    StateMismatchError,
    UnsupportedValueError,
)
from tests.state.harness import build, load, on, save
from tests.state.test_changes import on_meta, suggested
from tests.support.models import Net, aligned, assert_same, seed_all, whole, wrap
from tests.support.ranks import run_ranks

TOKENS = torch.arange(16).view(2, 8)


def untied(model):
    return {key: each.clone() for key, each in model.state_dict().items()}


def write_shards(model, folder, name, write):
    keys = list(state := untied(model))
    names = {key: name.replace(".", f"-0000{at % 2 + 1}-of-00002.") for at, key in enumerate(keys)}
    for shard in set(names.values()):
        write({key: state[key] for key in keys if names[key] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": names}))
    return folder


def write_hub_cache(model, folder):
    for name in ("refs", "blobs", "snapshots/abc1"):
        (folder / name).mkdir(parents=True)
    (folder / "refs/main").write_text("abc1")
    save_model(model, str(folder / "blobs/0f"))
    (folder / "snapshots/abc1/model.safetensors").symlink_to("../../blobs/0f")
    return folder


def write_url(model, folder, name, write):
    write(untied(model), folder / name)
    fsspec.filesystem("memory").pipe(f"{folder}/{name}", (folder / name).read_bytes())
    return f"memory://{folder}"


def file(write):
    return lambda model, folder: [write(model, folder / "w"), folder / "w"][1]


def training_state(model, path):
    weights = {f"module._orig_mod.{key}": each for key, each in model.state_dict().items()}
    optimizer = torch.optim.Adam(model.parameters()).state_dict()
    torch.save({"state_dict": weights, "optimizer": optimizer, "epoch": 3}, path)


SOURCES = {
    "a tie left out": file(lambda model, path: save_model(model, str(path))),
    "a tie stored twice": file(lambda model, path: save_file(untied(model), path)),
    "torch": file(lambda model, path: torch.save(model.state_dict(), path)),
    "a training state": file(training_state),
    "safetensors shards": lambda model, folder: write_shards(model, folder, "model.safetensors", save_file),
    "torch shards": lambda model, folder: write_shards(model, folder, "pytorch_model.bin", torch.save),
    "the hub's cache": write_hub_cache,
    "a folder's url": lambda model, folder: write_url(model, folder, "model.safetensors", save_file),
    "a file's url": lambda model, folder: write_url(model, folder, "a.pt", torch.save) + "/a.pt",
}


@pytest.mark.parametrize(
    ("strategy", "ranks"), [("none", 0), ("ddp", 2), ("fsdp1", 2), ("fsdp2", 2), ("fsdp2-tp", 4)]
)
def test_every_kind_of_source_fills_the_only_module_under_any_wrapper(tmp_path, strategy, ranks):
    sources = []
    for seed, write in enumerate(SOURCES.values()):
        seed_all(seed)
        (folder := tmp_path / str(seed)).mkdir()
        sources.append((write(model := Net(), folder), untied(model)))

    def run():
        state = build(strategy, 77)
        state["net"] = state.pop("model")
        for path, expected in sources:
            record = load(path, state)
            assert record.step == 0 and record.path.startswith(str(path))
            assert_same(whole(state)["net"], expected, str(path))

    on(ranks, run)


class RangeServer(SimpleHTTPRequestHandler):
    def do_GET(self):
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            super().do_GET()
            return
        data = Path(self.translate_path(self.path)).read_bytes()[int(span[1]) : int(span[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def test_an_index_loads_over_http(tmp_path):
    pytest.importorskip("aiohttp")
    write_shards(source := Net(), tmp_path, "model.safetensors", save_file)

    def run():
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(RangeServer, directory=tmp_path))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        load(f"http://127.0.0.1:{server.server_port}/model.safetensors.index.json", state := {"model": Net()})
        assert_same(untied(state["model"]), untied(source))

    on(0, run)


def bytes_read():
    """Into this process. A `sendfile` that only fills the page cache counts as both read and written."""
    with open("/proc/self/io") as counters:
        read, written = (int(counters.readline().split()[1]) for _ in range(2))
    return read - written


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's counters")
def test_each_rank_reads_about_its_own_share(tmp_path):
    def make():
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))

    save_model(model := make().bfloat16(), str(path := tmp_path / "w.safetensors"))

    def run():
        sharded = wrap(on_meta(make), "fsdp2", units=nn.Linear)
        load(path, {"model": sharded})
        before = bytes_read()
        load(path, {"model": sharded})
        assert 0.5 <= (bytes_read() - before) / path.stat().st_size < 0.55
        assert_same(whole({"model": sharded})["model"], dict(model.float().state_dict()))

    on(2, run)


def test_copies_of_a_tie_that_differ_in_one_ranks_part_are_refused_on_all(tmp_path):
    state = untied(Net())
    state["head.weight"][-1, -1] += 1
    save_file(state, tmp_path / "model.safetensors")

    def run():
        with pytest.raises(StateMismatchError, match="ties the two"):
            load(tmp_path, build("fsdp2"))

    on(2, run)


def test_damaged_weights_are_refused_before_anything_changes(tmp_path):
    source, model = Net(), Net()
    before = untied(model)
    save_model(source, str(short := tmp_path / "short.safetensors"))
    os.truncate(short, short.stat().st_size - 1)
    torch.save(source.state_dict(), flipped := tmp_path / "flipped.pt")
    data = flipped.read_bytes()
    flipped.write_bytes(data.replace(source.gain.detach().numpy().tobytes(), bytes(28)))
    for name, lost in [("a", "model-00002-of-00002.safetensors"), ("b", "model.safetensors.index.json")]:
        (tmp_path / name).mkdir()
        (write_shards(source, tmp_path / name, "model.safetensors", save_file) / lost).unlink()
    for path, text in [(short, "cut short"), (flipped, "CRC"), ("a", "is missing"), ("b", "no index")]:
        with pytest.raises(CorruptCheckpointError, match=text):
            load(tmp_path / path, {"model": model})
    assert_same(untied(model), before)


def test_a_torch_file_may_hold_sparse_tensors_and_extra_state(tmp_path):
    class Graph(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.register_buffer("edges", (torch.eye(3) * size).to_sparse())
            self.size = size

        def get_extra_state(self):
            return {"size": self.size}

        def set_extra_state(self, state):
            self.size = state["size"]

    torch.save(Graph(2).state_dict(), tmp_path / "graph.pt")
    load(tmp_path / "graph.pt", {"model": (model := Graph(1))})
    assert model.size == 2 and torch.equal(model.edges.to_dense(), torch.eye(3) * 2)


def test_a_pickle_of_more_than_weights_needs_permission(tmp_path):
    torch.save({"model": (source := Net()).state_dict(), "log": deque([1])}, tmp_path / "w.pt")
    with pytest.raises(UnsupportedValueError, match="allow_pickle=True"):
        load(tmp_path / "w.pt", {"model": Net()})
    load(tmp_path / "w.pt", {"model": (model := Net())}, allow_pickle=True)
    assert_same(untied(model), untied(source))


def test_a_checkpoint_of_ours_is_never_taken_for_other_weights(tmp_path):
    save(root := tmp_path / "run", {"model": Net()})
    (step,) = root.iterdir()
    with pytest.raises(CheckpointPathError, match="one file of a checkpoint"):
        load(next((step / "model").glob("*.safetensors")), {"model": Net()})
    (step / "manifest.json").unlink()
    for folder in (root, step):
        save_model(Net(), str(folder / "model.safetensors"))
    for path in (root, step, shutil.copytree(step, tmp_path / "copy")):
        with pytest.raises(CorruptCheckpointError):
            load(path, {"model": Net()})


def test_of_several_modules_one_must_be_named(tmp_path):
    save_model(source := Net(), str(tmp_path / "model.safetensors"))
    state = {"student": Net(), "teacher": Net()}
    with pytest.raises(StateMismatchError, match="'student', 'teacher'"):
        load(tmp_path, state)
    load(tmp_path, state, only="teacher")
    assert_same(untied(state["teacher"]), untied(source))
    assert not torch.equal(state["student"].gain, source.gain)


def test_a_rank_that_cannot_see_the_weights_fails_all(tmp_path):
    save_model(Net(), str(tmp_path / "model.safetensors"))
    (tmp_path / "other").mkdir()

    def rank_main(rank):
        with pytest.raises(CheckpointNotFoundError, match=r"rank 1.*cannot be seen"):
            load(tmp_path / "other" if rank else tmp_path, {"model": Net()})

    run_ranks(2, rank_main)


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
DECODER = SIZES | {"vocab_size": 30, "num_key_value_heads": 2}
MODELS = {
    "gpt2": ("GPT2Model", "GPT2LMHeadModel", {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 30}),
    "vit": ("ViTForImageClassification",) * 2 + (SIZES | {"image_size": 8, "patch_size": 4},),
    "mixtral": ("MixtralForCausalLM",) * 2 + (DECODER | {"num_local_experts": 11},),
    "llama": ("LlamaForCausalLM",) * 2 + (DECODER | {"tie_word_embeddings": True},),
    "bert": ("BertForMaskedLM", "BertForMaskedLM", SIZES | {"vocab_size": 30}),
}


def pretrained(name, folder):
    """Saves a small model, and gives a way to build another like it, and what `from_pretrained` loads."""
    transformers = pytest.importorskip("transformers")
    saved, loaded = (getattr(transformers, kind) for kind in MODELS[name][:2])
    saved(config := saved.config_class(**MODELS[name][2])).save_pretrained(folder, max_shard_size="20KB")
    return lambda: loaded(config).eval(), aligned(loaded.from_pretrained(folder))


def sharded(model):
    blocks = {type(each) for each in model.modules() if type(each).__name__ in model._no_split_modules}
    return wrap(model, "fsdp2", units=tuple(blocks))


@pytest.mark.parametrize("name", ["gpt2", "vit", "mixtral"])
def test_a_transformers_folder_loads_into_fsdp2_as_from_pretrained_loads_it(tmp_path, name):
    make, expected = pretrained(name, tmp_path)

    def run():
        load(tmp_path, state := {"model": sharded(make())})
        assert_same(whole(state)["model"], dict(expected.state_dict()))

    on(2, run)


def test_old_names_and_keys_that_the_class_ignores_are_read_as_from_pretrained_does(tmp_path):
    make, expected = pretrained("bert", tmp_path)
    state = {key.replace("Norm.weight", "Norm.gamma"): each for key, each in untied(expected).items()}
    save_file(state | {"bert.embeddings.position_ids": TOKENS}, tmp_path / "old.safetensors")
    load(tmp_path / "old.safetensors", {"model": (model := make())})
    assert_same(untied(model), untied(expected))
    bare = type(model.bert)(model.config, add_pooling_layer=False)
    load(tmp_path, {"model": bare}, rename={"cls.": None})
    assert_same(untied(bare), untied(expected.bert))


def test_a_transformers_model_inside_another_module_is_found_by_the_suggested_rename(tmp_path):
    make, expected = pretrained("vit", tmp_path)
    model = nn.ModuleDict({"backbone": make()})
    with pytest.raises(StateMismatchError) as refusal:
        load(tmp_path, {"model": model})
    load(tmp_path, {"model": model}, rename=suggested(refusal.value))
    assert_same(untied(model.backbone), untied(expected))


def test_a_conversion_that_cannot_be_read_in_place_is_refused_by_name(tmp_path):
    make, _ = pretrained("mixtral", tmp_path)
    if not hasattr(make().model.layers[0], "mlp"):
        pytest.skip("this transformers does not fuse experts")
    state = {key: each for path in tmp_path.glob("*.safetensors") for key, each in load_file(path).items()}
    state["model.layers.0.block_sparse_moe.experts.3.w2.weight"] = torch.ones(2, 2)
    save_file(state, tmp_path / "odd.safetensors")
    with pytest.raises(StateMismatchError, match=r"layers\.0\.mlp\.experts\.down_proj.*from_pretrained"):
        load(tmp_path / "odd.safetensors", {"model": make()})


def test_a_llama_on_the_meta_device_loads_once_its_rotary_table_is_built_again(tmp_path):
    make, expected = pretrained("llama", tmp_path)

    def run():
        model = sharded(on_meta(make))
        with pytest.raises(StateMismatchError, match=r"model\.rotary_emb\.inv_freq"):
            load(tmp_path, {"model": model})
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
        load(tmp_path, {"model": model})
        assert torch.equal(model(TOKENS).logits, expected(TOKENS).logits)

    on(2, run)


def test_base_weights_load_under_a_peft_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    make, expected = pretrained("vit", tmp_path)
    config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["classifier"])
    model = peft.get_peft_model(make(), config).eval()
    record = distckpt.load(tmp_path, {"model": model}, strict=False)
    assert record.missing and all(".lora_" in key for key in record.missing) and not record.unexpected
    pixels = torch.rand(1, 3, 8, 8)
    assert torch.equal(model(pixel_values=pixels).logits, expected(pixels).logits)
