"""The calls that ranks make together, and the failures that arise between ranks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from distckpt.errors import Code, Failure, name_ranks

EVERY_RANK = "Every rank must call it, in the same order: do not put it under `if rank == 0`."

ABANDONED = Failure(Code.ABANDONED, "stopped because another rank failed.")


@dataclass(frozen=True)
class Call:
    """Where a rank is in the program. Ranks that meet must be at equal ones."""

    name: str
    step: int | None = None
    """Given if the call may save that step."""
    arguments: str = ""
    phase: str = ""
    patient: bool = False
    """Whether a rank that has yet to come is waited for as long as it is busy, and not only `timeout`."""

    def __str__(self) -> str:
        call = f"{self.name}({self.arguments if self.step is None else self.step})"
        return f"{call}, {self.phase}" if self.phase else call


def blame(failures: Mapping[int, Failure]) -> Failure:
    """The one failure that all ranks raise, with the ranks that it happened on."""
    causes = {rank: each for rank, each in failures.items() if each.code is not Code.ABANDONED} or failures
    # Damage makes a resume fall back, which must not happen while anything else is wrong as well.
    first = causes[min(causes, key=lambda rank: (causes[rank].code is Code.DAMAGED, rank))]
    alike = {rank for rank, each in causes.items() if each == first}
    return replace(
        first, ranks=first.ranks or tuple(sorted(alike)), others=tuple(sorted(causes.keys() - alike))
    )


def compact(failure: Failure) -> Failure:
    """For the store, with each run of ranks as its first and the negative of its last.

    Every rank gets a copy, so one that listed them all would cost the square of their number.
    """

    def runs(ranks: tuple[int, ...]) -> tuple[int, ...]:
        groups = groupby(enumerate(sorted(ranks)), key=lambda pair: pair[1] - pair[0])
        found = [[rank for _, rank in pairs] for _, pairs in groups]
        return tuple(each for run in found for each in (run if len(run) == 1 else (run[0], -run[-1])))

    return replace(failure, ranks=runs(failure.ranks), others=runs(failure.others))


def expanded(failure: Failure) -> Failure:
    """The reverse of `compact`. Any other failure stays as it is."""

    def ranks(runs: tuple[int, ...]) -> tuple[int, ...]:
        found: list[int] = []
        for each in runs:
            found += [each] if each >= 0 else range(found[-1] + 1, 1 - each)
        return tuple(found)

    return replace(failure, ranks=ranks(failure.ranks), others=ranks(failure.others))


def absent(ranks: Iterable[int], call: Call, timeout: float, advice: str = EVERY_RANK) -> Failure:
    cause = f"did not call {call} within {timeout:g} s."
    if call.patient:
        advice += " If that is so already, it has died or is frozen: see its log."
    return Failure(Code.TIMEOUT, cause, advice, names_action=True, ranks=tuple(ranks))


def silent(ranks: Iterable[int], call: Call, timeout: float) -> Failure:
    cause = f"made no progress for {timeout:g} s in {call}, and has died or hangs."
    advice = "See its log."
    return Failure(Code.TIMEOUT, cause, advice, names_action=True, ranks=tuple(ranks))


def farewell(error: BaseException | None) -> Failure:
    """What a rank leaves behind when it closes its channel, after `error` or in good order."""
    if error is None:
        return Failure(Code.TIMEOUT, "it has closed its manager.", EVERY_RANK)
    failure = Failure.of(error, "training")
    if failure.code is Code.UNEXPECTED and not failure.ranks:
        return Failure(Code.REFUSED, f"it {failure.summary()}")
    return Failure(Code.REFUSED, f"it has stopped on an error: {failure.summary()}")


def gone(farewell: Failure, call: Call) -> Failure:
    return replace(farewell, cause=f"did not call {call}: {farewell.cause}", names_action=True)


def out_of_step(calls: Mapping[int, Call]) -> Failure:
    callers: dict[Call, list[int]] = {}
    for rank, call in sorted(calls.items()):
        callers.setdefault(call, []).append(rank)
    listed = "; ".join(f"{name_ranks(ranks)} called {call}" for call, ranks in list(callers.items())[:8])
    return Failure(
        Code.CONFLICT if all(call.step is not None for call in callers) else Code.REFUSED,
        f"the ranks are out of step: {listed}.",
        "Every rank must make the same calls, with the same step.",
    )
