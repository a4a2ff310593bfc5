"""The one save that may be in flight, and what has to wait for it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

from distckpt.runtime.ranks import Ranks
from distckpt.runtime.threads import Task, before_threads_stop
from distckpt.saving import Job, Saved, Saver

logger = logging.getLogger("distckpt")


class Background:
    def __init__(self) -> None:
        self._ranks: Ranks | None = None
        self._task: Task[Saved] | None = None
        self._lock = threading.Lock()
        self._writing = False
        self._afterwards: Callable[[], None] = lambda: None
        self.watched = False
        """Until the ranks have agreed that the save has ended. One of them may have waited for it alone."""

    def connect(self, ranks: Ranks) -> None:
        """Give it a channel of its own, so that the training thread can go on using the manager's."""
        self._ranks = ranks
        before_threads_stop(self._at_exit)

    @property
    def ended(self) -> bool:
        return self._task is None or self._task.done

    @property
    def failed(self) -> bool:
        return self._task is not None and self._task.error is not None

    def start(self, call: str, saver: Saver, job: Job) -> None:
        self._writing = self.watched = True
        self._task = Task(lambda: self._store(call, saver, job), "distckpt-save")

    def take(self) -> Saved | None:
        """Wait for the save in flight, which ends alike on all ranks, and raise its error once."""
        if (task := self._task) is None:
            return None
        task.join()
        self._task = None
        return task.result()

    def close(self, then: Callable[[], None]) -> None:
        """A save in flight goes on, as it may be the run's last. `then` runs once none is."""

        def finish() -> None:
            if self._ranks is not None:
                self._ranks.close()
            then()

        with self._lock:
            if self._writing:
                self._afterwards = finish
                return
        finish()

    def _store(self, call: str, saver: Saver, job: Job) -> Saved:
        assert self._ranks is not None
        try:
            with self._ranks.meeting(call):
                return saver.store(self._ranks, job)
        except Exception as error:
            logger.error("the background save of step %d failed: %s", job.step, error)
            raise
        finally:
            with self._lock:
                self._writing = False
                afterwards = self._afterwards
            afterwards()

    def _at_exit(self) -> None:
        if self._task is not None:
            self._task.join()
