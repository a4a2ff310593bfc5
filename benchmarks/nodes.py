"""`disk_copies` beside S3, on nodes that are network namespaces, with the bytes that cross each one's link.

Needs root, and what launch_scripts/install_servers.sh installs. The disks and the bucket are both on tmpfs.
"""

import ctypes
import logging
import os
import shutil
import statistics
import subprocess
import time
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks.measuring import report, target, timed
from distckpt import CheckpointManager
from tests.cluster.network import IP, TOOLS, Network
from tests.support.ranks import run_ranks
from tests.support.servers import KEY, MINIO_SETTINGS, SECRET

SHARE = 128 << 20
"""Of each node, however many there are."""
WAYS = ("disk_copies=2", "S3")
NAMES = ["n1", "n2", "n3", "n4", "n5", "bucket"]
S3 = {"endpoint_url": "http://192.0.2.6:9000", "key": KEY, "secret": SECRET}
MINIO = TOOLS.parent / "bin" / "minio"


def own_disks(setting):
    if os.geteuid() or not (IP.exists() and MINIO.exists()):
        print(
            "\nThe nodes' own disks: left out. Run launch_scripts/install_servers.sh, and then this, as root."
        )
        return
    with closing(Network(setting.tmpfs, NAMES)) as network:
        *machines, bucket = map(network.boot, NAMES)
        command = [MINIO, "server", setting.tmpfs / "minio", "--address=192.0.2.6:9000", "--quiet"]
        command.append(f"--certs-dir={setting.tmpfs / 'certs'}")
        subprocess.Popen(
            [*bucket.inside, *command], env=os.environ | MINIO_SETTINGS
        )  # it ends with its machine
        most = {}
        for count in (3, 5):
            results = run_ranks(count, node, machines[:count], setting, process_group=False, deadline=900)
            title = f"{count} nodes with {SHARE >> 20} MiB each"
            for kind in ("save", "recovery"):
                report(f"{title}: {kind}", {way: [each[0] for each in results[0][kind, way]] for way in WAYS})
                for way in WAYS:
                    links = [statistics.median(each[1] for each in one[kind, way]) / SHARE for one in results]
                    most[count, kind, way] = max(links)
                    print(f"  {way}: shares in or out on each link:", *(f"{each:.2f}" for each in links))
        for kind in ("save", "recovery"):
            growth = most[5, kind, WAYS[0]] / most[3, kind, WAYS[0]]
            target(f"the busiest link in a {kind}, on 5 nodes against 3", growth, at_most=1.02)


def node(rank, machines, setting):
    """For each measurement, the seconds and the bytes of each round. Node 1 loses its disk every time."""
    join(rank, machines)
    logging.getLogger("distckpt").setLevel(logging.ERROR)  # it warns of having no mirror
    mesh = init_device_mesh("cpu", (len(machines),))
    model = torch.nn.ParameterList(
        DTensor.from_local(torch.rand(SHARE // 32), mesh, [Shard(0)], run_check=False) for _ in range(8)
    )
    disk = setting.tmpfs / f"{len(machines)}-nodes" / str(rank)
    places = {
        WAYS[0]: (disk, {"disk_copies": 2}),
        WAYS[1]: (f"s3://bucket/{len(machines)}-nodes", {"storage_options": S3}),
    }
    results = {(kind, way): [] for kind in ("save", "recovery") for way in WAYS}
    for step in range(1, setting.few + 2):
        for way, (root, options) in places.items():
            with CheckpointManager(root, {"model": model}, keep_last=1, **options) as manager:
                results["save", way].append(measured(manager.save, step))
            if rank == 1 and root == disk:
                shutil.rmtree(disk)
            with CheckpointManager(root, {"model": model}, **options) as manager:
                results["recovery", way].append(measured(manager.resume))
    return {name: rounds[1:] for name, rounds in results.items()}


def join(rank, machines):
    with open(f"/proc/{machines[rank].pid}/ns/net") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    address, patience = f"tcp://192.0.2.1:{29500 + len(machines)}", timedelta(seconds=120)
    dist.init_process_group("gloo", address, patience, len(machines), rank)
    for _ in range(300 * (rank == 0)):
        with suppress(OSError):
            fsspec.filesystem("s3", **S3).makedirs("bucket", exist_ok=True)
            break
        time.sleep(0.1)
    dist.barrier()


def measured(work, *arguments):
    """The seconds, and the bytes in this node's busier direction."""
    dist.barrier()
    before = traffic()
    seconds = timed(lambda: work(*arguments))
    return seconds, max(now - then for now, then in zip(traffic(), before, strict=True))


def traffic():
    (line,) = (each for each in Path("/proc/self/net/dev").read_text().splitlines() if "eth0:" in each)
    counts = line.partition(":")[2].split()
    return int(counts[0]), int(counts[8])
