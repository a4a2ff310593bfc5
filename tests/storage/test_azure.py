"""Azure Blob Storage, on Azurite."""

import re
import traceback
from datetime import datetime, timedelta, timezone

import pytest
import torch

import distckpt
from distckpt import CheckpointManager, StorageError
from distckpt.storage import open_directory, require_directory
from tests.storage import proxy as faults
from tests.storage.helpers import get, on, put
from tests.support.servers import ACCOUNT, ACCOUNT_KEY, BUCKET

blob = pytest.importorskip("azure.storage.blob")

pytestmark = on("azurite")


def with_sas(place, permission):
    expiry = datetime.now(timezone.utc) + timedelta(hours=1)
    sas = blob.generate_container_sas(ACCOUNT, BUCKET, ACCOUNT_KEY, permission=permission, expiry=expiry)
    endpoint = place.options["connection_string"].rpartition(";")[2]
    return {"connection_string": f"{endpoint};SharedAccessSignature={sas}"}


def test_a_containers_sas_is_enough_for_a_run_in_a_new_top_folder(place):
    state, options = {"weights": torch.zeros(3), "frozen": torch.ones(1 << 19)}, with_sas(place, "rwdl")
    with CheckpointManager(
        place.url, state, keep_last=1, reuse_unchanged=True, storage_options=options
    ) as manager:
        for step in (1, 2, 3):
            state["weights"] += 1
            manager.save(step)
    assert open_directory(place.url, options).listing() == (["step-00000003"], [])
    saved = distckpt.read(place.url, storage_options=with_sas(place, "rl"))
    assert all(saved[name].equal(state[name]) for name in state)


def test_a_refusal_names_its_cause_and_not_the_signature(proxy, place):
    options = with_sas(place, "rl")
    storage = open_directory(place.url, options)
    with pytest.raises(StorageError, match="AuthorizationPermissionMismatch"):
        put(storage, "file")
    signature = re.search("sig=([^&]+)", options["connection_string"])[1]
    proxy.spoil(faults.refuse(403, "AuthenticationFailed", f"you signed with {signature}"))
    with pytest.raises(StorageError, match="you signed with") as caught:
        put(storage, "file")
    assert signature not in "".join(traceback.format_exception(caught.value))


def test_deletes_go_in_one_batch(proxy, place):
    def mend_the_boundary(exchange):  # Azurite cuts it at the first "=", and Python's holds many
        boundary = exchange.headers["Content-Type"].partition("boundary=")[2]
        exchange.headers.replace_header("Content-Type", f"multipart/mixed; boundary={'b' * len(boundary)}")
        exchange.body = exchange.body.replace(boundary.encode(), b"b" * len(boundary))
        faults.pass_on(exchange)

    storage, names = open_directory(place.url, with_sas(place, "rwdl")), ["a b", "%41", "c"]
    for name in [*names, "kept"]:
        put(storage, name)
    proxy.spoil(mend_the_boundary, "comp=batch")
    storage.remove(names)
    assert (proxy.count("POST"), proxy.count("DELETE"), storage.listing().files) == (1, 0, ["kept"])


def test_each_form_of_url_names_the_same_place(storage, place):
    put(storage, "file")
    path, host = place.url.split("/", 3)[3], f"{ACCOUNT}.dfs.core.windows.net"
    for start in (f"abfs://{BUCKET}", f"abfss://{BUCKET}@{host}", f"abfs://{host}/{BUCKET}"):
        other = open_directory(f"{start}/{path}", place.options)  # the options name the endpoint
        assert (other.url(), get(other, "file")) == (f"{start}/{path}", b"data")


@pytest.mark.parametrize("end", ["success", "failed"])
def test_a_copy_counts_only_once_the_server_has_finished_it(proxy, storage, end):
    def report(status):
        def fault(exchange):
            code, headers, body = exchange.forward()
            exchange.reply(code, [*headers, ("x-ms-copy-status", status)], body)

        return fault

    put(storage, "a")
    proxy.spoil(report("pending"), times=3)
    proxy.spoil(report(end), "HEAD", times=1)
    assert storage.duplicate("a", "b") == (end == "success")
    assert proxy.count("HEAD") == 3
    assert storage.listing().files == (["a", "b"] if end == "success" else ["a"])


def test_blobs_that_mark_folders_are_not_files(storage, place):
    with blob.ContainerClient.from_connection_string(place.options["connection_string"], BUCKET) as container:
        for folder in ("", "/step", "/step/model"):
            container.upload_blob(place.url.split("/", 3)[3] + folder, b"", metadata={"hdi_isfolder": "true"})
    require_directory(open_directory(f"{place.url}/step/model", place.options), for_writing=True)
    put(storage, "step/model/file")
    assert (storage.listing(), list(storage.walk(""))) == ((["step"], []), ["step/model/file"])
    storage.remove(["step/model/file"])
    storage.remove_directory("step")
    assert storage.listing() == ([], [])
