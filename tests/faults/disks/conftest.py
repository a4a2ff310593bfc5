import pytest

from tests.faults.disks.nodes import Nodes


@pytest.fixture
def nodes(tmp_path):
    return Nodes(tmp_path)
