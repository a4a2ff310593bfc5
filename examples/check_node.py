"""Check distckpt on this machine's TPU, GPUs or CPU. Exits with 0 if every check passes.

Each check trains a small model three times, in new processes: without saving, with a save halfway,
and from that save with other seeds. All three must end with the same bits.
"""

from __future__ import annotations

import argparse
import copy
import hashlib
import itertools
import multiprocessing
import os
import sys
import tempfile
import uuid
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

from distckpt import CheckpointManager, ResumableLoader

STEPS = 4
MODES = {"xla": ("replicas", "spmd"), "cuda": ("ddp", "fsdp2"), "cpu": ("ddp", "fsdp2")}


@dataclass(frozen=True)
class Job:
    device: str
    mode: str
    async_save: bool
    root: str
    scratch: str
    seed: int = 0
    save_at: int | None = None
    resume: bool = False


def train(job: Job, rank: int, model: nn.Module, device: torch.device) -> None:
    """Leaves a hash of this rank's final weights in the job's scratch folder."""
    if job.device == "xla":
        import torch_xla.core.xla_model as xm
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    samples = torch.randn(4096, 32, generator=torch.Generator().manual_seed(0))
    loader = ResumableLoader(TensorDataset(samples), 8, shuffle=True, seed=job.seed, drop_last=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with CheckpointManager(job.root, state, async_save=job.async_save, timeout=120) as manager:
        done = manager.load().step if job.resume else 0
        for step in range(done + 1, STEPS + 1):
            batch = next(batches)[0].to(device)
            nn.functional.mse_loss(model(batch), batch).backward()
            if job.device == "xla":
                xm.optimizer_step(optimizer, barrier=True)
            else:
                optimizer.step()
            optimizer.zero_grad()
            if step == job.save_at:
                manager.save(step)  # training goes on, which must not reach an asynchronous save
    weights = (each.to_local() if job.mode == "fsdp2" else each for each in model.parameters())
    digest = hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in weights))
    Path(job.scratch, f"rank-{rank}").write_text(digest.hexdigest())


def torch_rank(rank: int, ranks: int, job: Job, model: nn.Module) -> None:
    device = torch.device("cuda", rank) if job.device == "cuda" else torch.device("cpu")
    if job.device == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.cuda.set_device(device)
    backend = "nccl" if job.device == "cuda" else "gloo"
    dist.init_process_group(backend, Path(job.scratch, "store").as_uri(), rank=rank, world_size=ranks)
    model = copy.deepcopy(model).to(device)
    if job.mode == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh(device.type, (ranks,)))
    torch.manual_seed(job.seed * 1000 + rank)
    train(job, rank, model, device)
    dist.barrier()
    dist.destroy_process_group()


def xla_rank(rank: int, job: Job, model: nn.Module) -> None:
    import torch_xla
    import torch_xla.runtime as xr
    from torch_xla.distributed import spmd

    model = copy.deepcopy(model).to(torch_xla.device())
    if job.mode == "spmd":
        count = xr.global_runtime_device_count()
        mesh = spmd.Mesh(list(range(count)), (count,), ("model",))
        for parameter in model.parameters():
            spmd.mark_sharding(parameter, mesh, ("model", None)[: parameter.dim()])
    torch_xla.manual_seed(job.seed * 1000 + rank)
    train(job, rank, model, torch_xla.device())


def launch(job: Job) -> None:
    torch.manual_seed(job.seed)
    model = nn.Sequential(nn.Linear(32, 50), nn.GELU(), nn.Dropout(0.1), nn.Linear(50, 32))
    if job.device != "xla":
        ranks, method = (torch.cuda.device_count(), "spawn") if job.device == "cuda" else (2, "fork")
        torch.multiprocessing.start_processes(torch_rank, (ranks, job, model), ranks, start_method=method)
        return
    import torch_xla

    if job.mode == "spmd":
        torch_xla.runtime.use_spmd()
        xla_rank(0, job, model)
    else:
        torch_xla.launch(xla_rank, (job, model), start_method="fork")


def run(job: Job) -> list[str] | None:
    """Every rank's hash, or None if the job failed. This process leaves the devices alone."""
    with tempfile.TemporaryDirectory() as scratch:
        process = multiprocessing.get_context("fork").Process(
            target=launch, args=(replace(job, scratch=scratch),)
        )
        process.start()
        process.join()
        hashes = [path.read_text() for path in sorted(Path(scratch).glob("rank-*"))]
    return hashes if process.exitcode == 0 and hashes else None


def check(device: str, mode: str, root: str) -> bool:
    plain = Job(device, mode, False, f"{root}/{mode}", "")
    if (expected := run(plain)) is None:
        print(f"FAILED {mode}: training itself fails, before any save; the error is above", flush=True)
        return False
    passed = True
    for async_save, kind in ((False, "blocking"), (True, "async")):
        job = replace(plain, async_save=async_save, root=f"{plain.root}-{kind}")
        saving = run(replace(job, save_at=STEPS // 2))
        resumed = saving and run(replace(job, seed=1, resume=True))
        if not resumed:
            problem = "the job failed; the error is above"
        elif saving != expected:
            problem = "the run that saved differs from the one that did not"
        else:
            problem = "the resumed run differs" if resumed != expected else ""
        verdict = problem or f"resumed bit for bit on {len(expected)} rank(s)"
        print(f"{'FAILED' if problem else 'ok'} {mode}, {kind} save: {verdict}", flush=True)
        passed &= not problem
    return passed


def find_device() -> str:
    if torch.cuda.device_count():
        return "cuda"
    return "xla" if find_spec("torch_xla") else "cpu"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=MODES, default=find_device())
    parser.add_argument(
        "--root",
        default=tempfile.gettempdir(),
        help="the directory or URL to save under; only a new folder in it is written, and then removed",
    )
    options = parser.parse_args()
    torch.optim.AdamW([torch.zeros(1)])  # the first one imports much of torch, which every job would repeat
    hardware = options.device
    if options.device == "xla":
        import torch_xla

        hardware = f"torch_xla {torch_xla.__version__} with its {torch_xla.runtime.device_type()} backend"
    print(f"checking torch {torch.__version__} on {hardware}", flush=True)
    root = f"{options.root.rstrip('/')}/distckpt-check-{uuid.uuid4().hex[:8]}"
    try:
        results = [check(options.device, mode, root) for mode in MODES[options.device]]
    finally:
        filesystem, path = fsspec.url_to_fs(root)
        if filesystem.exists(path):
            filesystem.rm(path, recursive=True)
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
