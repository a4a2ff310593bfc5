"""The constructor's collective checks of the root, so that a job fails in its first second."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from distckpt.api.options import Options
from distckpt.comm.ranks import Ranks
from distckpt.errors import CheckpointPathError, StorageError, name_ranks
from distckpt.format.manifest import Format
from distckpt.run import probe
from distckpt.run.catalog import require_root
from distckpt.run.coordinator import Coordinator, Run
from distckpt.run.history import History, MirrorView, warn_of_outage
from distckpt.run.retention import Retention
from distckpt.storage import PathLike, Storage, open_directories, require_directory

logger = logging.getLogger("distckpt")


def open_run(
    ranks: Ranks, path: PathLike, options: Options, progress: Callable[[], None]
) -> tuple[Run, bytes]:
    """The run, and its `Coordinator.records`. Whatever its storages get done is reported to `progress`."""
    with ranks.checking_arguments():
        locations = [path] if options.mirror is None else [path, options.mirror]
        root, *mirrors = open_directories(locations, options.storage_options)
        root = ranks.bounded(root.within(options.timeout), progress)
        mirrors = [each.reporting_to(progress) for each in mirrors]  # caught up with later, not waited for
        for each in mirrors:
            each.timeout_if_throttled = options.timeout
    mirror, coordinator, format = next(iter(mirrors), None), None, options.format
    with ExitStack() as cleanup, ExitStack() as on_failure:
        with ranks.together("looking at the root"):
            ranks.gather(None, None)
            found = None
            if ranks.leads:
                require_directory(root, for_writing=True)
                require_root(root)
                _warn_of_weaknesses(root, options.retention)
                cleanup.callback(probe.take_back, root, name := probe.leave(root))
                view = _look_at_mirror(ranks, mirror, root, name, options) if mirror else None
                coordinator = Coordinator(History(root, view), options.retention, ranks.timeout)
                on_failure.callback(coordinator.close, finish_mirroring=False)
                found = name, coordinator.records()
            name, records = ranks.broadcast(found, tuple[str, bytes])
        if format != "full":
            with ranks.together("looking for the root"):
                shares = ranks.leads or probe.shares(root, name, min(5 if format else 1, ranks.timeout / 2))
                format = ranks.decide(
                    shares, bool, partial(_possible_format, format=format, root=root), Format | None
                )
        on_failure.pop_all()
    # The mirror's own thread and its view keep deadlines of their own. This one is for loads.
    return Run(root, mirror and ranks.bounded(mirror, progress), format, coordinator), records


def _look_at_mirror(
    ranks: Ranks, mirror: Storage, root: Storage, probe_name: str, options: Options
) -> MirrorView:
    """A wrong path is an error, but an outage must not keep a job from starting."""
    view = MirrorView(mirror, ranks.timeout, ranks.progress)
    storage = view.catalog.storage

    def check() -> None:
        require_directory(storage, for_writing=True)
        require_root(storage)
        if probe_name in storage.listing().files:
            raise CheckpointPathError(
                f"the mirror {storage.url()} is the root {root.url()} itself. Put it on other storage."
            )
        _warn_of_weaknesses(storage, options.retention)
        try:
            probe.take_back(storage, probe.leave(storage))
        except StorageError as error:  # it can still be resumed from
            warn_of_outage(error.__cause__ or error)

    try:
        view.in_time(check)
        view.survey()
    except StorageError as error:
        warn_of_outage(error)
    return view


def _warn_of_weaknesses(storage: Storage, retention: Retention) -> None:
    if storage.caution:
        logger.warning("%s %s", storage.url(), storage.caution)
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
