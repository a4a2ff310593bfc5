import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from distckpt import CheckpointManager
from distckpt.format.manifest import checksum
from distckpt.run.commit import Draft
from distckpt.storage import open_directory

REPOSITORY = Path(__file__).parents[2]


def at(root, step):
    return Path(root) / f"step-{step:08d}"


def steps_in(root):
    return sorted(int(name[5:13]) for name in os.listdir(root) if name.startswith("step-"))


def save(root, state, step=1, metrics=None, **options):
    with CheckpointManager(root, state, **options) as manager:
        manager.save(step, metrics)
    return root


def run_of(root, losses, *, back_to=None, **options):
    """Saves a step for each key of `losses`, after loading `back_to` or the newest."""
    weights = {"w": torch.zeros(300)}
    with CheckpointManager(root, {"model": weights}, **options) as manager:
        manager.resume() if back_to is None else manager.load(back_to)
        for step, loss in losses.items():
            weights["w"].fill_(step)
            manager.save(step, {"loss": loss})
    return root


def data_file(checkpoint, item="model"):
    return sorted((checkpoint / item).glob("*.safetensors"))[-1]


def flip(file, position=-1):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


def flip_tensor(file, name):
    data = file.read_bytes()
    length = int.from_bytes(data[:8], "little")
    flip(file, 8 + length + json.loads(data[8 : 8 + length])[name]["data_offsets"][0])


def make_newer(checkpoint):
    file = checkpoint / "manifest.json"
    rest = file.read_bytes().partition(b",")[2].replace(b'"format_version": 1', b'"format_version": 3')
    file.write_bytes(b'{\n  "checksum": "%s",%s' % (checksum(rest).encode(), rest))


def begin_save(root, step, *, sequence=99, silent_for=0):
    """A directory as a writer leaves it halfway."""
    Draft(open_directory(root), at(root, step).name, "0" * 16, sequence, 600).create(["model"])
    (at(root, step) / "model" / "half.safetensors").write_bytes(b"half")
    (marker,) = at(root, step).glob("in-progress-*")
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"updated": time.time() - silent_for}))


def contents(directory):
    return {
        str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*") if file.is_file()
    }


def python(*arguments, **options):
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=REPOSITORY, **options)
