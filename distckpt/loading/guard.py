"""Tensors are read in place, so a load that fails may already have changed them."""

from collections.abc import Mapping

from distckpt.errors import CheckpointError
from distckpt.state import rng
from distckpt.state.adapter import Restore


class PartialLoadGuard:
    """The items that a failed load may have left partly overwritten, until a later one has filled them."""

    def __init__(self) -> None:
        self.overwritten: dict[str, set[str]] = {}
        """For each such item, the keys that no failed load had anything for."""

    def begin(self, restores: Mapping[str, Restore]) -> None:
        for name, restore in restores.items():
            if restore.targets and name != rng.NAME:
                self.overwritten[name] = self.overwritten.get(name, _unfilled(restore)) & _unfilled(restore)

    def end(self, restores: Mapping[str, Restore]) -> None:
        for name, restore in restores.items():
            if _unfilled(restore) <= self.overwritten.get(name, set()):
                self.overwritten.pop(name, None)

    def require_intact(self) -> None:
        if self.overwritten:
            items = ", ".join(map(repr, self.overwritten))
            raise CheckpointError(
                f"a load that failed may have left {items} partly overwritten. "
                "Load a checkpoint that has all of that, or build the objects and the manager again."
            )


def _unfilled(restore: Restore) -> set[str]:
    return {*restore.missing, *restore.mismatched, *restore.verdict.missing, *restore.verdict.mismatched}
