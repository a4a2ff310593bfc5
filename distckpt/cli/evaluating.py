"""`distckpt path`, `pin`, `unpin`, `add-metrics` and `watch`. They need no torch."""

import shlex
import subprocess
from collections.abc import Sequence

from distckpt.api import evaluating
from distckpt.cli import arguments, terminal
from distckpt.cli.facts import Facts
from distckpt.cli.terminal import Status, UsageError
from distckpt.loading.selection import find
from distckpt.run.catalog import Entry, examine
from distckpt.run.roots import is_checkpoint_directory


def path(given: str, step: str | None, as_json: bool) -> int:
    _show(_chosen(given, step), as_json)
    return Status.OK


def amend(command: str, given: str, step: str | None, pairs: Sequence[str], as_json: bool) -> int:
    metrics = dict(map(_metric, pairs))
    if step is None and not is_checkpoint_directory(arguments.directory(given)):
        raise UsageError("argument --step: PATH is a root, so say which of its checkpoints is meant.")
    entry = _chosen(given, step)
    directory = f"{given.rstrip('/')}/{entry.name}"  # its URL would lack any credentials that were given
    if command == "add-metrics":
        evaluating.add_metrics(directory, metrics)
    else:
        (evaluating.pin if command == "pin" else evaluating.unpin)(directory)
    _show(examine(entry.storage, entry.name), as_json)
    return Status.OK


def watch(root: str, metric: str | None, timeout: int | None, run: str | None, as_json: bool) -> int:
    try:
        command = shlex.split(run or "")
    except ValueError as error:
        raise UsageError(f"argument --run: {str(error).lower()}.") from None
    for checkpoint in evaluating.watch(root, metric=metric, timeout=timeout):
        if as_json:
            terminal.as_json({"path": checkpoint.path, "step": checkpoint.step})
        else:
            terminal.say(checkpoint.path)
        if command and (status := subprocess.run([*command, checkpoint.path], check=False).returncode):
            terminal.complain("error", f"{command[0]} ended with status {status} on {checkpoint.path}.")
            return Status.UNABLE
    return Status.OK


def _chosen(given: str, step: str | None) -> Entry:
    storage = arguments.source(given)
    return find(storage, arguments.which(storage, step))


def _metric(pair: str) -> tuple[str, float]:
    name, _, value = pair.rpartition("=")
    try:
        return name, float(value if name else "")
    except ValueError:
        raise UsageError(f"argument NAME=VALUE: {pair!r} is not like val_loss=2.31.") from None


def _show(entry: Entry, as_json: bool) -> None:
    if as_json:
        terminal.as_json(Facts.of(entry).as_json() | {"pinned": entry.amendments.pinned})
    else:
        terminal.say(entry.url)
