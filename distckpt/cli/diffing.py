"""`distckpt diff`."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from distckpt.cli import arguments, terminal
from distckpt.cli.facts import Facts
from distckpt.cli.leaves import Leaf, describe, leaves, ranks_of
from distckpt.cli.terminal import Status, Styled, UsageError, json_number
from distckpt.format.datafile import DTYPES
from distckpt.format.index import Index
from distckpt.format.reporting import Meter, Progress, counted
from distckpt.format.stored import StoredCheckpoint
from distckpt.loading.selection import with_checkpoint
from distckpt.run.catalog import Entry
from distckpt.run.roots import is_checkpoint_directory

_MOST_ROWS = 12

Row = dict[str, Any]


class _Pair(NamedTuple):
    """One path of an item, in A and in B."""

    key: str
    a: Leaf | None
    b: Leaf | None


def run(first: str, second: str, steps: Sequence[str], wanted: Sequence[str], as_json: bool) -> int:
    storages = [arguments.source(first), arguments.source(second)]
    if len(steps) > 2:
        raise UsageError("argument --step: give it once for both roots, or twice: for A, then B.")
    chosen: list[str | None] = list(steps) if len(steps) == 2 else [steps[0] if steps else None] * 2
    if len(steps) == 1 and sum(alone := [is_checkpoint_directory(each) for each in storages]) == 1:
        chosen[alone.index(True)] = None
    which_a, which_b = map(arguments.which, storages, chosen)
    with terminal.progress("Comparing") as progress:
        report = with_checkpoint(
            storages[0],
            which_a,
            lambda a: with_checkpoint(storages[1], which_b, lambda b: _compare(a, b, wanted, progress)),
        )
    if as_json:
        terminal.as_json(report)
    else:
        _show(report, None if wanted else _MOST_ROWS)
    return Status.OK


def _compare(a: Entry, b: Entry, wanted: Sequence[str], progress: Progress) -> Row:
    sides = a.open(), b.open()
    names = arguments.chosen_items(wanted, sides[0].index.items | sides[1].index.items)
    pairs = {name: dict(_pairs(sides, name)) for name in names}
    indexes = sides[0].index, sides[1].index
    everything = (pair for by_rank in pairs.values() for found in by_rank.values() for pair in found)
    total = sum(_size(indexes[0], pair.a) for pair in everything if _alike(indexes, pair))
    advance = Meter(progress, total).advance
    items = []
    for name, by_rank in pairs.items():
        repeated = Counter(pair.key for found in by_rank.values() for pair in found)
        differences = [
            {"key": pair.key, "rank": rank if rank or repeated[pair.key] > 1 else None} | difference
            for rank, found in by_rank.items()
            for pair, difference in zip(found, _differences(sides, name, rank, found, advance), strict=True)
            if difference
        ]
        items.append({"name": name, "compared": repeated.total(), "differences": differences})
    same = not any(item["differences"] for item in items)
    return {"a": Facts.of(a).as_json(), "b": Facts.of(b).as_json(), "same": same, "items": items}


def _pairs(sides: Sequence[StoredCheckpoint], name: str) -> Iterator[tuple[int, list[_Pair]]]:
    """For each rank that both have, the pairs that no lower rank had."""
    items = [side.index.items.get(name) for side in sides]
    common = min(side.manifest.world_size for side in sides)
    seen = set()
    for rank in sorted({rank for item in items if item for rank in ranks_of(item) if rank < common}):
        a, b = (leaves(item, rank) if item else {} for item in items)
        found = []
        for key in a | b:
            pair = _Pair(key, a.get(key), b.get(key))
            if (identity := (key, pair.a and pair.a.identity, pair.b and pair.b.identity)) not in seen:
                seen.add(identity)
                found.append(pair)
        yield rank, found


def _differences(
    sides: Sequence[StoredCheckpoint],
    name: str,
    rank: int,
    pairs: list[_Pair],
    advance: Callable[[int], None],
) -> Iterator[Row | None]:
    from distckpt.cli.distance import distance
    from distckpt.convert.export.source import ItemReader

    indexes = sides[0].index, sides[1].index
    keys = [(pair.a.key, pair.b.key) for pair in pairs if pair.a and pair.b and _alike(indexes, pair)]
    streams = [
        ItemReader(side, name, rank).read([str(both[at]) for both in keys])
        for at, side in enumerate(sides)
        if keys
    ]
    for pair in pairs:
        a, b = map(_summary, indexes, (pair.a, pair.b))
        row: Row = {"a": a, "b": b, "elements": None, "max_abs": None, "relative": None}
        if _alike(indexes, pair):
            found = distance(*map(next, streams))
            advance(_size(indexes[0], pair.a))
            row |= {field: json_number(value) for field, value in found._asdict().items()}
        elif (x := _number(pair.a)) is not None and (y := _number(pair.b)) is not None:
            row |= {
                "max_abs": json_number(abs(y - x)),
                "relative": json_number(abs(y - x) / abs(x)) if x else None,
            }
        yield row if row["elements"] or json.dumps(a) != json.dumps(b) else None


def _summary(index: Index, leaf: Leaf | None) -> Row | None:
    if leaf is None:
        return None
    if leaf.tensor is None:
        return {"value": leaf.tree}
    return {"dtype": leaf.tensor.dtype, "shape": list(index.layouts[leaf.tensor.layout].shape)}


def _alike(indexes: Sequence[Index], pair: _Pair) -> bool:
    """Whether both are tensors of one shape."""
    a, b = ((each or {}).get("shape") for each in map(_summary, indexes, (pair.a, pair.b)))
    return a is not None and a == b


def _size(index: Index, leaf: Leaf | None) -> int:
    assert leaf and leaf.tensor
    return math.prod(index.layouts[leaf.tensor.layout].shape) * DTYPES[leaf.tensor.dtype].itemsize


def _number(leaf: Leaf | None) -> float | None:
    is_number = leaf is not None and type(leaf.tree) in (int, float) and abs(leaf.tree) < 1e300
    return leaf.tree if leaf and is_number else None


def _show(report: Row, most: int | None) -> None:
    for side in "ab":
        facts = report[side]
        metrics = arguments.describe_metrics({name: float(value) for name, value in facts["metrics"].items()})
        terminal.say(Styled(f"{side.upper()}: ", "bold"), f"{facts['path']}  {metrics}".rstrip())
    if len(ranks := {report[side]["world_size"] for side in "ab"}) > 1:
        terminal.say(f"Per-rank state is compared for the first {counted(min(ranks), 'rank')}.")
    for item in report["items"]:
        name, differences = item["name"], item["differences"]
        terminal.say()
        count = f"{len(differences):,} of {item['compared']:,} differ" if differences else "the same"
        terminal.say(Styled(name, "bold"), f": {count}")
        if most is not None:  # the largest changes first
            differences = sorted(differences, key=_importance)
        rows = [
            [
                row["key"],
                _figure(row["rank"]),
                _change(row),
                _figure(row["max_abs"]),
                _figure(row["relative"]),
            ]
            for row in differences[:most]
        ]
        terminal.table(["KEY", ">RANK", "CHANGE", ">MAX ABS", ">RELATIVE"], rows)
        if more := len(differences) - len(rows):
            terminal.say(Styled(f"and {more:,} more; --item {name} shows them all.", "dim"))


def _importance(row: Row) -> float:
    relative = float("nan" if row["elements"] is None else row["relative"])
    return -math.inf if math.isnan(relative) else -relative


def _change(row: Row) -> str:
    a, b = row["a"], row["b"]
    if a is None or b is None:
        return f"only in {'B' if a is None else 'A'}: {_side(a or b)}"
    if row["elements"] is None:
        return f"{_side(a)} -> {_side(b)}" if _side(a) != _side(b) else f"differs within {_side(a)}"
    cast = f"{a['dtype']} -> {b['dtype']}, " if a != b else ""
    return f"{cast}{row['elements']:,} of {counted(math.prod(a['shape']), 'element')}"


def _side(summary: Row) -> str:
    return describe(summary["value"]) if "value" in summary else f"{summary['dtype']} {summary['shape']}"


def _figure(number: float | str | None) -> str:
    return "" if number is None else f"{number:.3g}" if isinstance(number, float) else str(number)
