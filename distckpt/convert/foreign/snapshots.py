"""Snapshots of state dicts that come from another format, with no live object behind them."""

from collections.abc import Mapping
from typing import Any

from distckpt.format.index import Sharing
from distckpt.format.snapshot import Field, ItemSnapshot
from distckpt.state.adapter import MODULE, OPTIMIZER, Capture
from distckpt.state.optimizers.adapter import group_options
from distckpt.state.saved import EXTRA, GROUP, LOOSE, STATE
from distckpt.state.values.adapter import capture_value


def module_snapshot(name: str, state_dict: Mapping[str, Any]) -> ItemSnapshot:
    """Tensors that share their memory are stored as tied."""
    capture = Capture(name, MODULE, allow_pickle=False)
    for key, value in state_dict.items():
        capture.add(key, value, Sharing.COMPARED)
    return capture.snapshot


def optimizer_snapshot(name: str, state_dict: Mapping[str, Any]) -> ItemSnapshot:
    """`state_dict` is torch's form, with parameter names in place of numbers."""
    capture = Capture(name, OPTIMIZER, allow_pickle=False)
    states = dict(state_dict["state"])
    for index, group in enumerate(state_dict["param_groups"]):
        capture.add(f"{GROUP}{index}", group_options(group), Sharing.COMPARED)
        for parameter in dict.fromkeys(group["params"]):
            key = STATE + parameter
            capture.forget_ties()  # a step count that parameters shared would advance once for each
            capture.add(key, dict(states.pop(parameter, {})), Sharing.COMPARED)
            fields = capture.snapshot.fields
            fields[key] = Field([index, None, fields[key].tree], Sharing.COMPARED)
    for parameter, value in state_dict.get("parameters", {}).items():
        capture.add(LOOSE + parameter, value, Sharing.COMPARED)
    extra = {
        key: value for key, value in state_dict.items() if key not in ("state", "param_groups", "parameters")
    }
    if extra or states:
        capture.add(EXTRA, {**extra, "state": states}, Sharing.COMPARED)
    return capture.snapshot


def value_snapshot(name: str, value: Any) -> ItemSnapshot:
    """For a dict, a tensor, or any other object's state dict."""
    return capture_value(name, value, Sharing.COMPARED, allow_pickle=False)[0]
