"""A loader that Lightning Fabric has set up. It does not count its batches, so it is given a subclass."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from distckpt.state.adapter import Context
from distckpt.state.loaders import marks
from distckpt.state.loaders.adapter import LoaderAdapter
from distckpt.state.models import Models
from distckpt.state.rng import preserved, set_host_state


class FabricLoaderAdapter(LoaderAdapter):
    def __init__(self, name: str, obj: Any, context: Context, models: Models) -> None:
        super().__init__(name, obj, context, models)
        kind: Any = type(obj)
        if not issubclass(kind, _Counting):
            obj.__class__ = _counting(kind)

    def get(self) -> Any:
        loader, inner = self.obj, [self.obj._dataloader]
        position = loader._distckpt_loaded or loader._distckpt_epoch
        if position is None:
            position = {"epoch": loader._num_iter_calls, "mark": marks.take(inner, False), "since": None}
        elif not loader._distckpt_loaded and marks.is_stateful(inner[0]):
            position = position | {"mark": marks.take(inner, True), "since": 0}
        return position | {"layout": self._layout()}

    def put(self, value: Any) -> None:
        self.obj._distckpt_loaded, self.obj._distckpt_epoch = dict(value), None

    def misfits(self, state: Any) -> dict[str, str]:
        if not isinstance(state, Mapping) or state.keys() != {"epoch", "mark", "since", "layout"}:
            return {"": "saved something else, expected a data loader that Fabric has set up"}
        if state["layout"] != self._layout():
            return {"layout": f"saved {state['layout']!r:.200}, expected {self._layout()}"}
        return {}

    def _layout(self) -> dict[str, Any]:
        try:
            length = len(self.obj)
        except TypeError:
            length = None
        return {"batches": length, **marks.layout([self.obj._dataloader])}


class _Counting:
    _distckpt_loaded: dict[str, Any] | None = None
    """The position for the next iteration to return to."""
    _distckpt_epoch: dict[str, Any] | None = None
    """That of the iteration under way."""
    _dataloader: Any
    _num_iter_calls: int

    def __iter__(self) -> Iterator[Any]:
        inner = self._dataloader
        batches = super().__iter__()  # type: ignore[misc]  # a generator, which has done nothing yet
        position, self._distckpt_loaded = self._distckpt_loaded, None
        if position is not None:
            self._num_iter_calls = position["epoch"]
            with preserved():
                if position["epoch"] and inner.persistent_workers:
                    iter(inner)  # they draw a seed only in their first epoch
                marks.apply([inner], position["mark"])
                set_host_state(position["mark"]["rng"])
                marks.pass_over(batches, position["since"] or 0)
        if position is None or position["since"] is None:
            position = {"epoch": self._num_iter_calls, "mark": marks.take([inner], False), "since": 0}
        for batch in batches:
            position["since"] += 1
            self._distckpt_epoch = position
            yield batch
        self._distckpt_epoch = None


@cache
def _counting(kind: Any) -> type:
    return type(kind.__name__, (_Counting, kind), {})
