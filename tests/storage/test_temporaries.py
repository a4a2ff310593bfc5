"""What a killed `publish` leaves is swept by the next, and a live writer's file is not."""

import os
import signal
import time

import pytest

from distckpt.storage import open_directory, posix
from tests.storage.test_generic import Server
from tests.support.ranks import run_alone, try_ranks


@pytest.fixture(params=["", f"{Server.protocol}://me:secret@host"], ids=["local", "fsspec"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(Server, "logins", [])
    return open_directory(f"{request.param}{tmp_path}")


def kill_a_writer(folder):
    def content():
        yield b"half"
        os.kill(os.getpid(), signal.SIGKILL)

    try_ranks(1, lambda _: folder.publish("killed", content), process_group=False)


def test_the_next_publish_sweeps_up_after_a_killed_one(folder, tmp_path):
    kill_a_writer(folder)
    assert len(os.listdir(tmp_path)) == 1
    folder.publish("file", lambda: [b"data"])
    assert os.listdir(tmp_path) == ["file"]


def test_a_live_writer_is_not_disturbed(folder, tmp_path):
    attempts = []

    def content():
        attempts.append(1)
        yield b"first, "
        run_alone(folder.publish, "file", lambda: [b"a rival's"])
        yield b"last"

    folder.publish("file", content)
    assert ((tmp_path / "file").read_bytes(), attempts) == (b"first, last", [1])


def test_another_machines_file_goes_only_after_a_long_silence(folder, tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "another-node")
        kill_a_writer(folder)
    (theirs,) = tmp_path.iterdir()
    (users := tmp_path / ".distckpt-tmp-notes").touch()
    folder.publish("file", lambda: [b"data"])
    assert theirs.exists()
    for file in (theirs, users):
        os.utime(file, (time.time() - posix.SILENT_SECONDS - 1,) * 2)
    folder.publish("file", lambda: [b"data"])
    assert sorted(os.listdir(tmp_path)) == [users.name, "file"]
