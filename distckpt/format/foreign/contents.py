"""Finding the model, the optimizer and the rest in whatever a script once saved."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from distckpt.format.reporting import some

EXTRA = "extra"
"""The item that collects loose values, such as the epoch."""

STEP_KEYS = ("step", "global_step", "global_steps", "steps", "iteration", "iter_num", "iter", "epoch")
_MODEL_KEYS = ("state_dict", "model_state_dict", "model_state", "net", "network", "module", "weights")

_WRAPPER = re.compile(
    r"(?:\A|(?<=\.))(_orig_mod|_orig_module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_PACKED = re.compile(r"(\A|\.)(_packed_params|_all_weight_values)\.")
"""Quantized layers keep their weights under these, in tuples and objects, beside their dtypes."""


class Candidate(NamedTuple):
    item: str
    source: str
    value: Any
    container: str = ""
    """What holds its values, if `source` is a list of them."""


def is_module(value: Any) -> bool:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    has_weights = any(isinstance(each, torch.Tensor) or _PACKED.search(key) for key, each in value.items())
    return has_weights and all(_is_module_entry(key, each) for key, each in value.items())


def _is_module_entry(key: Any, value: Any) -> bool:
    if not isinstance(key, str):
        return False
    is_absent = value is None and key.endswith(".bias")
    return (
        isinstance(value, torch.Tensor)
        or is_absent
        or key.endswith("_extra_state")
        or bool(_PACKED.search(key))
    )


def is_optimizer(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and isinstance(groups := value.get("param_groups"), list)
        and isinstance(value.get("state", {}), Mapping)
        and all(isinstance(group, Mapping) and isinstance(group.get("params"), list) for group in groups)
    )


def is_scheduler(value: Any) -> bool:
    return isinstance(value, Mapping) and {"last_epoch", "_last_lr"} <= value.keys()


_ROLES = {"model": is_module, "optimizer": is_optimizer, "scheduler": is_scheduler}


def split(saved: Any, file: str) -> list[Candidate]:
    """The items in one saved object. The only model, optimizer or scheduler among them is named so."""
    loose: dict[Any, Any] = {}
    found = list(_entries(saved, "", file, loose))
    for role, fits in _ROLES.items():
        matching = [index for index, each in enumerate(found) if fits(each.value)]
        if role == "model":
            matching = [index for index in matching if found[index].item in _MODEL_KEYS] or matching
        if len(matching) == 1 and all(each.item != role for each in found):
            found[matching[0]] = found[matching[0]]._replace(item=role)
    if loose:
        found.append(Candidate(EXTRA, f"{file}: {some(loose, 8)}", loose, file))
    return found


def _entries(
    value: Any, name: str, source: str, loose: dict[Any, Any], depth: int = 0
) -> Iterator[Candidate]:
    if not isinstance(value, Mapping | type) and callable(getattr(value, "state_dict", None)):
        value = value.state_dict()
    if any(fits(value) for fits in _ROLES.values()):
        yield Candidate(name, source, value)
    elif isinstance(value, list | tuple) and value and any(all(map(fits, value)) for fits in _ROLES.values()):
        for index, each in enumerate(value):
            yield Candidate(f"{name}_{index}" if index else name, f"{source}[{index}]", each)
    elif isinstance(value, Mapping) and (depth == 0 or (depth < 4 and _is_bundle(value))):
        # A model's own keys may lie at the top, beside the optimizer and the rest.
        weights = {}
        if any("." in str(key) and is_module({key: each}) for key, each in value.items()):
            weights = {
                k: each for k, each in value.items() if k not in STEP_KEYS and _is_module_entry(k, each)
            }
            yield Candidate("model", source, weights)
        # Inner groups come last, so that of two values with one key, theirs is the one renamed.
        for key, each in sorted(value.items(), key=lambda pair: _is_bundle(pair[1])):
            if key not in weights:
                inner = f"{name}_{key}" if name and (key in loose or not _has_model(value)) else key
                yield from _entries(each, inner, f"{source}[{key!r:.100}]", loose, depth + 1)
    elif isinstance(value, Mapping) and value:
        yield Candidate(name, source, value)
    else:
        loose[name if depth else "value"] = value


def _has_model(value: Mapping[Any, Any]) -> bool:
    return any(map(is_module, value.values()))


def _is_bundle(value: Any) -> bool:
    """Whether it is a dict that only groups items, as against being one object's state."""
    optimizers = [is_optimizer(each) for each in value.values()] if isinstance(value, Mapping) else []
    return any(optimizers) and (all(optimizers) or _has_model(value))


def without_wrappers(keys: list[str]) -> tuple[list[str], list[str]]:
    """The keys as the bare model has them, and what was removed.

    A model may have a child called "module", so that goes only from the front of all keys at once.
    """
    prefixes = {f"{found}." for key in keys for found in _WRAPPER.findall(key)}
    plain = [_WRAPPER.sub("", key) for key in keys]
    while plain and all(key.startswith("module.") for key in plain):
        plain = [key.removeprefix("module.") for key in plain]
        prefixes.add("module.")
    return (plain, sorted(prefixes)) if len(set(plain)) == len(keys) else (keys, [])
