"""Loading the tensors that `composites` takes apart: into a live one, or as a new one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import msgspec
import torch

from distckpt.errors import CorruptCheckpointError, StateMismatchError
from distckpt.format.index import Dims, Sharing, Tree
from distckpt.format.memory import Unusable
from distckpt.format.snapshot import SavedItem, Shards, TensorSpec
from distckpt.format.values.classes import Classes
from distckpt.format.values.records import name_of
from distckpt.format.values.types import TORCH_DTYPES
from distckpt.state import composites, torch_private
from distckpt.state.composites import QUANTIZED, SHARD_NOTE, SHARDS, SPARSE_PARTS, SUBCLASS
from distckpt.state.shards import Locator

_DEEPEST = 16
_OTHER_LAYOUT = (
    "was saved in shards of a tensor subclass, which cannot be cut anew. "
    "Load it with the number of ranks and the sharding that saved it"
)


class _Load(Protocol):
    saved: SavedItem
    locator: Locator
    classes: Classes
    mismatched: dict[str, str]
    after_reading: list[Callable[[], object]]

    def spec(self, key: str) -> TensorSpec: ...
    def strides(self, key: str) -> Dims | None: ...
    def bind(self, key: str, shards: Shards) -> None: ...
    def decode(self, tree: Tree) -> Any: ...


class Node(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """The body of a `composite` tree. An ordinary tensor is one with no form."""

    key: str
    dtype: str
    shape: Dims
    form: str
    parts: dict[str, Any] | list[tuple[str, Any]]
    details: Any


class Assembly:
    """One item's composite tensors. Each is built around parts that have yet to be read."""

    def __init__(self, load: _Load) -> None:
        self._load = load
        self._built: dict[str, Any] = {}
        self._filled: dict[object, str] = {}
        self._parts: dict[str, torch.Tensor] = {}
        self._steps: list[Callable[[], object]] = []
        """Binding a tensor's parts waits until all of them are known to fit."""
        self._depth = 0

    def concerns(self, tree: Tree, live: torch.Tensor) -> bool:
        """Whether either side of a load is a composite tensor."""
        tag = next(iter(tree), None) if type(tree) is dict else None
        return tag == "composite" or (tag == "tensor" and self._load.locator.is_composite(live))

    def are_alike(self, tree: Tree, live: torch.Tensor) -> bool:
        """Whether filling `live` would give a tensor of the saved kind and dtype."""
        node, locator = self.node(tree), self._load.locator
        if not locator.is_composite(live) or live.dtype != TORCH_DTYPES[node.dtype] or live.requires_grad:
            return False
        if node.form == SHARDS:
            return locator.is_dtensor(live)
        local = torch_private.local_tensor(live) if locator.is_dtensor(live) else live
        return composites.take_apart(local).form == node.form and (
            node.form != SUBCLASS or self._is_a(node, type(local))
        )

    def new(self, tree: Tree, like: torch.Tensor | None = None) -> Any:
        """The same as `like`, but one that does not fit is listed, and gives None."""
        try:
            return self.like(tree, like)
        except Unusable as problem:
            self._load.mismatched[self.node(tree).key] = str(problem)
            return None

    def like(self, tree: Tree, like: torch.Tensor | None) -> Any:
        """A new tensor, on the device and in the layout of `like`. Tied ones are built once."""
        if (key := self.node(tree).key) not in self._built:
            self._built[key] = self._planned(self._new, tree, like)
        return self._built[key]

    def fill(self, tree: Tree, live: torch.Tensor) -> torch.Tensor:
        """Load into `live`, and return it. Raises `Unusable`, having bound nothing, if it does not fit."""
        key, identity = self.node(tree).key, self._load.locator.identity(live)
        if identity not in self._filled:
            self._planned(self._fill, tree, live)
        if (first := self._filled.setdefault(identity, key)) != key:
            raise Unusable(f"saved apart from {first!r}, but this model ties the two")
        return live

    def dense_like(self, live: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """An ordinary tensor with the shape, device and sharding of a composite one."""
        if not self._load.locator.is_dtensor(live):
            return torch.empty(live.shape, dtype=dtype, device=live.device)
        return torch_private.dtensor_around(live, self.dense_like(torch_private.local_tensor(live), dtype))

    def _planned(self, plan: Callable[[Tree, Any], Any], tree: Tree, tensor: torch.Tensor | None) -> Any:
        if tensor is not None:
            self._load.classes.learn(tensor)
        outer, self._steps, parts = self._steps, [], dict(self._parts)
        try:
            with torch.inference_mode(False), torch.no_grad():
                result = plan(tree, tensor)
            for step in self._steps:
                step()
            return result
        except Unusable:
            self._parts = parts
            raise
        finally:
            self._steps = outer

    def _later(self, action: Callable[..., object], *arguments: Any) -> None:
        self._steps.append(partial(self._load.after_reading.append, partial(action, *arguments)))

    def _bind(self, key: str, tensor: torch.Tensor) -> None:
        self._steps.append(partial(self._load.bind, key, self._load.locator.locate(tensor, Sharing.COMPARED)))

    def node(self, tree: Tree) -> Node:
        match tree:
            case {"tensor": str(key)}:
                dtype, shape = self._load.spec(key)
                return Node(key, str(dtype).removeprefix("torch."), shape, "", {}, None)
        try:
            node = msgspec.convert(tree["composite"], Node)
        except (msgspec.ValidationError, LookupError, TypeError) as error:
            raise _malformed(error) from None
        node.parts = dict(node.parts)
        match node.form, node.details:
            case ("subclass", [str(), list(), _]) | ("shards", None):
                fits = True
            case "quantized", [_, _, None | int()]:
                fits = list(node.parts) == ["integers"]
            case _:
                fits = tuple(node.parts) == SPARSE_PARTS.get(node.form)
        if not fits or node.dtype not in TORCH_DTYPES:
            raise _malformed("an unknown form or dtype")
        return node

    def _new(self, tree: Tree, like: torch.Tensor | None) -> Any:
        node = self.node(tree)
        if like is not None and self._load.locator.is_dtensor(like) and node.shape == like.shape:
            node, cut = self._own_shard(node, like)
            local = self._build(node, torch_private.local_tensor(like).device, like if cut else None)
            return torch_private.dtensor_around(like, local)
        if node.form != SHARDS:
            return self._build(
                node, torch.device("cpu") if like is None or like.is_meta else like.device, None
            )
        if not self._load.classes.optional:
            raise Unusable(_OTHER_LAYOUT)
        prefix = f"{SHARD_NOTE}{node.key}@"
        names = [note.removeprefix(prefix) for note in self._load.saved.notes if note.startswith(prefix)]
        return {
            name: self._build(self._shard(node, name), torch.device("cpu"), None) for name in sorted(names)
        }

    def _own_shard(self, node: Node, like: torch.Tensor) -> tuple[Node, bool]:
        """What to build this rank's shard from, and whether that is a whole which is still to be cut."""
        if node.form == SHARDS:
            return self._shard(node, composites.shard_name(self._load.locator, like)), False
        if node.form:
            shapes = [None if part.form else part.shape for part in map(self.node, dict(node.parts).values())]
            has_context = node.form == SUBCLASS and not composites.is_empty(self._context(node))
            if not composites.follows_cuts(node.form, node.details, shapes, node.shape, has_context):
                if torch_private.local_tensor(like).shape == node.shape:
                    return node, False
                raise Unusable(
                    f"was saved as one whole {_described(node)}, which cannot be cut into shards. "
                    "Load it before sharding the model"
                )
        return node, True

    def _shard(self, node: Node, name: str) -> Node:
        if (text := self._load.saved.notes.get(f"{SHARD_NOTE}{node.key}@{name}")) is None:
            raise Unusable(_OTHER_LAYOUT)
        try:
            shard = self.node(msgspec.json.decode(text))
        except (msgspec.DecodeError, RecursionError) as error:
            raise _malformed(error) from None
        if shard.form == SHARDS:
            raise _malformed("a shard has shards")
        return shard

    def _build(self, node: Node, device: torch.device, cut: torch.Tensor | None) -> Any:
        """With `cut`, a DTensor, it is only the shard that this one has."""
        if not node.form:
            return self._dense(node, device, cut)
        if node.form == QUANTIZED:
            return self._quantized(node, device)
        if node.form == SHARDS or self._depth == _DEEPEST:
            raise _malformed("its parts are nested in a way that no save gives")
        self._depth += 1
        try:
            parts = {
                name: self._build(self.node(part), device, cut) for name, part in dict(node.parts).items()
            }
        finally:
            self._depth -= 1
        if node.form != SUBCLASS:
            sparse = _sparse(node, parts, False)
            self._later(_sparse, node, parts, True)  # an index out of range would reach any memory
            return sparse
        if (cls := self._load.classes.find(node.details[0], _is_subclass)) is None:
            return parts.get(composites.weight_part(node.form, node.details) or "", parts)
        return self._subclass(cls, node, parts, None if cut is None else torch_private.local_tensor(cut))

    def _dense(self, node: Node, device: torch.device, cut: torch.Tensor | None) -> torch.Tensor:
        if node.key not in self._parts:
            cut = cut if cut is not None and cut.shape == node.shape else None
            shape = node.shape if cut is None else torch_private.local_tensor(cut).shape
            tensor = torch.empty(shape, dtype=TORCH_DTYPES[node.dtype], device=device)
            if cut is None and (strides := self._load.strides(node.key)):
                tensor = tensor.new_empty_strided(shape, strides)
            self._parts[node.key] = tensor
            self._bind(node.key, tensor if cut is None else torch_private.dtensor_like(cut, tensor))
        return self._parts[node.key]

    def _quantized(self, node: Node, device: torch.device) -> torch.Tensor:
        part = self.node(dict(node.parts)["integers"])
        try:
            tensor = torch_private.empty_quantized(
                part.shape, TORCH_DTYPES[node.dtype], device, *self._load.decode(node.details)
            )
            self._bind(part.key, composites.integers_of(tensor))
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise _malformed(error) from None
        if part.form:
            raise _malformed("a quantized tensor's integers are not dense")
        return tensor

    def _context(self, node: Node) -> Any:
        return self._load.decode(node.details[2])

    def _subclass(
        self,
        cls: Any,
        node: Node,
        parts: dict[str, Any],
        like: torch.Tensor | None,
        live: torch.Tensor | None = None,
    ) -> Any:
        shape, strides = (node.shape, node.details[1]) if like is None else (like.shape, like.stride())
        build = partial(_unflatten, cls, parts, self._context(node), torch.Size(shape), tuple(strides))
        try:
            tensor = build()
        except Exception as error:
            if self._load.classes.optional:
                return parts
            raise StateMismatchError(
                f"{name_of(cls)} cannot be built from what was saved for {node.key!r:.200} ({error!r:.200}). "
                "Use the version of that class that saved it."
            ) from error
        # Its constructor may work something out from the parts, which have yet to be read.
        target = tensor if live is None else live
        self._later(lambda: vars(target).update(vars(build())))
        return target

    def _fill(self, tree: Tree, live: torch.Tensor) -> None:
        node, cut = self.node(tree), None
        if node.shape != live.shape:
            raise Unusable(f"saved {node.shape}, expected {tuple(live.shape)}")
        if self._load.locator.is_dtensor(live):
            node, is_cut = self._own_shard(node, live)
            live, cut = torch_private.local_tensor(live), live if is_cut else None
        elif node.form == SHARDS:
            raise Unusable(_OTHER_LAYOUT)
        self._fill_local(node, live, cut)

    def _fill_local(self, node: Node, live: torch.Tensor, cut: torch.Tensor | None) -> None:
        if live.is_meta:
            raise Unusable(
                "is on the meta device and has no memory. Call to_empty(device=...) on its module first"
            )
        own = composites.take_apart(live) if self._load.locator.is_composite(live) else None
        form = own.form if own else ""
        if own and form == node.form == SUBCLASS and self._is_a(node, type(live)):
            self._fill_subclass(node, live, own, cut)
        elif weight := composites.weight_part(node.form, node.details):
            self._fill_local(self.node(dict(node.parts).get(weight)), live, cut)
        elif own and (weight := composites.weight_part(form, own.details)):
            self._fill_local(node, own.parts[weight], cut)
            self._later(
                vars(live).update, dict.fromkeys(own.parts.keys() - {weight})
            )  # derived from the old one
        elif not (form or node.form):
            sliced = cut is not None and cut.shape == node.shape
            self._bind(node.key, torch_private.dtensor_like(cut, live) if sliced else live)
        elif form == node.form != SUBCLASS or (form, node.form) == (SUBCLASS, ""):
            # A subclass's own `copy_` decides what becomes of a dense tensor, as in `load_state_dict`.
            self._later(_copy, live, self._build(node, live.device, cut), node.key)
        else:
            expected = name_of(type(live)) if form == SUBCLASS else f"{form or 'dense'} tensor"
            raise Unusable(f"saved a {_described(node)}, expected a {expected}")

    def _is_a(self, node: Node, cls: type) -> bool:
        """It may have been moved or renamed since."""
        return node.details[0].rpartition(".")[2] == cls.__name__ or (
            (cls, node.details[0]) in torch.serialization.get_safe_globals()
        )

    def _fill_subclass(
        self, node: Node, live: torch.Tensor, own: composites.Composite, cut: torch.Tensor | None
    ) -> None:
        """Its parts are filled where they are, since wrappers hold views of them. All else is as saved."""
        weight = composites.weight_part(node.form, node.details)
        if TORCH_DTYPES[node.dtype] != live.dtype and not weight:
            raise Unusable(f"saved a {_described(node)} of dtype {node.dtype}, expected {live.dtype}")
        parts = {}
        for name, tree in dict(node.parts).items():
            part, old = self.node(tree), own.parts.get(name)
            shape = live.shape if cut is not None and part.shape == cut.shape else part.shape
            if old is None:
                parts[name] = self._build(part, live.device, cut)
            elif old.shape == shape and (name == weight or old.dtype == TORCH_DTYPES[part.dtype]):
                self._fill_local(part, parts.setdefault(name, old), cut)
            else:
                raise Unusable(
                    f"its {name!r:.50} was saved as {part.dtype} {tuple(shape)}, and is "
                    f"{old.dtype} {tuple(old.shape)}: it is quantized or packed in another way"
                )
        self._subclass(type(live), node, parts, live, live)


def _unflatten(cls: Any, parts: dict[str, Any], *arguments: Any) -> Any:
    tensor = cls.__tensor_unflatten__(dict(parts), *arguments)
    for name, part in parts.items():
        if getattr(tensor, name, part) is not part:  # it has copied the part, or dropped an optional one
            setattr(tensor, name, part)
    return tensor


def _copy(live: torch.Tensor, saved: torch.Tensor, key: str) -> None:
    try:
        with torch.no_grad():
            if live.layout not in (torch.strided, torch.sparse_coo):
                live.resize_as_sparse_(saved)
            live.copy_(saved)
    except Exception as error:
        raise StateMismatchError(
            f"{key!r:.200} is a {type(live).__name__} that cannot take the saved tensor ({error!r:.200}). "
            "Load the checkpoint before quantizing or converting the model."
        ) from error


def _sparse(node: Node, parts: dict[str, Any], check: bool) -> torch.Tensor:
    """Unchecked, it shares the memory of its parts and does not look at it."""
    *indices, values = parts.values()
    try:
        if node.form == "sparse_coo":
            coalesced = node.details is True
            if indices[0].dtype != torch.int64:
                raise TypeError("the indices are not int64")
            return torch.sparse_coo_tensor(
                indices[0],
                values,
                node.shape,
                device=values.device,
                is_coalesced=coalesced,
                check_invariants=check,
            )
        layout = getattr(torch, node.form)
        return torch.sparse_compressed_tensor(
            indices[0],
            indices[1],
            values,
            node.shape,
            layout=layout,
            device=values.device,
            check_invariants=check,
        )
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise _malformed(error) from None


def _is_subclass(cls: type) -> bool:
    return issubclass(cls, torch.Tensor) and hasattr(cls, "__tensor_unflatten__")


def _described(node: Node) -> str:
    return f"{node.details[0]!r:.200}" if node.form == SUBCLASS else f"{node.form or 'dense'} tensor"


def _malformed(reason: object) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"a saved sparse, quantized or subclassed tensor is malformed: {reason!r:.200}"
    )
