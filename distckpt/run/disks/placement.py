"""Which ranks share a disk, and which disks a file's copies go to."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec

from distckpt.errors import CheckpointPathError, name_ranks
from distckpt.format.manifest import join
from distckpt.run.transfers import FileSet, Shares

Holders = dict[str, list[int]]
"""For each of a checkpoint's files, the disks that have it."""


class Sighting(NamedTuple):
    """What a rank sees in its root, once every rank has left a probe in its own."""

    lowest_rank: int
    probes: int
    host: str


class Transfer(msgspec.Struct, frozen=True, array_like=True):
    """Files for one rank to fetch to its own disk."""

    files: FileSet
    holders: Holders


@dataclass(frozen=True)
class Placement:
    disks: list[list[int]]
    """The ranks of each disk. They form a ring, which starts with rank 0's."""
    hosts: list[str]
    copies: int
    """No more than there are disks."""

    @classmethod
    def of(cls, sightings: Sequence[Sighting], copies: int) -> Placement:
        groups = defaultdict(list)
        for rank, each in enumerate(sightings):
            groups[each.lowest_rank].append(rank)
        for lowest, ranks in groups.items():
            if ranks[0] != lowest or any(sightings[rank].probes != len(ranks) for rank in ranks):
                raise CheckpointPathError(
                    f"{name_ranks({lowest, *ranks})} see only some of each other's files, as on a shared "
                    "file system that lags. disk_copies is for a root on each node's own disk: use such a "
                    "path, or leave the option out."
                )
        # Two disks of one host are lost together, so they should not be neighbours.
        earlier: Counter[str] = Counter()
        order = {}
        for lowest in groups:
            order[lowest] = earlier[host := sightings[lowest].host], lowest
            earlier[host] += 1
        ring = sorted(groups, key=order.__getitem__)
        hosts = [sightings[lowest].host for lowest in ring]
        return cls([groups[lowest] for lowest in ring], hosts, min(copies, len(ring)))

    @cached_property
    def disk_of(self) -> dict[int, int]:
        return {rank: disk for disk, ranks in enumerate(self.disks) for rank in ranks}

    def partner(self, disk: int, rank: int) -> int:
        """The rank on `disk` that deals with `rank`, so that a node's ranks share the work."""
        return self.disks[disk][rank % len(self.disks[disk])]

    def servers(self, directory: str, holders: Holders, rank: int, turn: int = 0) -> dict[str, int]:
        """By path, who gives `rank` each file that its own disk lacks. Another `turn` asks another disk."""
        own = self.disk_of[rank]
        return {
            join(directory, path): self.partner(disks[(own + turn) % len(disks)], rank)
            for path, disks in holders.items()
            if disks and own not in disks
        }

    def transfers(
        self, shares: Shares, holders: Holders, damaged: Mapping[str, Collection[int]] | None = None
    ) -> dict[int, Transfer]:
        """By rank, what gives each file its copies. A `damaged` copy is replaced where it lies."""
        load: Counter[int] = Counter()
        for files in shares.by_writer.values():
            for file in files:
                load.update(dict.fromkeys(holders[file.path], file.size))
        wanted: dict[int, list[str]] = defaultdict(list)
        for writer, files in shares.by_writer.items():
            chosen: dict[tuple[int, ...], list[int]] = {}  # a rank's files stay together
            for file in files:
                bad = list((damaged or {}).get(file.path, ()))
                if (have := (*holders[file.path], *bad)) not in chosen:
                    chosen[have] = self._further_disks(have, None if damaged is None else load)
                for disk in (*bad, *chosen[have]):
                    wanted[self.partner(disk, writer)].append(file.path)
                    load[disk] += file.size
        selected = {rank: shares.select(paths) for rank, paths in wanted.items()}
        return {
            rank: Transfer(files, {file.path: holders[file.path] for file in files.listed})
            for rank, files in selected.items()
        }

    def _further_disks(self, have: Sequence[int], load: Counter[int] | None) -> list[int]:
        """The next in the ring; or, to make up for a loss, those that hold the least."""
        count, lacking = len(self.disks), self.copies - len(have)
        if lacking <= 0:
            return []
        ring = [(have[0] + step) % count for step in range(1, self.copies if load is None else count)]
        hosts = {self.hosts[disk] for disk in have}
        if load is not None:
            ring.sort(key=lambda disk: (self.hosts[disk] in hosts, load[disk]))
        return [disk for disk in ring if disk not in have][:lacking]
