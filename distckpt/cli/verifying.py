"""`distckpt verify`. Needs torch only for other tools' checkpoints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from distckpt.cli import arguments, terminal
from distckpt.cli.checking import Problem, check
from distckpt.cli.terminal import Status
from distckpt.errors import CheckpointNotFoundError, CheckpointPathError
from distckpt.format.reporting import Meter, Progress
from distckpt.process.places import open_directory
from distckpt.run.catalog import Condition, Entry, examine
from distckpt.run.history import survey
from distckpt.run.roots import is_checkpoint_directory, was_pruned
from distckpt.storage import Storage

if TYPE_CHECKING:
    from distckpt.convert.foreign.diagnosis import Diagnosis

_MOST_PROBLEMS = 20


@dataclass
class Verdict:
    path: str
    step: int | None
    kind: str
    status: str
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def run(path: str, step: str | None, allow_pickle: bool, as_json: bool) -> int:
    storage = open_directory(path)
    with terminal.progress("Verifying") as progress:
        if entries := _entries(storage, step):
            meter = Meter(progress, sum(entry.size_bytes for entry in entries if entry.manifest))
            verdicts = [verdict for entry in entries if (verdict := _verdict(entry, meter))]
        else:
            verdicts = _foreign(storage, path, step, allow_pickle, progress)
    counts = Counter(verdict.status for verdict in verdicts)
    unread = counts["newer"] + counts["partial"]
    if counts["damaged"] or not (counts["ok"] or unread):
        status = Status.BAD_CHECKPOINT
    else:
        status = Status.UNABLE if unread else Status.OK
    if as_json:
        rows = [vars(each) | {"problems": [one._asdict() for one in each.problems]} for each in verdicts]
        terminal.as_json({"ok": status is Status.OK, "checkpoints": rows})
        return status
    for verdict in verdicts:
        _show(verdict)
    if len(verdicts) != 1:
        summary = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        terminal.say(summary or "A running job removed every checkpoint before it was read. Try again.")
    return status


def _entries(storage: Storage, step: str | None) -> list[Entry]:
    if storage.blocking_file() is not None:
        return []
    which = arguments.which(storage, step)
    if is_checkpoint_directory(storage):
        return [examine(storage, "")] if storage.exists() else []
    timeline = survey(storage)
    if step is None or not timeline.entries:
        return arguments.in_order(timeline.entries)
    return arguments.in_order(timeline.meant_by(which, None, storage.url()))


def _verdict(entry: Entry, meter: Meter) -> Verdict | None:
    """None if a running job has removed it meanwhile."""
    if entry.condition in (Condition.INCOMPLETE, Condition.NEWER, Condition.PARTIAL):
        return Verdict(entry.url, entry.step, "distckpt", entry.condition.value, notes=[entry.detail()])
    problems = check(entry, meter.advance)
    if problems and was_pruned(entry):
        return None
    return Verdict(entry.url, entry.step, "distckpt", "damaged" if problems else "ok", problems)


def _foreign(
    storage: Storage, path: str, step: str | None, allow_pickle: bool, progress: Progress
) -> list[Verdict]:
    url = storage.url()
    if storage.blocking_file() != url and not storage.exists():
        raise CheckpointNotFoundError(f"{url} does not exist.")
    if step is not None:
        raise CheckpointPathError(f"--step chooses among a root's checkpoints, and {url} holds none.")
    from distckpt.convert.foreign.diagnosis import diagnose

    diagnosis = diagnose(path, allow_pickle=allow_pickle, progress=progress)
    if diagnosis is None:
        raise CheckpointNotFoundError(
            f"{url} is no checkpoint of a kind that distckpt knows, and holds none."
        )
    return list(_verdicts_in(diagnosis))


def _verdicts_in(diagnosis: Diagnosis) -> Iterator[Verdict]:
    for part in diagnosis.parts:
        yield from _verdicts_in(part)
    problems = [Problem(each.file, None, each.explanation) for each in diagnosis.problems]
    if problems or not diagnosis.parts:
        status = "damaged" if problems else "incomplete" if diagnosis.incomplete else "ok"
        yield Verdict(diagnosis.path, None, diagnosis.kind, status, problems, list(diagnosis.notes))


def _show(verdict: Verdict) -> None:
    kind = "" if verdict.kind == "distckpt" else f" ({verdict.kind})"
    terminal.say(arguments.styled(verdict.status), " " * (12 - len(verdict.status)), verdict.path, kind)
    for problem in verdict.problems[:_MOST_PROBLEMS]:
        # Our own checks name the file in their message.
        named = verdict.kind == "distckpt" or problem.file == verdict.path
        file = "" if named else f"{problem.file.removeprefix(f'{verdict.path}/')}: "
        terminal.say("  ", file, problem.message)
    if (more := len(verdict.problems) - _MOST_PROBLEMS) > 0:
        terminal.say(f"  and {more:,} more; --json has them all.")
    for note in verdict.notes:
        terminal.say("  ", note)
