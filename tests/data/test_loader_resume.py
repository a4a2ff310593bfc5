"""Loaders through real checkpoints, against a run that never saved."""

import itertools

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

import distckpt
from distckpt import CheckpointManager, ResumableLoader, StateMismatchError, UnsupportedValueError
from tests.data.datasets import Noisy, Stream, draws, seed_everything
from tests.support.ranks import run_alone, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")

WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def torchdata():
    return pytest.importorskip("torchdata.stateful_dataloader")


def stateful(dataset, **options):
    return torchdata().StatefulDataLoader(dataset, batch_size=2, **options)


def sharded(kind, **options):
    return stateful(range(12), sampler=kind(range(12), num_replicas=2, rank=1), **options)


def random_seed():
    return torch.randint(2**31, ()).item()


# Each has three batches an epoch, or four for the stream with workers.
LOADERS = {
    "resumable": lambda: ResumableLoader(Noisy(5), 2, shuffle=True, seed=random_seed()),
    "resumable-workers": lambda: ResumableLoader(Noisy(5), 2, shuffle=True, **WORKERS),
    "resumable-persistent": lambda: ResumableLoader(Noisy(7), 2, shuffle=True, drop_last=True, **PERSISTENT),
    "torchdata": lambda: stateful(Noisy(5), shuffle=True),
    "torchdata-workers": lambda: stateful(range(5), shuffle=True, **WORKERS),
    "torchdata-persistent": lambda: stateful(range(7), shuffle=True, drop_last=True, **PERSISTENT),
    "torchdata-generator": lambda: stateful(
        Noisy(5), shuffle=True, generator=torch.Generator().manual_seed(random_seed())
    ),
    "torchdata-torch-sampler": lambda: sharded(DistributedSampler),
    "torchdata-own-sampler": lambda: sharded(torchdata().sampler.StatefulDistributedSampler),
    "torchdata-stream": lambda: stateful(Stream(5)),
    "torchdata-stream-workers": lambda: stateful(Stream(3), **WORKERS),
}


def events(loader, progress):
    """An event is a batch, or an epoch's end, with what the training loop then draws."""
    while True:
        for batch in loader:
            yield batch.tolist(), draws()
        progress["epoch"] += 1
        if hasattr(sampler := getattr(loader, "sampler", None), "set_epoch"):
            sampler.set_epoch(progress["epoch"])
        yield "end of epoch", draws()


def run(kind, seed, count, save_to=None, load_from=None):
    """`count` events. With `save_to`, checkpoint n is taken after n of them."""
    seed_everything(seed)
    state = {"loader": LOADERS[kind](), "progress": {"epoch": 0}}
    if load_from:
        distckpt.load(load_from, state)
    coming = events(state["loader"], state["progress"])
    if not save_to:
        return list(itertools.islice(coming, count))
    seen = []
    with CheckpointManager(save_to, state) as manager:
        for step in range(count):
            manager.save(step)
            seen.append(next(coming))
    return seen


@pytest.mark.parametrize("kind", LOADERS)
def test_a_run_resumes_exactly_from_any_point_and_saving_changes_nothing(kind, tmp_path):
    if "torchdata" in kind:
        torchdata()
    expected = run_alone(run, kind, 1, 10)
    last = [batch for batch, _ in expected].index("end of epoch")
    assert run_alone(run, kind, 1, last + 3, tmp_path) == expected[: last + 3]
    checkpoints = distckpt.list_checkpoints(tmp_path)
    # Before the first batch, on an epoch's last, just after that, and in the middle of the next epoch.
    for step in (0, last, last + 1, last + 2):
        assert run_alone(run, kind, 2, 10 - step, None, checkpoints[step].path) == expected[step:], step


@pytest.mark.parametrize("kind", ["resumable", "torchdata", "torchdata-persistent"])
def test_a_save_straight_after_a_resume_keeps_the_position(kind, tmp_path):
    if "torchdata" in kind:
        torchdata()
    expected = run_alone(run, kind, 1, 8)
    run_alone(run, kind, 1, 3, tmp_path / "first")
    assert run_alone(run, kind, 2, 1, tmp_path / "second", tmp_path / "first") == expected[2:3]
    assert run_alone(run, kind, 3, 6, None, tmp_path / "second") == expected[2:]


def train(rank, root, stop):
    """DDP hangs, or fails, unless every rank takes the same number of steps."""
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    loader = ResumableLoader(range(23), 2, shuffle=True)
    seen = []
    with CheckpointManager(root, {"model": model, "loader": loader}) as manager:
        step = manager.resume()
        for batch in itertools.islice(loader, stop):
            model(batch.float()[:, None]).sum().backward()
            seen += batch.tolist()
        manager.save(step + 1)
    return seen


@pytest.mark.parametrize("sizes", [(2, 1), (2, 3), (2, 4), (3, 1, 2)])
def test_after_a_resize_the_epoch_ends_with_no_sample_repeated_or_skipped(sizes, tmp_path):
    seen = [run_ranks(size, train, tmp_path, 2) for size in sizes[:-1]]
    seen.append(run_ranks(sizes[-1], train, tmp_path, None))
    assert sorted(sample for job in seen for rank in job for sample in rank) == list(range(23))


def own_part(rank, root, **options):
    loader = stateful(range(10 * rank, 10 * rank + 6))
    with CheckpointManager(root, {"loader": loader}, **options) as manager:
        step = manager.resume()
        batch = next(iter(loader)).tolist()
        manager.save(step + 1)
    return batch


def test_a_torchdata_position_belongs_to_its_rank_even_when_all_are_equal(tmp_path):
    torchdata()
    assert run_ranks(2, own_part, tmp_path) == [[0, 1], [10, 11]]
    assert run_ranks(2, own_part, tmp_path) == [[2, 3], [12, 13]]
    with pytest.raises(StateMismatchError, match="on_resize"):
        own_part(0, tmp_path)
    assert run_alone(lambda: own_part(0, tmp_path, on_resize="reset")) == [0, 1]


@pytest.mark.parametrize(
    ("saved", "fresh", "words"),
    [
        (lambda: ResumableLoader(range(6), 2), lambda: ResumableLoader(range(8), 2), "6 samples.*has 8"),
        (lambda: stateful(range(6)), lambda: stateful(range(8)), "length.*saved 6, expected 8"),
        (lambda: stateful(range(6)), lambda: stateful(range(6), num_workers=1), "num_workers"),
        (lambda: stateful(range(6), shuffle=True), lambda: stateful(range(6)), "shuffle"),
        (lambda: ResumableLoader(range(6), 2), lambda: stateful(range(6)), "StatefulDataLoader"),
        (lambda: stateful(range(6)), lambda: ResumableLoader(range(6), 2), "position"),
    ],
)
def test_a_loader_over_other_data_is_a_mismatch_and_stays_as_it_is(saved, fresh, words, tmp_path):
    loader = saved()
    next(iter(loader))
    with CheckpointManager(tmp_path, {"loader": loader, "values": {"n": 1}}) as manager:
        manager.save(1)
    state = {"values": {"n": 0}, "loader": fresh()}
    with pytest.raises(StateMismatchError, match=words):
        distckpt.load(tmp_path, state)
    assert state["values"] == {"n": 0}
    assert distckpt.load(tmp_path, state, strict=False).mismatched
    assert (state["values"], next(iter(state["loader"])).tolist()) == ({"n": 1}, [0, 1])


def test_a_subclass_keeps_its_own_state_and_a_rollback_reaches_the_start(tmp_path):
    class Counting(torchdata().StatefulDataLoader):
        tokens = 0

        def state_dict(self):
            return {"inner": super().state_dict(), "tokens": self.tokens}

        def load_state_dict(self, state):
            super().load_state_dict(state["inner"])
            self.tokens = state["tokens"]

    loader = Counting(range(4), batch_size=None)
    with CheckpointManager(tmp_path, {"loader": loader}) as manager:
        manager.save(0)
        loader.tokens = next(iter(loader)) + 5
        manager.save(1)
        manager.load(1)
        manager.load(0)
        assert (loader.tokens, list(loader)) == (0, [0, 1, 2, 3])
        manager.load(1)
        assert (loader.tokens, list(loader)) == (5, [1, 2, 3])


def test_a_sampler_whose_order_cannot_be_saved_is_warned_of(tmp_path):
    loader = stateful(range(4), sampler=WeightedRandomSampler([1, 2, 3, 4], 4))
    with CheckpointManager(tmp_path, {"loader": loader}) as manager:  # noqa: SIM117
        with pytest.warns(UserWarning, match="WeightedRandomSampler"):
            manager.save(1)


def test_a_plain_dataloader_is_refused_and_both_alternatives_are_named(tmp_path):
    with pytest.raises(UnsupportedValueError, match=r"'batches'.*ResumableLoader.*StatefulDataLoader"):
        CheckpointManager(tmp_path, {"batches": DataLoader(range(4))}).save(1)
