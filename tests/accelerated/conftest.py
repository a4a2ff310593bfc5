import importlib
from importlib.util import find_spec

import pytest


@pytest.fixture(autouse=True, scope="package")
def accelerate_on_the_cpu():
    """Imported here and not at collection, as accelerate brings in torch_xla wherever it finds it."""
    if find_spec("accelerate") is None:
        pytest.skip("needs accelerate")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("USE_TORCH_XLA", "0")
        if importlib.import_module("accelerate.utils").is_torch_xla_available():
            pytest.skip("accelerate has already chosen XLA; set USE_TORCH_XLA=0")
        yield
