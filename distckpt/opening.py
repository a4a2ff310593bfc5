"""The constructor's collective checks of the root, so that a job fails in its first second."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distckpt.catalog import probe
from distckpt.catalog.entries import require_root
from distckpt.catalog.finding import PathLike
from distckpt.errors import CheckpointPathError, StorageError
from distckpt.format.manifest import Format
from distckpt.history import History
from distckpt.mirror.worker import Mirror, warn_of_outage
from distckpt.policy.retention import Retention
from distckpt.runtime.failure import CHECKING_ARGUMENTS, name_ranks
from distckpt.runtime.ranks import Ranks
from distckpt.storage import Storage, open_directory, require_directory
from distckpt.transfer.progress import reporting

logger = logging.getLogger("distckpt")

_ALIASES = {"s3a": "s3", "gcs": "gs"}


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
    ranks: Ranks,
    locations: Sequence[PathLike],
    storage_options: Mapping[str, Any] | None,
    format: Format | None,
    retention: Retention,
) -> Run:
    """`locations` are the root and, if there is one, the mirror."""
    with ranks.together(CHECKING_ARGUMENTS):
        storages = open_storages(locations, storage_options)
    run = Run(storages, None, format, b"")
    root = storages[0]
    probes: list[str] = []

    def look() -> tuple[str, bytes]:
        require_directory(root, for_writing=True)
        require_root(root)
        probes.append(probe.leave(root))
        _warn_of_late_sync(root, retention)
        mirror = None
        if len(storages) > 1:
            own_root, own_mirror = open_storages(locations, storage_options)
            mirror = Mirror(storages[1], own_root, own_mirror, retention, ranks.timeout)
            _check_mirror(mirror, root, probes[0], retention)
        run.history = History(root, retention, ranks.timeout, mirror)
        return probes[0], run.history.view()

    try:
        with reporting(ranks, storages):
            name, run.view = ranks.on_leader("looking at the root", look, tuple[str, bytes])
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


def open_storages(locations: Sequence[PathLike], options: Mapping[str, Any] | None) -> list[Storage]:
    """Give each place the options that are meant for it, and no other service's keys or endpoint."""
    protocols = [_protocol(open_directory(location)) for location in locations]
    remote = {protocol for protocol in protocols if protocol}
    options = options or {}
    by_protocol = {_ALIASES.get(name, name): value for name, value in options.items()}
    if not (remote & by_protocol.keys() and all(isinstance(each, Mapping) for each in options.values())):
        takers = {protocol for protocol in remote if len(remote) == 1 or _takes(protocol, options)}
        if options and len(remote) > 1 and len(takers) != 1:
            example = ", ".join(f"{protocol!r}: {{...}}" for protocol in protocols)
            raise ValueError(
                "storage_options could be meant for the root or for the mirror, which are different kinds "
                f"of storage. Give them by protocol: storage_options={{{example}}}."
            )
        by_protocol = dict.fromkeys(takers, options)
    return [
        open_directory(each, by_protocol.get(kind)) for each, kind in zip(locations, protocols, strict=True)
    ]


def _protocol(storage: Storage) -> str:
    """Empty for a local directory."""
    protocol, found, _ = storage.url().partition("://")
    return _ALIASES.get(protocol, protocol) if found else ""


def _takes(protocol: str, options: Mapping[str, Any]) -> bool:
    import fsspec  # slow, and local roots do without it

    classes = fsspec.get_filesystem_class(protocol).__mro__
    constructors = [inspect.signature(vars(each)["__init__"]) for each in classes if "__init__" in vars(each)]
    return options.keys() <= {name for each in constructors for name in each.parameters}


def _check_mirror(mirror: Mirror, root: Storage, probe_name: str, retention: Retention) -> None:
    """A wrong path is an error, but an outage must not keep a job from starting."""
    storage = mirror.catalog.storage

    def check() -> None:
        require_directory(storage, for_writing=True)
        require_root(storage)
        if probe_name in storage.listing().files:
            raise CheckpointPathError(
                f"the mirror {storage.url()} is the root {root.url()} itself. Put it on other storage."
            )
        _warn_of_late_sync(storage, retention)
        try:
            probe.take_back(storage, probe.leave(storage))
        except StorageError as error:  # it can still be resumed from
            warn_of_outage(error.__cause__ or error)

    try:
        mirror.survey(check)
    except StorageError as error:
        warn_of_outage(error)


def _warn_of_late_sync(storage: Storage, retention: Retention) -> None:
    prunes = retention.keep_last or retention.keep_best or retention.keep_every
    if prunes and (retention.keep_last or 1) < 2 and storage.syncs_late:
        logger.warning(
            "Google Drive syncs late: if the machine is lost, the newest checkpoint may not have arrived "
            "while the one before it is already removed. Pass keep_last=2 or more."
        )


def _possible_format(shares: list[bool], format: Format | None, root: Storage) -> Format | None:
    if all(shares):
        return format
    apart = name_ranks(rank for rank, sees in enumerate(shares) if not sees)
    if format == "sharded":
        raise CheckpointPathError(
            "format='sharded' needs a root that all ranks can see and write to, "
            f"and {apart} cannot use rank 0's {root.url()}. Use a shared file system or a bucket, "
            "or format='full', which goes through rank 0."
        )
    logger.info("%s cannot use rank 0's %s, so checkpoints go through rank 0.", apart, root.url())
    return "full"
