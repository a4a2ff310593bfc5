"""A root with many checkpoints, made quickly."""

import os
import shutil
from pathlib import Path

import msgspec

from distckpt import CheckpointManager
from distckpt.format.manifest import MANIFEST, read_manifest, seal


def fill(root, steps):
    """Each has the files of the first under a manifest of its own, so it is listed but cannot be loaded."""
    with CheckpointManager(root, {}, distributed=False) as manager:
        first = Path(manager.save(steps[0], {"loss": 1 / steps[0]}).path)
    manifest = read_manifest((first / MANIFEST).read_bytes(), MANIFEST)
    for sequence, step in enumerate(steps[1:], manifest.sequence + 1):
        copy = first.with_name(f"step-{step:08d}")
        shutil.copytree(first, copy, copy_function=os.link, ignore=shutil.ignore_patterns(MANIFEST))
        own = {"step": step, "sequence": sequence, "save_id": f"{step:016x}", "metrics": {"loss": 1 / step}}
        (copy / MANIFEST).write_bytes(seal(msgspec.structs.replace(manifest, **own)))
