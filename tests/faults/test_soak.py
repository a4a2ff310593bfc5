import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.soak import judge


@pytest.mark.slow
def test_a_job_under_torchrun_survives_real_kills(tmp_path):
    command = [sys.executable, "-m", "tests.faults.soak", "--kills=20", f"--directory={tmp_path}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-5000:]
    assert " 20 kills\n" in done.stdout


@pytest.mark.parametrize(
    "resumes", [[[1, 1]], [[4, 4]], [[2, 2], [3, 3]]], ids=["too old", "never saved", "ranks differ"]
)
def test_the_soak_notices_a_wrong_resume(resumes):
    journal = [[event, 0, [step, step]] for step in (1, 2) for event in ("began", "saved")]
    journal += [["began", 0, [3, 3]], ["killed", 0, [0]]]
    assert judge([*journal, ["resumed", 1, [3, 3]]])["resumes of a save that never returned"] == 1
    with pytest.raises(AssertionError, match="life 1"):
        judge(journal + [["resumed", 1, each] for each in resumes])
