"""Every use of torch's private attributes by the adapters. Each is the same from torch 2.9 on."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import get_process_group_ranks, get_rank
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

FSDP1 = ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel")

_WRAPPERS = {
    ("torch.nn.parallel.distributed", "DistributedDataParallel"): "module",
    ("torch.nn.parallel.data_parallel", "DataParallel"): "module",
    ("torch._dynamo.eval_frame", "OptimizedModule"): "_orig_mod",
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
    ): "_checkpoint_wrapped_module",
    FSDP1: "_fsdp_wrapped_module",
    ("lightning.fabric.wrappers", "_FabricModule"): "_forward_module",
    ("lightning_fabric.wrappers", "_FabricModule"): "_forward_module",
    (
        "torch_xla.experimental.spmd_fully_sharded_data_parallel",
        "SpmdFullyShardedDataParallel",
    ): "_orig_module",
}

# These only fill in what checkpoints older than torch 0.4.1 lack.
_IDLE_LOADERS = {kind._load_from_state_dict for kind in (nn.Module, _NormBase, _InstanceNorm)}


def imported(module: str, name: str) -> Any:
    """A class for `isinstance`, or no classes if its module, which may be slow to import, is not in use."""
    return getattr(sys.modules.get(module), name, ())


def wrapped_child(kind: type) -> str | None:
    """If modules of this class only wrap another, the name under which they hold it."""
    return next((child for path, child in _WRAPPERS.items() if issubclass(kind, imported(*path))), None)


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


@contextmanager
def substituted(changes: Iterable[tuple[nn.Module, dict[str, Any], dict[str, Any]]]) -> Iterator[None]:
    """Give each module other children and parameters for a moment, unseen by hooks and `__setattr__`."""
    originals = []
    try:
        for module, modules, parameters in changes:
            originals.append((module, module._modules, module._parameters))
            vars(module).update(_modules=modules, _parameters=parameters)
        yield
    finally:
        for module, modules, parameters in reversed(originals):
            vars(module).update(_modules=modules, _parameters=parameters)


def _foreign(*registries: dict[int, Any]) -> bool:
    """Whether any hook is not FSDP2's, whose hooks serve loads that replace tensors."""
    return any(
        not (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")
        for registry in registries
        for hook in registry.values()
    )


def has_loading_code(module: nn.Module, is_root: bool) -> bool:
    """Whether `load_state_dict` on its model runs code of this module's that sees the keys under it."""
    return (
        getattr(module._load_from_state_dict, "__func__", None) not in _IDLE_LOADERS
        or (is_root and getattr(module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict)
        or _foreign(module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks)
    )


def version_note(kind: type[nn.Module]) -> dict[str, str]:
    """The `_version` of a class that is not torch's own. FSDP2 makes subclasses on the spot."""
    own = next(each for each in kind.__mro__ if not each.__module__.startswith("torch."))
    if not issubclass(own, nn.Module):
        return {}
    return {f"version.{own.__module__}.{own.__qualname__}": str(kind._version)}


def before_copying(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """Register a load pre-hook. A scripted module refuses the public method."""
    return nn.Module._register_load_state_dict_pre_hook(module, hook, with_module=True)  # type: ignore[no-any-return]


def after_loading(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    return nn.Module.register_load_state_dict_post_hook(module, hook)  # type: ignore[no-any-return]


def has_own_loading(module: nn.Module) -> bool:
    """Whether saving or loading this module does more than copy its tensors and extra state."""
    kind = type(module)
    return (
        has_loading_code(module, is_root=True)
        or kind._save_to_state_dict is not nn.Module._save_to_state_dict
        or getattr(module.state_dict, "__func__", None) is not nn.Module.state_dict
        or _foreign(module._state_dict_hooks)
    )


def optimizer_has_own_loading(optimizer: Optimizer) -> bool:
    return type(optimizer).load_state_dict is not Optimizer.load_state_dict or bool(
        optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks
    )


def ddp_parameters(ddp: Any) -> list[nn.Parameter]:
    """The parameters that DDP keeps equal, which leaves out those that it was told to ignore."""
    return list(ddp._module_parameters)


def ddp_gradient_order(ddp: Any) -> list[int]:
    """The order by which DDP has arranged its buckets, or is about to. Empty before the first backward."""
    if not hasattr(ddp, "reducer"):
        return []
    if not ddp._get_ddp_logging_data().get("has_rebuilt_buckets"):
        ddp.logger.set_runtime_stats_and_log()  # what it reports lags by a step
    report = ddp._get_ddp_logging_data()
    order = report.get("rebuilt_per_bucket_param_indices") or report.get(
        "prev_iteration_grad_ready_order_indices", ""
    )
    return [int(index) for index in order.replace(",", " ").split()]


def ddp_rearranges_plainly(ddp: Any) -> bool:
    """Whether DDP will arrange its buckets by its first backward, and that has no other lasting effect."""
    return hasattr(ddp, "reducer") and not (
        ddp.find_unused_parameters
        or ddp.static_graph
        or ddp._use_python_reducer
        or ddp._delay_all_reduce_params
        or any(not getattr(hook, "__module__", "").endswith(".default_hooks") for hook, _ in ddp._comm_hooks)
        or any(ddp._build_params_for_reducer()[1])  # sparse gradients
    )


def ddp_reduced_parameters(ddp: Any) -> list[nn.Parameter]:
    return list(ddp._build_params_for_reducer()[0])


def ddp_rehearse(ddp: Any, order: list[int]) -> None:
    """Take DDP's reducer through one backward in which gradients arrive in this order. A collective."""
    reducer = ddp.reducer
    reducer.prepare_for_forward()
    reducer.prepare_for_backward([])

    def arrive(_: torch.Tensor) -> None:
        for index in order:
            reducer._autograd_hook(index)

    with torch.inference_mode(False), torch.enable_grad():
        trigger = torch.zeros((), device=ddp.device, requires_grad=True)
        trigger.register_hook(arrive)  # the reducer finishes in a callback of the running backward
        trigger.backward()


def local_tensor(dtensor: Any) -> torch.Tensor:
    """`to_local()`, without its trip through autograd."""
    local: torch.Tensor = dtensor._local_tensor
    return local


def dtensor_layout(dtensor: Any) -> Any:
    """Equal for DTensors of one shape, dtype, mesh and placement, and quick to hash."""
    return dtensor._spec


def dtensor_form(dtensor: Any) -> tuple[object, ...]:
    """The same as values that cannot change, and that are quick to compare."""
    spec = dtensor._spec
    return spec.mesh, spec.placements, spec.tensor_meta, getattr(spec, "shard_order", None)


def dtensor_like(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    """Wrap `local`, which has the dtype and shape of `dtensor`'s own shard."""
    wrapped: torch.Tensor = type(dtensor)(local, dtensor._spec, requires_grad=False)
    return wrapped


def known_placements() -> tuple[type, ...]:
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    return Replicate, Shard, _StridedShard


def is_plainly_placed(dtensor: Any) -> bool:
    plain = known_placements()[:2]
    return all(type(each) in plain for each in dtensor.placements) and not has_own_shard_order(dtensor)


def has_own_shard_order(dtensor: Any) -> bool:
    orders = getattr(dtensor._spec, "shard_order", None) or ()
    return any(list(each.mesh_dims) != sorted(each.mesh_dims) for each in orders)


def split_indices(placement: Any, indices: torch.Tensor, ranks: int) -> list[torch.Tensor]:
    """What each rank gets of the numbers along the dimension that a placement shards."""
    column = indices.view(*[1] * placement.dim, len(indices))
    return [part.flatten() for part in placement._split_tensor(column, ranks, with_padding=False)[0]]


def dtensor_around(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    """The same for a shard of any dtype."""
    spec = dtensor._spec
    spec = type(spec)(spec.mesh, spec.placements, spec.tensor_meta._replace(dtype=local.dtype))
    wrapped: torch.Tensor = type(dtensor)(local, spec, requires_grad=False)
    return wrapped


def coo_parts(sparse: torch.Tensor) -> dict[str, torch.Tensor]:
    """The public accessors refuse a tensor that is not coalesced."""
    return {"indices": sparse._indices(), "values": sparse._values()}


def empty_quantized(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, scale: Any, zero: Any, axis: int | None
) -> torch.Tensor:
    """With an axis, `scale` and `zero` are lists."""
    if axis is None:
        return torch._empty_affine_quantized(shape, scale=scale, zero_point=zero, dtype=dtype, device=device)
    if not len(scale) == len(zero) == shape[axis] or axis < 0:
        raise ValueError("not one scale and one zero point for each channel")
    scales, zeros = torch.tensor(scale, dtype=torch.float64), torch.tensor(zero)
    return torch._empty_per_channel_affine_quantized(
        shape, scales=scales.to(device), zero_points=zeros.to(device), axis=axis, dtype=dtype, device=device
    )


def process_group_of(sharded_tensor: Any) -> Any:
    return sharded_tensor._process_group


def writes_to(tensor: torch.Tensor) -> int:
    """A count that goes up with each operation in place on the tensor, or on a view of it."""
    return int(tensor._version)


def storage_identity(storage: torch.UntypedStorage) -> int:
    """Unlike the address, this tells empty storages apart."""
    return int(storage._cdata)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`copy_` for many tensors in one call, without waiting for a device."""
    if targets:
        torch._foreach_copy_(targets, sources, non_blocking=True)


def empty_pinned_cache() -> None:
    """Unlock the pinned memory that no tensor uses. Older torch has this for CUDA alone."""
    if empty := getattr(torch.accelerator, "empty_host_cache", getattr(torch._C, "_host_emptyCache", None)):
        with suppress(RuntimeError):  # a backend need not have such a cache
            empty()


def is_under_fsdp(module: nn.Module) -> bool:
    """FSDP1 and FSDP2 both mark the modules that they manage."""
    return "_is_fsdp_managed_module" in vars(module) or "_fsdp_wrapped_module" in module._modules


def fsdp2_modules() -> list[nn.Module]:
    """All in this process that `fully_shard` was called on."""
    from torch.distributed._composable_state import _module_state_mapping

    kind = imported("torch.distributed.fsdp", "FSDPModule")
    return [module for module in list(_module_state_mapping) if isinstance(module, kind)]


def has_flattened_parameters(module: nn.Module) -> bool:
    """Without `use_orig_params`, FSDP1 leaves plain views of its flat parameter in their place."""
    views = (each._base for each in vars(module).values() if isinstance(each, torch.Tensor))
    return any(hasattr(each, "_fsdp_flattened") for each in (*module._parameters.values(), *views))


class FlatMember(NamedTuple):
    """One of the model's parameters inside an FSDP1 flat parameter."""

    homes: list[tuple[nn.Module, str]]
    """The modules that had it, each with its name there. A tied parameter has several."""
    shape: torch.Size
    strides: tuple[int, ...] | None
    """Given if it was flattened in memory order rather than row by row."""
    first: int
    """This rank holds `length` of its elements from `first` on, at `position` in the shard."""
    length: int
    position: int
    original: nn.Parameter | None
    """With `use_orig_params`, what the optimizer holds."""
    tensor_parallel: bool


class FlatUnit(NamedTuple):
    parameter: nn.Parameter
    shard: torch.Tensor
    members: list[FlatMember]
    lowest_rank: int


def flat_unit(fsdp: Any) -> FlatUnit | None:
    """The parameters that one FSDP1 wrapper has flattened, if any."""
    if fsdp._handle is None:
        return None
    flat = fsdp._handle.flat_param
    members = {}
    for index, (info, part) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        members[info.module, info.param_name] = FlatMember(
            homes=[(info.module, info.param_name)],
            shape=flat._shapes[index],
            strides=None if flat._contiguities[index] else flat._strides[index],
            first=part.intra_param_start_idx or 0,
            length=part.numel_in_shard or 0,
            position=part.offset_in_shard or 0,
            original=flat._params[index] if flat._params else None,
            tensor_parallel=flat._param_extensions[index] is not None,
        )
    for info in flat._shared_param_infos:
        members[info.prim_module, info.prim_param_name].homes.append((info.module, info.param_name))
    lowest = min(get_process_group_ranks(fsdp.process_group))
    if (replicas := getattr(fsdp, "_inter_node_pg", None)) is not None:
        # Hybrid sharding is a grid: this is the corner of this rank's row and column.
        lowest += min(get_process_group_ranks(replicas)) - get_rank()
    return FlatUnit(flat, getattr(flat, "_local_shard", flat).data, list(members.values()), lowest)


def drop_gathered_parameters(fsdp: Any) -> None:
    """After a forward with no backward, FSDP1 keeps the whole parameters, and would use them again."""
    handle = fsdp._handle
    if handle is None or not handle.uses_sharded_strategy:
        return
    if handle._skipped_use_sharded_views:
        handle._use_sharded_views()
    for name in ("_full_param_padded", "_full_prec_full_param_padded"):
        if (gathered := getattr(handle.flat_param, name, None)) is not None:
            gathered.untyped_storage().resize_(0)
    handle._prefetched = False


def offloaded(module: Any) -> list[torch.Tensor]:
    """The parameters that FSDP2 keeps on the CPU for this module."""
    if not isinstance(module, imported("torch.distributed.fsdp", "FSDPModule")):
        return []
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [
        each.sharded_param for group in groups if group for each in group.fsdp_params if each.offload_to_cpu
    ]


def swap_contents(tensor: Any, other: Any) -> None:
    """Exchange two tensors' memory and device. The first keeps its class, its attributes and its hooks."""
    other.__class__ = type(tensor)
    vars(other).update(vars(tensor))
    torch.utils.swap_tensors(tensor, other)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)  # which tells autograd of them again
