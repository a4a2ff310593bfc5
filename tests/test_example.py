"""The trainer in examples/, its settings, and the scripts that launch it."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import distckpt
from tests.support.ranks import run_ranks, try_ranks
from tests.support.servers import free_ports

pytest.importorskip("yaml")

REPOSITORY = Path(__file__).parents[1]
CONFIGS, SCRIPTS = REPOSITORY / "configs", REPOSITORY / "launch_scripts"
TINY = ["width=8", "heads=2", "layers=1", "context=16", "batch_size=128", "device=cpu"]

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(REPOSITORY / "examples")
    trainer, settings = importlib.import_module("train"), importlib.import_module("settings")


def job(rank, strategy, root, *overrides, last_batch=None):
    if last_batch:
        batches = trainer.forever

        def die_midway(loader):
            yield from (batch for _, batch in zip(range(last_batch), batches(loader), strict=False))
            os._exit(9)

        trainer.forever = die_midway
    arguments = [*TINY, "steps=4", "save_every=2", f"root={root}", *overrides]
    return trainer.train(settings.read_settings(CONFIGS / f"{strategy}.yaml", arguments), torch.device("cpu"))


@pytest.mark.parametrize("strategy", ["single", "ddp", "fsdp1", "fsdp2"])
def test_the_trainer_resumes_bit_for_bit(strategy, tmp_path):
    ranks, options = (1, {"process_group": False}) if strategy == "single" else (2, {})
    expected = run_ranks(ranks, job, strategy, tmp_path / "whole", "save_every=4", **options)
    died = try_ranks(ranks, lambda rank: job(rank, strategy, tmp_path / "cut", last_batch=3), **options)
    assert 9 in [outcome.exitcode for outcome in died]
    assert [checkpoint.step for checkpoint in distckpt.list_checkpoints(tmp_path / "cut")] == [2]
    assert run_ranks(ranks, job, strategy, tmp_path / "cut", "seed=7", **options) == expected


def read(tmp_path, content, *overrides):
    path = tmp_path / "my settings.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return settings.read_settings(path, overrides)


def test_single_yaml_lists_every_setting_and_every_config_is_valid():
    text = (CONFIGS / "single.yaml").read_text()
    assert [name for name in settings.Settings.__struct_fields__ if f"\n{name}: " not in text] == []
    assert {settings.read_settings(path).root for path in CONFIGS.glob("*.yaml")} == {
        f"runs/{path.stem}" for path in CONFIGS.glob("*.yaml")
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_are_read_as_people_type_them(encoding, tmp_path):
    lines = ["root: 2024.10", "learning_rate: 3e-4", "steps: 10_000", "save_every: '1e3'", "strategy: FSDP2"]
    lines += ["keep_last:", "keep_best: None", "async_save: yes", "dropout: .2", "seed: 010"]
    assert read(tmp_path, "\r\n".join(lines).encode(encoding), "keep_every=5") == settings.Settings(
        root="2024.10",
        learning_rate=0.0003,
        steps=10000,
        save_every=1000,
        strategy="fsdp2",
        async_save=True,
        dropout=0.2,
        seed=10,
        keep_every=5,
    )
    assert read(tmp_path, "root: a", "root=My Runs/lr=0.1 #2").root == "My Runs/lr=0.1 #2"
    timed = read(tmp_path, "root: a\nmirror: gs://Bucket/1\nsave_every: 15 min")
    assert (timed.mirror, timed.save_every) == ("gs://Bucket/1", "15 min")


def test_a_setting_that_the_manager_refuses_is_reported_like_the_others(tmp_path):
    with pytest.raises(settings.SettingsError, match="save_every"):
        trainer.open_manager(read(tmp_path, "save_every: often", f"root={tmp_path}"), {"values": {}})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("root: a\nkeep-last: 2", "line 2: .*Did you mean keep_last"),
        ("root: a\nstrategy: fsdp", "line 2: .*ddp, fsdp1, fsdp2, single"),
        ("root: a\nkeep_last: 0", "keep_last cannot be '0'.*>= 1"),
        ("root: a\nsteps: 1.5", "steps cannot be '1.5'"),
        ("root: a\nsteps: true", "steps cannot be 'true'"),
        ("root: a\nlearning_rate: nan", "learning_rate cannot be"),
        ("root: a\nsteps: 1\nsteps: 2", "line 3: steps is set twice"),
        ("root: a\nmodel:\n  width: 8", "line 2: .*no list or section"),
        ("root: a\nheads: 5", "multiple of heads"),
        ("root: a\n\tsteps: 1", "not valid YAML"),
        ("root: null", "root cannot be"),
        ("steps: 1", "root is not set"),
        ("", "name: value"),
        ("root: é".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_bad_setting_is_named_with_its_line(content, words, tmp_path):
    with pytest.raises(settings.SettingsError, match=words):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("strategy", "ranks", "words"), [("single", "2", "Use ddp"), ("ddp", "0", "torchrun")]
)
def test_a_strategy_that_does_not_suit_the_launch_is_refused(strategy, ranks, words, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", ranks)
    with pytest.raises(settings.SettingsError, match=words):
        trainer.check_launch(settings.Settings(root="a", strategy=strategy))


def test_an_environment_is_installed_once_and_again_after_a_change_or_a_failure(tmp_path):
    checkout = tmp_path / "a checkout"
    shutil.copytree(SCRIPTS, checkout / "launch_scripts")
    (checkout / "pyproject.toml").write_text("first")
    # Stands in for Python, and notes what pip is asked for.
    python = tmp_path / "my python"
    python.write_text(
        '#!/bin/sh\ncase "$2" in\n'
        'venv) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;\n'
        'pip) shift 5; printf "%s|" "$@"; echo; exit "${FAIL:-0}" ;;\n'
        "esac\n"
    )
    python.chmod(0o755)

    def ensure(*arguments, **variables):
        script = 'set -u; source "a checkout/launch_scripts/environment.sh"; ensure_environment .venv "$@"'
        done = subprocess.run(
            ["bash", "-c", script, "bash", *arguments],
            env={"PATH": os.environ["PATH"], "PYTHON": str(python), **variables},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stdout.splitlines()

    assert ensure("torch>=2", "a,b", "x") == (0, ["torch>=2|", f"torch>=2|--editable|{checkout}[a,b]|x|"])
    assert ensure("torch>=2", "a,b", "x") == (0, [])
    assert ensure("", "a", DISTCKPT_TORCH="torch==9", FAIL="3") == (3, ["torch==9|"])
    assert len(ensure("torch>=2", "a,b", "x")[1]) == 2
    (checkout / "pyproject.toml").write_text("second")
    assert len(ensure("torch>=2", "a,b", "x")[1]) == 2


@pytest.fixture
def environment():
    return os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(REPOSITORY)}


@pytest.mark.slow
def test_the_demo_kills_a_job_and_resumes_it_exactly(tmp_path, environment):
    shorter = [*TINY, "steps=50", "save_every=20", "log_every=5", "root=my runs"]
    output = subprocess.check_output(
        [sys.executable, REPOSITORY / "examples" / "demo.py", *shorter],
        cwd=tmp_path,
        env=environment,
        text=True,
    )
    assert "SIGKILL" in output and "OK: resumed from step" in output
    assert "step-00000050  sharded" in output


@pytest.mark.slow
def test_two_nodes_train_together(tmp_path, environment):
    environment["MASTER_PORT"] = str(free_ports(1)[0])
    arguments = [CONFIGS / "ddp.yaml", *TINY, "steps=2", f"root={tmp_path}"]
    nodes = [
        subprocess.Popen(
            [SCRIPTS / "torchrun_multi_node.sh", "127.0.0.1", "2", node, "1", *arguments], env=environment
        )
        for node in "01"
    ]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert [(saved.step, saved.world_size) for saved in distckpt.list_checkpoints(tmp_path)] == [(2, 2)]
