"""Kill a training job, resume it, and check that it ends exactly where an uninterrupted job does."""

from __future__ import annotations

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from settings import SettingsError, read_settings

REPOSITORY = Path(__file__).resolve().parents[1]
RANKS = 2


def run_job(arguments: list[str], kill_at: int | None = None) -> str:
    """Run the trainer under torchrun and return its output. SIGKILL it once it reports step `kill_at`."""
    command = [REPOSITORY / "launch_scripts" / "torchrun_single_node.sh", str(RANKS), *arguments]
    environment = os.environ | {"PYTHON": sys.executable}
    output = ""
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        try:
            for line in job.stdout:
                print("    " + line, end="", flush=True)
                output += line
                if (
                    kill_at is not None
                    and (step := re.match(r"step (\d+):", line))
                    and int(step[1]) >= kill_at
                ):
                    # torchrun gives each rank a session of its own, so each is killed by its id.
                    ranks = map(int, re.findall(r"^rank \d+ is process (\d+)", output, re.MULTILINE))
                    for process in (job.pid, *ranks):
                        with suppress(ProcessLookupError):
                            os.kill(process, signal.SIGKILL)
                    print(f"    *** SIGKILL to torchrun and its {RANKS} ranks ***")
                    return output
        except BaseException:
            job.terminate()  # torchrun stops its ranks
            raise
    if job.returncode:
        sys.exit(f"FAILED: the job ended with status {job.returncode}")
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="NAME=VALUE", help="replaces a setting of demo.yaml")
    overrides = parser.parse_args().overrides
    config = str(REPOSITORY / "configs" / "demo.yaml")
    try:
        settings = read_settings(config, overrides)
    except SettingsError as error:
        parser.error(str(error))
    if not isinstance(settings.save_every, int) or settings.mirror:
        parser.error("the demo needs save_every as a number of steps, and no mirror")
    kill_at = settings.steps * 3 // 5
    if kill_at <= settings.save_every or kill_at + settings.log_every >= settings.steps:
        parser.error(f"the job is killed at step {kill_at}: raise steps, or lower save_every and log_every")
    if "://" in settings.root:
        parser.error("the demo needs a local root")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    parent = Path(settings.root).expanduser().absolute()
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=parent))
    job = [config, *overrides, f"root={folder / 'interrupted'}"]

    print(
        f"1. Train with {settings.strategy} on {RANKS} ranks, and kill the job at step {kill_at}", flush=True
    )
    run_job(job, kill_at)
    print("\n2. Run the same command again", flush=True)
    resumed = run_job(job)
    print("\n3. For comparison, train without interruption, saving only at the end", flush=True)
    never = [f"root={folder / 'uninterrupted'}", f"save_every={settings.steps}", "keep_every=null"]
    uninterrupted = run_job(job + never)

    from distckpt import list_checkpoints  # late, so that --help and errors need not wait for torch

    print(f"\n4. Kept in {folder / 'interrupted'} (last {settings.keep_last}, best {settings.keep_best})")
    for checkpoint in list_checkpoints(folder / "interrupted"):
        size, loss = checkpoint.size_bytes / 1e6, checkpoint.metrics["val_loss"]
        print(f"    {Path(checkpoint.path).name}  {checkpoint.format}  {size:.1f} MB  val_loss={loss:.4f}")

    start = int(re.findall(r"starting after step (\d+)", resumed)[0])
    if not 0 < start < settings.steps:
        sys.exit(f"\nFAILED: the second job started after step {start}, not in the middle of the run")
    ours, theirs = (re.findall(r"final weights: sha256 (\w+)", text)[0] for text in (resumed, uninterrupted))
    if ours != theirs:
        sys.exit("\nFAILED: the resumed job's final weights differ from the uninterrupted job's")
    print(
        f"\nOK: resumed from step {start}, and the final weights equal the uninterrupted run's, bit for bit."
    )


if __name__ == "__main__":
    main()
