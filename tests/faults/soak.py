"""A job under `torchrun --max-restarts` that is killed again and again: python -m tests.faults.soak.

Each life picks its format and options from the seed, resumes, checks what it got against a journal,
and saves with keep_last=1 until a SIGKILL hits one rank or both.
"""

import argparse
import gc
import itertools
import json
import os
import random
import signal
import tempfile
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import torch._dynamo  # noqa: F401  # DTensor imports it at first use, which would take each life a second
import torch.distributed as dist
from torch.distributed import run as torchrun

import distckpt
from tests.faults.job import FORMATS, Job, damaged_in, leftovers
from tests.faults.operations import WRITES, At, watching

WRITES_IN_A_LIFE = 110
"""On rank 0: opening the root, and about a save and a half. Reads do not count, as leftovers add to them."""


class Journal:
    """Lines that outlive the ranks: [event, life, detail]."""

    def __init__(self, directory):
        self.path = Path(directory, "journal")

    def add(self, *line):
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def read(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()]


def live(directory, seed, kills):
    """One life of one rank."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherits torchrun's handler
    life, journal = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), Journal(directory)
    rank = int(os.environ["RANK"])
    # torchrun's store outlives a restart, and gloo would dial the addresses of the dead.
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(f"life-{life}", store)
    store.set(f"pid-{rank}", str(os.getpid()))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    pids = [int(store.get(f"pid-{each}")) for each in (0, 1)]
    dice = random.Random(f"{seed} {life}")
    options = {"format": dice.choice(FORMATS), "keep_last": 1}
    options |= {name: dice.random() < 0.5 for name in ("async_save", "reuse_unchanged")}
    victims, delay = dice.choice([[0], [0], [1], [1, 0]]), dice.random() / 500

    def kill():
        journal.add("killed", life, sorted(victims))
        for victim in victims:
            os.kill(pids[victim], signal.SIGKILL)

    fuse = At(dice.randrange(WRITES_IN_A_LIFE), lambda: threading.Timer(delay, kill).start())
    root = Path(directory, "run")
    try:
        with watching(root, WRITES if rank == 0 and life < kills else (), fuse):
            _work(Job(root, **options), root, journal, life, rank, dice, last=life == kills)
    except Exception:
        journal.add("failed", life, traceback.format_exc())
        raise


def _work(job, root, journal, life, rank, dice, last):
    step, version = job.resumed()
    journal.add("resumed", life, [step, version])
    assert not damaged_in(root)
    for number in itertools.count():
        step += not step or dice.random() < 0.75  # else the step is replaced
        version = version % 16_000 + 1  # a float32 holds a thousand times that exactly
        if rank == 0:
            journal.add("began", life, [step, version])
        checkpoint = job.commit(step, version)
        journal.add("saved", life, [step, version])
        if rank == 0:
            assert not (left := leftovers(root, [checkpoint])), f"{left} left over: {describe(root)}"
        if last and number == 1:
            break
    job.close()


def describe(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*")), damaged_in(root)


def judge(lines):
    """Counts, once every resume is known to have given the last save that returned, or one begun since."""
    allowed, counts, taken, saving = [[0, 0]], Counter(), {}, set()
    for event, life, detail in lines:
        assert event != "failed", f"life {life} failed:\n{detail}"
        if event == "began":
            allowed.append(detail)
            saving.add(life)
            counts["saves begun"] += 1
        elif event == "killed":
            counts["kills"] += 1
            counts["kills once saving had begun"] += life in saving
            counts[f"kills of {' and '.join(f'rank {each}' for each in detail)}"] += 1
        elif event == "resumed" and life in taken:
            assert detail == taken[life], f"the ranks of life {life} resumed {taken[life]} and {detail}"
        else:
            assert detail in allowed, f"life {life} {event} {detail}, not one of {allowed}"
            if event == "resumed":
                taken[life] = detail
                counts["resumes checked"] += 1
                counts["resumes of a save that never returned"] += detail != allowed[0]
            allowed = allowed[allowed.index(detail) :]
    return dict(sorted(counts.items()))


def soak(directory, kills, seed):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with Job(Path(directory, "warm-up")) as job:  # so that the forks import nothing
        job.commit(1)
        job.resume()
    gc.freeze()
    worker = Path(directory, "worker.py")
    worker.write_text(f"from {__spec__.name} import live\nlive({str(directory)!r}, {seed}, {kills})\n")
    launch = f"--nproc-per-node=2 --max-restarts={kills} --monitor-interval=0.01 --start-method=fork"
    launch += " --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --run-path"
    try:
        torchrun.main([*launch.split(), f"--log-dir={directory}/logs", str(worker)])
    finally:
        counts = judge(Journal(directory).read())
    root = Path(directory, "run")
    assert counts["kills"] == kills, counts
    assert counts["kills once saving had begun"] >= kills // 2, f"the kills missed the saves: {counts}"
    assert leftovers(root, distckpt.list_checkpoints(root)[-1:]) == []
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", help="where to make the run's folder, which stays (default: temp)")
    arguments = parser.parse_args()
    directory = tempfile.mkdtemp(prefix="distckpt-soak-", dir=arguments.directory)
    print(f"soaking in {directory}", flush=True)
    start = time.monotonic()
    counts = soak(os.path.realpath(directory), arguments.kills, arguments.seed)
    print(*(f"{count:6} {what}" for what, count in counts.items()), sep="\n")
    print(f"Nothing was lost, mixed or left over ({time.monotonic() - start:.0f} s).")


if __name__ == "__main__":
    main()
