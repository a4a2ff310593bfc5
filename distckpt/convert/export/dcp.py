"""A stock DCP checkpoint. DCP's planner names and describes its entries, and they are streamed to storage.

DCP's own writer keeps each file's tensors in memory, and takes no storage of ours.
"""

import pickle
import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import _StorageInfo  # named in every .metadata file
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta

from distckpt.convert.export.archive import Archive
from distckpt.convert.export.files import File, Output, in_shards
from distckpt.convert.export.source import Feed, size_of
from distckpt.errors import UnsupportedValueError

_FILES = r"\.metadata|__\d+_\d+(-[0-9a-f]{8})?\.distcp"


def dcp(state: dict[str, Any], feed: Feed, existing: Sequence[str]) -> Output:
    planner = DefaultSavePlanner()
    try:
        planner.set_up_planner(state, is_coordinator=True)
    except ValueError as error:
        raise UnsupportedValueError(
            f"DCP joins keys with dots, and two then clash ({error}). Choose other items with --item."
        ) from error
    (plan,), metadata = planner.create_global_plan([planner.create_local_plan()])
    # Tied tensors are written once, and each of their names points there.
    entries: dict[int, tuple[Archive, list[MetadataIndex]]] = {}
    for item in plan.items:
        value = planner.state_dict[item.index.fqn]
        if id(value) not in entries:
            entries[id(value)] = Archive(value, feed), []
        entries[id(value)][1].append(item.index)
    feed.expect([stand_in for archive, _ in entries.values() for stand_in in archive.stand_ins])
    metadata.storage_data, metadata.storage_meta, metadata.version = {}, StorageMeta(), "1.0.0"

    def content(name: str, shard: list[tuple[Archive, list[MetadataIndex]]]) -> Iterator[bytes | memoryview]:
        end = 0
        for archive, indexes in shard:
            start = end
            for buffer in archive.content():
                end += len(buffer)
                yield buffer
            metadata.storage_data.update(dict.fromkeys(indexes, _StorageInfo(name, start, end - start)))

    shards = in_shards(list(entries.values()), lambda entry: sum(map(size_of, entry[0].stand_ins)))
    # An earlier export's files must last until its .metadata is replaced.
    suffix = f"-{secrets.token_hex(4)}" if any(name.endswith(".distcp") for name in existing) else ""
    names = [f"__0_{number}{suffix}.distcp" for number in range(len(shards))]
    files = [File(name, partial(content, name, shard)) for name, shard in zip(names, shards, strict=True)]
    return Output([*files, File(".metadata", lambda: [pickle.dumps(metadata)])], _FILES)
