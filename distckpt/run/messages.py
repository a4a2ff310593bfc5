"""What a job tells its user when a save does more to the run than add to it."""

import logging
from collections.abc import Iterable

from distckpt.errors import StepConflictError
from distckpt.run.catalog import Entry
from distckpt.run.commit import ONE_JOB
from distckpt.run.history import Timeline, name_steps

logger = logging.getLogger("distckpt")


def another_job(entry: Entry, superseded: list[Entry]) -> StepConflictError:
    return StepConflictError(
        f"another job has saved step {entry.step} to {entry.storage.url()} since this manager last looked, "
        f"so nothing was pruned. {ONE_JOB} To continue from its work, call resume()."
        + (f" It went back, and {_superseding(superseded)}" if superseded else "")
    )


def rolled_back(entry: Entry, loaded: Entry, superseded: list[Entry]) -> None:
    hint = " To give a checkpoint a metric, use distckpt.add_metrics." * (entry.step == loaded.step)
    message = "step %d was saved after step %d was loaded. That is a rollback, and %s%s"
    logger.warning(message, entry.step, loaded.step, _superseding(superseded), hint)


def saved_below(entry: Entry, loaded: Entry, spared: list[Entry]) -> None:
    logger.warning(
        "step %d was saved after step %d was loaded, and resume() now takes it. If that is a mistake, "
        "such as a smaller total in a rerun, load(%d) goes back. Nothing prunes %s.",
        entry.step,
        loaded.step,
        loaded.step,
        " or ".join(each.url for each in spared),
    )


def not_saved_again(step: int, resumed: Entry) -> None:
    logger.warning(
        "step %d was not saved again: the state is still that of step %d, which was just resumed, so both "
        "checkpoints stay as they are. Is this a rerun with a smaller total? To go back, call load(%d).",
        step,
        resumed.step,
        step,
    )


def diverged(step: int, problem: str, timeline: Timeline | None) -> None:
    way_back = f" {timeline.way_back()}" if timeline else ""
    logger.warning("step %d %s, so the run may have diverged.%s", step, problem, way_back)


def unknown_metric(metric: str, step: int, given: Iterable[str]) -> None:
    logger.warning(
        "metric=%r, but step %d has only %s, and no checkpoint has it: "
        "none counts as best, or is kept as such.",
        metric,
        step,
        ", ".join(map(repr, given)),
    )


def backlog(waiting: list[Entry]) -> None:
    logger.warning(
        "%d checkpoints (%s) stay only because a watcher has not finished with them. "
        "Save less often or evaluate faster, or the storage will fill up.",
        len(waiting),
        name_steps(waiting),
    )


def _superseding(lost: list[Entry]) -> str:
    newest = max(lost, key=lambda each: each.sequence)
    return (
        f"supersedes {name_steps(lost)}, which resume() will not take and `distckpt prune` removes. "
        f"Until then, distckpt.load({newest.url!r}, state) still loads the last of them."
    )
