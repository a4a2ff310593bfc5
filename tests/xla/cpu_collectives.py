"""Makes real XLA collectives work between thread replicas on the CPU backend of torch_xla 2.9.

That backend pairs up collectives by an id which it assigns when it compiles. Replicas therefore meet only
if they run the very same executable: one compiles, and the others find the result in the cache.
"""

import functools
import os
import threading

import torch
import torch_xla
import torch_xla.core.xla_model as xm


class OneCompileAtATime:
    """Stands in for the call that ends a step."""

    def __init__(self, end_step):
        self.end_step = end_step
        self.turn = threading.Lock()
        self.markers = {}

    def __call__(self, device, devices, wait, reset_scope=True):
        # A replica that still runs a collective must not hold the turn that its peers need to join it.
        self.finish(device)
        with self.turn:
            self.end_step(device, devices, wait=False, reset_scope=reset_scope)
        self.finish(device)

    def finish(self, device):
        # Waiting on no tensor at all would wait for the other replicas' devices too.
        if device not in self.markers:
            self.markers[device] = torch.full((3,), 5.0).to(device)
        torch_xla._XLAC._xla_sync_multi([self.markers[device]], devices=[], wait=True, sync_xla_data=False)


def enable():
    """Call it before the launch. Results of collectives may be read only after a `sync`."""
    os.environ["XLA_THREAD_POOL_SIZE"] = "16"  # a replica inside a collective occupies a thread
    # Otherwise freeing a running graph's inputs blocks a thread that another replica needs to join it.
    os.environ["PJRT_CPU_ASYNC_CLIENT"] = "0"
    torch_xla._XLAC._xla_step_marker = OneCompileAtATime(torch_xla._XLAC._xla_step_marker)
    all_gather = xm.all_gather

    @functools.wraps(all_gather)
    def unpinned(*args, **options):
        options["pin_layout"] = False  # the pinned form writes the ordinal into the graph
        return all_gather(*args, **options)

    xm.all_gather = unpinned
