"""The manager's numbers reach the trainers' own loggers."""

import csv

from tests.support.ranks import run_alone
from tests.trainer import attached, lit
from tests.trainer.runs import TrainerCallback

KEYS = {"checkpoint/pause_seconds", "checkpoint/save_seconds", "checkpoint/bytes_written"}


def test_the_trainers_callbacks_get_them(tmp_path):
    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.update(logs)

    seen = set()
    assert run_alone(lambda: attached.train(tmp_path, {}, callbacks=[Reporter()]) and seen) > KEYS


def test_lightnings_loggers_get_them(tmp_path):
    lit.on(1, tmp_path / "run", {}, logger=lit.pl.loggers.CSVLogger(tmp_path / "logs"))
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        assert set(next(csv.reader(file))) > KEYS
