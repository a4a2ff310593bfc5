"""The package's shape: its layers, and how much of it one save runs through."""

import ast
import graphlib
import sys
import threading
from collections import defaultdict
from pathlib import Path

import distckpt
from distckpt.comm.exchange import Leader
from tests.support.models import build, train
from tests.support.ranks import run_ranks

PACKAGE = Path(distckpt.__file__).parent
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"integrations"},
    {"convert"},
    {"api"},
    {"saving", "loading"},
    {"run"},
    {"state"},
    {"format"},
    {"comm"},
    {"process"},
    {"storage"},
    {"errors"},
    {"checkpoint"},
]


def imports():
    """Pairs of a module and one that it imports, anywhere and in either form, as paths in the package."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for top, *parts in (name.split(".") for name in names):
                if top == "distckpt":
                    yield path.relative_to(PACKAGE).with_suffix("").parts, module_of(parts)


def module_of(parts):
    for end in range(len(parts), -1, -1):
        for candidate in (parts[:end], [*parts[:end], "__init__"]):
            if candidate and PACKAGE.joinpath(*candidate).with_suffix(".py").is_file():
                return tuple(candidate)
    raise AssertionError(parts)


def test_imports_point_down_the_layers():
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    assert {
        (own, other) for own, other in imports() if own[0] != other[0] and depth[other[0]] <= depth[own[0]]
    } == set()


def test_no_folder_has_a_circle_among_its_files_and_folders():
    needs = defaultdict(set)
    for own, other in imports():
        fork = next((at for at, pair in enumerate(zip(own, other, strict=False)) if pair[0] != pair[1]), None)
        if fork is not None:
            needs[own[: fork + 1]].add(other[: fork + 1])
    assert list(graphlib.TopologicalSorter(needs).static_order())


def test_no_module_shares_its_name_with_a_public_function():
    assert {path.stem for path in PACKAGE.rglob("*")} & set(distckpt.__all__) == set()


def test_a_steady_sharded_save_runs_through_few_files_and_exchanges(tmp_path):
    def rank_main(rank):
        files, exchanges, counting = set(), [], False

        def note(frame, event, _):
            if counting and event == "call" and Path(frame.f_code.co_filename).is_relative_to(PACKAGE):
                files.add(frame.f_code.co_filename)
                exchanges.extend([1] * (frame.f_code is Leader.answer.__code__))

        state = build("fsdp2")
        threading.setprofile(note)  # helper threads last from one save to the next
        with distckpt.CheckpointManager(tmp_path, state, keep_last=1) as manager:
            train(state)
            manager.save(1)
            train(state)
            counting = True
            sys.setprofile(note)
            manager.save(2, {"loss": 1})
            sys.setprofile(None)
            counting = False
        # Another test may have imported one of these libraries, and this state uses neither.
        return sorted(file for file in files if Path(file).parent.name not in ("accelerate", "xla")), len(
            exchanges
        )

    files, exchanges = run_ranks(2, rank_main)[0]
    assert len(files) <= 35, files
    assert 0 < exchanges <= 6
