"""How a checkpoint fits the live objects, found out before anything is changed."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from distckpt.checkpoint import Checkpoint
from distckpt.comm.ranks import Ranks, each_item
from distckpt.errors import StateMismatchError
from distckpt.format.index import Item
from distckpt.format.snapshot import SavedItem, Targets
from distckpt.loading.fitting import NO_CHANGES, Changes, Fitting
from distckpt.state import rng
from distckpt.state.adapter import Adapter, Restore

logger = logging.getLogger("distckpt")

_LISTED = 20


@dataclass(frozen=True)
class LoadRequest:
    adapters: Callable[[], Mapping[str, Adapter]]
    only: Collection[str] | None
    strict: bool
    on_resize: str
    changes: Changes = NO_CHANGES


class Readable(NamedTuple):
    """What a load needs of a checkpoint, or of another tool's weights."""

    items: Mapping[str, Item]
    item: Callable[[str, int], SavedItem]
    """As the given rank saved it."""
    fill: Callable[[Mapping[str, Targets]], None]
    done: Callable[[], int]
    """The bytes that `fill` has read so far."""
    slim: list[str] | None = None


class _Findings(msgspec.Struct, frozen=True, array_like=True):
    """How a checkpoint fits the objects of one rank."""

    items: list[str]
    """The items that it means to load."""
    missing: list[str]
    unclaimed: dict[str, list[str]]
    mismatched: dict[str, str]
    resized: list[str]
    """Per-rank items that cannot follow a change in the number of ranks."""
    offered: list[str]
    """Unclaimed keys that an object's own loading code may yet take."""
    reshaped: list[str]
    hints: list[str]


_Report = tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]
_Verdicts = tuple[list[str], list[str], dict[str, str], list[str], list[str]]
"""Of a rank's own loading code: the missing, unexpected, mismatched and taken keys. Then the hints."""


def match(
    ranks: Ranks, reader: Readable, request: LoadRequest, record: Checkpoint
) -> tuple[dict[str, Restore], Checkpoint]:
    """Each item's pending load, and the record with the keys that do not fit. Ends the phase."""
    items, saved_size = reader.items, record.world_size
    in_state = request.adapters()
    adapters = {name: each for name, each in in_state.items() if not request.only or name in request.only}
    views, resized = {}, []
    missing: list[str] = []
    for name, adapter in adapters.items():
        if name not in items:
            missing += [name] if name != rng.NAME or request.only else []
        elif saved_size == ranks.size or (adapter.handles_resize and ranks.rank < saved_size):
            views[name] = reader.item(name, ranks.rank)
        elif adapter.handles_resize or not items[name].per_rank:
            views[name] = reader.item(name, 0)
        else:
            resized.append(name)

    slimmed = []
    if missing and reader.slim:
        slimmed = [f"The checkpoint is slim: slim_to has kept only {', '.join(map(repr, reader.slim))}."]

    def saved(name: str) -> SavedItem | None:
        return views.get(name) or (reader.item(name, 0) if name in items else None)

    fitting = Fitting(in_state, request.changes, saved, reader.fill)
    with fitting.storage_for(views):
        restores = each_item("matching", views, fitting.prepare)
        findings = _Findings(
            list(adapters),
            missing + [_key(name, key) for name, each in restores.items() for key in each.missing],
            {name: each.unclaimed for name, each in restores.items()},
            {_key(name, key): why for name, each in restores.items() for key, why in each.mismatched.items()},
            resized,
            [_key(name, key) for name, each in restores.items() for key in each.verdict.offered],
            fitting.reshaped,
            _hints(restores) + slimmed,
        )
        report, offered = ranks.decide(
            findings,
            _Findings,
            lambda found: _judge(found, list(items), record, request),
            tuple[_Report, set[str]],
        )
    for name, restore in restores.items():
        for key in [key for key in restore.verdict.offered if _key(name, key) not in offered]:
            restore.verdict.offered.pop(key)()
    for name in in_state.keys() - restores.keys():
        in_state[name].pass_over(restores)
    return restores, replace(record, missing=report[0], unexpected=report[1], mismatched=report[2])


def conclude(
    ranks: Ranks, restores: Mapping[str, Restore], request: LoadRequest, record: Checkpoint
) -> Checkpoint:
    """The record, with the keys that the objects' own loading code has turned down. Ends the phase."""
    verdicts = [(name, each.verdict) for name, each in restores.items()]
    mine = (
        [_key(name, key) for name, each in verdicts for key in each.missing],
        [_key(name, key) for name, each in verdicts for key in each.unexpected],
        {_key(name, key): why for name, each in verdicts for key, why in each.mismatched.items()},
        [_key(name, key) for name, each in verdicts for key in each.offered.keys() - each.unexpected],
        _hints(restores),
    )

    def unite(found: list[_Verdicts]) -> _Report:
        taken = {key for each in found for key in each[3]}
        return _report(
            [key for each in found for key in each[0]],
            [key for each in found for key in each[1] if key not in taken],
            {key: why for each in found for key, why in each[2].items()},
            record,
            request,
            "The state is partly loaded, as only a module's own loading code could tell.",
            [hint for each in found for hint in each[4]],
        )

    missing, unexpected, mismatched = ranks.decide(mine, _Verdicts, unite, _Report)
    return replace(
        record,
        missing=record.missing + missing,
        unexpected=record.unexpected + unexpected,
        mismatched=record.mismatched + mismatched,
    )


def _hints(restores: Mapping[str, Restore]) -> list[str]:
    return [each.verdict.hint for each in restores.values() if each.verdict.hint]


def _key(item: str, key: str) -> str:
    return f"{item}/{key}" if key else item


def _judge(
    findings: list[_Findings], saved_items: list[str], record: Checkpoint, request: LoadRequest
) -> tuple[_Report, set[str]]:
    """Unite the ranks' findings. A saved key is unexpected only if no rank has a place for it.

    Also gives the keys that would be, were they not offered to some object's own loading code.
    """
    wanted = {name for each in findings for name in each.items}
    if unknown := [name for name in request.only or () if name not in wanted]:
        raise StateMismatchError(f"only names {', '.join(map(repr, unknown))}, which `state` does not have.")
    if resized := list(dict.fromkeys(name for each in findings for name in each.resized)):
        change = f"step {record.step} was saved by {record.world_size} ranks and is loaded by {len(findings)}"
        if request.on_resize == "error":
            raise StateMismatchError(
                f"{change}, but {', '.join(map(repr, resized))} holds state for each rank. "
                "Nothing was changed. "
                "Use the same number of ranks, or pass on_resize='reset' to leave such items as they are."
            )
        logger.warning(
            "%s, so the per-rank state of %s is not restored.", change, ", ".join(map(repr, resized))
        )
    missing = [key for each in findings for key in each.missing]
    mismatched = {key: why for each in findings for key, why in each.mismatched.items()}
    unexpected = [] if request.only else [name for name in saved_items if name not in wanted]
    for name in saved_items:
        if lists := [each.unclaimed[name] for each in findings if name in each.unclaimed]:
            nowhere = set(lists[0]).intersection(*lists[1:])
            unexpected += [_key(name, key) for key in lists[0] if key in nowhere]
    offered = {key for each in findings for key in each.offered}.intersection(unexpected)
    unexpected = [key for key in unexpected if key not in offered]
    hints = [hint for each in findings for hint in each.hints]
    report = _report(missing, unexpected, mismatched, record, request, "Nothing was changed.", hints)
    if reshaped := list(dict.fromkeys(key for each in findings for key in each.reshaped)):
        logger.warning(
            "these changed shape, so only the part that the shapes share is loaded, and their optimizer "
            "state starts afresh: %s",
            _some(reshaped),
        )
    return report, offered


def _report(
    missing: list[str],
    unexpected: list[str],
    mismatched: dict[str, str],
    record: Checkpoint,
    request: LoadRequest,
    outcome: str,
    hints: list[str],
) -> _Report:
    missing, unexpected = list(dict.fromkeys(missing)), list(dict.fromkeys(unexpected))
    problems = {
        "missing from the checkpoint": missing,
        "unexpected in the checkpoint": unexpected,
        "mismatched": [f"{key} ({why})" for key, why in mismatched.items()],
    }
    if listing := "".join(f"\n  {title}: {_some(keys)}" for title, keys in problems.items() if keys):
        listing += "".join(f"\n{hint}" for hint in dict.fromkeys(hints))
        if request.strict:
            raise StateMismatchError(
                f"{record.path} does not fit the state:{listing}\n{outcome} Pass strict=False to "
                "load what fits, or only=[...] to load some of the items."
            )
        logger.warning("%s fits the state only in part:%s", record.path, listing)
    return tuple(missing), tuple(unexpected), tuple(mismatched)


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else ""
    return ", ".join(key if key.isprintable() else repr(key) for key in keys[:_LISTED]) + more
