from importlib.util import find_spec

import pytest

from tests.xla.backend import Backend


@pytest.fixture(scope="session")
def xla():
    if find_spec("torch_xla") is None:
        pytest.skip("needs torch_xla")
    backend = Backend()
    yield backend
    backend.close()
