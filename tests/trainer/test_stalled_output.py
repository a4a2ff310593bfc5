"""The trainers' own folders, on storage that stops answering."""

from contextlib import ExitStack

import pytest

from distckpt import StorageError
from distckpt.integrations.transformers import attach
from tests.support.ranks import run_alone
from tests.trainer.runs import After, latest_checkpoint, make_trainer, train
from tests.waiting.test_stalled_storage import EVERYTHING, stalled

STALL = "the storage made no progress"


def test_looking_for_the_latest_folder_raises(tmp_path):
    with stalled(tmp_path, *EVERYTHING), pytest.raises(StorageError, match=STALL):
        latest_checkpoint(tmp_path, timeout=0.1, distributed=False)


@pytest.mark.parametrize("call", ["preadv", "fsync"])
def test_sealing_raises(tmp_path, call):
    def job():
        with ExitStack() as stack, pytest.raises(StorageError, match=rf"checkpoint-2/.*{STALL}"):
            stall = After(2, lambda folder: stack.enter_context(stalled(folder, call)))
            train(tmp_path, {}, before=[stall], ddp_timeout=2, max_steps=2, eval_strategy="no")

    run_alone(job)
    assert not (tmp_path / "checkpoint-2" / "distckpt-seal.json").exists()


@pytest.mark.parametrize("given", [False, True])
def test_an_attached_trainers_look_for_its_own_folders_raises(tmp_path, given):
    def job():
        attach(trainer := make_trainer(output := tmp_path / "output"), tmp_path / "root", timeout=2)
        with stalled(output, "scandir"), pytest.raises(StorageError, match=rf"output: {STALL}"):
            trainer.train(resume_from_checkpoint=str(output) if given else None)

    run_alone(job)


def test_lightnings_look_for_its_own_files_raises(tmp_path):
    lit = pytest.importorskip("tests.trainer.lit")
    (output := tmp_path / "output").mkdir()
    saver = {"dirpath": tmp_path / "own"}  # Lightning itself lists this one, with no deadline

    def job():
        with stalled(output, "scandir"), pytest.raises(StorageError, match=rf"output: {STALL}"):
            lit.fit(output, {"root": tmp_path / "root", "timeout": 2}, saver=saver)

    run_alone(job)
