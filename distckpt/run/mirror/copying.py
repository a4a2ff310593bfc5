"""Copying one committed checkpoint to another root: verified at both ends, manifest last."""

from contextlib import suppress

from distckpt.errors import CheckpointError
from distckpt.format.stored import StoredCheckpoint
from distckpt.run.catalog import Entry
from distckpt.run.commit import Draft
from distckpt.run.mirror.uploads import UploaderLost, Uploaders, upload
from distckpt.run.transfers import Progress, Shares


def copy_checkpoint(
    source: StoredCheckpoint, draft: Draft, uploaders: Uploaders | None, progress: Progress
) -> Entry:
    """Fill and commit `draft`. `CorruptCheckpointError` means that the source is damaged."""

    def beat() -> None:
        progress()
        draft.touch()

    manifest = source.manifest.as_whole()
    shares = Shares(source.directory, manifest.save_id, manifest.slim, manifest.files)
    try:
        draft.create({file.path.rpartition("/")[0] for file in manifest.files} - {""})
        draft.require_alone()  # another manager's copy would have the same file names
        if left := uploaders.share_out(source, shares, draft, beat) if uploaders else source.files:
            upload(shares.select(left), source.source, draft.storage, draft.name, beat)
        draft.check(manifest)
        return draft.publish(manifest)
    except UploaderLost:
        raise  # its marker keeps the next copy out of this directory
    except CheckpointError:
        with suppress(CheckpointError):
            draft.discard()
        raise
