"""Real ranks for tests: forked processes joined by gloo on loopback."""

import faulthandler
import multiprocessing
import pickle
import socket
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from types import SimpleNamespace

import torch.distributed as dist

FORK = multiprocessing.get_context("fork")
STORE = SimpleNamespace(pid=None)
"""In a rank under a `launcher`: the id of the process that hosts the store."""


@dataclass
class Outcome:
    """What became of one rank: a value, an error, or neither if it died."""

    value: object = None
    error: BaseException | None = None
    trace: str = ""
    exitcode: int | None = None
    finished: bool = False


def run_ranks(world_size, function, *args, **options):
    """Run `function(rank, *args)` on every rank and return the values. Any failure fails the test."""
    outcomes = try_ranks(world_size, function, *args, **options)
    failures = [
        f"rank {rank}: {outcome.trace or f'died with status {outcome.exitcode}'}"
        for rank, outcome in enumerate(outcomes)
        if outcome.error is not None or not outcome.finished
    ]
    assert not failures, "\n".join(failures)
    return [outcome.value for outcome in outcomes]


def run_alone(function, *args, **options):
    """Run `function(*args)` in a new process that has no process group."""
    return run_ranks(1, lambda _: function(*args), process_group=False, **options)[0]


def try_ranks(world_size, function, *args, deadline=120, process_group=True, launcher=False, abandon=()):
    """Run `function(rank, *args)` on every rank and return their outcomes.

    Rank 0 hosts the store, or with `launcher` a process of its own does, as under torchrun.
    The ranks in `abandon` are expected to hang, and are killed once the others have ended.
    """
    with socket.create_server(("127.0.0.1", 0), backlog=64) as listener:
        helpers = [FORK.Process(target=_host_store, args=(listener,))] if launcher else []
        for helper in helpers:
            helper.start()
            STORE.pid = helper.pid
        processes, pipes = [], {}
        for rank in range(world_size):
            receiver, sender = FORK.Pipe(duplex=False)
            place = (listener, rank == 0 and not launcher, world_size) if process_group else None
            processes.append(FORK.Process(target=_rank, args=(rank, place, sender, deadline, function, args)))
            processes[-1].start()
            sender.close()
            pipes[receiver] = rank
    outcomes = [Outcome() for _ in processes]
    end = time.monotonic() + deadline + 2
    try:
        while awaited := [pipe for pipe, rank in pipes.items() if rank not in abandon]:
            assert time.monotonic() < end, f"ranks {[pipes[pipe] for pipe in awaited]} hang"
            for pipe in wait(awaited, timeout=1):
                rank = pipes.pop(pipe)
                try:
                    outcomes[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    outcomes[rank] = Outcome()
        for rank, process in enumerate(processes):
            if rank not in abandon:
                process.join(max(end - time.monotonic(), 0))
                outcomes[rank].exitcode = process.exitcode
    finally:
        for process in processes + helpers:
            process.kill()
            process.join()
    return outcomes


def _store(listener, hosts):
    port = listener.getsockname()[1]
    options = {"master_listen_fd": listener.detach()} if hosts else {}
    listener.close()
    return dist.TCPStore(
        "127.0.0.1", port, is_master=hosts, wait_for_workers=False, timeout=timedelta(seconds=60), **options
    )


def _host_store(listener):
    _server = _store(listener, hosts=True)
    time.sleep(600)


def _rank(rank, place, sender, deadline, function, args):
    faulthandler.dump_traceback_later(deadline, file=2)
    try:
        if place is not None:
            listener, hosts, world_size = place
            store = _store(listener, hosts)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=60)
            )
            dist.barrier()  # a quick rank 0 must not take the store away while others still connect
        report = pickle.dumps(Outcome(value=function(rank, *args), finished=True))
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            report = pickle.dumps(Outcome(error=error, trace=trace, finished=True))
            pickle.loads(report)
        except Exception:
            report = pickle.dumps(Outcome(error=RuntimeError(repr(error)), trace=trace, finished=True))
    sender.send_bytes(report)
