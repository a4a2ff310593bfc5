"""Long containers are stored column by column, and that is invisible: the general encoding is the oracle."""

import collections
import contextlib
import copy
import dataclasses
import json
import os
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import distckpt
from distckpt import CheckpointManager, CorruptCheckpointError, UnsupportedValueError
from distckpt.cli import main
from distckpt.format.values import table_encoder
from distckpt.format.values.tables import integers_to_tree as numbers
from distckpt.state import packs
from tests.data import bulk
from tests.data.bulk import described, state_of, walk
from tests.faults.forging import Forgery
from tests.state.harness import FORMATS, load, on, save

SEEDS = int(os.environ.get("DISTCKPT_TABLE_SEEDS", "24"))


@pytest.fixture(autouse=True)
def _registered():
    with torch.serialization.safe_globals(bulk.CLASSES):
        yield


@pytest.fixture
def fewest(monkeypatch):
    """Sets how many objects make a table. Blocks are tiny, so that a column has several."""
    for module in (table_encoder, packs):
        monkeypatch.setattr(module, "BLOCK_BYTES", 200)
    monkeypatch.setattr(table_encoder, "FEWEST_OBJECTS", 16)
    return lambda count: monkeypatch.setattr(table_encoder, "FEWEST_OBJECTS", count)


def has_table(checkpoint):
    return b'{"table":' in next(Path(checkpoint.path).glob("index-*")).read_bytes()


def differences(found, expected):
    pairs = enumerate(zip(found, expected, strict=True))
    return [(at, a, b) for at, lines in pairs for a, b in zip(*lines, strict=True) if a != b][:3]


class Holder:
    def __init__(self, content):
        self.content = content

    def state_dict(self):
        return self.content

    def load_state_dict(self, content):
        self.content = content


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_table_loads_as_the_general_encoding_does(tmp_path, fewest, seed):
    r = random.Random(seed)
    length = r.choice([17, 40])
    saved, results = state_of(seed, 1, length), []
    before = described(saved, {})
    starts = [
        (seed, 1, length),
        (seed, 2, r.choice([0, 3, 20, 50])),
        r.choice([(seed, 1, 0), (seed + 1, 1, 20)]),
    ]
    for count in (16, 10**9):
        fewest(count)
        root = tmp_path / str(count)
        assert has_table(save(root, saved)) == (count == 16)
        results.append(found := [described(distckpt.read(root, only=list(saved)))])
        for start in starts:
            fresh, names = state_of(*start), {}
            held = list(walk(fresh))  # so that no id is used again
            for path, value in held:
                names.setdefault(id(value), ("fresh", path))
            load(root, fresh)
            assert described(fresh, {}) == before or count != 16 or start != starts[0]
            found.append(described(fresh, names))
    assert differences(*results) == []
    assert described(saved, {}) == before


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_loading_code_gets_from_a_table_what_it_gets_from_the_general_encoding(tmp_path, fewest, seed):
    results = []
    for count in (16, 10**9):
        fewest(count)
        save(root := tmp_path / str(count), {"it": Holder(state_of(seed, 1, 30))})
        for start in [(seed, 1, 0), (seed, 1, 30), (seed, 2, 20)]:
            load(root, {"it": (fresh := Holder(state_of(*start)))})
            memory = [value.data_ptr() for _, value in walk(fresh.content) if torch.is_tensor(value)]
            results += [described(fresh.content), list(map(memory.index, memory))]
    assert differences(results[:6], results[6:]) == []


@pytest.mark.parametrize("seed", range(SEEDS))
def test_what_the_program_holds_of_a_full_buffer_is_updated_as_ever(tmp_path, fewest, seed):
    results = []
    for count in (16, 10**9):
        fewest(count)
        save(root := tmp_path / str(count), state_of(seed, 1, 30))
        for content in (1, 2):
            r, fresh = random.Random(seed), state_of(seed, content, 30)
            kept = [value for path, value in walk(fresh) if len(path) > 2 and r.random() < 0.05]
            for at, value in enumerate(kept):
                if isinstance(value, np.ndarray):
                    kept[at] = r.choice([lambda it: it, lambda it: it[...], weakref.ref])(value)
            value = None
            load(root, fresh)
            kept = [each() if isinstance(each, weakref.ref) else each for each in kept]
            results.append(described([fresh, kept], {}))
    assert differences(results[:2], results[2:]) == []


def version_of(checkpoint):
    return json.loads(Path(checkpoint.path, "manifest.json").read_text())["format_version"]


def test_only_a_state_with_a_table_needs_version_2(tmp_path):
    ordinary = {
        "losses": [0.5] * 10_000,
        "history": [(step, 0.5) for step in range(1000)],
        "weights": {f"w{at}": torch.zeros(1) for at in range(4100)},
    }
    assert version_of(save(tmp_path, {"notes": ordinary}, 1)) == 1
    steps = [(np.zeros(2), at, torch.zeros(2)) for at in range(1400)]
    assert version_of(checkpoint := save(tmp_path, {"notes": {"steps": steps}}, 2)) == 2
    assert len(Forgery(Path(checkpoint.path)).index["items"]["notes"]["tensors"]) == 2


@pytest.mark.parametrize(("format", "async_save"), list(zip(FORMATS, [True, False], strict=True)))
def test_each_rank_goes_on_with_its_own_replay_buffer(tmp_path, fewest, format, async_save):
    def life(last, root):
        rank = dist.get_rank()
        agent = {"steps": collections.deque(maxlen=30 + rank), "now": np.full(2, rank, "f4")}
        noise, drawn = np.random.default_rng(rank), []
        state = {"agent": agent, "noise": noise}
        with CheckpointManager(tmp_path / root, state, format=format, async_save=async_save) as manager:
            for step in range(manager.resume() + 1, last + 1):
                for _ in range(10 * (1 + rank)):  # at first, only one rank has a table
                    agent["now"] *= 0.5  # which changes the last row too
                    seen, agent["now"] = agent["now"], noise.random(2 + rank, "f4")
                    agent["steps"].append((seen, torch.tensor([float(seen[0])]), agent["now"]))
                agent["steps"][3][0][0] += 1
                drawn = [(row[0].tolist(), row[1].item(), row[2].tolist()) for row in agent["steps"]]
                manager.save(step)
        return drawn

    def both():
        return life(4, "whole"), [life(last, "stopped") for last in (1, 2, 4)][-1]

    assert [whole == resumed != [] for whole, resumed in on(2, both)] == [True, True]


def test_an_async_save_holds_the_rows_as_they_were(tmp_path, fewest):
    notes = {"steps": [(np.zeros(2), torch.zeros(2), [0]) for _ in range(20)]}
    before = described(notes)
    with CheckpointManager(tmp_path, {"notes": notes}, async_save=True) as manager:
        manager.save(1)
        for array, tensor, listed in notes["steps"]:
            array[0] = tensor[0] = listed[0] = 1
    assert described(distckpt.read(tmp_path)["notes"]) == before


def test_a_loaded_tensor_has_its_own_memory_and_a_modules_stays_its_own(tmp_path, fewest):
    def make(rows):
        model = torch.nn.Linear(2, 2)
        steps = [(torch.ones(2), model.bias.data if at == 7 else None) for at in range(rows)]
        return {"notes": {"steps": steps}, "model": model}

    save(tmp_path, saved := make(20))
    load(tmp_path, fresh := make(10))
    steps = fresh["notes"]["steps"]
    assert described(steps) == described(saved["notes"]["steps"])
    assert steps[7][1].data_ptr() == fresh["model"].bias.data_ptr()
    assert {row[0].untyped_storage().nbytes() for row in steps} == {8}


def test_rows_that_hold_each_other_or_lie_deep_are_saved_without_a_table(tmp_path, fewest):
    linked = [{"before": None} for _ in range(20)]
    for row, before in zip(linked[1:], linked, strict=False):
        row["before"] = before
    deep = []
    for _ in range(40):
        deep = [deep]
    for step, rows in enumerate([linked, [copy.deepcopy(deep) for _ in range(20)]], 1):
        assert not has_table(save(tmp_path, {"notes": {"rows": rows}}, step))
        load(tmp_path, {"notes": (fresh := {})})
        assert described(fresh, {}) == described({"rows": rows}, {})


def test_what_cannot_be_saved_is_refused_by_its_path_or_else_pickled(tmp_path, fewest):
    rows = [(np.zeros(1), bulk.Plain(1, 2, 3), bulk.Action.LEFT, [at]) for at in range(20)]
    rows[7][3].append(range(3))
    with pytest.raises(UnsupportedValueError, match=r"cannot save 'rows\.7\.3\.1': it is a range"):
        save(tmp_path, {"notes": {"rows": rows}})
    rows[8][1].seen = rows[9][0]
    assert has_table(save(tmp_path, {"notes": {"rows": rows}}, allow_pickle=True))
    load(tmp_path, {"notes": (fresh := {})}, allow_pickle=True)
    assert described(fresh, {}) == described({"rows": rows}, {})
    rows[7][3][1] = rows
    with pytest.raises(UnsupportedValueError, match="contains itself"):
        save(tmp_path, {"notes": {"rows": rows}}, 2)


def test_rows_of_a_class_that_is_unknown_or_has_changed(tmp_path, fewest):
    old = dataclasses.make_dataclass("Row", ["a"])
    new = dataclasses.make_dataclass("Row", ["a", ("b", int, 5)])
    assert has_table(save(tmp_path, {"notes": {"rows": [old(at) for at in range(20)]}}))
    assert distckpt.read(tmp_path)["notes"]["rows"][3] == {"a": 3}
    with pytest.raises(UnsupportedValueError, match="add_safe_globals"):
        load(tmp_path, {"notes": {}})
    assert load(tmp_path, {"notes": (fresh := {"rows": [new(9, 6)]})}, strict=False).missing == (
        "notes/Row.b",
    )
    assert fresh["rows"] == [new(0, 6), *map(new, range(1, 20))]


@pytest.fixture
def forgery(tmp_path, fewest):
    seen = [np.full(1 + at % 2, at) for at in range(21)]
    steps = [
        bulk.Step(seen[at], {"a": bulk.Action.LEFT, "b": torch.ones(1), "c": np.int8(at)}, seen[at + 1])
        for at in range(20)
    ]
    forgery = Forgery(Path(save(tmp_path, {"notes": {"steps": dict(enumerate(steps))}}).path))
    forgery.item = lambda: forgery.index["items"]["notes"]
    return forgery


def one_list(length, column):
    return ["runs", [], numbers([length]), [column]]


def doubling(times):
    column = ["kept", one_list(1, ["values", [[]]])]
    twice = [["kept", one_list(2, ["same", batch, numbers([0, 0])])] for batch in range(times)]
    return ["fields", ["tuple"], [column, *twice]]


ONE, TWO, PACK = ["numbers", numbers([1])], ["numbers", numbers([1, 1])], "steps.*.action.b"
SINGLES = [[[1]], numbers([0] * 20)]
FORGED = {
    "no container": ONE,
    "too few values": one_list(2, ONE),
    "rows for free": one_list(2**40, ["fields", ["tuple"], []]),
    "a negative length": ["runs", [], numbers([2, -1]), [ONE]],
    "uneven fields": one_list(2, ["fields", ["tuple"], [TWO, ONE]]),
    "a repeated name": one_list(1, ["fields", ["dict", ["a", "a"]], [ONE, ONE]]),
    "a repeated key": ["runs", {"dict": []}, numbers([2]), [TWO, TWO]],
    "colliding keys": [
        *("runs", {"dict": []}, numbers([1001])),
        [["values", [{"int": hex(at * (2**61 - 1))} for at in range(1001)]], ["values", [0] * 1001]],
    ],
    "a tensor as a key": ["runs", {"dict": []}, numbers([1]), [["tensors", [PACK], []], ONE]],
    "an overfull deque": ["runs", {"deque": [[], 1]}, numbers([2]), [TWO]],
    "a part left over": one_list(1, ["mixed", numbers([0]), [TWO]]),
    "a part too short": one_list(1, ["mixed", numbers([0, 0]), [ONE]]),
    "pointers": one_list(1, ["scalars", ["object", "AAAAAAAAAAA="]]),
    "itself": one_list(1, ["kept", one_list(1, ["same", 0, numbers([0])])]),
    "a billion repeats": one_list(1, doubling(29)),
    "too deep": one_list(1, doubling(33)),
    "a table in a table": one_list(1, ["values", [{"table": one_list(1, ONE)}]]),
    "a list for an enum": one_list(1, ["enums", [[1]], numbers([0])]),
    "arrays past their tensor": one_list(2, ["arrays", PACK, [[[20], [1]], numbers([0, 1])]]),
    "an open shape": one_list(1, ["arrays", PACK, [[[-1]], numbers([0])]]),
    "a tensor past its pack": one_list(
        1, ["tensors", ["a"], [[PACK, [[[2**40]], numbers([0])], numbers([0])]]]
    ),
    "a pack used twice": one_list(
        2, ["tensors", ["a", "b"], [[PACK, [[[20]], numbers([0])], numbers([at])] for at in range(2)]]
    ),
    "a tensor packed twice": one_list(1, ["tensors", ["a"], [[PACK, SINGLES, numbers([0] * 20)]]]),
    "a tensor that is nowhere": one_list(1, ["tensors", ["a"], []]),
}


@pytest.mark.parametrize("name", FORGED)
def test_a_forged_table_is_damage(tmp_path, forgery, name):
    (field,) = forgery.item()["fields"]["value"]
    field["tree"] = {"table": one_list(20, ["arrays", PACK, SINGLES])}
    forgery.write()
    assert np.stack(distckpt.read(tmp_path)["notes"]).tolist() == [[1]] * 20
    field["tree"] = {"table": FORGED[name]}
    forgery.write()
    with pytest.raises(CorruptCheckpointError, match="malformed"):
        distckpt.read(forgery.directory)


def test_a_table_with_any_part_replaced_loads_or_is_refused(tmp_path, forgery):
    r = random.Random(0)
    for _ in range(3 * SEEDS):
        forgery.reset()
        nodes = list(walk(forgery.item()["fields"]))
        holders = dict(nodes)
        path = r.choice([path for path, _ in nodes if len(path) > 3])
        others = [None, -1, 2**40, "", [], {}, ONE, numbers([r.randrange(30)]), *r.sample(nodes, 4)]
        other = r.choice(others)
        holders[path[:-1]][path[-1]] = copy.deepcopy(other[1] if type(other) is tuple else other)
        forgery.write()
        with contextlib.suppress(distckpt.CheckpointError):
            distckpt.read(forgery.directory, only=["notes"])
            load(forgery.directory, {"notes": {"steps": {0: bulk.Step(np.zeros(1, int), {}, None)}}})
        assert main(["inspect", str(forgery.directory), "--item", "notes"]) in (0, 1)


class Episode(collections.namedtuple("Episode", "observations actions")):
    def __getitem__(self, step):
        observations, actions = self
        return observations[step], actions[step]


def test_a_named_tuple_that_is_indexed_in_its_own_way_keeps_its_fields(tmp_path, fewest):
    rows = [Episode([at, at + 1], [7, 8]) for at in range(40)]
    with CheckpointManager(tmp_path, {"replay": {"rows": rows}}) as manager:
        assert has_table(manager.save(1))
    with torch.serialization.safe_globals([Episode]):
        distckpt.load(tmp_path, {"replay": (fresh := {"rows": []})})
    assert fresh["rows"] == rows and type(fresh["rows"][0]) is Episode


@pytest.mark.parametrize("library", [np, torch])
def test_what_the_rows_of_an_item_that_is_itself_a_table_share_is_filled_in_place(tmp_path, fewest, library):
    def build(scale):
        base, shared = library.arange(43) * scale, [scale]
        return base, shared, {"rows": {at: (base[at : at + 3], shared, [at]) for at in range(40)}}

    with CheckpointManager(tmp_path, build(1)[2]) as manager:
        assert has_table(manager.save(1))
    base, shared, state = build(0)
    distckpt.load(tmp_path, state)
    assert base[:42].tolist() == list(range(42)) and shared == [1]
