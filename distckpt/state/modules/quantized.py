"""The 4-bit layers of bitsandbytes, which save their scales and have no code to load them."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from distckpt.state.torch_private import imported


def layers(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Those that have been quantized, by prefix."""
    kind = imported("bitsandbytes.nn.modules", "Linear4bit")
    return {
        prefix: module
        for prefix, module in modules.items()
        if isinstance(module, kind) and getattr(module.weight, "quant_state", None) is not None
    }


def load_scales(
    layer: Any, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *_: Any
) -> None:
    """A load pre-hook. It gives the layer the saved scales, as `Params4bit.from_prequantized` would."""
    start, weight = f"{prefix}weight.", layer.weight
    saved = {key.removeprefix(start): state.pop(key) for key in list(state) if key.startswith(start)}
    if not saved:
        missing += [start + key for key in weight.quant_state.as_dict(packed=True)]
        return
    scales = type(weight.quant_state).from_dict(saved, weight.device)
    if scales.shape != weight.quant_state.shape:
        raise RuntimeError(f"{prefix}weight has the shape {tuple(scales.shape)} in the checkpoint")
    layer.quant_state = weight.quant_state = scales
    weight.blocksize, weight.quant_type = scales.blocksize, scales.quant_type
    weight.compress_statistics = scales.nested
