"""The calls that take no `timeout`, the commands and other tools' files, on storage that stops answering."""

import errno
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch

import distckpt
from distckpt import CheckpointManager, StorageError
from distckpt.cli import main
from distckpt.process import places
from distckpt.run import holds
from tests.support import servers
from tests.support.ranks import run_alone
from tests.support.retries import hurry_retries
from tests.support.stores import intercept, refusal
from tests.waiting.test_stalled_storage import EVERYTHING, stalled

STALL = "the storage made no progress"


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    mount = tmp_path_factory.mktemp("mount")
    model = torch.nn.Linear(3, 3)
    with CheckpointManager(mount / "run", {"model": model}) as manager:
        manager.save(1)
    torch.save(model.state_dict(), mount / "weights.pt")
    return mount


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(places, "TIMEOUT", 0.1)


@pytest.mark.parametrize(
    "call",
    [
        distckpt.read,
        distckpt.list_checkpoints,
        distckpt.watch,
        distckpt.pin,
        distckpt.unpin,
        lambda path: distckpt.add_metrics(path, {"loss": 1}),
        lambda path: distckpt.read(f"{path}/../run"),
        lambda path: distckpt.load(f"{path}/../run", {}, timeout=0.1),
    ],
)
def test_a_function_raises(mount, impatient, call):
    with stalled(mount, *EVERYTHING), pytest.raises(StorageError, match=STALL):
        call(mount / "run")


@pytest.mark.parametrize(
    "line",
    [
        *(f"{name} run" for name in ("ls", "inspect", "verify", "prune", "path", "watch")),
        "diff run run",
        "pin run --step 1",
        "unpin run --step 1",
        "add-metrics run loss=1 --step 1",
        "export run out.pt",
        "import weights.pt new",
    ],
)
def test_a_command_gives_status_3(mount, impatient, monkeypatch, capsys, line):
    monkeypatch.chdir(mount)
    with stalled(mount, *EVERYTHING):
        assert main(line.split()) == 3
    assert STALL in capsys.readouterr().err


def test_a_watcher_raises_when_the_storage_stops_later_and_its_hold_keeps_no_one_waiting(mount, monkeypatch):
    def job():
        monkeypatch.setattr(places, "TIMEOUT", 2)
        monkeypatch.setattr(holds, "_RELEASE_SECONDS", 0.1)
        watcher = distckpt.watch(mount / "run")
        assert next(watcher).step == 1
        with stalled(mount, *EVERYTHING), pytest.raises(StorageError, match=STALL):
            next(watcher)

    run_alone(job)


def test_a_call_that_hangs_in_one_place_holds_up_none_to_another(mount, tmp_path):
    with stalled(tmp_path, "lstat"):
        with pytest.raises(StorageError, match=STALL):
            CheckpointManager(tmp_path, {}, timeout=0.1)
        with CheckpointManager(mount / "other", {}, timeout=20) as manager:
            assert manager.save(1).committed


def test_no_thread_outlasts_a_call(mount):
    def job():
        distckpt.read(mount / "run")
        distckpt.list_checkpoints(mount / "run")
        distckpt.unpin(next(iter(list(distckpt.watch(mount / "run", timeout=0)))))
        assert main(["verify", str(mount / "run")]) == 0
        return [thread.name for thread in threading.enumerate()]

    assert run_alone(job) == ["MainThread"]


def test_the_command_exits_though_its_read_never_returns(mount):
    script = """if True:
        import os, sys, time, distckpt.cli, distckpt.process.places
        distckpt.process.places.TIMEOUT = 1
        os.preadv = lambda *_: time.sleep(10**6)
        sys.exit(distckpt.cli.main(["verify", sys.argv[1]]))
    """
    ended = subprocess.run([sys.executable, "-c", script, mount / "run"], capture_output=True, timeout=200)
    assert ended.returncode == 3 and STALL in ended.stderr.decode()


@pytest.mark.parametrize("archive", [True, False])
def test_an_outage_while_torchs_file_is_read_is_not_called_damage(tmp_path, monkeypatch, capsys, archive):
    torch.save({"weight": torch.ones(3)}, tmp_path / "a.pt", _use_new_zipfile_serialization=archive)
    hurry_retries(monkeypatch)
    intercept(monkeypatch, "preadv", tmp_path, refusal(errno.EIO))
    assert main(["verify", str(tmp_path / "a.pt")]) == 3
    assert "input/output error" in capsys.readouterr().err


MAPPED = """if True:
    import os, signal, sys, torch, distckpt
    from distckpt.convert.foreign import importing
    distckpt.process.places.TIMEOUT = 3
    file, server, root = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    model, commit = torch.nn.Linear(2000, 2000), importing._commit
    torch.save(model.state_dict(), file)

    def freeze(passed_on=None):
        os.kill(server, signal.SIGSTOP)
        return passed_on

    importing._commit = lambda *arguments: commit(*freeze(arguments))
    for call in (
        lambda: distckpt.load(file, {"model": model}, rename=freeze, timeout=3),
        lambda: importing.import_checkpoint(file, root),
    ):
        os.kill(server, signal.SIGCONT)
        try:
            call()
        except distckpt.StorageError as error:
            print(error)
"""


@pytest.mark.servers
def test_a_mapped_file_whose_mount_freezes_gives_an_error_and_the_process_exits(tmp_path):
    (tmp_path / "backing").mkdir()
    mount = servers._mount(tmp_path / "backing")
    (server,) = [each for each in psutil.Process().children() if mount in each.cmdline()]
    command = [sys.executable, "-c", MAPPED, f"{mount}/weights.pt", str(server.pid), tmp_path / "run"]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        said = job.communicate(timeout=60)[0]
    finally:
        os.kill(server.pid, signal.SIGCONT)
        job.kill()
    assert (job.returncode, said.count(f"weights.pt: {STALL}")) == (0, 2), said
    assert distckpt.list_checkpoints(tmp_path / "run") == []
