"""Whole jobs on two ranks, on each kind of storage."""

import io
import logging
import os
import re
import signal
import tempfile
import traceback
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distckpt
from distckpt import CheckpointManager, CheckpointPathError, StorageError
from distckpt.run import probe
from distckpt.storage import open_directory
from tests.storage import proxy as faults
from tests.storage.helpers import MIB, get, on
from tests.support.ranks import run_alone, run_ranks, try_ranks
from tests.support.servers import KEY, SECRET, TMPFS_BYTES, Place, unfinished_uploads

NOBODY = 65534


def train(rank, place, steps, format, killed_in=None):
    """Resume, and train with a save at each step. Returns where it began, what is kept, and the weights."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.5), torch.nn.Linear(16, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    torch.manual_seed(1 + rank)
    state = {"model": model, "optimizer": optimizer}
    with CheckpointManager(
        place.url, state, format=format, keep_last=2, storage_options=place.options
    ) as manager:
        resumed = manager.resume()
        for step in range(resumed + 1, steps + 1):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == killed_in and rank == 0:
                die_while_writing(type(open_directory(place.url, place.options)), "/optimizer/")
            manager.save(step)
        kept = [checkpoint.step for checkpoint in manager.checkpoints()]
    return resumed, kept, [parameter.full_tensor().tolist() for parameter in model.parameters()]


def die_while_writing(backend, fragment):
    write = backend.write

    def dying(content):
        yield next(iter(content()))
        os.kill(os.getpid(), signal.SIGKILL)

    backend.write = lambda self, path, content, size: write(
        self, path, (lambda: dying(content)) if fragment in path else content, size
    )


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    place = Place(str(tmp_path_factory.mktemp("uninterrupted")))
    return run_ranks(2, train, place, 5, "full")[0][2]


@on("local", "s3", "gcs", "bare_store", "drive", "seaweedfs", "rclone_mount", "minio", "azurite", "sftp")
@pytest.mark.parametrize("format", ["sharded", "full"])
def test_a_killed_job_resumes_exactly_and_leaves_no_leftovers(place, storage, format, uninterrupted):
    killed, _ = try_ranks(2, train, place, 5, format, 4, abandon=[1])
    assert killed.exitcode == -signal.SIGKILL, killed.trace
    assert sorted(storage.listing().directories) == [f"step-0000000{step}" for step in (2, 3, 4)]

    assert run_ranks(2, train, place, 5, format) == [(3, [4, 5], uninterrupted)] * 2
    checkpoints = distckpt.list_checkpoints(place.url, storage_options=place.options)
    assert sorted(f"{place.url}/{name}" for name in storage.listing().directories) == [
        c.path for c in checkpoints
    ]
    assert sum(info.size for info in storage.walk("").values()) == sum(c.size_bytes for c in checkpoints)
    if hasattr(place, "bin"):
        assert set(place.binned_sizes()) == {0}


@on("s3", "seaweedfs", "minio")
@pytest.mark.usefixtures("small_parts")
def test_the_next_save_aborts_the_upload_of_a_killed_one(place):
    def job(killed):
        weights = torch.ones(11 * MIB // 4 if killed else 1)
        with CheckpointManager(place.url, {"weights": weights}, storage_options=place.options) as manager:
            if killed:
                backend = type(open_directory(place.url, place.options))
                backend._complete_upload = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            manager.save(1 if killed else 2)

    try_ranks(1, lambda _: job(True), process_group=False)
    assert len(unfinished_uploads(place)) == 1
    run_alone(job, False)
    assert unfinished_uploads(place) == []


@on("s3", "gcs", "bare_store", "rclone_mount")
@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_save_file_creates_its_parents(place, name):
    url, weights = f"{place.url}/results/{name}", {"weight": torch.arange(5.0)}
    distckpt.save_file(weights, url, storage_options=place.options)
    data = get(open_directory(place.url, place.options), f"results/{name}")
    loaded = torch.load(io.BytesIO(data)) if name.endswith(".pt") else safetensors.torch.load(data)
    assert loaded["weight"].equal(weights["weight"])


@on("s3")
def test_an_outage_rolls_nothing_back_and_shows_no_credentials(place, storage):
    def job(rank):
        log = io.StringIO()
        logging.getLogger("distckpt").addHandler(logging.StreamHandler(log))
        logging.getLogger("distckpt").setLevel(logging.DEBUG)
        with closing(faults.Proxy(place.options["endpoint_url"])) as proxy:
            options = place.options | {"endpoint_url": proxy.endpoint}
            state = {"mine": torch.full([3], float(rank))}
            with CheckpointManager(place.url, state, format="sharded", storage_options=options) as manager:
                manager.save(1)
                newest = manager.save(2)
                if rank == 1:
                    proxy.spoil(faults.refuse(403, "AccessDenied", "{headers} " + SECRET))
                for call in (manager.resume, lambda: manager.save(3)):
                    with pytest.raises(StorageError, match=r"rank 1 .*AccessDenied") as caught:
                        call()
                    log.write("".join(traceback.format_exception(caught.value)))
                proxy.rules.clear()
                assert manager.resume() == 2
        return log.getvalue() + repr(manager) + repr(newest)

    shown = "".join(run_ranks(2, job)).encode() + b"".join(get(storage, path) for path in storage.walk(""))
    assert b"saved step 2" in shown
    assert KEY.encode() not in shown
    assert SECRET.encode() not in shown


@on("small_tmpfs")
@pytest.mark.parametrize("format", ["sharded", "full"])
@pytest.mark.parametrize("foreseen", [True, False], ids=["foreseen", "midway"])
def test_a_full_disk_fails_on_all_ranks_and_costs_no_checkpoint(place, storage, format, foreseen):
    size = TMPFS_BYTES * 3 // 8
    filler = Path(place.url).parent / "filler"

    def job(rank):
        if not foreseen:
            os.statvfs = lambda _: os.statvfs_result([0] * 10)
        mine = torch.full([size // 8], float(rank))
        with CheckpointManager(place.url, {"mine": mine}, format=format, keep_last=1) as manager:
            manager.save(1)
            before = storage.walk("")
            if rank == 0:
                filler.write_bytes(bytes(size))
            with pytest.raises(StorageError) as caught:
                manager.save(2)
            torch.distributed.barrier()
            assert (storage.walk(""), manager.resume()) == (before, 1)
            if rank == 0:
                filler.unlink()
            manager.save(2)
        return str(caught.value)

    for message in run_ranks(2, job):
        assert "step 1 is intact" in message
        assert (".safetensors" in message) != foreseen
        assert size <= int(re.search(r"(\d+) bytes", message)[1]) < size * 1.1
    assert storage.listing() == (["step-00000002"], [])


@pytest.fixture
def shared_directory():
    """A directory that an unprivileged user can reach, as pytest's own are not."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o777)
        yield Path(directory)


@contextmanager
def unprivileged():
    """Root may write anywhere, so it becomes nobody."""
    if os.getuid() == 0:
        os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(os.getuid())


def test_denied_permission_fails_on_all_ranks_and_costs_no_checkpoint(shared_directory):
    def job(rank):
        state = {"mine": torch.full([1000], float(rank))}
        with CheckpointManager(shared_directory, state, format="sharded", keep_last=1) as manager:
            manager.save(1)
            shared_directory.chmod(0o555)
            with unprivileged(), pytest.raises(StorageError) as caught:
                manager.save(2)
            with unprivileged(), pytest.raises(StorageError, match="permission denied"):
                CheckpointManager(shared_directory, state)
            with unprivileged():
                assert distckpt.load(shared_directory, state).step == 1
            torch.distributed.barrier()
            assert os.listdir(shared_directory) == ["step-00000001"]
            shared_directory.chmod(0o777)
            manager.save(2)
        return str(caught.value)

    for message in run_ranks(2, job):
        assert re.search(r"(?s)rank 0 .*permission denied.*step 1 is intact.*\d+ bytes", message)
        assert "tried" not in message


def test_an_unreadable_checkpoint_is_not_taken_for_a_damaged_one(shared_directory):
    def job():
        with CheckpointManager(shared_directory, {"weights": torch.ones(3)}) as manager:
            manager.save(1)
            newest = Path(manager.save(2).path)
            for hidden in (newest, newest / "manifest.json", *newest.glob("weights/*")):
                mode = hidden.stat().st_mode
                hidden.chmod(0)
                with unprivileged(), pytest.raises(StorageError, match="permission denied"):
                    distckpt.load(shared_directory, {"weights": torch.ones(3)})
                hidden.chmod(mode)
            return manager.resume()

    assert run_alone(job) == 2


def test_an_unmounted_drive_is_refused_on_all_ranks(unmounted_drive, tmp_path):
    def job(rank):
        with pytest.raises(CheckpointPathError, match="not mounted"):
            CheckpointManager(unmounted_drive.url, {"weights": torch.ones(3)})
        with pytest.raises(CheckpointPathError, match="not mounted"):
            distckpt.save_file({"weights": torch.ones(3)}, f"{unmounted_drive.url}/model.pt")

    run_ranks(2, job)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("retention", "warns"),
    [
        ({"keep_last": 1}, True),
        ({"keep_best": 1, "metric": "loss"}, True),
        ({"keep_last": 2}, False),
        ({}, False),
    ],
)
def test_keeping_one_checkpoint_on_drive_earns_a_warning(drive, tmp_path, caplog, retention, warns):
    for root in (tmp_path / "disk", drive.url):
        CheckpointManager(root, {"weights": torch.ones(3)}, **retention).close()
    assert caplog.text.count("syncs late") == warns


@on("rclone_mount")
def test_what_is_removed_at_once_stays_removed(storage):
    storage.make_directory("")
    for number in range(100):
        probe.take_back(storage, probe.leave(storage))
        with pytest.raises(ValueError, match="announced"):
            storage.write(str(number), lambda: [b"data"], 3)
    assert storage.listing() == ([], [])
