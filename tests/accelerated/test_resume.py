"""Prepared objects resume exactly, wherever in an epoch they were saved."""

import pytest

import distckpt
from tests.accelerated import jobs
from tests.support.ranks import run_ranks

LOADERS = {
    "augmented": ({}, {"noisy": True}),
    "workers": ({}, {"noisy": True, "num_workers": 1}),
    "persistent workers": ({}, {"num_workers": 1, "persistent_workers": True}),
    "seedable": ({"use_seedable_sampler": True}, {"noisy": True}),
    "split batches": ({"split_batches": True}, {"batch_size": 4}),
    "dispatched stream": ({}, {"stream": True, "noisy": True}),
    "sharded stream": ({"dispatch_batches": False}, {"stream": True}),
    "stateful": ({"use_stateful_dataloader": True}, {"noisy": True}),
}


def run(root, config, options, accumulate=1, **how):
    from accelerate.utils import DataLoaderConfiguration

    accelerator = jobs.accelerator_on_cpu(
        dataloader_config=DataLoaderConfiguration(**config), gradient_accumulation_steps=accumulate
    )
    return jobs.train(accelerator, root, **options, **how)


def around_the_first_epochs_end(expected):
    end = min(step for step, value in expected[0].items() if value == "end of epoch")
    return [1, end - 1, end, end + 3]


def run_and_save(rank, root, config, options, accumulate=1):
    expected = run(root, config, options, accumulate, epochs=3)
    steps = around_the_first_epochs_end(expected) if accumulate == 1 else range(15)
    assert run(root, config, options, accumulate, epochs=3, save=steps) == expected
    return expected


def resume_from(rank, root, steps, config, options, accumulate=1):
    return [run(root, config, options, accumulate, epochs=3, seed=step, load=step) for step in steps]


# Alone, accelerate shuffles with the global generator; with several processes, with one of its own.
ALONE = ("augmented", "persistent workers", "seedable", "stateful")


@pytest.mark.parametrize(("loader", "ranks"), [(name, 2) for name in LOADERS] + [(name, 1) for name in ALONE])
def test_resume_is_exact_within_an_epoch_and_on_both_sides_of_its_end(tmp_path, ranks, loader):
    config, options = LOADERS[loader]
    if config.get("use_stateful_dataloader"):
        pytest.importorskip("torchdata")
    if ranks == 1:
        options = {"batch_size": 4, **options}
    launch = {"process_group": ranks > 1}
    expected = run_ranks(ranks, run_and_save, tmp_path, config, options, **launch)
    steps = around_the_first_epochs_end(expected[0])
    resumed = run_ranks(ranks, resume_from, tmp_path, steps, config, options, **launch)
    assert resumed == [[jobs.after(step, each) for step in steps] for each in expected]


def test_maybe_save_waits_for_the_end_of_an_accumulation(tmp_path):
    expected = run_ranks(2, run_and_save, tmp_path, {}, {}, 4)
    steps = [each.step for each in distckpt.list_checkpoints(tmp_path)]
    assert steps[:6] == [4, 6, 7, 11, 13, 14]  # six batches an epoch, and its last ends an accumulation
    resumed = run_ranks(2, resume_from, tmp_path, steps[:4], {}, {}, 4)
    assert resumed == [[jobs.after(step, each) for step in steps[:4]] for each in expected]
