"""Thousands of ranks, each with a manager of its own, and a real `TCPStore` between them.

Rank 0 and the store have a process each, so their CPU time is their own. The other ranks are threads, and
those of one process share a connection. All take turns: where a rank would sleep between two looks at the
store, it lets the others run. So the counts leave out what depends on the clock: further looks while a rank
waits, and its signs of progress.
"""

import gc
import multiprocessing
import os
import socket
import threading
import time
import traceback
from collections import Counter
from datetime import timedelta
from multiprocessing.connection import wait

import psutil
import pytest
import torch.distributed as dist

import distckpt
from distckpt.api import manager
from distckpt.comm import exchange, store
from distckpt.comm import ranks as ranks_module
from distckpt.comm.group import Group
from distckpt.process.bounded import StorageThreads
from tests.support.ranks import FORK
from tests.support.simulation import Sharded, claim_sharded, rows_of

RANKS_IN_A_PROCESS = 2048
_own = threading.local()


class Counted:
    """A connection that counts its requests and the bytes of their keys and values, both ways."""

    def __init__(self, port, counts):
        self._counts, self._connection = counts, dist.TCPStore("127.0.0.1", port, timeout=timedelta(hours=1))

    def clone(self):
        return self

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self._connection, name)(*arguments)
            sent = _size(arguments)
            self._counts["requests"] += 1
            self._counts["bytes"] += sent + _size(result)
            if name.startswith("multi") and len(arguments[0]) > 1:
                self._counts["largest command"] = max(self._counts["largest command"], sent)
            return result

        return call


def _size(value):
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return len(value) if isinstance(value, str | bytes) else 8


class _Inline:
    """In place of a helper thread, of which there would be too many."""

    def __init__(self, *_):
        pass

    def run(self, work, *_):
        return work()

    def close(self):
        pass


def _polls(*_, **__):
    while True:
        yield 0.0
        _own.pause()


def _work(root, shapes, rank, ranks, fails, done):
    state = {"model": Sharded(shapes, {shape: rows_of(shape, rank, ranks) for shape in shapes.values()})}
    with distckpt.CheckpointManager(root, state, format="sharded", timeout=3600) as each:
        done("start")
        each.save(1)
        done("save")
        if fails:
            with pytest.raises(TypeError, match=f"ranks 0-{ranks - 1}"):
                each.save(2, {"loss": "not a number"})
            done("failure")


def _followers(pipe, port, some, ranks, work):
    """One round for each message: every rank that has not ended runs until it pauses."""
    counts, paused, resumes = Counter(), threading.Lock(), {}
    connection = Counted(port, counts)
    paused.acquire()

    def follower(rank, resume):
        _own.group = Group(rank, ranks, connection)
        _own.pause = lambda: (paused.release(), resume.acquire())
        resume.acquire()
        try:
            work(rank, lambda _: None)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        del resumes[rank]
        paused.release()

    gc.disable()  # it would walk the objects of all ranks
    threading.stack_size(1 << 19)
    for rank in some:
        (resume := resumes.setdefault(rank, threading.Lock())).acquire()
        threading.Thread(target=follower, args=(rank, resume), daemon=True).start()
    while pipe in wait([pipe, multiprocessing.parent_process().sentinel]) and pipe.recv():
        for resume in list(resumes.values()):
            resume.release()
            paused.acquire()
        pipe.send(counts)


def _host(listener):
    port = listener.getsockname()[1]
    _server = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    multiprocessing.parent_process().join()


def measure(root, shapes, ranks, fails=False):
    """The costs of the "start", a "save" and perhaps a "failure" on all ranks. It patches its process."""
    patch = pytest.MonkeyPatch()
    claim_sharded(patch)
    patch.setattr(manager, "find_group", lambda *_: _own.group)
    patch.setattr(store, "Worker", _Inline)
    patch.setattr(ranks_module, "Ticker", _Inline)
    patch.setattr(ranks_module.Ranks, "progress", lambda _: None)
    patch.setattr(StorageThreads, "_take", lambda _: None)
    for module in (store, exchange):
        patch.setattr(module, "polls", _polls)

    def work(rank, done):
        _work(root, shapes, rank, ranks, fails, done)

    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        port, processes, pipes = listener.getsockname()[1], [FORK.Process(target=_host, args=(listener,))], []
        processes[0].start()
    each = min(RANKS_IN_A_PROCESS, -(-ranks // 2))
    for first in range(1, ranks, each):
        ours, theirs = FORK.Pipe()
        some = range(first, min(first + each, ranks))
        processes.append(FORK.Process(target=_followers, args=(theirs, port, some, ranks, work)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    own, others, costs, before = Counter(), [], {}, Counter()

    def let_the_others_run():
        for pipe in pipes:
            pipe.send(True)
        others[:] = [pipe.recv() for pipe in pipes]

    def done(name):
        total = sum(others, own)
        now = {
            "rank 0's seconds": time.process_time(),
            "rank 0's bytes": own["bytes"],
            "the store's seconds": sum(psutil.Process(processes[0].pid).cpu_times()[:2]),
            "the store's bytes": total["bytes"],
            "the store's requests": total["requests"],
        }
        costs[name] = {what: value - before[what] for what, value in now.items()}
        costs[name]["largest command"] = max(counts["largest command"] for counts in (own, *others))
        before.clear()
        before.update(now)

    _own.group, _own.pause = Group(0, ranks, Counted(port, own)), let_the_others_run
    before["rank 0's seconds"] = time.process_time()
    try:
        work(0, done)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return costs
