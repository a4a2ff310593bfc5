"""The calls into torch_xla that have no public form. Import this only once torch_xla is imported."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch_xla

_native = torch_xla._XLAC

FsdpContents = list[tuple[list[tuple[torch.nn.Module, str]], torch.Size]]
"""The parameters in one flat tensor, in order: the modules and names that each had, and its shape."""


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


def gather_rows(row: torch.Tensor, sharding: Any) -> torch.Tensor:
    """Under SPMD, the rows of all devices, where each of this host's devices gives `row`."""
    shards = [row[None]] * torch_xla.runtime.addressable_runtime_device_count()
    rows: torch.Tensor = _native._global_tensor_from_cpu_shards(shards, sharding).cpu()
    return rows


def fsdp_shards(wrapper: Any) -> Iterator[tuple[torch.Tensor, FsdpContents]]:
    """The shards of one XlaFullyShardedDataParallel. Its `get_shard_metadata` leaves out tied names."""
    for shard, full, info in zip(
        wrapper.sharded_params, wrapper.full_params, wrapper.full_param_infos, strict=True
    ):
        if hasattr(full, "_param_infos"):  # flatten_parameters=True
            infos, shapes, tied = full._param_infos, full._param_shapes, full._shared_param_infos
        else:
            infos, shapes, tied = [info], [shard._orig_size], wrapper.shared_full_param_infos
        homes = {(module, name): [(module, name)] for _, module, name in infos}
        for _, _, module, name, *first in tied:
            homes.get(tuple(first), []).append((module, name))
        yield shard, list(zip(homes.values(), shapes, strict=True))


def drop_gathered_parameters(wrapper: Any) -> None:
    """After a forward with no backward, the wrapper keeps the whole parameters and would use them again."""
    wrapper._free_full_params(apply_opt_barrier=False)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Under SPMD, the tensor inside an `XLAShardedTensor`."""
    return getattr(tensor, "global_tensor", tensor)


def empty_like(parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A tensor to load into that is spread over the devices as `parameter` is."""
    target = torch.empty(parameter.shape, dtype=dtype).to(parameter.device)
    if (sharding := _native._get_xla_op_sharding(plain(parameter))) is not None:
        _native._xla_mark_sharding(target, sharding)
    return target
