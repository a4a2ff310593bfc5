"""Instances of a program's own classes, taken apart into data and put together without running their code.

A record has a kind, its data (which is what a reader without the class gets), and whatever else it holds.
"""

import dataclasses
import enum
import sys
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from types import MemberDescriptorType
from typing import Any, NamedTuple, TypeVar

from distckpt.format.values.types import LEAVES

T = TypeVar("T")

DATACLASS, ENUM, NAMED_TUPLE, PYDANTIC, OMEGACONF = (
    "dataclass",
    "enum",
    "named_tuple",
    "pydantic",
    "omegaconf",
)
SCALARS: dict[str, Any] = {"str": str, "int": int, "float": float}

_CONFIG_FLAGS = ("readonly", "struct")
_OF_THE_PROCESS = {
    *("local_rank", "_n_gpu", "_setup_devices", "__cached__setup_devices", "distributed_state"),
    *("deepspeed_plugin", "hf_deepspeed_config", "fsdp_plugin_args", "hub_token", "push_to_hub_token"),
}
"""What transformers' TrainingArguments hold that is no part of a run: the process's place, and secrets."""


class Record(NamedTuple):
    kind: str
    data: Any
    rest: Any


def _by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """For what is asked of each of many records."""
    return lru_cache(256)(function)


def name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


@_by_class
def kind_of(cls: type) -> str | None:
    """None for a class whose instances are no records."""
    if issubclass(cls, enum.Enum):
        return ENUM
    if issubclass(cls, tuple):
        return NAMED_TUPLE if hasattr(cls, "_fields") and _is_built_by(tuple, cls) else None
    for name, base in SCALARS.items():
        if issubclass(cls, base):
            return name if cls is not base and _is_built_by(base, cls) else None
    if issubclass(cls, _imported("pydantic.main", "BaseModel")):
        return PYDANTIC
    if issubclass(cls, _imported("omegaconf.basecontainer", "BaseContainer")):
        return OMEGACONF
    # One that is also a dict, say, holds more than its attributes.
    return DATACLASS if dataclasses.is_dataclass(cls) and _is_built_by(object, cls) else None


def take_apart(value: Any) -> Record:
    """For a value whose class has a kind. The dicts are new, and hold the record's own values."""
    kind = kind_of(type(value)) or ""
    if kind == DATACLASS:
        data = attributes(value)
        return Record(kind, data, lacking(type(value), Record(kind, data, None)) or None)
    if kind == ENUM:
        plain = type(value.value) in LEAVES
        return Record(kind, value.value if plain else value.name, value.name)
    if kind == NAMED_TUPLE:
        return Record(kind, dict(zip(value._fields, value, strict=True)), attributes(value) or None)
    if kind == PYDANTIC:
        state = _imported("pydantic.main", "BaseModel").__getstate__(value)
        extra, private = state["__pydantic_extra__"], state["__pydantic_private__"]
        rest = [None if extra is None else list(extra), private, sorted(state["__pydantic_fields_set__"])]
        return Record(kind, state["__dict__"] | (extra or {}), rest)
    if kind == OMEGACONF:
        library = omegaconf().OmegaConf
        flags = [flag for flag in _CONFIG_FLAGS if getattr(library, f"is_{flag}")(value)]
        return Record(kind, library.to_container(value, resolve=False), flags)
    return Record(kind, getattr(SCALARS[kind], f"__{kind}__")(value), attributes(value) or None)


def check_form(record: Record) -> None:
    """Raise TypeError for what `take_apart` could not have given."""
    match record:
        case (
            ("dataclass", dict(), None | list())
            | ("named_tuple", dict(), None | dict())
            | ("enum", _, None | str())
        ):
            pass
        case ("pydantic", dict(), [None | list(), None | dict(), list()]):
            pass
        case ("omegaconf", dict() | list() | tuple() | str() | None, list()):
            pass
        case (kind, data, None | dict()) if type(data) is SCALARS.get(kind):
            pass
        case _:
            raise TypeError("not a record")


def as_data(record: Record, hashable: bool) -> Any:
    if record.kind == NAMED_TUPLE or (hashable and record.kind in (DATACLASS, PYDANTIC)):
        return tuple(record.data.values())
    return record.data


def put_together(cls: Any, record: Record) -> Any:
    """Fields that the class has gained since get their defaults."""
    kind, data, rest = record
    if kind == ENUM:
        if issubclass(cls, enum.Flag):
            return cls(data)
        if rest not in cls.__members__:
            raise ValueError(f"it has no member {rest!r:.100}")
        return cls[rest]
    if kind == OMEGACONF:
        library = omegaconf().OmegaConf
        config = library.create(data)
        for flag in set(_CONFIG_FLAGS).intersection(rest):
            getattr(library, f"set_{flag}")(config, True)
        return config
    if kind == NAMED_TUPLE:
        fields = getattr(cls, "_field_defaults", {}) | data
        if odd := fields.keys() ^ set(cls._fields):
            raise ValueError(f"it differs from the saved one in the fields {sorted(odd)!r:.200}")
        value = tuple.__new__(cls, [fields[name] for name in cls._fields])
    else:
        value = SCALARS[kind].__new__(cls, data) if kind in SCALARS else object.__new__(cls)
    if kind in (DATACLASS, PYDANTIC):
        record = record._replace(data=data | _defaults(cls, lacking(cls, record)))
    refill(value, record)
    return value


def put_together_each(cls: Any, names: list[str], columns: list[Sequence[Any]]) -> list[Any] | None:
    """Dataclasses or named tuples, from a column for each field. None if the class has changed."""
    rows = zip(*columns, strict=True)
    if kind_of(cls) == NAMED_TUPLE:
        return list(map(tuple.__new__, repeat(cls), rows)) if names == list(cls._fields) else None
    slots = _slots(cls)
    if lacking(cls, Record(DATACLASS, names, None)) or not (cls.__dictoffset__ or set(names) <= slots.keys()):
        return None
    values = list(map(object.__new__, repeat(cls, len(columns[0]))))
    for name, column in zip(names, columns, strict=True):
        if name in slots:
            deque(map(slots[name].__set__, values, column), 0)
        elif any(hasattr(vars(base).get(name), "__set__") for base in cls.__mro__):
            for value, each in zip(values, column, strict=True):
                vars(value)[name] = each
        else:  # which needs no dict for each
            deque(map(object.__setattr__, values, repeat(name), column), 0)
    return values


def refill(value: Any, record: Record) -> None:
    """Give a record other attributes, past any `__setattr__`, validator or frozenness."""
    kind, data, rest = record
    if kind == PYDANTIC:
        extra, private, given = rest
        state = {
            "__dict__": {name: each for name, each in data.items() if name not in (extra or ())},
            "__pydantic_extra__": None if extra is None else {name: data[name] for name in extra},
            "__pydantic_private__": private,
            "__pydantic_fields_set__": set(given),
        }
        _imported("pydantic.main", "BaseModel").__setstate__(value, state)
        return
    wanted, slots = data if kind == DATACLASS else rest or {}, _slots(type(value))
    for name in attributes(value).keys() - wanted.keys():
        slots[name].__delete__(value) if name in slots else vars(value).pop(name)
    for name, each in wanted.items():
        if name in slots:
            slots[name].__set__(value, each)
        elif hasattr(value, "__dict__"):
            vars(value)[name] = each
        else:
            raise ValueError(f"it has no field {name!r:.100}")


def lacking(cls: Any, record: Record) -> list[str]:
    """The fields that the class has gained since the record was saved."""
    if record.kind == DATACLASS:  # the rest lists the fields that the instance had deleted
        names = [
            each.name
            for each in dataclasses.fields(cls)
            if each.init and each.name not in (record.rest or ())
        ]
    else:
        names = cls.model_fields if record.kind == PYDANTIC else list(getattr(cls, "_fields", ()))
    has_fields = record.kind in (DATACLASS, PYDANTIC, NAMED_TUPLE)
    return [name for name in names if has_fields and name not in record.data and name not in _unsaved(cls)]


def is_frozen(value: Any) -> bool:
    """Of a dataclass or a pydantic model."""
    if dataclasses.is_dataclass(value):
        return bool(value.__dataclass_params__.frozen)  # type: ignore[union-attr]
    return bool(value.model_config.get("frozen"))


def attributes(value: Any) -> dict[str, Any]:
    found = {}
    for name, slot in _slots(type(value)).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    unsaved = _unsaved(type(value))
    return {
        name: each for name, each in (found | getattr(value, "__dict__", {})).items() if name not in unsaved
    }


def attributes_of_each(cls: type, values: Collection[Any]) -> list[dict[str, Any]]:
    """Those that are never saved may be among them. The dicts may be the objects' own."""
    if not (slots := _slots(cls)) and cls.__dictoffset__:
        return list(map(vars, values))
    if slots and not cls.__dictoffset__:
        with suppress(AttributeError):
            rows = zip(*(map(slot.__get__, values) for slot in slots.values()), strict=True)
            return list(map(dict, map(zip, repeat(slots), rows)))
    return list(map(attributes, values))


def omegaconf() -> Any:
    """Only the holder of one of its objects or classes asks."""
    return sys.modules["omegaconf"]


def _defaults(cls: Any, names: list[str]) -> dict[str, Any]:
    defaults = {}
    if dataclasses.is_dataclass(cls):
        for each in dataclasses.fields(cls):
            if each.name in names:
                if each.default_factory is not dataclasses.MISSING:
                    defaults[each.name] = each.default_factory()
                elif each.default is not dataclasses.MISSING:
                    defaults[each.name] = each.default
    else:
        for name, each in cls.model_fields.items():
            if name in names and not each.is_required():
                defaults[name] = each.get_default(call_default_factory=True)
    return defaults


def _unsaved(cls: type) -> set[str]:
    """Generic classes note their parameters on each instance."""
    arguments = issubclass(cls, _imported("transformers.training_args", "TrainingArguments"))
    return _OF_THE_PROCESS if arguments else {"__orig_class__"}


@_by_class
def _slots(cls: type) -> dict[str, Any]:
    owners = [base for base in reversed(cls.__mro__) if "__slots__" in vars(base)]
    return {
        name: each
        for base in owners
        for name, each in vars(base).items()
        if type(each) is MemberDescriptorType
    }


def _is_built_by(base: Any, cls: type) -> bool:
    """Whether no class written in C lies between the two, to hold state that we cannot see."""
    constructors = (vars(each).get("__new__") for each in cls.__mro__ if each not in (base, object))
    return all(each is None or isinstance(each, staticmethod) for each in constructors)


def _imported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())
