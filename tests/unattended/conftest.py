import pytest

from distckpt.storage import retry
from tests.support.servers import gcs, rclone_mount, s3, seaweedfs  # noqa: F401
from tests.support.stores import drive, local  # noqa: F401


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT", 0.0005)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"
