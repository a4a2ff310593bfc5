"""`distckpt inspect`. Reads the index alone, and needs no torch."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from distckpt.checkpoint import describe_size
from distckpt.cli import arguments, terminal
from distckpt.cli.facts import Facts
from distckpt.cli.leaves import Leaf, describe, leaves, ranks_of
from distckpt.cli.terminal import Status, Styled
from distckpt.format.datafile import DTYPES
from distckpt.format.index import Index, Layout
from distckpt.format.reporting import counted
from distckpt.loading.selection import with_checkpoint
from distckpt.run.catalog import Entry

_MOST_ROWS = 12

Row = dict[str, Any]


def run(path: str, step: str | None, wanted: Sequence[str], as_json: bool) -> int:
    storage = arguments.source(path)
    if arguments.is_trainers(storage):
        from distckpt.cli import sealed

        sealed.inspect(storage, step, wanted, as_json)
        return Status.OK
    entry, items = with_checkpoint(storage, arguments.which(storage, step), partial(_read, wanted))
    if as_json:
        terminal.as_json(Facts.of(entry).as_json() | {"items": items})
        return Status.OK
    _show_summary(entry, items)
    for item in items:
        if wanted or item["name"] != "rng":
            _show_item(item, None if wanted else _MOST_ROWS)
    return Status.OK


def _read(wanted: Sequence[str], entry: Entry) -> tuple[Entry, list[Row]]:
    index = entry.open().index
    return entry, [_item(index, name) for name in arguments.chosen_items(wanted, index.items)]


def _item(index: Index, name: str) -> Row:
    item = index.items[name]
    ranks = ranks_of(item)
    variants: dict[str, dict[int | str, tuple[Leaf, list[int]]]] = {}
    for rank in ranks:
        for path, leaf in leaves(item, rank).items():
            variants.setdefault(path, {}).setdefault(leaf.identity, (leaf, []))[1].append(rank)
    tensors, values = [], []
    first_names: dict[int | str, str] = {}
    for path, copies in variants.items():
        for identity, (leaf, owners) in copies.items():
            row: Row = {"key": path, "ranks": None if len(owners) == len(ranks) else owners}
            if leaf.tensor is None:
                values.append(row | {"value": leaf.tree})
                continue
            layout, first = index.layouts[leaf.tensor.layout], first_names.setdefault(identity, path)
            row |= {"dtype": leaf.tensor.dtype, "shape": list(layout.shape), "shards": len(layout.boxes)}
            tensors.append(row | {"sharded_dims": _cut(layout), "tied_to": None if first == path else first})
    size = sum(
        math.prod(index.layouts[copy.layout].shape) * DTYPES[copy.dtype].itemsize
        for copies in item.tensors.values()
        for copy in copies
    )
    summary = {"name": name, "kind": item.kind, "per_rank": item.per_rank, "size_bytes": size}
    return summary | {"tensors": tensors, "values": values}


def _cut(layout: Layout) -> list[int]:
    return [
        dim for dim, size in enumerate(layout.shape) if any(box.sizes[dim] != size for box in layout.boxes)
    ]


def _show_summary(entry: Entry, items: list[Row]) -> None:
    manifest = entry.manifest
    assert manifest is not None
    terminal.say(Styled(entry.url, "bold"))
    terminal.say(
        f"step {entry.step}, {describe_size(entry.size_bytes)}, {manifest.format}, saved by "
        f"{counted(manifest.world_size, 'rank')} at {manifest.created:%Y-%m-%d %H:%M:%S %Z}"
    )
    if entry.metrics:
        terminal.say(arguments.describe_metrics(entry.metrics))
    rows = []
    for item in items:
        own = [row for row in _rank_0(item["tensors"]) if not row["tied_to"]]
        rows.append(
            [
                item["name"],
                item["kind"] + (", per rank" if item["per_rank"] else ""),
                f"{len(own):,}",
                f"{sum(math.prod(row['shape']) for row in own):,}",
                describe_size(item["size_bytes"]),
                ", ".join(dtype for dtype, _ in Counter(row["dtype"] for row in own).most_common()),
            ]
        )
    terminal.say()
    terminal.table(["ITEM", "KIND", ">TENSORS", ">ELEMENTS", ">SIZE", "DTYPES"], rows)


def _rank_0(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row["ranks"] is None or 0 in row["ranks"]]


def _show_item(item: Row, most: int | None) -> None:
    name = item["name"]
    tensors = [
        [row["key"], row["dtype"], str(row["shape"]), _sharding(row), _ranks(row)]
        for row in item["tensors"][:most]
    ]
    values = [[row["key"], describe(row["value"]), _ranks(row)] for row in item["values"][:most]]
    for part, headings, rows in (
        ("tensors", ["DTYPE", "SHAPE", "STORED"], tensors),
        ("values", ["VALUE"], values),
    ):
        if rows:
            terminal.say()
            terminal.say(Styled(name, "bold"), f": {part}")
            terminal.table(["KEY", *headings, "RANKS"], rows)
        if more := len(item[part]) - len(rows):
            terminal.say(Styled(f"and {more:,} more; --item {name} shows them all.", "dim"))


def _sharding(row: Row) -> str:
    if row["tied_to"]:
        return f"tied to {row['tied_to']}"
    if row["shards"] == 1:
        return "whole"
    return f"{row['shards']} shards, dim {' and '.join(map(str, row['sharded_dims']))}"


def _ranks(row: Row) -> str:
    ranks = row["ranks"] or []
    return ", ".join(map(str, ranks[:4])) + (f" and {len(ranks) - 4} more" if len(ranks) > 4 else "")
