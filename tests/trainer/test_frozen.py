"""What `attach` wrote in a release resumes exactly in every later one."""

import shutil
from pathlib import Path

import pytest

from tests.frozen import trainers
from tests.support.ranks import run_alone


@pytest.mark.parametrize("library", ["transformers", "lightning"])
def test_a_frozen_run_ends_as_one_that_never_stopped(library, tmp_path):
    pytest.importorskip(library)
    train = getattr(trainers, library)
    shutil.copytree(Path(trainers.__file__).parent / "format-2" / library, tmp_path / "run")
    steps, weights = run_alone(train, tmp_path / "whole", False)
    assert run_alone(train, tmp_path / "run", True) == (steps - trainers.STEP, weights)
