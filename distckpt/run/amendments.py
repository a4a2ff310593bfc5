"""What is added to a checkpoint after its commit: pins and late metrics.

Each is a small file in its directory, and none is ever changed, so two copies of a checkpoint are brought
into line by giving each the other's files. The file's name orders it, and the latest has the last word.
"""

import logging
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from distckpt.errors import CorruptCheckpointError
from distckpt.format.manifest import LARGEST_MANIFEST, StoredMetrics, Version, join, unseal
from distckpt.storage import MissingFileError, Storage

logger = logging.getLogger("distckpt")

Kind = Literal["pin", "unpin", "metrics"]

AMENDMENT = re.compile(r"(?P<kind>pin|unpin|metrics)-(?P<id>[0-9a-f]{16})-(?P<order>[0-9a-f]{24})(\.json)?")
NOTICE = re.compile(r"\.distckpt-amended-(?P<directory>.+)-[0-9a-f]{16}")
"""An empty file in the root. It lets a job learn of an amendment without a look into every directory."""


class LateMetrics(msgspec.Struct, frozen=True, kw_only=True):
    format_version: Version = 1
    metrics: StoredMetrics


@dataclass(frozen=True)
class Amendments:
    files: frozenset[str] = frozenset()
    unreadable: frozenset[str] = frozenset()
    pinned: bool = False
    metrics: dict[str, float] = field(default_factory=dict)


def read_amendments(
    storage: Storage, directory: str, files: Iterable[str], save_id: str | None
) -> Amendments:
    """Those among `files`. Without a manifest to give the `save_id`, all of them count."""
    matches = sorted(filter(None, map(AMENDMENT.fullmatch, files)), key=lambda match: match["order"])
    pinned, unreadable = False, set()
    metrics: dict[str, float] = {}
    for match in matches:
        if save_id not in (None, match["id"]):
            continue
        if match["kind"] != "metrics":
            pinned = match["kind"] == "pin"
            continue
        path = join(directory, match[0])
        try:
            late = unseal(storage.read(path, LARGEST_MANIFEST + 1), LateMetrics, storage.url(path))
            metrics |= {name: float(value) for name, value in late.metrics.items()}
        except MissingFileError:  # the checkpoint is being pruned
            unreadable.add(match[0])
        except CorruptCheckpointError as error:
            unreadable.add(match[0])
            logger.warning("some late metrics are ignored, and need adding again: %s", error)
    return Amendments(frozenset(match[0] for match in matches), frozenset(unreadable), pinned, metrics)


def next_name(kind: Kind, save_id: str, earlier: Amendments) -> str:
    """By the clock, so that amendments of two copies fall into order, and after those that are there."""
    times = [int(match["order"][:16], 16) + 1 for match in map(AMENDMENT.fullmatch, earlier.files) if match]
    order = min(max([time.time_ns(), *times]), 2**64 - 1)
    return f"{kind}-{save_id}-{order:016x}{secrets.token_hex(4)}{'.json' * (kind == 'metrics')}"


def leave_notice(root: Storage, directory: str) -> None:
    """The new one stands for all that were there before it, so that a checkpoint has only one."""
    matches = map(NOTICE.fullmatch, root.listing().files)
    earlier = [match[0] for match in matches if match and match["directory"] == directory]
    root.write(f".distckpt-amended-{directory}-{secrets.token_hex(8)}", list, 0)
    root.remove(earlier)
