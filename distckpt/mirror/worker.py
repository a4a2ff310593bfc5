"""The thread on rank 0 that brings a second root up to date, and the ways to wait for it."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from distckpt.catalog.entries import Catalog, Entry
from distckpt.catalog.timeline import Timeline
from distckpt.errors import CheckpointError, CorruptCheckpointError, StepConflictError, StorageError
from distckpt.mirror.replica import Goal, Replica
from distckpt.policy.retention import Retention
from distckpt.runtime.threads import before_threads_stop
from distckpt.storage import Storage

logger = logging.getLogger("distckpt")

RETRY_SECONDS = 30.0


class _Stopped(Exception):
    """Ends a copy that no one will wait for."""


def warn_of_outage(error: BaseException) -> None:
    logger.warning("the mirror is not working, and will be caught up with later: %s", error)


class Mirror:
    def __init__(
        self, storage: Storage, own_root: Storage, own_storage: Storage, retention: Retention, timeout: float
    ) -> None:
        """The thread has storages of its own, so that its progress is not taken for a save's."""
        self.catalog = Catalog(storage)
        """For the manager's thread."""
        self._seen: list[Entry] = []
        """Replaced, never changed, so both threads may use it."""
        # Damage that a load finds counts in the thread at once, even in the middle of a copy.
        own_catalog = Catalog(own_storage, self.catalog.failed_checksums)
        self._replica = Replica(own_root, own_catalog, retention, timeout)
        self._timeout = timeout
        self._last_progress = time.monotonic()
        own_storage.on_progress = self._progress

        self._changed = threading.Condition()
        self._goal: Goal | None = None
        self._tried: Goal | None = None
        """The goal that the thread has last reached, or failed at with `_error`."""
        self._error: Exception | None = None
        self._copying: str | None = None
        self._deleted: set[str] = set()
        self._reported: Goal | None = None
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="distckpt-mirror", daemon=True)
        before_threads_stop(self._at_exit)  # runs after the hook of a background save, which comes later

    @property
    def entries(self) -> list[Entry]:
        """What the mirror held when last seen."""
        return [self.catalog.judged(each) for each in self._seen]

    def start(self) -> None:
        self._thread.start()

    def survey(self, check: Callable[[], None] = lambda: None) -> None:
        """See what the mirror holds."""
        catalog = self.catalog

        def look() -> None:
            check()
            catalog.survey()

        self._in_time(look)
        self._seen = list(catalog.entries.values())

    def recheck(self, entry: Entry, damage: str | None) -> Entry:
        """Look at a copy afresh. One that a load has found damaged is copied again if the root has it."""
        catalog = self.catalog
        if damage is not None:
            catalog.mark_damaged(entry, damage)
        self._in_time(lambda: catalog.recheck([entry.name]))
        fresh = catalog.entries[entry.name]
        self._seen = [fresh, *(each for each in self._seen if each.name != entry.name)]
        return fresh

    def follow(self, local: Timeline, known: set[str], floor: int) -> None:
        """Bring the mirror up to date with `local`, in the background."""
        with self._changed:
            self._goal = Goal(local, frozenset(known), floor)
            self._deleted &= {each.save_id for each in local.entries}
            self._changed.notify_all()

    @contextmanager
    def claim(self, entry: Entry) -> Iterator[bool]:
        """Whether a checkpoint in the root may be deleted: not while it is being copied."""
        with self._changed:
            if granted := entry.save_id != self._copying:
                self._deleted.add(entry.save_id)
        yield granted

    def flush(self, progress: Callable[[], None]) -> None:
        """Wait until the goal is reached, and raise if its newest checkpoint did not arrive."""
        if (goal := self._goal) is None:
            return
        error = self._wait_for(goal, progress)
        self._reported = goal
        if not goal.local.live or self._has(newest := goal.local.live[-1]):
            return
        missed = f"step {newest.step} did not reach the mirror {self.catalog.storage.url()}"
        if damage := self._replica.unfit.get(newest.save_id):
            raise CorruptCheckpointError(f"{missed}, as it is damaged: {damage}\nSave it again.")
        kind = StepConflictError if isinstance(error, StepConflictError) else StorageError
        raise kind(
            f"{missed}: {error or 'the mirror has a history that supersedes it.'}\n"
            f"It is intact in {newest.url}. Once the mirror works, wait() copies it, "
            "as does a new job that resumes from that root."
        ) from error

    def close(self, finish: bool) -> None:
        """End the thread. With `finish`, what is under way and has not been waited for arrives first."""
        try:
            if finish and not self._stopped and self._reported is not self._goal:
                with self._changed:
                    if self._error:  # the outage may be over, and there is no later try
                        self._tried = None
                        self._changed.notify_all()
                if self._tried is not self._goal:
                    logger.info("waiting for the mirror %s", self.catalog.storage.url())
                self.flush(lambda: None)
        except CheckpointError as error:
            logger.error("%s", error)
        finally:
            with self._changed:
                self._stopped = True
                self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join(1)  # the next manager may be about to make the same copy

    def _in_time(self, look: Callable[[], None]) -> None:
        """A mirror that hangs is an outage like any other, not the end of the job."""
        catalog = self.catalog
        try:
            _with_deadline(look, catalog.storage, self._timeout)
        except StorageError:
            self.catalog = Catalog(catalog.storage, catalog.failed_checksums)  # the look may yet go on
            raise

    def _at_exit(self) -> None:
        self.close(finish=True)

    def _wait_for(self, goal: Goal, progress: Callable[[], None]) -> Exception | None:
        self._last_progress = time.monotonic()
        while time.monotonic() - self._last_progress < self._timeout:
            with self._changed:
                if self._changed.wait_for(lambda: self._tried is goal, 0.1):
                    return self._error
            progress()
        return StorageError(f"it made no progress for {self._timeout:g} s.")

    def _has(self, entry: Entry) -> bool:
        """Whether the mirror holds this checkpoint, or has gone on from it."""
        return any(each.sequence >= entry.sequence for each in Timeline(self.entries).live[-1:])

    # What follows runs in the thread.

    def _run(self) -> None:
        while True:
            with self._changed:
                patience = RETRY_SECONDS if self._error else None
                self._changed.wait_for(lambda: self._stopped or self._goal is not self._tried, patience)
                if self._stopped:
                    return
            self._catch_up()

    def _catch_up(self) -> None:
        """One copy at a time, each chosen for the latest goal, so that a slow mirror skips ahead."""
        goal, error = self._goal, None
        copied: set[str] = set()  # once each, even if the mirror's listing lags behind
        try:
            while goal is not None and self._advance(goal, copied):
                goal = self._goal
        except _Stopped:
            return
        except Exception as caught:
            error = caught
            warn_of_outage(error)
        with self._changed:
            self._tried, self._error, self._copying = goal, error, None
            self._changed.notify_all()

    def _advance(self, goal: Goal, copied: set[str]) -> bool:
        """Make one copy and prune. False if there is nothing left to do for `goal`."""
        replica = self._replica
        replica.look(goal)
        self._seen = replica.entries
        with self._changed:
            goal = self._goal or goal
            wanted = replica.wanted(goal, self._deleted | copied)
            self._copying = wanted.save_id if wanted else None
        if wanted is not None:
            replica.fetch(wanted, goal, self._progress)
            self._copying = None
            copied.add(wanted.save_id)
            self._seen = replica.entries
        replica.prune(goal)
        self._seen = replica.entries
        return wanted is not None

    def _progress(self) -> None:
        if self._stopped:
            raise _Stopped
        self._last_progress = time.monotonic()


def _with_deadline(work: Callable[[], object], storage: Storage, timeout: float) -> None:
    """Run `work` until `storage` is silent for `timeout`, showing the other ranks meanwhile that we live."""
    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    beat, heard = storage.on_progress, time.monotonic()

    def hear() -> None:
        nonlocal heard
        heard = time.monotonic()

    def run() -> None:
        try:
            work()
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    storage.on_progress = hear
    try:
        threading.Thread(target=run, name="distckpt-survey", daemon=True).start()
        while time.monotonic() - heard < timeout:
            with suppress(queue.Empty):
                if (error := outcome.get(timeout=min(0.1, timeout / 8))) is not None:
                    raise error
                return
            beat()
    finally:
        storage.on_progress = beat
    raise StorageError(f"{storage.url()} did not answer for {timeout:g} s.")
