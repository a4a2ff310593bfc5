"""Directories that stock `torch.distributed.checkpoint` wrote.

Its own reader unpickles `.metadata` and all non-tensor values with no restriction, so it is not used.
"""

import io
import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from distckpt.errors import CorruptCheckpointError, UnsupportedValueError
from distckpt.format.datafile import DTYPES
from distckpt.format.foreign.files import ALTERED, check_archive, cut_short
from distckpt.format.foreign.pickles import Inert, Outline, load_torch, needs_pickle
from distckpt.format.foreign.source import Findings, Source
from distckpt.format.index import Dims
from distckpt.format.manifest import LARGEST_DOCUMENT
from distckpt.format.memory import host_bytes
from distckpt.format.reporting import counted, some

METADATA = ".metadata"

_EXPECTED = re.compile(
    r"torch\.(distributed\.checkpoint\.[\w.]+|serialization\._get_layout|\w+)|pathlib\.[\w.]+"
)
_ALIGNMENT = 64
_RESAVE = "Load it with DCP in the training script, and save it with a CheckpointManager."


class Record(NamedTuple):
    """A stretch of a data file that `torch.save` wrote: one chunk of a tensor, or any other value."""

    file: str
    start: int
    end: int
    offsets: Dims = ()
    sizes: Dims = ()


@dataclass
class Entry:
    path: tuple[str | int, ...]
    """Its place in the nested state dict."""
    records: list[Record] = field(default_factory=list)
    dtype: str | None = None
    """None unless it is a tensor."""
    shape: Dims = ()


def is_dcp(names: list[str]) -> bool:
    return METADATA in names or any(name.endswith(".distcp") for name in names)


def check_dcp(source: Source, folder: str, *, deep: bool, allow_pickle: bool = False) -> Findings:
    metadata = posixpath.join(folder, METADATA)
    if metadata not in source.sizes:
        if posixpath.join(folder, "__0.metadata") in source.sizes:
            raise UnsupportedValueError(
                f"{source.url(folder)} was saved with use_collectives=False, and has no .metadata. {_RESAVE}"
            )
        return source.problem(
            folder,
            "It has data files and no .metadata, which DCP writes last and which alone describes them. "
            "Either the save never finished, or a copy left out the hidden file, as `cp DIR/*` does.",
        )
    try:
        entries = _entries(source, folder, allow_pickle)
    except CorruptCheckpointError:
        return source.problem(metadata, f"It is cut short or malformed. {ALTERED}")
    findings = Findings()
    if holed := [key for key, each in entries.items() if each.dtype and not _is_covered(each)]:
        findings.add(source.problem(metadata, f"Parts of {some(holed)} were saved by no rank."))
    files: dict[str, list[tuple[Record, str]]] = defaultdict(list)
    for key, entry in entries.items():
        for record in entry.records:
            files[record.file].append((record, key))
    for file, records in sorted(files.items()):
        findings.add(_check_data(source, metadata, file, sorted(records), deep))
    return findings


def read_dcp(source: Source, folder: str, allow_pickle: bool) -> dict[str, Any]:
    """The nested state dict of a checked directory, with every CRC compared on the way.

    Tensors are put together one at a time in a temporary file, and mapped from there.
    """
    entries = _entries(source, folder, allow_pickle)
    values: dict[str, Any] = {}
    places: dict[str, tuple[int, int]] = {}

    def load(key: str, record: Record) -> Any:
        (data,) = source.records(record.file, [(record.start, record.end)])
        if problem := _record_fault(source, record, key, data):
            raise CorruptCheckpointError(str(problem.problems[0]))
        return load_torch(io.BytesIO(data), f"{source.url(record.file)}, at {some([key])},", allow_pickle)

    def assembled() -> Iterator[bytes | memoryview]:
        position = 0
        for key, entry in entries.items():
            if entry.dtype is None:
                values[key] = load(key, entry.records[0])
                continue
            whole = torch.empty(entry.shape, dtype=getattr(torch, entry.dtype))
            for record in entry.records if whole.numel() else ():
                box = whole[
                    tuple(slice(at, at + n) for at, n in zip(record.offsets, record.sizes, strict=True))
                ]
                chunk = load(key, record)
                if not isinstance(chunk, torch.Tensor) or (chunk.dtype, chunk.shape) != (
                    box.dtype,
                    box.shape,
                ):
                    raise CorruptCheckpointError(
                        f"{source.url(record.file)} does not hold {some([key])} as .metadata describes it. "
                        "The files are from different saves."
                    )
                box.copy_(chunk.detach())
            places[key] = position, position + whole.nbytes
            yield host_bytes(whole)
            yield (padding := bytes(_ALIGNMENT - whole.nbytes % _ALIGNMENT))
            position += whole.nbytes + len(padding)

    path = source.spill(assembled())
    size = os.path.getsize(path)
    mapped = torch.from_file(path, shared=True, size=size, dtype=torch.uint8) if size else torch.empty(0)
    for key, (start, end) in places.items():
        values[key] = mapped[start:end].view(getattr(torch, str(entries[key].dtype))).view(entries[key].shape)
    try:
        return _nested({entry.path: values[key] for key, entry in entries.items()})
    except (TypeError, AttributeError) as error:
        raise CorruptCheckpointError(f"{source.url(folder)} has keys that contradict each other.") from error


def _entries(source: Source, folder: str, allow_pickle: bool) -> dict[str, Entry]:
    path = posixpath.join(folder, METADATA)
    outline = Outline(source.head(path, LARGEST_DOCUMENT))
    try:
        root = outline.load()
        # Nothing here would be run. Still, the user is about to trust this directory, and should know.
        if not allow_pickle and (odd := [name for name in outline.names if not _EXPECTED.fullmatch(name)]):
            raise needs_pickle(source.url(path), odd[0])
        return _described(root.state, folder, source.url(folder))
    except UnsupportedValueError:
        raise
    except Exception as error:
        raise CorruptCheckpointError(f"{source.url(path)} is malformed: {str(error)!r:.200}") from error


def _described(metadata: dict[str, Any], folder: str, url: str) -> dict[str, Entry]:
    def dims(size: Inert | None) -> Dims:
        numbers = () if size is None else tuple(map(int, size.args[0]))
        if any(number < 0 for number in numbers):
            raise ValueError("a size is negative")
        return numbers

    places = {}
    for index, info in metadata["storage_data"].items():
        if info.state.get("transform_descriptors"):
            raise UnsupportedValueError(
                f"{url} was written through {some(info.state['transform_descriptors'])}, which cannot be "
                f"undone here. {_RESAVE}"
            )
        start, length = int(info.state["offset"]), int(info.state["length"])
        if start < 0 or length <= 0:
            raise ValueError("a record has no place")
        file = posixpath.join(folder, info.state["relative_path"])
        places[index.state["fqn"], dims(index.state.get("offset"))] = file, start, start + length
    paths = metadata["planner_data"] if isinstance(metadata["planner_data"], dict) else {}
    entries, bare = {}, []
    for key, described in metadata["state_dict_metadata"].items():
        entry = entries[key] = Entry(tuple(paths.get(key) or (key,)))
        if described.name.endswith(".BytesStorageMetadata"):
            entry.records.append(Record(*places[key, ()]))
            continue
        entry.dtype = described.state["properties"].state[0].name.removeprefix("torch.")
        entry.shape = dims(described.state["size"])
        if entry.dtype not in DTYPES:
            raise UnsupportedValueError(
                f"{url} holds {some([key])} as {some([entry.dtype])}, an unknown dtype."
            )
        for chunk in described.state["chunks"]:
            offsets, sizes = dims(chunk.state["offsets"]), dims(chunk.state["sizes"])
            if any(at + n > whole for at, n, whole in zip(offsets, sizes, entry.shape, strict=True) if n):
                raise ValueError(f"a chunk of {key} lies outside it")
            if 0 not in sizes:
                entry.records.append(record := Record(*places[key, offsets], offsets, sizes))
                # An archive is longer than its tensor.
                bare.append(record.end - record.start == math.prod(sizes) * DTYPES[entry.dtype].itemsize)
    if bare and all(bare):
        raise UnsupportedValueError(f"{url} was written with serialization_format=SAFETENSORS. {_RESAVE}")
    return entries


def _is_covered(entry: Entry) -> bool:
    return sum(math.prod(record.sizes) for record in entry.records) >= math.prod(entry.shape)


def _check_data(
    source: Source, metadata: str, file: str, records: list[tuple[Record, str]], deep: bool
) -> Findings:
    if file not in source.sizes:
        keys = list(dict.fromkeys(key for _, key in records))
        return source.problem(
            metadata,
            f"The shard {some([file])} is missing: .metadata lists it, with parts of "
            f"{counted(len(keys), 'value')} ({some(keys)}), and it is not in the folder. Its rank probably "
            "wrote it to another node's disk, or a copy stopped early. Fetch that file, or use an earlier "
            "checkpoint.",
        )
    size = source.sizes[file]
    if lost := [key for record, key in records if record.end > size]:
        needed = max(record.end for record, _ in records)
        return source.problem(file, cut_short(size, needed, lost))
    if deep:
        spans = [(record.start, record.end) for record, _ in records]
        for data, (record, key) in zip(source.records(file, spans), records, strict=True):
            if problem := _record_fault(source, record, key, data):
                return problem
    return Findings()


def _record_fault(source: Source, record: Record, key: str, data: bytearray) -> Findings | None:
    if not check_archive(io.BytesIO(data), "", lambda _: None).problems:
        return None
    return source.problem(
        record.file, f"The bytes of {some([key])} are not as torch.save wrote them. {ALTERED}"
    )


def _nested(flat: dict[tuple[str | int, ...], Any]) -> dict[str, Any]:
    """In DCP's paths a number is a place in a list: the keys of dicts have all been made text."""
    root: dict[Any, Any] = {}
    branches = {id(root)}
    for path, value in flat.items():
        node = root
        for name in path[:-1]:
            node = node.setdefault(name, {})
            branches.add(id(node))
        node[path[-1]] = value

    def with_lists(node: Any) -> Any:
        if id(node) not in branches:
            return node
        children = {name: with_lists(child) for name, child in node.items()}
        if node is root or not all(isinstance(name, int) and name < 1 << 20 for name in children):
            return children
        # Only an empty dict leaves a gap.
        return [children.get(index, {}) for index in range(max(children) + 1)]

    return dict(with_lists(root))
