import ast
from pathlib import Path

import distckpt

LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"integrations"},
    {"convert"},
    {"manager", "functions", "files"},
    {"opening", "pacing", "choosing"},
    {"background"},
    {"saving", "loading"},
    {"transfer", "history", "options", "metrics"},
    {"mirror"},
    {"catalog"},
    {"state"},
    {"format"},
    {"policy", "runtime", "storage"},
    {"errors", "checkpoint"},
]


def test_imports_point_down_the_layers():
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    package = Path(distckpt.__file__).parent
    upward = set()
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "distckpt":
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    if name != own and depth[name] <= depth[own]:
                        upward.add((str(path.relative_to(package)), name))
    assert upward == set()
