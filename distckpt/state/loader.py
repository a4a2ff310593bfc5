"""Data loaders as items of the state."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from distckpt.errors import UnsupportedValueError
from distckpt.format.index import Sharing
from distckpt.state import loader_resumable, loader_torchdata
from distckpt.state.adapter import Adapter, Context, Restore
from distckpt.state.intake import Intake
from distckpt.state.loader_resumable import ResumableLoader
from distckpt.state.stateful import StatefulAdapter


def loader_adapter(name: str, obj: Any, context: Context) -> Adapter | None:
    """The adapter of a data loader, or None for anything else. One that has no position is refused."""
    if isinstance(obj, ResumableLoader):
        return _ResumableAdapter(name, obj, context)
    if not isinstance(obj, DataLoader):
        return None
    torchdata = sys.modules.get("torchdata.stateful_dataloader")
    if torchdata is not None and isinstance(obj, torchdata.StatefulDataLoader):
        return _TorchdataAdapter(name, obj, context)
    if hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict"):
        return LoaderAdapter(name, obj, context)
    raise UnsupportedValueError(
        f"state[{name!r}] is a plain DataLoader, which does not know its position, so a resumed run would "
        "start its epoch again. Use distckpt.ResumableLoader, or torchdata's StatefulDataLoader."
    )


class LoaderAdapter(StatefulAdapter):
    sharing = Sharing.PER_RANK

    def reusable(self) -> None:
        """Tensors in a loader's state may be shared with its workers, and asking for them may start those."""

    def misfits(self, state: Any) -> dict[str, str]:
        return {}

    def _restore(self, intake: Intake, value: Any) -> Restore:
        if reasons := self.misfits(value):
            # Part of a position is no position: with strict=False the loader stays as it is.
            intake.targets.clear()
            intake.mismatched.update(reasons)
            return intake.finish(lambda: None)
        return super()._restore(intake, value)


class _ResumableAdapter(LoaderAdapter):
    sharing = Sharing.COMPARED

    def misfits(self, state: Any) -> dict[str, str]:
        return loader_resumable.misfits(self.obj, state if isinstance(state, Mapping) else {})


class _TorchdataAdapter(LoaderAdapter):
    def get(self) -> Any:
        return loader_torchdata.get_position(self.obj)

    def put(self, value: Any) -> None:
        loader_torchdata.set_position(self.obj, value)

    def misfits(self, state: Any) -> dict[str, str]:
        return loader_torchdata.misfits(self.obj, state)
