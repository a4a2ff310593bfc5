import subprocess
import sys
from pathlib import Path

import pytest

import distckpt

ENDINGS = [
    "a_thread_outlives_the_main_one",
    "a_pool_outlives_the_main_thread",
    "a_thread_opens_the_manager_after_the_main_one_has_ended",
    "pools_still_take_work_while_the_mirror_is_finished",
    "an_exit_handler_saves",
    "an_exit_handler_saves_and_closes",
    "exit_handlers_on_two_ranks_wait_longer_than_the_timeout_for_a_slow_mirror",
]


def run(program, *arguments):
    command = [sys.executable, "-m", f"tests.waiting.{program}", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)


def test_a_rank_exits_cleanly_while_other_threads_are_in_torch(tmp_path):
    job = run("exiting", tmp_path)
    expected = ["a_heartbeat_is_in_a_store_call 0 0", "gloo_frees_a_tensor 0 0"]
    assert [line for line in job.stdout.splitlines() if "[Gloo]" not in line] == expected, job.stderr


@pytest.mark.slow
def test_a_save_after_the_main_thread_has_ended_reaches_the_mirror(tmp_path):
    job = run("endings", tmp_path, *ENDINGS)
    assert job.returncode == 0 and "Traceback" not in job.stderr, job.stderr
    mirrored = {name: distckpt.list_checkpoints(tmp_path / name / "mirror")[-1].step for name in ENDINGS}
    assert mirrored == dict.fromkeys(ENDINGS, 2), job.stderr
