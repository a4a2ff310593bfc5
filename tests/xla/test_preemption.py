"""Signals under XLA's launchers, which never run the program on the main thread."""

import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

import distckpt
from tests.waiting.test_backends import save_and_resume
from tests.xla.test_examples import run_main
from tests.xla.training import STEPS, assert_same, build, train, train_step

pytestmark = pytest.mark.xla


def preempted(rank, root):
    import torch_xla

    assert threading.current_thread() is not threading.main_thread()
    state = build(0, torch_xla.device())
    torch_xla.manual_seed(rank)
    with distckpt.CheckpointManager(root, state, save_on_signals="TERM", timeout=30) as manager:
        for step in range(1, STEPS + 1):
            torch_xla.sync()
            train_step(state, step, rank)
            if (rank, step) == (0, 2):
                signal.raise_signal(signal.SIGTERM)
            manager.maybe_save(step)


def test_preempted_replicas_save_and_resume_exactly(xla, tmp_path):
    stops = [each.error for each in xla.try_replicas(2, preempted, tmp_path / "run")]
    assert [(type(stop), stop.code) for stop in stops] == [(distckpt.Preempted, 143)] * 2
    (step,) = {stop.step for stop in stops}
    straight = xla.replicas(2, train, tmp_path / "straight")
    assert_same(xla.replicas(2, train, tmp_path / "run", seed=1), [(step, state) for _, state in straight])


def signal_the_launcher(root):
    def preempt():
        while not (root / "step-00000002").exists():
            time.sleep(0.02)
        os.kill(launcher, signal.SIGTERM)
        os._exit(0)

    launcher = os.getpid()
    if not os.fork():
        signal.alarm(120)
        preempt()
    return run_main("tpu_train", "--root", root, "--steps", 10**6, "--save-every", 2)


def test_the_example_passes_a_signal_on_to_its_replicas(xla, tmp_path):
    assert xla.alone(signal_the_launcher, tmp_path, devices=2) == 143
    assert distckpt.list_checkpoints(tmp_path)[-1].step >= 2


def with_the_xla_backend(rank, folder):
    import torch_xla.distributed.xla_backend  # noqa: F401

    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("xla", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    return save_and_resume(rank, folder / "run")


def test_processes_that_joined_with_the_xla_backend_can_checkpoint(xla, tmp_path):
    assert xla.processes(2, with_the_xla_backend, tmp_path) == [(1, 0), (1, 1)]
