"""Other libraries' optimizers, metrics and models, at tiny sizes. Each family gives its cases by name."""

import importlib.util
import inspect
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.differential.oracle import Case


def _mlp(width=8):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.LayerNorm(2 * width), nn.Linear(2 * width, width))


def _loop(model, optimizer, loss_of):
    @torch.enable_grad()
    def closure():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward(create_graph=second_order)
        return loss

    def step():
        loss = closure()
        optimizer.step(*[closure] * needs_closure)
        return loss.detach()

    kind = type(optimizer).__name__.lower()
    second_order = kind in ("adahessian", "sophiah")
    needs_closure = kind in ("alig", "lbfgs") or kind.endswith("sam")
    if callable(getattr(optimizer, "train", None)):
        optimizer.train()
    return {"model": model, "optimizer": optimizer}, step


def _optimizer_case(build, model=_mlp, width=8, dtype=torch.float32):
    def make():
        built = model()
        return _loop(built, build(built), lambda: built(torch.randn(4, width, dtype=dtype)).square().mean())

    return Case(make, before=7, after=6)


def timm_optimizers():
    """Its package needs torchvision, so only its `optim` folder is imported, from the folder in $TIMM."""
    if not (folder := os.environ.get("TIMM")):
        pytest.skip("pip install --no-deps --target FOLDER timm, and set TIMM=FOLDER")
    spec = importlib.util.spec_from_file_location("timm_optim", Path(folder, "timm/optim/__init__.py"))
    timm = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules.update(
        stubs := dict.fromkeys(("timm", "timm.models"), SimpleNamespace(group_parameters=None))
    )
    try:
        spec.loader.exec_module(timm)
    finally:
        for name in stubs:
            del sys.modules[name]
    names = [*timm.list_optimizers(exclude_filters=["fused*", "bnb*"]), "lookahead_adam"]
    return {name: _optimizer_case(partial(timm.create_optimizer_v2, opt=name, lr=0.01)) for name in names}


def pytorch_optimizers():
    library = pytest.importorskip("pytorch_optimizer")

    def build(name, model):
        kind = library.load_optimizer(name)
        takes = inspect.signature(kind).parameters
        options = {"num_iterations": 50, "num_data": 10, "precondition_frequency": 3, "update_proj_gap": 3}
        groups = [
            {"params": [p for p in model.parameters() if (p.ndim > 1) == matrix], "use_muon": matrix}
            for matrix in (True, False)
        ]
        if "galore" in name or name in ("fira", "apollo"):
            groups[0] |= {"rank": 2, "update_proj_gap": 3, "scale": 1.0, "projection_type": "std"}
        target = model if "model" in takes else groups if "muon" in name or "rank" in groups[0] else None
        if name == "spectralsphere":
            return kind(groups[0]["params"])
        target = groups if name == "adago" else target or list(model.parameters())
        return kind(target, **{key: value for key, value in options.items() if key in takes})

    apart = ("adalomo", "lomo", "demo", "distributedmuon")  # they have loops or process groups of their own
    cases = {name: partial(build, name) for name in library.get_supported_optimizers() if name not in apart}
    for name in ("Lookahead", "OrthoGrad", "TRAC", "ScheduleFreeWrapper"):
        cases[name] = lambda model, name=name: getattr(library, name)(torch.optim.AdamW(model.parameters()))
    for name in ("SAM", "LookSAM", "FriendlySAM"):
        cases[name] = lambda model, name=name: getattr(library, name)(model.parameters(), torch.optim.AdamW)
    return {name: _optimizer_case(build) for name, build in cases.items()}


def torchao_objects():
    low_bit, quantization = pytest.importorskip("torchao.optim"), pytest.importorskip("torchao.quantization")

    def quantized(config):
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        quantization.quantize_(model[:1], config())
        model[0].requires_grad_(False)
        return model

    def low(name, model):
        return getattr(low_bit, name)(model.parameters())

    kinds = ("Adam8bit", "Adam4bit", "AdamFp8", "AdamW8bit", "AdamW4bit", "AdamWFp8", "_AdamW")
    cases = {name: _optimizer_case(partial(low, name), partial(_mlp, 64), 64) for name in kinds}
    for name in ("Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig"):
        model = partial(quantized, getattr(quantization, name))
        cases[name] = _optimizer_case(lambda it: torch.optim.AdamW(it[1].parameters()), model, 64)
    return cases


def bitsandbytes_objects():
    library = pytest.importorskip("bitsandbytes")

    def quantized(layer):
        return nn.Sequential(layer(64, 64).to("cpu").requires_grad_(False), nn.Linear(64, 64))

    def low(name, model):
        return getattr(library.optim, name)(model.parameters())

    kinds = ("AdamW8bit", "AdamW32bit", "Lion8bit", "AdEMAMix8bit")
    cases = {name: _optimizer_case(partial(low, name), partial(_mlp, 64), 64) for name in kinds}
    layers = {name: getattr(library.nn, name) for name in ("LinearNF4", "LinearFP4")}
    layers["Linear8bitLt"] = partial(library.nn.Linear8bitLt, has_fp16_weights=False)
    for name, layer in layers.items():
        cases[name] = _optimizer_case(
            lambda it: torch.optim.AdamW(it[1].parameters()), partial(quantized, layer), 64
        )
    return cases


def _needs_no_arguments(kind):
    options = inspect.signature(kind).parameters.values()
    return all(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in options)


def metrics():
    library = pytest.importorskip("torchmetrics")

    def make(build, batch):
        metric, scale = build(), torch.ones((), requires_grad=True)
        for each in metric.modules():
            getattr(each, "persistent", bool)(True)

        def step():
            first, *rest = batch()
            metric.update(first * scale, *rest)
            return metric.compute()

        return {"metric": metric}, step

    def numbers(count=2):
        return [torch.rand(6, dtype=torch.float64) + 0.1 for _ in range(count)]

    def labels():
        return torch.rand(12), torch.arange(12) % 2

    def rows():
        return [each.view(3, 2) for each in numbers()]

    builds = {}
    for folder, batch in {
        "regression": numbers,
        "aggregation": partial(numbers, 1),
        "classification": labels,
    }.items():
        for name, kind in vars(importlib.import_module(f"torchmetrics.{folder}")).items():
            own = isinstance(kind, type) and kind.__module__.startswith(f"torchmetrics.{folder}")
            if own and (batch is not labels or name.startswith("Binary")) and _needs_no_arguments(kind):
                builds[name] = kind, rows if name.endswith(("Divergence", "Similarity")) else batch
    builds["ContinuousRankedProbabilityScore"] = (
        builds["ContinuousRankedProbabilityScore"][0],
        lambda: (torch.rand(3, 2), torch.rand(3)),
    )
    binary = library.classification
    builds["collection"] = (
        lambda: library.MetricCollection([binary.BinaryPrecision(), binary.BinaryRecall()]),
        labels,
    )
    return {name: Case(partial(make, *pair), before=2, after=2) for name, pair in builds.items()}


_SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"), 16),
    **dict.fromkeys(
        ("intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"), 16
    ),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 8),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok"), 2),
    **dict.fromkeys(("head_dim", "d_kv", "rotary_dim", "image_size"), 8),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    "vocab_size": 32,
    "max_position_embeddings": 32,
    "patch_size": 4,
}
_AUDIO = {
    "conv_dim": (8, 8),
    "conv_stride": (2, 2),
    "conv_kernel": (4, 2),
    "num_conv_pos_embedding_groups": 2,
}
_ARCHITECTURES = {
    "AutoModelForCausalLM": "bloom cohere falcon gemma gemma2 gpt2 gpt_bigcode gpt_neox gptj granite llama "
    "mamba mistral mixtral olmo2 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 stablelm starcoder2",
    "AutoModelForMaskedLM": "albert bert deberta-v2 distilbert electra modernbert mpnet roberta",
    "AutoModelForSeq2SeqLM": "bart marian mt5 pegasus t5",
    "AutoModelForImageClassification": "beit convnext dinov2 resnet vit",
    "AutoModelForAudioClassification": "hubert wav2vec2 wavlm",
}


def _transformer(auto, name):
    library = pytest.importorskip("transformers")
    kind = library.CONFIG_MAPPING[name]
    known = {*kind().to_dict(), *kind.attribute_map, "decoder_start_token_id"}
    options = {key: value for key, value in _SIZES.items() if key in known}
    options |= {"hidden_sizes": [8] * 4, "depths": [1] * 4} if name in ("convnext", "resnet") else {}
    return getattr(library, auto).from_config(kind(**options | (_AUDIO if "Audio" in auto else {}))).train()


def _transformer_loop(auto, model):
    def loss_of():
        if "Image" in auto:
            size = 32 if model.config.model_type in ("convnext", "resnet") else 8
            return model(torch.randn(2, 3, size, size), labels=torch.arange(2)).loss
        if "Audio" in auto:
            return model(torch.randn(2, 100), labels=torch.arange(2)).loss
        tokens = torch.randint(2, 32, (2, 6))
        return model(input_ids=tokens, labels=tokens).loss

    return _loop(model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01), loss_of)


def architectures():
    def make(auto, name):
        return _transformer_loop(auto, _transformer(auto, name))

    pairs = [(auto, name) for auto, names in _ARCHITECTURES.items() for name in names.split()]
    return {name: Case(partial(make, auto, name), before=2, after=2) for auto, name in pairs}


def peft_methods():
    peft = pytest.importorskip("peft")
    layers = {"target_modules": ["q_proj", "v_proj"]}
    prompt = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    configs = {
        "LoRA": partial(peft.LoraConfig, r=2, lora_dropout=0.1, **layers),
        "LoRA with a head": partial(peft.LoraConfig, r=2, modules_to_save=["lm_head"], **layers),
        "LoRA with tokens": partial(peft.LoraConfig, r=2, trainable_token_indices=[2, 3], **layers),
        "DoRA": partial(peft.LoraConfig, r=2, use_dora=True, **layers),
        "AdaLoRA": partial(peft.AdaLoraConfig, total_step=10, **layers),
        "IA3": peft.IA3Config,
        "LoHa": partial(peft.LoHaConfig, r=2, **layers),
        "LoKr": partial(peft.LoKrConfig, r=2, **layers),
        "OFT": partial(peft.OFTConfig, oft_block_size=4, **layers),
        "VeRA": partial(peft.VeraConfig, r=2, **layers),
        "FourierFT": partial(peft.FourierFTConfig, n_frequency=8, **layers),
        "layer norms": peft.LNTuningConfig,
        "prompt": partial(peft.PromptTuningConfig, **prompt),
        "prefix": partial(peft.PrefixTuningConfig, **prompt),
    }

    def make(config):
        auto = "AutoModelForCausalLM"
        return _transformer_loop(auto, peft.get_peft_model(_transformer(auto, "llama"), config()))

    return {name: Case(partial(make, config), before=2, after=2) for name, config in configs.items()}


FAMILIES = {
    "timm": timm_optimizers,
    "pytorch_optimizer": pytorch_optimizers,
    "torchao": torchao_objects,
    "bitsandbytes": bitsandbytes_objects,
    "torchmetrics": metrics,
    "peft": peft_methods,
    "transformers": architectures,
}
