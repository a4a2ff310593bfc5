import argparse
import collections
import pickle
import tempfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import distckpt
from distckpt import CheckpointNotFoundError, CheckpointPathError, StepConflictError, UnsupportedValueError
from distckpt.convert.foreign.diagnosis import diagnose
from distckpt.convert.foreign.importing import import_checkpoint
from tests.importing.sources import ALL, WEIGHTS, Trap, dcp_folder, torch_file
from tests.support.models import assert_same
from tests.support.ranks import run_ranks
from tests.support.servers import s3  # noqa: F401


def imported(tmp_path, value, **options):
    report = import_checkpoint(torch_file(tmp_path, value), tmp_path / "run", **options)
    return report, distckpt.read(tmp_path / "run")


def trained():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    model(torch.ones(2)).sum().backward()
    for _ in range(3):
        optimizer.step()
    return model.state_dict(), optimizer.state_dict(), scheduler.state_dict()


MODEL, OPTIMIZER, SCHEDULER = trained()


@pytest.mark.parametrize("make", ALL)
def test_every_kind_comes_from_a_bucket_and_leaves_no_copy(tmp_path, monkeypatch, s3, make):  # noqa: F811
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    local = make(tmp_path)
    url = f"{s3.url}/{local.name}"
    bucket = fsspec.filesystem("s3", **s3.options)
    for path in local.iterdir() if local.is_dir() else [local]:
        bucket.pipe(f"{s3.url}/{path.relative_to(tmp_path)}", path.read_bytes())
    calls = []
    assert diagnose(url, storage_options=s3.options).ok
    import_checkpoint(
        url, f"{s3.url}/run", storage_options=s3.options, progress=lambda *call: calls.append(call)
    )
    assert_same(distckpt.read(f"{s3.url}/run", storage_options=s3.options), {"model": WEIGHTS})
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1] > 0
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("saved", "items", "step"),
    [
        (MODEL, ["model"], 0),
        (OPTIMIZER, ["optimizer"], 3),
        ({"model": MODEL, "optimizer": OPTIMIZER, "epoch": 7}, ["model", "optimizer", "extra"], 7),
        ({"model_state_dict": MODEL, "optimizer_state_dict": OPTIMIZER}, ["model", "optimizer"], 3),
        ({"net": MODEL, "sched": SCHEDULER, "iter_num": np.int64(9)}, ["model", "scheduler", "extra"], 9),
        ({"state_dict": MODEL, "step": torch.tensor(4), "epoch": 1}, ["model", "extra"], 4),
        (
            {
                "state_dict": MODEL,
                "optimizer_states": [OPTIMIZER],
                "lr_schedulers": [SCHEDULER],
                "global_step": 8,
            },
            ["model", "optimizer", "scheduler", "extra"],
            8,
        ),
        ({"state_dict": MODEL, "state_dict_ema": MODEL}, ["model", "state_dict_ema"], 0),
        ({"model": MODEL, "ema": {"decay": 0.9, "shadow": MODEL}}, ["model", "ema"], 0),
        ({"G": MODEL, "D": MODEL, "opt": {"G": OPTIMIZER, "D": OPTIMIZER}}, ["G", "D", "opt_G", "opt_D"], 3),
        ({**WEIGHTS, "optimizer": OPTIMIZER, "step": -1}, ["model", "optimizer", "extra"], 3),
        ({**WEIGHTS, "step": torch.tensor(6), "lr": 0.1}, ["model", "extra"], 6),
        ({**WEIGHTS, "a._extra_state": {"x": 1}, "train_state": {"step": 7}}, ["model", "train"], 7),
        (
            {"a/b": {"x": 1}, "a:b": {"x": 2}, "rng": {"x": 3}, 5: {"x": 4}},
            ["a_b", "old_a_b", "old_rng", "5"],
            0,
        ),
        (torch.ones(3), ["extra"], 0),
    ],
)
def test_the_usual_shapes_are_sorted_into_items(tmp_path, saved, items, step):
    report, read = imported(tmp_path, saved)
    assert [each.item for each in report.carried] == items and set(read) == set(items)
    assert report.checkpoint.step == step
    assert any(f"{step}" in note and "--step" in note for note in report.notes)


def test_plain_values_need_no_pickle_and_keep_their_types(tmp_path):
    extra = {
        "best": np.float32(0.5),
        "numpy_state": np.random.RandomState(1).get_state(),
        "columns": np.asfortranarray(np.arange(6).reshape(2, 3)),
        "args": argparse.Namespace(out=Path("runs"), lr=np.float64(0.1)),
        "loss": torch.tensor(1.5, requires_grad=True),
    }
    report, read = imported(tmp_path, {"model": MODEL, **extra}, step=12)
    assert_same(read["extra"], extra)
    assert report.checkpoint.step == 12 and not any("--step" in note for note in report.notes)


def test_wrappers_prefixes_go_and_a_child_called_module_stays(tmp_path):
    def model(wrap):
        return nn.ModuleDict({"module": nn.Linear(1, 1), "block": wrap(nn.Linear(1, 1))})

    wrapped = nn.DataParallel(torch.compile(model(checkpoint_wrapper), backend="eager"))
    report, read = imported(tmp_path, {key: value.detach() for key, value in wrapped.named_parameters()})
    assert set(read["model"]) == set(model(lambda module: module).state_dict())
    assert "'_checkpoint_wrapped_module.', '_orig_mod.', 'module.'" in report.notes[0]


def trapped_metadata(folder, trap):
    folder = dcp_folder(folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta.modules = [trap]
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return folder


@pytest.mark.parametrize(
    "make",
    [
        lambda folder, trap: torch_file(folder, {"model": MODEL, "x": trap}),
        lambda folder, trap: torch_file(folder, {"model": MODEL, "x": np.array([trap], object)}),
        lambda folder, trap: torch_file(folder, {"model": MODEL, "x": trap}, pickle_protocol=4),
        lambda folder, trap: torch_file(folder, {"x": trap}, _use_new_zipfile_serialization=False),
        lambda folder, trap: dcp_folder(folder, {"model": MODEL, "x": trap}),
        trapped_metadata,
    ],
    ids=["archive", "object-array", "protocol-4", "old-format", "dcp-value", "dcp-metadata"],
)
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_nothing_unsafe_is_unpickled_unless_allowed(tmp_path, make):
    source = make(tmp_path, Trap(sprung := tmp_path / "sprung"))
    with pytest.raises(UnsupportedValueError, match="--allow-pickle"):
        import_checkpoint(source, tmp_path / "run")
    if make is trapped_metadata:
        with pytest.raises(UnsupportedValueError, match="--allow-pickle"):
            diagnose(source)
    else:
        assert diagnose(source).ok
    assert not sprung.exists() and not (tmp_path / "run").exists()


def test_a_container_that_torch_cannot_fill_safely_is_named(tmp_path):
    with pytest.raises(UnsupportedValueError, match=r"collections\.deque"):
        imported(tmp_path, {"model": MODEL, "losses": collections.deque([1.0])})


def test_allowed_pickles_are_read_and_none_is_passed_on(tmp_path):
    model = nn.Linear(2, 2)
    report, read = imported(tmp_path, {"model": model, "epoch": 2, "other": range(3)}, allow_pickle=True)
    assert_same(read, {"model": dict(model.state_dict()), "extra": {"epoch": 2}})
    assert [each.source for each in report.omitted] == ["old.pt['other']"]


def test_a_value_that_is_left_out_is_named_with_its_whole_file_name(tmp_path):
    torch.save({"model": MODEL, "other": range(3)}, tmp_path / "try: 2.pt")
    report = import_checkpoint(tmp_path / "try: 2.pt", tmp_path / "run", allow_pickle=True)
    assert [each.source for each in report.omitted] == ["try: 2.pt['other']"]


def test_loose_values_survive_a_clash_of_names(tmp_path):
    inner = {"model": MODEL, "optimizer": OPTIMIZER, "step": 1}
    saved = {"app": inner, "step": 2, "other": range(3), "extra": {"kept": 4, "other": range(3)}}
    report, read = imported(tmp_path, saved, allow_pickle=True)
    assert (read["extra"], read["old_extra"]) == ({"kept": 4}, {"step": 2, "app_step": 1})
    assert [each.source for each in report.omitted] == ["old.pt['extra']['other']", "old.pt['other']"]


def test_dcp_keeps_lists_scalars_and_empty_tensors_and_says_what_it_made_text(tmp_path):
    kept = {"list": [torch.ones(2), {"a": 1}], "scalar": torch.tensor(True), "none": torch.empty(0, 3)}
    report = import_checkpoint(dcp_folder(tmp_path, {"x": kept, "y": {"by": {1: "a"}}}), tmp_path / "run")
    assert_same(distckpt.read(tmp_path / "run"), {"x": kept, "y": {"by": {"1": "a"}}})
    assert "'y.by'" in report.notes[0]


def test_one_ranks_shards_are_refused(tmp_path):
    from tests.support.models import build

    run_ranks(2, lambda rank: torch.save(build("fsdp2")["model"].state_dict(), tmp_path / f"{rank}.pt"))
    with pytest.raises(UnsupportedValueError, match="as each rank had them"):
        import_checkpoint(tmp_path / "0.pt", tmp_path / "run", allow_pickle=True)
    (tmp_path / "0.pt").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UnsupportedValueError, match="as each rank had them"):
        import_checkpoint(tmp_path, tmp_path / "run", allow_pickle=True)


def test_a_root_takes_only_later_steps(tmp_path):
    source = torch_file(tmp_path)
    for step in (5, 6):
        import_checkpoint(source, tmp_path / "run", step=step)
    for step in (None, 6):
        with pytest.raises(StepConflictError, match="already has step 6"):
            import_checkpoint(source, tmp_path / "run", step=step)
    assert [each.step for each in distckpt.list_checkpoints(tmp_path / "run")] == [5, 6]


def test_what_is_no_foreign_checkpoint_is_named_as_such(tmp_path):
    checkpoint = import_checkpoint(torch_file(tmp_path), tmp_path / "run").checkpoint.path
    (tmp_path / "notes.txt").write_text("some words")
    np.savez(tmp_path / "arrays.npz", a=np.ones(2))
    for path in (tmp_path / "notes.txt", tmp_path / "arrays.npz", tmp_path / "run", checkpoint, tmp_path):
        assert diagnose(path) is None
        with pytest.raises(CheckpointPathError, match="not a kind of checkpoint"):
            import_checkpoint(path, tmp_path / "other")
    assert diagnose(tmp_path / "absent.pt") is None
    with pytest.raises(CheckpointNotFoundError):
        import_checkpoint(tmp_path / "absent.pt", tmp_path / "other")
    for step in (9, 10):
        (tmp_path / f"checkpoint-{step}").mkdir()
    with pytest.raises(CheckpointPathError, match="checkpoint-10"):
        import_checkpoint(tmp_path, tmp_path / "other")
