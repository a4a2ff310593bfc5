"""The constructor's collective checks of the root, so that a job fails in its first second."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

from distckpt import probe
from distckpt.catalog import require_root
from distckpt.errors import CheckpointPathError, StorageError
from distckpt.format.manifest import Format
from distckpt.history import History
from distckpt.loading import reporting
from distckpt.mirror import Mirror
from distckpt.policy.retention import Retention
from distckpt.runtime.failure import name_ranks
from distckpt.runtime.ranks import Ranks
from distckpt.storage import Storage, require_directory

logger = logging.getLogger("distckpt")


@dataclass
class Run:
    storages: list[Storage]
    """The root, and the mirror if there is one."""
    history: History | None
    """On rank 0."""
    format: Format | None
    """None where the state decides."""
    view: bytes


def open_run(
    ranks: Ranks, open_storages: Callable[[], list[Storage]], format: Format | None, retention: Retention
) -> Run:
    with ranks.together("opening the root"):
        storages = open_storages()
    run = Run(storages, None, format, b"")
    root = storages[0]
    probes: list[str] = []

    def inspect() -> tuple[str, bytes]:
        _check_paths(storages, retention)
        probes.append(probe.leave(root))
        mirror = None
        if len(storages) > 1:
            own_root, own_mirror = open_storages()
            mirror = Mirror(storages[1], own_root, own_mirror, retention, ranks.timeout)
        run.history = History(root, retention, ranks.timeout, mirror)
        return probes[0], run.history.view()

    try:
        with reporting(ranks, storages):
            name, run.view = ranks.on_leader("looking at the root", inspect, tuple[str, bytes])
            if format != "full":
                patience = min(5 if format else 1, ranks.timeout / 2)
                run.format = ranks.decide(
                    "looking for the root",
                    lambda: ranks.leads or probe.shares(root, name, patience),
                    lambda shares: _possible_format(shares, format, root),
                    (bool, Format | None),
                )
    finally:
        for name in probes:
            probe.take_back(root, name)
    return run


def _check_paths(storages: list[Storage], retention: Retention) -> None:
    root, *mirrors = storages
    require_directory(root, for_writing=True)
    require_root(root)
    for mirror in mirrors:
        if mirror.url() == root.url():
            raise CheckpointPathError(
                f"the mirror is the root itself, {root.url()}. Put it on other storage."
            )
        try:
            require_directory(mirror, for_writing=True)
            require_root(mirror)
        except StorageError:
            continue  # an outage, which the history reports
    prunes = retention.keep_last or retention.keep_best or retention.keep_every
    if prunes and (retention.keep_last or 1) < 2 and any(each.syncs_late for each in storages):
        logger.warning(
            "Google Drive syncs late: if the machine is lost, "
            "the newest checkpoint may not have arrived while "
            "the one before it is already removed. Pass keep_last=2 or more."
        )


def _possible_format(shares: list[bool], format: Format | None, root: Storage) -> Format | None:
    if all(shares):
        return format
    apart = name_ranks(rank for rank, sees in enumerate(shares) if not sees)
    if format == "sharded":
        raise CheckpointPathError(
            "format='sharded' needs a root that all ranks can see and write to, "
            f"and {apart} cannot use rank 0's "
            f"{root.url()}. Use a shared file system or a bucket, or format='full', "
            "which goes through rank 0."
        )
    logger.info("%s cannot use rank 0's %s, so checkpoints go through rank 0.", apart, root.url())
    return "full"
