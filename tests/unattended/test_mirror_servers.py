"""The mirror in a bucket and on a FUSE mount."""

import os
import shutil
import signal
import threading

import pytest
import torch.distributed as dist

from distckpt import CheckpointManager, StorageError
from distckpt.storage import open_directory, paths
from tests.storage.proxy import Proxy, refuse
from tests.support.models import assert_same, build, train, whole
from tests.support.ranks import run_ranks, try_ranks
from tests.unattended.support import Run, eventually, steps_in

SERVERS = [pytest.param(name, marks=pytest.mark.servers) for name in ("seaweedfs", "rclone_mount")]


def die_after_a_data_file(monkeypatch, place, may_die):
    storage = open_directory(place.url, place.options)
    write = type(storage).write

    def write_and_die(self, path, *args):
        write(self, path, *args)
        if self.url() == storage.url() and path.endswith(".safetensors"):
            assert may_die.wait(60)
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(type(storage), "write", write_and_die)


@pytest.mark.parametrize("server", ["s3", *SERVERS])
def test_a_run_outlives_a_kill_mid_upload_and_a_wiped_or_damaged_root(root, request, monkeypatch, server):
    place = request.getfixturevalue(server)
    options = {"mirror": place.url, "storage_options": place.options, "keep_last": 1}

    def killed(rank):
        state = build("ddp")
        manager = CheckpointManager(root, state, format="sharded", **options)
        train(state)
        manager.save(1)
        manager.wait()
        die_after_a_data_file(monkeypatch, place, both_saved := threading.Event())
        train(state)
        manager.save(2)
        dist.barrier()  # the copy starts within `save`, where rank 1 would wait for a dead rank 0
        both_saved.set()
        if rank == 0:
            eventually(lambda: False)

    def restarted(rank):
        reference = build("ddp")
        expected = [train(reference) and whole(reference) for _ in range(2)]

        def check(root, step, source):
            state = build("ddp", seed=1)
            with CheckpointManager(root, state, **options) as manager:
                assert manager.resume() == step
                assert manager.latest().path.startswith(str(source))
            assert_same(whole(state), expected[step - 1])

        check(root.with_name("new machine"), 1, place.url)
        check(root, 2, root)
        if rank == 0:
            assert open_directory(place.url, place.options).listing().directories == ["step-00000002.1"]
            file = max(root.glob("*/optimizer/*"))
            file.write_bytes(file.read_bytes()[::-1])
        check(root, 2, place.url)
        if rank == 0:
            shutil.rmtree(root)
        check(root, 2, place.url)

    assert try_ranks(2, killed, launcher=True)[0].exitcode == -signal.SIGKILL
    assert sorted(open_directory(place.url, place.options).listing().directories) == [
        "step-00000001",
        "step-00000002",
    ]
    run_ranks(2, restarted)


def test_a_bucket_that_is_down_from_the_start_is_caught_up_with(root, s3, caplog):
    proxy = Proxy(s3.options["endpoint_url"])
    try:
        proxy.spoil(refuse(503, "ServiceUnavailable"))
        with Run(root, mirror=s3.url, storage_options=s3.options | {"endpoint_url": proxy.endpoint}) as run:
            assert "will be caught up with later" in caplog.text
            run.save(1)
            with pytest.raises(StorageError, match="step 1 did not reach the mirror"):
                run.wait()
            proxy.rules.clear()
    finally:
        proxy.close()
    assert steps_in(s3.url, s3.options) == [1]


def test_a_root_in_gcs_and_a_mirror_in_s3_each_take_their_own_options(gcs, s3):
    with Run(gcs.url, mirror=s3.url, storage_options={"gs": gcs.options, "s3": s3.options}) as run:
        run.save(1)
    assert steps_in(gcs.url, gcs.options) == steps_in(s3.url, s3.options) == [1]


@pytest.fixture
def options_for(monkeypatch):
    """What each place would be opened with. Nothing is contacted."""
    pytest.importorskip("s3fs")
    pytest.importorskip("gcsfs")
    given = {}

    def record(location, options=None):
        given[location] = options
        return open_directory(location, options)

    def route(locations, options):
        paths.open_directories(locations, options)
        return [given[location] for location in locations]

    monkeypatch.setattr(paths, "open_directory", record)
    return route


def test_options_go_only_to_the_kind_of_storage_that_they_are_for(options_for):
    keys, nested = {"key": "k", "secret": "s"}, {"client_kwargs": {"region_name": "r"}}
    assert options_for(["/runs", "s3://b/run"], keys) == [None, keys]
    assert options_for(["/runs", "s3://b/run"], nested) == [None, nested]
    assert options_for(["/runs", "s3a://b/run"], {"s3": keys}) == [None, keys]
    assert options_for(["s3://a/run", "s3://b/run"], keys) == [keys, keys]
    assert options_for(["gs://a/run", "s3://b/run"], keys) == [None, keys]
    assert options_for(["gs://a/run", "s3://b/run"], {"project": "p"}) == [{"project": "p"}, None]
    assert options_for(["gs://a/run", "s3://b/run"], {"gcs": {"token": "anon"}}) == [{"token": "anon"}, None]


@pytest.mark.parametrize("options", [{"token": "t"}, {"key": "k", "project": "p"}])
def test_options_that_could_be_for_either_place_are_refused(options_for, options):
    with pytest.raises(ValueError, match="by protocol"):
        options_for(["gs://a/run", "s3://b/run"], options)
