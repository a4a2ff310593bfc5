"""What a job knows of its mirror, and looking at it under a deadline."""

import logging
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from distckpt.errors import StorageError
from distckpt.process.threads import Deadline, DeadlinePassed, Worker
from distckpt.run.catalog import Catalog, Entry
from distckpt.storage import Storage

logger = logging.getLogger("distckpt")


class MirrorView:
    """What the mirror held when it was last seen. One that hangs is an outage, not the end of the job."""

    def __init__(self, storage: Storage, timeout: float, progress: Callable[[], None]) -> None:
        """`progress` is called while a look is under way, so that other ranks go on waiting."""
        self._deadline = Deadline(timeout)
        self._progress = weakref.WeakMethod(progress)  # the mirror's thread must not keep the ranks' channel
        self.catalog = Catalog(storage.reporting_to(self._deadline.renew))
        self._seen: Sequence[Entry] = ()
        """Replaced, never changed, so that the mirror's thread may use it too."""
        self.held_from = math.inf
        """By the mirror's own watchers, who need the root to keep what they have yet to get."""

    @property
    def entries(self) -> list[Entry]:
        return list(map(self.catalog.judged, self._seen) if self.catalog.failed_checksums else self._seen)

    def update(self, entries: Iterable[Entry], held_from: float) -> None:
        self._seen, self.held_from = tuple(entries), held_from

    def survey(self) -> None:
        self.in_time(self.catalog.survey)
        self.update(self.catalog.entries.values(), self.catalog.held_from)

    def recheck(self, entry: Entry) -> Entry:
        self.in_time(partial(self.catalog.recheck, [entry.name]))
        fresh = self.catalog.entries[entry.name]
        self.update([fresh, *(each for each in self._seen if each.name != entry.name)], self.held_from)
        return fresh

    def in_time(self, look: Callable[[], object]) -> None:
        """Run `look`, and raise `StorageError` once the mirror has been silent for the timeout."""
        worker, catalog = Worker("distckpt-survey"), self.catalog
        try:
            worker.run(look, self._deadline, self._progress())
        except DeadlinePassed:
            self.catalog = Catalog(catalog.storage, catalog.failed_checksums)  # the look may yet go on
            raise StorageError(
                f"{catalog.storage.url()} did not answer for {self._deadline.seconds:g} s."
            ) from None
        finally:
            worker.close(wait=self.catalog is catalog)


def warn_of_outage(error: BaseException) -> None:
    logger.warning("the mirror is not working, and will be caught up with later: %s", error)
