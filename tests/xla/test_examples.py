"""The example scripts, on the CPU backend."""

import contextlib
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import distckpt
from tests.test_docs import XLA_GUIDE, examples
from tests.xla.training import assert_same

pytestmark = pytest.mark.xla

REPOSITORY = Path(__file__).parents[2]


def run_main(module, *arguments, output=None):
    from tests.xla import cpu_collectives

    cpu_collectives.enable()
    sys.path.insert(0, str(REPOSITORY / "examples"))
    sys.argv = [module, *map(str, arguments)]
    with contextlib.ExitStack() as stack:
        if output is not None:
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(output.open("w"))))
        try:
            importlib.import_module(module).main()
        except SystemExit as stop:
            return stop.code
    return 0


def test_the_node_check_finds_xla_and_passes(xla, tmp_path):
    status = xla.alone(run_main, "check_node", "--root", tmp_path, output=tmp_path / "output", devices=2)
    printed = (tmp_path / "output").read_text()
    assert status == 0, printed
    assert "with its CPU backend" in printed
    assert printed.count("ok replicas") == printed.count("ok spmd") == 2


def test_the_guides_example_runs(xla, tmp_path):
    (tmp_path / "train.py").write_text("\n".join(text for _, text in examples(XLA_GUIDE)))
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True)
    assert [each.step for each in distckpt.list_checkpoints(tmp_path / "runs" / "tpu")] == [10, 20]


TPU_CONFIG = REPOSITORY / "configs" / "accelerate" / "tpu.yaml"
COMMANDS = {
    "replicas": ["tpu_train"],
    "spmd": ["tpu_train", "--spmd"],
    "accelerate": [
        "accelerate.commands.launch",
        "--config_file",
        TPU_CONFIG,
        REPOSITORY / "examples/accelerate_train.py",
    ],
}


@pytest.mark.parametrize(("command", "devices"), [("replicas", 2), ("spmd", 2), ("accelerate", 1)])
def test_the_trainer_resumes_exactly(xla, tmp_path, command, devices):
    def train(root):
        options = ("--root", root, "--steps", 2, "--save-every", 1)
        assert xla.alone(run_main, *COMMANDS[command], *options, devices=devices) == 0
        return distckpt.list_checkpoints(root)

    halfway, _ = train(tmp_path / "straight")
    (tmp_path / "resumed").mkdir()
    Path(halfway.path).rename(tmp_path / "resumed" / Path(halfway.path).name)
    assert train(tmp_path / "resumed")[0].created == halfway.created
    assert "xla" in distckpt.read(tmp_path / "resumed", only=["rng"])["rng"]
    assert_same(*(distckpt.read(tmp_path / name, only=["model"]) for name in ("resumed", "straight")))
