"""Google Drive, as Colab mounts it."""

import os
import re

from distckpt.storage import posix

MOUNT_POINT = "/content/drive"


def mount_point(path: str) -> str | None:
    """Where Drive is mounted, or is meant to be, if a path or what it links to lies there."""
    point, kind = posix.mount_of(path)
    if kind == "fuse.drive":
        return point
    usual = os.path.realpath(MOUNT_POINT)
    home = re.escape(os.path.dirname(usual))
    by_name = rf"({re.escape(usual)}|{home}/gdrive)/"
    by_folders = rf"({home}/[^/]+)/(?:My ?Drive|Shared ?drives)/"
    found = re.match(f"{by_name}|{by_folders}", f"{os.path.realpath(path)}/")
    return found and (found[1] or found[2])
