import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import save_file

from distckpt import (
    CheckpointError,
    CheckpointPathError,
    CorruptCheckpointError,
    StepConflictError,
    UnsupportedValueError,
)
from distckpt.cli import main
from distckpt.convert.foreign.diagnosis import diagnose
from distckpt.convert.foreign.importing import import_checkpoint
from distckpt.integrations.trainer_output import Output
from distckpt.run.retention import Retention
from distckpt.storage import open_directory
from tests.support.ranks import run_alone
from tests.trainer.runs import (
    After,
    CheckpointCallback,
    TrainerCallback,
    alone,
    die,
    errors,
    flip,
    latest_checkpoint,
    steps,
    tiny_model,
    train,
)

SEAL = "distckpt-seal.json"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    alone(output := tmp_path_factory.mktemp("finished"), {})
    return output


@pytest.fixture
def sealed(finished, tmp_path):
    """checkpoint-2, 4, 6 and 8."""
    return Path(shutil.copytree(finished, tmp_path / "run"))


@pytest.fixture
def unsealed(sealed):
    for seal in sealed.glob(f"*/{SEAL}"):
        seal.unlink()
    return sealed


def newest(output):
    return os.path.basename(latest_checkpoint(output))


def test_a_new_run_has_no_checkpoint(tmp_path):
    assert latest_checkpoint(tmp_path / "absent") is None
    (tmp_path / "checkpoint-best").mkdir()
    (tmp_path / "checkpoint-5").mkdir()
    assert latest_checkpoint(tmp_path) is None


def test_paths_that_would_look_like_a_new_run_are_refused(sealed):
    for path in (sealed / "checkpoint-8", sealed / "checkpoint-8" / SEAL, "memory://run"):
        with pytest.raises(CheckpointPathError):
            latest_checkpoint(path)


def test_the_seal_is_as_documented(sealed):
    folder = sealed / "checkpoint-4"
    data = (folder / SEAL).read_bytes()
    seal = json.loads(data)
    released = ["checksum", "format_version", "step", "created", "world_size", "metrics", "files"]
    assert list(seal) == [*released, "metric", "mode"]
    assert seal["checksum"] == xxhash.xxh3_64_hexdigest(data.partition(b",")[2])
    assert (seal["format_version"], seal["step"], seal["world_size"]) == (1, 4, 1)
    log = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    assert seal["metrics"]["eval_loss"] == log[-1]["eval_loss"]
    assert seal["files"] == [
        {
            "path": path.name,
            "size": path.stat().st_size,
            "checksum": xxhash.xxh3_64_hexdigest(path.read_bytes()),
        }
        for path in sorted(folder.iterdir())
        if path.name != SEAL
    ]


def test_a_change_to_any_file_makes_the_folder_fall_back(sealed):
    for path in (sealed / "checkpoint-8").iterdir():
        original = path.read_bytes()
        for damage in (flip, lambda path: os.truncate(path, 5)):
            damage(path)
            assert newest(sealed) == "checkpoint-6", path.name
            assert [problem.file for problem in diagnose(path.parent).problems] == [str(path)]
            path.write_bytes(original)
    (sealed / "checkpoint-8" / "notes.txt").write_text("added later")
    assert newest(sealed) == "checkpoint-8"


def test_a_run_with_no_good_checkpoint_never_restarts_silently(sealed):
    for path in sealed.glob("*/optimizer.pt"):
        path.unlink()
    with pytest.raises(CorruptCheckpointError, match="none is good"):
        latest_checkpoint(sealed)


def test_a_seal_from_a_later_release_is_not_taken_for_damage(sealed):
    path = sealed / "checkpoint-8" / SEAL
    rest = path.read_bytes().partition(b",")[2].replace(b'"format_version": 1', b'"format_version": 2')
    path.write_bytes(b'{\n  "checksum": "%s",%s' % (xxhash.xxh3_64_hexdigest(rest).encode(), rest))
    with pytest.raises(CheckpointError, match="upgrade distckpt"):
        latest_checkpoint(sealed)


@pytest.mark.parametrize("kind", ["sealed", "unsealed"])
def test_forgetting_to_resume_overwrites_nothing(kind, request):
    output = request.getfixturevalue(kind)
    (error,) = errors(1, output, {"keep_last": 1}, resume=None)
    assert isinstance(error, StepConflictError) and "latest_checkpoint" in str(error)
    assert steps(output) == [2, 4, 6, 8]


def test_folders_from_before_the_callback_are_resumed_and_never_rotated(unsealed, caplog):
    os.truncate(unsealed / "checkpoint-8" / "optimizer.pt", 900)
    assert newest(unsealed) == "checkpoint-6"
    assert "cut short" in caplog.text and "has no seal" in caplog.text
    assert alone(unsealed, {"keep_last": 1}, max_steps=12, save_steps=3)["start"] == "checkpoint-6"
    assert {2, 4, 6, 12} <= set(steps(unsealed)) and 10 not in steps(unsealed)


def test_later_folders_are_superseded_by_a_rollback_and_stay(sealed):
    class EvaluateEachSave(TrainerCallback):  # transformers 4 does not evaluate at the last step
        def on_step_end(self, args, state, control, **_):
            control.should_evaluate = control.should_save

    alone(sealed, {"keep_last": 1}, resume=sealed / "checkpoint-2", max_steps=5, before=[EvaluateEachSave()])
    assert steps(sealed) == [5, 6, 8]
    assert newest(sealed) == "checkpoint-5"
    alone(sealed, {"keep_last": 1}, max_steps=6)
    assert steps(sealed) == [6, 8]
    assert newest(sealed) == "checkpoint-6"


def test_verify_calls_no_folder_ok_that_it_has_not_checked(sealed, capsys):
    def verified():
        status = main(["verify", str(sealed), "--json"])
        return status, [each["status"] for each in json.loads(capsys.readouterr().out)["checkpoints"]]

    (sealed / "checkpoint-2" / f"deleting-{'0' * 16}").touch()
    assert "removal had begun" in str(*diagnose(sealed / "checkpoint-2").problems)
    with pytest.raises(CorruptCheckpointError, match="removal had begun"):
        import_checkpoint(sealed / "checkpoint-2", sealed / "imported")
    (sealed / "checkpoint-6" / "distckpt-superseded").touch()
    flip(sealed / "checkpoint-6" / "model.safetensors")
    (sealed / "checkpoint-8" / SEAL).unlink()
    (sealed / ".distckpt-writing-checkpoint-8").touch()
    assert verified() == (1, ["incomplete", "ok", "damaged", "incomplete"])
    shutil.rmtree(sealed / "checkpoint-6")
    assert verified()[0] == 0
    shutil.rmtree(sealed / "checkpoint-4")
    assert verified() == (1, ["incomplete", "incomplete"])


def test_a_damaged_folder_displaces_no_good_one(sealed):
    (sealed / "checkpoint-2" / "optimizer.pt").unlink()
    alone(sealed, {"keep_best": 1, "metric": "eval_loss"}, max_steps=10)
    assert steps(sealed) == [2, 4, 10]


def test_a_save_is_ranked_only_by_an_evaluation_of_its_own_step(tmp_path):
    alone(tmp_path, {"keep_best": 1, "metric": "loss"}, eval_steps=3)
    assert steps(tmp_path) == [6, 8]  # not 4, which followed the best evaluation


def test_mode_max_keeps_the_highest(tmp_path):
    alone(tmp_path, {"keep_best": 2, "metric": "loss", "mode": "max"})
    assert steps(tmp_path) == [6, 8]


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ({"save_strategy": "best", "metric_for_best_model": "loss"}, "checkpoint-2"),
        (
            {"save_strategy": "epoch", "eval_strategy": "no", "per_device_train_batch_size": 16},
            "checkpoint-8",
        ),
        ({"save_only_model": True}, "checkpoint-8"),
    ],
    ids=["best", "epoch", "only-model"],
)
def test_other_ways_of_saving_are_sealed_and_leave_no_markers(tmp_path, arguments, kept):
    alone(tmp_path, {"keep_last": 1}, **arguments)
    assert os.listdir(tmp_path) == [kept]
    assert [(part.kind, part.ok) for part in diagnose(tmp_path).parts] == [
        ("Trainer checkpoint, sealed", True)
    ]


def test_a_save_into_a_partly_deleted_folder_is_not_removed_as_a_leftover(tmp_path):
    (tmp_path / "checkpoint-2").mkdir()
    (tmp_path / "checkpoint-2" / f"deleting-{'0' * 16}").touch()
    alone(tmp_path, {"keep_last": 1}, save_strategy="best", metric_for_best_model="loss", max_steps=2)
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")


@pytest.mark.parametrize("event", ["on_save", "on_step_begin"])
def test_a_jit_checkpoint_over_the_sealed_folder_is_resumed(tmp_path, event):
    jit = pytest.importorskip("transformers.trainer_jit_checkpoint")

    def preempt(trainer):
        (own,) = (
            each for each in trainer.callback_handler.callbacks if type(each) is jit.JITCheckpointCallback
        )

        def signalled(args, state, control, **_):
            own.jit_manager.is_checkpoint_requested |= state.global_step == 2

        trainer.add_callback(callback := TrainerCallback())
        setattr(callback, event, signalled)

    alone(tmp_path, {"keep_last": 1}, enable_jit_checkpoint=True, prepare=preempt)
    assert latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")


def test_a_kill_during_the_first_save_leaves_a_new_run(tmp_path):
    errors(1, tmp_path, {}, before=[After(2, lambda _: die())])
    assert steps(tmp_path) == [2] and latest_checkpoint(tmp_path) is None
    alone(tmp_path, {}, max_steps=2)
    assert os.listdir(tmp_path) == ["checkpoint-2"] and newest(tmp_path) == "checkpoint-2"


def test_rotation_can_be_cut_off_at_any_file(finished, tmp_path):
    class Cut(BaseException):
        pass

    def rotate(output, removals):
        storage = open_directory(output)
        remove, budget = storage.remove, iter(range(removals))

        def remove_some(paths):
            for path in paths:
                if next(budget, None) is None:
                    raise Cut
                remove([path])

        storage.remove = remove_some
        Output(storage, 8, lambda: None).rotate(Retention(keep_last=3), ())

    for removals in range(len(os.listdir(finished / "checkpoint-2")) + 1):
        output = Path(shutil.copytree(finished, tmp_path / str(removals)))
        with pytest.raises(Cut):
            rotate(output, removals)
        assert diagnose(output).parts[0].kind.endswith("partly deleted")
        rotate(output, 100)
        assert steps(output) == [4, 6, 8]


def test_a_peft_adapter_is_sealed_and_an_empty_one_refused(tmp_path):
    peft = pytest.importorskip("peft")

    def job():
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        empty = After(4, lambda folder: save_file({}, f"{folder}/adapter_model.safetensors"))
        with pytest.raises(CorruptCheckpointError, match="no tensors at all"):
            train(tmp_path, {"keep_last": 1}, model=peft.get_peft_model(tiny_model(), config), before=[empty])

    run_alone(job)
    assert newest(tmp_path) == "checkpoint-2"


def as_deepspeed(folder):
    """DeepSpeed does not run here: its file names stand for it, beside ZeRO-3's placeholder weights."""
    (engine := Path(folder, "global_step2")).mkdir()
    os.rename(f"{folder}/optimizer.pt", engine / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    torch.save(
        {"module": {"head.weight": torch.empty(0)}}, engine / "zero_pp_rank_0_mp_rank_00_model_states.pt"
    )
    save_file({"head.weight": torch.empty(0)}, f"{folder}/model.safetensors")


def as_sharded_fsdp(folder):
    """accelerate's FSDP plugin does not run on CPUs: the same DCP calls stand for it."""
    for name, file in (("pytorch_model_fsdp_0", "model.safetensors"), ("optimizer_0", "optimizer.pt")):
        torch.distributed.checkpoint.save({"model": {"w": torch.ones(2)}}, checkpoint_id=f"{folder}/{name}")
        os.remove(f"{folder}/{file}")


def test_zero_3s_placeholders_are_not_imported_as_weights(tmp_path):
    alone(tmp_path / "old", {}, max_steps=2, before=[After(2, as_deepspeed)])
    folder = tmp_path / "old" / "checkpoint-2"
    with pytest.raises(CorruptCheckpointError, match="without their storage"):
        import_checkpoint(folder, tmp_path / "run")
    for name in (SEAL, "model.safetensors"):
        (folder / name).unlink()
    with pytest.raises(UnsupportedValueError, match="Consolidate"):
        import_checkpoint(folder, tmp_path / "run")


@pytest.mark.parametrize("layout", [as_deepspeed, as_sharded_fsdp])
def test_an_engines_own_layout_is_not_taken_for_hollow(tmp_path, layout):
    alone(tmp_path, {}, max_steps=2, before=[After(2, layout)])
    assert (tmp_path / "checkpoint-2" / SEAL).exists() and newest(tmp_path) == "checkpoint-2"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            lambda f: save_file({"a.weight": torch.empty(0)}, f"{f}/model.safetensors"),
            "without their storage",
        ),
        (lambda f: os.truncate(f"{f}/optimizer.pt", 500), "cut short"),
        (lambda f: os.remove(f"{f}/optimizer.pt"), "optimizer's state is missing"),
        (lambda f: (as_sharded_fsdp(f), os.remove(f"{f}/optimizer_0/__0_0.distcp")), "is missing"),
    ],
    ids=["placeholders", "cut", "no-optimizer", "no-shard"],
)
def test_a_folder_that_could_not_be_resumed_is_not_sealed(tmp_path, damage, words):
    (error,) = errors(1, tmp_path, {}, before=[After(2, damage)])
    assert isinstance(error, CorruptCheckpointError) and words in str(error)
    assert not (tmp_path / "checkpoint-2" / SEAL).exists()


@pytest.mark.parametrize(
    ("keep", "arguments", "words"),
    [
        ({}, {"save_total_limit": 2}, "keep_last=2"),
        (
            None,
            {"save_total_limit": 2, "prepare": lambda t: t.add_callback(CheckpointCallback())},
            "keep_last",
        ),
        ({"keep_best": 1, "metric": "loss"}, {"eval_strategy": "no"}, "eval_strategy"),
        ({"keep_best": 1, "metric": "f1"}, {"metric_for_best_model": "eval_f1"}, "greater_is_better"),
    ],
    ids=["limit", "limit-added-later", "no-evaluation", "wrong-mode"],
)
def test_settings_that_would_lose_checkpoints_are_refused_before_training(tmp_path, keep, arguments, words):
    (error,) = errors(1, tmp_path, keep, **arguments)
    assert isinstance(error, ValueError) and words in str(error)
    assert steps(tmp_path) == []


def test_a_mistyped_metric_is_refused_once_the_first_folder_is_safe(tmp_path):
    (error,) = errors(1, tmp_path, {"keep_best": 1, "metric": "los"})
    assert isinstance(error, ValueError) and "'eval_loss'" in str(error)
    assert newest(tmp_path) == "checkpoint-2"


@pytest.mark.parametrize("options", [{"keep_last": 0}, {"keep_best": 1}, {"mode": "best"}, {"metric": 3}])
def test_bad_options_are_refused_at_once(options):
    with pytest.raises((ValueError, TypeError)):
        CheckpointCallback(**options)
