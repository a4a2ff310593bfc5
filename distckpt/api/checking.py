"""`check_resume`: a rehearsal that finds the state which a program keeps outside its checkpoints."""

import gc
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from distckpt.api.manager import CheckpointManager
from distckpt.api.options import flag, seconds
from distckpt.comm.failures import Call
from distckpt.comm.ranks import Ranks, connected
from distckpt.errors import StateMismatchError
from distckpt.state import rng
from distckpt.state.attributes import Attribute, Attributes, digest_of
from distckpt.state.registry import unmarked

Build = Callable[[], tuple[Mapping[str, Any], Callable[[int], Any]]]

_CALL = Call("distckpt.check_resume")
_LISTED = 12


class _Step(NamedTuple):
    loss: dict[str, str]
    attributes: dict[str, Attribute]


class _Life(NamedTuple):
    """What one `build()` went on to do."""

    steps: dict[int, _Step]
    midway: Attributes
    """All that it held at the step that is saved."""
    diverged: bool


def check_resume(build: Build, *, steps: int = 3, **options: Any) -> None:
    """Check that a resumed run goes on exactly as one that never stopped. Every rank calls it.

    It trains, saves to a temporary root, and compares the next steps with those of a second `build()` that
    resumes: their losses, tensors and public attributes. Attributes that differ between any two runs, such as
    a clock, are ignored. During `build()`, `torch.empty` gives NaN, so that a buffer which was left unset
    shows.

    Args:
        build: Makes all that the script would, and returns `(state, train_step)`. `train_step(step)` trains
            once, and may return the loss.
        steps: How many steps come before the save, and how many are compared after it.
        **options: For the `CheckpointManager`.

    Raises:
        StateMismatchError: With the first step that differs and the attributes that were not restored, or
            because two runs differ with no resume at all.
    """
    process_group, distributed = options.get("process_group"), options.get("distributed", True)
    timeout = seconds(options.get("timeout", 600))
    with (
        connected(_CALL, process_group, flag("distributed", distributed), timeout) as ranks,
        ExitStack() as cleanup,
    ):
        with ranks.meeting(_CALL), ranks.checking_arguments():
            _check_arguments(build, steps, options)
            if root := tempfile.mkdtemp(prefix="distckpt-check-") if ranks.leads else None:
                cleanup.callback(shutil.rmtree, root, ignore_errors=True)
            shared: str = ranks.broadcast(root, str)

        live = partial(_live, build, partial(CheckpointManager, shared, **options), steps)
        saved = live(1, lambda manager: (manager.save(steps), manager.wait()))
        resumed = live(steps + 1, CheckpointManager.resume)
        if not _on_any_rank(
            ranks, saved.diverged or bool(_differences(saved, resumed) or _left_out(saved, resumed))
        ):
            return
        repeated = live(1, lambda _: None)
        problem = _explain(saved, resumed, repeated, steps)
        ranks.flush()
        with ranks.meeting(_CALL), ranks.together("comparing the runs"):
            if problem is not None:
                raise StateMismatchError(problem)
        if paths := _left_out(saved, resumed, repeated):
            warnings.warn(
                f"training changes {_some(paths)}, which a resume does not restore. That made no difference "
                f"within {steps} steps, but may later. Add what matters to `state`.",
                stacklevel=2,
            )


def _check_arguments(build: object, steps: object, options: Mapping[str, Any]) -> None:
    if not callable(build):
        raise TypeError(f"build must be a function that returns (state, train_step), not {build!r:.80}.")
    if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
        raise ValueError(f"steps must be a whole number of at least 1, not {steps!r}.")
    if options.get("mirror") is not None:
        raise ValueError("check_resume would put its own checkpoint in the mirror. Leave that option out.")


def _live(
    build: Build,
    open_manager: Callable[[Mapping[str, Any]], CheckpointManager],
    middle: int,
    first: int,
    at_middle: Callable[[CheckpointManager], object],
) -> _Life:
    """Build, and train from step `first` to twice `middle`. Each life starts from the same random state."""
    gc.collect()  # the last life's model may fill the device
    with rng.preserved(devices=True):
        with _empty_tensors_hold_nan():
            built = build()
        if not (isinstance(built, tuple | list) and len(built) == 2 and callable(built[1])):
            raise TypeError(f"build() must return (state, train_step), not {built!r:.80}.")
        state, train_step = built

        def items() -> dict[str, Any]:
            return {name: unmarked(name, item) for name, item in state.items()}

        def train(numbers: range) -> dict[int, _Step]:
            return {
                step: _Step(_as_digest(train_step(step)), Attributes(items(), thorough=False).found)
                for step in numbers
            }

        with open_manager(state) as manager:
            steps = train(range(first, middle + 1))
            at_middle(manager)
            midway = Attributes(items() | {"train_step": train_step}, thorough=True)
            steps |= train(range(middle + 1, 2 * middle + 1))
    last = steps[2 * middle].attributes.values()
    return _Life(steps, midway, any(each.is_parameter and each.is_unset for each in last))


def _as_digest(loss: Any) -> dict[str, str]:
    return digest_of(loss.detach() if isinstance(loss, torch.Tensor) else loss)


@contextmanager
def _empty_tensors_hold_nan() -> Iterator[None]:
    """So that what `to_empty` leaves unset shows, whatever the memory happened to hold."""
    enabled = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=lenient or not enabled)
    try:
        yield
    finally:
        # Strict now, it was turned on by build() itself.
        if not enabled and torch.is_deterministic_algorithms_warn_only_enabled():
            torch.use_deterministic_algorithms(False, warn_only=lenient)


def _on_any_rank(ranks: Ranks, found: bool) -> bool:
    ranks.flush()
    with ranks.meeting(_CALL), ranks.together("comparing the runs"):
        return ranks.decide(found, bool, any, bool)


def _differences(one: _Life, other: _Life) -> dict[int, list[str]]:
    """For each step that both took and that differs, the paths that do."""
    found = {}
    for number in sorted(one.steps.keys() & other.steps.keys()):
        mine, theirs = one.steps[number], other.steps[number]
        loss = ["the loss"] if mine.loss != theirs.loss else []
        if paths := loss + _differing(mine.attributes, theirs.attributes):
            found[number] = paths
    return found


def _differing(one: Mapping[str, Attribute], other: Mapping[str, Attribute]) -> list[str]:
    return [path for path in {**one, **other} if one.get(path) != other.get(path)]


def _left_out(saved: _Life, resumed: _Life, repeated: _Life | None = None) -> list[str]:
    """What `train_step` holds outside the state, could have been saved, and has changed: a scheduler, say."""
    lost = set(_differing(saved.midway.found, resumed.midway.found))
    lost -= set(_differing(saved.midway.found, repeated.midway.found) if repeated else ())
    found: list[str] = []
    for owner in saved.midway.loadable:
        is_outermost = owner.startswith("train_step.") and not any(owner.startswith(f"{it}.") for it in found)
        if is_outermost and any(_is_state_of(owner, path) for path in lost):
            found.append(owner)
    return found


def _is_state_of(owner: str, path: str) -> bool:
    """A wrapper's private counters, a gradient and a module's mode differ after any resume."""
    inside = path.removeprefix(owner)
    return inside.startswith(".") and "._" not in inside and not inside.endswith((".grad", ".training"))


def _explain(saved: _Life, resumed: _Life, repeated: _Life, middle: int) -> str | None:
    """None if the runs differ only in what any two do, such as a clock."""
    if saved.diverged:
        unset = [
            path for path, each in saved.midway.found.items() if each.is_unset and _was_never_set(path, saved)
        ]
        hint = f" These were never given values, as after to_empty(): {_some(unset)}." if unset else ""
        return f"training turns the parameters into NaN, so there is nothing to compare.{hint}"
    noise = _differences(saved, repeated)
    for step, paths in noise.items():
        attributes = saved.steps[step].attributes
        if serious := [path for path in paths if path not in attributes or attributes[path].is_parameter]:
            return (
                f"training is not repeatable: with no resume at all, two runs differ at step {step}, in "
                f"{_some(serious)}. Seed every generator in build(), make all objects anew there, and call "
                "torch.use_deterministic_algorithms(True)."
            )
    noisy = {path for paths in noise.values() for path in paths}
    noisy.update(_differing(saved.midway.found, repeated.midway.found))
    for step, paths in _differences(saved, resumed).items():
        if changed := [path for path in paths if path not in noisy]:
            lost = [
                path for path in _differing(saved.midway.found, resumed.midway.found) if path not in noisy
            ]
            return (
                f"after resuming from step {middle}, step {step} differs from a run that never stopped, "
                f"in {_some(changed)}.\n{_advice(lost, saved.midway.with_workers)}"
            )
    return None


def _was_never_set(path: str, life: _Life) -> bool:
    """Whether a tensor was NaN from the first step on, and is no parameter."""
    first = life.steps[1].attributes.get(path)
    return first is not None and first.is_unset and not first.is_parameter


def _advice(lost: list[str], with_workers: list[str]) -> str:
    # Gradients and libraries' private counters differ after any resume, so they come last.
    lost = sorted(lost, key=lambda path: (path.endswith(".grad"), "._" in path))
    lines = [f"Not restored: {_some(lost)}." if lost else "Every attribute that can be seen was restored."]
    if lost and all(path.endswith(".grad") for path in lost):
        lines.append(
            "Gradients are not saved: if you accumulate them, choose `steps` to end an accumulation."
        )
    if with_workers:
        lines.append(
            f"Workers read the dataset of {_some(with_workers)}, and what changes in their copies of it is "
            "not saved. Draw from torch's, NumPy's or Python's global generator under a ResumableLoader."
        )
    lines.append(
        "Keep what training depends on in `state`: in a dict, a persistent buffer or a state_dict(). "
        "For a torchmetrics metric, call metric.persistent(True)."
    )
    return "\n".join(lines)


def _some(paths: Iterable[str]) -> str:
    listed = [path if path.isprintable() else repr(path) for path in paths]
    more = f" and {len(listed) - _LISTED} more" if len(listed) > _LISTED else ""
    return ", ".join(listed[:_LISTED]) + more
