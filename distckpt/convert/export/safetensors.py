"""A model as one safetensors file, or as a folder for Hugging Face's `from_pretrained`."""

import json
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from distckpt.convert.export.files import File, Output, in_shards, whole
from distckpt.convert.export.source import Feed, size_of
from distckpt.errors import CorruptCheckpointError, UnsupportedValueError
from distckpt.format.datafile import dtype_name
from distckpt.format.single_file import safetensors_content
from distckpt.format.snapshot import TensorSpec

CONFIG = "config.json"
_WEIGHTS = r"model(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors|model\.safetensors(\.index\.json)?"

Weights = dict[str, torch.Tensor]


def weights_of(item: str, state: Any, feed: Feed) -> Weights:
    remedy = "Export it to a .pt file instead."
    if not isinstance(state, Mapping):
        raise UnsupportedValueError(f"safetensors holds a dict of tensors, and {item!r} is not one. {remedy}")
    if not state:
        raise UnsupportedValueError(
            f"{item!r} holds no tensors, so there is nothing to export. Choose another --item."
        )
    for key, value in state.items():
        if not (isinstance(key, str) and feed.stands_in(value)):
            raise UnsupportedValueError(
                f"safetensors holds only tensors under names, and {item}/{key} is a "
                f"{type(value).__name__}. {remedy}"
            )
    return dict(state)


def safetensors_files(shards: Mapping[str, Weights], feed: Feed) -> list[File]:
    files, order = [], []
    for name, weights in shards.items():
        specs = {key: TensorSpec(tensor.dtype, tuple(tensor.shape)) for key, tensor in weights.items()}

        def fetch(key: str, weights: Weights = weights) -> torch.Tensor:
            return feed.fetch(weights[key])

        files.append(File(name, *safetensors_content(specs, fetch)))
        order += sorted(weights.values(), key=lambda tensor: -tensor.itemsize)  # as in the file
    feed.expect(order)
    return files


def hugging_face(weights: Weights, config_text: str | None, feed: Feed, existing: Sequence[str]) -> Output:
    config = _parsed(config_text) if config_text else None
    if config is not None:
        weights = _without_tied_embeddings(weights, config)
    groups = in_shards(list(weights), lambda key: size_of(weights[key]))
    names = _shard_names("model", len(groups)) if len(groups) > 1 else ["model.safetensors"]
    if len(groups) > 1 and not set(names).isdisjoint(existing):
        # Replacing shards one by one would leave, for a while, a mixture of two models that loads.
        names = _shard_names(f"model-{secrets.token_hex(4)}", len(groups))
    shards = {name: {key: weights[key] for key in keys} for name, keys in zip(names, groups, strict=True)}
    files = safetensors_files(shards, feed)
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(map(size_of, weights.values()))},
            "weight_map": {key: name for name, shard in shards.items() for key in shard},
        }
        files.append(json_file("model.safetensors.index.json", index))
    if config is not None:
        files.append(json_file(CONFIG, _with_dtype(config, weights)))
    return Output(files, _WEIGHTS)


def _shard_names(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]


def json_file(name: str, document: Mapping[str, Any]) -> File:
    return whole(name, json.dumps(document, indent=2, sort_keys=True).encode() + b"\n")


def _parsed(text: str) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise CorruptCheckpointError("the model's saved config is not a JSON object.")
    return config


def _nested(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config, and those of a composite model's parts."""
    return [config, *(each for each in config.values() if isinstance(each, dict) and "model_type" in each)]


def _without_tied_embeddings(weights: Weights, config: dict[str, Any]) -> Weights:
    """Keep only the first name of an embedding that `from_pretrained` will tie again.

    Other ties may be the user's own, which it would fill with random numbers, so those stay under each name.
    """
    # Before version 5, tying was the default, and defaults are left out of a saved config.
    by_default = str(config.get("transformers_version")).startswith("4.")
    if config.get("tie_word_embeddings", by_default) is not True:
        return weights
    vocabularies = [each.get("vocab_size") for each in _nested(config)]
    first: dict[int, str] = {}
    return {
        key: tensor
        for key, tensor in weights.items()
        if first.setdefault(id(tensor), key) == key or not (tensor.dim() and len(tensor) in vocabularies)
    }


def _with_dtype(config: dict[str, Any], weights: Weights) -> dict[str, Any]:
    """`from_pretrained` casts to the config's dtype, which training with a cast model leaves stale."""
    elements: Counter[str] = Counter()
    for tensor in weights.values():
        if tensor.is_floating_point() and tensor.itemsize > 1:
            elements[dtype_name(tensor.dtype)] += tensor.numel()
    for dtype, _ in elements.most_common(1):
        config.setdefault("dtype", dtype)
        for each in _nested(config):
            each.update({key: dtype for key in ("dtype", "torch_dtype") if key in each})
    return config
