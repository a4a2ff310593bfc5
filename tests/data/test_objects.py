"""Dataclasses, enums, configs and generators, with no pickle."""

import collections
import copy
import dataclasses
import enum
import functools
import json
import logging
import random
import typing
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch.serialization import safe_globals

import distckpt
from distckpt import CheckpointManager, CorruptCheckpointError, StateMismatchError, UnsupportedValueError
from distckpt.cli import main
from distckpt.format.values.decoder import decode
from tests.state.harness import load, on, save


class Phase(enum.Enum):
    WARMUP = "warm"
    DECAY = ("any", "value")


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(typing.NamedTuple):
    x: int
    y: list


class Name(str):
    def __new__(cls, first, last):
        return super().__new__(cls, f"{first} {last}")

    def __getnewargs__(self):
        return tuple(self.split())

    def __str__(self):
        return "hidden"


class Count(int):
    pass


class Rate(float):
    __slots__ = ("unit",)


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    number: int


@dataclasses.dataclass
class Progress:
    step: int = 0
    phase: Phase = Phase.WARMUP
    best: "dict[Key, Point] | None" = None
    losses: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.step += 1


def version(checkpoint):
    return json.loads(Path(checkpoint.path, "manifest.json").read_text())["format_version"]


def samples(number):
    rate = Rate(number / 8)
    rate.unit = f"per {number}"
    return {
        "dataclass": Progress(number, Phase.DECAY, {Key(number): Point(1, [2])}, [0.5] * number),
        "frozen": Key(number),
        "enum": list(Phase)[number % 2],
        "flag": Access(number % 4),
        "named tuple": Point(number, [number]),
        "str": Name("a", number),
        "int": Count(2**70 + number),
        "float": rate,
        "version": type(torch.__version__)(f"2.{number}"),
    }


def described(values):
    return {name: (type(each), repr(each), getattr(each, "unit", None)) for name, each in values.items()}


def test_objects_return_as_the_fresh_ones_types_inside_values_and_as_items(tmp_path, caplog):
    state = {"inside": {"deep": [samples(3)]}, **samples(3)}
    fresh = {"inside": {"deep": [samples(0)]}, **samples(0)}
    progress, frozen = fresh["dataclass"], fresh["frozen"]
    assert version(save(tmp_path, state)) == 2
    with caplog.at_level(logging.WARNING, "distckpt"):
        load(tmp_path, fresh)
    assert described(fresh.pop("inside")["deep"][0]) == described(fresh) == described(samples(3))
    assert fresh["dataclass"] is progress and fresh["frozen"] is frozen
    assert "state['enum']" in caplog.text and "state['frozen']" not in caplog.text


def test_an_item_that_cannot_change_and_has_not_stays_without_a_word(tmp_path, caplog):
    save(tmp_path, samples(3))
    before = dict(fresh := samples(3))
    with caplog.at_level(logging.WARNING, "distckpt"):
        load(tmp_path, fresh)
    assert all(fresh[name] is before[name] for name in before) and not caplog.text


def test_read_and_the_command_line_need_no_class(tmp_path, capsys):
    save(tmp_path / "run", {"all": samples(3)})
    assert distckpt.read(tmp_path / "run")["all"] == {
        "dataclass": {"step": 4, "phase": "DECAY", "best": {(3,): (1, [2])}, "losses": [0.5] * 3},
        "frozen": {"number": 3},
        "enum": "DECAY",
        "flag": 3,
        "named tuple": (3, [3]),
        "str": "a 3",
        "int": 2**70 + 3,
        "float": 0.375,
        "version": "2.3",
    }
    assert main(["inspect", str(tmp_path / "run"), "--item", "all"]) == 0
    assert "dataclass.step" in capsys.readouterr().out
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "all.pt")]) == 0
    with safe_globals([type(torch.__version__)]):
        assert torch.load(tmp_path / "all.pt") == distckpt.read(tmp_path / "run")["all"]


def test_annotations_name_the_classes_that_a_fresh_object_does_not_hold_yet(tmp_path):
    class Tracker:
        latest: typing.Optional["Progress"] = None

        def state_dict(self):
            return {"latest": self.latest}

        def load_state_dict(self, state):
            self.latest = state["latest"]

    saved, tracker = samples(3)["dataclass"], Tracker()
    tracker.latest = saved
    save(tmp_path, {"progress": saved, "tracker": tracker})
    load(tmp_path, fresh := {"progress": Progress(), "tracker": Tracker()})
    assert fresh["progress"] == fresh["tracker"].latest == saved


def test_any_other_class_has_to_be_registered_and_may_have_been_renamed(tmp_path):
    save(tmp_path, {"notes": {"n": 1, "key": Key(3)}})
    fresh, renamed = {"n": 0}, dataclasses.make_dataclass("Renamed", ["number"])
    with pytest.raises(
        UnsupportedValueError, match=rf"add_safe_globals\(\[Key\]\).*NewClass, '{__name__}.Key'"
    ):
        load(tmp_path, {"notes": fresh})
    assert fresh == {"n": 0}
    with safe_globals([Key]):
        load(tmp_path, {"notes": fresh})
        assert fresh["key"] == distckpt.read(tmp_path)["notes"]["key"] == Key(3)
    with safe_globals([(renamed, f"{__name__}.Key")]):
        load(tmp_path, {"notes": (fresh := {})})
    assert fresh["key"] == renamed(3)


def test_a_class_that_has_moved_or_gained_a_field_loads_and_one_that_has_lost_a_member_does_not(tmp_path):
    save(
        tmp_path,
        {"config": dataclasses.make_dataclass("Config", ["lr"])(0.1), "notes": {"phase": Phase.DECAY}},
    )
    config = dataclasses.make_dataclass("Config", ["lr", ("decay", float, 0.0)])(0.5, 0.3)
    type(config).__module__ = "elsewhere"
    with pytest.raises(StateMismatchError, match=r"(?s)missing.*config/Config\.decay.*strict=False"):
        load(tmp_path, {"config": config}, only=["config"])
    load(tmp_path, {"config": config}, only=["config"], strict=False)
    assert (config.lr, config.decay) == (0.1, 0.3)
    with pytest.raises(StateMismatchError, match=r"no member 'DECAY'.*distckpt\.read"):
        load(tmp_path, {"config": config, "notes": {"phase": enum.Enum("Phase", "WARMUP").WARMUP}})
    assert distckpt.read(tmp_path)["notes"] == {"phase": "DECAY"}
    with safe_globals([Phase]), pytest.raises(StateMismatchError, match="saved a dict, expected a Config"):
        load(tmp_path, {"notes": config}, only=["notes"])


def test_allow_pickle_still_pickles_what_it_can_and_stays_version_1(tmp_path):
    assert version(save(tmp_path / "a", {"notes": samples(3)}, allow_pickle=True)) == 1
    load(tmp_path / "a", {"notes": (fresh := {})}, allow_pickle=True)
    assert described(fresh) == described(samples(3))
    local = collections.namedtuple("Local", "x")
    save(tmp_path / "b", {"notes": {"local": local(1)}, "item": Progress(4)}, allow_pickle=True)
    load(tmp_path / "b", fresh := {"notes": {"local": local(0)}, "item": Progress()})
    assert fresh == {"notes": {"local": local(1)}, "item": Progress(4)}


def test_a_class_may_come_from_another_item(tmp_path):
    save(tmp_path, {"best": {"key": Key(3)}, "now": {"key": Key(4)}})
    load(tmp_path, fresh := {"best": {}, "now": {"key": Key(0)}})
    assert fresh == {"best": {"key": Key(3)}, "now": {"key": Key(4)}}


def test_an_item_that_only_pickle_could_save_is_not_just_told_to_move_into_a_dict(tmp_path):
    with pytest.raises(UnsupportedValueError, match="pass allow_pickle=True, and keep it in a dict"):
        CheckpointManager(tmp_path, {"epochs": range(3)})
    save(tmp_path, {"progress": {"epochs": range(3)}}, allow_pickle=True)
    assert distckpt.read(tmp_path, allow_pickle=True)["progress"] == {"epochs": range(3)}


def test_an_item_that_has_to_be_replaced_needs_a_state_that_can_change(tmp_path):
    state = {"phase": distckpt.PerRank(Phase.WARMUP)}
    with pytest.raises(UnsupportedValueError, match="Make the state a dict"):
        CheckpointManager(tmp_path, MappingProxyType(state))
    save(tmp_path, {"phase": Phase.DECAY})
    load(tmp_path, state)
    assert state == {"phase": distckpt.PerRank(Phase.DECAY)}


def test_the_remedies_for_what_is_still_refused_work(tmp_path):
    hybrid = dataclasses.make_dataclass("Hybrid", ["x"], bases=(dict,))(1)
    model = torch.nn.Linear(1, 1)
    for odd, remedy in [(range(3), "allow_pickle"), (hybrid, "a dataclass"), (model, "a name of its own")]:
        with pytest.raises(UnsupportedValueError, match=rf"'losses\.0'.*{remedy}"):
            save(tmp_path, {"progress": Progress(losses=[odd])})
    with pytest.raises(UnsupportedValueError, match="Keep it in a dict"):
        CheckpointManager(tmp_path, {"array": np.ones(1)})
    state = {"progress": Progress(losses=[range(3)]), "model": model, "notes": {"array": np.ones(1)}}
    save(tmp_path, state, allow_pickle=True)
    load(tmp_path, fresh := {"progress": Progress(), "model": model, "notes": {}}, allow_pickle=True)
    assert fresh == state


GENERATORS = {
    "python": (random.Random, lambda each: each.gauss(0, 1)),
    "legacy": (np.random.RandomState, lambda each: each.randn()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda each: torch.randn((), generator=each).item(),
    ),
    "bits": (np.random.PCG64, lambda each: each.random_raw()),
    "seeds": (np.random.SeedSequence, lambda each: each.spawn(1)[0].generate_state(1).tolist()),
    **{
        bits.__name__: (
            lambda seed, bits=bits: np.random.Generator(bits(seed)),
            lambda each: (each.integers(2**32, dtype=np.uint32), each.spawn(1)[0].random()),
        )
        for bits in (
            np.random.PCG64,
            np.random.PCG64DXSM,
            np.random.MT19937,
            np.random.Philox,
            np.random.SFC64,
        )
    },
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_goes_on_as_if_it_had_never_stopped(tmp_path, name):
    make, draw = GENERATORS[name]
    state = {"item": make(1), "notes": {"held": [make(1)], "new": make(1)}}
    saved = [state["item"], state["notes"]["held"][0], state["notes"]["new"]]
    for each in saved:
        draw(each)
    save(tmp_path, state)
    item, held = make(2), make(2)
    load(tmp_path, {"item": item, "notes": (notes := {"held": [held]})})
    expected = [draw(saved[0]) for _ in range(3)]
    for each in (item, held, notes["new"], distckpt.read(tmp_path)["notes"]["new"]):
        assert [draw(each) for _ in range(3)] == expected


def test_a_generator_with_another_algorithm_is_replaced_or_as_an_item_refused(tmp_path):
    save(tmp_path, {"item": np.random.default_rng(1), "notes": {"it": np.random.default_rng(1)}})
    fresh = {
        "item": np.random.Generator(np.random.SFC64()),
        "notes": {"it": np.random.Generator(np.random.SFC64())},
    }
    assert load(tmp_path, fresh, strict=False).mismatched == ("item",)
    assert fresh["notes"]["it"].random() == np.random.default_rng(1).random()


def test_a_generator_for_a_device_that_is_not_here_can_be_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("distckpt.format.values.generators.state_of", lambda _: ["hpu:99", b"state"])
    save(tmp_path, {"noise": {"it": torch.Generator()}, "notes": {"n": 1}})
    with pytest.raises(StateMismatchError, match=r"hpu:99.*only="):
        load(tmp_path, fresh := {"noise": {}, "notes": {}})
    load(tmp_path, fresh, only=["notes"])
    assert fresh["notes"] == {"n": 1} and distckpt.read(tmp_path)["noise"] == {"it": ["hpu:99", b"state"]}


def test_a_generic_dataclass_keeps_its_tensor_and_loses_what_it_had_cached(tmp_path):
    @dataclasses.dataclass
    class Sum(typing.Generic[typing.AnyStr]):
        terms: torch.Tensor

        @functools.cached_property
        def total(self):
            return self.terms.sum().item()

    save(tmp_path, {"sum": Sum[str](torch.ones(3))})
    fresh = Sum[str](terms := torch.zeros(3))
    assert fresh.total == 0
    load(tmp_path, {"sum": fresh})
    assert fresh.total == 3 and fresh.terms is terms


def mersenne(position):
    return {
        "dict": [["bit_generator", "MT19937"], ["state", {"dict": [["key", [0] * 624], ["pos", position]]}]]
    }


@pytest.mark.parametrize(
    "tree",
    [
        {"generator": ["numpy", [mersenne(-(10**6)), None]]},
        {"generator": ["system", None]},
        {"generator": ["torch", ["cpu", 10**12]]},
        {"object": ["call", "os.system", "true", None]},
        {"object": ["dataclass", "a.B", [1], None]},
    ],
)
def test_a_malformed_object_is_corrupt(tree):
    with pytest.raises(CorruptCheckpointError):
        decode(tree, None, allow_pickle=False)


def test_a_registered_class_is_built_only_as_what_it_is():
    with safe_globals([Path]), pytest.raises(UnsupportedValueError, match="add_safe_globals"):
        decode({"object": ["dataclass", "pathlib.Path", {"dict": []}, None]}, None, allow_pickle=False)


def test_pydantic_models_return_in_place_without_being_validated_again(tmp_path):
    pydantic = pytest.importorskip("pydantic")

    class Inner(pydantic.BaseModel, frozen=True):
        phase: Phase

    class Config(pydantic.BaseModel, extra="allow", validate_assignment=True):
        rate: typing.Annotated[float, pydantic.AfterValidator(lambda rate: rate * 2)] = 1.0
        inner: "list[Inner]" = pydantic.Field(default_factory=list)
        _calls: int = pydantic.PrivateAttr(0)

    saved, item, held = Config(rate=3, inner=[Inner(phase=Phase.WARMUP)], more=(1,)), Config(), Config(gone=1)
    saved._calls = 5
    save(tmp_path, {"item": saved, "notes": {"held": copy.deepcopy(saved), "new": [copy.deepcopy(saved)]}})
    load(tmp_path, {"item": item, "notes": (notes := {"held": held})})
    for each in (item, held, notes["new"][0]):
        assert each == saved and (each.rate, each._calls, each.model_fields_set) == (
            6,
            5,
            saved.model_fields_set,
        )
    assert distckpt.read(tmp_path)["item"] == {"rate": 6, "inner": [{"phase": "warm"}], "more": (1,)}


def test_omegaconf_returns_in_place_with_its_interpolations_unresolved(tmp_path):
    omegaconf = pytest.importorskip("omegaconf").OmegaConf
    text = {
        "least": "${optim.lr}",
        "optim": {"lr": 0.5, "steps": [1, {"n": 2}]},
        "todo": "???",
        "home": "${oc.env:HOME}",
    }
    save(tmp_path, {"item": omegaconf.create(text), "notes": {name: omegaconf.create(text) for name in "ab"}})
    item, held = (
        omegaconf.create({"least": 1, "optim": {"lr": 1, "steps": [0, 0, 0]}, "gone": 1}) for _ in "ab"
    )
    optim = item.optim
    omegaconf.set_readonly(item, True)
    omegaconf.set_struct(item, True)
    load(tmp_path, {"item": item, "notes": (notes := {"a": held})})
    for each in (item, held, notes["b"]):
        assert omegaconf.to_container(each) == text and each.least == 0.5
    assert item.optim is optim and omegaconf.is_readonly(item) and omegaconf.is_struct(item)
    assert distckpt.read(tmp_path)["item"] == text


def test_a_structured_config_keeps_its_types_and_takes_what_an_older_release_saved(tmp_path):
    omegaconf = pytest.importorskip("omegaconf").OmegaConf
    schema = dataclasses.make_dataclass("Schema", [("steps", int, 1), ("phase", Phase, Phase.WARMUP)])
    config = omegaconf.structured(schema)
    save(tmp_path / "new", {"config": omegaconf.structured(schema(5, Phase.DECAY))})
    load(tmp_path / "new", {"config": config})
    assert omegaconf.to_object(config) == schema(5, Phase.DECAY)
    save(tmp_path / "old", {"config": {"steps": 7}})
    load(tmp_path / "old", {"config": (flat := omegaconf.create({"steps": 1}))})
    assert flat == {"steps": 7}
    save(tmp_path / "wrong", {"config": omegaconf.create({"steps": "many", "phase": Phase.DECAY})})
    with pytest.raises(StateMismatchError, match="config"):
        load(tmp_path / "wrong", {"config": config})
    assert config.steps == 5


def test_training_arguments_return_without_their_process_or_their_token(tmp_path):
    arguments = pytest.importorskip("transformers.training_args").TrainingArguments

    def make(**options):
        return arguments(str(tmp_path / "out"), use_cpu=True, report_to=[], **options)

    def write():
        saved = make(learning_rate=0.25, lr_scheduler_type="cosine", hub_token="secret")
        saved.local_rank = torch.distributed.get_rank()
        save(tmp_path / "run", {"item": saved, "notes": {"held": saved}})

    def read():
        item, held = make(hub_token="mine"), make()
        load(tmp_path / "run", {"item": item, "notes": {"held": held}})
        for each in (item, held):
            assert (each.learning_rate, each.lr_scheduler_type.name, each.device.type) == (
                0.25,
                "COSINE",
                "cpu",
            )
        assert item.hub_token == "mine"

    on(2, write)
    on(0, read)
    assert "secret" not in repr(distckpt.read(tmp_path / "run"))
