"""Making a forked child, such as a data loader's worker, let go of the checkpoint files that were open.

It would otherwise keep their disk space in use after they are pruned.
"""

import os
import threading
import time
from contextlib import suppress

from distckpt.storage.base import TEMPORARY_PREFIX

open_files: list[str] = []
"""The paths or URLs of the files that may be open now, themselves or under a temporary name."""


def _in_child() -> None:
    paths = list(filter(os.path.isabs, open_files))
    open_files.clear()
    if paths:
        with suppress(OSError, RuntimeError):
            targets = {int(name): _target("self", int(name)) for name in os.listdir("/proc/self/fd")}
            threading.Thread(
                target=_let_go, args=(paths, targets), name="distckpt-files", daemon=True
            ).start()


def _let_go(paths: list[str], targets: dict[int, str]) -> None:
    """On a mount, only once the parent has: rclone ends an upload when any process closes the file."""
    parent, ours = str(os.getppid()), set(map(os.path.realpath, paths))
    files = {
        descriptor: target
        for descriptor, target in targets.items()
        if target in ours or os.path.basename(target).startswith(TEMPORARY_PREFIX)
    }
    while files:
        for descriptor, target in list(files.items()):
            with suppress(OSError):
                on_disk = os.major(os.fstat(descriptor).st_dev) != 0
                if not on_disk and _target(parent, descriptor) == target:
                    continue
                # Renamed or not, it is ours unless the child has closed it and reused the number.
                if os.path.dirname(_target("self", descriptor)) == os.path.dirname(target):
                    nothing = os.open(os.devnull, os.O_RDONLY)
                    os.dup2(nothing, descriptor, inheritable=False)
                    os.close(nothing)
            del files[descriptor]
        time.sleep(0.02)


def _target(process: str, descriptor: int) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{process}/fd/{descriptor}")
    return ""


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
