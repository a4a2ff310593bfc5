import json
import re
import shutil
from dataclasses import dataclass

import pytest

from distckpt import CheckpointManager
from distckpt.cli import main, pruning
from tests.support.models import build, train, whole
from tests.support.ranks import run_ranks
from tests.support.retries import hurry_retries
from tests.support.servers import s3  # noqa: F401
from tests.support.stores import drive, memory  # noqa: F401


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, and requires its exit status."""
    monkeypatch.setattr(pruning, "_SETTLING_SECONDS", 0.01)
    hurry_retries(monkeypatch)

    def run(*arguments, status=0):
        capsys.readouterr()
        result = Result(main([str(each) for each in arguments]), *capsys.readouterr())
        assert "Traceback" not in result.err, result.err
        advice = r"\b(resume|load|save)\(|=True|metric=|file with distckpt\."
        assert not re.search(advice, result.err), "advice for Python"
        assert result.status == status, result
        return result

    return run


def _train_sharded(rank, root):
    state = build("fsdp2")
    states = {}
    with CheckpointManager(root, state, metric="loss") as manager:
        for step in (1, 2):
            train(state)
            manager.save(step, {"loss": step / 4})
            states[step] = whole(state)
    return states


@pytest.fixture(scope="session")
def _sharded(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded") / "run"
    return root, run_ranks(2, _train_sharded, root)[0]


@pytest.fixture
def sharded(_sharded, tmp_path):
    """A root with steps 1 and 2 of a run under FSDP2 on two ranks."""
    return shutil.copytree(_sharded[0], tmp_path / "run")


@pytest.fixture
def trained(_sharded):
    """Rank 0's whole state at each step of that run."""
    return _sharded[1]
