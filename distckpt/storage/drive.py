"""Google Drive, as Colab mounts it."""

import os

MOUNT_POINT = "/content/drive"


def holds(path: str) -> bool:
    """Whether a path, or what it links to, lies where Drive is mounted."""
    return f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(MOUNT_POINT)}/")


def is_mounted() -> bool:
    # MyDrive's presence proves nothing: any earlier makedirs creates it on the VM's own disk.
    return os.path.ismount(MOUNT_POINT)
