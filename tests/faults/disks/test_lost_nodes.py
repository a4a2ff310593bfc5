"""`disk_copies`: nodes are lost, replaced, reordered and brought back, and their copies are damaged."""

import errno
import json
import logging
import os
import shutil
import subprocess
import sys
import time

import pytest
import torch

import distckpt
from distckpt import CheckpointManager, CheckpointPathError, CorruptCheckpointError
from distckpt.run.disks.placement import Placement, Sighting
from tests.faults.disks.nodes import NAMES, directory, flip_last_byte, open_job
from tests.faults.job import Job, damaged_in, resumed
from tests.faults.operations import watching
from tests.support.models import assert_same, build, train, whole, wrap


def trained(nodes, names, strategy, **options):
    """Each rank's state at the second of two saves, and its next losses."""

    def first(_):
        state = build(strategy)
        with CheckpointManager("run", state, disk_copies=2, keep_last=1, **options) as manager:
            for step in (1, 2):
                train(state)
                manager.save(step)
        return whole(state), train(state, 2)

    return nodes.run(names, first)


def continued(nodes, names, strategy, **options):
    def second(_):
        state = build(strategy, seed=1)
        with CheckpointManager("run", state, disk_copies=2, keep_last=2, **options) as manager:
            assert manager.resume() == 2
            found = whole(state), train(state, 2)
            manager.save(4)
        return found

    return nodes.run(names, second)


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_a_run_resumes_exactly_after_any_one_node_is_lost(nodes, count):
    names = NAMES[:count]
    expected = trained(nodes, names, "fsdp2", async_save=count % 2)
    assert nodes.contents(names) == {(directory(2),)}
    assert nodes.copies(names, directory(2)) == {2}
    shutil.copytree(nodes.folder, before := nodes.folder.with_suffix(".before"))
    for number, lost in enumerate(names):
        shutil.rmtree(nodes.folder)
        shutil.copytree(before, nodes.folder)
        nodes.wipe(lost)
        now = names[::-1] if number % 2 else names
        assert_same(continued(nodes, now, "fsdp2", async_save=number % 3 == 1), expected)
        assert nodes.copies(names, directory(2)) == nodes.copies(names, directory(4)) == {2}


@pytest.mark.parametrize(
    ("strategy", "format", "before", "after"),
    [("ddp", "auto", "aabbc", "ccbxx"), ("fsdp1", "auto", "abab", "xxbb"), ("fsdp2", "full", "abc", "cxb")],
)
def test_nodes_may_have_several_ranks_of_any_kind(nodes, strategy, format, before, after):
    expected = trained(nodes, before, strategy, format=format)
    assert nodes.copies(set(before), directory(2)) == {2}
    assert_same(continued(nodes, after, strategy, format=format), expected)
    assert nodes.copies(set(after), directory(2)) == {2}


@pytest.mark.parametrize(
    ("before", "after"), [("ab", "b"), ("abc", "ca"), ("abcd", "bcd"), ("abcde", "eabd")]
)
def test_fewer_ranks_get_an_equal_state(nodes, before, after):
    (expected, _), *_ = trained(nodes, before, "fsdp2")
    (found, _), *_ = continued(nodes, after, "fsdp2", on_resize="reset")
    assert_same(found, expected)
    assert nodes.copies(after, directory(2)) == {min(2, len(after))}


def test_three_copies_outlive_two_nodes_and_one_copy_outlives_a_new_order(nodes):
    nodes.save("abcd", [1], disk_copies=3)
    assert nodes.copies("abcd", directory(1)) == {3}
    assert nodes.resumed("xycd", disk_copies=3) == (1, 1)
    nodes.save("efg", [1], disk_copies=1)
    assert nodes.copies("efg", directory(1)) == {1}
    assert nodes.resumed("gef", disk_copies=1) == (1, 1)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])


def lengthen(path):
    path.write_bytes(path.read_bytes() + b" ")


@pytest.mark.parametrize("damage", [flip_last_byte, cut_short, lengthen, os.remove])
def test_a_damaged_copy_is_passed_over_and_mended_by_the_next_save(nodes, damage):
    nodes.save("abc", [1, 2])
    # No file loses both copies, but rank 1's checksums are damaged on one disk and its data on the other.
    victims = {"a": ["index-*", "manifest.json", "model/00000-*"], "b": ["part-00001-*"], "c": ["*/00001-*"]}
    for name, patterns in victims.items():
        for pattern in patterns:
            for path in [*(nodes.root(name) / directory(2)).glob(pattern)] or [None]:
                damage(path)

    def job(_):
        with open_job() as job:
            assert job.resumed() == (2, 2)
            job.commit(3)

    nodes.run("acb", job)
    assert nodes.copies("abc", directory(2)) == {2}


def test_replicated_state_of_many_blocks_returns_past_a_lost_node_and_a_flipped_bit(nodes):
    def model(seed):
        torch.manual_seed(seed)
        return wrap(torch.nn.Sequential(*(torch.nn.Linear(1200, 1200) for _ in range(4))), "ddp")

    def save(_):
        with CheckpointManager("run", {"model": model(0)}, disk_copies=3) as manager:
            manager.save(1)

    def resume(_):
        with CheckpointManager("run", state := {"model": model(1)}, disk_copies=3) as manager:
            assert manager.resume() == 1
        assert_same(whole(state), whole({"model": model(0)}))

    nodes.run("abcd", save)
    for path in nodes.root("b").glob("*/model/*.safetensors"):
        flip_last_byte(path)
    nodes.run("bxda", resume)


def test_a_damaged_copy_is_passed_over_on_a_slow_disk(nodes):
    nodes.save("abc", [1])
    for path in nodes.root("b").glob("*/model/00001-*"):
        flip_last_byte(path)

    def job(_):
        with open_job() as job, watching(os.getcwd(), ["open"], lambda *_: time.sleep(0.05)):
            return job.resumed()

    assert nodes.run("abc", job) == [(1, 1)] * 3


def test_a_disk_that_cannot_read_a_file_is_passed_over(nodes):
    nodes.save("abc", [1, 2])

    def job(rank):
        def fail(_, path):
            if rank == 1 and path.endswith(("manifest.json", ".safetensors")):
                raise OSError(errno.EIO, "Input/output error")

        with watching(os.getcwd(), ["open"], fail), open_job() as job:
            return job.resumed()

    assert nodes.run("abc", job) == [(2, 2)] * 3


def test_a_shard_with_no_good_copy_costs_its_step_alone(nodes, caplog):
    nodes.save("abc", [1, 2])
    for path in nodes.folder.glob(f"*/run/{directory(2)}/model/00001-*"):
        flip_last_byte(path)

    def job(_):
        with open_job() as job:
            return job.resumed(), caplog.text

    (found, log), *_ = nodes.run("abc", job)
    assert found == (1, 1) and "passing over step 2" in log and "checksum" in log


def test_losing_a_shard_of_every_step_raises_and_removes_nothing(nodes):
    nodes.save("abc", [1, 2])

    def job(_):
        with open_job() as job, pytest.raises(CorruptCheckpointError, match="none that can be resumed"):
            job.resume()

    nodes.run("axy", job)
    assert nodes.resumed("axc") == (2, 2)


def test_the_mirror_is_an_ordinary_root_and_resume_takes_the_newest_of_both(nodes):
    nodes.save("abc", [1, 2], mirror=nodes.mirror, keep_last=1)
    manifest = json.loads((nodes.folder / "mirror" / directory(2) / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["on_disks"]) == (1, None)
    assert distckpt.read(nodes.mirror)["model"]["weight"].shape == (6, 3)

    nodes.save("abc", [3])
    assert nodes.resumed("xbc", mirror=nodes.mirror) == (3, 3)
    assert nodes.resumed("ayz", mirror=nodes.mirror) == (3, 3)  # that job has brought the mirror up to date
    nodes.save("def", [4], mirror=nodes.mirror)
    assert nodes.resumed("abc", mirror=nodes.mirror) == (4, 4)


def test_a_node_that_comes_back_brings_no_old_step_back_and_is_pruned(nodes):
    nodes.save("abc", [1, 2, 3], keep_last=2)

    def roll_back(_):
        with open_job(keep_last=2) as job:
            job.load(2)
            job.commit(3, version=30)

    for name in "ab":  # as if step 3 had never reached them
        shutil.rmtree(nodes.root(name) / directory(3))
    nodes.run("abx", roll_back)
    assert nodes.resumed("cab") == (3, 30)
    nodes.save("abx", [4, 5], keep_last=2)
    nodes.save("cab", [6], keep_last=2)
    assert nodes.contents("abc") == {(directory(5), directory(6))}
    assert nodes.copies("abc", directory(5)) == {2}


def test_what_a_rollback_leaves_behind_goes_once_the_run_has_passed_it(nodes):
    nodes.save("abc", [1, 2, 4], keep_last=3)

    def job(_):
        with open_job(keep_last=3) as job:
            job.load(1)
            job.commit(3)
            before = sorted(os.listdir("run"))
            job.commit(5)
            return before

    assert nodes.run("abc", job)[1] == [directory(step) for step in (1, 3, 4)]
    assert nodes.contents("abc") == {tuple(directory(step) for step in (1, 3, 5))}


def test_best_slim_reused_and_pinned_checkpoints_work_across_disks(nodes):
    options = {"keep_last": 1, "keep_best": 1, "metric": "loss", "slim_to": "model", "reuse_unchanged": True}

    def job(rank):
        with open_job(mirror=nodes.mirror, **options) as job:
            for step in (1, 2, 3, 4):
                job.model.become(step)
                job.save(step, {"loss": step})
                job.wait()
                if (step, rank) == (2, 0):
                    distckpt.pin(f"{nodes.mirror}/{directory(2)}")
                job.wait()

    def later(_):
        with open_job(**options) as job:
            assert job.resume() == 4
            assert job.save(4).metrics == {"loss": 4}
            assert [(each.step, each.pinned) for each in job.checkpoints()] == [(1, 0), (2, 1), (4, 0)]
            job.load("best", only=["model"])
            return int(job.model.weight.to_local()[0, 0]) // 1000

    nodes.run("abc", job)
    assert not list(nodes.folder.glob(f"*/run/{directory(1)}/rng"))
    assert nodes.run("xcb", later) == [1, 1, 1]
    assert list(nodes.root("x").glob(f"{directory(2)}/pin-*"))


def test_local_functions_refuse_one_nodes_part_and_name_the_mirror(nodes):
    nodes.save("abc", [1], mirror=nodes.mirror)
    root = nodes.root("b")
    on_either = [distckpt.read, lambda path: distckpt.load(path, {"model": {}})]
    on_a_root = [distckpt.list_checkpoints, lambda path: next(distckpt.watch(path)), resumed]
    attempts = [(call, root) for call in (*on_either, *on_a_root)]
    for call, path in attempts + [(call, root / directory(1)) for call in (*on_either, distckpt.pin)]:
        with pytest.raises(CheckpointPathError, match=f"only this node's part.*{nodes.mirror}"):
            call(path)
    for command in (["prune", root, "--keep-last=1"], ["verify", root]):
        ended = subprocess.run([sys.executable, "-m", "distckpt", *command], capture_output=True, text=True)
        assert ended.returncode not in (0, 1) and "mirror" in ended.stdout + ended.stderr
    assert not damaged_in(root) and nodes.resumed("abx") == (1, 1)


def test_the_constructor_warns_of_too_few_disks_and_of_no_mirror(nodes, caplog):
    def warnings(**options):
        def job(_):
            open_job(**options).close()
            return [each.message for each in caplog.records if each.levelno == logging.WARNING]

        first, *others = nodes.run("aab", job)
        assert not any(others) and nodes.contents("ab") == {()}
        return "\n".join(first)

    assert not warnings(mirror=nodes.mirror)
    assert "only 2 disks" in warnings(mirror=nodes.mirror, disk_copies=3)
    assert "starts from step 0" in warnings()


@pytest.mark.parametrize(("value", "kind"), [(0, ValueError), (True, TypeError), ("2", TypeError)])
def test_a_bad_number_of_copies_is_refused(root, value, kind):
    with pytest.raises(kind, match="disk_copies must be"):
        Job(root, disk_copies=value)


def test_copies_avoid_a_second_disk_of_the_same_host():
    hosts = ["x", "x", "y", "y"]
    placement = Placement.of([Sighting(rank, 1, host) for rank, host in enumerate(hosts)], 2)
    assert (placement.disks, placement.hosts) == ([[0], [2], [1], [3]], ["x", "y", "x", "y"])
    with pytest.raises(CheckpointPathError, match="ranks 0, 1 see only some"):
        Placement.of([Sighting(0, 1, "x"), Sighting(0, 2, "y")], 2)
