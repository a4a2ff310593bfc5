"""Ranks on XLA: replicas, as threads or processes, or the hosts of an SPMD job.

XLA's collectives have no deadline and lose the cause of a failure, so only one is used: it publishes the
address of a store, and everything else goes through that. Import this only once torch_xla is imported.
"""

from __future__ import annotations

import socket
from datetime import timedelta
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from distckpt.errors import CheckpointError, RankTimeoutError
from distckpt.process import xla_private as native
from distckpt.process.threads import Deadline, DeadlinePassed, Worker
from distckpt.process.xla import seed_kept

_LOOPBACK = "127.0.0.1"
_MESSAGE_BYTES = 512  # always the same, so that the exchange is compiled once


def open_store(rank: int, size: int, timeout: float) -> Any:
    """A store that rank 0 hosts. All ranks call it together."""
    one_host = not xr.is_spmd() and xr.local_device_count() >= size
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
    index = torch_xla.device().index

    def collective() -> list[bytes]:
        torch_xla.device(index)  # the default device is per thread
        return exchange(payload)

    with seed_kept():
        torch_xla.sync()  # here, so that the user's step closures run on the user's thread
        worker = Worker("distckpt-rendezvous")
        try:
            payloads = worker.run(collective, Deadline(timeout))
        except DeadlinePassed:
            raise RankTimeoutError(
                f"the other XLA ranks did not arrive within {timeout:g} s. Every rank must create the "
                "CheckpointManager and call save_file or load: remove any `if is_master` around them, or "
                "pass distributed=False for one rank alone. The device is still waiting, so restart the job."
            ) from None
        finally:
            worker.close()
    return max(payloads, key=lambda text: len(text.strip())).decode(errors="replace").strip()


def _between_replicas(payload: bytes) -> list[bytes]:
    return list(xm.rendezvous("distckpt", payload))


def _between_hosts(payload: bytes) -> list[bytes]:
    from torch_xla.distributed.spmd import Mesh

    count = xr.global_runtime_device_count()
    sharding = Mesh(list(range(count)), (count,)).get_op_sharding((0, None))
    rows = native.gather_rows(torch.tensor(list(payload), dtype=torch.int32), sharding)
    return [bytes(row) for row in rows.tolist()]
