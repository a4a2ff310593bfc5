"""Adapters for the Accelerator and for what it has prepared."""

from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderAdapter
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from distckpt.errors import UnsupportedValueError
from distckpt.state.accelerate.position import Position
from distckpt.state.adapter import Adapter, Context, Restore, Wrapping
from distckpt.state.loaders.adapter import LoaderAdapter
from distckpt.state.models import Models
from distckpt.state.targets import LoadTargets
from distckpt.state.values.adapter import StatefulAdapter

_OTHER_ENGINES = ("DEEPSPEED", "MEGATRON_LM")


def unwrap(obj: Any) -> Any:
    """The optimizer or scheduler inside a prepared one, which adds no state of its own."""
    while isinstance(obj, AcceleratedOptimizer | AcceleratedScheduler):
        if isinstance(obj, AcceleratedScheduler):
            obj = obj.scheduler
        else:
            _refuse_other_engines(obj.accelerator_state)
            obj = obj.optimizer
    return obj


def claim(name: str, obj: Any, context: Context, models: Models) -> Adapter | None:
    """The adapter of an Accelerator or a prepared loader. From now on, the loader counts its batches."""
    if isinstance(obj, Accelerator):
        _refuse_other_engines(obj.state)
        return AcceleratorAdapter(name, obj, context, models)
    if isinstance(obj, DataLoaderAdapter) or _is_xla_loader(obj):
        return _PreparedLoader(name, Position(obj), context, models)
    return None


def wrap(obj: Any, adapter: Adapter) -> Adapter:
    """`adapter`, made busy during gradient accumulation if `obj` is a prepared optimizer."""
    return _Accumulating(adapter, obj.gradient_state) if isinstance(obj, AcceleratedOptimizer) else adapter


class AcceleratorAdapter(StatefulAdapter):
    """What only the Accelerator holds. Whatever it has prepared is an item of its own."""

    def get(self) -> Any:
        scaler = self.obj.scaler
        return {
            "step": self.obj.step,
            "scaler": None if scaler is None else scaler.state_dict(),
            "registered": [each.state_dict() for each in self.obj._custom_objects],
        }

    def put(self, value: Any) -> None:
        self.obj.step = value["step"]
        self.obj.sync_gradients = True  # as at every save
        # A scaler only guards fp16 against underflow, so a run may gain or lose one with its hardware.
        if self.obj.scaler is not None and value["scaler"]:
            self.obj.scaler.load_state_dict(value["scaler"])
        for each, state in zip(self.obj._custom_objects, value["registered"], strict=False):
            each.load_state_dict(state)

    def busy(self) -> str | None:
        return _accumulating(self.obj.gradient_state)

    def _restore(self, load: LoadTargets, value: Any) -> Restore:
        if not isinstance(value, Mapping) or value.keys() != {"step", "scaler", "registered"}:
            load.targets.clear()
            return load.wrong_kind("an Accelerator")
        saved, live = len(value["registered"]), len(self.obj._custom_objects)
        load.missing = [f"registered.{index}" for index in range(saved, live)]
        load.unclaimed = [f"registered.{index}" for index in range(live, saved)]
        return super()._restore(load, value)


class _PreparedLoader(LoaderAdapter):
    def misfits(self, state: Any) -> dict[str, str]:
        if not isinstance(state, Mapping) or not isinstance(saved := state.get("layout"), Mapping):
            return {"": "saved something else, expected a data loader that accelerate has prepared"}
        return {
            key: f"saved {saved.get(key)!r:.50}, expected {expected}"
            for key, expected in self.obj.layout().items()
            if saved.get(key) != expected
        }


class _Accumulating(Wrapping):
    def __init__(self, inner: Adapter, gradient_state: Any) -> None:
        super().__init__(inner)
        self._gradient_state = gradient_state

    def busy(self) -> str | None:
        return _accumulating(self._gradient_state) or self.inner.busy()


def _accumulating(gradient_state: Any) -> str | None:
    if gradient_state.sync_gradients:
        return None
    return (
        "accelerate is in the middle of accumulating gradients, and gradients are not saved. "
        "Save under `if accelerator.sync_gradients:`, or call maybe_save, which waits for it"
    )


def _is_xla_loader(obj: Any) -> bool:
    # accelerate defines the class only where it finds torch_xla.
    return any(kind.__name__ == "MpDeviceLoaderWrapper" for kind in type(obj).__mro__)


def _refuse_other_engines(state: Any) -> None:
    if (engine := state.distributed_type.name) in _OTHER_ENGINES:
        raise UnsupportedValueError(
            f"accelerate is running {engine}, which keeps parameters and optimizer state where distckpt "
            "cannot see them. Use accelerator.save_state, or train with DDP or FSDP."
        )
