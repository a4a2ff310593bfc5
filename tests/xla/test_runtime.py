"""Finding the ranks on XLA, and leaving the runtime and its seed as they were."""

import os

import psutil
import pytest
import torch

from distckpt.comm.group import find_group
from distckpt.errors import CheckpointError, RankTimeoutError

pytestmark = pytest.mark.xla


def meet(rank):
    import torch_xla.core.xla_model as xm

    seed = xm.get_rng_state()
    group = find_group(None, True, 30)
    group.flush()
    seed_kept = xm.get_rng_state() == seed
    sockets = psutil.Process().net_connections("tcp")
    listening = {each.laddr.ip for each in sockets if each.status == "LISTEN"}
    store = group.store.clone()
    store.set(f"greeting {group.rank}", f"from {rank}")
    greetings = [store.get(f"greeting {other}").decode() for other in range(group.size)]
    xm.rendezvous("rank 0 keeps the store until all have read")
    return group.rank, greetings, listening, seed_kept


def test_replicas_share_a_store_on_loopback_and_keep_their_seeds(xla):
    greetings = [f"from {rank}" for rank in range(4)]
    assert xla.replicas(4, meet) == [(rank, greetings, {"127.0.0.1"}, True) for rank in range(4)]


def meet_without_the_others(rank):
    from distckpt.comm import xla

    if rank == 0:
        with pytest.raises(RankTimeoutError, match="Every rank must"):
            find_group(None, True, 1)
        os.environ["GAVE_UP"] = "1"
        return
    import time

    while "GAVE_UP" not in os.environ:
        time.sleep(0.05)
    xla._from_rank_zero("", 30)  # releases rank 0's device, so that the process can end


def test_a_replica_that_comes_alone_gives_up_with_the_remedy(xla):
    xla.replicas(2, meet_without_the_others)


def look_before_a_launch():
    import torch_xla

    from distckpt.process import xla

    return find_group(None, True, 5).size, xla.place(), torch_xla._XLAC._xla_runtime_is_initialized()


def test_an_import_of_torch_xla_is_not_a_reason_to_start_its_runtime(xla):
    assert xla.alone(look_before_a_launch, devices=4) == (1, None, False)


def start_without_a_group():
    torch.ones(2, device="xla")
    os.environ["WORLD_SIZE"] = "2"
    with pytest.raises(CheckpointError, match="WORLD_SIZE is 2"):
        find_group(None, True, 5)


def test_launched_processes_that_never_joined_are_refused(xla):
    xla.alone(start_without_a_group)


def draw_across_steps(interruption):
    import torch_xla

    from distckpt.process import xla

    torch_xla.manual_seed(2**63 + 5)
    drawn = [torch.rand(3, device="xla") for _ in range(2)]
    if interruption == "flush":
        find_group(None, True, 5).flush()
    elif interruption == "restore":
        seed = xla.get_seed()
        torch_xla.sync()
        torch_xla.manual_seed(1)
        xla.set_seed(*seed)
    for _ in range(2):
        drawn.append(torch.rand(3, device="xla"))
        torch_xla.sync()
    return [each.tolist() for each in drawn]


@pytest.mark.parametrize("interruption", ["flush", "restore"])
def test_the_seed_survives_in_the_middle_of_a_step(xla, interruption):
    assert xla.alone(draw_across_steps, interruption) == xla.alone(draw_across_steps, None)


def flush_in_a_subgroup(rank):
    import torch_xla.core.xla_model as xm

    groups = [torch.distributed.new_group([member]) for member in range(2)]
    ended = []
    torch.ones(2, device="xla")
    xm.add_step_closure(ended.append, [rank])
    find_group(groups[rank], True, 5).flush()
    return ended


def test_pending_work_is_flushed_in_a_given_process_group_too(xla):
    assert xla.processes(2, flush_in_a_subgroup) == [[0], [1]]


def publish_over_the_mesh():
    from distckpt.comm import xla
    from distckpt.process.xla import place

    return xla._from_rank_zero("29500 10.0.0.2", 30), place()


def test_an_address_crosses_the_devices_of_an_spmd_host(xla):
    assert xla.spmd(4, publish_over_the_mesh) == ("29500 10.0.0.2", None)
