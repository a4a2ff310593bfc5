"""Learning-rate schedulers, whose lists have an entry for each of the optimizer's groups."""

from collections.abc import Sequence
from typing import Any

from distckpt.state.adapter import Restore
from distckpt.state.targets import LoadTargets
from distckpt.state.values.adapter import StatefulAdapter

_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


class SchedulerAdapter(StatefulAdapter):
    """Where a load moves an optimizer's groups, their entries move with them."""

    def _restore(self, load: LoadTargets, value: Any) -> Restore:
        # An optimizer's load_state_dict replaces this list, and the optimizer may not have been prepared yet.
        groups = getattr(getattr(self.obj, "optimizer", None), "param_groups", None)

        def apply() -> None:
            if pairs := self.models.regrouped.get(id(groups)):
                _regroup(value, self.get(), pairs)
            self.put(value)

        return load.finish(apply)


def _regroup(saved: Any, live: Any, pairs: Sequence[int | None]) -> None:
    """A new group keeps the entry that the script gave it."""
    if not (isinstance(saved, dict) and isinstance(live, dict)):
        return
    for key in _BY_GROUP:
        old, own = saved.get(key), live.get(key)
        if isinstance(old, list) and isinstance(own, list) and len(own) == len(pairs):
            saved[key] = [
                new if at is None or at >= len(old) else old[at] for at, new in zip(pairs, own, strict=True)
            ]
    for inner in zip(saved.get("_schedulers", ()), live.get("_schedulers", ()), strict=False):
        _regroup(*inner, pairs)
