"""What is wrong with a single file: an archive of `torch.save`, a safetensors file, or an index of shards."""

import enum
import io
import math
import pickle
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple

import msgspec
import safetensors.torch

from distckpt.errors import CorruptCheckpointError, UnsupportedValueError
from distckpt.format.datafile import DTYPES, RESERVED_NAME
from distckpt.format.foreign.pickles import Outline, legacy_size, load_torch, tensors_in
from distckpt.format.foreign.source import CHUNK, Findings, Problem, Source
from distckpt.format.manifest import LARGEST_MANIFEST, Count
from distckpt.format.reporting import counted, some

SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})\.(safetensors|bin)")

CUT_SHORT = (
    "The usual cause is a disk that filled up, or a job that was killed, while it was being written or "
    "copied. The rest cannot be recovered: copy it again, or use an earlier checkpoint."
)
ALTERED = "It was changed or damaged after it was written. Copy it again, or use an earlier checkpoint."
NO_CHECKSUMS = (
    "Safetensors files have no checksums: their layout was checked, but a changed value cannot show."
)
ONE_RANK = (
    "It holds one rank's shards of distributed tensors, which only a process group of that size can load."
)

_LARGEST_HEADER = 100_000_000
_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_WEIGHTS_NAME = re.compile(r".*\.(pt|pth|bin|ckpt|safetensors|(pt|pth)\.tar)", re.IGNORECASE | re.DOTALL)
_ITEMSIZES = {dtype.safetensors: dtype.itemsize for dtype in DTYPES.values()}


class Form(enum.Enum):
    ARCHIVE = "torch.save file"
    LEGACY = "torch.save file in the old format"
    SAFETENSORS = "safetensors file"
    INDEX = "index of shards"
    UNREADABLE = "weights file"
    """Named like one of the others."""


class _Stored(msgspec.Struct):
    dtype: str
    shape: list[Count]
    data_offsets: tuple[int, int]


class Header(NamedTuple):
    size: int
    tensors: dict[str, _Stored]
    metadata: dict[str, Any]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def form_of(source: Source, path: str) -> Form | None:
    """By its content, since people name these files anything."""
    if path.endswith(".index.json"):
        return Form.INDEX
    head = source.head(path, 512)
    if head.startswith(b"PK\x03\x04") and (b"/data.pkl" in head or _WEIGHTS_NAME.fullmatch(path)):
        return Form.ARCHIVE
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]:
        return Form.LEGACY
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _LARGEST_HEADER:
        return Form.SAFETENSORS
    return Form.UNREADABLE if _WEIGHTS_NAME.fullmatch(path) else None


def check_file(source: Source, path: str, *, deep: bool, allow_pickle: bool = False) -> Findings:
    """With `deep`, it reads every byte that has a checksum; else only what describes the file."""
    form = form_of(source, path)
    if form is Form.INDEX:
        return _check_index(source, path, deep)
    if form is Form.SAFETENSORS:
        return _check_safetensors(source, path)[0]
    if form is Form.ARCHIVE:
        with source.file(path) as file:
            return check_archive(file, source.url(path), source.meter.advance if deep else None)
    if form is Form.LEGACY:
        return _check_legacy(source, path, allow_pickle) if deep else Findings()
    head = source.head(path, 64)
    if len(head) < 9:
        return source.problem(path, f"The file {'is only a few bytes' if head else 'is empty'}. {CUT_SHORT}")
    if head.startswith(b"version https://git-lfs"):
        return source.problem(path, "This is a Git LFS pointer in place of the file. Run `git lfs pull`.")
    return source.problem(
        path,
        "It begins like neither a torch.save file nor a safetensors file. "
        "Either something else wrote it, or its start was overwritten.",
    )


def read_file(source: Source, path: str, allow_pickle: bool) -> Any:
    """What a checked file holds. Its tensors are mapped (see `Source.in_time`), unless its format is old."""
    form, url = form_of(source, path), source.url(path)
    if form is Form.INDEX:
        listed = shards_listed(source, path)
        shards = {shard: read_file(source, shard, allow_pickle) for shard in set(listed.values())}
        if absent := [key for key, shard in listed.items() if key not in shards[shard]]:
            raise CorruptCheckpointError(f"{url} lists {some(absent)}, which its shards lack.")
        return {key: shards[shard][key] for key, shard in listed.items()}
    local = source.local(path)
    if form is Form.SAFETENSORS:
        try:
            return source.in_time(path, lambda: safetensors.torch.load_file(local))
        except safetensors.SafetensorError as error:
            raise CorruptCheckpointError(f"{url} is malformed: {str(error)!r:.300}") from error
    if form is Form.ARCHIVE and not local.endswith(".safetensors"):  # torch.load would go by that name
        return source.in_time(path, lambda: load_torch(local, url, allow_pickle, mmap=True))
    with source.file(path) as file:
        return load_torch(file, url, allow_pickle)


def shards_listed(source: Source, path: str) -> dict[str, str]:
    """For each tensor in an index, the path of its shard."""
    index = msgspec.json.decode(source.head(path, LARGEST_MANIFEST), type=_Index)
    folder = posixpath.dirname(path)
    return {key: posixpath.normpath(posixpath.join(folder, name)) for key, name in index.weight_map.items()}


def check_archive(file: IO[bytes], url: str, advance: Callable[[int], None] | None) -> Findings:
    """With `advance`, it also compares the archive's CRCs, which `torch.load` never does."""

    def problem(explanation: str) -> Findings:
        return Findings([Problem(url, explanation)])

    size = file.seek(0, io.SEEK_END)
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return problem(
            f"The archive is cut short: it stops after {size} bytes, before its table of contents "
            f'(torch.load says "failed finding central directory"). {CUT_SHORT}'
        )
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        return problem("It is a zip archive, but not one that torch.save wrote.")
    findings = Findings()
    has_crcs = members["data.pkl"].CRC != 0
    if not has_crcs:
        findings.notes.append("It was saved with CRCs turned off, so a changed value cannot show.")
    unwritten = {name for name, each in members.items() if has_crcs and each.file_size and not each.CRC}
    for each in archive.infolist():
        if not each.CRC:
            del each.CRC  # zipfile then compares nothing
    try:
        outline = Outline(archive.read(members["data.pkl"]))
        tensors = list(tensors_in(outline.load()))
    except Exception as error:
        return problem(f"Its list of contents cannot be read ({str(error)!r:.100}). {ALTERED}")
    if any(name.endswith((".DTensor", ".ShardedTensor")) for name in outline.names):
        findings.notes.append(ONE_RANK)
        findings.one_rank = True
    held = members.keys() - unwritten
    hollow = [each.key for each in tensors if f"data/{each.record}" not in held]
    shapes = {each.key: each.shape for each in tensors}
    # DeepSpeed's own per-rank files have placeholders by design, and the values in the optimizer's files.
    if not url.endswith("_model_states.pt") and (explanation := _without_storage(hollow, shapes)):
        return problem(explanation)
    for name, member in members.items() if advance else ():
        try:
            with archive.open(member) as content:
                while advance and (chunk := content.read(CHUNK)):
                    advance(len(chunk))
        except (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError, ValueError, zlib.error):
            keys = [each.key for each in tensors if f"data/{each.record}" == name and each.key] or [name]
            return problem(
                f"The bytes of {some(keys)} do not match the archive's CRC, which torch.load does not check. "
                + ALTERED
            )
    return findings


def cut_short(size: int, needed: int, lost: list[str]) -> str:
    return f"The file is cut short: it has {size} of {needed} bytes, and lacks {some(lost)}. {CUT_SHORT}"


def _without_storage(hollow: list[str], shapes: Mapping[str, Sequence[int]]) -> str | None:
    # ZeRO-3 leaves a tensor of no elements in the place of each weight that it has partitioned.
    hollow = hollow + [key for key, shape in shapes.items() if key.endswith("weight") and list(shape) == [0]]
    if not hollow:
        return None
    return (
        f"Tensors were saved without their storage, so their values are not in the file: {some(hollow)} "
        f"({len(hollow)} of {len(shapes)}). This happens when a model is saved while FSDP or DeepSpeed "
        "ZeRO-3 has its parameters sharded or freed, or while it is on the meta device (torch.load may say "
        '"Trying to resize storage that is not resizable"). They cannot be recovered from this file. '
        "Save with distckpt.save_file or a CheckpointManager, called on every rank."
    )


def _check_legacy(source: Source, path: str, allow_pickle: bool) -> Findings:
    # The newest torch loads this format only by running its pickle, so the length is checked without it.
    with source.file(path) as file:
        try:
            whole = legacy_size(file) <= file.seek(0, io.SEEK_END)
        except (EOFError, pickle.UnpicklingError):
            whole = False
        except (AttributeError, LookupError, MemoryError, OverflowError, TypeError, ValueError):
            whole = True  # not a pickle that an outline can follow; loading it will tell
    if not whole:
        return source.problem(path, f"It is cut short or damaged. {CUT_SHORT}")
    try:
        read_file(source, path, allow_pickle)
    except UnsupportedValueError as error:
        return Findings(notes=[f"It was not checked, as the old format has to be loaded for that: {error}"])
    except CorruptCheckpointError as error:
        return source.problem(path, f"It is cut short or damaged ({error.__cause__!r:.200}). {CUT_SHORT}")
    return Findings(notes=["torch's old format has no checksums: it loads, but a changed value cannot show."])


def safetensors_header(source: Source, path: str) -> Header:
    """Raises what msgspec does, unless the file has been checked."""
    size = _header_size(source, path)
    raw = msgspec.json.decode(source.head(path, size)[8:], type=dict[str, msgspec.Raw])
    metadata = msgspec.json.decode(raw.pop(RESERVED_NAME, b"null"), type=dict[str, Any] | None)
    return Header(size, {key: msgspec.json.decode(raw[key], type=_Stored) for key in raw}, metadata or {})


def _header_size(source: Source, path: str) -> int:
    return 8 + int.from_bytes(source.head(path, 8), "little")


def _check_safetensors(source: Source, path: str) -> tuple[Findings, set[str]]:
    """Also gives the names of its tensors."""
    size = source.sizes[path]
    source.meter.advance(size)  # the header is all there is to check
    if size < _header_size(source, path):
        return source.problem(path, f"The file is cut short, inside its header. {CUT_SHORT}"), set()
    try:
        start, table, _ = safetensors_header(source, path)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        return source.problem(path, f"Its header is malformed ({str(error)!r:.100}). {ALTERED}"), set()
    explanation = _layout_fault(table, start, size) or _without_storage(
        [], {key: each.shape for key, each in table.items()}
    )
    return source.problem(path, explanation) if explanation else Findings(notes=[NO_CHECKSUMS]), set(table)


def _layout_fault(table: dict[str, _Stored], start: int, size: int) -> str | None:
    if not table:
        return (
            "It holds no tensors at all. This happens when the state dict was empty on the rank that saved "
            "it, as under FSDP or DeepSpeed ZeRO-3 when the weights were not gathered."
        )
    end = 0
    for key, each in sorted(table.items(), key=lambda pair: pair[1].data_offsets):
        first, last = each.data_offsets
        itemsize = _ITEMSIZES.get(each.dtype)
        if first != end or (itemsize and last - first != itemsize * math.prod(each.shape)):
            return f"Its header gives {some([key])} a place that does not fit its shape. {ALTERED}"
        end = last
    if size < start + end:
        lost = [key for key, each in table.items() if start + each.data_offsets[1] > size]
        return cut_short(size, start + end, lost)
    return (
        f"It goes on for {size - start - end} bytes after its last tensor. {ALTERED}"
        if size > start + end
        else None
    )


def _check_index(source: Source, path: str, deep: bool) -> Findings:
    try:
        listed = shards_listed(source, path)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        return source.problem(path, f"The index is cut short or malformed ({str(error)!r:.100}). {ALTERED}")
    if not listed:
        return source.problem(path, "The index lists no tensors.")
    findings = Findings()
    shards: dict[str, list[str]] = {}
    for key, shard in listed.items():
        shards.setdefault(shard, []).append(key)
    for shard, keys in sorted(shards.items()):
        if shard not in source.sizes or shard.endswith(".json"):
            findings.add(
                source.problem(
                    path,
                    f"The shard {some([shard])} is missing: the index lists it, with "
                    f"{counted(len(keys), 'tensor')} ({some(keys)}), and it is not in the folder. The save, "
                    "copy or download stopped early, or another node wrote it to its own disk. "
                    "Fetch that file, or use an earlier checkpoint.",
                )
            )
        elif form_of(source, shard) is Form.SAFETENSORS:
            found, names = _check_safetensors(source, shard)
            if not found.problems and (absent := [key for key in keys if key not in names]):
                found = source.problem(
                    shard,
                    f"The index places {some(absent)} here, in vain. The files are from different saves.",
                )
            findings.add(found)
        else:
            findings.add(check_file(source, shard, deep=deep))
    return findings
