"""Data loaders as items of the state."""

from collections.abc import Mapping
from typing import Any

from distckpt.format.index import Sharing
from distckpt.state.adapter import Restore
from distckpt.state.loaders import resumable, torchdata
from distckpt.state.targets import LoadTargets
from distckpt.state.values.adapter import StatefulAdapter


class LoaderAdapter(StatefulAdapter):
    sharing = Sharing.PER_RANK

    def reusable(self) -> None:
        """Tensors in a loader's state may be shared with its workers, and asking for them may start those."""

    def misfits(self, state: Any) -> dict[str, str]:
        return {}

    def _restore(self, load: LoadTargets, value: Any) -> Restore:
        if reasons := self.misfits(value):
            # Part of a position is no position: with strict=False the loader stays as it is.
            load.targets.clear()
            load.mismatched.update(reasons)
            return load.finish(lambda: None)
        return super()._restore(load, value)


class ResumableAdapter(LoaderAdapter):
    sharing = Sharing.COMPARED

    def misfits(self, state: Any) -> dict[str, str]:
        return resumable.misfits(self.obj, state if isinstance(state, Mapping) else {})


class TorchdataAdapter(LoaderAdapter):
    def get(self) -> Any:
        return torchdata.get_position(self.obj)

    def put(self, value: Any) -> None:
        torchdata.set_position(self.obj, value)

    def misfits(self, state: Any) -> dict[str, str]:
        return torchdata.misfits(self.obj, state)
