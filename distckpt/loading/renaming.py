"""The `rename` argument: applying it, and finding one that would help."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from distckpt.errors import Code, Failure, StateMismatchError
from distckpt.format.index import Dims

Prefixes = Mapping[str, str | None]
Rename = Prefixes | Callable[[str], str | None]
Shapes = Mapping[str, Dims | None]
"""By key. None for a value that is no tensor."""

_MOST_PREFIXES, _TRIED = 6, 3


def new_name(rename: Rename, key: str) -> str | None:
    """None if the key is dropped."""
    if isinstance(rename, Mapping):
        prefix = max(filter(key.startswith, rename), key=len, default=None)
        if prefix is None:
            return key
        return None if (live := rename[prefix]) is None else live + key[len(prefix) :]
    if not isinstance(name := rename(key), str | None):
        cause = f"rename gave {name!r:.80} for the key {key!r}."
        raise Failure(Code.BAD_TYPE, cause, "Return the new key, or None to drop it.").error()
    return name


def sources(pairs: Iterable[tuple[str, str | None]]) -> dict[str, str]:
    """From saved keys with their new names, the saved key for each new name."""
    found: dict[str, str] = {}
    for key, name in pairs:
        if name is not None and found.setdefault(name, key) != key:
            raise StateMismatchError(
                f"the saved keys {found[name]!r} and {key!r} would both be loaded into {name!r}. "
                "Nothing was changed. Drop one of them by renaming it to None."
            )
    return found


def suggest(
    given: Prefixes,
    saved: Shapes,
    live: Shapes,
    fitting: Callable[[Prefixes], dict[str, str]],
    guesses: Iterable[tuple[str, str]],
) -> tuple[Prefixes, int]:
    """`given` with further prefixes, and how many more keys fit with it.

    `fitting` tries a rename out: it gives each live key that is then filled, with its saved key.
    """
    best, filled, guesses = given, fitting(given), list(guesses)
    at_first = len(filled)
    for _ in range(_MOST_PREFIXES):
        used = set(filled.values())
        spare = {k: shape for k, shape in saved.items() if k not in used and new_name(best, k) is not None}
        votes = Counter(_pairs(spare, {key: shape for key, shape in live.items() if key not in filled}))
        base, before = best, len(filled)
        for old, new in [*(pair for pair, _ in votes.most_common(2 * _TRIED)), *guesses] if spare else ():
            try:
                found = fitting(candidate := {**base, old: new})
            except StateMismatchError:
                continue
            if len(found) > len(filled):
                best, filled = candidate, found
        if len(filled) == before:
            break
    return best, len(filled) - at_first


def _pairs(spare: Shapes, empty: Shapes) -> Iterator[tuple[str, str]]:
    """For each spare key, the prefixes that tell it from the empty keys of its shape that end most alike."""
    by_ending = defaultdict(list)
    for key, shape in empty.items():
        for prefix, ending in _cuts(key):
            by_ending[ending, shape].append(prefix)
    for key, shape in spare.items():
        for old, ending in _cuts(key):
            if prefixes := by_ending.get((ending, shape)):
                first, dot, _ = ending.partition(".")
                # A bare "weight" of a common shape says nothing.
                for new in prefixes if len(prefixes) <= (_TRIED if dot else 1) else ():
                    yield old, new
                    yield old + first + dot, new + first + dot  # spares other keys with the same prefix
                break


def _cuts(key: str) -> list[tuple[str, str]]:
    """Each way to part a key after a dot, the longest ending first."""
    return [(key[:at], key[at:]) for at in range(len(key)) if at == 0 or key[at - 1] == "."]
