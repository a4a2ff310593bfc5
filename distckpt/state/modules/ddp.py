"""What DDP remembers between steps, without which a resumed run would round or synchronise differently.

After a forward without gradients, its next forward does not broadcast rank 0's buffers. After its first
backward, it arranges its buckets by the order in which the gradients came; among three ranks or more, an
element's place in its bucket decides the order of its sum.
"""

import json
from collections.abc import Mapping, Sequence

from torch.distributed import get_process_group_ranks
from torch.nn.parallel import DistributedDataParallel

from distckpt.state import torch_private


def notes_on(wrappers: Sequence[DistributedDataParallel]) -> dict[str, str]:
    notes = {}
    for number, ddp in enumerate(wrappers):
        order = torch_private.ddp_gradient_order(ddp) if ddp.process_group.size() > 2 else []
        if order or not ddp.require_forward_param_sync:
            memory = [ddp.process_group.size(), ddp.require_forward_param_sync, order]
            notes[_key(number, ddp)] = json.dumps(memory, separators=(",", ":"))
    return notes


def restore(wrappers: Sequence[DistributedDataParallel], notes: Mapping[str, str], world_size: int) -> None:
    """`world_size` ranks are calling this together."""
    for number, ddp in enumerate(wrappers):
        ranks = ddp.process_group.size()
        if ranks > world_size:
            continue  # its other ranks are not here, and would fall out of step
        try:
            saved_ranks, syncs, order = json.loads(notes[_key(number, ddp)])
            order = [int(index) for index in order]
        except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
            saved_ranks, syncs, order = ranks, True, []
        ddp.require_forward_param_sync = saved_ranks != ranks or bool(syncs)
        if order and saved_ranks == ranks:
            _arrange_buckets(ddp, order)


def _arrange_buckets(ddp: DistributedDataParallel, order: list[int]) -> None:
    if not torch_private.ddp_rearranges_plainly(ddp) or torch_private.ddp_gradient_order(ddp):
        return
    parameters = torch_private.ddp_reduced_parameters(ddp)
    if sorted(order) != list(range(len(parameters))):
        return
    gradients = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        torch_private.ddp_rehearse(ddp, order)
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient


def _key(number: int, ddp: DistributedDataParallel) -> str:
    """Each pipeline stage has a DDP of its own."""
    return f"ddp.{min(get_process_group_ranks(ddp.process_group))}.{number}"
