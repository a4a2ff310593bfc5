"""Where object stores differ: logins, deletes, versions, names of buckets, and answers that prove nothing."""

import inspect
import re
from urllib.parse import urlsplit

import pytest
import torch

from distckpt import CheckpointManager, StorageError
from distckpt.storage import eventloop, objects, open_directory, transfers
from tests.storage import proxy as faults
from tests.storage.helpers import MIB, get, noise, on, put, through_one_buffer
from tests.support.servers import BUCKET, KEY, SECRET, s3_client

pytestmark = pytest.mark.usefixtures("small_parts")


@on("s3", "minio")
def test_a_refreshed_credentials_file_is_read_again(proxy, place, tmp_path, monkeypatch):
    def log_in(key):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")

    def expire(exchange):
        old = "AKIAOLD" in exchange.headers["Authorization"]
        (faults.refuse(400, "ExpiredToken") if old else faults.pass_on)(exchange)

    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    log_in("AKIAOLD")
    proxy.spoil(expire)
    storage = open_directory(place.url, {"endpoint_url": proxy.endpoint}).within(600)
    with pytest.raises(StorageError, match="ExpiredToken"):
        put(storage, "file")
    assert len(proxy.requests) == 2
    log_in(KEY)
    put(storage, "file")
    assert get(storage, "file") == b"data"


@on("s3", "gcs", "minio", "azurite")
@pytest.mark.parametrize("size", [4, 6 * MIB])
def test_an_empty_200_to_any_request_is_not_taken_for_a_success(proxy, storage, size):
    def round_trip(name):
        storage.publish(name, through_one_buffer(noise(size)))
        assert storage.duplicate(name, f"{name}-copy")
        assert get(storage, f"{name}-copy") == noise(size)

    round_trip("whole")
    for skipped in range(len(proxy.requests)):
        proxy.spoil(faults.pass_on, times=skipped)
        proxy.spoil(faults.answer_nothing, times=1)
        round_trip(str(skipped))
        assert proxy.rules[-1].times == 0


@on("s3", "gcs", "seaweedfs", "minio")
def test_deletes_go_in_batches(proxy, storage, monkeypatch):
    monkeypatch.setattr(storage, "keys_per_delete", 4)
    names = [f"step/{name}" for name in ("a b", "é&<", "%41", "+", *"1234")]
    for name in [*names, "kept"]:
        put(storage, name)
    proxy.requests.clear()
    storage.remove(names)
    assert [request.split()[0] for request in proxy.requests] == ["POST"] * 2
    assert list(storage.walk("")) == ["kept"]


@on("s3", "gcs", "azurite")
@pytest.mark.parametrize(
    "fault", [faults.refuse(501, "NotImplemented"), faults.answer_nothing], ids=["501", "200"]
)
def test_what_a_batch_does_not_delete_goes_key_by_key(proxy, storage, fault):
    for name in "ab":
        put(storage, name)
    proxy.spoil(fault, "POST")
    storage.remove(["a", "b", "never-there"])
    assert storage.listing() == ([], [])
    proxy.spoil(faults.refuse(403, "AccessDenied", "may not delete"), "DELETE")
    with pytest.raises(StorageError, match=r"could not remove .*/a: .*may not delete"):
        storage.remove(["a", "b"])


@on("versioned_minio")
def test_requests_for_each_save_do_not_grow_in_a_versioned_bucket(proxy, place):
    counts = []
    for steps in (range(1, 9), range(9, 14)):  # a second job finds what the first has pruned
        state = {"weights": torch.ones(3)}
        with CheckpointManager(place.url, state, keep_last=1, storage_options=place.options) as manager:
            assert manager.resume() == steps[0] - 1
            for step in steps:
                proxy.requests.clear()
                manager.save(step)
                counts.append(len(proxy.requests))
    assert max(counts[2:8] + counts[10:]) <= counts[2]
    versions = s3_client(place).list_object_versions(Bucket=place.url.split("/")[2])
    assert versions["DeleteMarkers"]


@on("s3")
def test_an_access_point_stands_for_a_bucket(proxy, place):
    arn = "arn:aws:s3:us-east-1:123456789012:accesspoint/training"
    hosts = set()

    def resolve(exchange):
        url = urlsplit(exchange.path)
        hosts.add(url.hostname)
        exchange.path = f"/{BUCKET}{url.path}?{url.query}"
        exchange.headers.replace_header("Host", "127.0.0.1")
        faults.pass_on(exchange)

    proxy.spoil(resolve)
    # The access point becomes part of the host's name, which only the proxy may resolve.
    route = {"endpoint_url": "http://s3.localhost", "config_kwargs": {"proxies": {"http": proxy.endpoint}}}
    url = f"s3://{arn}/{place.url.split('/', 3)[3]}/me@home"
    storage = open_directory(url, place.options | route)
    put(storage, "step/file")
    assert (storage.url(), storage.listing(), get(storage, "step/file")) == (url, (["step"], []), b"data")
    assert [host.startswith("training-123456789012.") for host in hosts] == [True]
    proxy.rules.clear()
    assert list(open_directory(place.url, place.options).walk("")) == ["me@home/step/file"]


def test_an_outposts_access_point_is_not_cut_at_its_slashes():
    pytest.importorskip("s3fs")
    arn = "arn:aws:s3-outposts:us-east-1:123456789012:outpost/op-01/accesspoint/training"
    storage = open_directory(f"s3://{arn}/run")  # contacts nothing
    assert (storage._bucket, storage._key("file")) == (arn, "run/file")


@on("s3")
def test_a_long_stream_reaches_a_server_that_takes_only_equal_parts(proxy, storage, monkeypatch):
    sizes, refused = {}, []

    def note(exchange):
        sizes[int(re.search(r"partNumber=(\d+)", exchange.path)[1])] = len(exchange.body)
        faults.pass_on(exchange)

    def complete(exchange):
        if exchange.command == "POST" and len({sizes[number] for number in range(1, len(sizes))}) > 1:
            refused.append(sizes.copy())
            sizes.clear()
            faults.refuse(400, "InvalidPart", "All non-trailing parts must have the same length.")(exchange)
        else:
            faults.pass_on(exchange)

    monkeypatch.setattr(objects, "_MOST_PARTS", 3)  # so that the parts grow from the second on
    proxy.spoil(note, "partNumber")
    proxy.spoil(complete, "uploadId")
    data = noise(3 * transfers.PART_BYTES + 1)
    storage.publish("file", through_one_buffer(data))
    assert len(refused) == 1
    assert get(storage, "file") == data


@on("secure_minio")
@pytest.mark.parametrize("size", [4, 6 * MIB])
def test_over_tls_data_goes_as_it_is_and_the_server_checks_it(storage, size):
    """It fails if botocore changes how it is told where a checksum goes."""
    sent = []

    def spoil_the_first(request, **_):
        if request.method == "PUT" and not sent:
            request.headers.replace_header("x-amz-checksum-crc32", "AAAAAA==")
            sent.append(None)

    def note(request, **_):
        if request.method == "PUT":
            sent.append((request.headers["X-Amz-Content-SHA256"], "Content-Encoding" in request.headers))

    put(storage, "first")
    client = eventloop.this_loop().clients.get(storage._client_id)
    client._s3.meta.events.register("before-sign.s3", spoil_the_first)
    client._s3.meta.events.register("before-send.s3", note)
    try:
        put(storage, "file", noise(size))
    finally:
        del eventloop.this_loop().clients[storage._client_id]
    parts = 1 + size // (5 * MIB)
    assert sent[1:] == [(b"UNSIGNED-PAYLOAD", False)] * (parts + 1)
    assert get(storage, "file") == noise(size)


def test_s3fs_still_has_the_private_parts_that_we_call():
    s3fs = pytest.importorskip("s3fs")
    client = s3fs.S3FileSystem(key=KEY, secret=SECRET, asynchronous=True, skip_instance_cache=True)
    assert inspect.iscoroutinefunction(client._call_s3), "s3fs has changed: see distckpt/storage/s3.py"
    inspect.signature(client._call_s3).bind("get_object", client.req_kw, Bucket="bucket")
    assert (client.req_kw, client.s3_additional_kwargs, type(client.retries)) == ({}, {}, int)


@on("s3")
def test_s3fs_makes_one_attempt_and_hands_over_the_servers_answer(proxy, storage):
    proxy.spoil(faults.refuse(503, "SlowDown", retry_after="3600"))
    with pytest.raises(StorageError, match=r"\(SlowDown\).*3600"):
        storage.listing()
    assert len(proxy.requests) == 1, "s3fs has changed: see distckpt/storage/s3.py"


@on("gcs")
def test_gcsfs_still_has_the_private_parts_that_we_call(place):
    from gcsfs.core import GCSFileSystem
    from google.oauth2.credentials import Credentials

    options = place.options | {"token": Credentials("test-only"), "requester_pays": True}
    client = GCSFileSystem(**options, asynchronous=True, skip_instance_cache=True)
    changed = "gcsfs has changed: see distckpt/storage/gcs.py"
    assert inspect.iscoroutinefunction(client._set_session), changed
    assert client._location == place.options["endpoint_url"], changed
    assert client._get_params({"a": 1, "b": None}) == {"a": 1, "userProject": "test"}, changed
    assert client._get_headers({"A": "b"}).items() >= {"A": "b", "authorization": "Bearer test-only"}.items()
    assert callable(GCSFileSystem.close_session), changed


@on("minio")
def test_requests_for_each_save_do_not_grow_where_deleting_is_forbidden(proxy, place, caplog):
    for request in ("DELETE", "?delete"):
        proxy.spoil(faults.refuse(403, "AccessDenied"), request)
    counts, state = [], {"weights": torch.ones(3)}
    with CheckpointManager(place.url, state, keep_last=1, storage_options=place.options) as manager:
        for step in range(1, 11):
            proxy.requests.clear()
            manager.save(step)
            counts.append(len(proxy.requests))
        assert manager.resume() == 10
    assert max(counts[5:]) <= max(counts[:5]), counts
    assert "AccessDenied" in caplog.text
