import pytest

from tests.support.retries import hurry_retries
from tests.support.servers import gcs, rclone_mount, s3, seaweedfs  # noqa: F401
from tests.support.stores import drive, local  # noqa: F401


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    hurry_retries(monkeypatch)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"
