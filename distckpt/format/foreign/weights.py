"""Another tool's weights as one saved module. Of a safetensors file, only the wanted ranges are read."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from distckpt.errors import CheckpointPathError, CorruptCheckpointError, UnsupportedValueError
from distckpt.format.datafile import DTYPES
from distckpt.format.foreign.contents import is_module, split, without_wrappers
from distckpt.format.foreign.files import (
    Form,
    check_file,
    form_of,
    read_file,
    safetensors_header,
    shards_listed,
)
from distckpt.format.foreign.source import Findings, Source
from distckpt.format.memory import SLAB, Stretch, bytes_of, copy_into, is_flat, region, runs, whole_runs
from distckpt.format.reporting import some
from distckpt.format.snapshot import ItemSnapshot, SavedItem, Targets, TensorSpec
from distckpt.process.threads import in_parallel

_DTYPE_NAMES = {dtype.safetensors: name for name, dtype in DTYPES.items()}


class _Stored(NamedTuple):
    path: str
    position: int
    spec: TensorSpec


class _Read(NamedTuple):
    start: int
    end: int
    dtype: torch.dtype
    run: Stretch
    target: torch.Tensor


class WeightsReader:
    """`path` is a file of weights, or an index of such files.

    The ranks share out the checking of torch's archives, of which each maps only what it needs.
    """

    def __init__(self, source: Source, path: str, rank: int, world_size: int, allow_pickle: bool) -> None:
        self._source, self._path, self._allow_pickle = source, path, allow_pickle
        self.done = 0
        """About how many bytes it has read, for a progress line."""
        _require_sound(check_file(source, path, deep=False), source.url(path))
        listed = shards_listed(source, path) if form_of(source, path) is Form.INDEX else None
        self.files = [path] if listed is None else sorted(set(listed.values()))
        for each in self.files[rank::world_size]:
            if form_of(source, each) is Form.ARCHIVE:
                _require_sound(check_file(source, each, deep=True), source.url(each))
        held = {each: self._contents(each, is_shard=listed is not None) for each in self.files}
        if listed is not None and (absent := [key for key in listed if key not in held[listed[key]]]):
            raise CorruptCheckpointError(f"{source.url(path)} lists {some(absent)}, which its shards lack.")
        state = held[path] if listed is None else {key: held[each][key] for key, each in listed.items()}
        self._state = dict(zip(without_wrappers(list(state))[0], state.values(), strict=True))
        self._tensors: dict[str, _Stored | torch.Tensor] = {}

    def saved(self, flatten: Callable[[Mapping[str, Any]], ItemSnapshot]) -> SavedItem:
        """`flatten` gets what torch has loaded, which may be more than dense tensors."""
        stored = {key: each for key, each in self._state.items() if isinstance(each, _Stored)}
        mapped = {key: each for key, each in self._state.items() if key not in stored}
        loaded = self._source.in_time(self._path, lambda: flatten(mapped))
        self._tensors = {key: each.pieces[0].data for key, each in loaded.tensors.items()}
        self._tensors.update(stored)
        fields = {key: each.tree for key, each in loaded.fields.items()} | {k: {"tensor": k} for k in stored}
        specs = {key: TensorSpec(each.dtype, each.shape) for key, each in loaded.tensors.items()}
        specs |= {key: each.spec for key, each in stored.items()}
        return SavedItem(loaded.kind, fields, specs, loaded.notes, 0, 1)

    def fill(self, targets: Mapping[str, Targets]) -> None:
        by_file: dict[str, list[_Read]] = defaultdict(list)
        with torch.inference_mode():  # which may write to parameters
            for key, pieces in (pair for item in targets.values() for pair in item.items()):
                for offsets, data in pieces:
                    if isinstance(stored := self._tensors[key], torch.Tensor):
                        self._copy_mapped(region(stored, offsets, tuple(data.shape)), data)
                        continue
                    dtype, shape = stored.spec
                    for run in runs(shape, offsets, tuple(data.shape), dtype.itemsize):
                        start = stored.position + run.first * dtype.itemsize
                        end = start + math.prod(run.shape) * dtype.itemsize
                        by_file[stored.path].append(_Read(start, end, dtype, run, data))
        size = sum(read.end - read.start for reads in by_file.values() for read in reads)
        in_parallel(self._read_file, list(by_file.items()), self._source.storage.threads_for(size))

    def _copy_mapped(self, mapped: torch.Tensor, target: torch.Tensor) -> None:
        """By way of a slab, so that a page which arrives after the deadline cannot reach the target."""
        for run in whole_runs(tuple(mapped.shape), mapped.itemsize, SLAB):
            slab = self._source.in_time(self._path, mapped[run.target].clone)
            copy_into(target[run.target], slab)
            self._source.meter.advance(slab.nbytes)
            self.done += slab.nbytes

    def _read_file(self, work: tuple[str, list[_Read]], check: Callable[[], None]) -> None:
        path, reads = work[0], sorted(work[1], key=lambda read: read.start)
        spans = [(read.start, read.end) for read in reads]
        with self._source.open(path, spans) as file, torch.inference_mode():
            for start, end, dtype, run, data in reads:
                check()
                self.done += end - start
                target = data[run.target]
                if run.wanted is None and target.dtype == dtype and is_flat(target):
                    file.read_into(start, bytes_of(target))
                    continue
                slab = torch.empty(run.shape, dtype=dtype, device="cpu")
                file.read_into(start, bytes_of(slab))
                copy_into(target, slab if run.wanted is None else slab[run.wanted])

    def _contents(self, path: str, is_shard: bool) -> Mapping[str, Any]:
        url = self._source.url(path)
        if form_of(self._source, path) is not Form.SAFETENSORS:
            saved = read_file(self._source, path, self._allow_pickle)
            return saved if is_shard and is_module(saved) else _model_in(saved, url)
        header = safetensors_header(self._source, path)
        if "DCP_SHARDING_INFO" in header.metadata:
            raise CheckpointPathError(f"{url} is one file of a checkpoint. Pass the checkpoint's directory.")
        if unknown := [key for key, each in header.tensors.items() if each.dtype not in _DTYPE_NAMES]:
            raise UnsupportedValueError(f"{url} holds {some(unknown)} in a dtype that distckpt cannot read.")
        return {
            key: _Stored(
                path,
                header.size + each.data_offsets[0],
                TensorSpec(getattr(torch, _DTYPE_NAMES[each.dtype]), tuple(each.shape)),
            )
            for key, each in header.tensors.items()
        }


def _require_sound(findings: Findings, url: str) -> None:
    if findings.problems:
        raise CorruptCheckpointError("\n".join([*map(str, findings.problems), "Nothing was changed."]))
    if findings.one_rank:
        raise UnsupportedValueError(
            f"{url} holds one rank's shards of distributed tensors. Save the model with distckpt.save_file."
        )


def _model_in(saved: Any, url: str) -> Mapping[str, Any]:
    models = {each.item: each.value for each in split(saved, url) if is_module(each.value)}
    if "model" not in models:
        found = f"several state dicts ({some(models)}), and none named 'model'" if models else "no state dict"
        raise CheckpointPathError(
            f"{url} holds {found}. Bring it into a root with `distckpt import`, and load its items by name."
        )
    model: Mapping[str, Any] = models["model"]
    return model
