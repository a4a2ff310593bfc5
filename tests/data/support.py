"""Values of every supported type, and a comparison that is strict about types."""

import argparse
import collections
import datetime as dt
import math
import pathlib
import types

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.names:
            for name in expected.dtype.names:
                assert_same(actual[name], expected[name])
        elif expected.dtype.hasobject or expected.dtype.char in "gG":  # a long double has unused bytes
            assert_same(list(actual.flat), list(expected.flat))
        else:
            assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, np.void):
        assert_same(np.asarray(actual), np.asarray(expected))
    elif isinstance(expected, (argparse.Namespace, types.SimpleNamespace)):
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, dict):
        assert getattr(actual, "default_factory", None) is getattr(expected, "default_factory", None)
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (set, frozenset)):
        assert_same(sorted(actual, key=repr), sorted(expected, key=repr))
    elif isinstance(expected, (list, tuple, collections.deque)):
        assert getattr(actual, "maxlen", None) == getattr(expected, "maxlen", None)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, (int, str, bytes)):
        assert actual == expected and (isinstance(expected, int) or len(actual) == len(expected))
    else:
        assert repr(actual) == repr(expected)


def sample_values():
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    record = np.dtype([("id", "u1"), ("at", ">f8", (2,)), ("name", "U3")], align=True)
    ragged = np.empty(2, object)
    ragged[:] = [np.ones(2), [torch.ones(1)]]
    return [
        [1, 1.0, True, -0.0, 2**63, -(7**9000), 1e308, 5e-324],
        [1e308, 1e308],
        [0.5, math.nan, math.inf],
        [1, 2**64],
        complex(math.nan, -0.0),
        {"\udc80\ud83d\ude00": "\x00", "tensor": "dict", "a.b": torch.ones(1), "a": {"b": torch.zeros(1)}},
        {1: torch.ones(1), "1": torch.zeros(1), None: (), (1, frozenset({2})): {math.inf}},
        collections.defaultdict(collections.Counter, a=collections.Counter({30: 1, 80: -2})),
        argparse.Namespace(**{"learning-rate": 0.1, "out": pathlib.Path("~/my runs/\udcff")}),
        dt.datetime(2020, 1, 1, tzinfo=dt.timezone(-dt.timedelta(hours=3, microseconds=1), "mine")),
        *(
            grid.T,
            grid[::-1, ::2],
            grid[:1][::-1],
            grid[:0],
            grid[:0, ::-1],
            np.array(2.5),
            grid.astype(">f4"),
        ),
        np.broadcast_to(np.arange(3), (2, 3)),
        np.frombuffer(b"read only", np.uint8),
        np.frombuffer(bytearray(17), np.float64, offset=1),
        np.zeros(1, [("a", "u1"), ("b", "f4")])["b"],
        *(
            np.ones(2, kind)
            for kind in (bool, np.uint16, np.uint64, np.longlong, np.complex64, np.longdouble)
        ),
        *(np.array(["é", "long"]), np.array(b"x"), np.array([], "U2"), np.array(["2020-01", "NaT"], "M8[M]")),
        *(np.ones(2, record), np.ones(2, record)[0], np.ones((), record), np.zeros(2, []), ragged),
        *(
            np.str_("a\0"),
            np.str_(""),
            np.bytes_(b"a\0"),
            np.void(b"ab"),
            np.longlong(1),
            np.uint64(2**64 - 1),
        ),
        *(
            np.bool_(True),
            np.float16("nan"),
            np.longdouble(1) / 3,
            np.timedelta64(3, "ms"),
            np.datetime64("NaT", "s"),
        ),
        *([np.array([["a", "bc"]], "T")] if hasattr(getattr(np, "dtypes", None), "StringDType") else []),
        np.random.RandomState(0).get_state()[2:],
        np.random.default_rng(0).bit_generator.state,
    ]


text = st.text(st.characters() | st.sampled_from("\ud800\udfff."), max_size=5)
hashable = st.one_of(
    st.none() | st.booleans() | st.integers() | st.integers(-(2**80), 2**80) | st.floats(),
    st.complex_numbers() | text | st.binary(max_size=5) | text.map(pathlib.Path),
    st.datetimes(timezones=st.none() | st.just(dt.timezone.utc)) | st.dates() | st.times() | st.timedeltas(),
    st.sampled_from([torch.float8_e4m3fn, torch.int64, torch.device("cpu"), torch.device("xla:3")]),
    st.lists(st.integers(0, 9), max_size=3).map(torch.Size),
)
keys = hashable | st.tuples(hashable, hashable)
shapes = npst.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)
dtypes = npst.scalar_dtypes() | npst.unicode_string_dtypes(max_len=3) | npst.array_dtypes(max_size=2)
leaves = st.one_of(
    hashable,
    npst.arrays(dtypes, shapes),
    npst.scalar_dtypes().flatmap(npst.from_dtype),
    npst.arrays(np.float32, shapes).map(torch.tensor),
    st.sets(keys, max_size=3) | st.frozensets(keys, max_size=3),
)


def _containers(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(keys, inner, max_size=3)
    return st.one_of(
        lists,
        lists.map(tuple),
        st.builds(collections.deque, lists, st.none() | st.integers(0, 4)),
        dicts,
        dicts.map(collections.OrderedDict),
        dicts.map(collections.Counter),
        st.builds(collections.defaultdict, st.sampled_from([None, int, list]), dicts),
        st.builds(argparse.Namespace, a=inner),
    )


values = st.recursive(leaves, _containers, max_leaves=8)
