import argparse
import collections
import datetime as dt
import json
import math
import os
import pathlib
import subprocess
import sys
import types
import zoneinfo
from base64 import b64encode

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from distckpt.errors import CheckpointError, CorruptCheckpointError, UnsupportedValueError
from distckpt.format.values.decoder import decode
from distckpt.format.values.encoder import encode
from distckpt.format.values.types import MAX_DEPTH, TORCH_DTYPES
from tests.data.support import assert_same, sample_values, values

Point = collections.namedtuple("Point", "x y")


def flatten(value, allow_pickle=False):
    tensors = {}

    def put(key, tensor):
        while key in tensors:
            key += "'"
        tensors[key] = tensor
        return key

    return encode(value, "item", put, allow_pickle=allow_pickle), tensors


def round_trip(value, allow_pickle=False):
    """As a load does it: through both wire formats, with the tensors filled only after decoding."""
    tree, tensors = flatten(value, allow_pickle)
    text = json.dumps(tree, allow_nan=False)
    for codec in (msgspec.json, msgspec.msgpack):
        tree = codec.decode(codec.encode(tree))
        assert json.dumps(tree) == text
    targets = {key: torch.full(t.shape, 77, dtype=t.dtype) for key, t in tensors.items()}
    loaded = decode(tree, targets.__getitem__, allow_pickle=allow_pickle)
    for key, tensor in tensors.items():
        targets[key].copy_(tensor)
    return loaded


@settings(max_examples=120, suppress_health_check=[HealthCheck.too_slow])
@given(values)
def test_any_supported_value_returns_with_its_types(value):
    assert_same(round_trip(value), value)


@pytest.mark.filterwarnings("error")
def test_awkward_values_return_with_their_types():
    for value in sample_values():
        assert_same(round_trip(value), value)


def test_named_time_zones_return():
    if "Europe/Paris" not in zoneinfo.available_timezones():
        pytest.skip("no time zone database")
    value = dt.datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    assert_same(round_trip(value), value)


def test_a_nested_state_dict_keeps_its_layer_versions():
    assert round_trip(torch.nn.BatchNorm1d(2).state_dict())._metadata == {"": {"version": 2}}


ENCODINGS = [
    ([None, True, -(2**63), 2**63 - 1, -0.0, "é"], [None, True, -(2**63), 2**63 - 1, -0.0, "é"]),
    ([2**63, -(2**64)], [{"int": "0x8000000000000000"}, {"int": "-0x10000000000000000"}]),
    ([math.nan, -math.inf], [{"float": "nan"}, {"float": "-inf"}]),
    ("\ud800", {"str": "7aCA"}),
    (b"ab", {"bytes": "YWI="}),
    (1 + 2j, {"complex": [1.0, 2.0]}),
    ((1,), {"tuple": [1]}),
    ({9, 10, "a"}, {"set": ["a", 10, 9]}),
    (frozenset(), {"frozenset": []}),
    (collections.deque([1], 3), {"deque": [[1], 3]}),
    ({2: "b", "a": 1}, {"dict": [[2, "b"], ["a", 1]]}),
    (collections.Counter("aa"), {"counter": [["a", 2]]}),
    (collections.OrderedDict(a=1), {"ordered_dict": [[["a", 1]], None]}),
    (collections.defaultdict(list), {"defaultdict": [[], "list"]}),
    (argparse.Namespace(a=1), {"namespace": [["a", 1]]}),
    (types.SimpleNamespace(a=1), {"simple_namespace": [["a", 1]]}),
    (pathlib.Path("a/b"), {"path": "a/b"}),
    (pathlib.PurePosixPath("a"), {"posix_path": "a"}),
    (pathlib.PureWindowsPath("C:/a"), {"windows_path": "C:\\a"}),
    (
        dt.datetime(2020, 1, 2, tzinfo=dt.timezone.utc),
        {"datetime": ["2020-01-02T00:00:00", 0, [[0, 0, 0], None]]},
    ),
    (dt.time(1, 2), {"time": ["01:02:00", 0, None]}),
    (dt.date(2020, 1, 2), {"date": "2020-01-02"}),
    (dt.timedelta(1, 2, 3), {"timedelta": [1, 2, 3]}),
    (torch.ones(1), {"tensor": "item"}),
    (torch.bfloat16, {"dtype": "bfloat16"}),
    (torch.device("cuda:1"), {"device": "cuda:1"}),
    (torch.Size([2, 3]), {"size": [2, 3]}),
    (np.ones(2), {"array": "item"}),
    (np.array(["ab"], "<U2"), {"raw_array": ["<U2", [1], "item"]}),
    (np.array([None, 1]), {"object_array": [[2], [None, 1]]}),
    (np.float32(0.5), {"scalar": ["float32", 0.5]}),
    (np.datetime64(1, "s"), {"raw_scalar": ["<M8[s]", "AQAAAAAAAAA="]}),
]


def test_the_encoding_is_the_documented_one():
    for value, expected in ENCODINGS:
        tree, tensors = flatten(value)
        assert json.dumps(tree) == json.dumps(expected)
        assert_same(decode(expected, tensors.__getitem__, allow_pickle=False), value)


def test_tensors_are_named_by_their_key_path():
    one = torch.ones(1)
    value = {"state": {0: {"exp_avg": one}, (1, "a"): one, "\udc80": one}, "all": [1, (one, np.ones(1))]}
    assert list(flatten(value)[1]) == [
        "item.state.0.exp_avg",
        'item.state.{"tuple": [1, "a"]}',
        'item.state.{"str": "7bKA"}',
        "item.all.1.0",
        "item.all.1.1",
    ]
    assert encode({"a": one}, "", lambda key, _: key, allow_pickle=False) == {
        "dict": [["a", {"tensor": "a"}]]
    }


def test_a_tree_shares_nothing_with_its_value():
    value = {"losses": [0.5], "steps": [1]}
    tree, _ = flatten(value)
    for lists in (value, decode(tree, None, allow_pickle=False)):
        lists["losses"].append(1.0)
        lists["steps"].append(2)
    assert tree == {"dict": [["losses", [0.5]], ["steps", [1]]]}


def test_arrays_take_their_tensor_from_get_array():
    tree, _ = flatten([torch.ones(1), np.ones(1)])
    live, fresh = torch.empty(1, device="meta"), torch.zeros(1)
    tensor, array = decode(tree, lambda _: live, allow_pickle=False, get_array=lambda _: fresh)
    assert tensor is live and np.shares_memory(array, fresh.numpy())


def test_gaps_in_a_structured_array_are_stored_as_zeros():
    inner = np.dtype([("a", "u1"), ("b", "<u2")], align=True)
    array = np.full(6, 255, np.uint8).view(np.dtype([("x", "u1"), ("y", inner)], align=True))
    assert flatten(array)[1]["item"].tolist() == [255, 0, 255, 0, 255, 255]


@pytest.mark.slow
def test_sets_are_encoded_alike_under_any_hash_seed():
    value = "{frozenset('abcdefgh'): {*'ijklmnop', b'q', None, ('r', frozenset('stu'))}}"
    code = "from distckpt.format.values.encoder import encode\n"
    code += f"print(encode({value}, '', None, allow_pickle=False))"
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    root = pathlib.Path(__file__).parents[2]
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, text=True, cwd=root
    )
    assert printed.strip() == str(flatten(eval(value))[0])


ONLY_PICKLED = [
    range(3),
    collections.defaultdict(collections.UserList),
    np.array([(1, None)], [("a", "i4"), ("b", "O")]),
    np.ma.array([1.0], mask=[True]),
]


@pytest.mark.parametrize("value", ONLY_PICKLED, ids=lambda value: type(value).__name__)
def test_other_types_need_pickle_to_save_and_to_load(value):
    with pytest.raises(UnsupportedValueError, match=r"'item\.runs\.1\.odd'.*allow_pickle=True"):
        flatten({"runs": [0, {"odd": value}]})
    (loaded,) = round_trip([value], allow_pickle=True)
    assert (type(loaded), repr(loaded)) == (type(value), repr(value))
    with pytest.raises(UnsupportedValueError, match="allow_pickle=True"):
        decode(flatten([value], allow_pickle=True)[0], None, allow_pickle=False)


def test_a_value_that_cannot_be_pickled_is_refused_by_key():
    with pytest.raises(UnsupportedValueError, match=r"'item\.hook'.*pickling it failed"):
        flatten({"hook": lambda: 0}, allow_pickle=True)


def test_a_tensor_without_data_is_refused_inside_a_pickled_value():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for tensor in (freed, torch.ones(4, device="meta")):
        with pytest.raises(UnsupportedValueError, match=r"'item\.held'.*no data"):
            flatten({"held": collections.UserList([tensor])}, allow_pickle=True)
    assert round_trip(Point(torch.arange(4)[2:], 1), allow_pickle=True).x.tolist() == [2, 3]


def test_a_pickle_runs_nothing_without_the_flag(tmp_path):
    tree = {"pickle": b64encode(f"cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode()).decode()}
    with pytest.raises(UnsupportedValueError):
        decode(tree, None, allow_pickle=False)
    assert not (tmp_path / "ran").exists()
    decode(tree, None, allow_pickle=True)
    assert (tmp_path / "ran").exists()


def test_a_pickle_whose_class_is_gone_is_not_taken_for_damage():
    with pytest.raises(UnsupportedValueError, match="importable"):
        decode({"pickle": b64encode(b"cmath\nGone\n.").decode()}, None, allow_pickle=True)


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_tensor_keys_and_cycles_are_refused(allow_pickle):
    cycle = {"children": []}
    cycle["children"] += [cycle, cycle]
    with pytest.raises(UnsupportedValueError, match=r"'item\.children\.0'.*contains itself"):
        flatten(cycle, allow_pickle)
    with pytest.raises(UnsupportedValueError, match="tensor as a key"):
        flatten({(1, torch.ones(1)): 2}, allow_pickle)


def boxed(value):
    array = np.empty((), object)
    array[()] = value
    return array


def with_versions(value):
    state = collections.OrderedDict()
    state._metadata = value
    return state


@pytest.mark.parametrize(
    "wrap", [lambda v: [v], lambda v: collections.defaultdict(None, a=v), boxed, with_versions]
)
@pytest.mark.parametrize("leaf", [1, np.float32(1), np.zeros(1, [("a", [("b", "i4", (2,))])])], ids=type)
def test_whatever_is_shallow_enough_to_save_loads(wrap, leaf):
    value, depth = leaf, 0
    with pytest.raises(UnsupportedValueError, match=f"more than {MAX_DEPTH}"):
        for depth in range(MAX_DEPTH + 2):  # noqa: B007
            deepest = flatten(value)
            value = wrap(value)
    assert depth == MAX_DEPTH + 1 or isinstance(leaf, np.ndarray)
    tree, tensors = deepest
    assert flatten(decode(tree, tensors.__getitem__, allow_pickle=False))[0] == tree


def nested(depth, wrap):
    tree = 1
    for _ in range(depth):
        tree = wrap(tree)
    return tree


TENSORS = {"bytes": torch.zeros(8, dtype=torch.uint8), "brain": torch.zeros(2, dtype=torch.bfloat16)}
MALFORMED = [
    {},
    {"tuple": [], "set": []},
    {"eval": "1"},
    {"tensor": "absent"},
    {"array": "brain"},
    {"dict": [[[], 1]]},
    {"dict": [[1, 1], [1, 2]]},
    {"dict": ["ab"]},
    {"bytes": 10**12},
    {"dtype": "load"},
    {"defaultdict": [[], "eval"]},
    {"scalar": ["bytes", 10**12]},
    {"scalar": ["void", 10**12]},
    {"scalar": ["int8", 1000]},
    {"raw_array": ["|O", [1], "bytes"]},
    {"raw_array": [[{"tuple": ["a", "|O"]}], [1], "bytes"]},
    {"raw_array": ["T", [1], "bytes"]},
    {"raw_array": ["<U1", [10**12], "bytes"]},
    {"raw_array": ["<U0", [10**12], "bytes"]},
    {"raw_scalar": ["|O", "AAAAAAAAAAA="]},
    {"raw_scalar": ["|V2000000000", ""]},
    {"object_array": [[10**6, 10**6], []]},
    {"time": ["01:00:00", 0, "../../etc/passwd"]},
    nested(MAX_DEPTH + 1, lambda tree: [tree]),
    nested(100_000, lambda tree: {"dict": [[tree, 1]]}),
    nested(100_000, lambda tree: {"scalar": ["int8", tree]}),
    nested(100_000, lambda tree: {"raw_scalar": [tree, ""]}),
    nested(100_000, lambda tree: {"ordered_dict": [[], tree]}),
]


@pytest.mark.parametrize("case", range(len(MALFORMED)))
def test_a_malformed_tree_is_corrupt(case):
    with pytest.raises(CorruptCheckpointError):
        decode(MALFORMED[case], TENSORS.__getitem__, allow_pickle=False)


def test_keys_made_to_collide_are_refused_before_they_cost_minutes():
    keys = [number * sys.hash_info.modulus for number in range(100_000)]
    trees = [{"int": hex(key)} for key in keys]
    for tree in ({"set": trees}, {"dict": [[key, 0] for key in trees]}):
        with pytest.raises(CorruptCheckpointError, match="same hash"):
            decode(tree, None, allow_pickle=False)
    with pytest.raises(UnsupportedValueError, match="same hash"):
        flatten(set(keys[:2000]))


def subtrees(tree):
    yield tree
    for child in tree if type(tree) is list else tree.values() if type(tree) is dict else ():
        yield from subtrees(child)


def replaced(tree, old, new):
    if tree is old:
        return new
    if type(tree) is dict:
        return {tag: replaced(body, old, new) for tag, body in tree.items()}
    return [replaced(child, old, new) for child in tree] if type(tree) is list else tree


VALID = [flatten(value) for value in sample_values() + [value for value, _ in ENCODINGS]]
PARTS = (
    [part for tree, _ in VALID for part in subtrees(tree)]
    + [*TORCH_DTYPES][:3]
    + [-1, 2**62, "O", "i4,(", ""]
)
TAGS = sorted({tag for part in PARTS if type(part) is dict for tag in part} | {"pickle"})
junk = st.recursive(
    st.sampled_from(PARTS) | st.text(max_size=4) | st.integers(-(2**63), 2**64),
    lambda inner: st.lists(inner, max_size=3) | st.builds(lambda t, b: {t: b}, st.sampled_from(TAGS), inner),
    max_leaves=4,
)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=600, suppress_health_check=[HealthCheck.too_slow])
@given(st.integers(0, len(VALID) - 1), st.integers(0, 1000), junk)
def test_a_mutated_tree_decodes_or_raises_a_checkpoint_error(case, where, new):
    tree, tensors = VALID[case]
    parts = list(subtrees(tree))
    try:
        decode(replaced(tree, parts[where % len(parts)], new), tensors.__getitem__, allow_pickle=False)
    except Exception as error:
        assert isinstance(error, CheckpointError)
