"""`distckpt ls`. Needs no torch."""

from collections import Counter

from distckpt.cli import arguments, terminal
from distckpt.cli.facts import Facts, headings
from distckpt.cli.terminal import Cell, Status
from distckpt.format.reporting import counted
from distckpt.run.catalog import Condition, Entry, examine
from distckpt.run.history import Timeline, survey
from distckpt.run.retention import Retention
from distckpt.run.roots import is_checkpoint_directory

_MOST_METRICS = 4


def run(root: str, as_json: bool) -> int:
    storage = arguments.directory(root)
    if arguments.is_trainers(storage):
        from distckpt.cli import sealed

        sealed.ls(storage, as_json)
        return Status.OK
    alone = is_checkpoint_directory(storage)
    timeline = Timeline([examine(storage, "")]) if alone else survey(storage)
    entries, statuses = arguments.in_order(timeline.entries), timeline.statuses()
    latest = best = metric = None
    if timeline.live and not alone:
        latest = timeline.live[-1]
        assert latest.manifest is not None
        metric = latest.manifest.retention.metric
        if elsewhere := timeline.best_elsewhere():
            terminal.complain("warning", elsewhere)
        else:
            best = next(iter(Retention.of(latest.manifest).ranked(timeline.live)), None)
    if as_json:
        rows = [
            Facts.of(entry).as_json()
            | {"status": statuses[entry.name], "detail": entry.detail() or None}
            | {"latest": entry is latest, "best": entry is best, "pinned": entry.amendments.pinned}
            | {"slim": entry.slim}
            for entry in entries
        ]
        terminal.as_json({"root": storage.url(), "checkpoints": rows})
    elif entries:
        _show(entries, statuses, {"best": best, "latest": latest}, metric)
    else:
        terminal.say(f"{storage.url()} holds no checkpoint.")
    return Status.OK


def _show(
    entries: list[Entry], statuses: dict[str, str], marked: dict[str, Entry | None], metric: str | None
) -> None:
    common = Counter(name for entry in entries for name in entry.metrics)
    metrics = sorted(common, key=lambda name: (name != metric, -common[name]))[:_MOST_METRICS]
    rows: list[list[Cell]] = []
    for entry in entries:
        marks = [mark for mark, holder in marked.items() if holder is entry]
        note = ", ".join(["pinned"] * entry.amendments.pinned + ["slim"] * bool(entry.slim))
        rows.append([*Facts.of(entry).row(metrics, statuses[entry.name], marks), note])
    terminal.table([*headings(metrics), "NOTE"], rows)
    alike = [entry for entry in entries if entry.condition is Condition.PARTIAL][:-1]
    notes = [
        f"{arguments.label(each)}: {each.detail()}" for each in entries if each.detail() and each not in alike
    ]
    if more := len(common) - len(metrics):
        notes.append(f"{counted(more, 'more metric')}: see `distckpt inspect` or --json.")
    for note in ["", *notes] if notes else []:
        terminal.say(note)
