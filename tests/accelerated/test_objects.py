"""The Accelerator's own state, and what is refused."""

import gc
import itertools
import logging
import pickle
import weakref

import pytest
import torch

import distckpt
from tests.accelerated import jobs
from tests.support.ranks import run_alone, run_ranks


def save_while_accumulating(rank, root, names):
    state, _ = jobs.build(jobs.accelerator_on_cpu(gradient_accumulation_steps=2), 0)
    with distckpt.CheckpointManager(root, {name: state[name] for name in names}) as manager:
        batches = iter(state["loader"])
        jobs.train_batch(state, next(batches))
        with pytest.raises(distckpt.CheckpointError, match="sync_gradients"):
            manager.save(1)
        jobs.train_batch(state, next(batches))
        manager.save(2)
        return [each.step for each in manager.checkpoints()]


@pytest.mark.parametrize("names", [("accelerator", "model"), ("model", "optimizer")])
def test_save_refuses_in_the_middle_of_an_accumulation(tmp_path, names):
    assert run_ranks(2, save_while_accumulating, tmp_path, names) == [[2], [2]]


def scale(root, resume):
    accelerator = jobs.accelerator_on_cpu()
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)  # accelerate makes one only for a GPU
    state, _ = jobs.build(accelerator, 0)
    with distckpt.CheckpointManager(root, state) as manager:
        if resume:
            manager.resume()
        else:
            for batch in itertools.islice(state["loader"], 5):
                jobs.train_batch(state, batch)
            manager.save(5)
    return accelerator.scaler.state_dict(), accelerator.step


def test_the_scaler_and_the_accumulation_step_return(tmp_path):
    saved = run_alone(scale, tmp_path, False)
    assert (saved[0]["scale"], saved[0]["_growth_tracker"], saved[1]) == (2.0**18, 1, 5)
    assert run_alone(scale, tmp_path, True) == saved


def load_into_another_setup(root):
    state, counter = jobs.build(jobs.accelerator_on_cpu(), 0)
    counter.total = 7
    with distckpt.CheckpointManager(root, state) as manager:
        manager.save(1)
    state, counter = jobs.build(jobs.accelerator_on_cpu(), 0, batch_size=3)
    state["accelerator"].register_for_checkpointing(jobs.Counter())
    with pytest.raises(distckpt.StateMismatchError) as raised:
        distckpt.load(root, state)
    untouched = counter.total
    distckpt.load(root, state, strict=False)
    return str(raised.value), untouched, counter.total


def test_another_batch_size_and_another_registered_object_are_mismatches(tmp_path):
    message, untouched, loaded = run_alone(load_into_another_setup, tmp_path)
    assert "registered.1" in message
    assert "batches per epoch" in message
    assert (untouched, loaded) == (0, 7)


class Average:
    """It starts out as the model's own weights, and parts from them at its first update."""

    def __init__(self, model):
        self.weights = [each.detach() for each in model.parameters()]

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def keep_an_average(root, resume):
    state, _ = jobs.build(jobs.accelerator_on_cpu(), int(resume))
    state["accelerator"].register_for_checkpointing(average := Average(state["model"]))
    with distckpt.CheckpointManager(root, state) as manager:
        if resume:
            manager.resume()
        else:
            average.weights = [each / 2 for each in average.weights]
            manager.save(1)
    return [each.tolist() for each in (*state["model"].parameters(), *average.weights)]


def test_a_registered_average_is_not_read_into_the_weights_that_it_started_as(tmp_path):
    saved = run_alone(keep_an_average, tmp_path, False)
    assert run_alone(keep_an_average, tmp_path, True) == saved


def count_reads(root):
    state, _ = jobs.build(jobs.accelerator_on_cpu(), 1)
    distckpt.load(root, state, only=["loader"])
    return len(list(state["loader"])), state["loader"].dataset.reads


def save_after_nine(root):
    jobs.train(jobs.accelerator_on_cpu(), root, epochs=1, save=[9])


def test_a_resume_reads_only_the_last_of_the_batches_that_it_passes_over(tmp_path):
    run_alone(save_after_nine, tmp_path)
    assert run_alone(count_reads, tmp_path) == (2, 6)


def roll_back_inside_the_loop(root):
    state, _ = jobs.build(jobs.accelerator_on_cpu(), 0, noisy=True)
    with distckpt.CheckpointManager(root, state) as manager:
        batches = iter(state["loader"])
        next(batches), next(batches)
        manager.save(2)
        first = [batch.tolist() for batch in itertools.islice(batches, 4)]
        manager.load()
        return first, [batch.tolist() for batch in itertools.islice(batches, 4)]


def test_an_iteration_under_way_follows_a_rollback(tmp_path):
    first, again = run_alone(roll_back_inside_the_loop, tmp_path)
    assert again == first


def drop_the_loader():
    from accelerate.data_loader import prepare_data_loader

    from distckpt.state.accelerate.position import Position

    gc.disable()
    jobs.accelerator_on_cpu()
    loader = prepare_data_loader(torch.utils.data.DataLoader(range(4)))
    Position(loader)
    assert len(list(loader)) == len(list(pickle.loads(pickle.dumps(loader)))) == 4
    reference = weakref.ref(loader)
    del loader
    return reference() is None


def test_a_counting_loader_can_be_pickled_and_is_freed_at_once():
    assert run_alone(drop_the_loader)


def iterate_too_early(root):
    warnings = []
    logging.getLogger("distckpt").addFilter(lambda record: warnings.append(record.getMessage()))
    state, _ = jobs.build(jobs.accelerator_on_cpu(), 0)
    batches = iter(state["loader"])
    with distckpt.CheckpointManager(root, state) as manager:
        next(batches)
        manager.save(1)
    return warnings


def test_an_iteration_that_began_before_the_manager_earns_a_warning(tmp_path):
    assert any("before calling iter()" in each for each in run_alone(iterate_too_early, tmp_path))


def save_prepared(rank, root):
    state, _ = jobs.build(jobs.accelerator_on_cpu(mixed_precision="bf16"), 0)
    jobs.train_batch(state, torch.ones(2, 4))
    with distckpt.CheckpointManager(root, state) as manager:
        manager.save(1)
    return state["model"].module.state_dict()


def test_prepared_objects_are_saved_under_their_plain_names(tmp_path):
    weights, _ = run_ranks(2, save_prepared, tmp_path)
    saved = distckpt.read(tmp_path)
    torch.testing.assert_close(saved["model"], dict(weights), rtol=0, atol=0)
    assert saved["optimizer"]["state"].keys() == weights.keys()
