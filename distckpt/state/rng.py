"""The process's random number generators: Python's, NumPy's, torch's and the devices'."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash

from distckpt.format.index import Sharing
from distckpt.format.snapshot import ItemSnapshot, SavedItem
from distckpt.state.adapter import Adapter, Context, Restore
from distckpt.state.capture import Capture
from distckpt.state.intake import VALUE, Intake, malformed
from distckpt.state.reading import whole_value

NAME = "rng"


class RngAdapter(Adapter):
    handles_resize = True

    def __init__(self, context: Context) -> None:
        self.context = context

    def capture(self) -> ItemSnapshot:
        capture = Capture(NAME, VALUE, allow_pickle=False)
        capture.add(VALUE, _get(), Sharing.PER_RANK, path="")
        return capture.snapshot

    def prepare(self, saved: SavedItem) -> Restore:
        intake = Intake(saved, allow_pickle=False)
        state = whole_value(intake)
        if not isinstance(state, dict) or not isinstance(state.get("torch"), torch.Tensor):
            raise malformed("it lacks torch's random state")
        rank = self.context.rank
        return intake.finish(partial(_set, state) if rank < saved.world_size else partial(_seed, state, rank))


@contextmanager
def preserved() -> Iterator[None]:
    """Whatever is drawn inside, the generators are afterwards as they were before."""
    state = _get()
    try:
        yield
    finally:
        _set(state)


def _get() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state = {
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    kind, devices = _accelerator()
    if devices is not None and getattr(devices, "is_initialized", lambda: True)():
        # A device's generator lives on the host: asking for its state creates no context there.
        state["devices"] = {
            "type": kind,
            "current": torch.accelerator.current_device_index(),
            "states": [devices.get_rng_state(index) for index in range(devices.device_count())],
        }
    if (xla := _xla()) is not None:
        state["xla"] = xla.get_seed()
    return state


def _set(state: dict[str, Any]) -> None:
    try:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if "devices" in state:
            _set_devices(**state["devices"])
        if "xla" in state and (xla := _xla()) is not None:
            xla.set_seed(*state["xla"])
    except (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise malformed(f"its random state was refused: {error!r:.200}") from error


def _set_devices(type: str, current: int, states: list[torch.Tensor]) -> None:
    kind, devices = _accelerator()
    if kind != type:
        return
    # This rank may have been given another of the host's devices than last time.
    now = torch.accelerator.current_device_index()
    by_index = {**dict(enumerate(states[: devices.device_count()])), now: states[current]}
    for index, state in by_index.items():
        devices.set_rng_state(state, index)


def _seed(first_rank: dict[str, Any], rank: int) -> None:
    """Start a rank that the checkpoint does not know on a stream of its own."""
    seed = xxhash.xxh32_intdigest(first_rank["torch"].numpy().tobytes())
    seed = (seed + rank) % 2**32  # torch's CPU generator and NumPy's take 32 bits
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if (xla := _xla()) is not None:
        xla.set_seed(seed)


def _accelerator() -> tuple[str | None, Any]:
    """The type of this machine's accelerator and its module, such as `torch.cuda`, if it has generators."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or not hasattr(module := torch.get_device_module(device), "get_rng_state"):
        return None, None
    return device.type, module


def _xla() -> Any:
    if "torch_xla" not in sys.modules:
        return None
    from distckpt.runtime import xla

    return xla if xla.in_use() else None
