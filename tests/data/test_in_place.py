"""What the fresh state holds is updated where it is, so that the program's own references stay live."""

import collections
import dataclasses
import json
import random
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import distckpt
from distckpt import CheckpointManager
from distckpt.state.values.adapter import PlainItems
from tests.state.harness import load, save

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    content: object


@dataclasses.dataclass(frozen=True)
class Sealed:
    content: object


def bump(value):
    value += 1


COUNTERS = {
    "array": (lambda: np.zeros(1), bump, lambda it: it[0]),
    "column": (lambda: np.zeros((2, 2), "i4")[:, 1], bump, lambda it: it[1]),
    "tensor": (lambda: torch.zeros(()), bump, float),
    "list": (list, lambda it: it.append(0), len),
    "set": (set, lambda it: it.add(len(it)), len),
    "counter": (collections.Counter, lambda it: it.update("a"), lambda it: it["a"]),
    "namespace": (lambda: Namespace(n=0), lambda it: setattr(it, "n", it.n + 1), lambda it: it.n),
    "dataclass": (lambda: Box(0), lambda it: setattr(it, "content", it.content + 1), lambda it: it.content),
}
HOLDERS = [
    lambda it: [1, it],
    lambda it: (it, "a"),
    lambda it: Pair(0, it),
    lambda it: collections.deque([it], 3),
    lambda it: collections.defaultdict(list, {(1, 2): it}),
    lambda it: SimpleNamespace(it=it),
    Box,
    Sealed,
]


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_counters_at_any_depth_count_on_through_restarts(tmp_path, allow_pickle):
    def life(last):
        counters = [(make(), add, count) for make, add, count in COUNTERS.values() for _ in HOLDERS]
        holders = [
            HOLDERS[at // len(HOLDERS)](HOLDERS[at % len(HOLDERS)](it))
            for at, (it, _, _) in enumerate(counters)
        ]
        with CheckpointManager(
            tmp_path, {"all": (notes := {"it": list(holders)})}, allow_pickle=allow_pickle
        ) as manager:
            for step in range(manager.resume() + 1, last + 1):
                for it, add, _ in counters:
                    add(it)
                manager.save(step)
        assert all(now is before for now, before in zip(notes["it"], holders, strict=True))
        return {count(it) for it, _, count in counters}

    assert [life(2), life(3), life(3)] == [{2}, {3}, {3}]


def test_what_cannot_take_the_saved_value_is_replaced_and_left_alone(tmp_path):
    saved = {"grown": np.ones(3), "dtype": np.ones(2), "locked": np.ones(2), "tuple": (1, [2])}
    save(tmp_path, {"notes": saved})
    inner = []
    before = {"grown": np.zeros(2), "dtype": np.zeros(2, int), "locked": np.zeros(2), "tuple": (0, inner)}
    before["locked"].flags.writeable = False
    load(tmp_path, {"notes": (fresh := dict(before))})
    assert repr(fresh) == repr(saved) and fresh["tuple"][1] is inner
    assert not any(before[name].any() for name in ("grown", "dtype", "locked"))


@pytest.mark.parametrize("name", COUNTERS)
@pytest.mark.parametrize("saved_as", ["one", "equal", "different"])
def test_an_object_at_several_paths_is_updated_only_if_it_was_one_at_the_save(tmp_path, name, saved_as):
    make, add, count = COUNTERS[name]

    def state(first, second):
        return {"a": {"it": first, "again": [first]}, "b": Box(second)}

    first, second, shared = make(), make(), make()
    for each in (first, second, *[second] * (saved_as == "different")):
        add(each)
    save(tmp_path, state(first, first if saved_as == "one" else second))
    load(tmp_path, fresh := state(shared, shared))
    found = [fresh["a"]["it"], fresh["a"]["again"][0], fresh["b"].content]
    assert list(map(count, found)) == [1, 1, 2 if saved_as == "different" else 1]
    assert [each is shared for each in found] == [saved_as == "one"] * 3
    assert count(shared) == (saved_as == "one")
    assert found[0] is found[1] and (found[0] is found[2]) == (saved_as == "one")


@pytest.mark.parametrize("second", [1, 2])
def test_where_a_checkpoint_does_not_say_what_was_one_the_values_decide(tmp_path, monkeypatch, second):
    monkeypatch.setattr(PlainItems, "note", lambda *_: None)
    save(tmp_path, {"a": {"it": np.ones(1)}, "b": {"it": np.ones(1) * second}})
    shared = np.zeros(1)
    load(tmp_path, fresh := {"a": {"it": shared}, "b": {"it": shared}})
    assert [(each["it"][0], each["it"] is shared) for each in fresh.values()] == [
        (1, second == 1),
        (second, second == 1),
    ]


def test_what_was_one_object_at_the_save_is_one_again(tmp_path):
    generator, history = random.Random(1), [1]
    checkpoint = save(
        tmp_path, {"a": {"it": generator, "best": history, "last": history}, "b": {"it": generator}}
    )
    load(tmp_path, fresh := {"a": {"best": [], "last": []}, "b": {}})
    assert fresh["a"]["it"] is fresh["b"]["it"] and fresh["a"]["best"] is fresh["a"]["last"] == [1]
    assert json.loads(Path(checkpoint.path, "manifest.json").read_text())["format_version"] == 2


def test_an_item_keeps_its_own_object(tmp_path):
    save(tmp_path, {"notes": {"copy": {"n": 1}}, "config": {"n": 2}})
    config = {}
    load(tmp_path, {"notes": (notes := {"copy": config}), "config": config})
    assert (notes, config) == ({"copy": {"n": 1}}, {"n": 2})


def test_one_object_cannot_be_two_items_that_were_saved_apart(tmp_path):
    save(tmp_path, saved := {"a": {"n": 1}, "b": {"n": 2}})
    with pytest.raises(distckpt.StateMismatchError, match=r"'a', 'b'.*each its own"):
        load(tmp_path, {"a": (shared := {}), "b": shared})
    load(tmp_path, fresh := {"a": {}, "b": {}})
    assert fresh == saved


@pytest.mark.parametrize("parted", [False, True])
def test_views_of_one_memory_are_filled_only_if_they_agree(tmp_path, parted):
    def views(memory):
        return {"all": memory, "part": memory[1:], "array": memory.numpy()[:2]}

    saved, memory = views(torch.arange(3.0)), torch.zeros(3)
    saved["part"] = saved["part"] + 5 if parted else saved["part"]
    save(tmp_path, {"notes": saved})
    before = dict(fresh := views(memory))
    load(tmp_path, {"notes": fresh})
    assert repr(fresh) == repr(saved)
    assert [fresh[name] is before[name] for name in fresh] == [not parted] * 3
    assert memory.tolist() == ([0, 0, 0] if parted else [0, 1, 2])


class OwnLoading(nn.Linear):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)


@pytest.mark.parametrize("kind", [nn.Linear, OwnLoading])
@pytest.mark.parametrize("saved_as", ["one", "equal", "different"])
def test_a_module_keeps_its_own_tensors(tmp_path, kind, saved_as):
    def make():
        model = kind(2, 2)
        notes = {"parameter": model.bias, "row": model.weight.data[0], "array": model.weight.detach().numpy()}
        return {"notes": notes, "model": model}

    state, fresh = make(), make()
    if saved_as != "one":
        state["notes"] = {name: each + (saved_as == "different") for name, each in state["notes"].items()}
    save(tmp_path, state)
    before = dict(fresh["notes"])
    load(tmp_path, fresh)
    assert repr(fresh["model"].state_dict()) == repr(state["model"].state_dict())
    for name, each in fresh["notes"].items():
        assert each.tolist() == state["notes"][name].tolist()
        assert (each is before[name]) == (saved_as == "one")


def test_an_objects_own_loading_code_gets_new_containers(tmp_path):
    class History:
        def __init__(self, *losses):
            self.losses = list(losses)

        def state_dict(self):
            return {"losses": self.losses}

        def load_state_dict(self, state):
            self.losses.clear()
            self.losses.extend(state["losses"])

    save(tmp_path, {"history": History(1, 2)})
    load(tmp_path, {"history": (fresh := History())})
    assert fresh.losses == distckpt.read(tmp_path)["history"]["losses"] == [1, 2]


def test_a_tensor_that_was_read_into_for_one_path_is_not_filled_for_another(tmp_path):
    save(tmp_path, {"notes": (saved := {"1": torch.tensor(1), 1: torch.tensor(2)})})
    load(tmp_path, {"notes": (fresh := {1: torch.tensor(0)})})
    assert fresh == saved
