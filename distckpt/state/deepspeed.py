"""DeepSpeed keeps master weights, and under ZeRO-3 all weights, where no adapter finds them."""

from typing import Any

from torch import nn

from distckpt.errors import UnsupportedValueError
from distckpt.state.adapter import Adapter, Context
from distckpt.state.models import Models

_ENGINES = {"DeepSpeedEngine", "InferenceEngine", "DeepSpeedOptimizer", "ZeROOptimizer"}


def claim(name: str, obj: Any, context: Context, models: Models) -> Adapter | None:
    is_module = isinstance(obj, nn.Module)
    for kind in dict.fromkeys(map(type, obj.modules() if is_module else [obj])):
        if any(
            each.__name__ in _ENGINES and each.__module__.startswith("deepspeed") for each in kind.__mro__
        ):
            raise _refusal(f"state[{name!r}] {'is' if kind is type(obj) else 'holds'} a {kind.__name__}")
    for key, parameter in obj.named_parameters() if is_module else ():
        if hasattr(parameter, "ds_id"):
            raise _refusal(f"in state[{name!r}], {key!r} is partitioned by ZeRO-3")
    return None


def unwrap(obj: Any) -> Any:
    return obj


def wrap(obj: Any, adapter: Adapter) -> Adapter:
    return adapter


def _refusal(problem: str) -> Exception:
    return UnsupportedValueError(
        f"{problem}, and distckpt cannot save the state that DeepSpeed keeps. "
        "Use the engine's own save_checkpoint and load_checkpoint, or train with fully_shard."
    )
