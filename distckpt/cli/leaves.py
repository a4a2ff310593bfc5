"""A saved item as flat paths to tensors and plain values, read from its typed JSON. Needs no torch.

Nothing is decoded, so nothing is unpickled, and a malformed tree is only shown as it is.
"""

import json
import struct
from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from distckpt.errors import CorruptCheckpointError
from distckpt.format.index import Item, StoredTensor, StoredValue, Tree, copy_for

_DEEPEST = 200
_WIDEST = 72
_CODES = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"} | {
    f"{sign}int{8 << at}": code.upper() if sign else code
    for sign in ("", "u")
    for at, code in enumerate("bhiq")
}
_BRACKETS = {"tuple": ("(", ")"), "set": ("{", "}"), "frozenset": ("{", "}")}


class Leaf(NamedTuple):
    tree: Tree
    key: str | None = None
    """The tensor's key in its item, if it is a tensor or a NumPy array."""
    tensor: StoredTensor | None = None

    @property
    def identity(self) -> int | str:
        """Equal for two ranks that have the same copy. As text, since in Python 1 == 1.0 == True."""
        return id(self.tensor) if self.tensor else json.dumps(self.tree)


def ranks_of(item: Item) -> list[int]:
    """Rank 0, and the ranks that may see the item otherwise."""
    keys: list[Sequence[StoredValue | StoredTensor]] = [*item.fields.values(), *item.tensors.values()]
    varied = [copies for copies in keys if len(copies) > 1]
    return sorted({0, *(rank for copies in varied for copy in copies for rank in copy.ranks or ())})


def leaves(item: Item, rank: int) -> dict[str, Leaf]:
    """As one rank saved them, under the paths that they have in the item's state dict."""
    found: dict[str, Leaf] = {}
    clashes = 1
    for start, field in _fields(item, rank):
        for path, tree in _walk(start, field, 0, item):
            while path in found:  # as with {1: a, "1": b}
                path += f"#{(clashes := clashes + 1)}"
            if (key := _tensor_key(tree)) is None:
                found[path] = Leaf(tree)
            elif key in item.tensors:
                found[path] = Leaf(tree, key, copy_for(item.tensors[key], rank))
            else:
                raise CorruptCheckpointError(
                    f"the index names the tensor {key!r:.200}, and does not hold it."
                )
    return found


def describe(tree: Tree) -> str:
    """Much as Python would print the value, cut to fit a line."""
    text = _text(tree, 0)
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST - 3]}..."


def _fields(item: Item, rank: int) -> Iterator[tuple[str, Tree]]:
    groups: dict[int, list[str]] = {}
    for key, copies in item.fields.items():
        match item.kind, key.partition("."), copy_for(copies, rank).tree:
            case "value", _, tree:
                if key == "value":  # its other fields are hints for a load
                    yield "", tree
            case "optimizer", ("state", _, name), [int(group), _, state]:
                groups.setdefault(group, []).append(name)
                if state != {"dict": []}:
                    yield key, state
            case _, _, tree:
                yield key, tree
    for group, names in groups.items():
        yield f"param_groups.{group}.params", names


def _walk(path: str, tree: Tree, depth: int, item: Item) -> Iterator[tuple[str, Tree]]:
    """Mappings are opened, and sequences only if they hold more than plain values."""
    match tree := _with_shards(tree, item.notes):
        case {"table": column}:
            yield from _columns(path, column, depth, item)
            return
    children = _children(tree) if depth < _DEEPEST else []
    if not children or not (_pairs(tree) or _has_parts(tree, depth)):
        yield path or "value", tree
        return
    for name, child in children:
        yield from _walk(f"{path}.{name}" if path else name, child, depth + 1, item)


def _columns(path: str, column: Tree, depth: int, item: Item) -> Iterator[tuple[str, Tree]]:
    """A table's columns, with a star for the row. Each is shown whole, and so is each tensor behind it."""
    parts: list[tuple[object, Tree]] = []
    match column if depth < _DEEPEST else None:
        case ["kept", inner]:
            parts = [("", inner)]
        case ["mixed", picks, list(columns)]:
            parts = [("(order)", ["numbers", picks]), *(("", each) for each in columns)]
        case ["runs", empty, lengths, [*keys, values]]:
            parts = [("(kind)", empty), ("(length)", ["numbers", lengths])]
            parts += [*(("(keys)", each) for each in keys), ("*", values)]
        case ["fields", [kind, *names], list(columns)]:
            fields = names[0] if names and isinstance(names[0], list) else range(len(columns))
            parts = [("(kind)", names[-1] if len(names) > 1 else kind), *zip(fields, columns, strict=False)]
        case ["arrays", key, shapes]:
            parts = [("", {"array": key}), ("(shapes)", {"shapes": shapes})]
        case ["tensors", list(keys), list(packs)] if all(type(each) is list and each for each in packs):
            parts = [("", {"tensor": key}) for key, *_ in packs]
            parts += [("", {"tensor": key}) for key in keys if type(key) is str and key in item.tensors]
            parts.append(("(keys)", {"keys": [keys, packs]}))
        case ["values", trees]:
            yield from _walk(path, trees, depth + 1, item)
        case ["numbers" | "scalars" | "same" | "enums" as tag, *body]:
            yield path, {tag: body}
        case _:
            yield path, column
    for name, part in parts:
        yield from _columns(".".join(filter(None, (path, str(name)))), part, depth + 1, item)


def _numbers(tree: Tree) -> str:
    """How many a column has, and its first few."""
    with suppress(LookupError, TypeError, ValueError, struct.error):
        code, data = f"<{_CODES[tree[0]]}", b64decode(tree[1])
        first = [repr(number) for (number,) in islice(struct.iter_unpack(code, data), 8)]
        if (count := len(data) // struct.calcsize(code)) == 1:
            return first[0]
        return f"{count:,} values: {', '.join(first)}" + ", ..." * (count > len(first))
    return "numbers"


def _with_shards(tree: Tree, notes: Mapping[str, str]) -> Tree:
    """A subclass that was saved shard by shard has a note with the tree of each."""
    match tree:
        case {"composite": [str(key), _, _, "shards", _, _]}:
            start = f"shard.{key}@"
            names = sorted(name for name in notes if name.startswith(start))
            with suppress(RecursionError, ValueError):
                return {"dict": [[name.removeprefix(start), json.loads(notes[name])] for name in names]}
    return tree


def _has_parts(tree: Tree, depth: int) -> bool:
    return depth < _DEEPEST and any(
        isinstance(child, dict | list)
        and (
            _tensor_key(child) is not None
            or "composite" in child
            or bool(_pairs(child))
            or _has_parts(child, depth + 1)
        )
        for _, child in _children(tree)
    )


def _children(tree: Tree) -> list[tuple[str, Tree]]:
    if pairs := _pairs(tree):
        return [(key if isinstance(key, str) else describe(key), value) for key, value in pairs]
    return [(str(at), value) for at, value in enumerate(_items(tree) or ())]


def _pairs(tree: Tree) -> list[Tree] | None:
    match tree:
        case (
            {"dict": list(pairs)}
            | {"counter": list(pairs)}
            | {"namespace": list(pairs)}
            | {"simple_namespace": list(pairs)}
            | {"ordered_dict": [list(pairs), _]}
            | {"defaultdict": [list(pairs), _]}
            | {"object": [_, _, {"dict": list(pairs)}, _]}
        ) if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            return pairs
        case {"composite": [_, _, _, form, list(pairs), details]} if form != "shards":
            return _pairs({"dict": pairs if details is None else [*pairs, [form, details]]})
    return None


def _items(tree: Tree) -> list[Tree] | None:
    match tree:
        case (
            list(items)
            | {"tuple": list(items)}
            | {"deque": [list(items), _]}
            | {"object_array": [_, list(items)]}
            | {"object": [_, _, list(items), _]}
        ):
            return items
    return None


def _tensor_key(tree: Tree) -> str | None:
    match tree:
        case {"tensor": str(key)} | {"array": str(key)} | {"raw_array": [_, _, str(key)]}:
            return key
    return None


def _text(tree: Tree, depth: int) -> str:
    if depth > 8:
        return "..."
    if not isinstance(tree, dict | list):
        return repr(tree[:_WIDEST] if isinstance(tree, str) else tree)
    if (pairs := _pairs(tree)) is not None:
        shown = (f"{_text(key, depth + 1)}: {_text(value, depth + 1)}" for key, value in pairs)
        return "{" + ", ".join(islice(shown, _WIDEST)) + "}"
    tag = next(iter(tree), "") if isinstance(tree, dict) else ""
    body = tree.get(tag) if isinstance(tree, dict) else tree
    items = body if tag in _BRACKETS and isinstance(body, list) else _items(tree)
    if items is not None:
        opening, closing = _BRACKETS.get(tag, ("[", "]"))
        return opening + ", ".join(_text(each, depth + 1) for each in items[:_WIDEST]) + closing
    match tag, body:
        case "pickle", _:
            return "<pickled; not loaded>"
        case ("float" | "int" | "dtype" | "date", str(text)) | ("datetime" | "time", [str(text), _, _]):
            return text
        case "object", ["enum", str(name), _, str(member)]:
            return f"{name.rpartition('.')[2]}.{member}"
        case "numbers" | "scalars", [numbers]:
            return _numbers(numbers)
        case "shapes", [shapes, _]:
            return _text(shapes, depth + 1)
        case "keys", [keys, _]:
            return _text(keys, depth + 1)
        case "same", _:
            return "<objects that are stored in another column>"
        case "generator", [str(kind), _]:
            return f"<{kind} generator>"
        case ("scalar", [_, value]) | ("object", [_, _, value, _]):
            return _text(value, depth + 1)
    return f"{tag}({_text(body, depth + 1)})"
