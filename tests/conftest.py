import os
import signal

# Set before any import that reads them: nothing may look for a metadata server or leave loopback.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    PJRT_DEVICE="CPU",
    TPU_SKIP_MDS_QUERY="1",
    USE_TORCH_XLA="0",  # else accelerate switches to XLA wherever it is installed
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    HF_HUB_DISABLE_TELEMETRY="1",  # TRL reports each trainer that is built
    TOKENIZERS_PARALLELISM="false",
)

import pytest

# Imported once here, so that forked ranks start at once.
import torch
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
from hypothesis import settings

import distckpt.api.functions
import distckpt.api.manager  # noqa: F401

torch.set_num_threads(1)
# A forked child makes torch's thread pool anew at its first use, and aborts if two threads race to do it.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts out ignoring it
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """One worker starts the storage servers, and uses the cores while the other waits for its clusters."""
    for item in items:
        if item.get_closest_marker("servers"):
            group = "clusters" if item.path.parent.name == "cluster" else "storage"
            item.add_marker(pytest.mark.xdist_group(group))
