"""A job's first save, with no metrics: it may hold just what the job has loaded, as in a rerun."""

import logging
from contextlib import suppress

from distckpt.errors import CorruptCheckpointError, StorageError
from distckpt.format.manifest import Manifest
from distckpt.format.stored import StoredCheckpoint
from distckpt.run.catalog import Entry
from distckpt.run.commit import Draft
from distckpt.run.history import Timeline
from distckpt.run.stages import Written

logger = logging.getLogger("distckpt")


def only_copy_of(
    loaded: Entry, save: Written, draft: Draft, new: Manifest, timeline: Timeline
) -> Entry | None:
    """The loaded checkpoint, if it is the newest and the save holds nothing else."""
    for newest in timeline.live[-1:]:
        with suppress(CorruptCheckpointError, StorageError):
            if newest.save_id == loaded.save_id and _same(save, newest, draft, new, and_the_rest=True):
                return newest
    return None


def inherited(
    loaded: Entry, save: Written, draft: Draft, new: Manifest, timeline: Timeline
) -> dict[str, float]:
    """The loaded checkpoint's metrics, late ones too, if the save has its step and its weights."""
    old = next((each for each in timeline.at(save.step) if each.save_id == loaded.save_id), loaded)
    if old.step != save.step or not old.metrics:
        return {}
    draft.check(new)
    try:
        if not _same(save, old, draft, new, and_the_rest=False):
            return {}
    except (CorruptCheckpointError, StorageError) as error:
        logger.warning("step %d keeps its metrics, but its weights were not compared: %s", old.step, error)
    return old.metrics


def _same(save: Written, old: Entry, draft: Draft, new: Manifest, and_the_rest: bool) -> bool:
    """Checksums decide where the ranks are as many as before. Otherwise rank 0 reads both checkpoints."""
    stored = old.open()
    if draft.storage.spans_disks and stored.manifest.world_size != new.world_size:
        raise StorageError("they lie on the nodes' own disks, and the number of ranks has changed.")
    return save.same_weights(stored, StoredCheckpoint(draft.storage, draft.name, new), and_the_rest)
