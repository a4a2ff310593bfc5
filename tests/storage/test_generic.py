"""fsspec file systems that have no backend of their own."""

import os
import socket
import traceback

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from distckpt.errors import StorageError
from distckpt.storage import MissingFileError, open_directory
from tests.storage.helpers import get, operations, put


class Server(LocalFileSystem):
    """Stands for SFTP and its like: real directories, links and renames behind a login."""

    protocol = "testserver"
    logins = ()
    outages = ()

    def __init__(self, password, **options):
        super().__init__(**options)
        self.logins.append(password)
        if self.outages:
            raise self.outages.pop()

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"] if "://" in path else path

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": fsspec.utils.infer_storage_options(url)["password"]}


fsspec.register_implementation(Server.protocol, Server)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(Server, "logins", [])
    monkeypatch.setattr(Server, "outages", [])
    return open_directory(f"testserver://me:hunter2@host{tmp_path}/run")


def test_a_password_in_the_url_reaches_the_server_and_nothing_else(server, tmp_path, caplog):
    assert (server.url(), Server.logins) == (f"testserver://host{tmp_path}/run", [])
    Server.outages += [PermissionError("me:hunter2 may not"), ConnectionResetError("hunter2 was cut off")]
    with pytest.raises(StorageError, match="may not") as caught:
        server.listing()
    assert Server.logins == ["hunter2"] * 2
    assert "was cut off" in caplog.text
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_a_broken_connection_is_made_anew(server, monkeypatch):
    put(server, "file")
    failures, real = [ConnectionResetError()], Server.cat_file

    def cat_file(*args, **options):
        if failures:
            raise failures.pop()
        return real(*args, **options)

    monkeypatch.setattr(Server, "cat_file", cat_file)
    assert (get(server, "file"), len(Server.logins)) == (b"data", 2)


def test_a_refusal_disguised_as_a_missing_file_is_seen_through(server, monkeypatch):
    def disguised(*args, **options):
        raise FileNotFoundError from PermissionError("forbidden")

    for name in ("ls", "info", "open", "rm_file"):
        monkeypatch.setattr(Server, name, disguised)
    for operation in operations(server):
        with pytest.raises(StorageError, match="forbidden") as caught:
            operation()
        assert not isinstance(caught.value, MissingFileError)


def test_removing_what_is_gone_is_fine_however_the_server_words_it(server, monkeypatch):
    def refuse(*args):
        raise RuntimeError("550 failed")

    put(server, "file")
    monkeypatch.setattr(Server, "rm_file", refuse)
    server.remove(["gone"])
    with pytest.raises(StorageError, match="550 failed"):
        server.remove(["file"])


def test_a_url_is_not_cut_at_a_question_mark_or_hash(server, tmp_path):
    put(open_directory(f"testserver://me:pass#word@host{tmp_path}/run?a#1"), "file")
    assert (os.listdir(tmp_path), Server.logins) == (["run?a#1"], ["pass#word"])


def test_publish_renames_where_the_server_can(server, tmp_path):
    put(server, "file")
    with open(tmp_path / "run/file", "rb") as old:
        server.publish("file", lambda: [b"new"])
        assert (old.read(), get(server, "file"), server.listing().files) == (b"data", b"new", ["file"])


def test_with_neither_rename_nor_copy_files_are_created_but_not_replaced(server, monkeypatch):
    monkeypatch.setattr(Server, "mv", fsspec.AbstractFileSystem.mv)
    monkeypatch.setattr(Server, "cp_file", fsspec.AbstractFileSystem.cp_file)
    server.make_directory("")
    server.publish("file", lambda: [b"data"])
    with pytest.raises(StorageError, match="remove it first"):
        server.publish("file", lambda: [b"new"])
    assert not server.duplicate("file", "copy")
    assert (get(server, "file"), server.listing().files) == (b"data", ["file"])


def test_nothing_is_removed_through_a_link(server, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/file").touch()
    server.make_directory("step")
    (tmp_path / "run/step/model").symlink_to(tmp_path / "mine")
    assert (server.listing("step"), server.walk("step")) == ((["model"], []), {})
    server.remove(["step/model/file"])
    server.remove_directory("step")
    assert (os.listdir(tmp_path / "run"), os.listdir(tmp_path / "mine")) == ([], ["file"])


def test_a_web_server_that_is_down_does_not_look_empty():
    pytest.importorskip("aiohttp")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        storage = open_directory(f"http://127.0.0.1:{deaf.getsockname()[1]}/run")
        for operation in (storage.exists, storage.listing, lambda: get(storage, "file")):
            with pytest.raises(StorageError, match="Cannot connect") as caught:
                operation()
            assert not isinstance(caught.value, MissingFileError)
