"""The life of one checkpoint directory. Each order of operations here is safe to cut off anywhere."""

from __future__ import annotations

import os
import secrets
import socket
import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from distckpt.catalog import Condition, Entry, Marker, first_mismatch, markers_in
from distckpt.errors import StepConflictError, StorageError
from distckpt.format.manifest import LARGEST_MANIFEST, MANIFEST, Manifest, seal
from distckpt.format.stored import join
from distckpt.storage import MissingFileError, Storage

_VISIBLE_WITHIN_SECONDS = 90
"""NFS clients trust what they know of a directory for up to a minute."""

ONE_JOB = "Two jobs must not share a root: stop one of them, or give each its own."


class Draft:
    """A directory that is being written."""

    def __init__(self, storage: Storage, name: str, save_id: str, sequence: int, timeout: float) -> None:
        self.storage, self.name, self.save_id = storage, name, save_id
        self.sequence, self._timeout = sequence, timeout
        self._marker = f"in-progress-{save_id}.json"
        self._next_touch = float("inf")
        self._published = False

    def create(self, folders: Iterable[str]) -> None:
        self.storage.make_directory(self.name)
        data = self._marker_bytes()
        self.storage.write(join(self.name, self._marker), lambda: [data], len(data))
        self.storage.sync_directory(self.name)
        for folder in sorted(folders):
            self.storage.make_directory(join(self.name, folder))
        self._schedule_touch()

    def touch(self) -> None:
        """Show, now and then, that the writer is alive. Call it whenever there is progress."""
        if time.monotonic() >= self._next_touch:
            self._schedule_touch()
            data = self._marker_bytes()
            with suppress(StorageError):
                self.storage.publish(join(self.name, self._marker), lambda: [data], len(data))

    def check(self, manifest: Manifest) -> None:
        """Wait until every file shows at its full size: another node's may take a while."""
        self._next_touch = float("inf")
        start = time.monotonic()
        while True:
            files = self.storage.walk(self.name)
            if MANIFEST in files or markers_in(files) != [self._marker]:
                raise StepConflictError(f"another job is using {self.storage.url(self.name)}. {ONE_JOB}")
            if (problem := first_mismatch(self.storage, self.name, manifest, files)) is None:
                return
            waited = time.monotonic() - start
            if waited > min(self._timeout, _VISIBLE_WITHIN_SECONDS):
                raise StorageError(
                    f"a file that was just written did not arrive within {waited:.0f} s: {problem}"
                )
            time.sleep(min(0.02 + waited / 4, 2, self._timeout / 8))

    def publish(self, manifest: Manifest) -> Entry:
        """Commit. A marker that cannot be removed does no harm, and the next save tries again."""
        data = seal(manifest)
        self.storage.publish(join(self.name, MANIFEST), lambda: [data], len(data))
        self._published = True
        markers = [self._marker]
        with suppress(StorageError):
            self.storage.remove([join(self.name, self._marker)])
            markers = []
        size = len(data) + sum(file.size for file in manifest.files)
        return Entry(self.storage, self.name, manifest.step, Condition.COMMITTED, manifest, "", size, markers)

    def discard(self) -> None:
        """Remove what this save wrote, unless it has committed. Another job's files stay."""
        self._next_touch = float("inf")
        if self._published:
            return
        storage, name = self.storage, self.name
        files = storage.walk(name)
        # A publish that reported an error may have landed all the same.
        foreign = False
        with suppress(MissingFileError):
            foreign = MANIFEST in files and self._is_foreign(
                storage.read(join(name, MANIFEST), LARGEST_MANIFEST)
            )
        if foreign or set(markers_in(files)) - {self._marker}:
            storage.remove(
                [join(name, path) for path in files if self.save_id in path and path != self._marker]
            )
            storage.remove([join(name, self._marker)])
        else:
            delete(storage, name)

    def _is_foreign(self, manifest: bytes) -> bool:
        return b'"save_id"' in manifest and self.save_id.encode() not in manifest

    def _schedule_touch(self) -> None:
        self._next_touch = time.monotonic() + min(self._timeout / 4, 30)

    def _marker_bytes(self) -> bytes:
        marker = Marker(socket.gethostname(), os.getpid(), self.sequence, self._timeout, time.time())
        return msgspec.json.encode(marker)


def delete(storage: Storage, name: str) -> None:
    """Marker, manifest, data, marker: at every point the directory is committed or incomplete."""
    if storage.unlink_if_link(name):
        return
    files = storage.walk(name)
    markers = markers_in(files)
    data = [join(name, path) for path in files if path != MANIFEST and path not in markers]
    if not markers and files:
        markers = [f"deleting-{secrets.token_hex(8)}"]
        storage.write(join(name, markers[0]), list, 0)  # empty, so that a full disk takes it
        storage.sync_directory(name)
    if MANIFEST in files:
        storage.remove([join(name, MANIFEST)])
        storage.sync_directory(name)
    storage.remove(data)
    for folder in storage.listing(name).directories:
        storage.remove_directory(join(name, folder))
    if data:
        storage.sync_directory(name)
    storage.remove([join(name, marker) for marker in markers])
    storage.remove_directory(name)
