"""Finding out, at start-up, whether the root can be written and whether all ranks see it."""

import errno
import logging
import secrets
import time
from contextlib import suppress
from dataclasses import replace

from distckpt.errors import Failure, StorageError
from distckpt.storage import MissingFileError, Storage, StorageFullError

logger = logging.getLogger("distckpt")

PROBE_PREFIX = ".distckpt-probe-"

_CLOSED = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT}


def leave(storage: Storage, name: str | None = None) -> str:
    """Create the root and a file in it, and return that file's name."""
    name = name or PROBE_PREFIX + secrets.token_hex(8)
    try:
        storage.make_directory("")
        try:
            storage.write(name, lambda: [b"\n"], 1)  # a FUSE mount may store an empty one after its removal
        except StorageFullError:
            storage.write(name, list, 0)  # a job can still resume from a full disk
    except StorageError as error:
        advice = "A manager needs a root that it can write to. To load without that, use distckpt.load()."
        raise _advised(error, advice) from error
    return name


def take_back(storage: Storage, name: str) -> None:
    with suppress(StorageError):  # the next save sweeps it up
        storage.remove([name])


def numbers_after(storage: Storage, prefix: str) -> list[int]:
    """Those in the names of the probes that start so."""
    return [int(name.removeprefix(prefix)) for name in storage.listing().files if name.startswith(prefix)]


def shares(storage: Storage, name: str, patience: float) -> bool:
    """Whether this rank sees rank 0's probe, and can write beside it. A storage that fails is an error."""
    deadline = time.monotonic() + patience
    while True:
        try:
            storage.listing()  # makes an NFS client look again
            storage.read(name, 1)
            take_back(storage, leave(storage))
            return True
        except MissingFileError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        except StorageError as error:
            if not _is_shut_out(error):
                advice = "Mend this rank's access, or pass format='full', which goes through rank 0."
                raise _advised(error, advice) from None
            logger.warning("this rank cannot share rank 0's root: %s", Failure.of(error).cause)
            return False


def _is_shut_out(error: BaseException | None) -> bool:
    """Whether a local path is closed to this rank, as another node's own disk or a read-only mount is."""
    while isinstance(error, StorageError):
        error = error.__cause__
    return isinstance(error, OSError) and error.errno in _CLOSED


def _advised(error: StorageError, advice: str) -> Exception:
    failure = Failure.of(error)
    return replace(failure, cause=f"{failure.cause.rstrip('.')}.", advice=advice).error()
