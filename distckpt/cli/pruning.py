"""`distckpt prune`. Needs no torch."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from distckpt.catalog import pruning
from distckpt.catalog.entries import Catalog, Condition, Entry, require_root
from distckpt.catalog.finding import was_pruned
from distckpt.catalog.timeline import Timeline, merged
from distckpt.checkpoint import describe_size
from distckpt.cli import places, terminal
from distckpt.cli.checking import check
from distckpt.cli.listing import detail, is_being_written
from distckpt.cli.terminal import Status, UsageError
from distckpt.convert.reporting import Meter, Progress, counted
from distckpt.errors import StepConflictError
from distckpt.policy.retention import Retention

_SETTLING_SECONDS = 1.0
"""A new save's directory comes before its marker, and another node's files may show after its manifest."""
_ATTEMPTS = 20


@dataclass
class Plan:
    retention: Retention
    doomed: dict[Entry, str] = field(default_factory=dict)
    """With the reason: expired, replaced, superseded, damaged or incomplete."""
    spared: dict[Entry, str] = field(default_factory=dict)
    """What a user might expect to go, and why it stays."""
    kept: list[Entry] = field(default_factory=list)


def run(root: str, overrides: Mapping[str, Any], dry_run: bool, as_json: bool) -> int:
    storage = places.directory(root)
    require_root(storage)
    catalog = Catalog(storage)
    with terminal.progress("Verifying what stays") as progress:
        plan = _checked_plan(catalog, overrides, progress)
    removed = places.in_order(plan.doomed) if dry_run else _carry_out(catalog, plan)
    failed = [entry for entry in plan.doomed if entry not in removed and entry not in plan.spared]
    plan.spared |= dict.fromkeys(failed, "it could not be removed.")
    if as_json:
        terminal.as_json(
            {
                "root": storage.url(),
                "dry_run": dry_run,
                "retention": asdict(plan.retention),
                "removed": [_row(entry, plan.doomed[entry]) for entry in removed],
                "spared": [_row(entry, plan.spared[entry]) for entry in places.in_order(plan.spared)],
                "kept": [places.brief(entry) for entry in plan.kept],
            }
        )
    else:
        _show(plan, removed, dry_run)
    return Status.UNABLE if failed else Status.OK


def _checked_plan(catalog: Catalog, overrides: Mapping[str, Any], progress: Progress) -> Plan:
    """A plan whose newest and best checkpoints have been read in full: a listing shows no flipped bit."""
    sound: set[str] = set()
    overtaken = 0
    while overtaken < _ATTEMPTS:
        catalog.survey()
        plan = _plan(catalog, overrides)
        anchors = [*plan.kept[-1:], *plan.retention.ranked(plan.kept)[:1]]
        unchecked = [entry for entry in anchors if entry.save_id not in sound]
        if not unchecked or set(plan.doomed.values()) <= {"incomplete"}:
            return plan
        entry = unchecked[0]
        if not (problems := check(entry, Meter(progress, entry.size_bytes).advance)):
            sound.add(entry.save_id)
        elif was_pruned(entry):
            overtaken += 1
            catalog.recheck([entry.name])
        else:
            terminal.complain("warning", f"step {entry.step} is damaged: {problems[0].message}")
            catalog.mark_damaged(entry, problems[0].message)
    raise StepConflictError(
        "a running job replaces its checkpoints faster than they can be verified, so nothing was removed. "
        "Try again when it has ended."
    )


def _plan(catalog: Catalog, overrides: Mapping[str, Any]) -> Plan:
    def timeline() -> Timeline:
        now = Timeline(catalog.entries.values())
        now.require_readable()
        return now

    plan = Plan(_retention(timeline(), overrides))
    expired = set(pruning.expired(catalog, plan.retention, timeline))
    now = timeline()
    plan.kept = [entry for entry in now.live if entry not in expired]
    recorded = Timeline(plan.kept).lineage
    statuses = places.statuses(now)
    for entry in sorted(set(now.entries) - set(plan.kept), key=lambda each: -each.sequence):
        lineage = merged([*recorded, *(entry.manifest.superseded if entry.manifest else ())])
        if is_being_written(entry):
            plan.spared[entry] = detail(entry)
        elif not plan.kept and entry.condition is not Condition.INCOMPLETE:
            plan.spared[entry] = (
                "the root has no good checkpoint, so this may be all that is left of the run."
            )
        elif entry.lacks_files and entry.storage.syncs_late and entry in now.damaged_since(plan.kept[-1]):
            plan.spared[entry] = "its files may still be on their way to this drive."
        elif lineage != recorded:
            # Even with the superseded ones gone from here, a mirror may still hold them.
            plan.spared[entry] = "it holds the only record of a rollback, until the run next saves."
            recorded = lineage
        else:
            plan.doomed[entry] = "expired" if statuses[entry.name] == "ok" else statuses[entry.name]
    return plan


def _retention(timeline: Timeline, overrides: Mapping[str, Any]) -> Retention:
    newest = timeline.live[-1].manifest if timeline.live else None
    if newest is None:
        return Retention()
    given: dict[str, Any] = {name: value or None for name, value in overrides.items() if value is not None}
    metric = given.get("metric", newest.retention.metric)
    names = sorted({name for entry in timeline.live for name in entry.metrics})
    # With a mistyped metric, no checkpoint would be kept for being best.
    if ("metric" in given or given.get("keep_best")) and metric not in names:
        problem = "the run names no metric" if metric is None else f"no checkpoint has the metric {metric!r}"
        raise UsageError(f"argument --metric: {problem}. Those saved are: {', '.join(names[:20]) or 'none'}.")
    # The run's mode is that of its own metric. For another, it could keep the worst and remove the best.
    if metric != newest.retention.metric and "mode" not in given:
        raise UsageError(
            f"argument --metric: the run does not rank by {metric!r}, so say which is best: "
            "--mode min or --mode max."
        )
    return replace(newest.retention, **given)


def _carry_out(catalog: Catalog, plan: Plan) -> list[Entry]:
    if any(
        each.lacks_files or (each.condition is Condition.INCOMPLETE and not each.markers)
        for each in plan.doomed
    ):
        time.sleep(_SETTLING_SECONDS)
    return pruning.remove(catalog, places.in_order(plan.doomed), partial(_unchanged, catalog, plan))


@contextmanager
def _unchanged(catalog: Catalog, plan: Plan, entry: Entry) -> Iterator[bool]:
    """Beside a running job, a name may have come to mean another directory since the plan was made."""
    catalog.recheck([entry.name])
    now = catalog.entries[entry.name]
    if (now.condition, now.save_id) != (entry.condition, entry.save_id) or is_being_written(now):
        plan.spared[entry] = "a running job has changed it."
    yield entry not in plan.spared


def _row(entry: Entry, reason: str) -> dict[str, Any]:
    return places.brief(entry) | {"size_bytes": entry.size_bytes, "reason": reason}


def _show(plan: Plan, removed: list[Entry], dry_run: bool) -> None:
    retention = plan.retention
    rules = [
        f"the last {retention.keep_last}" if retention.keep_last else "",
        f"the best {retention.keep_best} by {retention.mode} {retention.metric}"
        if retention.keep_best
        else "",
        f"multiples of {retention.keep_every}" if retention.keep_every else "",
    ]
    terminal.say(f"Keeping {', '.join(filter(None, rules)) or 'every good checkpoint, as no rule is set'}.")
    rows = [[places.label(entry), describe_size(entry.size_bytes), plan.doomed[entry]] for entry in removed]
    terminal.table(["WOULD REMOVE" if dry_run else "REMOVED", ">SIZE", "REASON"], rows)
    for entry in places.in_order(plan.spared):
        terminal.say(f"Spared {places.label(entry)}: {plan.spared[entry]}")
    size = describe_size(sum(entry.size_bytes for entry in removed))
    outcome = (
        f"{'Would remove' if dry_run else 'Removed'} {len(removed)} ({size})"
        if removed
        else "Nothing to remove"
    )
    terminal.say(f"{outcome}; {counted(len(plan.kept), 'checkpoint')} kept.")
