import os
import re
import socket

import pytest

from distckpt.storage import open_directory, transfers
from tests.storage.proxy import Proxy
from tests.support.retries import hurry_retries
from tests.support.servers import (  # noqa: F401
    azurite,
    gcs,
    minio,
    rclone_mount,
    s3,
    seaweedfs,
    secure_minio,
    sftp,
    small_tmpfs,
    two_mounts,
    versioned_minio,
)
from tests.support.stores import bare_store, drive, local, memory, unmounted_drive  # noqa: F401


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    hurry_retries(monkeypatch)


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A client that overlooks the endpoint that it was given fails before it reaches its real service."""

    def look_up(host, *args, real=socket.getaddrinfo, **hints):
        assert host in ("127.0.0.1", b"127.0.0.1", "localhost"), f"a test asked for {host}"
        return real(host, *args, **hints)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def small_parts(monkeypatch):
    """The smallest part that S3 takes."""
    monkeypatch.setattr(transfers, "PART_BYTES", 5 << 20)


@pytest.fixture
def place(request):
    """The place whose fixture `on` names."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def storage(place):
    opened = open_directory(place.url, place.options)
    opened.make_directory("")
    return opened


@pytest.fixture(scope="module")
def proxies():
    started = {}
    yield started
    for each in started.values():
        each.close()


@pytest.fixture
def proxy(place, proxies):
    """Also points `place` at itself."""
    name = "connection_string" if "connection_string" in place.options else "endpoint_url"
    upstream = re.search(r"http://[\d.:]+", place.options[name])[0]
    proxy = proxies[upstream] = proxies.get(upstream) or Proxy(upstream)
    proxy.rules, proxy.requests = [], []
    place.options[name] = place.options[name].replace(upstream, proxy.endpoint)
    return proxy
