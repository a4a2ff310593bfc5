"""The constructor's collective checks of the root, so that a job fails in its first second."""

import logging
import socket
import weakref
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from distckpt.api.options import Options
from distckpt.comm.agents import Agent, Crew, Dispatcher, Handler
from distckpt.comm.ranks import Ranks
from distckpt.comm.store import Mailboxes
from distckpt.errors import CheckpointPathError, StorageError, name_ranks
from distckpt.format.manifest import Format
from distckpt.format.reporting import counted
from distckpt.run import probe
from distckpt.run.coordinator import Coordinator, Run
from distckpt.run.disks import operations
from distckpt.run.disks.placement import Placement, Sighting
from distckpt.run.disks.union import Disks
from distckpt.run.history import History
from distckpt.run.mirror.uploads import Uploaders, upload_for_rank_0
from distckpt.run.mirror_view import MirrorView, warn_of_outage
from distckpt.run.retention import Retention
from distckpt.run.roots import require_root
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
    mirror, format = next(iter(mirrors), None), options.format
    # The mirror's own thread and its view keep deadlines of their own. This one is for all other uses.
    run = Run(root, mirror and ranks.bounded(mirror, progress), format, None)
    with ExitStack() as cleanup, ExitStack() as on_failure:
        with ranks.together("looking at the root"):
            ranks.gather(None, None)
            name = None
            if ranks.leads:
                _require_usable(root, options.retention)
                cleanup.callback(probe.take_back, root, name := probe.leave(root))
            name = ranks.broadcast(name, str)
        if options.disk_copies:
            placement = _find_disks(ranks, root, name, options)
            run = replace(run, format=format or ("sharded" if ranks.size > 1 else None), placement=placement)
        elif format != "full":
            with ranks.together("looking for the root"):
                shares = ranks.leads or probe.shares(root, name, min(5 if format else 1, ranks.timeout / 2))
                choose = partial(_possible_format, format=format, root=root)
                run = replace(run, format=ranks.decide(shares, bool, choose, Format | None))
        run = replace(run, crew=_crew(ranks, run, on_failure))
        with ranks.together("reading the history"):
            ranks.gather(None, None)
            if ranks.leads:
                view = _look_at_mirror(ranks, mirror, root, name, options) if mirror else None
                run = replace(run, leader=_coordinator(ranks, run, view, options))
                on_failure.callback(run.coordinator.close, finish_mirroring=False)
            records = ranks.broadcast(run.leader.records() if run.leader else None, bytes)
        on_failure.pop_all()
    for end in run.crew:
        if isinstance(end, Agent):
            weakref.finalize(run, end.dismiss)  # for a manager that is dropped without `close`
    return run, records


def _require_usable(root: Storage, retention: Retention) -> None:
    require_directory(root, for_writing=True)
    require_root(root)
    _warn_of_weaknesses(root, retention)


def _find_disks(ranks: Ranks, root: Storage, probe_name: str, options: Options) -> Placement:
    """Every rank leaves a probe in its root. Those that see each other's share a disk."""
    assert options.disk_copies is not None
    with ExitStack() as cleanup:
        with ranks.together("looking at the disks"):
            if not ranks.leads:
                require_directory(root, for_writing=True)
                require_root(root)
            cleanup.callback(probe.take_back, root, probe.leave(root, f"{probe_name}-{ranks.rank}"))
        with ranks.together("grouping the ranks by disk"):
            seen = probe.numbers_after(root, f"{probe_name}-")
            sighting = Sighting(min(seen, default=ranks.rank), len(seen), socket.gethostname())
            placement = ranks.decide(
                sighting, Sighting, partial(Placement.of, copies=options.disk_copies), Placement
            )
    if ranks.leads and placement.copies < options.disk_copies:
        logger.warning(
            "disk_copies is %d, but the ranks see only %s under %s, so that is how many copies there are.",
            options.disk_copies,
            counted(placement.copies, "disk"),
            root.url(),
        )
    if ranks.leads and options.mirror is None:
        logger.warning(
            "checkpoints are only on the nodes' own disks. If a job gets none of those disks back, it takes "
            "the run for a new one and starts from step 0. Pass mirror= to keep a copy on lasting storage."
        )
    return placement


def _crew(ranks: Ranks, run: Run, on_failure: ExitStack) -> Crew:
    """Collective. A full checkpoint on rank 0's storage goes to the mirror through rank 0 too."""

    def channel(handler: Handler, agents: Collection[int], heartbeats: bool) -> Dispatcher | Agent | None:
        if ranks.group.store is None or ranks.call is None or len(agents) < 2:
            return None
        boxes = Mailboxes(ranks.group.store, ranks.rank, ranks.size, ranks.timeout, ranks.call)
        end = (
            Dispatcher(boxes, heartbeats)
            if ranks.leads
            else Agent(boxes, handler if ranks.rank in agents else None, len(agents), heartbeats)
        )
        on_failure.callback(end.close, finish=False)
        return end

    disks = uploads = None
    if run.placement:
        disks = channel(
            partial(operations.perform, run.root), [each[0] for each in run.placement.disks], heartbeats=False
        )
    if run.mirror and (run.placement or run.format != "full"):
        uploads = channel(
            partial(upload_for_rank_0, run.root, run.mirror), range(ranks.size), heartbeats=True
        )
    return Crew(uploads, disks)


def _coordinator(ranks: Ranks, run: Run, view: MirrorView | None, options: Options) -> Coordinator:
    uploads, disks = (each if isinstance(each, Dispatcher) else None for each in run.crew)
    root = Disks(run.root, run.placement, disks) if run.placement else run.root
    uploaders = Uploaders(uploads, ranks.size, ranks.timeout) if uploads else None
    return Coordinator(History(root, view), options.retention, ranks.timeout, uploaders)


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
    if retention.prunes and (retention.keep_last or 1) < 2 and storage.syncs_late:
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
            "format='full', which goes through rank 0, or disk_copies=2, which uses each node's own disk."
        )
    logger.info("%s cannot use rank 0's %s, so checkpoints go through rank 0.", apart, root.url())
    return "full"
