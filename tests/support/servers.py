"""Real storage on loopback. Import the fixtures that a test module needs, or list this module as a plugin.

Each fixture gives a `Place`: an empty root and the options that reach it. A server starts at its
first use and serves the rest of the run. Tests that use `seaweedfs`, `rclone_mount` or `small_tmpfs`
carry the `servers` marker; launch_scripts/install_servers.sh installs what they need.
"""

import atexit
import functools
import itertools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import pytest

KEY = "AKIATESTONLYKEYID"
SECRET = "test-only/secret+that+must+never+be+shown"
BUCKET = "checkpoints"
TMPFS_BYTES = 16 << 20

_PROGRAMS = Path(__file__).parents[2] / ".venv-servers" / "bin"
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_GCS_EMULATOR = """
import socketserver
from gcp_storage_emulator import server

# It serves one request at a time, and a queue of 5 would leave parallel clients waiting for TCP to retry.
socketserver.TCPServer.request_queue_size = 256
# It takes an empty upload for a missing one, and crashes.
read = server._read_data
server._read_data = lambda handler, query: read(handler, query) or (b"" if "name" in query else None)
server.create_server("127.0.0.1", {port}, in_memory=True, default_bucket="{bucket}").run()
"""


@dataclass
class Place:
    url: str
    options: dict = field(default_factory=dict)


@pytest.fixture
def s3():
    """A root on moto's S3 server."""
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    return _s3_place(_moto())


@pytest.fixture
def seaweedfs(request):
    """A root on SeaweedFS, a real S3 server."""
    _require_marker(request)
    pytest.importorskip("s3fs")
    return _s3_place(seaweedfs_endpoint())


@pytest.fixture
def gcs():
    """A root on gcp-storage-emulator."""
    pytest.importorskip("gcsfs")
    pytest.importorskip("gcp_storage_emulator")
    options = {"token": "anon", "project": "test", "endpoint_url": _gcs_emulator()}
    return Place(f"gs://{BUCKET}/{uuid.uuid4().hex}/run", options)


@pytest.fixture
def rclone_mount(request):
    """A root on a write-through FUSE mount: no seek while writing, no links, no fallocate."""
    _require_marker(request)
    return Place(f"{_rclone()}/{uuid.uuid4().hex}/run")


@pytest.fixture
def small_tmpfs(request, tmp_path):
    """A root on a file system of `TMPFS_BYTES`, which really fills up."""
    _require_marker(request)
    mount = tmp_path / "tmpfs"
    mount.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", f"size={TMPFS_BYTES}", "tmpfs", mount]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot mount a tmpfs: {result.stderr.strip()}")
    yield Place(str(mount / "run"))
    subprocess.run(["umount", "--lazy", mount], check=True)


def s3_client(place):
    """A stock client, to look at an S3 place without distckpt."""
    import botocore.session

    return botocore.session.get_session().create_client(
        "s3",
        endpoint_url=place.options["endpoint_url"],
        region_name="us-east-1",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
    )


def unfinished_uploads(place):
    """The keys of the multipart uploads that are open below an S3 place."""
    prefix = place.url.split("/", 3)[3]
    reply = s3_client(place).list_multipart_uploads(Bucket=BUCKET, Prefix=prefix)
    return [upload["Key"] for upload in reply.get("Uploads", [])]


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@functools.cache
def seaweedfs_endpoint():
    program, directory = _program("weed"), _directory()
    ports = free_ports(8)
    names = itertools.product(["s3", "master", "volume", "filer"], ["port", "port.grpc"])
    endpoint = f"http://127.0.0.1:{ports[0]}"

    def takes_objects():
        socket.create_connection(("127.0.0.1", ports[0])).close()
        client = s3_client(_s3_place(endpoint))
        if not client.list_buckets().get("Buckets"):
            client.create_bucket(Bucket=BUCKET)
        # A new server takes one object, and then holds the next for some 15 s while it warms up.
        return all(client.put_object(Bucket=BUCKET, Key=key, Body=bytes(1 << 20)) for key in "ab")

    command = [program, "server", f"-dir={directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-s3", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=20"]
    command += [f"-{server}.{kind}={port}" for (server, kind), port in zip(names, ports, strict=True)]
    _start(command, takes_objects, {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET})
    return endpoint


@functools.cache
def _moto():
    (port,) = free_ports(1)
    endpoint = f"http://127.0.0.1:{port}"
    create_bucket = urllib.request.Request(f"{endpoint}/{BUCKET}", method="PUT")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    _start(command, lambda: _LOOPBACK.open(create_bucket, timeout=30).status == 200)
    return endpoint


@functools.cache
def _gcs_emulator():
    (port,) = free_ports(1)
    endpoint = f"http://127.0.0.1:{port}"
    program = _GCS_EMULATOR.format(port=port, bucket=BUCKET)
    _start([sys.executable, "-c", program], lambda: _LOOPBACK.open(endpoint, timeout=30).status == 200)
    return endpoint


@functools.cache
def _rclone():
    program, unmount = _program("rclone"), _program("fusermount3")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("no access to /dev/fuse")
    backing, mount = _directory(), _directory()
    _start([program, "mount", backing, mount, "--config", os.devnull], lambda: os.path.ismount(mount))
    atexit.register(subprocess.run, [unmount, "-uz", mount], capture_output=True)
    return mount


def _s3_place(endpoint):
    options = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}
    return Place(f"s3://{BUCKET}/{uuid.uuid4().hex}/run", options)


def _require_marker(request):
    assert request.node.get_closest_marker("servers"), f"{request.fixturename} needs @pytest.mark.servers"


def _program(name):
    found = shutil.which(name, path=f"{_PROGRAMS}{os.pathsep}{os.environ['PATH']}")
    return found or pytest.skip(f"{name} is not installed; run launch_scripts/install_servers.sh")


def _directory():
    directory = tempfile.mkdtemp(prefix="distckpt-server-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def _start(command, ready, environment=None):
    """Start a server that ends with this process, and wait until `ready()` is true."""
    directory = _directory()
    log = Path(directory, "log")
    # Without the parent-death signal, a test run that is killed would leave the server behind.
    guard = ["setpriv", "--pdeathsig", "TERM"] if shutil.which("setpriv") else []
    with log.open("w") as output:
        process = subprocess.Popen(
            guard + command, stdout=output, stderr=output, cwd=directory, env=os.environ | (environment or {})
        )
    atexit.register(lambda: (process.kill(), process.wait()))
    deadline, problem = time.monotonic() + 90, None
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if ready():
                return
        except Exception as error:
            problem = error
        time.sleep(0.2)
    pytest.fail(f"{command[:3]} did not start ({problem}):\n{log.read_text()[-3000:]}")
