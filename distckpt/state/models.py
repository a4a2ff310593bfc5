"""A state's modules with their wrappers taken off: whose tensors are whose, and under which names."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import get_process_group_ranks
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from distckpt.errors import UnsupportedValueError
from distckpt.format.index import Dims, Sharing
from distckpt.format.memory import unusable
from distckpt.format.snapshot import Shards
from distckpt.state import torch_private
from distckpt.state.fsdp1 import member_shards, run_of
from distckpt.state.owners import fsdp1_owners, fsdp2_owners
from distckpt.state.shards import Locator
from distckpt.state.torch_private import FlatMember, FlatUnit, imported

_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
"""Their weights have two dimensions or more."""

_NO_WHOLE_PARAMETERS = (
    "Under FSDP1 no rank has a whole parameter to give it. Have the state dict hold the parameters as they "
    "are, or use fully_shard."
)


class Flattened(NamedTuple):
    unit: FlatUnit
    member: FlatMember


class ModuleTree:
    """One walk over a module tree. Tensors are known by `id`, and the tree keeps them alive."""

    def __init__(self, module: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = {}
        """By the prefix of their keys, wrappers left out."""
        self.parameters: dict[str, torch.Tensor] = {}
        """Each under its first name. A meta tensor stands in for one that FSDP1 has flattened."""
        self.flattened: dict[int, Flattened] = {}
        """What each stand-in stands for."""
        self.replicated: dict[int, int] = {}
        """The parameters that DDP keeps equal, each with the lowest rank of its group."""
        self.buffers: dict[int, nn.Module] = {}
        self.hollow: dict[str, nn.Module] = {}
        """The layers whose weight has been emptied or flattened, by its key."""
        self.ddp: list[DistributedDataParallel] = []
        self.fsdp1: list[nn.Module] = []
        self._seen: set[int] = set()
        self._stand_ins: dict[nn.Module, dict[str, torch.Tensor]] = {}
        self._by_identity: dict[Hashable, torch.Tensor] = {}
        self._changes: list[tuple[nn.Module, dict[str, Any], dict[str, Any]]] = []
        self._wrapped_child: dict[type, str | None] = {}
        self._fsdp2 = imported("torch.distributed.fsdp", "FSDPModule")
        self._under_fsdp = False
        self.root = self._visit(module, "")

    def unwrapped(self) -> AbstractContextManager[None]:
        """For a moment, `root` is the plain model, so that it and its hooks see the plain keys."""
        return torch_private.substituted(self._changes)

    def state_dict(self) -> dict[str, Any]:
        method = self.root.state_dict
        try:
            with self.unwrapped():
                if accepts(method, "keep_vars"):
                    with suppress(RuntimeError):  # torchmetrics, for one, can copy only detached tensors
                        return method(keep_vars=True)
                return self._with_own_tensors(method())
        except RuntimeError as error:
            if not self.flattened:
                raise
            raise UnsupportedValueError(
                f"the state_dict() of a {type(self.root).__name__}, or a hook of it, failed with {error!r}. "
                f"It may need the parameters' values. {_NO_WHOLE_PARAMETERS}"
            ) from error

    def _with_own_tensors(self, state: dict[str, Any]) -> dict[str, Any]:
        """Put the parameters and buffers, which are known by `id`, in the places of their detached views."""
        identity = Locator().identity
        own = {identity(each): each for each in (*self.parameters.values(), *self.root.buffers())}
        for key, value in list(state.items()):
            if isinstance(value, torch.Tensor) and identity(value) in own:
                state[key] = own[identity(value)]
        return state

    def is_all_in(self, state: Mapping[str, Any]) -> bool:
        """Whether a state dict plainly has every parameter, at its full size."""
        return not self.hollow and self._seen <= set(map(id, state.values()))

    def locate(self, tensor: torch.Tensor, locator: Locator) -> Shards:
        """The shards of a tensor in the state dict."""
        if self.flattened and tensor.is_meta and id(tensor) not in self._seen:
            tensor = self._stand_in_behind(tensor, locator)
        if flattened := self.flattened.get(id(tensor)):
            unit, member = flattened
            return member_shards(member, run_of(member, unit.shard), unit.lowest_rank)
        if (group := self.replicated.get(id(tensor))) is not None:
            return locator.locate(tensor, Sharing.WRAPPED, group)
        return locator.locate(tensor, Sharing.BUFFER if id(tensor) in self.buffers else Sharing.COMPARED)

    def _stand_in_behind(self, tensor: torch.Tensor, locator: Locator) -> torch.Tensor:
        """A `detach()` of a stand-in is as good as it. Anything else made of one has no values."""
        if not self._by_identity:
            self._by_identity = {locator.identity(each): each for each in self.parameters.values()}
        if (found := self._by_identity.get(locator.identity(tensor))) is None and id(
            tensor
        ) not in self.buffers:
            raise unusable("is computed from a parameter, by state_dict() or a hook.", _NO_WHOLE_PARAMETERS)
        return tensor if found is None else found

    def _enter_fsdp(self, module: nn.Module, prefix: str) -> nn.Module:
        """The walk may begin below the wrappers that hold the module's parameters."""
        if not isinstance(module, (self._fsdp2, imported(*torch_private.FSDP1))):
            for owner in fsdp2_owners(module):
                owner.reshard()
            for owner in fsdp1_owners(module):
                self._note_wrapper(owner)
        self._under_fsdp = True
        plain = self._visit(module, prefix)
        self._under_fsdp = False
        return plain

    def _visit(self, module: nn.Module, prefix: str) -> nn.Module:
        if not self._under_fsdp and torch_private.is_under_fsdp(module):
            return self._enter_fsdp(module, prefix)
        if isinstance(module, self._fsdp2):
            module.reshard()  # a forward with no backward leaves gathered copies in the shards' places
        kind = type(module)
        if kind not in self._wrapped_child:
            self._wrapped_child[kind] = torch_private.wrapped_child(kind)
        children = torch_private.children(module)
        if (name := self._wrapped_child[kind]) and (inner := children.get(name)) is not None:
            self._note_wrapper(module)
            return self._visit(inner, prefix)

        self.modules[prefix] = module
        parameters = own = torch_private.own_parameters(module)
        if self._stand_ins and (module in self._stand_ins or "_flat_param" in own):
            parameters = own | self._stand_ins.get(module, {})
            parameters.pop("_flat_param", None)
        for name, parameter in parameters.items():
            if parameter is not None and id(parameter) not in self._seen:
                self._seen.add(id(parameter))
                self.parameters[prefix + name] = parameter
        if isinstance(module, _LAYERS) and _is_hollow(module, parameters.get("weight")):
            self.hollow[prefix + "weight"] = module
        for buffer in torch_private.own_buffers(module).values():
            if buffer is not None:
                self.buffers[id(buffer)] = module
        plain = {
            name: None if child is None else self._visit(child, f"{prefix}{name}.")
            for name, child in children.items()
        }
        if parameters is not own or plain != children:
            self._changes.append((module, plain, parameters))
        return module

    def _note_wrapper(self, wrapper: nn.Module) -> None:
        if isinstance(wrapper, DistributedDataParallel):
            self.ddp.append(wrapper)
            lowest = min(get_process_group_ranks(wrapper.process_group))
            self.replicated.update(dict.fromkeys(map(id, torch_private.ddp_parameters(wrapper)), lowest))
        elif isinstance(wrapper, imported(*torch_private.FSDP1)) and wrapper not in self.fsdp1:
            self.fsdp1.append(wrapper)
            if (unit := torch_private.flat_unit(wrapper)) is not None:
                self._note_unit(unit)

    def _note_unit(self, unit: FlatUnit) -> None:
        for member in unit.members:
            stand_in = nn.Parameter(
                torch.empty(member.shape, dtype=unit.shard.dtype, device="meta"),
                (unit.parameter if member.original is None else member.original).requires_grad,
            )
            self.flattened[id(stand_in)] = Flattened(unit, member)
            for home, name in member.homes:
                self._stand_ins.setdefault(home, {})[name] = stand_in


def _is_hollow(layer: nn.Module, weight: torch.Tensor | None) -> bool:
    """A subclass may pack its weight into one dimension, but not into nothing."""
    if weight is None or is_lazy(weight) or weight.ndim > 1:
        return False
    if isinstance(layer, nn.Linear) and weight.numel() == layer.in_features * layer.out_features:
        return False
    return type(layer) in _LAYERS or not weight.numel()


def accepts(method: Callable[..., Any], keyword: str) -> bool:
    """Users override `state_dict` and `load_state_dict` without all of their arguments."""
    options = inspect.signature(method).parameters.values()
    return any(option.name == keyword or option.kind is option.VAR_KEYWORD for option in options)


class Part(NamedTuple):
    """A named parameter inside a tensor that an optimizer holds. Only FSDP1 puts several in one."""

    name: str
    member: FlatMember | None = None
    """Given under FSDP1, with its position in the optimizer's tensor."""
    group: int | None = None
    """The lowest of the ranks that DDP or FSDP1 spreads it over."""
    elements: int = 0
    """Under FSDP1, the length of the optimizer's tensor on this rank."""


class Models:
    """Looks at the modules only when it is first asked."""

    def __init__(
        self, modules: Mapping[str, nn.Module] = {}, walk: Callable[[nn.Module], ModuleTree] = ModuleTree
    ) -> None:
        self.modules = modules
        """By item name."""
        self._walk, self._trees = walk, dict[int, ModuleTree]()
        self.items: Sequence[Any] = ()
        """Every object in the state, modules or not."""
        self.regrouped: dict[int, list[int | None] | None] = {}
        """By the `id` of an optimizer's groups, if a load moves them: the saved group that each follows."""
        self.locator = Locator()
        """Shared, since an optimizer's tensors are laid out as its model's are."""

    def tree(self, module: nn.Module) -> ModuleTree:
        """A module is walked once, for all the adapters of a call."""
        if id(module) not in self._trees:
            self._trees[id(module)] = self._walk(module)
        return self._trees[id(module)]

    def settle(self) -> None:
        """Walk every module now. That frees FSDP2's gathered parameters, of which an item may hold views."""
        for module in self.modules.values():
            self.tree(module)

    def hold(self, identity: Hashable) -> bool:
        """Whether a tensor, given by its `Locator.identity`, is a parameter or buffer of any module."""
        return identity in self._identities

    def parts(self, parameters: Sequence[torch.Tensor]) -> dict[int, list[Part]]:
        """By `id`, the parts of those parameters that modules hold. Names from several modules say which."""
        wanted = set(map(id, parameters))
        found = [
            (name, {key: parts for key, parts in _parts(self.tree(module)).items() if key in wanted})
            for name, module in self.modules.items()
        ]
        everything = {key for _, held in found for key in held}
        for _, held in found:
            if len(held) == len(everything):
                return held
        return {
            key: [part._replace(name=f"{item}.{part.name}") for part in parts]
            for item, held in reversed(found)
            for key, parts in held.items()
        }

    def parameter_like(self, key: str, shape: Dims) -> torch.Tensor | None:
        """A parameter of this shape: the one that `key` ends in the name of, or else the first."""
        fitting = self._by_shape.get(shape, {})
        words = key.split(".")
        names = (".".join(words[start:]) for start in range(len(words)))
        name = next((name for name in names if name in fitting), next(iter(fitting), None))
        return None if name is None else fitting[name]

    @cached_property
    def device(self) -> torch.device:
        """Where the models compute, or this process would."""
        for module in self.modules.values():
            for parameter in module.parameters():
                if not (parameter.is_cpu or parameter.is_meta):
                    return parameter.device
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    @cached_property
    def _by_shape(self) -> dict[Dims, dict[str, torch.Tensor]]:
        """DTensors come first."""
        is_dtensor = self.locator.is_dtensor
        named = [pair for module in self.modules.values() for pair in self.tree(module).parameters.items()]
        by_shape: dict[Dims, dict[str, torch.Tensor]] = {}
        for name, parameter in sorted(named, key=lambda pair: not is_dtensor(pair[1])):
            if not (is_lazy(parameter) or parameter.is_meta):
                by_shape.setdefault(tuple(parameter.shape), {}).setdefault(name, parameter)
        return by_shape

    @cached_property
    def _identities(self) -> set[Hashable]:
        identity = self.locator.identity
        return {
            identity(tensor)
            for module in self.modules.values()
            for tensor in (*self.tree(module).parameters.values(), *module.buffers())
        }


def _parts(tree: ModuleTree) -> dict[int, list[Part]]:
    parts: dict[int, list[Part]] = {}
    members: dict[int, int] = {}
    for name, parameter in tree.parameters.items():
        if (flattened := tree.flattened.get(id(parameter))) is None:
            parts[id(parameter)] = [Part(name, None, tree.replicated.get(id(parameter)))]
            continue
        unit, member = flattened
        if member.original is None:
            part = Part(name, member, unit.lowest_rank, len(unit.shard))
            parts.setdefault(id(unit.parameter), []).append(part)
            members[id(unit.parameter)] = len(unit.members)
        else:
            part = Part(name, member._replace(position=0), unit.lowest_rank, member.length)
            parts[id(member.original)] = [part]
    # A flat parameter that reaches beyond the module is not the module's: its state would be saved in part.
    return {key: own for key, own in parts.items() if len(own) >= members.get(key, 0)}
