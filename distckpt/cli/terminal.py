"""All output. Text from checkpoints and paths is untrusted, so nothing reaches a stream but through here."""

from __future__ import annotations

import enum
import io
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from distckpt.format.manifest import printable
from distckpt.format.reporting import Progress

if TYPE_CHECKING:
    from rich.console import Console, RenderableType


class Status(enum.IntEnum):
    OK = 0
    BAD_CHECKPOINT = 1
    USAGE = 2
    UNABLE = 3
    """The storage failed, or the format is newer. It says nothing about a checkpoint's health."""


class UsageError(Exception):
    """A mistake in the arguments."""


class Styled(NamedTuple):
    text: str
    style: str = ""


Cell = str | Styled


def replace_closed_streams() -> None:
    """Python gives None for a stream that the command was started without."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, io.StringIO())


def say(*cells: Cell) -> None:
    """One line, which is never wrapped, so that paths in it can be copied."""
    _lines([[_safe(cell) for cell in cells]])


def complain(kind: str, message: str) -> None:
    from distckpt.storage.credentials import without_credentials

    lines = map(printable, without_credentials(message).split("\n"))
    _write(sys.stderr, f"{kind}: " + "\n  ".join(lines) + "\n")


def table(headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
    """A heading that starts with ">" aligns its column to the right. Empty columns are left out.

    Each row is one line, unless it has to be folded to fit a terminal.
    """
    from rich.cells import cell_len

    columns = []
    for at, heading in enumerate(headings):
        cells = [_safe(row[at]) for row in rows]
        if any(cell.text for cell in cells):
            title = Styled(printable(heading.removeprefix(">")), "bold")
            columns.append(([title, *cells], heading.startswith(">")))
    widths = [max(cell_len(cell.text) for cell in cells) for cells, _ in columns]
    if sys.stdout.isatty() and sum(widths) + 2 * (len(widths) - 1) > _console().width:
        _print(_folded(columns, widths), soft_wrap=False)
        return
    lines: list[list[Styled]] = [[] for _ in range(len(rows) + 1 if columns else 0)]
    for (cells, right), width in zip(columns, widths, strict=True):
        for line, cell in zip(lines, cells, strict=True):
            gap = Styled(" " * (width - cell_len(cell.text)))
            line += [gap, cell, Styled("  ")] if right else [cell, gap, Styled("  ")]
    for line in lines:
        while line and not line[-1].text.strip():
            line.pop()
    _lines(lines)


def as_json(document: Mapping[str, Any]) -> None:
    """Strict JSON in ASCII, which holds no control character."""
    _write(sys.stdout, json.dumps(document, indent=2, allow_nan=False) + "\n")


def json_number(number: float) -> float | str:
    """JSON has no NaN or infinity, so those are "nan", "inf" and "-inf", as in a manifest."""
    return number if math.isfinite(number) else str(number)


@contextmanager
def progress(activity: str) -> Iterator[Progress]:
    """A bar on standard error, if that is a terminal. It leaves nothing behind."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.BarColumn(None), bars.DownloadColumn(), bars.TimeRemainingColumn()
    with bars.Progress(activity, *columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)


def _safe(cell: Cell) -> Styled:
    return Styled(printable(cell)) if isinstance(cell, str) else Styled(printable(cell.text), cell.style)


def _folded(columns: list[tuple[list[Styled], bool]], widths: list[int]) -> RenderableType:
    """The widest columns give way first. Where that would shred them, each row becomes a paragraph."""
    from rich.table import Table
    from rich.text import Text

    room = _console().width - 2 * (len(widths) - 1)
    most = next((cap for cap in range(room, 0, -1) if sum(min(cap, each) for each in widths) <= room), 0)
    headings, *rows = zip(*([Text(*cell) for cell in cells] for cells, _ in columns), strict=True)
    grid = Table.grid(padding=(0, 2))
    if most >= 12:
        for (_, right), width in zip(columns, widths, strict=True):
            grid.add_column(width=min(width, most), overflow="fold", justify="right" if right else "left")
        for row in (headings, *rows):
            grid.add_row(*row)
        return grid
    grid.add_column(overflow="fold")
    grid.add_column(overflow="fold")
    for number, row in enumerate(rows):
        if number:
            grid.add_row()
        for heading, cell in zip(headings, row, strict=True):
            if cell:
                grid.add_row(heading, cell)
    return grid


def _lines(lines: Sequence[Sequence[Styled]]) -> None:
    if not sys.stdout.isatty():
        _write(sys.stdout, "".join("".join(cell.text for cell in line) + "\n" for line in lines))
        return
    from rich.console import Group
    from rich.text import Text

    _print(Group(*(Text.assemble(*line) for line in lines)), soft_wrap=True)


def _console() -> Console:
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


def _print(renderable: RenderableType, soft_wrap: bool) -> None:
    console = _console()
    with console.capture() as captured:
        console.print(renderable, soft_wrap=soft_wrap)
    _write(sys.stdout, captured.get())


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        # A reader such as `head` has seen enough. The work goes on, and the exit status stays true.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
