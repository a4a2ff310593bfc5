"""Checking every byte of one checkpoint, and finding all its damage rather than the first. Needs no torch."""

import math
from collections.abc import Callable
from typing import NamedTuple

from distckpt.errors import CorruptCheckpointError
from distckpt.format.datafile import BLOCK, DTYPES, DataFile
from distckpt.format.index import address
from distckpt.format.manifest import MANIFEST, index_name, join, part_name
from distckpt.format.stored import StoredCheckpoint
from distckpt.process.threads import in_parallel
from distckpt.run.catalog import Condition, Entry


class Problem(NamedTuple):
    file: str
    tensor: str | None
    message: str


def check(entry: Entry, advance: Callable[[int], None]) -> list[Problem]:
    """What is wrong with a committed or a damaged directory."""
    if entry.manifest is None:
        return [Problem(entry.storage.url(join(entry.name, MANIFEST)), None, entry.problem)]
    stored = entry.open()
    sizes = {path: file.size for path, file in entry.storage.walk(entry.name).items()}
    problems, files = _documents(stored, sizes)
    complete = not problems
    for found in in_parallel(
        lambda file, stop: _data(stored, file, sizes.get(file.path), advance, stop),
        files,
        entry.storage.parallel_files,
    ):
        problems += found
    covered = {file.path for file in files}
    for path, listed in stored.files.items():
        if listed.checksum is None and path not in covered:
            problems += _wrong_size(stored, path, sizes.get(path))
            if complete:
                problems.append(Problem(stored.url(path), None, f"{stored.url(path)} has no checksums."))
    if not problems and entry.condition is Condition.DAMAGED:
        return [Problem(entry.url, None, entry.problem)]
    return problems


def _documents(stored: StoredCheckpoint, sizes: dict[str, int]) -> tuple[list[Problem], list[DataFile]]:
    """The damage in the JSON files, and the data files that the sound ones describe."""
    problems, files = [], []
    save_id = stored.manifest.save_id
    for path, listed in stored.files.items():
        if listed.checksum is None:
            continue
        if wrong := _wrong_size(stored, path, sizes.get(path)):
            problems += wrong
            continue
        number = path.removeprefix("part-").partition("-")[0]
        try:
            if number.isdecimal() and path == part_name(int(number), save_id):
                files += stored.part(int(number)).files
            else:
                stored.document_bytes(path)
        except CorruptCheckpointError as error:
            problems.append(Problem(stored.url(path), None, str(error)))
    try:
        if not problems:
            _locate_all(stored)
    except CorruptCheckpointError as error:
        problems.append(Problem(stored.url(index_name(save_id)), None, str(error)))
    return problems, files


def _locate_all(stored: StoredCheckpoint) -> None:
    """Every piece that a load could ask for must be in some file."""
    index = stored.index
    for name, item in index.items.items():
        for key, copies in item.tensors.items():
            for copy in copies:
                layout = index.layouts[copy.layout]
                for box in layout.boxes if math.prod(layout.shape) else ():
                    stored.locate(address(name, key, copy.name), box, DTYPES[copy.dtype].itemsize)


def _wrong_size(stored: StoredCheckpoint, path: str, size: int | None) -> list[Problem]:
    url, expected = stored.url(path), stored.files[path].size
    if size == expected:
        return []
    return [
        Problem(
            url, None, f"{url} is missing." if size is None else f"{url} has {size} bytes, not {expected}."
        )
    ]


def _data(
    stored: StoredCheckpoint,
    file: DataFile,
    size: int | None,
    advance: Callable[[int], None],
    stop: Callable[[], None],
) -> list[Problem]:
    url = stored.url(file.path)
    if problems := _wrong_size(stored, file.path, size):
        advance(file.size)
        if lost := [extent.name for extent, at in file.positions() if at + extent.size > (size or 0)]:
            others = f" and {len(lost) - 1} after it" if len(lost) > 1 else ""
            return [Problem(url, lost[0], f"{problems[0].message} Lost: tensor {lost[0]!r}{others}.")]
        return problems
    scratch = memoryview(bytearray(BLOCK))
    try:
        with stored.open(file, [(0, file.size)], stop) as verified:
            advance(file.header_size)
            for extent, position in file.positions():
                try:
                    for start in range(0, extent.size, BLOCK):
                        verified.read_into(extent, position, start, block := scratch[: extent.size - start])
                        advance(len(block))
                except CorruptCheckpointError as error:
                    problems.append(Problem(url, extent.name, str(error)))
    except CorruptCheckpointError as error:
        problems.append(Problem(url, None, str(error)))
    return problems
