import subprocess
import sys
from pathlib import Path


def test_a_rank_exits_cleanly_while_other_threads_are_in_torch(tmp_path):
    job = subprocess.run(
        [sys.executable, "-m", "tests.waiting.exiting", tmp_path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
    )
    expected = ["a_heartbeat_is_in_a_store_call 0 0", "gloo_frees_a_tensor 0 0"]
    assert [line for line in job.stdout.splitlines() if "[Gloo]" not in line] == expected, job.stderr
