"""The subcommands' arguments and help. Every name here is permanent."""

import enum
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich would double the time that --help takes
    context_settings={"help_option_names": ["-h", "--help"]},
    help="List, check, compare, prune, export and import checkpoints, at local paths or URLs.",
    epilog="Exit status: 0 done, 1 a bad checkpoint, 2 bad usage, 3 another failure, as of the storage.",
)


class Format(str, enum.Enum):
    safetensors = "safetensors"
    pt = "pt"
    hf = "hf"
    dcp = "dcp"


class Mode(str, enum.Enum):
    min = "min"
    max = "max"


_WHICH = "N|latest|best"
_MOST = 2**63 - 1

Root = Annotated[str, Argument(metavar="ROOT", help="A run's directory or URL.")]
Path = Annotated[str, Argument(metavar="PATH", help="A checkpoint, or a root.")]
Step = Annotated[str | None, Option(metavar=_WHICH, help="Which checkpoint of a root; latest by default.")]
Items = Annotated[list[str] | None, Option("--item", metavar="NAME", help="Only this item; may be repeated.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, for scripts.")]
AllowPickle = Annotated[
    bool,
    Option("--allow-pickle", help="Load pickles, which can run any code. Only for files that you trust."),
]


@app.command()
def ls(root: Root, as_json: Json = False) -> int:
    """List a root's checkpoints, and what else is named like one."""
    from distckpt.cli import listing

    return listing.run(root, as_json)


@app.command()
def inspect(path: Path, step: Step = None, items: Items = None, as_json: Json = False) -> int:
    """Show a checkpoint's items, tensors and plain values."""
    from distckpt.cli import inspecting

    return inspecting.run(path, step, items or [], as_json)


@app.command()
def verify(
    path: Annotated[
        str, Argument(metavar="PATH", help="A checkpoint, a root, or another tool's checkpoint.")
    ],
    step: Annotated[str | None, Option(metavar=_WHICH, help="One checkpoint of a root, not all.")] = None,
    allow_pickle: AllowPickle = False,
    as_json: Json = False,
) -> int:
    """Check every byte, and name what is damaged."""
    from distckpt.cli import verifying

    return verifying.run(path, step, allow_pickle, as_json)


@app.command()
def diff(
    first: Annotated[str, Argument(metavar="A", help="A checkpoint, or a root.")],
    second: Annotated[str, Argument(metavar="B", help="Another, or the same root.")],
    steps: Annotated[
        list[str] | None,
        Option("--step", metavar=_WHICH, help="Once for both roots, or twice: for A, then for B."),
    ] = None,
    items: Items = None,
    as_json: Json = False,
) -> int:
    """Show which tensors and values differ, and by how much."""
    from distckpt.cli import diffing

    return diffing.run(first, second, steps or [], items or [], as_json)


@app.command()
def prune(
    root: Root,
    keep_last: Annotated[int | None, Option(metavar="N", min=0, max=_MOST, help="Keep the last N.")] = None,
    keep_best: Annotated[int | None, Option(metavar="N", min=0, max=_MOST, help="Keep the best N.")] = None,
    keep_every: Annotated[
        int | None, Option(metavar="N", min=0, max=_MOST, help="Keep steps that are multiples of N.")
    ] = None,
    metric: Annotated[str | None, Option(metavar="NAME", help="The metric that ranks them.")] = None,
    mode: Annotated[Mode | None, Option(help="Whether its lowest or its highest is best.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would go, and remove nothing.")] = False,
    as_json: Json = False,
) -> int:
    """Remove old checkpoints, and leftover directories.

    The rules are those that the newest checkpoint was saved with. Each option replaces one of them, and 0
    turns it off. Superseded and damaged directories go too. It is safe beside a running job.
    """
    from distckpt.cli import pruning

    rules = {"keep_last": keep_last, "keep_best": keep_best, "keep_every": keep_every, "metric": metric}
    return pruning.run(root, rules | {"mode": mode.value if mode else None}, dry_run, as_json)


@app.command()
def export(
    path: Path,
    out: Annotated[str, Argument(metavar="OUT", help="NAME.safetensors, NAME.pt, or a folder.")],
    step: Step = None,
    items: Annotated[
        list[str] | None,
        Option("--item", metavar="NAME", help="The item, if not the model. For dcp, it may be repeated."),
    ] = None,
    format: Annotated[
        Format | None, Option(help="By default it follows from OUT, and a folder is hf (Hugging Face).")
    ] = None,
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="Cast floating weights to float32, bfloat16 or float16.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace existing output.")] = False,
    allow_pickle: AllowPickle = False,
    as_json: Json = False,
) -> int:
    """Write the model as safetensors, .pt, Hugging Face or DCP."""
    from distckpt.cli import converting

    kind = format.value if format else None
    return converting.export(path, out, step, items or [], kind, dtype, force, allow_pickle, as_json)


@app.command("import")
def import_(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE", help="A torch.save or safetensors file, or a DCP, accelerate or Trainer folder."
        ),
    ],
    root: Root,
    step: Annotated[
        int | None,
        Option(metavar="N", min=0, max=_MOST, help="Its step; by default the one that it records."),
    ] = None,
    allow_pickle: AllowPickle = False,
    as_json: Json = False,
) -> int:
    """Bring another tool's checkpoint into a root."""
    from distckpt.cli import converting

    return converting.import_(source, root, step, allow_pickle, as_json)
