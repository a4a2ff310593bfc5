"""The notebook and the scripts, started as users start them."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import distckpt
from tests.accelerated import notebook
from tests.support.ranks import run_alone
from tests.support.servers import free_ports

REPOSITORY = Path(__file__).parents[2]
CONFIGS = REPOSITORY / "configs" / "accelerate"


def free_port():
    return str(free_ports(1)[0])


def execute_on_a_free_port(folder, processes):
    import accelerate

    accelerate.notebook_launcher = partial(accelerate.notebook_launcher, use_port=free_port())
    return notebook.execute(folder, processes, {"ACCELERATE_USE_CPU": "true"})


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_running_the_notebooks_cell_again_resumes(tmp_path, processes):
    pytest.importorskip("transformers.models.gpt2.modeling_gpt2")
    notebook.assert_resumed(*run_alone(execute_on_a_free_port, tmp_path, processes))
    assert distckpt.list_checkpoints(tmp_path / "resumed")[-1].world_size == processes


def script(name, *arguments):
    environment = {**os.environ, "PYTHON": sys.executable, "PYTHONPATH": str(REPOSITORY), "PORT": free_port()}
    command = [REPOSITORY / "launch_scripts" / name, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_launch_resumes(config, root, processes):
    """The second launch starts from the first one's middle, and must arrive where it did."""
    launch = partial(script, "accelerate_launch.sh", CONFIGS / config, "--steps", 4, "--save-every", 2)
    launch("--root", root / "straight")
    halfway, end = distckpt.list_checkpoints(root / "straight")
    assert end.world_size == processes
    (root / "resumed").mkdir()
    Path(halfway.path).rename(root / "resumed" / Path(halfway.path).name)
    assert "starting after step 2" in launch("--root", root / "resumed")
    return [distckpt.read(root / name, only=["model"])["model"] for name in ("resumed", "straight")]


@pytest.mark.slow
def test_accelerate_launch_resumes_on_two_cpu_processes(tmp_path):
    torch.testing.assert_close(*assert_launch_resumes("cpu.yaml", tmp_path, 2), rtol=0, atol=0)


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_accelerate_accepts_the_config(config):
    from accelerate.commands.config.config_args import load_config_from_file

    kinds = {"cpu": "MULTI_CPU", "ddp": "MULTI_GPU", "fsdp2": "FSDP", "tpu": "XLA"}
    assert load_config_from_file(str(config)).distributed_type == kinds[config.stem]


@pytest.mark.slow
def test_the_node_check_passes_on_the_cpu_and_leaves_nothing(tmp_path):
    assert (
        script("check_node.sh", "--device", "cpu", "--root", tmp_path).count("resumed bit for bit on 2") == 4
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
def test_the_node_check_passes_on_the_gpus(tmp_path):
    assert script("check_node.sh", "--device", "cuda", "--root", tmp_path).count("resumed bit for bit") == 4


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("config", ["ddp.yaml", "fsdp2.yaml"])
def test_accelerate_launch_resumes_on_two_gpus(tmp_path, config):
    # Attention's backward pass is not deterministic on a GPU. The node check compares bits.
    torch.testing.assert_close(*assert_launch_resumes(config, tmp_path, 2), rtol=0, atol=1e-3)
