"""The `distckpt` command: from what a subcommand returns or raises to a message and an exit status."""

from __future__ import annotations

import logging
import re
import signal
import sys
import threading
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from distckpt.cli import commands, terminal
from distckpt.cli.terminal import Status, UsageError
from distckpt.errors import CheckpointError, CorruptCheckpointError, StorageError
from distckpt.format.manifest import NewerFormatError

_REMEDIES = {
    r"Pass allow_pickle=True if you trust it.*": "Pass --allow-pickle if you trust it.",
    r"Load another step, or call resume\(\).*": "Choose another with --step; `distckpt ls` shows them.",
    r"Give the manager metric=.*|Pass it in save\(metrics=.*": "Choose a step; `distckpt ls` shows them.",
    r"; [a-z ]*resume\(\)[a-z ]* an empty root": "",
    r"; to load just this one, use distckpt\.load\(path, state\)": "",
    r", or write a single file with distckpt\.save_file": "",
    r"To load it anyway: distckpt\.load\((.*), state\)": r"To use it anyway, give its directory, \1",
}
"""The library's advice to callers in Python, and what it is on the command line.

The tests provoke each of these, and fail on any command whose error still names a Python call.
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    given = Namespace(command=None)
    terminal.replace_closed_streams()
    try:
        try:
            commands.parse(arguments or ["--help"], given)
        except SystemExit:  # it has shown the help
            return Status.OK if arguments else Status.USAGE
        with _warnings_shown(), _termination_unwinds():
            return commands.run(given)
    except UsageError as error:
        command = f"distckpt {given.command}" if given.command else "distckpt"
        terminal.complain("error", f"{error}\nSee `{command} --help`.")
        return Status.USAGE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (CheckpointError, OSError, MemoryError) as error:
        message = "out of memory." if isinstance(error, MemoryError) else str(error)
        for advice, ours in _REMEDIES.items():
            message = re.sub(advice, ours, message)
        terminal.complain("error", message)
        return _status_of(error)
    except Exception:  # Python's own status would be 1, and call the checkpoint bad
        terminal.complain("error", f"this is a bug in distckpt.\n{traceback.format_exc().rstrip()}")
        return Status.UNABLE


def _status_of(error: BaseException) -> Status:
    if isinstance(error, CorruptCheckpointError):
        return Status.BAD_CHECKPOINT
    if isinstance(error, StorageError | NewerFormatError) or not isinstance(error, CheckpointError):
        return Status.UNABLE
    return Status.USAGE


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        terminal.complain("warning", record.getMessage())


@contextmanager
def _warnings_shown() -> Iterator[None]:
    logger, handler = logging.getLogger("distckpt"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _termination_unwinds() -> Iterator[None]:
    """So that a command which a scheduler stops still removes its unfinished files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
