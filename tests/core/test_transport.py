"""Bulk data between real ranks, over gloo and through the store."""

import os
import signal
import threading
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from msgspec.msgpack import decode, encode

from distckpt import CheckpointError, CheckpointManager, RankTimeoutError, StorageError
from distckpt.comm import connections
from distckpt.comm.failures import Call
from distckpt.comm.ranks import connected
from distckpt.comm.transport import Fetch, fetch_into, serving
from distckpt.format.memory import bytes_of
from distckpt.process.threads import Task
from tests.support.ranks import run_ranks, try_ranks

CALL = Call("test")
SIZES = [1, 0, 300_000, 7, 1 << 20, 1, 2, 3, 70_000]


def content(rank, number, size):
    return (b"?" + bytes([rank, number]) * size)[:size]


def answers(rank):
    return lambda request: content(rank, *decode(request))


def fetches(*peers):
    return [
        Fetch(peer, encode((number, size)), memoryview(bytearray(size)))
        for number, size in enumerate(SIZES)
        for peer in peers
    ]


def arrived(fetch):
    return fetch.into == content(fetch.rank, *decode(fetch.request))


@contextmanager
def phase(ranks, read):
    with ranks.meeting(CALL), serving(ranks, read), ranks.together("fetching"):
        yield


def count_store_bytes():
    sizes, put = [], connections.put

    def counting(store, values):
        sizes.extend(map(len, values.values()))
        put(store, values)

    connections.put = counting
    return sizes


def in_use():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def as_hosts_apart(rank):
    connections._host = lambda: bytes([rank])


@pytest.mark.parametrize("way", ["gloo", "gloo between hosts", "store"])
def test_all_ranks_serve_and_fetch_at_once_from_two_threads_and_leave_nothing_behind(way):
    def rank_main(rank):
        if way != "gloo":
            as_hosts_apart(rank)
        if way == "store" and rank:
            os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"
        through_store = count_store_bytes()
        others = [peer for peer in range(3) if peer != rank]

        def work(ranks):
            for _ in range(2):
                with phase(ranks, answers(rank)):
                    kept, dropped = (fetch_into(ranks, fetches(*others)) for _ in range(2))
                    assert arrived(next(kept)) and arrived(next(dropped))
                    del dropped
                    pairs = zip(*(fetch_into(ranks, fetches(peer)) for peer in others), strict=True)
                    assert [arrived(a) and arrived(b) for a, b in pairs] == [True] * len(SIZES)

        store = dist.group.WORLD.get_group_store()
        with connected(CALL, None, True, 60) as first, connected(CALL, None, True, 60) as second:
            dist.barrier()
            keys, used = store.num_keys(), in_use()
            dist.barrier()
            background = Task(lambda: work(second), "background")
            work(first)
            background.result()
            dist.barrier()
            assert (store.num_keys(), in_use()) == (keys, used)
            dist.barrier()
        return max(through_store)

    for largest in run_ranks(3, rank_main, launcher=True):
        assert (largest > 1 << 20) if way == "store" else (largest < 1000)


def test_an_iterator_that_is_closed_writes_nothing_more():
    def rank_main(rank):
        store = dist.group.WORLD.get_group_store().clone()

        def read(request):
            if decode(request)[0]:
                store.wait(["closed"])
            return answers(rank)(request)

        with connected(CALL, None, True, 60) as ranks, phase(ranks, read):
            if rank == 0:
                next(iterator := fetch_into(ranks, wanted := fetches(1)))
                iterator.close()
                store.set("closed", "")
                assert all(map(arrived, fetch_into(ranks, fetches(1))))
                assert not any(any(fetch.into) for fetch in wanted[1:])

    run_ranks(2, rank_main)


def test_a_broken_connection_is_made_again_and_one_that_keeps_breaking_gives_way_to_the_store():
    def rank_main(rank):
        through_store, receive = count_store_bytes(), connections.GlooConnection.receive
        breaks = iter([False, False, True])

        def breaking(self, into):
            if next(breaks, always):
                self.close()
            receive(self, into)

        connections.GlooConnection.receive = breaking
        largest = []
        with connected(CALL, None, True, 60) as ranks:
            for always in (False, True):  # noqa: B007
                with phase(ranks, answers(rank)):
                    assert all(map(arrived, fetch_into(ranks, fetches(1 - rank))))
                largest.append(max(through_store))
        return largest

    for once, always in run_ranks(2, rank_main):
        assert once < 1000 and always > 1 << 20


def test_an_address_that_refuses_connections_is_found_out_once_and_not_after_the_timeout(caplog):
    def rank_main(rank):
        as_hosts_apart(rank)
        connections.CONNECT_SECONDS = 0.5
        announce, attempts = connections._Rendezvous.set, []

        def elsewhere(self, key, value):  # gloo listens on 127.0.0.1 alone
            announce(self, key, value.replace(bytes([127, 0, 0, 1]), bytes([127, 0, 0, 2])))
            attempts.append(key)

        connections._Rendezvous.set = elsewhere
        with connected(CALL, None, True, 3600) as ranks:
            for _ in range(2):
                with phase(ranks, answers(rank)):
                    assert rank or all(map(arrived, fetch_into(ranks, fetches(1))))
        return len(attempts), caplog.text.count("Set GLOO_SOCKET_IFNAME")

    assert run_ranks(2, rank_main) == [(1, 1)] * 2


@pytest.mark.parametrize("fault", ["raises", "too long", "too short", "long message"])
def test_a_failed_read_is_raised_on_all_ranks_and_leaves_everything_usable(fault):
    def read(request):
        if fault.startswith("too"):
            return bytes(9 if fault == "too long" else 7)
        raise StorageError("the disk is gone" + "!" * 100_000 * (fault == "long message"))

    def rank_main(rank):
        with connected(CALL, None, True, 60) as ranks:
            raises = pytest.raises(
                CheckpointError, match=r"rank 1: (the disk is gone|8 bytes were asked for)"
            )
            with raises, phase(ranks, read):
                list(fetch_into(ranks, [Fetch(1, b"", memoryview(bytearray(8)))] * (rank == 0)))
            with phase(ranks, answers(rank)):
                assert all(map(arrived, fetch_into(ranks, fetches(1 - rank))))
        dist.all_reduce(one := torch.ones(1))
        return one.item()

    assert run_ranks(2, rank_main) == [2, 2]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_dies_or_freezes_while_it_sends_is_named_and_no_thread_is_left(fate):
    def rank_main(rank):
        send = connections.GlooConnection.send

        def last_send(self, data):
            if len(data) == 1 << 20:
                os.kill(os.getpid(), fate)
            send(self, data)

        connections.GlooConnection.send = last_send
        with (
            connected(CALL, None, True, 60) as ranks,
            pytest.raises(RankTimeoutError, match="rank 1"),
            phase(ranks, answers(rank)),
        ):
            if rank == 0:
                iterator = fetch_into(ranks, fetches(1))
                assert all(arrived(next(iterator)) for _ in range(2))
                ranks.timeout = ranks.link.boxes.timeout = 0.4
                list(iterator)
        for thread in threading.enumerate():
            assert thread.name != "distckpt-transport"

    survivor, _ = try_ranks(2, rank_main, abandon=[1])
    assert survivor.finished and survivor.error is None, survivor.trace


@pytest.mark.parametrize("async_save", [False, True])
def test_a_full_save_sends_no_tensor_through_the_store(tmp_path, async_save):
    def rank_main(rank):
        through_store, own = count_store_bytes(), torch.full((3 << 19,), float(rank))
        with CheckpointManager(
            tmp_path, {"own": {"x": own}}, format="full", async_save=async_save
        ) as manager:
            manager.save(1)
            manager.wait()
            expected = bytes(bytes_of(own))
            own.fill_(7)
            manager.resume()
        assert bytes_of(own) == expected
        return max(through_store)

    assert max(run_ranks(2, rank_main)) < 1000
