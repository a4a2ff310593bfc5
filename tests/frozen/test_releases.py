"""A released program keeps working, and what the release itself wrote resumes exactly."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import distckpt
from distckpt.format.index import NEEDS_VERSION_2
from distckpt.state.modules.adapter import ModuleAdapter
from tests.support.ranks import run_ranks

REPOSITORY = Path(__file__).parents[2]
RELEASES = {"0.1.0": "d41e242"}


def run_job(code, root, last_step):
    command = [sys.executable, Path(__file__).with_name("released_job.py"), root, str(last_step)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(code)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert Path(report["package"]).is_relative_to(code)
    return [result for rank in report["ranks"] for result in rank.values()]


@pytest.fixture(params=RELEASES.values(), ids=RELEASES)
def release(request, tmp_path):
    """A directory with the release's package in it."""
    commit = request.param
    git = ["git", "-C", REPOSITORY]
    if subprocess.run([*git, "cat-file", "-e", f"{commit}^{{commit}}"], capture_output=True).returncode:
        pytest.skip(f"this checkout lacks commit {commit}")
    release = tmp_path / "release"
    release.mkdir()
    archive = subprocess.run([*git, "archive", commit, "distckpt"], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
    return release


@pytest.mark.slow
def test_a_run_that_a_release_began_ends_as_if_it_had_never_stopped(release, tmp_path):
    uninterrupted = run_job(release, tmp_path / "whole", 8)
    run_job(release, tmp_path / "run", 3)
    assert run_job(REPOSITORY, tmp_path / "run", 8) == [[3, digest] for _, digest in uninterrupted]


READ_EACH = """
import sys, distckpt
for path in sys.argv[1:]:
    try:
        print(distckpt.read(path)["model"]["bias"].tolist())
    except distckpt.CheckpointError as error:
        print(error)
"""


def test_a_release_opens_what_needs_nothing_new_and_asks_for_an_upgrade_otherwise(release, tmp_path):
    capture = ModuleAdapter.capture

    def needing_version_2(adapter):
        snapshot = capture(adapter)
        snapshot.notes.update(NEEDS_VERSION_2)
        return snapshot

    def rank_main(rank):
        model = torch.nn.Linear(2, 1)
        torch.nn.init.ones_(model.bias)
        with distckpt.CheckpointManager(tmp_path / "run", {"model": model}) as manager:
            paths = [manager.save(1).path]
            if rank == 1:
                ModuleAdapter.capture = needing_version_2
            paths.append(manager.save(2).path)
            ModuleAdapter.capture = capture
            return [*paths, manager.save(3).path]

    paths = run_ranks(2, rank_main)[0]
    manifests = [json.loads(Path(path, "manifest.json").read_text()) for path in paths]
    assert [manifest["format_version"] for manifest in manifests] == [1, 2, 1]
    assert [distckpt.read(path)["model"]["bias"].tolist() for path in paths] == [[1]] * 3
    done = subprocess.run(
        [sys.executable, "-c", READ_EACH, *paths], cwd=release, capture_output=True, text=True, check=True
    )
    before, newer, after = done.stdout.splitlines()
    assert before == after == "[1.0]"
    assert "format version 2" in newer and "upgrade distckpt" in newer
