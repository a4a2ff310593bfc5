"""The process's random number generators: Python's, NumPy's, torch's and the devices'."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash

from distckpt.format.index import Sharing
from distckpt.format.snapshot import ItemSnapshot, SavedItem
from distckpt.state.adapter import VALUE, Adapter, Capture, Context, Restore
from distckpt.state.saved import whole_value
from distckpt.state.targets import LoadTargets, malformed

NAME = "rng"

HostState = tuple[Any, Any, torch.Tensor]


class RngAdapter(Adapter):
    handles_resize = True

    def __init__(self, context: Context) -> None:
        self.context = context

    def capture(self) -> ItemSnapshot:
        capture = Capture(NAME, VALUE, allow_pickle=False)
        capture.add(VALUE, _get(), Sharing.PER_RANK, path="")
        return capture.snapshot

    def prepare(self, saved: SavedItem) -> Restore:
        load = LoadTargets(saved, allow_pickle=False)
        state = whole_value(load)
        if not isinstance(state, dict) or not isinstance(state.get("torch"), torch.Tensor):
            raise malformed("it lacks torch's random state")
        rank = self.context.rank
        return load.finish(partial(_set, state) if rank < saved.world_size else partial(_seed, state, rank))


def host_state() -> HostState:
    """That of Python's, NumPy's and torch's CPU generators, which datasets and samplers draw from."""
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def set_host_state(state: HostState) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


@contextmanager
def preserved(generators: Iterable[torch.Generator] = (), *, devices: bool = False) -> Iterator[None]:
    """Undo what the block draws from the host's generators, from `generators`, and perhaps on devices."""
    host, on_devices = host_state(), _device_state() if devices else {}
    states = [(generator, generator.get_state()) for generator in generators]
    try:
        yield
    finally:
        set_host_state(host)
        _set_device_state(on_devices)
        for generator, state in states:
            generator.set_state(state)


def xla_seed_kept() -> AbstractContextManager[None]:
    """Each step that XLA ends advances its seed."""
    return nullcontext() if (xla := _xla()) is None else xla.seed_kept()


def _get() -> dict[str, Any]:
    (version, words, gauss), numpy, cpu = host_state()
    python = version, np.array(words, np.uint32), gauss
    return {"python": python, "numpy": numpy, "torch": cpu, **_device_state()}


def _device_state() -> dict[str, Any]:
    state: dict[str, Any] = {}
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
        set_host_state(((version, tuple(words.tolist()), gauss), state["numpy"], state["torch"]))
        _set_device_state(state)
    except (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise malformed(f"its random state was refused: {error!r:.200}") from error


def _set_device_state(state: dict[str, Any]) -> None:
    if "devices" in state:
        _set_devices(**state["devices"])
    if "xla" in state and (xla := _xla()) is not None:
        xla.set_seed(*state["xla"])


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
    from distckpt.process import xla

    return xla if xla.in_use() else None


def seed_rng(seed: bytes) -> None:
    """Seed the three from 24 bytes. All are Mersenne Twisters, so each needs a part of its own."""
    random.seed(seed[:8])
    np.random.seed(np.frombuffer(seed[8:16], "<u4"))
    # Not torch.manual_seed, which would reseed the accelerators too.
    torch.default_generator.manual_seed(int.from_bytes(seed[16:24], "little"))
