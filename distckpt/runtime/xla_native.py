"""The calls into torch_xla that have no public form. Import this only once torch_xla is imported."""

from __future__ import annotations

from typing import Any

import torch
import torch_xla

_native = torch_xla._XLAC


def started() -> bool:
    """Whether the runtime is up. Almost any other question starts it, after which a launch fails."""
    return bool(_native._xla_runtime_is_initialized())


def replica_count() -> int:
    """`runtime.world_size()` without its cache, which would keep an answer from before the launch."""
    return max(int(_native._xla_get_replication_devices_count()), 1)


def rewind_seed() -> int:
    """Put the running seed back to where this step began, and return that."""
    seed = _native._get_base_seed_as_tensor(_native._xla_get_default_device())
    return int(seed.item()) % 2**64


def compute(tensors: list[torch.Tensor]) -> None:
    """Run what is pending for these tensors. Unlike `sync`, it does not end the step."""
    _native._xla_sync_multi(tensors, devices=[], wait=True, sync_xla_data=False)


def download(tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Host copies in the form that `SPMDSavePlanner` takes: one transfer for shards, one for the rest."""
    from torch_xla.experimental.distributed_checkpoint._helpers import _sharded_cpu_state_dict

    return dict(_sharded_cpu_state_dict(tensors))


def copy_sharding(source: torch.Tensor, target: torch.Tensor) -> None:
    if (sharding := _native._get_xla_op_sharding(source)) is not None:
        _native._xla_mark_sharding(target, sharding)


def gather_rows(row: torch.Tensor, sharding: Any) -> torch.Tensor:
    """Under SPMD, the rows of all devices, where each of this host's devices gives `row`."""
    shards = [row[None]] * torch_xla.runtime.addressable_runtime_device_count()
    rows: torch.Tensor = _native._global_tensor_from_cpu_shards(shards, sharding).cpu()
    return rows
