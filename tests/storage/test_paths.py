"""Paths as users type them."""

import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from distckpt import CheckpointManager
from distckpt.errors import CheckpointPathError
from distckpt.storage import open_directory, open_file, require_directory
from distckpt.storage.credentials import without_credentials
from tests.storage.helpers import CHECKOUT


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def test_every_spelling_of_a_directory_is_one_absolute_path(tmp_path):
    spellings = ["runs/a", "./runs//a/", Path("runs/a"), "~/runs/a", Path("~/runs/a"), "runs/b/../a"]
    spellings += [f"file://{tmp_path}/runs/a/", f"file://localhost{tmp_path}/runs/a", "file://~/runs/a"]
    storages = [open_directory(spelling) for spelling in spellings]
    os.chdir("/")
    assert {storage.url() for storage in storages} == {f"{tmp_path}/runs/a"}
    assert os.listdir(tmp_path) == []


def test_a_root_whose_path_is_not_text_is_refused_and_a_link_to_it_is_not(tmp_path):
    (tmp_path / "caf\udce9").mkdir()
    (tmp_path / "cafe").symlink_to("caf\udce9")
    with pytest.raises(CheckpointPathError, match="not valid UTF-8"):
        CheckpointManager("caf\udce9/run", {})
    with CheckpointManager("cafe/run", {}) as manager:
        assert manager.save(1).step == manager.resume() == 1


def test_dot_dot_after_a_link_means_what_it_does_to_the_shell(tmp_path):
    (tmp_path / "disk/code").mkdir(parents=True)
    (tmp_path / "code").symlink_to("disk/code")
    assert open_directory("code/../runs").url() == f"{tmp_path}/disk/runs"


@pytest.mark.parametrize(
    "name", ["2026-01-01T10:30:00/run", "lr:0.1/run", "a::b", "trial:/run", " run ", "$HOME"]
)
def test_colons_and_other_text_do_not_make_a_url(tmp_path, name):
    assert open_directory(name).url() == f"{tmp_path}/{name}"


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("", "empty"),
        ("  ", "empty"),
        ("runs/a\0", "NUL"),
        (Path("gs://bucket/run"), '"gs://bucket/run"'),
        ("/home/me/s3:/bucket/run", '"s3://bucket/run"'),
        (Path("memory://run"), '"memory://run"'),
        (Path("file:///data/run"), '"file:///data/run"'),
        ("s4://bucket/run", "unknown protocol 's4'"),
        ("s3://", "names no place"),
        ("simplecache::s3://bucket/run", "Use s3://bucket/run"),
    ],
)
def test_unusable_paths_are_refused(location, message):
    for attempt in (lambda: open_directory(location), lambda: open_file(location, for_writing=True)):
        with pytest.raises(CheckpointPathError, match=message):
            attempt()


@pytest.mark.parametrize("location", [None, 5, b"runs", ["runs"]])
def test_what_is_no_path_is_a_type_error(location):
    with pytest.raises(TypeError, match=type(location).__name__):
        open_directory(location)


@pytest.mark.parametrize(
    ("protocol", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs.core", "gcs")]
)
def test_a_missing_client_names_the_extra(monkeypatch, protocol, package, extra):
    monkeypatch.delitem(sys.modules, f"distckpt.storage.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(CheckpointPathError, match=rf'pip install "distckpt\[{extra}\]"'):
        open_directory(f"{protocol}://bucket/run")


@pytest.mark.parametrize(
    "name", ["model.pt", "a.pth", "a.bin", "last.CKPT", "a.safetensors", "a.pkl", "a.pth.tar"]
)
def test_a_new_root_named_like_weights_is_refused_for_writing(tmp_path, name):
    storage = open_directory(name)
    with pytest.raises(CheckpointPathError, match=f"such as {tmp_path}/{name.split('.')[0]}-checkpoints"):
        require_directory(storage, for_writing=True)
    require_directory(storage, for_writing=False)
    os.mkdir(name)
    require_directory(storage, for_writing=True)


@pytest.mark.parametrize("name", ["runs/gpt-1.5b", "v1.0", "model.pt/run", "bin", "runs/.ckpt"])
def test_other_dots_are_fine_and_nothing_is_created(tmp_path, name):
    require_directory(open_directory(name), for_writing=True)
    assert os.listdir(tmp_path) == []


def test_a_link_to_nowhere_is_not_a_place_for_a_root():
    os.symlink("unmounted/disk", "runs")
    with pytest.raises(CheckpointPathError, match="a link that leads nowhere"):
        require_directory(open_directory("runs/gpt"), for_writing=True)


@pytest.mark.parametrize("location", ["results/TPU/", "results/TPU/.", ".", "~", "/"])
def test_a_directory_is_not_a_file(tmp_path, location):
    with pytest.raises(CheckpointPathError, match=r"names a directory.*/model.pt"):
        open_file(location, for_writing=True)
    assert os.listdir(tmp_path) == []


def test_a_pipe_is_not_replaced_by_a_file():
    os.mkfifo("pipe")
    with pytest.raises(CheckpointPathError, match="regular file"):
        open_file("pipe", for_writing=True)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:hunter2@host/run", "sftp://host/run"),
        ("sftp://me:p@ss@host:22/pass@1", "sftp://host:22/pass@1"),
        ("s3://KEY:se/cr+et@bucket/run", "s3://bucket/run"),
        ("ftp://me@example.org:hunter2@host/run", "ftp://host/run"),
        ("https://token@host/run", "https://host/run"),
        ("https://host/run?sv=1&sig=abc%3D", "https://host/run?sv=1&sig=***"),
        ("abfs://container@account.example/run", None),
        ("hdfs://host:8020/runs/pass@1", None),
        ("s3://bucket/10:30/pass@1", None),
    ],
)
def test_urls_are_shown_without_credentials(url, shown):
    assert without_credentials(url) == (shown or url)


@pytest.mark.parametrize(
    "url",
    [
        "s3://KEY:hunter2/x@bucket/run",
        "s4://me:hunter2@b",
        "s3:/me:hunter2@b/run",
        "ftp://me:hunter2/x@host/run",
    ],
)
def test_a_refused_url_does_not_show_its_password(url):
    with pytest.raises(CheckpointPathError) as caught:
        open_directory(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_local_paths_need_neither_torch_nor_fsspec(tmp_path):
    program = (
        "import sys; from distckpt.storage import open_directory; open_directory(sys.argv[1]).listing(); "
        "print(sorted({'torch', 'fsspec', 'numpy'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=CHECKOUT, text=True)
    assert output.strip() == "[]"
