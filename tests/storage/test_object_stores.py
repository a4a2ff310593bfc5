"""S3, GCS and Azure over a bad network, behind refusing servers, and after a kill."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from distckpt.errors import CheckpointPathError, StorageError
from distckpt.storage import (
    MissingFileError,
    StorageFullError,
    eventloop,
    open_directory,
    open_file,
    require_directory,
    retry,
    transfers,
)
from tests.storage import proxy as faults
from tests.storage.helpers import (
    CHECKOUT,
    MIB,
    get,
    noise,
    on,
    operations,
    put,
    read_range,
    through_one_buffer,
)
from tests.support.ranks import run_alone, run_ranks, try_ranks
from tests.support.servers import BUCKET, KEY, SECRET, s3_client, unfinished_uploads

pytestmark = pytest.mark.usefixtures("small_parts")

LARGE = 11 * MIB
PASSING = {
    "500": faults.refuse(500, "InternalError"),
    "502 from a gateway": lambda exchange: exchange.reply(502, [], b"<html>Bad Gateway"),
    "503": faults.refuse(503, "SlowDown"),
    "429": faults.refuse(429, "TooManyRequests"),
    "reset": faults.reset,
}


def assert_all_fail_as_storage_errors(storage, match):
    for operation in operations(storage):
        with pytest.raises(StorageError, match=f"^could not .* {storage.url()}.*{match}") as caught:
            operation()
        assert not isinstance(caught.value, MissingFileError)


@on("s3", "gcs", "azurite")
@pytest.mark.parametrize("fault", PASSING.values(), ids=PASSING)
def test_every_operation_outlasts_a_passing_fault(proxy, storage, fault):
    put(storage, "file")
    for operation in operations(storage):
        proxy.spoil(fault, times=2)
        operation()
        assert proxy.rules[-1].times == 0
    assert storage.listing() == ([], [])


@on("s3", "gcs", "seaweedfs")
def test_each_request_of_a_large_transfer_may_fail_and_the_content_is_read_once(proxy, storage):
    calls = []

    def content():
        calls.append(1)
        return through_one_buffer(noise(LARGE))()

    proxy.spoil(faults.refuse(503, "SlowDown"), "POST", times=1)
    proxy.spoil(faults.reset, "PUT", times=3)
    proxy.spoil(faults.refuse(500, "InternalError"), "PUT", times=1)
    storage.write("file", content, LARGE)
    proxy.spoil(faults.cut_the_reply, "GET", times=3)
    assert read_range(storage, "file", 0, LARGE) == noise(LARGE)
    assert calls == [1]
    assert [rule.times for rule in proxy.rules] == [0] * 4


@on("s3", "gcs", "seaweedfs")
def test_an_upload_survives_the_loss_of_its_last_reply(proxy, storage):
    if storage.url().startswith("gs:"):
        proxy.spoil(faults.lose_the_reply, f"/{LARGE}", times=1)
    else:
        proxy.spoil(faults.pass_on, "POST", times=1)
        proxy.spoil(faults.lose_the_reply, "POST", times=1)
    put(storage, "file", noise(LARGE))
    assert proxy.rules[-1].times == 0
    assert get(storage, "file") == noise(LARGE)


@on("s3", "gcs")
def test_an_upload_that_the_server_forgot_starts_again(proxy, storage):
    proxy.spoil(faults.refuse(404, "NoSuchUpload"), "PUT", times=1)
    put(storage, "file", noise(LARGE))
    assert get(storage, "file") == noise(LARGE)


@on("s3", "gcs", "azurite")
def test_a_silent_server_does_not_hang_a_request(proxy, storage, monkeypatch):
    put(storage, "file")
    monkeypatch.setattr(eventloop, "REQUEST_DEADLINE", 0.5)
    proxy.spoil(faults.hang, times=1)
    assert get(storage, "file") == b"data"


@on("s3", "gcs", "azurite")
def test_a_lasting_outage_is_reported_after_a_bounded_number_of_requests(proxy, storage):
    proxy.spoil(faults.refuse(500, "InternalError"))
    with pytest.raises(StorageError, match=r"could not write .*/file: .*tried repeatedly"):
        put(storage, "file")
    assert len(proxy.requests) <= 18


@on("s3", "gcs")
def test_a_forbidden_store_fails_at_once_and_does_not_look_empty(proxy, storage):
    proxy.spoil(faults.refuse(403, "AccessDenied", "Access Denied"))
    assert_all_fail_as_storage_errors(storage, "Access Denied")
    second_opinions = proxy.count("%2Ffile&")  # on S3, each of the two reads asks a listing too
    assert second_opinions <= 2
    assert len(proxy.requests) - second_opinions <= len(operations(storage)) + 1


@on("s3", "gcs")
def test_an_unreachable_store_does_not_look_empty(place, monkeypatch):
    monkeypatch.setattr(retry, "PATIENCE", 0)
    with socket.socket() as reserved:  # bound, so that nothing else is there, but not listening
        reserved.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        storage = open_directory(place.url, place.options | {"endpoint_url": endpoint})
        assert_all_fail_as_storage_errors(storage, "tried repeatedly")


@on("s3", "gcs", "seaweedfs", "azurite")
def test_a_missing_bucket_does_not_look_empty(place):
    storage = open_directory(place.url.replace(BUCKET, "no-such-bucket"), place.options)
    for operation in [*operations(storage)[:5], lambda: require_directory(storage, for_writing=True)]:
        with pytest.raises(StorageError, match="bucket does not exist") as caught:
            operation()
        assert not isinstance(caught.value, MissingFileError)


@on("s3", "gcs", "azurite")
def test_a_web_page_in_place_of_a_listing_does_not_look_empty(proxy, storage):
    proxy.spoil(lambda exchange: exchange.reply(200, [], b"<html><body>Please log in</body></html>"))
    with pytest.raises(StorageError, match="could not list"):
        storage.listing()


@on("s3")
def test_uploads_work_over_tls_where_botocore_streams_a_trailing_checksum(place, tmp_path):
    certificate = pytest.importorskip("werkzeug.serving").make_ssl_devcert(str(tmp_path / "tls"))
    with closing(faults.Proxy(place.options["endpoint_url"], certificate)) as proxy:
        options = place.options | {"endpoint_url": proxy.endpoint}
        with pytest.raises(StorageError, match="CERTIFICATE_VERIFY_FAILED") as caught:
            open_directory(place.url, options).listing()
        assert "tried" not in str(caught.value)
        storage = open_directory(place.url, options | {"client_kwargs": {"verify": False}})
        proxy.spoil(faults.refuse(503, "SlowDown"), "PUT", times=2)
        for size in (0, 10, LARGE):
            put(storage, "file", noise(size))
            assert get(storage, "file") == noise(size)


@on("s3")
def test_a_bucket_in_another_region_is_followed(proxy, storage):
    body = b"<Error><Code>PermanentRedirect</Code></Error>"
    proxy.spoil(lambda exchange: exchange.reply(301, [("x-amz-bucket-region", "eu-west-1")], body), times=1)
    put(storage, "file", noise(MIB))
    assert get(storage, "file") == noise(MIB)


@on("s3")
def test_a_full_bucket_fails_at_once(proxy, storage):
    proxy.spoil(faults.refuse(403, "QuotaExceeded"))
    with pytest.raises(StorageFullError):
        put(storage, "file")
    assert len(proxy.requests) == 1


@on("s3")
def test_credentials_limited_to_the_root_are_enough(proxy, place):
    proxy.spoil(faults.pass_on, "%2Frun%2F")
    proxy.spoil(faults.pass_on, "/run/")
    proxy.spoil(faults.refuse(403, "AccessDenied"))
    storage = open_directory(place.url, place.options)
    require_directory(storage, for_writing=True)
    put(storage, "step/file")
    assert get(storage, "step/file") == b"data"


@on("s3", "seaweedfs")
def test_parts_travel_in_parallel(proxy, storage):
    proxy.spoil(faults.wait_for_others(3), "partNumber")
    proxy.spoil(faults.wait_for_others(3), "GET")
    put(storage, "file", noise(LARGE))
    assert read_range(storage, "file", 0, LARGE) == noise(LARGE)
    assert (proxy.count("partNumber"), proxy.count("GET")) == (3, 3)


@on("s3", "gcs")
def test_many_small_reads_cost_few_requests_and_fetch_only_what_is_near(proxy, storage):
    put(storage, "file", noise(MIB))
    spans = [(start, start + 10) for first in (0, 900_000) for start in range(first, first + 10_000, 20)]
    with storage.open("file", spans) as reader:
        for start, end in spans:
            reader.read_into(start, buffer := memoryview(bytearray(10)))
            assert buffer == noise(MIB)[start:end]
    fetched = sorted(request.split()[-1] for request in proxy.requests if request.startswith("GET"))
    assert fetched == ["bytes=0-9989", "bytes=900000-909989"]


@on("s3", "seaweedfs", "minio")
def test_a_failed_upload_is_aborted_and_the_old_object_stays(proxy, storage, place):
    put(storage, "file")
    proxy.spoil(faults.refuse(403, "AccessDenied"), "partNumber=2")
    with pytest.raises(StorageError, match="AccessDenied"):
        storage.publish("file", through_one_buffer(noise(LARGE)))
    assert (get(storage, "file"), unfinished_uploads(place)) == (b"data", [])


@on("s3", "seaweedfs", "minio")
def test_uploads_orphaned_by_a_kill_go_with_their_directory(storage, place):
    def content():
        yield noise(LARGE)
        os.kill(os.getpid(), signal.SIGKILL)

    paths = ["step/model/file", "step.1/model/file"]
    try_ranks(2, lambda rank: storage.write(paths[rank], content, 2 * LARGE), process_group=False)
    assert (storage.walk(""), len(unfinished_uploads(place))) == ({}, 2)
    storage.remove_directory("step")
    assert [key.partition("/run/")[2] for key in unfinished_uploads(place)] == paths[1:]


@on("s3", "seaweedfs", "minio")
def test_a_large_object_is_copied_in_parts_without_passing_through_us(proxy, storage, monkeypatch):
    monkeypatch.setattr("distckpt.storage.s3.COPY_PART_BYTES", 5 * MIB)
    put(storage, "a", noise(LARGE))
    proxy.requests.clear()
    assert storage.duplicate("a", "b")
    assert (proxy.count("partNumber"), proxy.count("GET")) == (3, 0)
    assert get(storage, "b") == noise(LARGE)


@on("s3")
def test_a_server_that_cannot_copy_says_so(proxy, storage):
    put(storage, "a")
    proxy.spoil(faults.refuse(501, "NotImplemented"), "PUT")
    assert not storage.duplicate("a", "b")
    assert storage.listing().files == ["a"]


@on("s3", "seaweedfs")
def test_listings_span_pages_and_hide_placeholders(storage, place, monkeypatch):
    monkeypatch.setattr("distckpt.storage.objects.PAGE_KEYS", 2)
    for number in range(5):
        put(storage, f"step/{number}/file")
    s3_client(place).put_object(Bucket=BUCKET, Key=f"{place.url.split('/', 3)[3]}/step/empty/")
    assert len(storage.walk("step")) == 5
    assert (sorted(storage.listing("step").directories), storage.listing("step").files) == (
        [*"01234", "empty"],
        [],
    )
    storage.remove([f"step/{path}" for path in storage.walk("step")])
    storage.remove_directory("step")
    assert storage.listing() == ([], [])


@on("s3")
def test_a_bucket_is_a_directory(place):
    storage = open_directory(f"s3://{BUCKET}/", place.options)
    require_directory(storage, for_writing=True)
    name = f"{place.url.split('/')[3]}.pt"
    parent, _ = open_file(f"s3://{BUCKET}/{name}", place.options, for_writing=True)
    parent.publish(name, lambda: [b"data"])
    assert name in storage.listing().files
    with pytest.raises(CheckpointPathError, match=f"such as s3://{BUCKET}/model.pt"):
        open_file(f"s3://{BUCKET}", place.options, for_writing=True)


@on("s3", "gcs", "azurite")
def test_a_storage_in_use_works_on_both_sides_of_a_fork(storage):
    put(storage, "parent")
    run_ranks(2, lambda rank: put(storage, str(rank), get(storage, "parent")), process_group=False)
    assert [get(storage, name) for name in ("parent", "0", "1")] == [b"data"] * 3


@on("s3")
@pytest.mark.parametrize("status", [403, 503])
def test_credentials_that_a_server_quotes_reach_no_error_and_no_log(proxy, place, caplog, status):
    token = "session-token-that-is-secret"
    storage = open_directory(place.url, place.options | {"token": token})
    proxy.spoil(faults.refuse(status, "Refused", "you sent {headers} signed with " + SECRET))
    with caplog.at_level(logging.DEBUG, "distckpt"), pytest.raises(StorageError, match="you sent") as caught:
        put(storage, "file")
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    shown = "".join(traceback.format_exception(caught.value)) + caplog.text + repr(storage)
    assert not [secret for secret in (KEY, SECRET, token) if secret in shown]


@on("seaweedfs")
def test_a_wrong_secret_is_named_as_the_cause(place):
    storage = open_directory(place.url, place.options | {"secret": "not-the-secret"})
    with pytest.raises(StorageError, match="SignatureDoesNotMatch"):
        storage.listing()


@on("s3", "gcs", "azurite")
@pytest.mark.slow
def test_a_write_finishes_while_the_interpreter_exits(storage, place):
    program = f"""
import atexit, sys, fsspec.asyn
fsspec.asyn.get_loop()  # as in a program that streams its data through fsspec
from distckpt.storage import open_directory
atexit.register(lambda: storage.publish("file", lambda: [bytes({LARGE})]))
storage = open_directory({place.url!r}, {place.options!r})
storage.listing()
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=CHECKOUT)
    assert (result.returncode, result.stderr) == (0, "")
    assert get(storage, "file") == bytes(LARGE)


@on("seaweedfs")
def test_parallel_files_stay_within_the_memory_limit(place, monkeypatch):
    monkeypatch.setattr(transfers, "PART_BYTES", 8 * MIB)
    size = 160 * MIB

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    def growth():
        storage = open_directory(place.url, place.options)
        put(storage, "warm", noise(MIB))
        Path("/proc/self/clear_refs").write_text("5")
        before = peak()

        def round_trip(name):
            storage.write(name, lambda: [noise(MIB)] * (size // MIB), size)
            with storage.open(name, [(0, size)]) as reader:
                buffer = bytearray(MIB)
                for offset in range(0, size, MIB):
                    reader.read_into(offset, memoryview(buffer))
                    assert buffer == noise(MIB)
            storage.remove([name])

        with ThreadPoolExecutor(storage.parallel_files) as pool:
            list(pool.map(round_trip, map(str, range(storage.parallel_files))))
        return peak() - before

    assert run_alone(growth) < 190 * MIB


@on("s3", "gcs")
def test_an_empty_page_that_is_not_the_last_does_not_make_a_root_absent(proxy, storage):
    def empty_page(exchange):
        s3 = "<R><IsTruncated>true</IsTruncated><NextContinuationToken>more</NextContinuationToken></R>"
        exchange.reply(200, [], s3.encode() if "list-type" in exchange.path else b'{"nextPageToken": "more"}')

    def next_page(exchange):
        exchange.path = re.sub(r"&(continuation-token|pageToken)=more", "", exchange.path)
        faults.pass_on(exchange)

    put(storage, "file")
    proxy.spoil(next_page, "=more")
    proxy.spoil(empty_page)
    assert storage.exists()


@on("s3")
def test_a_403_means_missing_only_if_a_listing_lacks_the_key(proxy, storage):
    put(storage, "step/file")
    proxy.spoil(faults.refuse(403, "AccessDenied"), "bytes=")
    for name in ("step/fil", "step/other"):
        with pytest.raises(MissingFileError):
            get(storage, name)
    with pytest.raises(StorageError, match="AccessDenied") as caught:
        get(storage, "step/file")
    assert not isinstance(caught.value, MissingFileError)


@on("s3")
@pytest.mark.parametrize("algorithm", [None, "SHA256"])
def test_an_upload_is_completed_with_the_checksums_that_it_was_begun_with(proxy, place, algorithm):
    completions = []

    def answer_with_a_checksum(exchange):
        status, headers, body = exchange.forward()
        exchange.reply(status, [*headers, ("x-amz-checksum-sha256", "c3Vt")], body)

    def record(exchange):
        completions.append(exchange.body)
        faults.pass_on(exchange)

    proxy.spoil(answer_with_a_checksum, "partNumber")
    proxy.spoil(record, "uploadId")
    options = {"s3_additional_kwargs": {"ChecksumAlgorithm": algorithm}} if algorithm else {}
    put(open_directory(place.url, place.options | options), "file", noise(LARGE))
    assert completions[0].count(b"<ChecksumSHA256>") == (3 if algorithm else 0)


@on("gcs")
def test_a_cancelled_request_is_not_taken_for_a_success(proxy, storage):
    proxy.spoil(faults.refuse(499), times=1)
    put(storage, "file")
    proxy.spoil(faults.refuse(499), times=1)
    assert get(storage, "file") == b"data"
