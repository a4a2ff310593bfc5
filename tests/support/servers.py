"""Real storage on loopback. Import the fixtures that a test module needs, or list this module as a plugin.

Each fixture gives a `Place`: an empty root and the options that reach it. A server starts at its
first use and serves the rest of the run. Tests that use one of `NEED_MARKER`
carry the `servers` marker; launch_scripts/install_servers.sh installs what they need.
"""

import atexit
import base64
import functools
import itertools
import os
import random
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

KEY = "AKIATESTONLYKEYID"
SECRET = "test-only/secret+that+must+never+be+shown"
MINIO_SETTINGS = {
    "MINIO_ROOT_USER": KEY,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CALLHOME_ENABLE": "off",
}
BUCKET = "checkpoints"
TMPFS_BYTES = 16 << 20
ACCOUNT = "testaccount"
ACCOUNT_KEY = base64.b64encode(SECRET.encode()).decode()
NEED_MARKER = ("seaweedfs", "minio", "versioned_minio", "azurite", "sftp", "rclone_mount", "small_tmpfs")
NEED_MARKER += ("secure_minio",)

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
def minio(request):
    """A root on MinIO."""
    _require_marker(request)
    return _s3_place(_minio())


@pytest.fixture
def versioned_minio(request):
    """A root on MinIO, in a bucket that keeps old versions."""
    _require_marker(request)
    return _s3_place(_minio(), f"versioned-{BUCKET}")


@pytest.fixture
def secure_minio(request):
    """A root on MinIO, over TLS."""
    _require_marker(request)
    return secure_minio_place()


@pytest.fixture
def azurite(request):
    """A root on Azure's own emulator."""
    _require_marker(request)
    return Place(f"az://{BUCKET}/{uuid.uuid4().hex}/run", {"connection_string": _azurite()})


@pytest.fixture
def sftp(request):
    """A root on rclone's SFTP server."""
    _require_marker(request)
    options = {
        "port": _sftp(),
        "username": KEY,
        "password": SECRET,
        "allow_agent": False,
        "look_for_keys": False,
    }
    return Place(f"sftp://127.0.0.1/{uuid.uuid4().hex}/run", options)


@pytest.fixture
def two_mounts(minio):
    """One root in a bucket, as two nodes' mounts show it. Both claim to have 1 MiB of space."""
    return [Place(f"{mount}/{minio.url.split('/', 3)[3]}") for mount in _bucket_mounts()]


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
        **place.options.get("client_kwargs", {}),
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
    )


def unfinished_uploads(place):
    """The keys of the multipart uploads that are open below an S3 place."""
    bucket, prefix = place.url.split("/", 3)[2:]
    reply = s3_client(place).list_multipart_uploads(Bucket=bucket)  # MinIO takes a prefix for a whole key
    return [upload["Key"] for upload in reply.get("Uploads", []) if upload["Key"].startswith(prefix)]


def free_ports(count):
    """Ports that stay free until their server is up: the system hands out none this low by itself."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    own = range(20000 + worker % 16 * 500, 20500 + worker % 16 * 500)
    return list(itertools.islice(filter(_is_free, random.SystemRandom().sample(own, len(own))), count))


def _is_free(port):
    with suppress(OSError), socket.socket() as probe:
        probe.bind(("127.0.0.1", port))
        return True
    return False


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
def _minio(certificates=None):
    program, directory = _program("minio"), _directory()
    (port,) = free_ports(1)
    endpoint = f"{'https' if certificates else 'http'}://127.0.0.1:{port}"
    trusted = certificates and f"{certificates}/authority.crt"
    secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=trusted))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)
    command = [program, "server", directory, f"--address=127.0.0.1:{port}"]
    command += [f"--certs-dir={certificates or _directory()}"]
    _start(
        command,
        lambda: opener.open(f"{endpoint}/minio/health/cluster", timeout=30).status == 200,
        MINIO_SETTINGS,
    )
    client = s3_client(_s3_place(endpoint, trusted=trusted))
    for bucket in (BUCKET, f"versioned-{BUCKET}"):
        client.create_bucket(Bucket=bucket)
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    return endpoint


def secure_minio_place():
    certificates = _certificates()
    return _s3_place(_minio(certificates), trusted=f"{certificates}/authority.crt")


@functools.cache
def _certificates():
    import trustme

    directory, authority = _directory(), trustme.CA()
    authority.cert_pem.write_to_path(f"{directory}/authority.crt")
    own = authority.issue_cert("127.0.0.1")
    own.cert_chain_pems[0].write_to_path(f"{directory}/public.crt")
    own.private_key_pem.write_to_path(f"{directory}/private.key")
    return directory


@functools.cache
def _azurite():
    from azure.storage.blob import ContainerClient

    (port,) = free_ports(1)
    login = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint=http://127.0.0.1:{port}/{ACCOUNT}"
    command = [_program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence"]
    with ContainerClient.from_connection_string(login, BUCKET, retry_total=0) as client:
        _start(command, client.create_container, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"})
    return login


@functools.cache
def _sftp():
    (port,) = free_ports(1)
    command = [_program("rclone"), "serve", "sftp", _directory(), f"--addr=127.0.0.1:{port}"]
    command += [f"--config={os.devnull}", f"--cache-dir={_directory()}", "--authorized-keys="]
    command += [f"--user={KEY}", f"--pass={SECRET}"]
    _start(command, lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
    return port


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
    return _mount(_directory())


@functools.cache
def _bucket_mounts():
    flags = [
        "--s3-provider=Minio",
        f"--s3-endpoint={_minio()}",
        "--s3-env-auth=false",
        "--dir-cache-time=200ms",
    ]
    flags += [
        f"--s3-access-key-id={KEY}",
        f"--s3-secret-access-key={SECRET}",
        "--vfs-disk-space-total-size=1M",
    ]
    return [_mount(f":s3:{BUCKET}", *flags) for _ in range(2)]


def _mount(source, *flags):
    program, unmount = _program("rclone"), _program("fusermount3")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("no access to /dev/fuse")
    mount = _directory()
    command = [program, "mount", source, mount, "--config", os.devnull, *flags]
    _start(command, lambda: os.path.ismount(mount))
    atexit.register(subprocess.run, [unmount, "-uz", mount], capture_output=True)
    return mount


def _s3_place(endpoint, bucket=BUCKET, trusted=None):
    options = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}
    options |= {"client_kwargs": {"verify": trusted}} if trusted else {}
    return Place(f"s3://{bucket}/{uuid.uuid4().hex}/run", options)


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
