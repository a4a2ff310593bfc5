"""The `distckpt` command: from what a subcommand returns or raises to a message and an exit status."""

import logging
import signal
import sys
import threading
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from distckpt.cli import commands, terminal
from distckpt.cli.terminal import Status, UsageError
from distckpt.errors import CheckpointError, Code, Failure
from distckpt.process.places import keeping_threads

_STATUSES = {
    Code.DAMAGED: Status.BAD_CHECKPOINT,
    Code.STORAGE: Status.UNABLE,
    Code.NO_SPACE: Status.UNABLE,
    Code.NEWER_FORMAT: Status.UNABLE,
}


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
        with _warnings_shown(), _termination_unwinds(), keeping_threads():
            return commands.run(given)
    except UsageError as error:
        command = f"distckpt {given.command}" if given.command else "distckpt"
        terminal.complain("error", f"{error}\nSee `{command} --help`.")
        return Status.USAGE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except CheckpointError as error:
        failure = Failure.of(error)
        terminal.complain("error", failure.render(for_command_line=True))
        return _STATUSES.get(failure.code, Status.USAGE)
    except (OSError, MemoryError) as error:
        terminal.complain("error", "out of memory." if isinstance(error, MemoryError) else str(error))
        return Status.UNABLE
    except Exception:  # Python's own status would be 1, and call the checkpoint bad
        terminal.complain("error", f"this is a bug in distckpt.\n{traceback.format_exc().rstrip()}")
        return Status.UNABLE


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
