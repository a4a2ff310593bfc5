"""A real FUSE mount whose server stops answering."""

import subprocess
import sys

import psutil
import pytest
import torch

import distckpt
from tests.support import servers

pytestmark = pytest.mark.servers

JOB = """if True:
    import os, signal, sys, torch, distckpt
    weights = torch.ones(1 << 20)
    with distckpt.CheckpointManager(sys.argv[1], {"weights": weights}, async_save=True, timeout=3) as manager:
        manager.save(1)
        manager.wait()
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        for call in (manager.resume, lambda: (manager.save(2), manager.wait())):
            try:
                call()
            except distckpt.StorageError as error:
                print(error)
"""


def test_a_job_on_a_frozen_mount_gets_errors_and_exits(tmp_path):
    mount = servers._mount(tmp_path)
    (server,) = [each for each in psutil.Process().children() if mount in each.cmdline()]
    try:
        command = [sys.executable, "-c", JOB, f"{mount}/run", str(server.pid)]
        ended = subprocess.run(["timeout", "100", *command], capture_output=True, text=True)
    finally:
        server.resume()
    assert (ended.returncode, ended.stdout.count("the storage made no progress")) == (0, 2), ended.stderr
    weights = torch.zeros(1 << 20)
    assert distckpt.load(f"{mount}/run", {"weights": weights}).step == 1 and weights.all()
