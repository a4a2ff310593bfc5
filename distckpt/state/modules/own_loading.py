"""Loading a model in which some module has saving or loading code of its own.

Such code may rename, convert, resize or drop what it is given, and may look at the values that it is about to
replace. So the keys that it can see are read into new tensors, and it decides which of them fit.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from distckpt.errors import StateMismatchError
from distckpt.format.index import Sharing, Tree
from distckpt.format.memory import Unusable, copy_into, region
from distckpt.format.snapshot import Piece
from distckpt.state import torch_private
from distckpt.state.adapter import Verdict
from distckpt.state.models import Models, ModuleTree, accepts
from distckpt.state.modules import quantized
from distckpt.state.shards import on_xla
from distckpt.state.targets import LoadTargets, tensor_key
from distckpt.state.values.reuse import TensorReuse


class OwnLoading:
    """One load through `load_state_dict`. `live` is the model's state dict, and `loaded` what it will get."""

    def __init__(
        self, name: str, tree: ModuleTree, models: Models, load: LoadTargets, live: Mapping[str, Any]
    ) -> None:
        self._name, self._tree, self._load, self._live = name, tree, load, live
        self._new = TensorReuse(load, models, None)
        self.loaded: dict[str, Any] = OrderedDict()
        self.verdict = Verdict()
        self._scopes = {
            prefix
            for prefix, module in tree.modules.items()
            if torch_private.has_loading_code(module, module is tree.root)
        }
        self._quantized = quantized.layers(tree.modules)
        self._scopes.update(f"{prefix}weight." for prefix in self._quantized)
        self._absent: list[str] = []
        self._resized: list[str] = []
        self._computed: list[str] = []
        self._reported: tuple[list[str], list[str]] | None = None

    def decides(self, key: str) -> bool:
        """Whether some module's loading code gets to see this key."""
        return any(key[: at + 1] in self._scopes for at in range(-1, len(key)) if at < 0 or key[at] == ".")

    def needs_copy(self, key: str, live: torch.Tensor) -> bool:
        """Whether reading into the live tensor could give another result than `load_state_dict` does."""
        if self.is_computed(live):
            return True
        return self.decides(key) and not on_xla(live)  # a copy would lose its SPMD sharding

    def is_computed(self, live: torch.Tensor) -> bool:
        """Whether an entry of the state dict is neither a parameter nor a buffer."""
        return self._load.locator.identity(live) not in self._registered

    def copy(self, key: str, live: torch.Tensor, source: str) -> torch.Tensor:
        """A new tensor to read `source` into: as it was saved, and sharded as the live one is."""
        load = self._load
        dtype, shape = load.spec(source)
        if self.is_computed(live):
            self._computed.append(key)
        if shape != live.shape:
            self._resized.append(key)
        elif load.locator.is_dtensor(live):
            tensor = torch.empty_like(live.detach(), dtype=dtype)
            load.bind(source, load.locator.locate(tensor, Sharing.COMPARED))
            return tensor
        # Code may keep what it is given for a buffer. Parameters could fill the device a second time.
        return load.fresh(source, "cpu" if isinstance(live, nn.Parameter) or live.is_meta else live.device)

    def value(self, tree: Tree) -> Any:
        """A saved entry that has no like in the live state dict."""
        return self._load.decode(tree, self._new)

    def defer(self, fields: Mapping[str, Tree]) -> None:
        """Leave it to the loading code whether the keys that only one side has are a mismatch."""
        load = self._load
        self._absent = [key for key in load.missing if self.decides(key)]
        load.missing = [key for key in load.missing if not self.decides(key)]
        for key in filter(self.decides, load.unclaimed):
            source = tensor_key(fields[key])
            self.loaded[key] = self.value(fields[key]) if source is None else self._new(source)
            self.verdict.offered[key] = partial(self._withdraw, key, source)

    def apply(self) -> None:
        tree, loaded = self._tree, self.loaded
        differing = [*self._absent, *(key for key in self.verdict.offered if key in loaded), *self._resized]
        vars(loaded)["_metadata"] = self._metadata(differing)
        lenient = accepts(tree.root.load_state_dict, "strict")
        with tree.unwrapped(), self._flat_parameters_in_memory(), self._watching(lenient):
            given = OrderedDict(loaded)  # the model's code may change it
            vars(given).update(vars(loaded))
            try:
                result = tree.root.load_state_dict(given, **({"strict": False} if lenient else {}))
            except Exception as error:
                if not (differing or isinstance(error, RuntimeError)):
                    raise
                keys = f" It differs from the checkpoint in {', '.join(differing):.500}." if differing else ""
                raise StateMismatchError(
                    f"state[{self._name!r}] refused its saved state and is partly loaded: "
                    f"{type(error).__name__}: {error}.{keys}"
                ) from error
        if hasattr(result, "missing_keys") and lenient:
            self._judge(result.missing_keys, result.unexpected_keys)
        elif self._reported is not None:
            self._judge(*self._reported)
        elif lenient:
            # It was told to overlook such keys, and has not said whether it did.
            self.verdict.missing += self._absent
            self.verdict.unexpected += [key for key in self.verdict.offered if key in loaded]

    @cached_property
    def _registered(self) -> set[Any]:
        tree = self._tree
        buffers = (each for module in tree.modules.values() for each in module.buffers(recurse=False))
        return set(map(self._load.locator.identity, (*tree.parameters.values(), *buffers)))

    def _metadata(self, differing: list[str]) -> dict[str, Any] | None:
        """Each module's version as it was saved. With no record, it is today's unless the keys differ."""
        if (live := getattr(self._live, "_metadata", None)) is None:
            return None
        metadata, notes = {name: dict(own) for name, own in live.items()}, self._load.saved.notes
        for prefix in self._scopes & self._tree.modules.keys():
            own, current = (
                metadata.get(prefix[:-1], {}),
                torch_private.version_note(type(self._tree.modules[prefix])),
            )
            saved = next((notes.get(key, "") for key in current), "")
            if not (saved.isdecimal() and len(saved) < 10):
                if any(key.startswith(prefix) for key in differing):
                    own.clear()
            elif saved not in current.values():
                own["version"] = int(saved)
        return metadata

    def _withdraw(self, key: str, source: str | None) -> None:
        value, targets = self.loaded.pop(key), self._load.targets
        if source is not None:
            targets[source][:] = [piece for piece in targets[source] if piece.data is not value]

    def _pieces(self, tensor: torch.Tensor) -> list[Piece]:
        return list(self._tree.locate(tensor, self._load.locator).pieces)

    def _fill(self, pieces: list[Piece], given: torch.Tensor) -> None:
        """Copy this rank's part of a tensor that is whole, or is sharded as the pieces are."""
        spread = self._load.locator.is_spread(given)
        own = dict(self._pieces(given)) if spread else {}
        with torch.no_grad():
            for offsets, data in pieces:
                copy_into(data, own[offsets] if spread else region(given, offsets, tuple(data.shape)))

    @contextmanager
    def _flat_parameters_in_memory(self) -> Iterator[None]:
        """Meta tensors stand in for FSDP1's parameters, and would swallow what is written to them."""
        swapped = []
        for key, stand_in in self._tree.parameters.items():
            if id(stand_in) in self._tree.flattened and self.decides(key):
                pieces, whole = self._pieces(stand_in), torch.zeros_like(stand_in, device="cpu")
                for offsets, data in pieces:
                    copy_into(region(whole, offsets, tuple(data.shape)), data)
                other = nn.Parameter(whole, stand_in.requires_grad)
                torch.utils.swap_tensors(stand_in, other)
                swapped.append((stand_in, pieces))
        yield
        for stand_in, pieces in swapped:
            self._fill(pieces, stand_in.detach())

    @contextmanager
    def _watching(self, lenient: bool) -> Iterator[None]:
        """Hooks that come after all of the model's own, and so see what those have made of the state."""
        with ExitStack() as hooks:
            for prefix, layer in self._quantized.items():
                if f"{prefix}weight" in self.loaded:
                    hooks.enter_context(layer.register_load_state_dict_pre_hook(quantized.load_scales))
            governed = {id(each): each for at, each in self._tree.modules.items() if self.decides(at)}
            for module in governed.values():
                hooks.enter_context(torch_private.before_copying(module, self._before_copying))
            after = partial(self._after_loading, lenient)
            hooks.enter_context(torch_private.after_loading(self._tree.root, after))
            yield

    def _before_copying(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Take over where torch would raise: at another shape, and at a whole tensor for a sharded one."""
        is_spread = self._load.locator.is_spread
        own = (*torch_private.own_parameters(module).items(), *torch_private.own_buffers(module).items())
        for name, live in own:
            given = state.get(key := prefix + name)
            if live is None or is_lazy(live) or given is live or not isinstance(given, torch.Tensor):
                continue
            if given.shape != live.shape and (given.shape, live.shape) != ((1,), ()):
                self.verdict.mismatched[key] = f"saved {tuple(given.shape)}, expected {tuple(live.shape)}"
            elif live.is_meta or (is_spread(live) and not is_spread(given)):
                try:
                    self._fill(self._pieces(live), given)
                except Unusable as problem:
                    self.verdict.mismatched[key] = str(problem)
            else:
                continue
            state[key] = live

    def _after_loading(self, lenient: bool, _: nn.Module, keys: Any) -> None:
        missing, unexpected = self._reported or ([], [])
        self._reported = missing + keys.missing_keys, unexpected + keys.unexpected_keys
        if not lenient:  # torch would raise, and it is for the caller's `strict` to say whether to
            keys.missing_keys.clear()
            keys.unexpected_keys.clear()

    def _judge(self, missing: list[str], unexpected: list[str]) -> None:
        live, loaded, verdict = self._live, self.loaded, self.verdict
        absent = set(self._absent)
        verdict.missing += [
            key for key in missing if key in absent or (key in live and key in loaded and self.decides(key))
        ]
        if not set(missing) <= live.keys():
            # The model asks for names that its state dict does not use, and we cannot tell which is which.
            names = {*self._tree.parameters, *(name for name, _ in self._tree.root.named_buffers())}
            verdict.missing += [key for key in self._absent if key not in names and key not in missing]
        verdict.unexpected += [key for key in unexpected if key not in live]
        self._check_ignored([key for key in unexpected if key in self._computed])

    def _check_ignored(self, keys: list[str]) -> None:
        """These are entries that the model saves and does not load. They may be its memory, or copies."""
        for key in keys:
            if key not in self._resized:
                self._fill(self._pieces(self._live[key]), self.loaded[key])
        now = self._tree.state_dict() if keys else {}
        for key in keys:
            if not self._holds(now.get(key), self.loaded[key]):
                self.verdict.mismatched[key] = (
                    "the module saves it, but has no code to load it; give it a load_state_dict pre-hook"
                )

    def _holds(self, live: Any, saved: torch.Tensor) -> bool:
        if not isinstance(live, torch.Tensor) or live.shape != saved.shape:
            return False
        with suppress(Unusable):
            pieces = self._pieces(live)
            expected = [Piece(offsets, torch.empty_like(data)) for offsets, data in pieces]
            self._fill(expected, saved)
            pairs = zip(pieces, expected, strict=True)
            return all(torch.equal(_bits(one.data), _bits(other.data)) for one, other in pairs)
        return False


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().flatten().contiguous().view(torch.uint8)
