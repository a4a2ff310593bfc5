"""ResumableLoader by itself. test_loader_resume.py runs it through checkpoints."""

import itertools
import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, get_worker_info

from distckpt.errors import StateMismatchError
from distckpt.state.loaders import resumable as loader_resumable
from distckpt.state.loaders.resumable import ResumableLoader
from tests.data.datasets import Noisy, Stream, draws, seed_everything
from tests.support.ranks import run_ranks


def loaders(world_size, length, batch_size, **options):
    """One loader for each rank of a job. Real ranks are too slow to start for a property test."""
    with pytest.MonkeyPatch.context() as patch:
        places = ((rank, world_size) for rank in range(world_size))
        patch.setattr(loader_resumable, "_find_place", lambda _: next(places))
        return [
            ResumableLoader(range(length), batch_size, collate_fn=list, **options) for _ in range(world_size)
        ]


def steps(ranks):
    return zip(*ranks, strict=True)


def samples(taken):
    return [sample for step in taken for batch in step for sample in batch]


sizes = st.tuples(st.integers(1, 5), st.integers(1, 4))


@settings(max_examples=100)
@given(st.integers(1, 40), sizes, sizes, st.integers(0, 5), st.booleans())
def test_an_epoch_has_each_sample_once_across_a_resize(length, old, new, stop, shuffle):
    before = loaders(old[0], length, old[1], shuffle=shuffle)
    head = list(itertools.islice(steps(before), min(stop, len(before[0]))))
    assert all(loader.state_dict() == before[0].state_dict() for loader in before)
    after = loaders(new[0], length, new[1], shuffle=shuffle, seed=99)
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    tail = list(steps(after))

    assert all(1 <= len(batch) <= new[1] for step in tail for batch in step)
    seen = samples(head + tail)
    assert set(seen) == set(range(length))
    # Samples repeat only where a rank would otherwise be left with none.
    (ranks, batch_size), left = (new, length - len(samples(head))) if tail else (old, length)
    assert len(seen) - length == (-left % ranks if batch_size == 1 or left < ranks else 0)
    assert [loader.epoch for loader in after] == [1] * new[0]
    assert len(list(steps(after))) == len(after[0])


def test_the_last_batches_follow_the_documented_rule():
    assert list(steps(loaders(2, 7, 2))) == [([0, 2], [1, 3]), ([4, 6], [5])]
    assert list(steps(loaders(2, 5, 2))) == [([0, 2], [1]), ([3], [4])]
    assert list(steps(loaders(2, 3, 1))) == [([0], [1]), ([2], [0])]
    dropping = loaders(2, 7, 2, drop_last=True)
    assert (len(dropping[0]), list(steps(dropping))) == (1, [([0, 2], [1, 3])])


def test_the_order_depends_on_seed_and_epoch_and_never_changes():
    loader = ResumableLoader(range(8), 8, shuffle=True, collate_fn=list)
    orders = [[1, 2, 4, 3, 0, 5, 6, 7], [6, 4, 0, 2, 7, 1, 3, 5]]
    assert [*loader, *loader] == orders
    assert next(iter(ResumableLoader(range(8), 8, shuffle=True, seed=-1, collate_fn=list))) not in orders


def test_resuming_reads_no_earlier_sample():
    first, second = (ResumableLoader(Noisy(10), 2) for _ in range(2))
    list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    list(second)
    assert second.dataset.read == [6, 7, 8, 9]


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_augmentation_is_the_same_with_any_workers_and_never_repeats(options):
    def two_epochs(**options):
        loader = ResumableLoader(Noisy(6), 2, shuffle=True, **options)
        return torch.cat([*loader, *loader])

    plain = two_epochs()
    assert torch.equal(two_epochs(**options), plain)
    assert plain[:, 1:].unique().numel() == plain[:, 1:].numel()


def test_iterating_leaves_the_global_generators_alone():
    seed_everything(1)
    expected = random.gauss(0, 1), np.random.randn(), draws(), random.gauss(0, 1), np.random.randn()
    seed_everything(1)
    first = random.gauss(0, 1), np.random.randn()  # each keeps a second value for the next call
    list(ResumableLoader(Noisy(4), 2, shuffle=True))
    assert (*first, draws(), random.gauss(0, 1), np.random.randn()) == expected


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_an_iteration_under_way_follows_a_load(options):
    loader = ResumableLoader(range(8), 2, collate_fn=list, **options)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    next(batches), next(batches)
    loader.load_state_dict(state)
    assert list(batches) == [[2, 3], [4, 5], [6, 7]]


def test_after_the_last_batch_the_rest_of_the_epoch_is_empty():
    loader = ResumableLoader(range(4), 2, collate_fn=list)
    list(itertools.islice(loader, 2))
    assert (loader.epoch, list(loader), loader.epoch, list(loader)) == (0, [], 1, [[0, 1], [2, 3]])


def test_a_batch_that_failed_is_not_counted():
    table = {0: 0, 1: 1, 3: 3, 4: 2}
    loader = ResumableLoader(table, 2, collate_fn=list)
    with pytest.raises(KeyError):
        list(loader)
    table[2] = table.pop(4)
    assert list(loader) == [[2, 3]]


class Table:
    offset = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        raise AssertionError("the batched read is there to be used")

    def __getitems__(self, indices):
        return [index + self.offset for index in indices]


def shift(_):
    dataset = get_worker_info().dataset
    dataset.offset += len(dataset)


def test_batched_reads_and_worker_init_fn_work_as_in_a_dataloader():
    loader = ResumableLoader(Table(), 2, num_workers=1, worker_init_fn=shift)
    assert [batch.tolist() for batch in loader] == [[4, 5], [6, 7]]


def test_a_loader_can_be_sent_to_a_spawned_process():
    loader = ResumableLoader(range(4), 2, collate_fn=list)
    next(iter(loader))
    assert list(pickle.loads(pickle.dumps(loader))) == [[2, 3]]


def split(rank):
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    dist.barrier()  # no rank may exit while others still connect
    options = [{}, {"process_group": group}, {"distributed": False}]
    return [next(iter(ResumableLoader(range(8), 2, collate_fn=list, **each))) for each in options]


def test_real_ranks_divide_the_data_within_their_group():
    world, group, alone = zip(*run_ranks(4, split), strict=True)
    assert world == ([0, 4], [1, 5], [2, 6], [3, 7])
    assert group == ([0, 2], [0, 2], [1, 3], [1, 3])
    assert alone == ([0, 1],) * 4


def made_early(rank, folder):
    loader = ResumableLoader(range(4), 2, collate_fn=list)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    dist.barrier()
    return list(loader)


def test_a_loader_may_be_made_before_the_process_group(tmp_path):
    assert run_ranks(2, made_early, tmp_path, process_group=False) == [[[0, 2]], [[1, 3]]]


def test_a_launched_job_without_a_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        list(ResumableLoader(range(4), 2))
    assert len(ResumableLoader(range(4), 2, distributed=False)) == 2


@pytest.mark.parametrize(
    ("dataset", "batch_size", "options", "error", "words"),
    [
        (Stream(3), 1, {}, TypeError, "StatefulDataLoader"),
        (DataLoader([1]), 1, {}, TypeError, "dataset itself"),
        ([], 1, {}, ValueError, "empty"),
        ([1], 0, {}, ValueError, "at least 1"),
        ([1], None, {}, TypeError, "batch_size must be an integer"),
        ([1], 1, {"seed": 1.5}, TypeError, "seed must be an integer"),
        ([1], 1, {"sampler": [0]}, TypeError, "takes no sampler"),
        ([1], 1, {"generator": torch.Generator()}, TypeError, "seed"),
        ([1], 1, {"in_order": False}, ValueError, "in_order"),
        ([1], 2, {"drop_last": True}, ValueError, "no batch"),
    ],
)
def test_bad_arguments_are_refused_with_the_remedy(dataset, batch_size, options, error, words):
    with pytest.raises(error, match=words):
        list(ResumableLoader(dataset, batch_size, **options))


def test_options_that_are_none_count_as_left_out():
    loader = ResumableLoader([1], np.int64(1), sampler=None, generator=None, collate_fn=None)
    assert [batch.tolist() for batch in loader] == [[1]]


def test_a_dataset_that_grows_under_the_loader_is_refused():
    loader = ResumableLoader([1], 1)
    loader.dataset.append(2)
    with pytest.raises(ValueError, match="from 1 to 2"):
        list(loader)


@pytest.mark.parametrize("change", [{"length": 5}, {"shuffle": True}, {"position": 5}, {"epoch": None}])
def test_a_position_in_other_data_is_a_mismatch(change):
    loader = ResumableLoader(range(4), 2)
    state = loader.state_dict()
    with pytest.raises(StateMismatchError, match=next(iter(change))):
        loader.load_state_dict(state | {"position": 2} | change)
    assert loader.state_dict() == state
