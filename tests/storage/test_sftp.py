"""A real SFTP server, over a connection that breaks."""

import socket
import threading
from contextlib import closing

import paramiko
import pytest
import torch

from distckpt import CheckpointManager, StorageError
from distckpt.storage import eventloop, open_directory
from tests.core.helpers import raiser
from tests.storage.helpers import MIB, get, noise, on, operations, put, read_range
from tests.storage.proxy import Relay
from tests.unattended.support import eventually

pytestmark = on("sftp")


@pytest.fixture
def relay(place):
    with closing(Relay(place.options["port"])) as started:
        place.options["port"] = started.port
        yield started


def test_saves_go_on_after_the_connection_is_dropped(relay, place):
    state = {"weights": torch.zeros(3)}
    with CheckpointManager(place.url, state, keep_last=1, storage_options=place.options) as manager:
        for step in (1, 2):
            state["weights"] += 1
            manager.save(step)
            relay.cut()
        state["weights"].zero_()
        assert (manager.resume(), state["weights"].tolist()) == (2, [2.0] * 3)


def test_every_operation_reconnects(relay, storage):
    put(storage, "file")
    for operation in operations(storage):
        relay.cut_after = 0
        operation()
        assert relay.cut_after > 0
    assert storage.listing() == ([], [])


def test_a_transfer_that_is_cut_off_starts_again(relay, storage):
    relay.cut_after = MIB // 2
    put(storage, "file", noise(MIB))
    relay.cut_after = MIB // 2
    assert read_range(storage, "file", 0, MIB) == noise(MIB)
    assert relay.cut_after > MIB


def test_a_write_outlives_a_break_that_another_call_has_mended(relay, storage):
    breaks = [relay.cut]

    def content():
        yield noise(1 << 16)
        while breaks:
            breaks.pop()()
            storage.listing()
        yield noise(1 << 16)

    storage.write("file", content, 1 << 17)
    assert get(storage, "file") == noise(1 << 16) * 2


def test_a_connection_that_falls_silent_is_replaced(relay, place, monkeypatch):
    monkeypatch.setattr(eventloop, "SILENCE", 1)
    storage = open_directory(place.url, place.options).within(60)
    put(storage, "file")
    relay.mute()
    assert get(storage, "file") == b"data"


def test_a_wrong_password_fails_at_once(place):
    with pytest.raises(StorageError, match="Authentication failed") as caught:
        open_directory(place.url, place.options | {"password": "not-the-password"}).listing()
    assert "tried" not in str(caught.value)


@pytest.mark.parametrize("key", [None, "unknown"])
def test_a_login_with_no_usable_key_fails_at_once_and_leaves_no_connection(place, tmp_path, key):
    options = place.options | {"password": None}
    if key:
        paramiko.ECDSAKey.generate().write_private_key_file(tmp_path / key)
        options["key_filename"] = str(tmp_path / key)
    before = set(threading.enumerate())
    with pytest.raises(StorageError, match="could not log in") as caught:
        open_directory(place.url, options).within(600).listing()
    assert "tried" not in str(caught.value)
    eventually(lambda: set(threading.enumerate()) <= before)


def test_a_name_server_that_does_not_answer_is_asked_again(place, monkeypatch):
    failures = [socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")]

    def look_up(*args, real=socket.getaddrinfo):
        if failures:
            raise failures.pop()
        return real(*args)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert open_directory(place.url, place.options).listing() == ([], []) and not failures


def test_a_server_with_only_the_plain_rename_takes_checkpoints_and_replaces_no_file(place, monkeypatch):
    monkeypatch.setattr(paramiko.SFTPClient, "posix_rename", raiser(OSError("Operation unsupported")))
    with CheckpointManager(place.url, {}, keep_last=1, storage_options=place.options) as manager:
        manager.save(1)
        manager.save(2)
        assert manager.resume() == 2
    storage = open_directory(place.url, place.options)
    storage.publish("file", lambda: [b"old"])
    with pytest.raises(StorageError, match="refuses the rename"):
        storage.publish("file", lambda: [b"new"])
    assert get(storage, "file") == b"old" and storage.listing().files == ["file"]
