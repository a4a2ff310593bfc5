"""The one save that may be in flight, and what has to wait for it."""

import logging
import threading

from distckpt.comm.failures import Call
from distckpt.comm.ranks import Ranks
from distckpt.process.exiting import when_program_ends
from distckpt.process.switching import quick_switches
from distckpt.process.threads import Task
from distckpt.run.coordinator import Run
from distckpt.saving.pipeline import Collected, Saved, store
from distckpt.saving.staging import Stage

logger = logging.getLogger("distckpt")


class Background:
    def __init__(self, ranks: Ranks, run: Run) -> None:
        """`ranks` is a channel of its own, so that the training thread can go on using the manager's."""
        self._ranks, self._run = ranks, run
        self.stage = Stage()
        self._task: Task[Saved] | None = None
        self._lock = threading.Lock()
        self._writing = False
        self._closing: bool | None = None
        """Once the manager has closed: whether the mirror is to be finished."""
        self.watched = False
        """Until the ranks have agreed that the save has ended. One of them may have waited for it alone."""
        when_program_ends(self._at_exit, only_waits=True)

    @property
    def ended(self) -> bool:
        return self._task is None or self._task.done

    @property
    def failed(self) -> bool:
        return self._task is not None and self._task.error is not None

    def peek(self) -> Saved | None:
        """The result of a save that has committed, and that no call has taken yet."""
        task = self._task
        return task.result() if task and task.done and task.error is None else None

    def start(self, call: Call, save: Collected) -> None:
        self._writing = self.watched = True
        self._task = Task(lambda: self._store(call, save), "distckpt-save")

    def stop_watching(self) -> None:
        self.watched = False

    def take(self) -> Saved | None:
        """Wait for the save in flight, which ends alike on all ranks, and raise its error once."""
        if (task := self._task) is None:
            return None
        task.join()
        self._task = None
        return task.result()

    def close(self, finish_mirroring: bool) -> None:
        """Close the channel and the run. A save in flight goes on first, as it may be the run's last."""
        with self._lock:
            self._closing, writing = finish_mirroring, self._writing
        if not writing:
            self._finish(finish_mirroring)

    def _store(self, call: Call, save: Collected) -> Saved:
        try:
            with quick_switches(), self._ranks.meeting(call):
                return store(self._ranks, self._run, save)
        except Exception as error:
            logger.error("the background save of step %d failed: %s", save.step, error)
            raise
        finally:
            save.share.clear()
            with self._lock:
                self._writing, closing = False, self._closing
            if closing is not None:
                self._finish(closing)

    def _finish(self, finish_mirroring: bool) -> None:
        self.stage.release()
        self._ranks.close()
        self._run.close(finish_mirroring)

    def _at_exit(self) -> None:
        if (task := self._task) is not None:
            task.join()
