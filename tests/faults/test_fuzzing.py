"""Whatever a checkpoint's documents say, it loads or a CheckpointError comes out.

DISTCKPT_FUZZ_EXAMPLES sets the number of examples for each test.
"""

import copy
import itertools
import os
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import distckpt
from distckpt import CheckpointError
from distckpt.format.datafile import Part
from distckpt.format.index import Box, Index, tiles
from distckpt.format.manifest import parse, read_manifest
from distckpt.run.catalog import Marker
from tests.faults.forging import Forgery, as_bytes, sealed
from tests.faults.job import fill
from tests.support.models import assert_same, build

fuzz = settings(
    max_examples=int(os.environ.get("DISTCKPT_FUZZ_EXAMPLES", 80)), suppress_health_check=list(HealthCheck)
)

EDGES = [
    0,
    1,
    2,
    -1,
    7,
    2**24,
    2**31,
    2**58,
    2**63 - 1,
    2**63,
    2**64,
    1e308,
    0.5,
    None,
    True,
    [],
    {},
    [[]],
    "",
]
EDGES += ["..", "model", "rng", "module", "optimizer", "value", "per-rank", "bool", "complex128", "\x1b[2J"]
values = st.sampled_from(EDGES) | st.text(max_size=4)
edits = st.lists(st.tuples(st.randoms(use_true_random=True), values), min_size=1, max_size=3)


def places(node):
    """Every container in a JSON value, with each of its keys."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def mutate(document, changes):
    """Replace, remove, rename or repeat parts. A replacement is new, or from elsewhere in the document."""
    for dice, value in changes:
        if not (everywhere := list(places(document))):
            return
        (node, key), (other, other_key) = dice.choice(everywhere), dice.choice(everywhere)
        alike = [each[at] for each, at in everywhere if type(each[at]) is type(node[key])]
        value = copy.deepcopy(dice.choice([value, other[other_key], dice.choice(alike), dice.choice(alike)]))
        action = dice.choice(["replace"] * 3 + ["remove", "add"])
        if action == "replace":
            node[key] = value
        elif action == "remove":
            del node[key]
        elif isinstance(node, list):
            node.insert(key, value)
        else:
            node[str(value)[:20]] = node.pop(key)


def only_checkpoint_errors(call, *args, **options):
    try:
        call(*args, **options)
    except CheckpointError as error:
        assert str(error).replace("\n", "").isprintable()


def small_state():
    state = build(model=lambda: torch.nn.Linear(3, 2))
    state["model"](torch.ones(3)).sum().backward()
    state["optimizer"].step()
    state["progress"] |= {"seen": {(1, "a"): np.arange(3)}, "empty": torch.zeros(0, 2)}
    return state


@pytest.fixture
def forgery(root):
    with distckpt.CheckpointManager(root, small_state()) as manager:
        manager.save(1)
    return Forgery(root / "step-00000001")


@pytest.mark.parametrize("document", ["manifest", "index", "part"])
def test_reading_and_loading_a_checkpoint_with_a_mutated_document(root, forgery, document):
    @fuzz
    @given(edits)
    def check(changes):
        forgery.reset()
        if document != "manifest":
            mutate(getattr(forgery, document), changes)
        forgery.list_documents()
        if document == "manifest":
            mutate(forgery.manifest, changes)
        forgery.write_manifest()
        only_checkpoint_errors(distckpt.list_checkpoints, root)
        only_checkpoint_errors(distckpt.read, root)
        only_checkpoint_errors(distckpt.load, root, small_state(), strict=False)

    check()


def test_the_parsers_on_spliced_bytes(forgery):
    marker = {"host": "a", "pid": 1, "sequence": 1, "timeout": 1.0, "updated": 1.0}
    parsers = [
        (forgery.manifest, lambda data: read_manifest(sealed(data), "url")),
        (forgery.index, lambda data: parse(data, Index, "url")),
        (forgery.part, lambda data: parse(data, Part, "url")),
        (marker, lambda data: parse(data, Marker, "url")),
    ]
    tokens = st.sampled_from([b"\\ud800", b"\xff", b"9" * 5000, b"e999", b"[" * 5000, b"NaN", b"-", b'"'])

    @fuzz
    @given(st.randoms(use_true_random=True), st.integers(0, 4), tokens | st.binary(max_size=4))
    def check(dice, dropped, inserted):
        for document, parser in parsers * 10:
            data = as_bytes(document)
            at = dice.randrange(len(data))
            with suppress(CheckpointError):
                parser(data[:at] + inserted + data[at + dropped :])

    check()


def test_no_header_changes_what_is_read(root):
    """Our reader checks a header and takes nothing from it."""
    fill(root, [1])
    forgery, expected = Forgery(root / "step-00000001"), distckpt.read(root)["model"]

    @fuzz
    @given(st.binary(max_size=64))
    def check(header):
        forgery.replace_header(header)
        forgery.write()
        assert_same(distckpt.read(root, only=["model"])["model"], expected)

    check()


@fuzz
@given(st.randoms(use_true_random=True), st.integers(0, 3))
def test_pieces_fit_exactly_when_each_element_is_covered_once(dice, dimensions):
    shape = tuple(dice.randint(1, 3) for _ in range(dimensions))
    cuts = [sorted({0, size, dice.randint(0, size)}) for size in shape]
    spans = [list(each) for each in itertools.product(*map(itertools.pairwise, cuts))]
    for _ in range(dice.randint(0, 2) * bool(dimensions)):
        dice.choice(spans)[dice.randrange(dimensions)] = (
            (start := dice.randint(0, 2)),
            start + dice.randint(1, 2),
        )
    spans += spans[: dice.random() < 0.1]
    covered = sorted(cell for box in spans for cell in itertools.product(*itertools.starmap(range, box)))
    boxes = [Box(tuple(a for a, _ in box), tuple(b - a for a, b in box), 0) for box in spans]
    assert tiles(shape, boxes) == (covered == list(itertools.product(*map(range, shape))))
