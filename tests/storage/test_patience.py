"""How long a passing fault is retried, and the deadlines of single requests."""

import asyncio
import errno
import socket
import threading
import time
from contextlib import closing
from email.utils import formatdate

import pytest
import torch

import distckpt
from distckpt import CheckpointManager, StorageError
from distckpt.storage import eventloop, open_directory, retry
from tests.storage import proxy as faults
from tests.storage.helpers import get, on, put
from tests.support.ranks import run_ranks
from tests.support.stores import intercept, refusal


@pytest.fixture
def waits(monkeypatch, short_waits):
    """The waits between attempts, at their true lengths. None is really waited."""
    seen = []
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.1)
    monkeypatch.setattr(retry, "LONGEST_WAIT", 10.0)
    monkeypatch.setattr(retry, "sleep", seen.append)
    return seen


def throttle(waits, seconds):
    """Answer SlowDown until the client has waited that much longer."""
    end, slow_down = sum(waits) + seconds, faults.refuse(503, "SlowDown")
    return lambda exchange: (slow_down if sum(waits) < end else faults.pass_on)(exchange)


@on("gcs")
def test_each_call_outlasts_minutes_of_throttling_within_its_timeout(proxy, place, waits):
    state, options = {"weights": torch.ones(3)}, {"storage_options": place.options, "timeout": 300}
    with CheckpointManager(place.url, state, **options) as manager:
        calls = [
            lambda: manager.save(1),
            manager.resume,
            lambda: distckpt.load(place.url, state, **options),
            lambda: distckpt.save_file(state, f"{place.url}/weights.pt", **options),
        ]
        for number, call in enumerate(calls, 1):
            proxy.rules.clear()
            proxy.spoil(throttle(waits, 200))
            call()
            assert sum(waits) >= 200 * number


@on("gcs")
def test_a_call_with_no_timeout_outlasts_minutes_of_throttling_but_not_ten(proxy, place, storage, waits):
    proxy.spoil(throttle(waits, 400))
    put(storage, "file")
    assert sum(waits) >= 400
    assert get(storage, "file") == b"data"
    waits.clear()
    proxy.rules.clear()
    proxy.spoil(faults.refuse(503, "SlowDown"))
    with pytest.raises(StorageError, match="503"):
        distckpt.list_checkpoints(place.url, storage_options=place.options)
    assert 500 < sum(waits) < 600


@on("gcs")
def test_the_mirror_outlasts_throttling_within_the_managers_timeout(proxy, place, waits, tmp_path):
    options = {"mirror": place.url, "storage_options": place.options, "timeout": 1000}
    with CheckpointManager(tmp_path, {"weights": torch.ones(3)}, **options) as manager:
        proxy.spoil(throttle(waits, 700))
        manager.save(1)
        manager.wait()
    assert sum(waits) >= 700
    assert [each.step for each in distckpt.list_checkpoints(place.url, storage_options=place.options)] == [1]


@on("s3", "gcs", "azurite")
def test_a_pause_that_the_server_asks_for_is_kept(proxy, storage, waits):
    storage = storage.within(600)
    proxy.spoil(faults.refuse(503, "SlowDown", retry_after="45"), times=1)
    proxy.spoil(faults.refuse(429, retry_after=formatdate(time.time() + 300, usegmt=True)), times=1)
    proxy.spoil(faults.refuse(503, "SlowDown", retry_after="soon"), times=1)
    put(storage, "file")
    assert waits == [45, pytest.approx(270, abs=30), pytest.approx(0.3, abs=0.1)]
    proxy.spoil(faults.refuse(503, "SlowDown", retry_after="3600"))
    with pytest.raises(StorageError, match="asks for a pause of 3600 s"):
        get(storage, "file")
    assert len(waits) == 3


def test_a_failed_save_and_its_cleaning_up_together_stay_within_the_timeout(tmp_path, monkeypatch, waits):
    def job(rank):
        with CheckpointManager(tmp_path, {"mine": torch.full([3], rank)}, timeout=100) as manager:
            manager.save(1)
            with monkeypatch.context() as outage:

                def break_down(real, *args):
                    for name in ("open", "scandir", "unlink"):
                        intercept(outage, name, tmp_path, refusal(errno.EIO))
                    refusal(errno.EIO)(real)

                intercept(outage, "write", tmp_path / "step-00000002", break_down)
                with pytest.raises(StorageError, match=r"(?s)output error.*timeout=100.*step 1 is intact"):
                    manager.save(2)
            assert manager.save(2).step == 2
        return sum(waits)

    assert 90 < run_ranks(2, job)[0] <= 100


@on("gcs")
def test_a_silent_connection_is_replaced(proxy, storage, monkeypatch):
    put(storage, "file")
    monkeypatch.setattr(eventloop, "SILENCE", 0.3)
    proxy.spoil(faults.hang, times=1)
    assert get(storage, "file") == b"data"


@on("s3", "gcs", "azurite")
def test_a_silent_server_fails_a_call_at_its_timeout(proxy, storage):
    proxy.spoil(faults.hang)
    with pytest.raises(StorageError, match=r"did not answer in time.*timeout=0.5"):
        storage.within(0.5).listing()


@on("s3", "gcs")
def test_a_stuck_name_lookup_has_a_deadline_and_holds_up_no_other_storage(place, storage, monkeypatch):
    asked, released = threading.Event(), threading.Event()

    def look_up(host, *args, real=socket.getaddrinfo, **hints):
        if host == "localhost":
            asked.set()
            released.wait()
        return real("127.0.0.1", *args, **hints)

    put(storage, "file")
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    endpoint = place.options["endpoint_url"].replace("127.0.0.1", "localhost")
    stuck = open_directory(place.url, place.options | {"endpoint_url": endpoint})
    try:
        with pytest.raises(StorageError, match="did not answer in time"):
            stuck.within(1).listing()
        assert get(storage.within(60), "file") == b"data"
        assert asked.wait(60)
    finally:
        released.set()


def test_the_deadline_holds_while_the_loop_itself_is_blocked():
    released = threading.Event()

    async def block():
        released.wait()

    try:
        eventloop.submit(block)
        with pytest.raises(TimeoutError):
            eventloop.wait(eventloop.submit(lambda: asyncio.sleep(0)), 0.05)
    finally:
        released.set()


@on("s3")
def test_one_ranks_refused_credentials_are_the_error_at_start_up(place):
    def job(rank):
        with closing(faults.Proxy(place.options["endpoint_url"])) as proxy:
            if rank == 1:
                proxy.spoil(faults.refuse(403, "InvalidAccessKeyId"))
            options = {"storage_options": place.options | {"endpoint_url": proxy.endpoint}}
            state = {"mine": torch.full([3], rank)}
            for format in ("auto", "sharded"):
                with pytest.raises(StorageError, match=r"rank 1 .*InvalidAccessKeyId.*format='full'"):
                    CheckpointManager(place.url, state, format=format, **options)
            with CheckpointManager(place.url, state, format="full", **options) as manager:
                return manager.save(1).step

    assert run_ranks(2, job) == [1, 1]
