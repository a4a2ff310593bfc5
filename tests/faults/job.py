"""A tiny state in which every value, on every rank, tells which save it came from."""

import functools
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from distckpt import CheckpointManager
from distckpt.run.catalog import Condition, examine
from distckpt.run.history import survey
from distckpt.storage import open_directory

FORMATS = ("full", "sharded")


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


@functools.cache
def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def _parameter(trained):
    local = torch.zeros(2, 3)
    if dist.is_initialized():
        local = DTensor.from_local(local, _mesh(), [Shard(0)], run_check=False)
    return torch.nn.Parameter(local, requires_grad=trained)


class Model(torch.nn.Module):
    """Sharded over the ranks, if there are any. A fresh one is of version 0."""

    def __init__(self):
        super().__init__()
        self.weight, self.frozen = _parameter(True), _parameter(False)

    def become(self, version):
        for tensor, values in zip(self._shards(), _values(version), strict=True):
            tensor.copy_(values)
        random.seed(f"{version} {rank()}")

    def version(self):
        """Which version this is. It fails on any mixture, the RNG's state included."""
        version = int(self._shards()[0][0, 0]) // 1000
        assert all(map(torch.equal, self._shards(), _values(version))), f"a mixture: {self._shards()}"
        assert not version or random.getstate() == random.Random(f"{version} {rank()}").getstate()
        return version

    def _shards(self):
        with torch.no_grad():
            return [(p.to_local() if isinstance(p, DTensor) else p).detach() for p in self.parameters()]


def _values(version):
    own = (torch.arange(1.0, 7).view(2, 3) + 10 * rank()) * bool(version)
    return own + 1000 * version, own


class Job(CheckpointManager):
    """A manager with a fresh model."""

    def __init__(self, root, **options):
        self.model = Model()
        super().__init__(root, {"model": self.model}, **options)

    def commit(self, step, version=None):
        self.model.become(version or step)
        self.save(step)
        return self.wait()

    def resumed(self):
        """The step and the version that `resume` gives."""
        return self.resume(), self.model.version()


def fill(root, steps, **options):
    with Job(root, **options) as job:
        for step in steps:
            job.commit(step)


def resumed(root, **options):
    with Job(root, **options) as job:
        return job.resumed()


def files_in(directory):
    """Every file below a directory, with its content."""
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in sorted(Path(directory).rglob("*"))
        if path.is_file()
    }


def leftovers(root, kept):
    """What a root holds beyond the committed checkpoint directories in `kept`."""
    extra = set(os.listdir(root))
    for name in (os.path.basename(checkpoint.path) for checkpoint in kept):
        entry = examine(open_directory(root, None), name)
        assert entry.condition is Condition.COMMITTED, entry.problem
        listed = {"manifest.json", *(file.path for file in entry.manifest.files)}
        extra |= {f"{name}/{path}" for path in files_in(Path(root, name)).keys() - listed}
        extra.remove(name)
    return sorted(extra)


def damaged_in(root):
    return [entry.problem for entry in survey(open_directory(root, None)).damaged]
