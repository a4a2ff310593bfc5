"""A program written against release 0.1.0. It must never change: later releases run it as it is.

    python released_job.py ROOT LAST_STEP

It runs each case on two ranks, from the newest checkpoint in ROOT/CASE up to LAST_STEP, and prints where
distckpt came from and a digest of each rank's state.
"""

import hashlib
import json
import multiprocessing
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import distckpt

CASES = {
    "ddp-full": {"format": "full"},
    "ddp-async": {"format": "sharded", "async_save": True, "reuse_unchanged": True},
    "fsdp1-sharded": {},
    "fsdp2-sharded": {"keep_last": 1, "keep_best": 1, "metric": "loss"},
    "fsdp2-full": {"format": "full"},
}


def wrap(model, wrapper):
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if wrapper == "fsdp1":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def run(root, last, case, rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Dropout(0.3), nn.Linear(9, 1))
    model = wrap(model, case.partition("-")[0])
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, fused=True)
    loader = distckpt.ResumableLoader(torch.randn(40, 6), 4, shuffle=True)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    progress, own = {"losses": [], "counts": np.zeros(3)}, {"draws": []}
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    state |= {"progress": progress, "own": distckpt.PerRank(own)}
    with distckpt.CheckpointManager(f"{root}/{case}", state, **CASES[case]) as manager:
        step = first = manager.resume()
        while step < last:
            for batch in loader:
                loss = model(batch).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                progress["losses"].append(loss.item())
                progress["counts"][step % 3] += np.random.rand()
                own["draws"].append(random.random())
                manager.save(step := step + 1, {"loss": loss})
                if step == last:
                    break
    weights = [getattr(each, "to_local", each.detach)().tolist() for each in model.parameters()]
    text = repr((weights, progress["losses"], progress["counts"].tolist(), own))
    return first, hashlib.sha256(text.encode()).hexdigest()


def rank_main(root, last, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{root}-{last}.store", rank=rank, world_size=2)
    results = {case: run(root, last, case, rank) for case in CASES}
    dist.barrier()
    return results


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(2) as pool:
        ranks = pool.starmap(rank_main, [(sys.argv[1], int(sys.argv[2]), rank) for rank in range(2)], 1)
    print(json.dumps({"package": distckpt.__file__, "ranks": ranks}))
