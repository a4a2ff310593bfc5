"""The thread on rank 0 that brings a second root up to date, and the ways to wait for it."""

import logging
import math
import threading
from collections.abc import Callable

from distckpt.errors import CheckpointError, CorruptCheckpointError, StepConflictError, StorageError
from distckpt.process.exiting import when_program_ends
from distckpt.process.threads import Deadline
from distckpt.run.catalog import Catalog, Condition, Entry
from distckpt.run.history import Timeline
from distckpt.run.mirror.contents import Goal, MirrorContents
from distckpt.run.mirror.uploads import Uploaders
from distckpt.run.mirror_view import MirrorView, warn_of_outage
from distckpt.run.retention import Retention
from distckpt.storage import Storage

logger = logging.getLogger("distckpt")

RETRY_SECONDS = 30.0


class _Stopped(Exception):
    """Ends a copy that no one will wait for."""


def _is_outdated(copy: Entry, original: Entry) -> bool:
    """Whether the mirror has yet to hear that a pin or a metric of its copy no longer holds."""
    if copy.save_id != original.save_id or not copy.condition is original.condition is Condition.COMMITTED:
        return False
    new, old = original.amendments, copy.amendments
    unheard = new.files - new.unreadable - old.files
    return bool(unheard) and (old.pinned or not new.metrics.keys().isdisjoint(copy.metrics))


class Mirror:
    def __init__(
        self,
        root: Storage,
        view: MirrorView,
        retention: Retention,
        timeout: float,
        uploaders: Uploaders | None,
    ) -> None:
        """What the thread sees and copies shows in `view`."""
        self._root, self._view, self._deadline = root, view, Deadline(timeout)
        self._dispatcher = uploaders and uploaders.dispatcher
        # Damage that a load finds counts in the thread at once, even in the middle of a copy.
        catalog = Catalog(view.catalog.storage.reporting_to(self._progress), view.catalog.failed_checksums)
        self._url = catalog.storage.url()
        self._contents = MirrorContents(
            root.reporting_to(self._progress), catalog, retention, timeout, uploaders
        )

        self._changed = threading.Condition()
        self._goal: Goal | None = None
        self._tried: Goal | None = None
        """The goal that the thread has last reached, or failed at with `_error`."""
        self._error: Exception | None = None
        self._copying: str | None = None
        self._deleted: set[str] = set()
        self._awaited: Goal | None = None
        self._reported: Goal | None = None
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="distckpt-mirror", daemon=True)
        self._thread.start()
        when_program_ends(self._finish, only_waits=True)  # after a background save, which registers later

    def follow(self, goal: Goal) -> None:
        """Bring the mirror up to date with the root, in the background."""
        with self._changed:
            self._goal = goal
            self._set_busy(True)
            self._deleted &= {each.save_id for each in goal.local.entries}
            self._changed.notify_all()

    def claim(self, entry: Entry) -> bool:
        """Whether a checkpoint in the root may be deleted: not while the mirror is still reading it."""
        if any(_is_outdated(copy, entry) for copy in self._view.entries):
            return False
        with self._changed:
            if granted := entry.save_id != self._copying:
                self._deleted.add(entry.save_id)
        return granted

    def flush(self, progress: Callable[[], None]) -> None:
        """Wait until the goal is reached, and raise if its newest checkpoint did not arrive."""
        if (goal := self._goal) is None:
            return
        self._awaited = goal
        error = self._wait_for(goal, progress)
        self._reported = goal
        if not goal.local.live or self._has(newest := goal.local.live[-1]):
            return
        missed = f"step {newest.step} did not reach the mirror {self._url}"
        if damage := self._contents.unfit.get(newest.save_id):
            raise CorruptCheckpointError(f"{missed}, as it is damaged: {damage}\nSave it again.")
        if not self._root.walk(newest.name):
            raise StorageError(f"{missed}, as {newest.url} has been removed.\nSave it again.")
        kind = StepConflictError if isinstance(error, StepConflictError) else StorageError
        raise kind(
            f"{missed}: {error or 'the mirror has a history that supersedes it.'}\n"
            f"It is intact in {newest.url}. Once the mirror works, wait() copies it, "
            "as does a new job that resumes from that root."
        ) from error

    def close(self, finish: bool) -> None:
        """End the thread. With `finish`, what is under way and has not been waited for arrives first."""
        try:
            if finish:
                self._finish()
        finally:
            with self._changed:
                self._stopped = True
                self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join(1)  # the next manager may be about to make the same copy

    def _finish(self) -> None:
        if self._stopped or self._reported is self._goal:
            return
        with self._changed:
            if self._error:  # the outage may be over, and there is no later try
                self._tried = None
                self._changed.notify_all()
        if self._tried is not self._goal:
            logger.info("waiting for the mirror %s", self._url)
        try:
            self.flush(lambda: None)
        except CheckpointError as error:
            logger.error("%s", error)
        except KeyboardInterrupt:
            self.close(finish=False)
            raise

    def _wait_for(self, goal: Goal, progress: Callable[[], None]) -> Exception | None:
        self._deadline.renew()
        while not self._deadline.passed:
            with self._changed:
                if self._changed.wait_for(lambda: self._tried is goal or self._tried is self._goal, 0.1):
                    return self._error
            progress()
        return StorageError(f"it made no progress for {self._deadline.seconds:g} s.")

    def _has(self, entry: Entry) -> bool:
        """Whether the mirror holds this checkpoint, or has gone on from it."""
        return any(each.sequence >= entry.sequence for each in Timeline(self._view.entries).live[-1:])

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
            self._view.held_from = math.inf  # or the root would keep all for a watcher that may have died
            warn_of_outage(error)
        with self._changed:
            self._tried, self._error, self._copying = goal, error, None
            self._set_busy(self._goal is not goal)
            self._changed.notify_all()

    def _advance(self, goal: Goal, copied: set[str]) -> bool:
        """Make one copy and prune. False if there is nothing left to do for `goal`."""
        contents = self._contents
        contents.look(goal)
        self._view.update(contents.entries, contents.held_from)
        with self._changed:
            goal = self._goal or goal
            wanted = contents.wanted(goal, self._deleted | copied, in_a_hurry=goal is self._awaited)
            self._copying = wanted.save_id if wanted else None
        if wanted is not None:
            contents.fetch(wanted, goal, self._progress)
            self._copying = None
            copied.add(wanted.save_id)
            self._view.update(contents.entries, contents.held_from)
        contents.prune(goal)
        self._view.update(contents.entries, contents.held_from)
        return wanted is not None

    def _progress(self) -> None:
        if self._stopped:
            raise _Stopped
        self._deadline.renew()
        if self._dispatcher:
            self._dispatcher.show_progress()

    def _set_busy(self, busy: bool) -> None:
        """Ranks that close or exit stay until the mirror has their share."""
        if self._dispatcher:
            self._dispatcher.set_busy(busy)
