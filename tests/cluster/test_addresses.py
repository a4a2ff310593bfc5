"""How two hosts find each other for bulk data, where gloo's own choice of address would fail."""

import subprocess
import sys

import pytest

from tests.cluster.network import IP, Network

pytestmark = pytest.mark.servers

JOB = """
import os, sys
from datetime import timedelta
import torch.distributed as dist
from distckpt.comm.failures import Call
from distckpt.comm.group import Group
from distckpt.comm.ranks import Ranks
from tests.core import test_transport as t

rank, through_store = int(sys.argv[1]), t.count_store_bytes()
store = dist.TCPStore("192.0.2.1", 29500, is_master=rank == 0, timeout=timedelta(seconds=100))
ranks = Ranks(Group(rank, 2, store), 3600, Call("start"))
for interface in ("", "island"):
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    with t.phase(ranks, t.answers(rank)):
        assert all(map(t.arrived, t.fetch_into(ranks, t.fetches(1 - rank))))
    print("store" if max(through_store) > 1000 else "gloo")
ranks.close()
"""


def test_a_name_that_leads_to_loopback_does_no_harm_and_an_unreachable_address_is_soon_given_up(tmp_path):
    network = Network(tmp_path, ["alpha", "beta"])
    try:
        (tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 alpha beta\n")
        jobs = []
        for rank, machine in enumerate(map(network.boot, ["alpha", "beta"])):
            machine.run(IP, "link", "add", "name", "island", "up", "type", "bridge")  # with no cable
            machine.run(IP, "address", "add", f"198.51.100.{rank + 1}/24", "dev", "island")
            command = [*machine.inside, sys.executable, "-c", JOB, str(rank)]
            jobs.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        for job in jobs:
            output, errors = job.communicate(timeout=200)
            assert (job.returncode, output.split()) == (0, ["gloo", "store"]), errors
            assert errors.count("Set GLOO_SOCKET_IFNAME") == 1
    finally:
        network.close()
