import json
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

import distckpt
from distckpt import CheckpointManager
from distckpt.format import writer
from distckpt.format.datafile import DTYPES
from distckpt.format.index import Box, tiles
from distckpt.format.memory import runs
from distckpt.format.reader import CheckpointReader
from distckpt.loading.selection import find
from distckpt.storage import open_directory
from tests.core.helpers import raiser
from tests.support.models import assert_same, build, train, whole
from tests.support.ranks import run_ranks
from tests.support.stores import intercept


def save_trained(root, strategy, format):
    def rank_main(rank):
        state = build(strategy)
        train(state)
        with CheckpointManager(root, state, format=format) as manager:
            manager.save(1)
        return whole(state)

    return run_ranks(2, rank_main)[0], root / "step-00000001"


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp2", "tp"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_stock_readers_open_a_sharded_checkpoint(tmp_path, strategy):
    expected, directory = save_trained(tmp_path, strategy, "sharded")
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    for path in files:
        assert load_file(path) if path.suffix == ".safetensors" else json.loads(path.read_bytes())
    assert {path.name[:5] for path in (directory / "model").glob("*.safetensors")} == {"00000", "00001"}

    del expected["model"]["head.weight"]  # tied, so it is there under its first name only
    loaded = {key: torch.zeros_like(tensor) for key, tensor in expected["model"].items()}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(directory / "model")))
    assert_same(loaded, expected["model"])


def test_a_full_checkpoint_holds_whole_tensors_written_by_rank_zero(tmp_path):
    def rank_main(rank):
        state = build("fsdp2")
        train(state)
        with CheckpointManager(tmp_path, state, format="full") as manager:
            for name in ("open", "mkdir") if rank else ():
                intercept(
                    pytest.MonkeyPatch(), name, tmp_path, raiser(AssertionError("rank 1 touched the root"))
                )
            manager.save(1)
        return whole(state)["model"]

    expected = run_ranks(2, rank_main)[0]
    del expected["head.weight"]
    (file,) = (tmp_path / "step-00000001" / "model").glob("*.safetensors")
    assert_same(load_file(file), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_stock_dcp_can_drive_our_reader(tmp_path):
    expected, _ = save_trained(tmp_path, "fsdp2", "sharded")
    reader = CheckpointReader(find(open_directory(tmp_path)).open())
    reader.item("model")
    loaded = {"model/embedding.weight": torch.zeros(11, 7)}
    dcp.load(loaded, storage_reader=reader)
    assert_same(loaded["model/embedding.weight"], expected["model"]["embedding.weight"])


def test_every_byte_is_under_the_checksums_that_the_specification_describes(tmp_path):
    with CheckpointManager(tmp_path, {"x": {"big": torch.rand(700_000), "small": torch.ones(3)}}) as manager:
        manager.save(1)
    directory, digest = tmp_path / "step-00000001", xxhash.xxh3_64_hexdigest
    text = (directory / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert digest(text[text.index(b",") + 1 :]) == manifest["checksum"]
    unchecked = {str(path.relative_to(directory)) for path in directory.rglob("*.*")} - {"manifest.json"}
    assert unchecked == {file["path"] for file in manifest["files"]}
    for file in manifest["files"]:
        if "checksum" in file:
            assert digest((directory / file["path"]).read_bytes()) == file["checksum"]
            unchecked.remove(file["path"])
    for file in json.loads(next(directory.glob("part-*")).read_bytes())["files"]:
        data, position = (directory / file["path"]).read_bytes(), file["header_size"]
        assert digest(data[:position]) == file["header_checksum"]
        for _, _, size, checksums in file["extents"]:
            extent, position = data[position : position + size], position + size
            assert "".join(digest(extent[at : at + 2**20]) for at in range(0, size, 2**20)) == checksums
        assert position == len(data)
        unchecked.remove(file["path"])
    assert not unchecked


def test_saving_and_loading_use_no_pickle(tmp_path, monkeypatch):
    state = build()
    train(state)
    expected = whole(state)
    for module, name in [(pickle, "dumps"), (pickle, "loads"), (torch, "save"), (torch, "load")]:
        monkeypatch.setattr(module, name, raiser(AssertionError(f"{name} was called")))
    with CheckpointManager(tmp_path, state) as manager:
        manager.save(1)
        train(state)
        manager.resume()
    assert_same(whole(state), expected)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_returns_and_opens_with_stock_safetensors(tmp_path):
    raw = torch.randint(2, (3, 16), dtype=torch.uint8)
    tensors = {name: raw.clone().view(getattr(torch, name)) for name in DTYPES} | {"__metadata__": raw}
    with CheckpointManager(tmp_path, {"x": tensors}) as manager:
        manager.save(1)
    for name, tensor in distckpt.read(tmp_path)["x"].items():
        assert tensor.dtype == tensors[name].dtype and torch.equal(tensor.view(torch.uint8), raw)
    with safe_open(next((tmp_path / "step-00000001" / "x").glob("*.safetensors")), "pt") as file:
        assert len(file.keys()) == len(tensors)
        for name, dtype in DTYPES.items():
            stock = file.get_tensor(name)
            assert stock.dtype == (getattr(torch, name) if dtype.safetensors else torch.uint8)
            assert torch.equal(stock.view(torch.uint8).flatten(), raw.flatten())


@pytest.mark.parametrize("format", ["full", "sharded"])
def test_large_tensors_return_in_any_layout_across_files_and_cuts(tmp_path, monkeypatch, format):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    monkeypatch.setattr(writer, "FILE_BYTES", 8 << 20)
    shapes = {"tall": (4099, 1201), "wide": (3, 2_500_001), "deep": (2, 5, 600_001)}
    tensors = {
        key: torch.arange(math.prod(shape), dtype=torch.int32).view(shape) for key, shape in shapes.items()
    }

    def cut(values, dim):
        mesh = init_device_mesh("cpu", (2,))
        return {
            key: distribute_tensor(each, mesh, [Shard(dim)], src_data_rank=None)
            for key, each in values.items()
        }

    def rank_main(rank):
        transposed = (tensors["tall"] + rank).t()
        with CheckpointManager(
            tmp_path, {"x": cut(tensors, 1) | {"own": transposed}}, format=format
        ) as manager:
            manager.save(1)
        fresh = cut({key: torch.zeros_like(each) for key, each in tensors.items()}, 0)
        fresh["own"] = torch.zeros_like(transposed)
        distckpt.load(tmp_path, {"x": fresh})
        assert torch.equal(fresh["own"], transposed)
        assert all(torch.equal(fresh[key].to_local(), each.chunk(2)[rank]) for key, each in tensors.items())

    run_ranks(2, rank_main)


@settings(max_examples=300)
@given(st.data(), st.lists(st.integers(1, 6), max_size=4), st.integers(1, 50))
def test_runs_select_exactly_the_region_within_their_limit(data, sizes, limit):
    offsets = [data.draw(st.integers(0, size - 1)) for size in sizes]
    lengths = [data.draw(st.integers(1, size - at)) for size, at in zip(sizes, offsets, strict=True)]
    piece, region = torch.arange(math.prod(sizes)), torch.full(lengths, -1)
    for run in runs(tuple(sizes), tuple(offsets), tuple(lengths), 1, limit):
        assert math.prod(run.shape) <= limit
        slab = piece[run.first : run.first + math.prod(run.shape)].view(run.shape)
        region[run.target] = slab[run.wanted or ()]
    wanted = tuple(slice(at, at + length) for at, length in zip(offsets, lengths, strict=True))
    assert torch.equal(region, piece.view(sizes)[wanted])


@settings(max_examples=300)
@given(st.lists(st.tuples(*[st.integers(0, 1)] * 2, *[st.integers(1, 2)] * 2), max_size=4))
def test_tiling_agrees_with_counting_each_element(boxes):
    counts = torch.zeros(4, 4)
    for row, column, rows, columns in boxes:
        counts[row : row + rows, column : column + columns] += 1
    exact = bool((counts[:2, :2] == 1).all() and counts.sum() == 4)
    assert tiles((2, 2), [Box(box[:2], box[2:], 0) for box in boxes]) == exact
