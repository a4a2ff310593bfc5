"""Every use of what transformers does not make public: how `from_pretrained` reads a file's keys."""

import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from distckpt.state.torch_private import imported


class Conversion(NamedTuple):
    """How saved tensors become others."""

    steps: list[tuple[str, int | None]]
    """Each operation's class, and its axis if that is its only setting."""
    source: int
    """Which of its inputs this key belongs to."""
    targets: list[str]
    """The part of the key in which its outputs differ."""


def is_model(module: nn.Module) -> bool:
    return isinstance(module, imported("transformers.modeling_utils", "PreTrainedModel"))


def key_reader(model: Any) -> Callable[[str], tuple[str, Conversion | None]]:
    """From a key in a file to the model's, apart from the base model's prefix. Give it the keys in order."""
    try:
        loading = importlib.import_module("transformers.core_model_loading")
    except ImportError:  # before version 5
        legacy = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}
        patterns = legacy | (getattr(model, "_checkpoint_conversion_mapping", None) or {})
        return lambda key: (
            next((re.sub(old, new, key) for old, new in patterns.items() if re.search(old, key)), key),
            None,
        )
    with _own_classes(model):
        mapping = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(
            model
        )
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    def read(key: str) -> tuple[str, Conversion | None]:
        name, pattern = loading.rename_source_key(key, renamings, converters)
        if pattern is None:
            return name, None
        converter = by_pattern[pattern]
        steps = [(type(each).__name__, _axis(each)) for each in converter.operations]
        return name, Conversion(steps, converter.source_patterns.index(pattern), converter.target_patterns)

    return read


def ignored_when_unexpected(model: Any) -> list[str]:
    """Patterns. Older files hold two kinds of buffer that models now compute."""
    buffers = [name for name, _ in model.named_buffers()]
    computed = [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
    held = [pattern for pattern in computed if any(re.search(pattern, name) for name in buffers)]
    return [*(model._keys_to_ignore_on_load_unexpected or ()), *held]


def ignored_when_missing(model: Any) -> list[str]:
    return list(model._keys_to_ignore_on_load_missing or ())


def _axis(operation: Any) -> int | None:
    settings = {name: value for name, value in vars(operation).items() if value is not None}
    return int(settings["dim"]) if settings.keys() == {"dim"} else None


@contextmanager
def _own_classes(model: nn.Module) -> Iterator[None]:
    """transformers goes by a model's class, which FSDP2 replaces with one that it makes on the spot."""
    sharded = imported("torch.distributed.fsdp", "FSDPModule")
    kinds = {each: type(each) for each in model.modules() if is_model(each) and isinstance(each, sharded)}
    try:
        for module, kind in kinds.items():
            module.__class__ = next(each for each in kind.__bases__ if issubclass(each, nn.Module))
        yield
    finally:
        for module, kind in kinds.items():
            module.__class__ = kind
