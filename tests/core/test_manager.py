import dataclasses
import gc
import logging
import math
import re
import threading
import time
from datetime import datetime, timezone

import numpy as np
import pytest
import torch
import torch.distributed as dist

import distckpt
from distckpt import CheckpointError, CheckpointManager, CheckpointNotFoundError
from tests.core.helpers import Hooked, fails, names, steps
from tests.support.models import assert_same, build, train, whole
from tests.support.ranks import run_alone, run_ranks


def test_an_empty_root_resumes_at_zero_and_has_nothing_to_load(tmp_path):
    with CheckpointManager(tmp_path, {"x": {}}, metric="loss") as manager:
        assert manager.resume() == 0
        assert (manager.checkpoints(), manager.latest(), manager.best(), manager.wait()) == (
            [],
            None,
            None,
            None,
        )
        for which in ("latest", "best", 3):
            with pytest.raises(CheckpointNotFoundError, match="holds no checkpoint"):
                manager.load(which)
    assert names(tmp_path) == []


def test_the_record_describes_what_is_on_storage(tmp_path):
    before = datetime.now(timezone.utc)
    with CheckpointManager(tmp_path, build()) as manager:
        saved = manager.save(500, {"loss": 0.25})
        assert manager.wait() == manager.latest() == saved
    directory = tmp_path / "step-00000500"
    assert (saved.step, saved.path, saved.metrics) == (500, str(directory), {"loss": 0.25})
    assert (saved.format, saved.world_size, saved.committed) == ("full", 1, True)
    assert saved.size_bytes == sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
    assert before <= saved.created <= datetime.now(timezone.utc)
    assert distckpt.list_checkpoints(tmp_path) == [saved]
    with pytest.raises(dataclasses.FrozenInstanceError):
        saved.step = 1


def test_load_takes_a_step_the_latest_or_the_best(tmp_path):
    state = {"x": {}}
    with CheckpointManager(tmp_path, state, metric="accuracy", mode="max") as manager:
        for step, accuracy in [(1, 0.2), (2, 0.9), (3, 0.5)]:
            state["x"]["step"] = step
            manager.save(step, {"accuracy": accuracy})
        for which, step in [
            (1, 1),
            ("best", 2),
            ("latest", 3),
            (np.int64(1), 1),
            ("2", 2),
            (manager.best(), 2),
        ]:
            assert manager.load(which).step == state["x"]["step"] == step
        with pytest.raises(CheckpointNotFoundError, match=r"no step 7. It has 1, 2, 3"):
            manager.load(7)


def test_the_functions_take_a_root_or_one_checkpoint_wherever_it_was_moved(tmp_path):
    state = build()
    with CheckpointManager(tmp_path / "run", state) as manager:
        train(state)
        manager.save(1)
        first = whole(state)
        train(state)
        manager.save(2)
    (tmp_path / "run" / "step-00000001").rename(tmp_path / "kept")
    for path, step, expected in [(tmp_path / "run", 2, whole(state)), (tmp_path / "kept", 1, first)]:
        fresh = build(seed=1)
        assert distckpt.load(path, fresh).step == step
        assert_same(whole(fresh), expected)
        assert_same(distckpt.read(path, only=["model"]), {"model": expected["model"]})
    with pytest.raises(CheckpointNotFoundError, match="has no item 'modle'"):
        distckpt.read(tmp_path / "run", only=["modle"])


def test_a_url_works_like_a_directory():
    root, state = f"memory://{id(object())}/run", build()
    train(state)
    with CheckpointManager(root, state, keep_last=1) as manager:
        manager.save(1)
        assert manager.save(2).path.startswith("memory://")
    fresh = build(seed=1)
    with CheckpointManager(root, fresh) as manager:
        assert (manager.resume(), steps(manager.checkpoints())) == (2, [2])
    assert_same(whole(fresh), whole(state))


def test_a_good_save_logs_one_line(tmp_path, caplog):
    with CheckpointManager(tmp_path, build(), keep_best=1, metric="val_loss") as manager:
        manager.save(400, {"val_loss": 3.0})
        with caplog.at_level(logging.DEBUG, "distckpt"):
            manager.save(700, {"val_loss": 2.31})
    (line,) = caplog.messages
    assert re.fullmatch(
        r"saved step 700 \([\d.]+ kB in [\d.]+ s, val_loss=2.31, best\); removed step 400", line
    )


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"keep_last": 0}, ValueError, "at least 1"),
        ({"keep_last": -1}, ValueError, "Pass None"),
        ({"keep_every": 2.5}, TypeError, "whole number"),
        ({"keep_last": True}, TypeError, "whole number"),
        ({"keep_best": 2}, ValueError, "pass metric="),
        ({"mode": "highest"}, ValueError, "'min' or 'max'"),
        ({"format": "safetensors"}, ValueError, "'sharded'"),
        ({"on_resize": "ignore"}, ValueError, "'reset'"),
        ({"timeout": 0}, ValueError, "positive"),
        ({"timeout": math.nan}, ValueError, "positive"),
        ({"async_save": "false"}, TypeError, "True or False"),
        ({"storage_options": "anon"}, TypeError, "dict"),
    ],
)
def test_bad_options_are_refused_before_anything_is_created(tmp_path, options, error, text):
    with pytest.raises(error, match=text):
        CheckpointManager(tmp_path / "run", {"x": {}}, **options)
    assert names(tmp_path) == []


@pytest.mark.parametrize(
    ("step", "metrics", "error"),
    [
        (1.5, None, TypeError),
        ("1", None, TypeError),
        (-1, None, ValueError),
        (1, 0.5, TypeError),
        (1, {"loss": "0.5"}, TypeError),
        (1, {"loss": torch.ones(3)}, TypeError),
        (1, {3: 0.5}, TypeError),
    ],
)
def test_bad_arguments_to_save_write_nothing(tmp_path, step, metrics, error):
    with CheckpointManager(tmp_path, {"x": {}}) as manager, pytest.raises(error):
        manager.save(step, metrics)
    assert names(tmp_path) == []


def test_metrics_are_averaged_over_the_ranks_that_gave_them(tmp_path):
    def rank_main(rank):
        metrics = {
            "loss": torch.tensor([1.0 + rank], requires_grad=True),
            "same": 0.1,
            "count": np.int32(rank),
        }
        metrics |= {"only": np.float32(7)} if rank == 2 else {"only": None, "high": math.inf}
        with CheckpointManager(tmp_path, {"x": {}}) as manager:
            return manager.save(torch.tensor(1), metrics).metrics, manager.checkpoints()

    results = run_ranks(3, rank_main)
    expected = {"loss": 2.0, "same": 0.1, "count": 1.0, "only": 7.0, "high": math.inf}
    assert results == [(expected, distckpt.list_checkpoints(tmp_path))] * 3


@pytest.mark.parametrize(
    ("strategy", "format"), [("ddp", "full"), ("fsdp1", "sharded"), ("fsdp2", "sharded")]
)
def test_auto_shards_only_what_is_sharded(tmp_path, strategy, format):
    def rank_main(rank):
        with CheckpointManager(tmp_path, build(strategy)) as manager:
            return manager.save(0).format

    assert run_ranks(2, rank_main) == [format] * 2


def test_a_closed_manager_says_so_and_closes_again_quietly(tmp_path):
    manager = CheckpointManager(tmp_path, {"x": {}})
    saved = manager.save(1)
    manager.close()
    manager.close()
    assert manager.latest() == saved
    with pytest.raises(CheckpointError, match="closed"):
        manager.save(2)


def test_a_launcher_without_a_process_group_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(CheckpointError, match=r"WORLD_SIZE is 8.*init_process_group"):
        CheckpointManager(tmp_path, {"x": {}})
    with CheckpointManager(tmp_path, {"x": {}}, distributed=False) as manager:
        assert manager.save(1).world_size == 1


def test_subgroups_and_lone_managers_coexist_with_the_jobs(tmp_path):
    def rank_main(rank):
        pair = dist.new_group([1, 2])
        everyone = CheckpointManager(tmp_path / "all", {"x": {"rank": rank}})
        if rank == 0:
            own = CheckpointManager(tmp_path / "alone", {"x": {}}, distributed=False)
            with fails(ValueError):
                CheckpointManager(tmp_path / "pair", {"x": {}}, process_group=pair)
        else:
            own = CheckpointManager(tmp_path / "pair", {"x": {"rank": rank}}, process_group=pair)
        with everyone, own:
            return [(everyone.save(step).world_size, own.save(step).world_size) for step in (1, 2)][-1]

    assert run_ranks(3, rank_main, launcher=True) == [(3, 1), (3, 2), (3, 2)]
    assert distckpt.read(tmp_path / "pair")["x"] == {"rank": 1}


def test_managers_leave_no_threads_and_no_keys_behind(tmp_path):
    def rank_main(rank):
        store, state = dist.group.WORLD.get_group_store(), build("fsdp2")
        state["large"] = {"rank": torch.full((300_000,), rank), "list": [rank] * 5000}

        def keys():
            dist.barrier()
            count = store.num_keys()
            dist.barrier()
            return count

        before, threads = keys(), set(threading.enumerate())
        with CheckpointManager(tmp_path, state, format="full", keep_last=1) as manager:
            counts = []
            for step in range(4):
                manager.save(step)
                manager.resume()
                counts.append(keys())
        distckpt.save_file(state["model"].state_dict(), tmp_path / "model.pt")
        for thread in set(threading.enumerate()) - threads:
            thread.join(10)
            assert not thread.is_alive()
        assert len(set(counts)) == 1
        assert keys() == before

    run_ranks(2, rank_main)


def test_maybe_save_without_a_schedule_says_once_that_it_will_never_save(tmp_path, caplog):
    with CheckpointManager(tmp_path, {"x": {}}) as manager:
        assert not any(manager.maybe_save(step) for step in range(5))
    assert caplog.messages == ["maybe_save will never save: give the manager save_every, or call save()."]


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(tmp_path, enabled):
    def run():
        gc.enable() if enabled else gc.disable()
        with CheckpointManager(tmp_path, {"x": {}}) as manager:
            manager.save(1)
            with fails(CheckpointNotFoundError):
                manager.load(2)
        return gc.isenabled()

    assert run_alone(run) == enabled


def test_a_long_save_gives_the_garbage_collector_back_early(tmp_path, monkeypatch):
    def wait_for_it():
        while not gc.isenabled():
            time.sleep(0.01)

    monkeypatch.setattr(distckpt.process.threads, "LONGEST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(Hooked, "hook", staticmethod(wait_for_it))
    with CheckpointManager(tmp_path, {"x": Hooked()}) as manager:
        assert manager.save(1).committed
