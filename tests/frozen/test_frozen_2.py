"""A checkpoint of format version 2 opens, whole, in every later release."""

from pathlib import Path

import pytest

import distckpt
from tests.frozen import contents_2 as contents
from tests.support.bits import bits
from tests.support.ranks import run_ranks

pytestmark = [
    pytest.mark.parametrize("frozen", ["full", "sharded"], indirect=True),
    pytest.mark.filterwarnings("ignore:.*(beta state|deprecated)"),
]


@pytest.fixture
def frozen(request):
    return Path(__file__).parent / "format-2" / request.param


def test_all_of_it_returns_to_its_own_rank(frozen):
    def rank_main(rank):
        expected, state = contents.state(rank, True), contents.state(rank, False)
        distckpt.load(frozen, state, only=list(state))
        assert contents.draws(state.pop("generators")) == contents.draws(expected.pop("generators"))
        assert bits(state) == bits(expected)
        assert list(map(type, state["progress"].scalars)) == [contents.Name, contents.Count, contents.Rate]
        assert state["shared"]["best"] is state["shared"]["last"]

    run_ranks(2, rank_main)


def test_its_configs_return(frozen):
    for library in ("omegaconf", "pydantic"):
        pytest.importorskip(library)
    distckpt.load(frozen, state := contents.configs(False), only=list(state))
    assert (state["omegaconf"].least, state["pydantic"].model_dump()) == (0.5, {"lr": 0.5, "more": [1]})


def test_one_process_reads_it_with_none_of_its_classes(frozen):
    saved = distckpt.read(frozen)
    assert saved["progress"] == {"phase": 2, "access": 3, "best": (1, [2]), "scalars": ("a", 2, 0.5)}
    assert (saved["omegaconf"], saved["pydantic"]) == (
        {"least": "${lr}", "lr": 0.5},
        {"lr": 0.5, "more": [1]},
    )
    assert saved["model"]["coo"].to_dense().tolist() == [2, 4]
    assert saved["subclasses"]["resharded"]["codes"][:, 0].tolist() == [0, 4, 1, 5]
    assert saved["subclasses"]["in shards"]["2:4,0:4"]["scales"].tolist() == [1, 2, 3, 4]
