"""accelerate's XLA branch, which a Kaggle or Colab TPU takes."""

import os

import pytest

import distckpt
from tests.accelerated import jobs, notebook
from tests.xla.backend import launch_replicas, values

pytestmark = pytest.mark.xla

AS_ON_KAGGLE = {"KAGGLE_FAKE": "1", "TPU_NAME": "fake"}


def train(rank, root, **options):
    import torch_xla
    from accelerate import Accelerator

    accelerator = Accelerator()
    assert accelerator.distributed_type == "XLA"
    batch_size = 8 // accelerator.num_processes
    return jobs.train(
        accelerator, root, sync=torch_xla.sync, batch_size=batch_size, drop_last=True, **options
    )


def launch(root, **options):
    from accelerate import notebook_launcher

    os.environ.update(AS_ON_KAGGLE)
    return values(launch_replicas(notebook_launcher, train, root, **options))


@pytest.mark.parametrize("devices", [1, 4])
def test_resume_is_exact_within_an_epoch_and_on_both_sides_of_its_end(xla, tmp_path, devices):
    expected = xla.alone(launch, tmp_path, devices=devices)
    assert expected[0][0][3] == "end of epoch"
    assert xla.alone(launch, tmp_path, devices=devices, save=True) == expected
    for step in (2, 3, 4):
        resumed = xla.alone(launch, tmp_path, devices=devices, seed=step, load=step)
        assert resumed == [jobs.after(step, each) for each in expected]


def execute_notebook(folder):
    from tests.xla import cpu_collectives

    cpu_collectives.enable()
    return notebook.execute(folder, 1, AS_ON_KAGGLE)


@pytest.mark.parametrize("devices", [1, 4])
def test_running_the_notebooks_cell_again_resumes(xla, tmp_path, devices):
    notebook.assert_resumed(*xla.alone(execute_notebook, tmp_path, devices=devices))
    assert distckpt.list_checkpoints(tmp_path / "resumed")[-1].world_size == devices
    assert "xla" in distckpt.read(tmp_path / "resumed", only=["rng"])["rng"]
