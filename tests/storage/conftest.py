import pytest

from distckpt.storage import open_directory, retry, transfers
from tests.support.servers import gcs, rclone_mount, s3, seaweedfs, small_tmpfs  # noqa: F401
from tests.support.stores import bare_store, drive, local, memory, unmounted_drive  # noqa: F401


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.0005)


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
