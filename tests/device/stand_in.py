"""Builds and registers the accelerator in stand_in.cpp, as `torch.standin`. It is no GPU."""

import functools
import os
import subprocess
import types
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import accelerator

NAME = "standin"
SOURCE = Path(__file__).with_suffix(".cpp")
LIBRARY = Path(__file__).parents[2] / "build" / f"stand_in-{torch.__version__}.so"


def build():
    if LIBRARY.exists() and LIBRARY.stat().st_mtime > SOURCE.stat().st_mtime:
        return
    LIBRARY.parent.mkdir(exist_ok=True)
    home = Path(torch.__file__).parent
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", LIBRARY]
    subprocess.run([*command, f"-isystem{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"], check=True)


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return accelerator.current_device_index() if index is None else index


class _Event:
    """FSDP names this class in annotations, so a function would not do."""

    def __new__(cls, **_):
        return torch.Event(NAME)


class _Module(types.ModuleType):
    """The part of `torch.cuda` that torch asks of any accelerator."""

    Event = _Event
    current_device = staticmethod(accelerator.current_device_index)
    current_stream = staticmethod(accelerator.current_stream)
    set_device = staticmethod(accelerator.set_device_index)
    synchronize = staticmethod(accelerator.synchronize)

    def __init__(self):
        super().__init__(f"torch.{NAME}")
        self.generators = [torch.Generator(), torch.Generator()]

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return len(self.generators)

    def device(self, device):
        return accelerator.device_index(_index(device))

    def Stream(self, device=None, priority=0):
        return torch.Stream(torch.device(NAME, _index(device)))

    def stream(self, stream):
        return nullcontext() if stream is None else stream

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def manual_seed_all(self, seed):
        for generator in self.generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generators[_index(device)].get_state()

    def set_rng_state(self, state, device=None):
        self.generators[_index(device)].set_state(state)


@functools.cache
def register():
    """For good: a process has one accelerator. The result holds the kernels, which go when it does."""
    torch.ops.load_library(LIBRARY)
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, module := _Module())
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

    def draw(op, tensor, *arguments, generator=None):
        on_host = torch.empty_like(tensor, device="cpu")
        return tensor.copy_(op(on_host, *arguments, generator=module.generators[tensor.device.index]))

    kernels, aten = torch.library.Library("aten", "IMPL"), torch.ops.aten
    for op in (aten.uniform_.default, aten.normal_.default, getattr(aten.random_, "from")):
        kernels.impl(op, functools.partial(draw, op), "PrivateUse1")
    return kernels


if __name__ == "__main__":
    build()
