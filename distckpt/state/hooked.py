"""State that a trainer's integration gathers and hands back itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distckpt.state.values.adapter import StatefulAdapter


@dataclass
class Hooked:
    """An item that `gather` gives at a save, and that a load leaves in `loaded`.

    On a new number of ranks, each rank gets its own copy or else rank 0's, and the integration adapts it.
    """

    gather: Callable[[], Any]
    loaded: Any = None


class HookedAdapter(StatefulAdapter):
    handles_resize = True

    def get(self) -> Any:
        return self.obj.gather()

    def put(self, value: Any) -> None:
        self.obj.loaded = value
