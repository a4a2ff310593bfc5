"""`distckpt prune`. Needs no torch."""

import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from distckpt.checkpoint import describe_size
from distckpt.cli import arguments, terminal
from distckpt.cli.checking import check
from distckpt.cli.terminal import Status, UsageError
from distckpt.errors import StepConflictError
from distckpt.format.reporting import Meter, Progress, counted
from distckpt.run import pruning, slimming
from distckpt.run.catalog import Catalog, Condition, Entry
from distckpt.run.history import Timeline
from distckpt.run.pruning import Plan
from distckpt.run.retention import Retention, newest_healthy
from distckpt.run.roots import require_root, was_pruned

_SETTLING_SECONDS = 1.0
"""A new save's directory comes before its marker, and another node's files may show after its manifest."""
_ATTEMPTS = 20


def run(root: str, overrides: Mapping[str, Any], dry_run: bool, as_json: bool) -> int:
    storage = arguments.directory(root)
    require_root(storage)
    catalog = Catalog(storage)
    with terminal.progress("Verifying what stays") as progress:
        retention, plan = _checked_plan(catalog, overrides, progress)
    if retention.keep_best and plan.kept and not retention.ranked(plan.kept):
        terminal.complain(
            "warning",
            f"no checkpoint here has the metric {retention.metric!r}, so none stays for being best. "
            "If it was added in the mirror, the best are there.",
        )
    removed, changed = (arguments.in_order(plan.doomed), []) if dry_run else _carry_out(catalog, plan)
    failed = [entry for entry in plan.doomed if entry not in removed and entry not in changed]
    spared = dict.fromkeys(changed, "a running job has changed it.") | dict.fromkeys(
        failed, "it could not be removed."
    )
    plan = plan._replace(spared=plan.spared | spared)
    slimmed = slimming.due(catalog, retention, partial(_timeline, catalog)) if retention.slim_to else []
    if retention.slim_to and not dry_run:
        due, slimmed = slimmed, slimming.slim_all(catalog, slimmed, retention.slim_to)
        failed += [entry for entry in due if entry.name in catalog.removals]
    if as_json:
        terminal.as_json(
            {
                "root": storage.url(),
                "dry_run": dry_run,
                "retention": {
                    name: value for name, value in asdict(retention).items() if value or name != "slim_to"
                },
                "removed": [_row(entry, plan.doomed[entry]) for entry in removed],
                "spared": [_row(entry, plan.spared[entry]) for entry in arguments.in_order(plan.spared)],
                "kept": [arguments.brief(entry) for entry in plan.kept],
            }
            | ({"slimmed": [arguments.brief(entry) for entry in slimmed]} if retention.slim_to else {})
        )
    else:
        _show(retention, plan, removed, dry_run)
        for entry in slimmed:
            items = ", ".join(retention.slim_to or ())
            terminal.say(f"{'Would slim' if dry_run else 'Slimmed'} {arguments.label(entry)} to {items}.")
    return Status.UNABLE if failed else Status.OK


def _timeline(catalog: Catalog) -> Timeline:
    now = Timeline(catalog.entries.values(), held_from=catalog.held_from)
    now.require_readable()
    return now


def _checked_plan(
    catalog: Catalog, overrides: Mapping[str, Any], progress: Progress
) -> tuple[Retention, Plan]:
    """A plan whose newest, best and newest healthy checkpoints have been read, for flipped bits."""
    timeline = partial(_timeline, catalog)
    sound: set[str] = set()
    overtaken = 0
    while overtaken < _ATTEMPTS:
        catalog.survey()
        retention = _retention(timeline(), overrides)
        plan = pruning.plan(catalog, retention, timeline, thorough=True)
        anchors = [
            *plan.kept[-1:],
            *retention.ranked(plan.kept)[:1],
            *filter(None, [newest_healthy(plan.kept)]),
        ]
        unchecked = [entry for entry in anchors if entry.save_id not in sound]
        if not unchecked or (set(plan.doomed.values()) <= {"incomplete"} and not retention.slim_to):
            return retention, plan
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
    if "slim_to" in given:
        given["slim_to"] = tuple(
            arguments.chosen_items(given["slim_to"], timeline.live[-1].open().index.items)
        )
    return replace(Retention.of(newest), **given)


def _carry_out(catalog: Catalog, plan: Plan) -> tuple[list[Entry], list[Entry]]:
    """What was removed, and what a running job has changed since the plan was made."""

    def unchanged(entry: Entry) -> bool:
        catalog.recheck([entry.name])
        now = catalog.entries[entry.name]
        return (now.condition, now.save_id) == (entry.condition, entry.save_id) and not now.is_being_written

    if any(
        each.lacks_files or (each.condition is Condition.INCOMPLETE and not each.markers)
        for each in plan.doomed
    ):
        time.sleep(_SETTLING_SECONDS)
    removed = pruning.remove(catalog, arguments.in_order(plan.doomed), unchanged)
    # One that a pin or a watcher has saved at the last moment is back in the catalog.
    return removed, [each for each in plan.doomed if each not in removed and each.name in catalog.entries]


def _row(entry: Entry, reason: str) -> dict[str, Any]:
    return arguments.brief(entry) | {"size_bytes": entry.size_bytes, "reason": reason}


def _show(retention: Retention, plan: Plan, removed: list[Entry], dry_run: bool) -> None:
    rules = [
        f"the last {retention.keep_last}" if retention.keep_last else "",
        f"the best {retention.keep_best} by {retention.mode} {retention.metric}"
        if retention.keep_best
        else "",
        f"multiples of {retention.keep_every}" if retention.keep_every else "",
    ]
    terminal.say(f"Keeping {', '.join(filter(None, rules)) or 'every good checkpoint, as no rule is set'}.")
    rows = [
        [arguments.label(entry), describe_size(entry.size_bytes), plan.doomed[entry]] for entry in removed
    ]
    terminal.table(["WOULD REMOVE" if dry_run else "REMOVED", ">SIZE", "REASON"], rows)
    for entry in arguments.in_order(plan.spared):
        terminal.say(f"Spared {arguments.label(entry)}: {plan.spared[entry]}")
    size = describe_size(sum(entry.size_bytes for entry in removed))
    outcome = (
        f"{'Would remove' if dry_run else 'Removed'} {len(removed)} ({size})"
        if removed
        else "Nothing to remove"
    )
    terminal.say(f"{outcome}; {counted(len(plan.kept), 'checkpoint')} kept.")
