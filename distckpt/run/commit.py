"""The life of one checkpoint directory. Each order of operations here is safe to cut off anywhere."""

import os
import secrets
import socket
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

import msgspec

from distckpt.errors import CorruptCheckpointError, StepConflictError, StorageError, UnsupportedValueError
from distckpt.format.manifest import LARGEST_MANIFEST, MANIFEST, Manifest, join, read_manifest, seal
from distckpt.run.catalog import (
    DELETING,
    Condition,
    Entry,
    Marker,
    examine,
    first_mismatch,
    markers_in,
    only_litter,
)
from distckpt.storage import MissingFileError, Storage, StorageFullError
from distckpt.storage.base import FileInfo

VISIBLE_WITHIN_SECONDS = 90
"""NFS clients trust what they know of a directory for up to a minute."""

ONE_JOB = "Two jobs must not share a root: stop one of them, or give each its own."


class Draft:
    """A directory that is being written."""

    def __init__(self, storage: Storage, name: str, save_id: str, sequence: int, timeout: float) -> None:
        self.storage, self.name, self.save_id = storage, name, save_id
        self.sequence, self._timeout = sequence, timeout
        self.marker = f"in-progress-{save_id}.json"
        self._next_touch = float("inf")
        self._published = False
        self._manifest_id = save_id
        """A copy's marker has an id of its own, and its manifest that of the original."""

    def create(self, folders: Iterable[str]) -> None:
        data = self._marker_bytes()

        def mark() -> None:
            self.storage.make_directory(self.name)
            self.storage.write(join(self.name, self.marker), lambda: [data], len(data))

        try:
            mark()
        except StorageError:
            if self.name in self.storage.listing().directories:
                raise
            mark()  # a sweep took it for a leftover while it was empty
        try:
            self.storage.sync_directory(self.name)
            for folder in sorted(folders):
                self.storage.make_directory(join(self.name, folder))
        except StorageError:
            self.require_intact()
            raise
        self._schedule_touch()

    def touch(self) -> None:
        """Show, now and then, that the writer is alive. Call it whenever there is progress."""
        if time.monotonic() >= self._next_touch:
            self._schedule_touch()
            data = self._marker_bytes()
            with suppress(StorageError):
                self.storage.publish(join(self.name, self.marker), lambda: [data], len(data))

    def require_alone(self) -> dict[str, FileInfo]:
        """The directory's files. Raises if another writer has marked, committed or swept it."""
        files = self.storage.walk(self.name)
        if MANIFEST in files or markers_in(files) != [self.marker]:
            raise self._conflict()
        return files

    def check(self, manifest: Manifest) -> None:
        """Wait until every file shows at its full size: another node's may take a while."""
        self._next_touch = float("inf")
        start = time.monotonic()
        while True:
            if (problem := first_mismatch(self.storage, self.name, manifest, self.require_alone())) is None:
                return
            waited = time.monotonic() - start
            if waited > min(self._timeout, VISIBLE_WITHIN_SECONDS):
                raise StorageError(
                    f"a file that was just written did not arrive within {waited:.0f} s: {problem}"
                )
            time.sleep(min(0.02 + waited / 4, 2, self._timeout / 8))

    def publish(self, manifest: Manifest) -> Entry:
        """Commit. A marker that cannot be removed does no harm, and the next save tries again."""
        data = seal(manifest)
        try:
            read_manifest(data, "the manifest")
        except CorruptCheckpointError as error:
            raise UnsupportedValueError(f"this checkpoint could never be loaded: {error}") from None
        self._manifest_id = manifest.save_id
        self.storage.publish(join(self.name, MANIFEST), lambda: [data], len(data))
        # `sweep` leaves its marker before it looks for a manifest, so one of us sees the other.
        if self._is_swept():
            raise self._conflict()
        self._published = True
        markers = [self.marker]
        with suppress(StorageError):
            self.storage.remove([join(self.name, self.marker)])
            markers = []
        size = len(data) + sum(file.size for file in manifest.files)
        return Entry(self.storage, self.name, manifest.step, Condition.COMMITTED, manifest, "", size, markers)

    def require_intact(self) -> None:
        """After a failed write: raise if the cause is that another job has swept the directory."""
        with suppress(StorageError):
            # If the root is empty too, it is the storage that has gone, not a job that has come.
            if self._is_swept() and self.storage.listing().directories:
                raise self._conflict()

    def _is_swept(self) -> bool:
        present = markers_in(self.storage.listing(self.name).files)
        return self.marker not in present or any(name.startswith(DELETING) for name in present)

    def discard(self) -> None:
        """Remove what this save wrote, unless it has committed. Another job's files stay."""
        self._next_touch = float("inf")
        if self._published:
            return
        storage, name = self.storage, self.name
        files = storage.walk(name)
        # A publish that reported an error may have landed all the same.
        manifest = b""
        with suppress(MissingFileError):
            manifest = storage.read(join(name, MANIFEST), LARGEST_MANIFEST) if MANIFEST in files else b""
        ours = self._manifest_id.encode() in manifest
        writers = {marker for marker in markers_in(files) if not marker.startswith(DELETING)}
        if (ours or b'"save_id"' not in manifest) and writers <= {self.marker}:
            _delete_files(storage, name, files)
            return
        if ours:
            storage.remove([join(name, MANIFEST)])
            storage.sync_directory(name)
        storage.remove([join(name, path) for path in files if self.save_id in path and path != self.marker])
        storage.remove([join(name, self.marker)])

    def _conflict(self) -> StepConflictError:
        return StepConflictError(f"another job is using {self.storage.url(self.name)}. {ONE_JOB}")

    def _schedule_touch(self) -> None:
        self._next_touch = time.monotonic() + min(self._timeout / 4, 30)

    def _marker_bytes(self) -> bytes:
        marker = Marker(socket.gethostname(), os.getpid(), self.sequence, self._timeout, time.time())
        return msgspec.json.encode(marker)


def sweep(storage: Storage, name: str) -> bool:
    """Delete an incomplete directory. False if its writer, taken for dead, has committed it after all."""
    if storage.unlink_if_link(name):
        return True
    markers = markers_in(storage.listing(name).files)
    claims = []
    if markers and not any(marker.startswith(DELETING) for marker in markers):
        with suppress(StorageFullError):  # out of inodes: sweeping is what makes room
            claims.append(join(name, mark_for_deletion(storage, name)))
    if examine(storage, name).condition is not Condition.INCOMPLETE:
        storage.remove(claims)
        return False
    files = storage.walk(name)
    if markers or (files and only_litter(files)):
        _delete_files(storage, name, files)
    else:
        storage.remove_directory(name)
    return True


def delete(storage: Storage, name: str, is_wanted: Callable[[], bool] = lambda: False) -> bool:
    """Delete a directory in any condition. Of a link, only the link goes.

    False if the checkpoint `is_wanted` after all. That is asked once it bears the mark that others look for.
    """
    if storage.unlink_if_link(name):
        return True
    files = set(storage.walk(name))
    if MANIFEST in files:
        # Of several disks, only some may have a mark that a killed job left.
        has_mark = not storage.spans_disks and any(each.startswith(DELETING) for each in markers_in(files))
        marks = [] if has_mark else [mark_for_deletion(storage, name)]
        if is_wanted():
            storage.remove([join(name, mark) for mark in marks])
            return False
        files.update(marks)
    _delete_files(storage, name, sorted(files))
    return True


def drop_unlisted(storage: Storage, name: str, manifest: Manifest) -> None:
    """Remove the data files that a slim checkpoint's manifest no longer lists."""
    storage.sync_directory(name)  # whoever published it may have been killed before it could
    listed = {file.path for file in manifest.files}
    ending = f"-{manifest.save_id}.safetensors"
    unlisted = [path for path in storage.walk(name) if path.endswith(ending) and path not in listed]
    storage.remove([join(name, path) for path in unlisted])
    for folder in set(storage.listing(name).directories) - set(manifest.slim or ()):
        storage.remove_directory(join(name, folder))
    storage.sync_directory(name)


def mark_for_deletion(storage: Storage, name: str) -> str:
    marker = DELETING + secrets.token_hex(8)
    storage.write(join(name, marker), list, 0)  # empty, so that a full disk takes it
    return marker


def _delete_files(storage: Storage, name: str, files: Collection[str]) -> None:
    """Marker, manifest, data, marker: at every point the directory is committed or incomplete.

    It syncs even what it did not do itself: an earlier attempt may have been killed before it could.
    """
    markers = markers_in(files)
    data = [join(name, path) for path in files if path != MANIFEST and path not in markers]
    if not markers and files:
        markers = [mark_for_deletion(storage, name)]
    if MANIFEST in files:
        storage.sync_directory(name)
        storage.remove([join(name, MANIFEST)])
    storage.sync_directory(name)
    storage.remove(data)
    folders = storage.listing(name).directories
    for folder in folders:
        storage.remove_directory(join(name, folder))
    if folders and storage.has_directories and storage.listing(name).directories:
        return  # a file in one is held open; once it has gone, a folder with no marker would look purged
    storage.sync_directory(name)
    # A writer that finds its own marker, and no other, takes its data to be whole.
    for last in (False, True):
        storage.remove([join(name, marker) for marker in markers if marker.startswith(DELETING) == last])
    storage.remove_directory(name)
