"""`distckpt ls`. Needs no torch."""

from __future__ import annotations

import time
from collections import Counter

from distckpt.catalog.entries import Condition, Entry, examine, is_checkpoint_directory
from distckpt.catalog.finding import survey
from distckpt.catalog.timeline import Timeline
from distckpt.checkpoint import describe_size
from distckpt.cli import places, terminal
from distckpt.cli.terminal import Cell, Status, Styled
from distckpt.convert.reporting import counted

_MOST_METRICS = 4


def run(root: str, as_json: bool) -> int:
    storage = places.directory(root)
    alone = is_checkpoint_directory(storage)
    timeline = Timeline([examine(storage, "")]) if alone else survey(storage)
    entries, statuses = places.in_order(timeline.entries), places.statuses(timeline)
    latest = best = metric = None
    if timeline.live and not alone:
        latest = timeline.live[-1]
        assert latest.manifest is not None
        metric = latest.manifest.retention.metric
        best = next(iter(latest.manifest.retention.ranked(timeline.live)), None)
    if as_json:
        rows = [
            places.facts(entry)
            | {"status": statuses[entry.name], "detail": detail(entry) or None}
            | {"latest": entry is latest, "best": entry is best}
            for entry in entries
        ]
        terminal.as_json({"root": storage.url(), "checkpoints": rows})
    elif entries:
        _show(entries, statuses, {"best": best, "latest": latest}, metric)
    else:
        terminal.say(f"{storage.url()} holds no checkpoint.")
    return Status.OK


def detail(entry: Entry) -> str:
    """Why a directory is not a checkpoint that can be used."""
    if entry.condition is not Condition.INCOMPLETE:
        return entry.problem
    if entry.writer is None or not is_being_written(entry):
        return "left by a save or a removal that did not finish."
    writer = entry.writer
    return f"being written by process {writer.pid} on {writer.host}, active {_age(writer.updated)} ago."


def is_being_written(entry: Entry) -> bool:
    """By its marker's age alone: a mirror may well be filled with older commits than those it has."""
    return entry.condition is Condition.INCOMPLETE and not entry.abandoned(newest_sequence=-1)


def _show(
    entries: list[Entry], statuses: dict[str, str], marked: dict[str, Entry | None], metric: str | None
) -> None:
    common = Counter(name for entry in entries for name in entry.metrics)
    metrics = sorted(common, key=lambda name: (name != metric, -common[name]))[:_MOST_METRICS]
    rows: list[list[Cell]] = []
    for entry in entries:
        marks = ", ".join(mark for mark, holder in marked.items() if holder is entry)
        rows.append(
            [
                str(entry.step),
                _age(entry.manifest.created.timestamp()) if entry.manifest else "",
                describe_size(entry.size_bytes),
                *(f"{entry.metrics[name]:.6g}" if name in entry.metrics else "" for name in metrics),
                Styled(marks, "bold green") if marks else places.styled(statuses[entry.name]),
            ]
        )
    terminal.table([">STEP", ">AGE", ">SIZE", *(f">{name}" for name in metrics), "STATUS"], rows)
    notes = [f"{places.label(entry)}: {text}" for entry in entries if (text := detail(entry))]
    if more := len(common) - len(metrics):
        notes.append(f"{counted(more, 'more metric')}: see `distckpt inspect` or --json.")
    for note in ["", *notes] if notes else []:
        terminal.say(note)


def _age(since: float) -> str:
    seconds = max(time.time() - since, 0)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
