"""A released program keeps working, and what the release itself wrote resumes exactly."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
RELEASES = {"0.1.0": "d41e242"}


def run_job(code, root, last_step):
    command = [sys.executable, Path(__file__).with_name("released_job.py"), root, str(last_step)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(code)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert Path(report["package"]).is_relative_to(code)
    return [result for rank in report["ranks"] for result in rank.values()]


@pytest.mark.slow
@pytest.mark.parametrize("commit", RELEASES.values(), ids=RELEASES)
def test_a_run_that_a_release_began_ends_as_if_it_had_never_stopped(commit, tmp_path):
    git = ["git", "-C", REPOSITORY]
    if subprocess.run([*git, "cat-file", "-e", f"{commit}^{{commit}}"], capture_output=True).returncode:
        pytest.skip(f"this checkout lacks commit {commit}")
    release = tmp_path / "release"
    release.mkdir()
    archive = subprocess.run([*git, "archive", commit, "distckpt"], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)

    uninterrupted = run_job(release, tmp_path / "whole", 8)
    run_job(release, tmp_path / "run", 3)
    assert run_job(REPOSITORY, tmp_path / "run", 8) == [[3, digest] for _, digest in uninterrupted]
