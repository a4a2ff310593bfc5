"""The example for each trainer, run and then run for longer."""

import runpy
from pathlib import Path

import pytest

import distckpt
from tests.support.ranks import run_alone

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("library", "option", "lengths", "steps"),
    [("transformers", "--steps", (2, 3), [2, 3]), ("lightning", "--epochs", (1, 2), [16, 32])],
)
def test_an_example_goes_on_from_its_last_run(tmp_path, library, option, lengths, steps):
    pytest.importorskip(library)
    main = runpy.run_path(str(EXAMPLES / f"{library}_train.py"))["main"]
    found = []
    for length in lengths:
        run_alone(main, [str(tmp_path), option, str(length)])
        found.append(distckpt.list_checkpoints(tmp_path))
    assert [each.step for each in found[1]] == steps
    assert found[1][0] == found[0][0]
