"""Ranks on XLA: replicas, as threads or processes, or the hosts of an SPMD job.

XLA's collectives have no deadline and lose the cause of a failure, so only one is used: it publishes the
address of a store, and everything else goes through that. Import this only once torch_xla is imported.
"""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from distckpt.errors import CheckpointError, RankTimeoutError
from distckpt.runtime import xla_native as native
from distckpt.runtime.group import Group

_LOOPBACK = "127.0.0.1"
_MESSAGE_BYTES = 512  # always the same, so that the exchange is compiled once
_MOST_DRAWS = 20_000  # far more random operations than one step has


def in_use() -> bool:
    """Whether XLA may be asked questions. SPMD has no launch that an early question could break."""
    return native.started() or bool(xr.is_spmd())


def place() -> tuple[int, int] | None:
    """The calling thread's rank and the number of ranks, if XLA knows of more than one."""
    if not in_use():
        return None
    if xr.is_spmd():
        rank, size = xr.process_index(), xr.process_count()
    else:
        rank, size = xr.global_ordinal(), native.replica_count()
    return (rank, size) if size > 1 else None


def find_group(timeout: float) -> Group | None:
    """The calling thread's group, or None where XLA has no say in it. All ranks call it together."""
    if not in_use():
        return None
    found = place()
    joined = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if joined and (found is None or xr.is_spmd()):
        world: Any = dist.group.WORLD
        return Group(dist.get_rank(), dist.get_world_size(), world.get_group_store(), flush)
    if found is None:
        # Several processes that know nothing of each other are refused by the caller.
        return Group(flush=flush) if os.environ.get("WORLD_SIZE", "").strip() in ("", "1") else None
    rank, size = found
    one_host = not xr.is_spmd() and xr.local_device_count() >= size
    return Group(rank, size, _open_store(rank, one_host, timeout), flush)


def flush() -> None:
    """Start the pending graph, whose collectives the other replicas need, without advancing the seed."""
    with seed_kept():
        torch_xla.sync()


def get_seed() -> tuple[int, int]:
    """The seed that this step began with, and the number of random operations traced since.

    `xm.get_rng_state` alone does not suffice within a step: the next operation follows from it, but the
    next step follows from the seed that this one began with.
    """
    running = xm.get_rng_state()
    base = native.rewind_seed()
    for draws in range(_MOST_DRAWS):
        if xm.get_rng_state() == running:
            return base, draws
        _draw()
    xm.set_rng_state(running)  # a program that never ends a step needs only this one
    return running, 0


def set_seed(base: int, draws: int = 0) -> None:
    xm.set_rng_state(base)
    for _ in range(draws):
        _draw()


@contextmanager
def seed_kept() -> Iterator[None]:
    seed = get_seed()
    try:
        yield
    finally:
        set_seed(*seed)


def _draw() -> None:
    torch.empty((), device=torch_xla.device()).uniform_()  # only traced: nothing keeps the result


def _open_store(rank: int, one_host: bool, timeout: float) -> Any:
    server, message = None, ""
    if rank == 0:
        try:
            server = _serve(one_host, timeout)
            message = f"{server.port} {_LOOPBACK if one_host else _own_address()}"
        except (OSError, RuntimeError) as error:
            message = f"failed {error}"
    port, _, rest = _from_rank_zero(message, timeout).partition(" ")
    if not port.isdecimal():
        raise CheckpointError(f"rank 0 could not open a port for the other ranks: {rest}")
    if server is not None:
        return server
    try:
        return TCPStore(rest, int(port), timeout=timedelta(seconds=timeout))
    except RuntimeError as error:
        raise RankTimeoutError(
            f"rank {rank} could not reach rank 0 at {rest}:{port}: {error}. "
            "The hosts must be able to open TCP connections to each other."
        ) from error


def _serve(one_host: bool, timeout: float) -> TCPStore:
    # Left to itself, TCPStore listens on every interface.
    listener = socket.create_server((_LOOPBACK if one_host else "", 0), backlog=socket.SOMAXCONN)
    return TCPStore(
        _LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _own_address() -> str:
    """How other hosts reach this one. `xr.get_master_ip` may wait for ever, and may name another host."""
    name = socket.gethostname()
    try:
        address = socket.gethostbyname(name)
    except OSError:
        return name
    return name if address.startswith("127.") else address


def _from_rank_zero(message: str, timeout: float) -> str:
    """The one message that is not empty."""
    payload = message.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    exchange = _between_hosts if xr.is_spmd() else _between_replicas
    with seed_kept():
        torch_xla.sync()  # here, so that the user's step closures run on the user's thread
        payloads = _within(timeout, lambda: exchange(payload))
    return max(payloads, key=lambda text: len(text.strip())).decode(errors="replace").strip()


def _between_replicas(payload: bytes) -> list[bytes]:
    return list(xm.rendezvous("distckpt", payload))


def _between_hosts(payload: bytes) -> list[bytes]:
    from torch_xla.distributed.spmd import Mesh

    count = xr.global_runtime_device_count()
    sharding = Mesh(list(range(count)), (count,)).get_op_sharding((0, None))
    rows = native.gather_rows(torch.tensor(list(payload), dtype=torch.int32), sharding)
    return [bytes(row) for row in rows.tolist()]


def _within(timeout: float, collective: Callable[[], list[bytes]]) -> list[bytes]:
    """Run a collective on a thread that can be left behind, as the collective cannot be interrupted."""
    index = torch_xla.device().index
    outcome: Future[list[bytes]] = Future()

    def run() -> None:
        try:
            torch_xla.device(index)  # the default device is per thread
            outcome.set_result(collective())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="distckpt-rendezvous", daemon=True).start()
    if not wait([outcome], timeout).done:
        raise RankTimeoutError(
            f"the other XLA ranks did not arrive within {timeout:g} s. Every rank must create the "
            "CheckpointManager and call save_file or load: remove any `if is_master` around them, or pass "
            "distributed=False for one rank alone. The device is still waiting, so restart the job."
        )
    return outcome.result()
