"""Another tool's keys, read as `from_pretrained` reads them, for each transformers model inside a module."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from distckpt.loading.composites import Composite, chunks, joined, stacked
from distckpt.loading.views import LiveModule, ModuleView
from distckpt.state import transformers_private
from distckpt.state.torch_private import imported
from distckpt.state.transformers_private import Conversion

_ADDED_BY_PEFT = re.compile(r"(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\.")


def models_in(live: LiveModule) -> dict[str, tuple[Any, str]]:
    """By its prefix, each outermost transformers or PEFT model: the base model, and the prefix of that."""
    modules, found = live.tree.modules, dict[str, tuple[Any, str]]()
    for prefix, module in modules.items():
        if any(map(prefix.startswith, found)):
            continue
        if isinstance(module, imported("peft.peft_model", "PeftModel")):
            inner = prefix + (
                "base_model." if module.active_peft_config.is_prompt_learning else "base_model.model."
            )
            found[prefix] = modules[inner], inner
        elif transformers_private.is_model(module):
            found[prefix] = module, prefix
    return found


def translate(view: ModuleView) -> None:
    with view.live.tree.unwrapped():
        models = {prefix: _Model(view.live, *each) for prefix, each in models_in(view.live).items()}
    pairs: list[tuple[str, str | None]] = []
    inputs: dict[tuple[_Model, str], list[tuple[Conversion, str]]] = defaultdict(list)
    for key in sorted(view.fields, key=_numbers_in_order):
        prefix = next(filter(key.startswith, models), None)
        if prefix is None:
            pairs.append((key, key))
            continue
        model = models[prefix]
        name, conversion = model.read(key[len(prefix) :])
        if name not in model.keys:
            if key in view.live.state or not model.ignores(name):
                pairs.append((key, key if key in view.live.state else model.prefix + name))
        elif conversion is None:
            pairs += [(key, each) for each in model.keys[name]]
        else:
            inputs[model, name].append((conversion, key))
    made = {
        key: (tensor, view.origins[given[0][1]])
        for (model, name), given in inputs.items()
        for key, tensor in _converted(view, model, name, given)
    }
    view.move(pairs)
    for key, (tensor, origin) in made.items():
        view.put(key, tensor)
        view.origins[key] = origin
    view.optional = lambda key: any(model.may_lack(key) for model in models.values())


class _Model:
    """A name is a key as the base model itself would have it."""

    def __init__(self, live: LiveModule, model: Any, prefix: str) -> None:
        self.prefix = prefix
        self.keys: dict[str, list[str]] = defaultdict(list)
        """The live keys of each name. PEFT trains a copy of a head, and keeps the original."""
        for key in live.state:
            if key.startswith(prefix):
                self.keys[_ADDED_BY_PEFT.sub("", key[len(prefix) :])].append(key)
        self.keys = dict(self.keys)
        self._modules = {each[len(prefix) :] for each in live.tree.modules if each.startswith(prefix)}
        self._read: Callable[[str], tuple[str, Conversion | None]] = lambda key: (key, None)
        self._base, self._unexpected, self._missing = "", list[str](), list[str]()
        if transformers_private.is_model(model):
            self._read = transformers_private.key_reader(model)
            self._base = f"{model.base_model_prefix}."
            self._unexpected = transformers_private.ignored_when_unexpected(model)
            self._missing = transformers_private.ignored_when_missing(model)

    def read(self, key: str) -> tuple[str, Conversion | None]:
        name, conversion = self._read(key)
        if self._placed(name) not in self.keys and key in self.keys:
            return key, None
        return self._placed(name), conversion

    def ignores(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self._unexpected)

    def may_lack(self, key: str) -> bool:
        name = key.removeprefix(self.prefix)
        return key.startswith(self.prefix) and any(re.search(pattern, name) for pattern in self._missing)

    def _placed(self, name: str) -> str:
        """With or without the base model's prefix. A module's own loading code may take other keys of it."""
        choices = [name.removeprefix(self._base), name, self._base + name]
        owned = (each for each in choices if "." in each and f"{each.rpartition('.')[0]}." in self._modules)
        return next((each for each in choices if each in self.keys), None) or next(owned, name)


def _converted(
    view: ModuleView, model: _Model, name: str, given: list[tuple[Conversion, str]]
) -> Iterator[tuple[str, Composite]]:
    """The live keys that come of one conversion. Those that only move whole blocks can be read in place."""
    steps, _, targets = given[0][0]
    names = [name.replace(targets[0], each) for each in targets]
    by_input = groupby(sorted(given, key=lambda pair: pair[0].source), key=lambda pair: pair[0].source)
    inputs = [[tensor for _, key in keys if (tensor := view.tensor(key))] for _, keys in by_input]
    try:
        for step in steps:
            match step, inputs:
                case ("MergeModulelist", 0), _:
                    inputs = [[stacked(each)] for each in inputs]
                case ("Concatenate", int(dim)), _:
                    inputs = [[joined([tensor for each in inputs for tensor in each], dim)]]
                case ("Chunk", int(dim)), [[whole]]:
                    inputs = [[each] for each in chunks(whole, len(names), dim)]
                case _:
                    raise ValueError(step)
        outputs = [(each, tensor) for each, (tensor,) in zip(names, inputs, strict=True)]
    except (IndexError, RuntimeError, ValueError):
        reason = (
            f"transformers makes it from {given[0][1]!r:.200} by {' and '.join(kind for kind, _ in steps)}, "
            "which cannot be done here; open it with from_pretrained, and save it with a CheckpointManager"
        )
        view.refused |= {key: reason for each in names for key in model.keys.get(each, ())}
        return
    for each, tensor in outputs:
        yield from ((key, tensor) for key in model.keys.get(each, [model.prefix + each]))


def _numbers_in_order(key: str) -> list[tuple[int, str]]:
    """Expert 10 comes after expert 9."""
    return [(len(part) if part.isdecimal() else 0, part) for part in key.split(".")]
