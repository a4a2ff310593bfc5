"""Tensors to read an optimizer's state into. What was saved decides which there are."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from distckpt.format.index import Sharing
from distckpt.format.memory import Unusable
from distckpt.state import torch_private
from distckpt.state.fsdp1 import member_shards, run_of
from distckpt.state.models import Part
from distckpt.state.saved import STATE, SavedOptimizer, top_tensors
from distckpt.state.shards import on_xla
from distckpt.state.targets import LoadTargets

KERNEL_CHOICES = ("foreach", "fused", "capturable")
"""Options that suit the device rather than describe the run. The loading script's count."""

_COUNTERS = ("step", "mu_product")
"""State that torch keeps on the CPU unless the kernel needs it. The device decides how it is rounded."""


class StateTargets:
    """Reuses the tensors that the optimizer has, where they fit, so that a load takes no more memory."""

    def __init__(
        self,
        load: LoadTargets,
        source: SavedOptimizer,
        optimizer: torch.optim.Optimizer,
        new: Callable[[str], torch.Tensor],
    ) -> None:
        self.new = new
        """Makes a tensor that belongs to no parameter."""
        self._intake = load
        self._source = source
        self._counts_on_device = isinstance(optimizer, torch.optim.ASGD)
        self._reused: set[int] = set()

    def options(self, index: int, group: Mapping[str, Any], shared: bool) -> dict[str, Any]:
        """A group's options as they will be. A tensor stays the same one, which a captured step holds.

        With `shared`, other live groups follow the saved group `index` too.
        """
        names = top_tensors(self._source.groups[index])

        def place(key: str) -> torch.Tensor:
            live = group.get(names.get(key, ""))
            if (tensor := self._reuse(key, live)) is not None:
                return tensor
            like = live if isinstance(live, torch.Tensor) else group.get("lr")
            return self._intake.fresh(key, like.device) if isinstance(like, torch.Tensor) else self.new(key)

        if shared:
            self._intake.forget(names)

        saved = self._source.options(index, place)
        chosen = {key: group[key] for key in KERNEL_CHOICES if key in group}
        if saved.get("capturable") is True and not any(p.is_cpu or on_xla(p) for p in group["params"]):
            # torch.compile turns it on behind the script's back, but only in an optimizer without state.
            chosen.pop("capturable", None)
        return saved | chosen

    def states(
        self,
        parameter: torch.Tensor,
        parts: list[Part],
        fitting: list[Part],
        group: Mapping[str, Any],
        live: Mapping[Any, Any],
    ) -> list[dict[Any, Any]]:
        """The state of each part that fits. Those of a flat parameter share the tensors that mirror it."""
        names = [top_tensors(self._source.parameters[part.name].state) for part in fitting]
        if len(parts) > 1 and not (len(fitting) == len(parts) and all(names)):
            live = {}  # members with no saved state start from zeros
        flat: dict[str, torch.Tensor] = {}
        load, misfits = self._intake, len(self._intake.mismatched)
        states = [
            self._source.state(
                part.name, partial(self._place, parameter, part, own, group, live, flat), parameter
            )
            for part, own in zip(fitting, names, strict=True)
        ]
        for part, state in zip(fitting, states, strict=True):
            for name, value in state.items() if part.member is not None else ():
                if (
                    isinstance(value, torch.Tensor)
                    and load.locator.is_composite(value)
                    and value.shape != parameter.shape
                ):
                    load.misfit(
                        f"{STATE}{part.name}.{name}",
                        tuple(value.shape),
                        f"FSDP's flat {tuple(parameter.shape)}",
                    )
        return states if len(load.mismatched) == misfits else [{}]  # it starts afresh

    def _place(
        self,
        parameter: torch.Tensor,
        part: Part,
        names: dict[str, str],
        group: Mapping[str, Any],
        live: Mapping[Any, Any],
        flat: dict[str, torch.Tensor],
        key: str,
    ) -> torch.Tensor:
        load, name = self._intake, names.get(key)
        dtype, shape = load.spec(key)
        if name in _COUNTERS and shape in ((), (1,)):
            beside = self._counts_on_device or group.get("capturable") or group.get("fused")
            old = live.get(name)
            if beside and getattr(old, "device", None) != parameter.device:
                old = None
            tensor = self._reuse(key, old)
            return load.fresh(key, parameter.device if beside else "cpu") if tensor is None else tensor
        if part.member is not None and shape == part.member.shape:
            label = name or key.rpartition(f"{part.name}.")[2]
            if label not in flat:
                old = live.get(label)
                fits = isinstance(old, torch.Tensor) and (old.dtype, old.shape) == (dtype, (part.elements,))
                flat[label] = (
                    live[label] if fits else torch.zeros(part.elements, dtype=dtype, device=parameter.device)
                )
            load.bind(key, member_shards(part.member, run_of(part.member, flat[label]), 0))
            return flat[label]
        if (tensor := self._reuse(key, live.get(name))) is not None:
            return tensor
        if is_lazy(parameter) or parameter.is_meta:
            return load.fresh(key, "cpu" if parameter.is_meta else parameter.device)
        if shape == parameter.shape and (
            load.strides(key) is None or load.locator.is_dtensor(parameter) or on_xla(parameter)
        ):
            tensor = self._mirror(parameter, dtype)
        elif load.locator.is_dtensor(parameter) and len(shape) == parameter.ndim:
            tensor = _factor(parameter, dtype, shape)
        else:
            return load.fresh(key, parameter.device)
        load.bind(key, load.locator.locate(tensor, Sharing.COMPARED))
        return tensor

    def _reuse(self, key: str, live: Any) -> torch.Tensor | None:
        if not isinstance(live, torch.Tensor) or id(live) in self._reused:
            return None
        try:
            shards = self._intake.locator.locate(live, Sharing.COMPARED)
        except Unusable:
            return None
        if (shards.dtype, shards.shape) != self._intake.spec(key):
            return None
        if self._intake.strides(key) not in (None, live.stride()) and not (shards.spread or on_xla(live)):
            return None
        self._reused.add(id(live))
        self._intake.bind(key, shards)
        return live

    def _mirror(self, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self._intake.locator.is_composite(parameter):
            return self._intake.composites.dense_like(parameter, dtype)
        if on_xla(parameter):
            from distckpt.process.xla_private import empty_like

            return empty_like(parameter, dtype)
        if dtype == parameter.dtype and self._intake.locator.is_dtensor(parameter):
            return torch_private.dtensor_like(
                parameter, torch.empty_like(torch_private.local_tensor(parameter))
            )
        return torch.empty_like(parameter, dtype=dtype)


def _factor(parameter: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Made as Adafactor makes its row and column variances, so that it gets their placements."""
    return parameter.detach().new_zeros(shape, dtype=dtype)
