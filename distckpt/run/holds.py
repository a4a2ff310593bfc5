"""A watcher's claim on the checkpoints that it has yet to finish with: a file in the root.

Its name says all, so a job learns of it from the listing that it makes anyway.
"""

import logging
import os
import re
import secrets
import threading
import time

from distckpt.errors import StorageError
from distckpt.process.exiting import when_program_ends
from distckpt.process.threads import join
from distckpt.storage import Storage, posix

logger = logging.getLogger("distckpt")

LEASE_SECONDS = 120
_RELEASE_SECONDS = 30
"""A hold that cannot be removed in this time is left to lapse."""

HOLD = re.compile(
    r"\.distckpt-watch-(?P<machine>[0-9a-f]{16})-(?P<pid>[0-9]{1,9})-[0-9a-f]{8}"
    r"-from-(?P<sequence>[0-9]{1,20})-until-(?P<until>[0-9]{1,20})"
)


def is_live(hold: re.Match[str]) -> bool:
    return time.time() < int(hold["until"]) and not posix.has_ended(hold["machine"], int(hold["pid"]))


class Hold:
    """Keeps every checkpoint from a sequence number on, and renews itself until it is released."""

    def __init__(self, root: Storage) -> None:
        self._root, self._pid, self._sequence = root, os.getpid(), 0
        self._files: list[str] = []
        self._failing = False
        self._lock, self._released = threading.Lock(), threading.Event()
        self._renew()
        self._thread = threading.Thread(target=self._keep_renewing, name="distckpt-watch", daemon=True)
        self._thread.start()
        when_program_ends(self.release)

    def move_to(self, sequence: int) -> None:
        if sequence != self._sequence:
            self._sequence = sequence
            self._renew()

    def release(self) -> None:
        if self._pid != os.getpid() or self._released.is_set():  # a fork has only a copy of the watcher
            return
        self._released.set()
        join(self._thread, _RELEASE_SECONDS)

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            self._renew()
        self._remove(keeping=0)

    def _renew(self) -> None:
        with self._lock:
            owner = f"{posix.process_table()}-{self._pid}-{secrets.token_hex(4)}"
            name = (
                f".distckpt-watch-{owner}-from-{self._sequence}-until-{int(time.time() + LEASE_SECONDS) + 1}"
            )
            try:
                self._root.make_directory("")
                self._root.write(name, lambda: [b"\n"], 1)
            except StorageError as error:
                if not self._failing:
                    logger.warning("a job may prune what this watcher has not finished with: %s", error)
                self._failing = True
                return
            self._failing = False
            self._files.append(name)
            self._remove(keeping=1)

    def _remove(self, keeping: int) -> None:
        old = self._files[: len(self._files) - keeping]
        del self._files[: len(old)]
        try:
            self._root.remove(old)
        except StorageError as error:
            logger.warning("a watcher's old hold stays until it lapses: %s", error)
