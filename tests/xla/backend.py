"""Runs test functions on the real torch_xla, with its CPU backend, away from the pytest process.

One helper process imports torch_xla, and each job is a fork of it with a runtime of its own. Jobs are
module-level functions that import torch_xla themselves and return CPU values.
"""

import importlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.support.ranks import Outcome, run_alone, run_ranks

DEADLINE = 120
QUICK_COMPILES = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_use_fusion_emitters=false",
    "--xla_cpu_parallel_codegen_split_count=1",
)
"""Compiling is most of these tests' time, and these cut it to a sixth."""


class Backend:
    def __init__(self):
        self._helper = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_import_once)

    def close(self):
        self._helper.shutdown()

    def alone(self, function, *args, devices=1, **options):
        """`function(*args)` in a process that was not launched."""
        return self._run(run_alone, _job, devices, function, args, options)

    def spmd(self, devices, function, *args, **options):
        """`function(*args)` in one process that drives all devices."""
        return self.alone(_spmd, function, args, options, devices=devices)

    def processes(self, count, function, *args, devices=1):
        """`function(rank, *args)` in processes that gloo joins, each with an XLA runtime."""
        return self._run(run_ranks, count, _process, devices, function, args)

    def replicas(self, count, function, *args, **options):
        """The values of `function(ordinal, *args)` under `torch_xla.launch`."""
        return values(self.try_replicas(count, function, *args, **options))

    def try_replicas(self, count, function, *args, **options):
        return self.alone(_torch_xla_launch, function, args, options, devices=count)

    def _run(self, runner, *args):
        return pickle.loads(self._helper.submit(_pickled, runner, *args).result())


def values(outcomes):
    failures = [f"replica {rank}: {each.trace}" for rank, each in enumerate(outcomes) if each.error]
    assert not failures, "\n".join(failures)
    return [each.value for each in outcomes]


def launch_replicas(launcher, function, *args, **options):
    """Have `launcher(callable)` start the replicas, and return what became of each."""
    from tests.xla import cpu_collectives

    cpu_collectives.enable()
    with tempfile.TemporaryDirectory() as folder:
        launcher(_Replica(folder, function, args, options))
        count = int(os.environ["CPU_NUM_DEVICES"])
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


class _Replica:
    """Launchers drop their functions' results, so these travel in files."""

    def __init__(self, folder, function, args, options):
        self.folder, self.function, self.args, self.options = folder, function, args, options

    def __call__(self, *_):
        import torch_xla.runtime as xr

        rank = xr.global_ordinal()
        try:
            outcome = Outcome(value=self.function(rank, *self.args, **self.options), finished=True)
        except BaseException as error:
            traceback.print_exc()  # the other replicas may abort the process before the file is read
            outcome = Outcome(error=error, trace=traceback.format_exc(), finished=True)
        Path(self.folder, str(rank)).write_bytes(pickle.dumps(outcome))


def _import_once():
    importlib.import_module("tests.conftest")
    os.environ["USE_TORCH_XLA"] = "1"  # which that has just turned off, for accelerate in the other tests
    for name in ("torch_xla.experimental.distributed_checkpoint", "accelerate", "distckpt"):
        importlib.import_module(name)


def _pickled(runner, *args):
    return pickle.dumps(runner(*args))  # by value: multiprocessing would share each tensor's memory


def _job(devices, function, args, options):
    os.environ["CPU_NUM_DEVICES"] = str(devices)
    os.environ["XLA_FLAGS"] += " " + " ".join(QUICK_COMPILES)
    # A launcher's children would outlive a job that is killed.
    os.register_at_fork(after_in_child=lambda: signal.alarm(DEADLINE))
    return function(*args, **options)


def _process(rank, devices, function, args):
    return _job(devices, function, (rank, *args), {})


def _spmd(function, args, options):
    import torch_xla.runtime as xr

    xr.use_spmd()
    return function(*args, **options)


def _torch_xla_launch(function, args, options):
    import torch_xla

    return launch_replicas(lambda run: torch_xla.launch(run, start_method="fork"), function, *args, **options)
