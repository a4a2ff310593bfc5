"""What a load does around the adapters: storage for meta tensors, new names, and new shapes."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from distckpt.format.index import Tree
from distckpt.format.snapshot import SavedItem, Targets
from distckpt.loading import pretrained
from distckpt.loading.renaming import Prefixes, Rename, new_name, sources, suggest
from distckpt.loading.views import LiveModule, ModuleView
from distckpt.state.adapter import MODULE, OPTIMIZER, VALUE, Adapter, Restore, innermost
from distckpt.state.meta import Key, MetaTensors
from distckpt.state.modules.adapter import ModuleAdapter
from distckpt.state.optimizers.adapter import OptimizerAdapter
from distckpt.state.saved import STATE
from distckpt.state.targets import entries

logger = logging.getLogger("distckpt")

_UNNAMED = ("#", "unnamed.")
"""How an optimizer's names start where it knows a parameter only by its position."""


@dataclass(frozen=True)
class Changes:
    """How the saved modules differ from the live ones."""

    rename: Rename | None = None
    shapes: Sequence[str] = ()
    """Globs of the live keys whose shape may have changed."""
    foreign: bool = False
    """Whether another tool saved them, by its own conventions."""


NO_CHANGES = Changes()


class Fitting:
    """For one attempt at a load. `saved` gives any item that both the checkpoint and `adapters` have."""

    def __init__(
        self,
        adapters: Mapping[str, Adapter],
        changes: Changes,
        saved: Callable[[str], SavedItem | None],
        fill: Callable[[Mapping[str, Targets]], None],
    ) -> None:
        self._adapters, self._changes, self._saved, self._fill = adapters, changes, saved, fill
        self._modules = {
            name: own for name, each in adapters.items() if isinstance(own := innermost(each), ModuleAdapter)
        }
        self._meta = MetaTensors()
        self._views: dict[str, ModuleView | None] = {}
        self._pending: set[str] = set()
        self._unfilled: set[Key] = set()
        self.reshaped: list[str] = []
        """Each key whose shape has changed, and how."""

    @contextmanager
    def storage_for(self, items: Mapping[str, SavedItem]) -> Iterator[None]:
        """Ahead of all matching, as optimizer state is made beside its parameter. Undone on failure."""
        try:
            for name in items:
                if name in self._modules:
                    self._meta.give_storage(name, self._modules[name].tree)
            yield
        except BaseException:
            self._meta.take_back(self._meta.keys)
            raise
        self._meta.take_back(self._unfilled)

    def prepare(self, name: str, saved: SavedItem) -> Restore:
        adapter, changed = self._adapters[name], self._changes != NO_CHANGES
        if name not in self._modules:
            if (
                changed
                and saved.kind == OPTIMIZER
                and isinstance(optimizer := innermost(adapter), OptimizerAdapter)
            ):
                return self._prepare_optimizer(adapter, optimizer, saved)
            return adapter.prepare(saved)
        self._meta.require_complete(name)
        view = self._view(name, saved) if changed else None
        restore = view.finish(adapter.prepare(view.item())) if view else adapter.prepare(saved)
        if view:
            self.reshaped += [f"{name}/{key} {old} to {new}" for key, (old, new) in view.reshaped.items()]
        if restore.unclaimed:
            restore.verdict.hint = self._hint(name, saved)
        if not self._meta.keys:
            return restore
        self._pending.add(name)
        self._note_unfilled(name, {*restore.missing, *restore.mismatched, *(view.excused if view else ())})
        return replace(restore, apply=partial(self._apply, name, restore))

    def _view(self, name: str, saved: SavedItem | None) -> ModuleView | None:
        """None if the item was not saved as a module or a state dict."""
        if name not in self._views:
            self._views[name] = None
            if saved is not None and (fields := _fields(saved)) is not None:
                live = LiveModule(self._modules[name].tree)
                self._views[name] = view = self._renamed(saved, fields, live, self._changes.rename)
                if self._changes.foreign:
                    view.find_ties(lambda targets: self._fill({name: targets}))
                view.reshape(self._changes.shapes, lambda key: (name, key) in self._meta.keys)
        return self._views[name]

    def _renamed(
        self, saved: SavedItem, fields: Mapping[str, Tree], live: LiveModule, rename: Rename | None
    ) -> ModuleView:
        view = ModuleView(saved, fields, live)
        if rename is not None:
            view.rename(rename)
        if self._changes.foreign:
            pretrained.translate(view)
        return view

    def _hint(self, name: str, saved: SavedItem) -> str:
        given = {} if self._changes.rename is None else self._changes.rename
        if not isinstance(given, Mapping) or (fields := _fields(saved)) is None:
            return ""
        live = LiveModule(self._modules[name].tree)

        def fitting(rename: Prefixes) -> dict[str, str]:
            view = self._renamed(saved, fields, live, rename)
            fit = [key for key in view.fields if key in live.state and view.shape(key) == live.shapes[key]]
            tied = {alias: view.origins[key] for key in fit for alias in live.names.get(key, ())}
            return tied | {key: view.origins[key] for key in fit}

        if len(fitting(given)) == len(live.state):
            return ""
        shapes = dict(zip(fields, map(ModuleView(saved, fields, live).shape, fields), strict=True))
        guesses = [("", prefix) for prefix in pretrained.models_in(live) if self._changes.foreign]
        rename, gain = suggest(given, shapes, live.shapes, fitting, guesses)
        return f"With rename={dict(rename)!r}, {gain} more of the keys of {name!r} would fit." if gain else ""

    def _note_unfilled(self, name: str, keys: Collection[str]) -> None:
        """The key "" stands for all of the item."""
        self._unfilled.update(
            key for key in self._meta.keys if key[0] == name and (key[1] in keys or "" in keys)
        )

    def _apply(self, name: str, restore: Restore) -> None:
        restore.apply()
        self._note_unfilled(name, {*restore.verdict.missing, *restore.verdict.mismatched})
        self._pending.remove(name)
        if self._pending:
            return
        self._meta.take_back(self._unfilled)
        if left := self._meta.taken_back:
            logger.log(
                logging.DEBUG if self._modules[name].context.rank else logging.WARNING,
                "the checkpoint has no values for %.1000s, which stay on the meta device. Load them from "
                "another, or give their own submodules storage with to_empty and initialise them.",
                ", ".join(map("/".join, left)),
            )

    def _prepare_optimizer(self, adapter: Adapter, own: OptimizerAdapter, saved: SavedItem) -> Restore:
        """Its state goes by the names of the parameters, and follows them."""
        views = {name: view for name in self._modules if (view := self._view(name, self._saved(name)))}
        names = [key[len(STATE) :] for key in saved.fields if key.startswith(STATE)]
        pairs, afresh = [], {}
        for name, (view, item, key) in _owners(names, views).items():
            new: str | None = key
            if self._changes.rename is not None and not key.startswith(_UNNAMED):
                new = new_name(self._changes.rename, key)
                new = view.live.parameter_name(new) if view and new else new
            pairs.append((STATE + name, None if new is None else STATE + item + new))
            if view and new in view.reshaped:
                afresh[STATE + item + new] = list(view.reshaped[new][1])
        fields = {key: tree for key, tree in saved.fields.items() if not key.startswith(STATE)}
        fields |= {new: saved.fields[key] for new, key in sources(pairs).items()}
        # Adagrad makes its state when it is built. Others make it anew once it is gone.
        states = getattr(own.local, "state", {}).values()
        steps = [each.get("step") for each in states if isinstance(each, dict) and each]
        for key, shape in afresh.items():
            match fields.pop(key):
                case [group, _, _] if not steps or any(step is None or step != 0 for step in steps):
                    fields[key] = [group, shape, {"dict": []}]
        restore = adapter.prepare(replace(saved, fields=fields))
        return replace(restore, missing=[key for key in restore.missing if key not in afresh])


def _owners(
    names: list[str], views: Mapping[str, ModuleView]
) -> dict[str, tuple[ModuleView | None, str, str]]:
    """For an optimizer's names: the module, its prefix if the optimizer spans several, and the key in it."""
    known = [name for name in names if not name.startswith(_UNNAMED)]
    if not any(view.saved_keys.issuperset(known) for view in views.values()):
        for_each = {
            name: (view, f"{item}.", name[len(item) + 1 :])
            for item, view in views.items()
            for name in known
            if name.startswith(f"{item}.")
        }
        if len(for_each) == len(known):
            return {name: for_each.get(name, (None, "", name)) for name in names}
    best = max(views.values(), key=lambda view: len(view.saved_keys.intersection(known)), default=None)
    return {name: (best, "", name) for name in names}


def _fields(saved: SavedItem) -> Mapping[str, Tree] | None:
    return saved.fields if saved.kind == MODULE else entries(saved.fields.get(VALUE))
