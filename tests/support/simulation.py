"""Many ranks as threads of one process, each with a manager of its own and a store in memory between them."""

import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import distckpt
from distckpt.api import manager
from distckpt.comm.group import Group
from distckpt.format.index import Sharing
from distckpt.format.snapshot import Field, ItemSnapshot, Piece, Shards
from distckpt.run.coordinator import Coordinator
from distckpt.saving.ownership import Ownership
from distckpt.state import registry
from distckpt.state.adapter import Adapter, Restore


def llama_70b(layers=8):
    """The names and rows of its parameters, for some of its 80 layers. A row has one element."""
    width, inner, shared, words = 8192, 28672, 1024, 128256
    layer = {"q": width, "k": shared, "v": shared, "o": width, "gate": inner, "up": inner, "down": width}
    layer |= {"attention_norm": width, "mlp_norm": width}
    rows = {f"layers.{at}.{name}.weight": count for at in range(layers) for name, count in layer.items()}
    rows = {"embedding.weight": words, **rows, "norm.weight": width, "head.weight": words}
    return {name: (count, 1) for name, count in rows.items()}


def rows_of(shape, rank, ranks):
    """A rank's rows, cut as FSDP2 cuts them. Each holds its own number."""
    count = -(-shape[0] // ranks)
    first, last = min(rank * count, shape[0]), min((rank + 1) * count, shape[0])
    numbers = torch.arange(first, last, dtype=torch.float32).view(-1, *[1] * (len(shape) - 1))
    return Piece((first, *[0] * (len(shape) - 1)), numbers.expand(-1, *shape[1:]))


class Sharded(Adapter):
    """An item of one rank's rows. A DTensor would need a process for each rank."""

    def __init__(self, shapes, pieces):
        self.shapes, self.pieces = shapes, pieces

    def capture(self):
        fields = {key: Field({"tensor": key}, Sharing.WRAPPED) for key in self.shapes}
        tensors = {
            key: Shards(torch.float32, shape, [self.pieces[shape]], Sharing.WRAPPED, spread=True)
            for key, shape in self.shapes.items()
        }
        return ItemSnapshot("module", fields, tensors)

    def prepare(self, saved):
        return Restore({key: [self.pieces[shape]] for key, shape in self.shapes.items()}, lambda: None)


def claim_sharded(patch):
    claim = lambda name, obj, context, models: obj if isinstance(obj, Sharded) else None  # noqa: E731
    patch.setattr(registry, "_KINDS", [claim, *registry._KINDS])


class Job:
    """One save of a model with AdamW. `seconds` has the CPU time of rank 0's planning and commit."""

    def __init__(self, root, shapes, ranks, moments=("exp_avg", "exp_avg_sq")):
        self.root, self.shapes, self.ranks, self.seconds = root, shapes, ranks, Counter()
        store, own = dist.HashStore(), threading.local()

        def rank_main(rank):
            own.rank = rank
            pieces = {shape: rows_of(shape, rank, ranks) for shape in set(shapes.values())}
            optimizer = {f"{key}.{moment}": shape for key, shape in shapes.items() for moment in moments}
            state = {"model": Sharded(shapes, pieces), "optimizer": Sharded(optimizer, pieces)}
            with distckpt.CheckpointManager(root, state, format="sharded") as each:
                return each.save(1)

        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(ranks) as threads:
            claim_sharded(patch)
            patch.setattr(manager, "find_group", lambda *_: Group(own.rank, ranks, store))
            self.time(patch, Ownership, "extended", "planning")
            self.time(patch, Ownership, "index", "planning")
            self.time(patch, Coordinator, "commit", "commit")
            self.checkpoint, *_ = threads.map(rank_main, range(ranks))

    def time(self, patch, owner, method, work):
        def timed(*args, real=getattr(owner, method), **options):  # noqa: B008
            start = time.thread_time()
            result = real(*args, **options)
            self.seconds[work] += time.thread_time() - start
            return result

        patch.setattr(owner, method, timed)

    def document_sizes(self):
        directory = Path(self.checkpoint.path)
        return {name: next(directory.glob(f"{name}*.json")).stat().st_size for name in ("manifest", "index")}

    def load_one_tensor(self, rank=1):
        """As a rank of a slightly smaller job. Returns the bytes that it needs and those that it reads."""
        key = next(key for key in self.shapes if key.startswith("layers.0."))
        shape = self.shapes[key]
        offsets, expected = rows_of(shape, rank, self.ranks - self.ranks // 42)
        piece, read, preadv = Piece(offsets, torch.zeros(expected.shape)), [], os.preadv

        def counting(descriptor, *arguments):
            count = preadv(descriptor, *arguments)
            read.append(count * os.readlink(f"/proc/self/fd/{descriptor}").endswith(".safetensors"))
            return count

        with pytest.MonkeyPatch.context() as patch:
            claim_sharded(patch)
            patch.setattr(os, "preadv", counting)
            distckpt.load(self.root, {"model": Sharded({key: shape}, {shape: piece})}, only="model")
        assert torch.equal(piece.data, expected)
        return expected.nbytes, sum(read)
