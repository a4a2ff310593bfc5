"""Seeded states with long containers, and a description of one that shows types, bits and what is shared."""

import collections
import dataclasses
import enum
import random
from types import SimpleNamespace

import numpy as np
import torch

Step = collections.namedtuple("Step", "seen action next")


class Action(enum.Enum):
    LEFT = 1
    RIGHT = "right"


@dataclasses.dataclass
class Plain:
    seen: object
    action: object
    next: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slim:
    seen: object
    action: object
    next: object


CLASSES = [Step, Action, Plain, Slim]

LEAVES = [
    lambda r: r.randrange(-200, 200),
    lambda r: r.choice([2**63 - 1, -(2**63), 128, -129]),
    lambda r: r.choice([2**64, 1]),
    lambda r: r.choice([r.random(), float("inf"), float("nan"), -0.0]),
    lambda r: r.choice([None, True, 1, 1.0, "a", "é\ud800", b"b", 1j, (), (1, (2.0,))]),
    lambda r: r.choice([np.float32, np.float16, np.float64, np.complex64])(r.random()),
    lambda r: r.choice([np.uint64, np.int8, np.bool_, np.longlong, np.str_])(r.randrange(2)),
    lambda r: r.choice(list(Action)),
]
BUFFERS = [
    lambda r: np.full(4, r.random(), "f4"),
    lambda r: np.full(
        r.choice([(), (0,), (1, 2), (3,), (2, 0)]), r.randrange(9), r.choice(["i8", "?", "c16"])
    ),
    lambda r: np.array(r.random()),
    lambda r: (np.arange(12.0).reshape(3, 4) + r.random()).T[::-1, ::2],
    lambda r: np.full(2, r.randrange(9), r.choice([">i4", "U2", "O", "u2"])),
    lambda r: torch.full((1, 3), r.random()),
    lambda r: torch.full(r.choice([(), (0,), (2,), (5000,)]), r.random(), dtype=r.choice(_DTYPES)),
    lambda r: (torch.arange(6.0).view(2, 3) + r.random()).T,
    lambda r: r.choice([torch.Tensor.conj, torch.Tensor.clone])(torch.tensor([1j * r.random()])),
]
_DTYPES = [torch.bfloat16, torch.float64, torch.bool]
OBSERVATIONS = [
    *BUFFERS,
    lambda r: [r.random() for _ in range(r.randrange(8))],
    lambda r: {"image": BUFFERS[0](r), "speed": r.random()},
    lambda r: {key: BUFFERS[5](r) for key in r.sample([1, "a", (2, None), Action.LEFT], 2)},
    lambda r: collections.deque([BUFFERS[0](r)], r.choice([None, 3])),
    lambda r: r.choice([collections.OrderedDict, collections.Counter])(a=r.randrange(9)),
    lambda r: collections.defaultdict(r.choice([list, None]), a=[1]),
    lambda r: SimpleNamespace(it=BUFFERS[0](r), tags={r.randrange(9)}),
    lambda r: Plain(BUFFERS[0](r), 1, None),
]
ROWS = [
    lambda *parts: parts,
    lambda *parts: list(parts),
    lambda *parts: dict(zip(Step._fields, parts, strict=True)),
    Step,
    Plain,
    Slim,
]
CONTAINERS = [
    list,
    tuple,
    lambda rows: collections.deque(rows, 1000),
    lambda rows: dict(enumerate(rows)),
    lambda rows: collections.OrderedDict((f"row {at}", row) for at, row in enumerate(rows)),
    lambda rows: collections.defaultdict(list, {(at, Action.LEFT): row for at, row in enumerate(rows)}),
    lambda rows: [rows[at::17] for at in range(17)],
]


def state_of(form, content, length):
    """The seed `form` decides the kinds of object, and `content` their values and which of them are one."""
    shape, r = random.Random(form), random.Random(content)
    kinds = shape.sample(OBSERVATIONS, shape.choice([1, 1, 3]))
    leaf, rows = shape.choice(LEAVES), shape.sample(ROWS, shape.choice([1, 1, 2]))
    container, sharing = shape.choice(CONTAINERS), r.choice([0, 0.5, 1])
    seen = [r.choice(kinds)(r) for _ in range(length + 1)]
    if shape.random() < 0.3:  # windows on one series
        series = shape.choice([np.arange, torch.arange])(length + 3.0) * r.random()
        seen = [
            series[at : at + 2] if r.random() < sharing else series[at : at + 2] + 0
            for at in range(length + 1)
        ]
    later = [each if r.random() < sharing else r.choice(kinds)(r) for each in seen[1:]]
    steps = [r.choice(rows)(seen[at], leaf(r), later[at]) for at in range(length)]
    state = {"agent": {"steps": container(steps)}, "other": {}}
    extras = {"now": seen[-1], "best": steps[:1], "seen": seen, "sorted": steps[::-1]}
    for name in shape.sample(list(extras), shape.randrange(3)):
        state[shape.choice(list(state))][name] = extras[name]
    is_item = isinstance(state["agent"]["steps"], dict) and shape.random() < 0.5
    return state | {"rows": state["agent"].pop("steps") if is_item else {}}


def parts_of(value):
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | collections.deque):
        return list(enumerate(value))
    if isinstance(value, Plain | Slim | SimpleNamespace):
        return [(name, getattr(value, name)) for name in getattr(value, "__slots__", None) or vars(value)]
    return []


def is_mutable(value):
    kinds = dict | list | set | collections.deque | Plain | SimpleNamespace | np.ndarray | torch.Tensor
    return isinstance(value, kinds)


def walk(value, path=()):
    yield path, value
    for key, each in parts_of(value):
        yield from walk(each, (*path, key))


def described(state, names=None):
    """A line for each path. With `names`, by `id`, it tells which object that is; new ones are added."""
    lines = []
    for path, value in walk(state):
        if isinstance(value, torch.Tensor):
            content = value.dtype, value.shape, value.stride(), value.flatten()[-9:].tolist()
        elif isinstance(value, np.ndarray):
            content = value.dtype, value.shape, value.tolist()
        elif parts_of(value):
            content = getattr(value, "maxlen", None), getattr(value, "default_factory", None)
        else:
            content = value
        name = names.setdefault(id(value), path) if names is not None and is_mutable(value) else None
        lines.append(repr((path, type(value), content, name)))
    return lines
