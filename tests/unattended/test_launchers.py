"""The example trainer under real launchers and signals. tests/cluster has those for several machines."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import torch

import distckpt
from tests.support.models import assert_same
from tests.support.ranks import try_ranks
from tests.support.servers import free_ports
from tests.test_example import CONFIGS, REPOSITORY, SCRIPTS, TINY, job, trainer
from tests.unattended.support import eventually, steps_in

ENDLESS = ["steps=1000000", "save_every=1 day", "log_every=1", "keep_last=None", "keep_best=None"]


class Launch:
    def __init__(self, log, script, *arguments, inside=(), **variables):
        """`inside` is a command that runs the script somewhere else."""
        self.log = log
        environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(REPOSITORY)} | variables
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*inside, SCRIPTS / script, *arguments],
                stdout=output,
                stderr=output,
                cwd=REPOSITORY,
                env=environment,
            )

    def found(self, pattern):
        return re.findall(pattern, self.log.read_text())

    def until(self, pattern):
        def look():
            assert self.process.poll() is None, self.log.read_text()[-5000:]
            return self.found(pattern)

        return eventually(look, 200)

    def until_training(self, attempt):
        self.until(rf"(?s)(?:starting after step .*?){{{attempt}}}step \d+: loss")

    def kill(self):
        if self.process.poll() is None:
            for each in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            self.process.wait()


@pytest.fixture
def launch(tmp_path):
    launches = []

    def start(*arguments, **variables):
        launches.append(Launch(tmp_path / f"log {len(launches)}", *arguments, **variables))
        return launches[-1]

    yield start
    for each in launches:
        each.kill()


def arguments(strategy, root, *more):
    return [CONFIGS / f"{strategy}.yaml", *TINY, *ENDLESS, f"root={root}", *more]


def assert_as_if_uninterrupted(root, strategy, ranks, reference, start=0):
    """Compare the newest checkpoint with a run that goes from `start` to its step in one piece."""
    last, forever = steps_in(root)[-1], trainer.forever

    def signal_at_last(loader):
        for step, batch in enumerate(forever(loader), start + 1):
            if step == last:
                signal.raise_signal(signal.SIGTERM)
            yield batch

    def train(rank):
        trainer.forever = signal_at_last
        job(rank, strategy, reference, *ENDLESS)

    assert [outcome.error.step for outcome in try_ranks(ranks, train)] == [last] * ranks
    items = ["model", "optimizer", "scheduler", "loader"]
    assert_same(distckpt.read(root, only=items), distckpt.read(reference, only=items))


@pytest.mark.slow
def test_under_torchrun_a_signal_to_a_rank_or_to_the_launcher_loses_nothing(root, tmp_path, launch):
    mirror = tmp_path / "my mirror"
    options = arguments("fsdp2", root, "workers=1", "async_save=true", f"mirror={mirror}")
    run = launch(
        "torchrun_single_node.sh", "2", *options, MAX_RESTARTS="1", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"
    )
    run.until_training(1)
    os.kill(int(run.found(r"rank 1 is process (\d+)")[0]), signal.SIGTERM)
    run.until_training(2)
    processes = psutil.Process(run.process.pid).children(recursive=True)
    run.process.send_signal(signal.SIGUSR1)
    run.process.wait(100)

    assert run.found(r"exitcode: 143")
    stops = [int(step) for step in run.found(r"stopping on SIG(?:TERM|USR1); step (\d+) is saved")]
    assert steps_in(mirror) == stops and len(stops) == 2
    assert run.found(r"step (\d+): loss") == [str(step) for step in range(1, stops[-1] + 1)]
    assert not run.found("DataLoader worker")
    assert not [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    assert_as_if_uninterrupted(mirror, "fsdp2", 2, tmp_path / "reference")


@pytest.mark.slow
def test_an_elastic_job_grows_from_two_ranks_on_one_node_to_three_on_two(root, tmp_path, launch):
    place = [f"127.0.0.1:{free_ports(1)[0]}", "1:2"]
    variables = {"NODE_ADDRESS": "127.0.0.1", "JOIN_SECONDS": "1"}
    first = launch("elastic_node.sh", *place, "2", *arguments("fsdp2", root), **variables)
    first.until_training(1)
    second = launch("elastic_node.sh", *place, "1", *arguments("fsdp2", root), **variables)
    second.until(r"rank \d is process")
    leader = second if second.found("rank 0 is process") else first
    leader.until_training(1 if leader is second else 2)
    second.process.terminate()  # a warning to one node saves on both
    eventually(lambda: len(steps_in(root)) == 2, 100)
    first.process.terminate()
    second.process.wait(100)
    first.process.wait(100)

    before, after = distckpt.list_checkpoints(root)
    assert (before.world_size, after.world_size, after.format) == (2, 3, "sharded")
    steps = first.found(r"step (\d+): loss") + second.found(r"step (\d+): loss")
    assert steps == [str(step) for step in range(1, after.step + 1)]
    shutil.copytree(before.path, tmp_path / "reference" / os.path.basename(before.path))
    assert_as_if_uninterrupted(root, "fsdp2", 3, tmp_path / "reference", before.step)


@pytest.mark.parametrize(
    ("visible", "variables", "device"),
    [
        (8, {}, "cuda:5"),
        (1, {"SLURM_GPUS_PER_TASK": "1"}, "cuda:0"),
        (1, {}, "cpu"),
        (0, {"SLURM_GPU_BIND": "x"}, "cpu"),
    ],
)
def test_a_rank_takes_the_gpu_that_is_its_own(monkeypatch, visible, variables, device):
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "5", "LOCAL_WORLD_SIZE": "8", **variables})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda _: None)
    assert str(trainer.choose_device(trainer.Settings(root="run"))) == device


@pytest.mark.parametrize(
    "command",
    [["slurm_job.sh"], ["elastic_node.sh"], ["elastic_node.sh", "127.0.0.1", "3:2", "1", "configs/ddp.yaml"]],
)
def test_a_wrong_call_prints_the_usage(launch, command):
    run = launch(*command)
    assert run.process.wait(30) == 2 and run.found("^usage: ")
