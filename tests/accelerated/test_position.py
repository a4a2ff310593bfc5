"""A prepared loader's order, where more than the loader's own epoch decides it."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

import distckpt
from tests.accelerated import jobs
from tests.support.ranks import run_alone

EVENTS = 12  # an epoch is three batches and its end


def prepare(seed, stateful=False, **options):
    from accelerate.utils import DataLoaderConfiguration

    config = DataLoaderConfiguration(use_stateful_dataloader=stateful)
    torch.manual_seed(seed)
    loader = DataLoader(range(12), 4, shuffle=True, **options)
    return jobs.accelerator_on_cpu(dataloader_config=config).prepare(loader)


def events(loader):
    while True:
        yield from (batch.tolist() for batch in loader)
        yield "end of epoch"


def take(coming, count, validation=()):
    return [(len(list(validation)), next(coming)) for _ in range(count)]


def save_and_go_on(root, step, loader, validation=()):
    with distckpt.CheckpointManager(root, {"loader": loader}) as manager:
        coming = events(loader)
        take(coming, step, validation)
        manager.save(step)
    return take(coming, EVENTS, validation)


def load_and_go_on(root, loader, validation=()):
    distckpt.load(root, {"loader": loader})
    return take(events(loader), EVENTS, validation)


def share_a_generator(root, step):
    def loaders(seed):
        generator = torch.Generator().manual_seed(seed)
        return prepare(seed, generator=generator), DataLoader(range(1), generator=generator)

    return save_and_go_on(root, step, *loaders(0)), load_and_go_on(root, *loaders(1))


@pytest.mark.parametrize("step", [2, 4], ids=["within an epoch", "between epochs"])
def test_a_generator_that_the_validation_loader_shares_resumes_exactly(tmp_path, step):
    expected, resumed = run_alone(share_a_generator, tmp_path, step)
    assert resumed == expected


def resume_in_the_second_epoch(root):
    options = {"stateful": True, "num_workers": 1, "persistent_workers": True}
    return save_and_go_on(root, 5, prepare(0, **options)), load_and_go_on(root, prepare(1, **options))


def test_a_later_epoch_does_not_get_the_order_that_prepare_drew_for_the_first(tmp_path):
    pytest.importorskip("torchdata")
    expected, resumed = run_alone(resume_in_the_second_epoch, tmp_path)
    assert resumed == expected


def roll_back_to_the_first_epoch(root):
    loader = prepare(0, stateful=True)
    return save_and_go_on(root, 1, loader), load_and_go_on(root, loader)


def test_a_stateful_loader_rolls_back_to_its_first_epoch(tmp_path):
    pytest.importorskip("torchdata")
    expected, again = run_alone(roll_back_to_the_first_epoch, tmp_path)
    assert again == expected


def save_a_copy(root):
    loader = prepare(0)
    distckpt.CheckpointManager(root, {"loader": loader}).close()
    return save_and_go_on(root, 2, copy.deepcopy(loader)), load_and_go_on(root, prepare(1))


def test_a_copy_of_a_counting_loader_counts_too(tmp_path):
    expected, resumed = run_alone(save_a_copy, tmp_path)
    assert resumed == expected
