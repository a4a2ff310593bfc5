"""The states of random generators, as plain values: a generator is built before any tensor has been read."""

import random
from typing import Any

import numpy as np
import torch

_ALGORITHMS: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
KINDS: dict[type, str] = {
    random.Random: "python",
    torch.Generator: "torch",
    np.random.Generator: "numpy",
    np.random.RandomState: "numpy_legacy",
    np.random.SeedSequence: "numpy_seed",
    **dict.fromkeys(_ALGORITHMS.values(), "numpy_bits"),
}


def state_of(generator: Any) -> Any:
    """None for one of NumPy's with an algorithm from elsewhere."""
    kind = KINDS[type(generator)]
    if kind == "python":
        return generator.getstate()
    if kind == "torch":
        return [str(generator.device), bytes(generator.get_state().tolist())]
    if kind == "numpy_seed":
        return _listed(generator.state)
    if kind == "numpy_legacy":
        state = generator.get_state(legacy=False)
        return _listed(state) if state["bit_generator"] in _ALGORITHMS else None
    bits = _bits(generator)
    # `spawn` draws on the seed sequence, which counts its children.
    seed = getattr(bits, "seed_seq", None)
    seed = state_of(seed) if type(seed) is np.random.SeedSequence else None
    return [_listed(bits.state), seed] if type(bits) in KINDS else None


def build(kind: str, state: Any) -> Any:
    """From an untrusted state."""
    if kind == "python":
        generator: Any = random.Random(0)
        generator.setstate(state)
    elif kind == "torch":
        device, data = state
        generator = torch.Generator(device)
        generator.set_state(torch.frombuffer(bytearray(b"" + data), dtype=torch.uint8))
    elif kind == "numpy_seed":
        if not 4 <= state["pool_size"] <= 4096:
            raise ValueError("a seed sequence's pool is out of range")
        generator = np.random.SeedSequence(**state)
    elif kind == "numpy_legacy":
        generator = np.random.RandomState(_algorithm(state)(0))
        generator.set_state(state)
    elif kind in ("numpy", "numpy_bits"):
        position, seed = state
        generator = _algorithm(position)(0 if seed is None else build("numpy_seed", seed))
        generator.state = position
        return np.random.Generator(generator) if kind == "numpy" else generator
    else:
        raise ValueError(f"unknown generator {kind!r:.50}")
    return generator


def can_follow(live: Any, saved: Any) -> bool:
    """Whether `follow` can make one generator go on as another of its type would."""
    kind = KINDS[type(live)]
    if kind == "torch":
        return bool(live.device.type == saved.device.type)
    if kind == "numpy_legacy":
        return bool(state_of(saved)["bit_generator"] == live.get_state(legacy=False)["bit_generator"])
    return kind != "numpy" or type(live.bit_generator) is type(saved.bit_generator)


def follow(live: Any, saved: Any) -> None:
    kind = KINDS[type(live)]
    if kind == "python":
        live.setstate(saved.getstate())
    elif kind == "torch":
        live.set_state(saved.get_state())
    elif kind == "numpy_legacy":
        live.set_state(saved.get_state(legacy=False))
    elif kind == "numpy_seed":
        live.__init__(**saved.state)
    else:
        _bits(live).__setstate__(_bits(saved).__getstate__())


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _algorithm(state: Any) -> Any:
    # NumPy would take any position, and then read past the end of its buffer.
    name = state["bit_generator"]
    if (name == "MT19937" and not 0 <= state["state"]["pos"] <= 624) or (
        name == "Philox" and not 0 <= state["buffer_pos"] <= 4
    ):
        raise ValueError("a generator's position is out of range")
    return _ALGORITHMS[name]


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(each) for key, each in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
