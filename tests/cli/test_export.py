import errno
import json
import os
import signal
import weakref
import zipfile
from argparse import Namespace
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from distckpt import read
from distckpt.cli import main
from distckpt.convert.export import files as export_files
from distckpt.convert.export import source as export_source
from distckpt.format.datafile import DTYPES
from distckpt.format.reader import CheckpointReader
from distckpt.storage import posix
from distckpt.storage.local import LocalStorage
from tests.cli.support import at, contents, data_file, flip_tensor, save
from tests.support.models import Net, assert_same, build, whole
from tests.support.ranks import run_ranks, try_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:ComplexHalf")

TARGETS = {"safetensors": "out.safetensors", "pt": "out.pt", "hf": "out", "dcp": "out"}
every_format = pytest.mark.parametrize("format", TARGETS)


def stock_load(out, format):
    """The model, as the library that owns the format reads it."""
    if format == "pt":
        return torch.load(out, weights_only=True)
    if format == "safetensors":
        return load_file(out)
    if format == "dcp":
        dcp_to_torch_save(out, converted := out.parent.parent / "converted.pt")
        return torch.load(converted, weights_only=False)["model"]
    if (out / "model.safetensors").exists():
        return load_file(out / "model.safetensors")
    names = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    return {key: load_file(out / name)[key] for key, name in names.items()}


def assert_weights(actual, expected):
    assert_same(dict(sorted(actual.items())), dict(sorted(expected.items())))


@pytest.fixture
def out(tmp_path, format):
    (tmp_path / "exports").mkdir()
    return tmp_path / "exports" / TARGETS[format]


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(export_files, "SHARD_BYTES", 700)
    monkeypatch.setattr(export_source, "BATCH_BYTES", 200)


@every_format
def test_an_export_holds_the_whole_trained_weights(cli, sharded, trained, out, format, small_shards):
    flags = ["--format", "dcp"] if format == "dcp" else []
    report = cli("export", sharded, out, "--step", 1, "--json", *flags).json
    assert_weights(stock_load(out, format), trained[1]["model"])
    files = contents(out.parent)
    assert list(report) == ["source", "path", "format", "items", "files", "size_bytes", "notes"]
    assert report["source"] == {"path": str(at(sharded, 1)), "step": 1}
    assert (report["path"], report["format"]) == (str(out), format)
    assert sorted(report["files"]) == sorted(map(os.path.basename, files))
    assert report["size_bytes"] == sum(map(len, files.values()))
    assert len(files) > 3 if out.is_dir() else len(files) == 1


@every_format
def test_dtype_casts_floating_weights_alone(cli, tmp_path, out, format):
    weights = {
        "w": torch.rand(5, dtype=torch.float64),
        "count": torch.tensor(2**40 + 1),
        "mask": torch.tensor([True]),
        "quantized": torch.ones(3).to(torch.float8_e4m3fn),
        "phase": torch.ones(2, dtype=torch.complex64),
        "nothing": torch.ones(0, 2),
    }
    cli("export", save(tmp_path / "run", {"model": weights}), out, "--format", format, "--dtype", "bf16")
    cast = {key: weights[key].bfloat16() for key in ("w", "nothing")}
    assert_weights(stock_load(out, format), weights | cast)


def test_a_cast_that_overflows_is_reported(cli, tmp_path):
    weights = {"mask": torch.tensor([-torch.inf]), "big": torch.tensor([1e6])}
    root = save(tmp_path / "run", {"model": weights})
    assert "became infinite, in 'big'." in cli("export", root, tmp_path / "a.pt", "--dtype", "float16").out
    assert "infinite" not in cli("export", root, tmp_path / "b.pt", "--dtype", "torch.bfloat16").out


@pytest.mark.parametrize("zip64_limit", [zipfile.ZIP64_LIMIT, 20])
def test_a_pt_export_is_a_sound_aligned_archive_with_ties(cli, tmp_path, monkeypatch, zip64_limit):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_limit)
    ones = torch.ones(48, dtype=torch.uint8)
    weights = {name: ones.clone().view(getattr(torch, name)) for name in DTYPES}
    weights |= {"tied": weights["float32"], "nested": {"t": (torch.rand(2, 3).T, 1)}}
    cli("export", save(tmp_path / "run", {"model": weights}), tmp_path / "model.pt")
    assert zipfile.ZipFile(tmp_path / "model.pt").testzip() is None
    for mmap in (False, True):
        loaded = torch.load(tmp_path / "model.pt", weights_only=True, mmap=mmap)
        assert list(loaded) == list(weights)
        assert_same(loaded["nested"], weights["nested"])
        for name in DTYPES:
            assert loaded[name].dtype == weights[name].dtype
            assert torch.equal(loaded[name].view(torch.uint8), weights[name].view(torch.uint8))
        assert loaded["tied"].data_ptr() == loaded["float32"].data_ptr()
        assert {loaded[name].data_ptr() % 64 for name in DTYPES} == {0}


def test_stock_dcp_loads_model_and_optimizer_on_other_ranks(cli, sharded, trained, tmp_path):
    def job(rank):
        state = build("fsdp2", seed=5)
        model, optimizer = get_state_dict(state["model"], state["optimizer"])
        target = {"model": model, "optimizer": optimizer, "progress": state["progress"]}
        dcp.load(target, checkpoint_id=tmp_path / "dcp")
        set_state_dict(
            state["model"],
            state["optimizer"],
            model_state_dict=target["model"],
            optim_state_dict=target["optimizer"],
        )
        return whole(state)

    report = cli("export", sharded, tmp_path / "dcp", "--format", "dcp", "--json").json
    assert report["items"] == ["model", "optimizer", "scheduler", "progress"]
    loaded = run_ranks(3, job)[2]
    for item in ("model", "optimizer", "progress"):
        assert_same(loaded[item], trained[2][item])


def test_a_dcp_export_keeps_values_and_leaves_the_optimizer_uncast(cli, sharded, tmp_path):
    saved = read(sharded)
    notes = {"pair": (torch.rand(2), 1), "array": np.arange(3), "args": Namespace(lr=1)}
    root = save(tmp_path / "mixed", {"model": Net(), "optimizer": saved["optimizer"], "notes": notes})
    cli("export", root, tmp_path / "dcp", "--format", "dcp", "--dtype", "fp16")
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "all.pt")
    loaded = torch.load(tmp_path / "all.pt", weights_only=False)
    assert loaded["model"]["gain"].dtype == torch.float16
    assert_weights(loaded["optimizer"]["state"]["gain"], saved["optimizer"]["state"]["gain"])
    assert torch.equal(loaded["notes"]["pair"][0], notes["pair"][0])
    assert (loaded["notes"]["array"].tolist(), loaded["notes"]["args"]) == ([0, 1, 2], notes["args"])


@every_format
def test_export_holds_few_tensors_at_once_and_reads_each_once(cli, tmp_path, out, format, monkeypatch):
    monkeypatch.setattr(export_source, "BATCH_BYTES", 8000)
    weights = {
        f"w{n}": torch.full((1000,), n, dtype=torch.int32 if n % 2 else torch.float32) for n in range(40)
    }
    root = save(tmp_path / "run", {"model": weights})
    alive, reads, peaks = weakref.WeakValueDictionary(), Counter(), []

    def fill(reader, targets, real=CheckpointReader.fill):
        for key, (piece,) in targets["model"].items():
            alive[key] = piece.data
            reads[key] += 1
        peaks.append(len(alive))
        real(reader, targets)

    monkeypatch.setattr(CheckpointReader, "fill", fill)
    cli("export", root, out, "--format", format, "--dtype", "float16")
    assert reads == Counter(list(weights))
    assert max(peaks) <= 3


@every_format
def test_existing_output_needs_force_which_spares_other_files(
    cli, sharded, trained, out, format, small_shards, monkeypatch
):
    folder = out if format in ("hf", "dcp") else out.parent
    folder.mkdir(exist_ok=True)
    mine = dict.fromkeys(("tokenizer.json", "config.json", "model-ema.safetensors", "a.distcp"), b"mine")
    for name in mine:
        (folder / name).write_bytes(b"mine")
    cli("export", sharded, out, "--format", format, "--step", 1)
    before = contents(folder)
    assert "--force" in cli("export", sharded, out, "--format", format, status=2).err
    assert contents(folder) == before
    for step, shard_bytes in ((2, 700), (1, 10**9), (2, 700)):
        monkeypatch.setattr(export_files, "SHARD_BYTES", shard_bytes)
        report = cli("export", sharded, out, "--format", format, "--step", step, "--force", "--json").json
        assert_weights(stock_load(out, format), trained[step]["model"])
        assert {name: data for name, data in contents(folder).items() if name not in report["files"]} == mine


@every_format
@pytest.mark.parametrize("replacing", [False, True])
def test_a_damaged_source_leaves_the_output_as_it_was(cli, sharded, out, format, replacing, small_shards):
    if replacing:
        cli("export", sharded, out, "--format", format, "--step", 1)
    before = contents(out.parent)
    flip_tensor(data_file(at(sharded, 2)), "blocks.1.down.bias")
    assert "blocks.1.down.bias" in cli("export", sharded, out, "--format", format, "--force", status=1).err
    assert contents(out.parent) == before
    assert out.exists() == replacing


@pytest.mark.parametrize("format", ["hf", "dcp"])
@pytest.mark.parametrize("landed", [False, True])
def test_ctrl_c_at_any_file_leaves_one_whole_model(
    cli, sharded, trained, out, format, landed, small_shards, monkeypatch
):
    flags = ["--format", format, "--item", "model", "--force"]
    count = len(cli("export", sharded, out, *flags, "--step", 1, "--json").json["files"])
    before = contents(out)
    for stop in range(count):
        calls = iter(range(count))

        def publish(storage, *arguments, real=LocalStorage.publish, calls=calls, stop=stop):
            if (interrupted := next(calls) == stop) and not landed:
                raise KeyboardInterrupt
            real(storage, *arguments)
            if interrupted:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(LocalStorage, "publish", publish)
            cli("export", sharded, out, *flags, status=130)
        if landed and stop == count - 1:
            assert_weights(stock_load(out, format), trained[2]["model"])
        else:
            assert contents(out) == before


@pytest.mark.parametrize("format", ["pt", "hf"])
def test_sigterm_leaves_nothing_behind(sharded, out, format, small_shards, monkeypatch):
    def fill(reader, targets, real=CheckpointReader.fill):
        if "blocks.1.down.bias" in targets["model"]:
            signal.raise_signal(signal.SIGTERM)
        real(reader, targets)

    monkeypatch.setattr(CheckpointReader, "fill", fill)
    (outcome,) = try_ranks(1, lambda _: main(["export", str(sharded), str(out)]), process_group=False)
    assert outcome.error.code == 128 + signal.SIGTERM
    assert list(out.parent.iterdir()) == []


@every_format
@pytest.mark.parametrize("code", [errno.ESTALE, errno.ENOSPC])
def test_a_write_is_retried_or_cleanly_refused(
    cli, sharded, trained, out, format, code, small_shards, monkeypatch
):
    faults = [OSError(code, os.strerror(code))]

    def write_file(path, buffers, *arguments, real=posix.write_file):
        def failing():
            for number, buffer in enumerate(buffers):
                yield buffer
                if number == 2 and faults:
                    raise faults.pop()

        real(path, failing(), *arguments)

    monkeypatch.setattr(posix, "write_file", write_file)
    result = cli("export", sharded, out, "--format", format, status=3 if code == errno.ENOSPC else 0)
    assert not faults
    if code == errno.ENOSPC:
        assert "no space" in result.err.lower()
        assert list(out.parent.iterdir()) == []
    else:
        assert_weights(stock_load(out, format), trained[2]["model"])


def test_export_says_when_it_takes_one_ranks_copy(cli, sharded, tmp_path):
    run_ranks(2, lambda rank: save(tmp_path / "apart", {"model": {"w": torch.tensor(rank + 1)}}))
    assert "this is rank 0's" in cli("export", tmp_path / "apart", tmp_path / "a.pt").out
    assert torch.load(tmp_path / "a.pt")["w"] == 1
    assert cli("export", sharded, tmp_path / "b.pt", "--json").json["notes"] == []


def test_export_finds_the_model_or_asks_which(cli, tmp_path):
    net, ema = Net(), Net()
    cli("export", save(tmp_path / "one", {"net": net, "notes": {}}), tmp_path / "net.pt")
    assert_weights(torch.load(tmp_path / "net.pt"), net.state_dict())
    two = save(tmp_path / "two", {"net": net, "ema": ema})
    assert "--item; the items are: net, ema" in cli("export", two, tmp_path / "ema.pt", status=2).err
    assert (
        "one item" in cli("export", two, tmp_path / "ema.pt", "--item", "net", "--item", "ema", status=2).err
    )
    assert "no transformers config" in cli("export", two, tmp_path / "ema", "--item", "ema").out
    assert_weights(stock_load(tmp_path / "ema", "hf"), ema.state_dict())


@pytest.mark.parametrize("name", ["out.safetensors", "out"])
@pytest.mark.parametrize("value", [3, torch.ones(1, dtype=torch.complex128)], ids=["int", "complex128"])
def test_what_safetensors_cannot_hold_is_refused_with_the_remedy(cli, tmp_path, name, value):
    root = save(tmp_path / "run", {"model": {"w": torch.ones(1), "odd": value}})
    message = cli("export", root, tmp_path / name, status=2).err
    assert "odd" in message
    assert ".pt" in message
    assert not (tmp_path / name).exists()


def test_export_refuses_wrong_places_even_with_force(cli, sharded, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "folder.pt").mkdir()
    (tmp_path / "link").symlink_to(at(sharded, 2))
    before = contents(sharded)
    for out, message in {
        tmp_path / "file": "is a file",
        tmp_path / "model.onnx": "named like one",
        tmp_path / "folder.pt": "names a directory",
        data_file(at(sharded, 2)): "in a checkpoint's directory",
        tmp_path / "link" / "model": "in a checkpoint's directory",
        at(sharded, 7): "in a checkpoint's directory",
    }.items():
        assert message in cli("export", sharded, out, "--force", status=2).err
    assert contents(sharded) == before
    assert (tmp_path / "file").read_text() == "mine"


def test_force_writes_through_a_link_unless_it_leads_into_a_checkpoint(cli, tmp_path):
    root = save(tmp_path / "run", {"model": {"w": torch.ones(3)}})
    (tmp_path / "hf").mkdir()
    link, behind = tmp_path / "hf" / "model.safetensors", tmp_path / "behind"
    link.symlink_to(data_file(at(root, 1)))
    before = contents(root)
    assert "in a checkpoint's directory" in cli("export", root, link.parent, "--force", status=2).err
    assert contents(root) == before

    link.unlink()
    link.symlink_to(behind)
    behind.write_bytes(b"old")
    cli("export", root, link.parent, status=2)
    cli("export", root, link.parent, "--force")
    assert link.is_symlink()
    assert load_file(behind)["w"].tolist() == [1, 1, 1]
