"""How long saves and loads take."""

import gc
import statistics
import time
from collections import defaultdict

import pytest
import torch

from benchmarks import contenders as c
from benchmarks.measuring import (
    barrier,
    drop_from_cache,
    interleaved,
    on_ranks,
    ratio,
    report,
    target,
    timed,
    turns,
    warm_free_memory,
)
from benchmarks.workload import gpt2, local_tensors, tiny_gpt2
from distckpt.format.snapshot import Piece
from distckpt.process.threads import Task
from distckpt.saving import replicas as checking
from distckpt.state.fingerprint import fingerprints
from tests.support import servers

OURS, DCP, PLAIN = c.Ours.name, c.Dcp.name, c.Plain.name


def saves(field, rounds, **options):
    return interleaved(field, rounds, lambda each: each.save(), c.Contender.clear, **options)


def loads(field, rounds, cold=False):
    prepare = (lambda each: drop_from_cache(each.root)) if cold else (lambda each: None)
    return interleaved(field, rounds, lambda each: each.load(), prepare)


def disk(setting):
    def measure(_):
        state = gpt2("fsdp2")
        return saves([kind(state, setting.disk) for kind in (c.Ours, c.Plain, c.Dcp)], setting.rounds)

    report("Durable sharded save to disk; FSDP2, 2 ranks", times := on_ranks(2, measure)[0])
    target("save against a plain write", ratio(times, OURS, PLAIN), at_most=1.1)


def load(setting):
    def measure(_):
        state = gpt2("fsdp2")
        field = [kind(state, setting.disk) for kind in (c.Ours, c.Plain, c.Dcp)]
        for each in field:
            each.clear()
            each.save()
        return loads(field, setting.rounds), loads(field[:2], setting.rounds, cold=True)

    cached, cold = on_ranks(2, measure)[0]
    report("Verified load, cached; FSDP2, 2 ranks", cached)
    target("cached, against a plain read", ratio(cached, OURS, PLAIN), at_most=1.7)
    target("cached, faster than DCP", ratio(cached, DCP, OURS), at_least=3)
    report("Verified load, cold; FSDP2, 2 ranks", cold)
    target("cold, against a plain read", ratio(cold, OURS, PLAIN), at_most=1.15)


def tmpfs(setting):
    def measure(_):
        state = gpt2("fsdp2")
        field = [kind(state, setting.tmpfs) for kind in (c.Ours, c.Plain, c.Dcp)]
        warmed = saves(field, setting.rounds)

        def rest(each):
            each.clear()
            time.sleep(2.5)  # by then a hypervisor has begun to take back what the last save freed

        return warmed, interleaved(field[:2], setting.few, lambda each: each.save(), rest, large=False)

    warmed, idle = on_ranks(2, measure)[0]
    report("Sharded save to tmpfs, warmed memory; FSDP2, 2 ranks", warmed)
    target("warmed, against a plain write", ratio(warmed, OURS, PLAIN), at_most=1.2)
    target("warmed, faster than DCP", ratio(warmed, DCP, OURS), at_least=2.5)
    report("Sharded save to tmpfs, memory not warmed; FSDP2, 2 ranks", idle)
    target("not warmed, against a plain write", ratio(idle, OURS, PLAIN), at_most=1.2)


def peers(setting):
    """On tmpfs, where it makes no difference that only some of them sync."""

    def measure(_):
        state = gpt2("fsdp2")
        kinds = c.Ours, c.Dcp, c.TorchCheckpointing, c.TorchSnapshot, c.Safetensors
        field = [kind(state, setting.tmpfs) for kind in kinds]
        return saves(field, setting.few), loads(field, setting.few)

    saved, loaded = on_ranks(2, measure)[0]
    report("Sharded save to tmpfs, beside the peers; FSDP2, 2 ranks", saved)
    report("Its load", loaded)


def ddp(setting):
    def measure(_):
        state = gpt2("ddp")
        field = [
            c.Ours(state, setting.disk),
            c.Ours(state, setting.disk, name="distckpt, sharded", format="sharded"),
            c.TorchSave(state, setting.disk),
            c.Dcp(state, setting.disk),
        ]
        return saves(field, setting.few), loads(field, setting.few)

    saved, loaded = on_ranks(2, measure)[0]
    report("Save to disk; DDP, 2 ranks", saved)
    report("Its load, cached", loaded)


def gathered(setting):
    def measure(_):
        state = gpt2("fsdp2")
        field = [
            c.Ours(state, setting.disk),
            c.Ours(state, setting.disk, name="distckpt, full", format="full"),
        ]
        return saves(field, setting.rounds)

    report("Full save of sharded state to disk; FSDP2, 2 ranks", times := on_ranks(2, measure)[0])
    target("against a sharded save", ratio(times, *reversed(times)), at_most=1.4)


def single(setting):
    def measure(_):
        state = gpt2(None)
        field = [kind(state, setting.disk) for kind in (c.Ours, c.TorchSave, c.Dcp)]
        field.append(c.Accelerate(gpt2(None), setting.disk))
        return saves(field, setting.few), loads(field, setting.few)

    saved, loaded = on_ranks(1, measure)[0]
    report("Full save to disk; one process", saved)
    target("against torch.save", ratio(saved, OURS, c.TorchSave.name), at_most=1)
    report("Its load, cached", loaded)
    target("against torch.load", ratio(loaded, OURS, c.TorchSave.name), at_most=1)


def pause(setting):
    """Every core trains, so all that a save computes in the background is lost too."""

    def measure(_):
        state, pauses, losses = gpt2("fsdp2"), defaultdict(list), defaultdict(list)
        field = [c.Ours(state, setting.tmpfs, async_save=True)]
        field += [kind(state, setting.tmpfs) for kind in (c.Copy, c.DcpAsync, c.DcpStager)]
        network = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
        optimizer, batch = torch.optim.SGD(network.parameters(), 0), torch.rand(64, 512)

        def step():
            optimizer.zero_grad()
            network(batch).sum().backward()
            optimizer.step()

        for each, counts in turns(field, setting.rounds):
            each.clear()
            gc.collect()
            usual = timed(lambda: [step() for _ in range(30)]) / 30
            warm_free_memory()
            barrier()
            start, steps = time.perf_counter(), 0
            each.save()
            pauses[each.name] += [time.perf_counter() - start] * counts
            saving = Task(each.finish, "waiting")
            while not saving.done:
                step()
                steps += 1
            losses[each.name] += [time.perf_counter() - start - steps * usual] * counts
            saving.result()
        del losses[c.Copy.name]
        return pauses, losses

    pauses, losses = (
        {name: list(map(max, first[name], second[name])) for name in first}
        for first, second in zip(*on_ranks(2, measure), strict=True)
    )
    report("Pause of an async save, after the first; FSDP2, 2 ranks", pauses)
    target("pause against one copy", ratio(pauses, OURS, c.Copy.name), at_most=1.25)
    report("Training time lost to that save, pause and slowdown together", losses)


def replicas(setting):
    def measure(_):
        state, seconds, real = gpt2("ddp"), [], checking.evidence_of

        def evidence_of(*arguments):
            start = time.perf_counter()
            found = real(*arguments)
            seconds.append(time.perf_counter() - start)
            return found

        checking.evidence_of = evidence_of
        pieces = [Piece((0,) * each.ndim, each) for each in local_tensors(state)]
        field = [
            c.Ours(state, setting.tmpfs, format="sharded", async_save=True),
            c.Copy(state, setting.tmpfs),
        ]
        times = saves(field, setting.rounds, after=lambda each: each.finish())
        return times | {
            "of the pause, comparing replicas": seconds[1:],
            "a device's fingerprint, run on the CPU": [timed(lambda: fingerprints(pieces)) for _ in range(3)],
        }

    report("Pause of an async save, and one copy of the whole state; DDP, 2 ranks", on_ranks(2, measure)[0])


def s3(setting):
    try:
        endpoint = servers.seaweedfs_endpoint()
    except pytest.skip.Exception as reason:
        print(f"\nS3 is left out: {reason}")
        return
    options = {"endpoint_url": endpoint, "key": servers.KEY, "secret": servers.SECRET}

    def measure(_):
        state = gpt2("fsdp2")
        field = [kind(state, f"s3://{servers.BUCKET}/benchmark", options) for kind in (c.Ours, c.DcpS3)]
        rounds = min(setting.few, 2)  # the server frees space only lazily
        return interleaved(field, rounds, lambda each: each.save(), lambda each: each.clear()), loads(
            field, rounds
        )

    for title, times in zip(("Save to", "Load from"), on_ranks(2, measure)[0], strict=True):
        report(f"{title} S3 (SeaweedFS on the same cores); FSDP2, 2 ranks", times)
        target("against DCP", ratio(times, OURS, c.DcpS3.name), at_most=1)


def tiny(setting):
    def measure(_):
        state = tiny_gpt2("fsdp2")
        field = [kind(state, setting.tmpfs) for kind in (c.Ours, c.Dcp)]
        idle = c.Ours(state, setting.tmpfs, name="idle", save_every="1h", save_on_signals=["SIGUSR1"]).manager
        calls = []
        for step in range(2000):
            start = time.perf_counter()
            idle.maybe_save(step)
            calls.append(time.perf_counter() - start)
        return saves(field, 10 * setting.rounds, large=False), statistics.median(calls)

    (times, call), (_, other_call) = on_ranks(2, measure)
    report("Save of a tiny model to tmpfs; FSDP2, 2 ranks", times)
    target("against DCP", ratio(times, OURS, DCP), at_most=1)
    target("a maybe_save that does not save", 1000 * max(call, other_call), at_most=1, unit=" ms")
