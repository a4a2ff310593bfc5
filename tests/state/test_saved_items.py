"""The adapters' side of the format: geometry, imported state dicts, and items that are malformed."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distckpt.convert.foreign.snapshots import module_snapshot, optimizer_snapshot
from distckpt.errors import CheckpointError
from distckpt.format.snapshot import SavedItem, TensorSpec
from distckpt.state.adapter import Context
from distckpt.state.fsdp1 import boxes
from distckpt.state.registry import adapt
from distckpt.state.saved import rebuild
from tests.support.models import assert_same, build, train, whole

ALONE = Context(0, 1, False)


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_the_boxes_of_a_run_are_its_elements_in_order(shape, data):
    count = math.prod(shape)
    start = data.draw(st.integers(0, count))
    stop = data.draw(st.integers(start, count))
    numbered, found = torch.arange(count).view(shape), []
    for offsets, sizes in (parts := list(boxes(tuple(shape), start, stop))):
        box = tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
        found += numbered[box].flatten().tolist()
    assert found == list(range(start, stop))
    assert len(parts) <= max(2 * len(shape) - 1, 1)


def as_saved(snapshot):
    fields = {key: field.tree for key, field in snapshot.fields.items()}
    specs = {key: TensorSpec(shards.dtype, shards.shape) for key, shards in snapshot.tensors.items()}
    return SavedItem(snapshot.kind, fields, specs, snapshot.notes, 0, 1)


def fill(targets, snapshot):
    for key, pieces in targets.items():
        for piece in pieces:
            piece.data.copy_(snapshot.tensors[key].pieces[0].data)


def test_state_dicts_with_no_live_object_load_into_live_ones():
    state, fresh = build(), build(seed=7)
    train(state, 2)
    snapshots = {}
    for name, make in [("model", module_snapshot), ("optimizer", optimizer_snapshot)]:
        snapshot = adapt(state, ALONE)[name].capture()
        state_dict, restore = rebuild(as_saved(snapshot), False)
        fill(restore.targets, snapshot)
        restore.apply()
        snapshots[name] = make(name, state_dict)
    for name, snapshot in snapshots.items():
        assert not restored(fresh, name, snapshot)
        assert_same(whole(fresh)[name], whole(state)[name])
    other = build(optimizer=lambda model: torch.optim.RMSprop(model.parameters()))
    assert adapt(other, ALONE)["optimizer"].prepare(as_saved(snapshots["optimizer"])).mismatched


JUNK = [
    None,
    -1,
    99,
    "x",
    [],
    [0],
    [0, 0, 0],
    {},
    {"tensor": "none"},
    {"tensor": []},
    {"dict": 1},
    {"dict": [[]]},
]


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


@pytest.mark.parametrize("name", ["model", "optimizer", "scheduler", "progress", "rng"])
def test_a_malformed_item_gives_only_checkpoint_errors(name):
    state = build()
    train(state)
    sound = as_saved(adapt(state, ALONE)[name].capture())

    @settings(max_examples=150)
    @given(
        st.randoms(use_true_random=False),
        st.sampled_from(JUNK),
        st.sampled_from([None, None, "module", "optimizer", "value", "new"]),
    )
    def check(choice, junk, kind):
        saved = copy.deepcopy(sound)
        saved.kind = kind or saved.kind
        container, key = choice.choice(list(places(saved.fields)))
        if junk is None:
            del container[key]
        else:
            container[key] = junk
        for read in (
            lambda: rebuild(saved, False)[1].targets,
            lambda: adapt(state, ALONE)[name].prepare(saved).targets,
        ):
            try:
                targets = read()
            except CheckpointError:
                continue
            assert targets.keys() <= saved.tensors.keys()

    check()


def restored(state, name, snapshot):
    restore = adapt(state, ALONE)[name].prepare(as_saved(snapshot))
    fill(restore.targets, snapshot)
    restore.apply()
    assert restore.mismatched or not (restore.missing or restore.unclaimed)
    return restore.mismatched


def test_a_numbered_optimizer_is_paired_by_position():
    state, fresh = build(), build(seed=7)
    train(state)
    packed = state["optimizer"].state_dict()
    (group,) = packed["param_groups"]
    named = {
        "state": {f"#{number}": own for number, own in packed["state"].items()},
        "param_groups": [group | {"params": [f"#{number}" for number in group["params"]]}],
    }
    snapshot = optimizer_snapshot("optimizer", named)
    assert not restored(fresh, "optimizer", snapshot)
    assert_same(whole(fresh)["optimizer"], whole(state)["optimizer"])
    fewer = build(optimizer=lambda model: torch.optim.AdamW(model.blocks.parameters()))
    assert "by position" in restored(fewer, "optimizer", snapshot)["param_groups"]


def test_copies_that_an_import_found_equal_fit_a_tied_model():
    state, fresh = build(), build(seed=7)
    snapshot = module_snapshot("model", whole(state)["model"])
    assert list(restored(build(), "model", snapshot)) == ["head.weight"]
    snapshot.notes["equal"] = '{"head.weight": "embedding.weight"}'
    assert not restored(fresh, "model", snapshot)
    assert_same(whole(fresh)["model"], whole(state)["model"])
