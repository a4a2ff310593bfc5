"""Which boxes of a tensor this rank holds, as views of the live memory."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from torch.distributed import get_process_group_ranks
from torch.nn.parameter import is_lazy

from distckpt.errors import concerning
from distckpt.format.index import Dims, Sharing
from distckpt.format.memory import Unusable, require_memory, unusable
from distckpt.format.snapshot import Piece, Shards
from distckpt.state import placements, torch_private
from distckpt.state.torch_private import imported

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SPARSE = {torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc}
_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32}
_PENDING_COLLECTIVE = ("torch.distributed._functional_collectives", "AsyncCollectiveTensor")


class _Geometry(NamedTuple):
    shape: Dims
    offsets: Dims
    sizes: Dims | None
    """None if this rank holds nothing."""
    group: int
    cut: placements.Cut | None = None
    """Given if the shard is not one box."""


class Locator:
    """Finds tensors' shards, and remembers the geometry of each DTensor layout that it meets."""

    def __init__(self) -> None:
        self._dtensor = imported("torch.distributed.tensor", "DTensor")
        self._sharded_tensor = imported("torch.distributed._shard.sharded_tensor", "ShardedTensor")
        self._layouts: dict[Hashable, _Geometry] = {}
        self._lowest_ranks: dict[Hashable, int] = {}

    def is_dtensor(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, self._dtensor) and not on_xla(tensor)

    def is_spread(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, self._sharded_tensor) or self.is_dtensor(tensor)

    def is_composite(self, tensor: Any) -> bool:
        """Whether it, or its shard, is made of other tensors; see `composites`. `locate` refuses those."""
        if type(tensor) in _PLAIN:
            return tensor.layout in _SPARSE or (tensor.is_quantized and tensor.dtype in _QUANTIZED)
        if self.is_dtensor(tensor):
            return self.is_composite(torch_private.local_tensor(tensor))
        return (
            hasattr(tensor, "__tensor_flatten__")
            and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            and not (on_xla(tensor) or tensor.is_nested or isinstance(tensor, imported(*_PENDING_COLLECTIVE)))
        )

    def locate(self, tensor: Any, sharing: Sharing, group: int = 0) -> Shards:
        """The pieces may have a pending conjugation or negation."""
        if type(tensor) not in _PLAIN:
            if isinstance(tensor, self._sharded_tensor):
                return _sharded_tensor(tensor)
            if self.is_dtensor(tensor):
                return self._distributed(tensor)
        data = dense(tensor)
        shape = tuple(data.shape)
        return Shards(data.dtype, shape, [Piece((0,) * len(shape), data)], sharing, group)

    def identity(self, tensor: torch.Tensor) -> Hashable:
        """Equal for tied tensors, on every rank, for as long as they live."""
        if type(tensor) not in _PLAIN:
            if self.is_dtensor(tensor):
                return tensor.shape, self.identity(torch_private.local_tensor(tensor))
            return id(tensor)
        if on_xla(tensor) or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return id(tensor)
        return (
            torch_private.storage_identity(tensor.untyped_storage()),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.is_conj(),
            tensor.is_neg(),
        )

    def survey(self, values: Iterable[Any]) -> tuple[list[object], list[torch.Tensor]] | None:
        """All that `locate` and `identity` see of each tensor, with no reference to it; and its local tensor.

        None unless all are ordinary tensors, or DTensors of such.
        """
        forms: list[object] = []
        tensors, storages = [], dict[int, int]()
        for tensor in values:
            spread = None
            if type(tensor) is self._dtensor:
                spread, tensor = torch_private.dtensor_form(tensor), torch_private.local_tensor(tensor)
            if type(tensor) not in _PLAIN or tensor.layout is not torch.strided:
                return None
            if (
                tensor.is_xla
                or tensor.is_nested
                or tensor.is_quantized
                or tensor.is_conj()
                or tensor.is_neg()
            ):
                return None
            storage = tensor.untyped_storage()
            number = storages.setdefault(torch_private.storage_identity(storage), len(storages))
            memory = tensor.device, number, storage.nbytes(), tensor.storage_offset()
            forms.append((spread, tensor.dtype, tensor.shape, tensor.stride(), *memory))
            tensors.append(tensor)
        return forms, tensors

    def _distributed(self, tensor: Any) -> Shards:
        layout = torch_private.dtensor_layout(tensor)
        if (known := self._layouts.get(layout)) is None:
            known = self._layouts[layout] = self._geometry(tensor)
        shape, offsets, sizes, group, cut = known
        data = dense(torch_private.local_tensor(tensor))
        if sizes is None:
            pieces = [] if 0 not in shape else [Piece((0,) * len(shape), data.new_empty(shape))]
        elif data.shape == sizes:
            pieces = [Piece(offsets, data)] if cut is None else [Piece(at, data[place]) for at, place in cut]
        else:
            raise unusable(
                f"is a DTensor whose shard has the shape {tuple(data.shape)} where its placements give "
                f"{sizes}.",
                "For uneven shards, pass shape and stride to DTensor.from_local.",
            )
        return Shards(data.dtype, shape, pieces, Sharing.WRAPPED, group, spread=True)

    def _geometry(self, tensor: Any) -> _Geometry:
        strided = None
        if not torch_private.is_plainly_placed(tensor):
            placements.require_known(tensor)
            strided = placements.interleaved(tensor)
        dense(torch_private.local_tensor(tensor))
        mesh = tensor.device_mesh
        if mesh not in self._lowest_ranks:
            self._lowest_ranks[mesh] = min(mesh.mesh.flatten().tolist())
        if strided is not None:
            held, cut = strided
            return _Geometry(tuple(tensor.shape), (), held if cut else None, self._lowest_ranks[mesh], cut)
        (chunk,) = tensor.__create_chunk_list__()
        sizes = None if mesh.get_coordinate() is None or 0 in chunk.sizes else tuple(chunk.sizes)
        return _Geometry(tuple(tensor.shape), tuple(chunk.offsets), sizes, self._lowest_ranks[mesh])


def shards_of(tensor: torch.Tensor, sharing: Sharing, key: str = "the tensor") -> Shards:
    """What this rank holds of a tensor, ready to be written. A distributed tensor is always WRAPPED."""
    try:
        return resolved(Locator().locate(tensor, sharing))
    except Unusable as problem:
        raise concerning(key, problem) from None


def on_xla(tensor: Any) -> bool:
    return bool(tensor.is_xla)


def resolved(shards: Shards) -> Shards:
    """The same, with pieces whose memory holds their values."""
    for _, data in shards.pieces:
        if data.is_conj() or data.is_neg():
            pieces = [Piece(at, each.resolve_conj().resolve_neg()) for at, each in shards.pieces]
            return msgspec.structs.replace(shards, pieces=pieces)
    return shards


def synchronize(tensors: Sequence[torch.Tensor]) -> None:
    """Wait for all streams of the devices that may be writing to these tensors, or reading them."""
    devices: set[torch.device | None] = {tensor.device for tensor in tensors if not tensor.is_cpu}
    if not devices and torch.accelerator.current_accelerator() and any(each.is_pinned() for each in tensors):
        devices = {None}  # offloaded state, which the current device fills in its own time
    for device in devices:
        torch.accelerator.synchronize(device)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's memory as a plain tensor, if it is safe to read and write."""
    if type(tensor) not in _PLAIN:
        if is_lazy(tensor):
            raise unusable("belongs to a lazy module that has no shape yet.", "Run one forward pass first.")
        if on_xla(tensor):
            return tensor
        if isinstance(tensor, pending := imported(*_PENDING_COLLECTIVE)):
            return dense(pending.wait(tensor))
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not tensor.is_nested:
            raise unusable(
                f"is a {type(tensor).__name__}, a tensor subclass with a memory layout of its own.",
                "To be in a checkpoint, its class needs __tensor_flatten__ and __tensor_unflatten__.",
            )
        tensor = tensor if tensor.is_nested else torch.Tensor.as_subclass(tensor, torch.Tensor)
    if on_xla(tensor):
        return tensor  # any view of it would lose its SPMD sharding
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        kind = "quantized" if tensor.is_quantized else "nested" if tensor.is_nested else str(tensor.layout)
        raise unusable(
            f"is a {kind} tensor.",
            "Keep dense tensors in its place, such as those of unbind(), to_dense() or dequantize().",
        )
    require_memory(tensor)
    return tensor.data


def _sharded_tensor(tensor: Any) -> Shards:
    pieces = [Piece(tuple(part.metadata.shard_offsets), dense(part.tensor)) for part in tensor.local_shards()]
    group = min(get_process_group_ranks(torch_private.process_group_of(tensor)))
    return Shards(tensor.dtype, tuple(tensor.size()), pieces, Sharing.WRAPPED, group, spread=True)
