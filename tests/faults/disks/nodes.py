"""Nodes on which the relative path "run" leads to different disks: each rank works in its node's folder."""

import json
import os
import shutil
from collections import Counter

from tests.faults.job import Job
from tests.support.ranks import run_ranks, try_ranks

NAMES = "abcde"


class Nodes:
    def __init__(self, folder):
        self.folder, self.mirror = folder.resolve(), str(folder.resolve() / "mirror")

    def run(self, names, function, *args, start=run_ranks, **options):
        """`names` gives each rank's node, as in "aabb"."""

        def on_its_node(rank):
            (self.folder / names[rank]).mkdir(parents=True, exist_ok=True)
            os.chdir(self.folder / names[rank])
            return function(rank, *args)

        return start(len(names), on_its_node, launcher=True, **options)

    def attempt(self, names, function, *args, **options):
        return self.run(names, function, *args, start=try_ranks, **options)

    def save(self, names, steps, **options):
        """Resume, and then save these steps."""

        def job(_):
            with open_job(**options) as job:
                job.resume()
                for step in steps:
                    job.commit(step)

        self.run(names, job)

    def resumed(self, names, **options):
        def job(_):
            with open_job(**options) as job:
                return job.resumed()

        (found,) = set(self.run(names, job))
        return found

    def root(self, name):
        return self.folder / name / "run"

    def wipe(self, *names):
        for name in names:
            shutil.rmtree(self.folder / name)

    def contents(self, names):
        return {tuple(sorted(os.listdir(self.root(name)))) for name in names}

    def copies(self, names, directory):
        """How many of the nodes have each listed file, as a set of those numbers. All have the manifest."""
        (manifest,) = {(self.root(name) / directory / "manifest.json").read_text() for name in names}
        counts = Counter()
        for file in json.loads(manifest)["files"]:
            paths = [self.root(name) / directory / file["path"] for name in names]
            (_,) = {path.read_bytes() for path in paths if path.exists()}
            counts[sum(path.exists() for path in paths)] += 1
        return set(counts)


def open_job(**options):
    return Job("run", **{"disk_copies": 2} | options)


def directory(step):
    return f"step-{step:08d}"


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
