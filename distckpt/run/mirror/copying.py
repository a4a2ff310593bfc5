"""Copying one committed checkpoint to another root: verified at both ends, manifest last."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from distckpt.errors import CheckpointError, CorruptCheckpointError, StorageError
from distckpt.format.datafile import DataFile
from distckpt.format.manifest import join, part_name
from distckpt.format.stored import StoredCheckpoint
from distckpt.process.threads import in_parallel
from distckpt.run.catalog import Entry
from distckpt.run.commit import Draft


def copy_checkpoint(source: StoredCheckpoint, draft: Draft, progress: Callable[[], None]) -> Entry:
    """Fill and commit `draft`. `CorruptCheckpointError` means that the source is damaged."""

    def beat() -> None:
        progress()
        draft.touch()

    manifest, storage = source.manifest, draft.storage
    writers = [
        rank for rank in range(manifest.world_size) if part_name(rank, manifest.save_id) in source.files
    ]
    files = [file for rank in writers for file in source.part(rank).files]
    documents = [file.path for file in manifest.files if file.checksum]
    folders = {file.path.rpartition("/")[0] for file in manifest.files} - {""}
    try:
        draft.create(folders)
        draft.require_alone()  # another manager's copy would have the same file names
        in_parallel(lambda file, _: _copy_data(source, draft, file, beat), files, storage.parallel_files)
        in_parallel(lambda path, _: _copy_document(source, draft, path), documents, storage.parallel_files)
        for folder in folders:
            storage.sync_directory(join(draft.name, folder))
        storage.sync_directory(draft.name)
        _read_back(StoredCheckpoint(storage, draft.name, manifest), files, documents, beat)
        draft.check(manifest)
        return draft.publish(manifest)
    except CheckpointError:
        with suppress(CheckpointError):
            draft.discard()
        raise


def _copy_data(source: StoredCheckpoint, draft: Draft, file: DataFile, progress: Callable[[], None]) -> None:
    def content() -> Iterator[memoryview]:
        with source.open(file, [(0, file.size)], progress) as verified:
            yield verified.header
            yield from verified.blocks()

    draft.storage.write(join(draft.name, file.path), content, file.size)


def _copy_document(source: StoredCheckpoint, draft: Draft, path: str) -> None:
    data = source.document_bytes(path)
    draft.storage.write(join(draft.name, path), lambda: [data], len(data))


def _read_back(
    copy: StoredCheckpoint, files: list[DataFile], documents: list[str], progress: Callable[[], None]
) -> None:
    threads = copy.source.threads_for(sum(file.size for file in files))
    try:
        in_parallel(lambda path, _: len(copy.document_bytes(path)), documents, threads)
        in_parallel(lambda file, _: copy.verify(file, progress), files, threads)
    except CorruptCheckpointError as error:
        raise StorageError(f"what was written did not read back the same: {error}") from error
