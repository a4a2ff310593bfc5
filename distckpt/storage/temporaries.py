"""The names under which `publish` writes, and which of them a killed writer has left behind."""

from __future__ import annotations

import os
import re
import socket
import time
from contextlib import suppress
from pathlib import Path

import xxhash

from distckpt.storage.base import TEMPORARY_PREFIX

SILENT_SECONDS = 3600
"""How long a file must stay unchanged before its writer counts as dead, where we cannot ask."""

_NAME = re.compile(re.escape(TEMPORARY_PREFIX) + r"([0-9a-f]{16})-([0-9]{1,9})-[0-9a-f]{16}")


def new_name() -> str:
    return f"{TEMPORARY_PREFIX}{_process_table()}-{os.getpid()}-{os.urandom(8).hex()}"


def is_abandoned(name: str, modified: float | None) -> bool:
    """Whether this is a temporary file whose writer has ended, or has long been silent."""
    if (writer := _NAME.fullmatch(name)) is None:
        return False
    if modified is not None and time.time() - modified > SILENT_SECONDS:
        return True
    return writer[1] == _process_table() and not _is_running(int(writer[2]))


def _process_table() -> str:
    """The same wherever process ids mean the same. Machines and containers may share a host name."""
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts += Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)  # another user's process refuses
    return True
