"""Jobs whose interpreter exits while another thread is in C++. Prints the exit status of their ranks."""

import os
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

import distckpt.comm.store
from distckpt import CheckpointManager


class SlowExit:
    """Keeps the interpreter in the last stage of its exit, in which other threads may no longer run."""

    def __del__(self, sleep=time.sleep):
        sleep(0.6)


def a_heartbeat_is_in_a_store_call(rank, store, root):
    manager = CheckpointManager(root, {"values": {}}, timeout=4)  # never closed
    entered = threading.Event()

    def slow_put(store, values):
        entered.set()
        with suppress(RuntimeError):
            dist.HashStore().wait(["nothing"], timedelta(seconds=0.3))

    distckpt.comm.store.put = slow_put
    while not entered.is_set():
        time.sleep(0.01)
    return manager


def gloo_frees_a_tensor(rank, store, root):
    entered = threading.Event()

    class Slow(torch.Tensor):
        def __del__(self):
            entered.set()
            end = time.monotonic() + 0.3
            while time.monotonic() < end:
                pass

    if rank == 0:
        dist.group.WORLD.allreduce([torch.zeros(1).as_subclass(Slow)])
        store.set("dropped", "")
        entered.wait()
    else:
        store.wait(["dropped"])
        dist.all_reduce(torch.zeros(1))
        time.sleep(0.3)
    return dist.group.WORLD


for job in (a_heartbeat_is_in_a_store_call, gloo_frees_a_tensor):
    children = []
    for rank in range(2):
        if not (child := os.fork()):
            store = dist.FileStore(f"{sys.argv[1]}/{job.__name__}", 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            sys.kept = job(rank, store, f"{sys.argv[1]}/root")
            sys.modules["slow exit"] = SlowExit()
            sys.exit()
        children.append(child)
    print(
        job.__name__, *(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True
    )
