"""Checkpoints made to do harm, with checksums that are right."""

import os
import resource
import shutil
import tracemalloc
from contextlib import suppress

import pytest

import distckpt
from distckpt import CheckpointError, CorruptCheckpointError, UnsupportedValueError
from distckpt.format import manifest
from tests.faults.forging import Forgery, as_bytes
from tests.faults.job import Job, Model, files_in, fill, leftovers, resumed
from tests.faults.operations import READS, WRITES, watching
from tests.support.ranks import try_ranks

ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e"


@pytest.fixture
def forgery(root):
    fill(root, [1, 2])
    return Forgery(root / "step-00000002")


@pytest.fixture
def outside(root):
    (outside := root.with_name("outside")).mkdir()
    (outside / "secret").write_bytes(b"secret")
    return outside


def refusal(root):
    with pytest.raises(CorruptCheckpointError) as caught:
        distckpt.read(root)
    return str(caught.value)


def test_a_forgery_that_changes_nothing_loads(root, forgery):
    forgery.write()
    assert resumed(root) == (2, 2)


@pytest.mark.parametrize(
    "path",
    [
        "../../outside/secret",
        "model/../../../outside/secret",
        "{outside}/secret",
        "file://{outside}/secret",
        "..\\..\\outside\\secret",
        "link/secret",
        "model//x",
        "model/\0",
        "",
        ".",
        "x" * 300,
    ],
    ids=lambda path: ascii(path[:30]),
)
def test_a_path_cannot_lead_a_read_or_a_delete_out_of_the_checkpoint(root, forgery, outside, path):
    path = path.format(outside=outside)
    (forgery.directory / "link").symlink_to(outside)
    forgery.manifest["files"].append({"path": path, "size": 6})
    forgery.part["files"].append({"path": path, "header_size": 6, "header_checksum": "0" * 16, "extents": []})
    forgery.write()
    touched = []
    with watching(root.parent, (*READS, *WRITES), lambda _, path: touched.append(os.path.realpath(path))):
        refusal(root)
        with Job(root, keep_last=1, reuse_unchanged=True) as job:
            assert job.resumed() == (1, 1)
            assert leftovers(root, [job.commit(2)]) == []
    assert [path for path in touched if path.startswith(f"{outside}/")] == []
    assert files_in(outside) == {"secret": b"secret"}


@pytest.mark.parametrize("linked", ["", "model", "manifest.json", "in-progress-0123456789abcdef.json"])
def test_pruning_removes_a_link_and_nothing_behind_it(root, outside, linked):
    fill(root, [1])
    path = root / "step-00000001" / linked
    path.touch()
    path.symlink_to(shutil.move(path, outside / "moved"))
    before = files_in(outside)
    with Job(root, keep_last=1) as job:
        job.commit(1 if linked == "model" else 2)  # with its folder behind a link, it counts as damaged
        assert leftovers(root, job.checkpoints()) == []
    assert files_in(outside) == before


def test_a_link_that_leads_nowhere_does_not_block_its_step(root, outside):
    fill(root, [1])
    (root / "step-00000002").symlink_to(outside / "gone")
    fill(root, [2])
    assert resumed(root) == (2, 2)
    assert os.listdir(outside) == ["secret"]


def test_files_that_are_links_load_only_if_they_match_their_checksums(root, outside):
    fill(root, [1])
    for number, name in enumerate(files_in(root)):
        (root / name).symlink_to(shutil.move(root / name, outside / str(number)))
    assert resumed(root) == (1, 1)
    target = next(root.glob("*/model/*")).resolve()
    target.write_bytes(b"s" * target.stat().st_size)
    assert "checksum" in refusal(root)


def test_a_link_to_a_directory_of_the_users_is_not_swept_through(root, outside):
    fill(root, [1])
    (outside / "deleting-0123456789abcdef").touch()
    (root / "step-00000002").symlink_to(outside)
    before = files_in(outside)
    with Job(root) as job:
        job.commit(job.resume() + 1)
    assert files_in(outside) == before


@pytest.mark.parametrize("pattern", ["manifest.json", "index-*", "model/*"])
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path.name)])
def test_what_is_no_regular_file_is_damage_and_hangs_nothing(root, forgery, pattern, make):
    path = next(forgery.directory.glob(pattern))
    path.unlink()
    make(path)
    assert path.name in refusal(root)
    assert resumed(root) == (1, 1)


def layout(forgery, shape, boxes=None):
    forgery.weight["layout"] = len(forgery.index["layouts"])
    forgery.index["layouts"].append({"shape": shape, "boxes": boxes or [[[0] * len(shape), shape, 0]]})


def many_reads(forgery):
    """Two thousand tensors of one layout with two thousand pieces, and a file that is as large as they."""
    layout(forgery, [2000], [[[n], [1], 0] for n in range(2000)])
    forgery.index["items"]["model"]["tensors"] |= {str(n): [forgery.weight] for n in range(2000)}
    with (forgery.directory / "padding").open("wb") as file:
        file.truncate(1 << 25)
    forgery.manifest["files"].append({"path": "padding", "size": 1 << 25})


def nested(document, marker):
    return as_bytes(document).replace(marker, b"[" * 200_000 + b"]" * 200_000, 1)


def deep_value(forgery):
    forgery.index["items"]["model"]["fields"]["weight"][0]["tree"] = "HERE"
    forgery.index = nested(forgery.index, b'"HERE"')


def rename_item(forgery, name):
    forgery.index["items"][name] = forgery.index["items"].pop("model")


def huge_extent(forgery):
    layout(forgery, [2**40])
    next(each for each in forgery.data_file["extents"] if each[0] == "weight")[1:3] = [0], 2**42


FORGERIES = {
    "a huge shape": (lambda f: layout(f, [2**20, 2**20]), "larger than the files"),
    "a huge extent": (huge_extent, "larger than the files"),
    "a shape that overflows": (lambda f: layout(f, [2**62, 2**62, 0]), "too large"),
    "a negative size": (lambda f: layout(f, [-1]), "malformed"),
    "too many dimensions": (lambda f: layout(f, [1] * 65), "malformed"),
    "a gap": (lambda f: layout(f, [2, 3], [[[0, 0], [1, 3], 0]]), "do not add up"),
    "an overlap": (lambda f: layout(f, [2, 3], [[[0, 0], [1, 3], 0]] * 2), "do not add up"),
    "a piece outside": (lambda f: layout(f, [2, 3], [[[1, 0], [2, 3], 0]]), "do not add up"),
    "a writer that never was": (lambda f: layout(f, [2, 3], [[[0, 0], [2, 3], 9]]), "not in the manifest"),
    "an absurd number of reads": (many_reads, "more pieces than"),
    "an unknown dtype": (lambda f: f.weight.update(dtype="load"), "unknown dtype"),
    "a dtype of another width": (lambda f: f.weight.update(dtype="uint8"), "disagrees with the index"),
    "an unknown layout": (lambda f: f.weight.update(layout=2**62), "unknown dtype or layout"),
    "an item outside": (lambda f: rename_item(f, "../model"), "not that of a folder"),
    "a deep value": (deep_value, "malformed"),
    "a huge header": (lambda f: f.data_file.update(header_size=2**40), "disagrees with the manifest"),
    "a data file twice": (lambda f: f.part["files"].append(f.data_file), "disagrees with the manifest"),
    "no block checksums": (lambda f: f.data_file["extents"][0].__setitem__(3, ""), "checksum"),
    "a huge file": (lambda f: f.listed(f.data_file["path"]).update(size=2**62), "bytes, not"),
    "a file twice": (lambda f: f.manifest["files"].append(f.manifest["files"][-1]), "twice"),
    "a huge world": (lambda f: f.manifest.update(world_size=2**40), "malformed"),
    "a lineage of the future": (lambda f: f.manifest.update(superseded=[[0, 2**62]]), "supersedes"),
    "a policy that keeps nothing": (lambda f: f.manifest.update(retention={"keep_last": 0}), "malformed"),
    "another step": (lambda f: f.manifest.update(step=9), "renamed"),
    "a date out of range": (lambda f: f.manifest.update(created="9999-12-31T23:59:59-23:00"), "malformed"),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_forgery_is_refused_as_damage_and_resume_passes_over_it(root, forgery, name):
    forge, reason = FORGERIES[name]
    forge(forgery)
    forgery.write()
    assert reason in refusal(root)
    if name != "a dtype of another width":
        assert resumed(root) == (1, 1)


def test_a_deeply_nested_manifest_is_refused(root, forgery):
    forgery.manifest = nested(forgery.manifest | {"extra": "HERE"}, b'"HERE"')
    forgery.write_manifest()
    assert "malformed" in refusal(root)


def test_pieces_are_counted_before_they_are_fitted_together(root, forgery, monkeypatch):
    layout(forgery, [2] * 6, [[[0] * 6, [1] * 6, 0]] * 100)
    forgery.write()
    monkeypatch.setattr("distckpt.format.index.MOST_CORNERS", 6000)
    monkeypatch.setattr("distckpt.format.index.tiles", None)
    assert "the limit is 6000" in refusal(root)


@pytest.mark.parametrize("pattern", ["manifest.json", "index-*", "part-*"])
def test_a_document_past_its_limit_is_refused_before_it_is_read(root, forgery, pattern):
    path = next(forgery.directory.glob(pattern))
    os.truncate(path, size := manifest.LARGEST_DOCUMENT + 1)
    if path.name != "manifest.json":
        forgery.listed(path.name)["size"] = size
        forgery.write_manifest()
    tracemalloc.start()
    try:
        assert "larger than the limit" in refusal(root)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_tensor_larger_than_memory_in_a_sparse_file_raises_a_checkpoint_error(root, forgery):
    def read(_):
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
        distckpt.read(root)

    layout(forgery, [2**33])
    with (forgery.directory / "padding").open("wb") as file:
        file.truncate(2**35)
    forgery.manifest["files"].append({"path": "padding", "size": 2**35})
    forgery.write()
    (outcome,) = try_ranks(1, read, process_group=False)
    assert isinstance(outcome.error, CheckpointError), outcome.trace


def test_the_largest_world_size_costs_nothing(root, forgery):
    forgery.manifest["world_size"] = 2**24
    forgery.write()
    assert resumed(root) == (2, 2)


def test_a_save_whose_manifest_could_not_be_read_back_is_refused(root, forgery):
    forgery.manifest["sequence"] = 2**63 - 1
    forgery.write()
    before = files_in(root)
    with Job(root, keep_last=1) as job, pytest.raises(UnsupportedValueError, match="never be loaded"):
        job.commit(job.resume() + 1)
    assert files_in(root) == before


def weight_key(forgery):
    model = forgery.index["items"]["model"]
    model["fields"][ESCAPES] = model["fields"].pop("weight")


TEXTS = {
    "path": lambda f: f.manifest["files"].append({"path": "a\x9b2J\u202e", "size": 1}),
    "unsafe path": lambda f: f.manifest["files"].append({"path": ESCAPES, "size": 1}),
    "format": lambda f: f.manifest.update(format=ESCAPES),
    "item": lambda f: rename_item(f, "a\x9b2J\u202e"),
    "kind": lambda f: f.index["items"]["model"].update(kind=ESCAPES),
    "key": weight_key,
    "tensor": lambda f: f.index["items"]["model"]["tensors"].update(
        {ESCAPES: [f.weight | {"dtype": ESCAPES}]}
    ),
    "name": lambda f: f.weight.update(name=ESCAPES),
    "value": lambda f: f.index["items"]["model"]["fields"]["weight"][0].update(tree={ESCAPES: ESCAPES}),
    "part": lambda f: f.data_file.update(path=ESCAPES),
}


@pytest.mark.parametrize("where", TEXTS)
def test_text_from_a_checkpoint_reaches_no_terminal_raw(root, forgery, where, caplog):
    TEXTS[where](forgery)
    forgery.write()
    with pytest.raises(CheckpointError) as caught:
        distckpt.load(root, {"model": Model()})
    with suppress(CheckpointError):
        resumed(root, on_resize="reset")
    assert "".join([str(caught.value), *caplog.messages]).replace("\n", "").isprintable()


def test_a_newer_format_asks_for_an_upgrade_and_is_neither_passed_over_nor_pruned(root):
    with Job(root, keep_last=1) as running:
        running.commit(1)
        newer = shutil.copytree(root / "step-00000001", root / "step-00000002")
        (newer / "in-progress-0123456789abcdef.json").touch()
        forgery = Forgery(newer)
        forgery.manifest = {"format_version": 3, "all else": "has changed"}
        forgery.write_manifest()
        before = files_in(root)
        calls = [
            lambda: running.commit(3),
            running.resume,
            lambda: running.load(1),
            lambda: fill(root, [3], keep_last=1),
            lambda: distckpt.list_checkpoints(root),
            lambda: distckpt.read(root),
            lambda: distckpt.load(newer, {"model": Model()}),
        ]
        for call in calls:
            with pytest.raises(CheckpointError, match=r"format version 3.*upgrade distckpt") as caught:
                call()
            assert not isinstance(caught.value, CorruptCheckpointError)
    assert files_in(root) == before


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_runs_only_when_the_loader_allows_it(root):
    sprung = root.with_name("sprung")
    with distckpt.CheckpointManager(
        root, {"extra": {"trap": Trap(str(sprung))}}, allow_pickle=True
    ) as manager:
        manager.save(1)
    for call in (distckpt.read, lambda path: distckpt.load(path, {"extra": {}})):
        with pytest.raises(UnsupportedValueError, match="allow_pickle"):
            call(root)
    assert not sprung.exists()
    distckpt.read(root, allow_pickle=True)
    assert sprung.exists()
