"""These tests run only in `test.sh device`, as the stand-in would become every other test's accelerator."""

import faulthandler
import os

import pytest
import torch

from tests.device import stand_in
from tests.support.ranks import run_alone

if os.environ.get("DISTCKPT_STAND_IN"):
    stand_in.register()
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _on_the_device_in_a_process_of_its_own(request):
    """After a backward pass on a device, autograd has threads, and no child process could run another."""
    test = request.node.obj

    def run(arguments):
        faulthandler.cancel_dump_traceback_later()  # a child would wait for its thread, which it lacks
        torch.set_default_device(stand_in.NAME)
        test(**arguments)

    request.node.obj = lambda **arguments: run_alone(run, arguments)
