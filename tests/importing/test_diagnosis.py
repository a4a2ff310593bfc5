import collections
import json
import os
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp

import distckpt
from distckpt import CheckpointError, CorruptCheckpointError, UnsupportedValueError
from distckpt.convert.foreign.diagnosis import diagnose
from distckpt.convert.foreign.importing import import_checkpoint
from tests.importing.sources import ALL, WEIGHTS, dcp_folder, safetensors_file, shard_folder, torch_file
from tests.support.models import assert_same


def explained(source):
    """The one problem, which an import must refuse in the same words."""
    (problem,) = diagnose(source).problems
    root = source.parent / "run"
    with pytest.raises(CorruptCheckpointError) as refusal:
        import_checkpoint(source, root)
    assert problem.explanation in str(refusal.value) and not root.exists()
    return problem.explanation


def largest(source):
    files = [path for path in source.iterdir() if path.name != ".metadata"] if source.is_dir() else [source]
    return max(files, key=os.path.getsize)


@pytest.mark.parametrize("make", ALL)
def test_a_sound_source_has_no_problems(tmp_path, make):
    diagnosis = diagnose(make(tmp_path))
    assert diagnosis.ok
    assert any("no checksums" in note for note in diagnosis.notes) == (
        make in (safetensors_file, shard_folder)
    )


@pytest.mark.parametrize("protocol", [2, 4])
def test_unusual_contents_are_not_taken_for_damage(tmp_path, protocol):
    base = torch.arange(12.0)
    tagged = torch.nn.Parameter(base.clone())
    tagged.tag = {"a", "b"}
    contents = {
        "views": [base[3:], base.view(3, 4).T, base[:1].expand(5, 5), base[12:], torch.empty(0), tagged],
        "kinds": [base.to(torch.float8_e4m3fn), base.to_sparse(), torch.tensor(1j)],
        "objects": [torch.nn.LSTM(1, 1), collections.defaultdict(list, a=[1]), collections.deque([base])],
    }
    assert diagnose(torch_file(tmp_path, contents, pickle_protocol=protocol)).problems == []


def test_weights_that_a_save_hook_put_in_a_folder_count(tmp_path):
    (unet := tmp_path / "old" / "unet").mkdir(parents=True)
    safetensors_file(unet).rename(unet / "diffusion_pytorch_model.safetensors")
    (unet / "config.json").write_text("{}")
    torch.save({}, unet.parent / "random_states_0.pkl")
    report = import_checkpoint(unet.parent, tmp_path / "run")
    assert_same(distckpt.read(tmp_path / "run"), {"model_unet": WEIGHTS})
    assert [each.source for each in report.omitted] == ["random_states_0.pkl", "unet/config.json"]


@pytest.mark.parametrize("name", ["rng_state.pth", "rng_state_3.pth", "random_states_1.pkl"])
def test_a_folder_with_only_random_state_is_hollow(tmp_path, name):
    (folder := tmp_path / "saved").mkdir()
    torch.save({"cpu": torch.get_rng_state()}, folder / name)
    assert f"hollow: it has only '{name}', and no model weights" in explained(folder)


@pytest.mark.parametrize(
    "make", [*ALL, lambda folder: torch_file(folder, _use_new_zipfile_serialization=False)]
)
@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.999])
def test_a_file_that_a_full_disk_cut_short(tmp_path, make, share):
    file = largest(source := make(tmp_path))
    os.truncate(file, int(file.stat().st_size * share))
    assert "a disk that filled up" in explained(source)


@pytest.mark.parametrize("make", [shard_folder, dcp_folder])
def test_a_shard_that_is_missing_from_its_index(tmp_path, make):
    (shard := largest(source := make(tmp_path))).unlink()
    explanation = explained(source)
    assert f"The shard '{shard.name}' is missing" in explanation and "'a.weight'" in explanation


@pytest.mark.parametrize(
    ("make", "index"), [(shard_folder, "model.safetensors.index.json"), (dcp_folder, ".metadata")]
)
def test_shards_without_their_index(tmp_path, make, index):
    source = make(tmp_path)
    os.truncate(source / index, 20)
    assert "cut short or malformed" in explained(source)
    (source / index).unlink()
    assert "last" in explained(source)


def test_an_index_reaches_nothing_outside_its_folder(tmp_path):
    outside, folder = safetensors_file(tmp_path), shard_folder(tmp_path)
    for path in (f"../{outside.name}", str(outside)):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a.weight": path}}))
        assert "is missing" in explained(folder)


def test_shards_of_different_saves(tmp_path):
    folder = shard_folder(tmp_path)
    safetensors_file(tmp_path, {"c.weight": torch.ones(1)}).replace(largest(folder))
    assert "different saves" in explained(folder)


def freed(folder):
    view = torch.ones(12)[4:].view(2, 4)
    view.untyped_storage().resize_(0)
    path = torch_file(folder, {"model": {"fine": torch.ones(2), "a.weight": view}, "config": range(3)})
    with pytest.raises(RuntimeError, match="not resizable"):
        torch.load(path, weights_only=False)
    return path


def skipped(folder):
    with torch.serialization.skip_data():
        return torch_file(folder)


@pytest.mark.parametrize(
    "make",
    [
        freed,
        skipped,
        lambda folder: torch_file(folder, {"a.weight": torch.nn.Parameter(torch.ones(2, device="meta"))}),
        lambda folder: torch_file(folder, {"a.weight": torch.empty(0)}),
        lambda folder: safetensors_file(folder, {"a.weight": torch.empty(0), "a.bias": torch.ones(2)}),
    ],
    ids=["freed", "skipped", "meta", "zero-3", "zero-3-safetensors"],
)
def test_tensors_that_were_saved_without_their_storage(tmp_path, make):
    explanation = explained(make(tmp_path))
    assert "without their storage" in explanation and "a.weight'" in explanation and "fine" not in explanation


@pytest.mark.parametrize("make", [torch_file, dcp_folder])
def test_a_flipped_bit_that_torch_would_load_names_its_tensor(tmp_path, make):
    file = largest(source := make(tmp_path))
    data = bytearray(file.read_bytes())
    data[data.index(WEIGHTS["a.weight"].numpy().tobytes()) + 100] ^= 1
    file.write_bytes(data)
    assert "'a.weight'" in explained(source)


def test_an_archive_without_crcs_is_sound_and_says_so(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        source = torch_file(tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert diagnose(source).ok and "CRCs turned off" in diagnose(source).notes[0]


@pytest.mark.filterwarnings("ignore")
def test_dcps_other_serialization_is_not_taken_for_damage(tmp_path):
    writer = dcp.FileSystemWriter(
        tmp_path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS
    )
    dcp.save(WEIGHTS, storage_writer=writer)
    with pytest.raises(UnsupportedValueError, match="SAFETENSORS"):
        diagnose(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_torchscript_module_is_not_taken_for_damage(tmp_path):
    torch.jit.script(torch.nn.Linear(1, 1)).save(source := tmp_path / "old.pt")
    with pytest.raises(UnsupportedValueError, match="--allow-pickle"):
        import_checkpoint(source, tmp_path / "run")
    import_checkpoint(source, tmp_path / "run", allow_pickle=True)
    assert list(distckpt.read(tmp_path / "run")["model"]) == ["weight", "bias"]


def test_a_git_lfs_pointer(tmp_path):
    (source := tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in explained(source)


@pytest.mark.parametrize("make", ALL)
@pytest.mark.filterwarnings("ignore")
def test_random_damage_gives_our_own_errors_and_never_changes_what_has_crcs(tmp_path, make):
    source, dice = make(tmp_path), random.Random(0)
    files = sorted(source.iterdir()) if source.is_dir() else [source]
    for trial in range(60):
        original = (file := dice.choice(files)).read_bytes()
        data = bytearray(original)
        data[dice.randrange(-min(600, len(data)), min(600, len(data)))] ^= 1 << dice.randrange(8)
        file.write_bytes(data)
        root = f"memory://{tmp_path.name}/{trial}"
        try:
            diagnose(source)
            import_checkpoint(source, root)
        except CheckpointError:
            pass
        else:
            if file.suffix in (".pt", ".distcp"):
                assert_same(distckpt.read(root), {"model": WEIGHTS})
        file.write_bytes(original)
