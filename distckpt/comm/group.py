"""Who takes part in a checkpoint: one process, a torch.distributed group, or XLA replicas."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from distckpt.comm.store import Store
from distckpt.errors import CheckpointError

_PLACEHOLDERS = ("Store", "DummyStore", "FakeStore")
"""What stands in for a store under MPI, under XLA_USE_DUMMY_STORE and with the fake backend."""


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    store: Store | None = None
    """Reaches all ranks; None if there is only one. It is cloned before use."""
    flush: Callable[[], None] | None = None
    """Runs the device work that is still pending, which other ranks may be waiting for."""


def find_group(process_group: dist.ProcessGroup | None, distributed: bool, timeout: float) -> Group:
    """The group that the calling thread belongs to."""
    if not distributed:
        return Group()
    if "torch_xla" in sys.modules:
        group = _xla_group(process_group, timeout)
        if group is not None:
            return group
    if dist.is_available() and dist.is_initialized():
        return _torch_group(process_group)
    launched = os.environ.get("WORLD_SIZE", "").strip()
    if launched.isdecimal() and int(launched) > 1:
        raise CheckpointError(
            f"WORLD_SIZE is {launched}, but there is no process group, so every process would act as rank 0. "
            "Call torch.distributed.init_process_group() or create the Accelerator first "
            "(Accelerator(cpu=True) for several CPU processes), or pass distributed=False "
            "if this process checkpoints alone."
        )
    return Group()


def _torch_group(process_group: dist.ProcessGroup | None) -> Group:
    rank = dist.get_rank(process_group)
    if rank < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in process_group; only its members may use it.")
    size = dist.get_world_size(process_group)
    if size == 1:
        return Group()
    return Group(rank, size, _store_of(process_group or dist.group.WORLD))


def _store_of(group: Any) -> Any:
    """A group that is written in Python, as XLA's is, has its store only in torch's own table."""
    store = base = group.get_group_store() or dist.distributed_c10d._get_process_group_store(group)
    while isinstance(base, dist.PrefixStore):  # type: ignore[attr-defined]
        base = base.underlying_store
    if base is None or type(base).__name__ in _PLACEHOLDERS:
        raise CheckpointError(
            f"the process group (backend {dist.get_backend(group)!r}) has no store, and the ranks need one "
            'to reach each other. Call init_process_group with "gloo" or "nccl" and with MASTER_ADDR, '
            "MASTER_PORT, RANK and WORLD_SIZE set, or pass distributed=False if this process "
            "checkpoints alone."
        )
    return store


def _xla_group(process_group: dist.ProcessGroup | None, timeout: float) -> Group | None:
    """None where XLA has no say in it."""
    import torch_xla.runtime as xr

    from distckpt.comm.xla import open_store
    from distckpt.process import xla

    if not xla.in_use():
        return None
    place = xla.place()
    joined = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if process_group is not None or (joined and (place is None or xr.is_spmd())):
        return replace(_torch_group(process_group), flush=xla.flush)
    if place is not None:
        return Group(*place, open_store(*place, timeout), xla.flush)
    # Several processes that know nothing of each other are refused by the caller.
    return Group(flush=xla.flush) if os.environ.get("WORLD_SIZE", "").strip() in ("", "1") else None
