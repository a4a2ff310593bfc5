"""The file that Lightning's `load_from_checkpoint` opens."""

from typing import Any

from distckpt.convert.export.source import Feed, ItemReader
from distckpt.errors import UnsupportedValueError
from distckpt.format.stored import StoredCheckpoint

_ITEM, _VERSION = "trainer", "pytorch-lightning_version"


def ckpt(
    stored: StoredCheckpoint, weights: Any, feed: Feed, allow_pickle: bool, is_changed: bool
) -> dict[str, Any]:
    """Lightning's own record of the run, around `weights`. Where a hook has saved others, those count."""
    record = feed.add(ItemReader(stored, _ITEM), None, allow_pickle) if _ITEM in stored.index.items else None
    if not isinstance(record, dict) or _VERSION not in record:
        raise UnsupportedValueError(
            "this checkpoint was not saved by Lightning's Trainer, so it lacks what a .ckpt holds beside the "
            "weights. Export it to a .pt file, and give that to load_state_dict."
        )
    if is_changed and "state_dict" in record:
        raise UnsupportedValueError(
            "a hook has saved weights of its own, as WeightAveraging does, and a .ckpt holds those. They "
            "cannot be averaged or cast: leave out --average and --dtype."
        )
    return {"state_dict": weights, **record}
