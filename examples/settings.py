"""The trainer's settings, read from a YAML file and from NAME=VALUE arguments."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml

Count = Annotated[int, msgspec.Meta(ge=1)]


class Settings(msgspec.Struct, frozen=True):
    root: Annotated[str, msgspec.Meta(min_length=1)]
    strategy: Literal["single", "ddp", "fsdp1", "fsdp2"] = "single"
    device: Literal["auto", "cpu"] = "auto"

    format: Literal["auto", "full", "sharded"] = "auto"
    save_every: Count | str = 50
    keep_last: Count | None = None
    keep_best: Count | None = None
    keep_every: Count | None = None
    async_save: bool = False
    mirror: str | None = None
    disk_copies: Count | None = None
    timeout: Annotated[int, msgspec.Meta(ge=1, le=10**6)] = 600

    steps: Count = 200
    warmup_steps: Count = 20
    learning_rate: Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)] = 3e-3
    batch_size: Count = 16
    workers: Annotated[int, msgspec.Meta(ge=0)] = 0
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    log_every: Count = 10

    layers: Count = 2
    width: Count = 64
    heads: Count = 4
    context: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 64
    dropout: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.1


class SettingsError(ValueError):
    """A setting cannot be used. The message says where it is and what would do."""


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false", "none": "null", "~": "null", "": "null"}


def read_settings(path: str, overrides: Sequence[str] = ()) -> Settings:
    values = {}
    for where, name, text in _entries(path):
        if name in values:
            raise SettingsError(f"{where}: {name} is set twice. Remove one.")
        values[name] = _convert(where, name, text)
    for override in overrides:
        name, equals, text = override.partition("=")
        if not equals:
            raise SettingsError(f"argument {override!r}: expected NAME=VALUE, such as steps=100")
        values[name] = _convert(f"argument {override!r}", name, text)
    if "root" not in values:
        raise SettingsError(f"{path}: root is not set. Add a line such as 'root: runs/example'.")
    settings = Settings(**values)
    if settings.width % settings.heads:
        raise SettingsError(f"width ({settings.width}) must be a multiple of heads ({settings.heads})")
    return settings


def _entries(path: str) -> Iterator[tuple[str, str, str]]:
    """Values stay text until their setting's type is known: YAML takes 3e-4 for a string and 010 for 8."""
    try:
        document = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from error
    except yaml.reader.ReaderError as error:
        raise SettingsError(
            f"{path} is not UTF-8 text (at byte {error.position}). Save it as UTF-8."
        ) from error
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        line = ascii(mark.get_snippet(indent=0).splitlines()[0])  # shows tabs and no-break spaces
        raise SettingsError(
            f"{path}, line {mark.line + 1} is not valid YAML: {error.problem} in {line}"
        ) from error
    if not isinstance(document, yaml.MappingNode):
        raise SettingsError(f"{path}: expected lines of the form 'name: value'")
    for key, value in document.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not (isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode)):
            raise SettingsError(f"{where}: expected 'name: value', with no list or section")
        yield where, key.value, value.value


def _convert(where: str, name: str, text: str) -> Any:
    if name not in _TYPES:
        close = difflib.get_close_matches(name.lower(), _TYPES, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(_TYPES)}."
        raise SettingsError(f"{where}: there is no setting {name!r}. {hint}")
    try:
        return msgspec.convert(_scalar(name, text), _TYPES[name], strict=False)
    except msgspec.ValidationError as error:
        choices = getattr(msgspec.inspect.type_info(_TYPES[name]), "values", None)
        reason = f"Choose from {', '.join(choices)}" if choices else str(error).replace(", got `str`", "")
        raise SettingsError(f"{where}: {name} cannot be {text!r}. {reason}.") from error


def _scalar(name: str, text: str) -> str | float | None:
    word = _WORDS.get(text.strip().lower(), text.strip().lower())
    if name in ("root", "mirror"):
        return None if word == "null" else text
    with suppress(ValueError):
        number = float(text)
        return int(number) if number.is_integer() else number
    return text if name == "save_every" else word  # the manager reads durations
