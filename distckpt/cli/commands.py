"""The subcommands' arguments and help. Every name here is permanent."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from itertools import takewhile
from typing import NoReturn

from distckpt.cli.terminal import UsageError

_WHICH = "N|latest|best"
_ROOT = "A run's directory or URL."
_PATH = "A checkpoint, or a root."
_RULES = ("keep_last", "keep_best", "keep_every", "metric", "mode", "slim_to")


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse(arguments: list[str], given: Namespace) -> None:
    """Fill `given`. Even after a `UsageError`, it names the command if there was one."""
    for argument in takewhile("--".__ne__, arguments):
        if argument.startswith("--") and argument.partition("=")[2] == "--":  # argparse would drop the value
            raise UsageError(f"{argument.partition('=')[0]} cannot be '--'.")
    _parser().parse_args(arguments, given)
    if given.command is None:  # left to argparse, this would hide a mistyped option
        raise UsageError("a command is needed.")


def _parser() -> ArgumentParser:
    top = _Parser(
        prog="distckpt",
        description="List, check, compare, pin, prune, export and import checkpoints, at paths or URLs.",
        epilog="Exit status: 0 done, 1 a bad checkpoint, 2 bad usage, 3 another failure, as of the storage.",
        allow_abbrev=False,
    )
    commands = top.add_subparsers(title="commands", dest="command", metavar="COMMAND")

    def command(name: str, summary: str, more: str = "", **arguments: str) -> ArgumentParser:
        each = commands.add_parser(name, help=summary, description=f"{summary} {more}", allow_abbrev=False)
        for argument, text in arguments.items():
            each.add_argument(argument, metavar=argument.upper(), help=text)
        _flag(each, "--json", "Print one JSON object, for scripts.")
        return each

    command("ls", "List a root's checkpoints, and what else is named like one.", root=_ROOT)

    inspect = command("inspect", "Show a checkpoint's items, tensors and plain values.", path=_PATH)
    _step(inspect)
    _items(inspect)

    verify = command(
        "verify",
        "Check every byte, and name what is damaged.",
        path="A checkpoint, a root, or another tool's checkpoint.",
    )
    _step(verify, "One checkpoint of a root, not all.")
    _allow_pickle(verify)

    diff = command(
        "diff",
        "Show which tensors and values differ, and by how much.",
        a=_PATH,
        b="Another, or the same root.",
    )
    diff.add_argument(
        "--step", action="append", metavar=_WHICH, help="Once for both roots, or twice: for A, then for B."
    )
    _items(diff)

    prune = command(
        "prune",
        "Remove old checkpoints, and leftover directories.",
        "The rules are those that the newest checkpoint was saved with. Each option replaces one of them, "
        "and 0 turns it off. Superseded and damaged directories go too. It is safe beside a running job.",
        root=_ROOT,
    )
    _number(prune, "--keep-last", "Keep the last N.")
    _number(prune, "--keep-best", "Keep the best N.")
    _number(prune, "--keep-every", "Keep steps that are multiples of N.")
    prune.add_argument("--metric", metavar="NAME", help="The metric that ranks them.")
    prune.add_argument("--mode", choices=["min", "max"], help="Whether its lowest or its highest is best.")
    prune.add_argument(
        "--slim-to",
        action="append",
        metavar="ITEM",
        help="All that the best and milestones keep; may be repeated.",
    )
    _flag(prune, "--dry-run", "Show what would go, and remove nothing.")

    _step(command("path", "Print a checkpoint's directory, for shell scripts.", path=_PATH))

    required = "Which checkpoint; needed for a root."
    _step(command("pin", "Keep a checkpoint, whatever retention says.", path=_PATH), required)
    _step(command("unpin", "Leave a checkpoint to retention again.", path=_PATH), required)

    add_metrics = command("add-metrics", "Give a checkpoint metrics after its save.", path=_PATH)
    add_metrics.add_argument("metrics", nargs="+", metavar="NAME=VALUE", help="Such as val_loss=2.31.")
    _step(add_metrics, required)

    watch = command("watch", "Print each checkpoint of a run as it comes, oldest first.", root=_ROOT)
    watch.add_argument("--metric", metavar="NAME", help="Only those that lack this metric.")
    _number(watch, "--timeout", "End once none has come for N seconds.")
    watch.add_argument(
        "--run",
        metavar="COMMAND",
        help="Run this with each path as its last argument. No job prunes that one meanwhile.",
    )

    export = command(
        "export",
        "Write the model as safetensors, .pt, .ckpt, Hugging Face or DCP.",
        path=_PATH,
        out="NAME.safetensors, NAME.pt, NAME.ckpt, or a folder.",
    )
    _step(export)
    _number(export, "--average", "The mean of the last N checkpoints, or with --step best of the best N.")
    _items(export, "The item, if not the model. For dcp, it may be repeated.")
    export.add_argument(
        "--format",
        choices=["safetensors", "pt", "ckpt", "hf", "dcp"],
        help="By default it follows from OUT, and a folder is hf (Hugging Face).",
    )
    export.add_argument(
        "--dtype", metavar="TYPE", help="Cast floating weights to float32, bfloat16 or float16."
    )
    _flag(export, "--force", "Replace existing output.")
    _allow_pickle(export)

    import_ = command(
        "import",
        "Bring another tool's checkpoint into a root.",
        source="A torch.save or safetensors file, or a DCP, accelerate or Trainer folder.",
        root=_ROOT,
    )
    _number(import_, "--step", "Its step; by default the one that it records.")
    _allow_pickle(import_)
    return top


def run(given: Namespace) -> int:
    """Each command's module is imported only here, so that `ls` starts at once."""
    match given.command:
        case "ls":
            from distckpt.cli import listing

            return listing.run(given.root, given.json)
        case "inspect":
            from distckpt.cli import inspecting

            return inspecting.run(given.path, given.step, given.item, given.json)
        case "verify":
            from distckpt.cli import verifying

            return verifying.run(given.path, given.step, given.allow_pickle, given.json)
        case "diff":
            from distckpt.cli import diffing

            return diffing.run(given.a, given.b, given.step or [], given.item, given.json)
        case "prune":
            from distckpt.cli import pruning

            rules = {name: getattr(given, name) for name in _RULES}
            return pruning.run(given.root, rules, given.dry_run, given.json)
        case "path" | "pin" | "unpin" | "add-metrics" | "watch":
            from distckpt.cli import evaluating

            if given.command == "path":
                return evaluating.path(given.path, given.step, given.json)
            if given.command == "watch":
                return evaluating.watch(given.root, given.metric, given.timeout, given.run, given.json)
            pairs = getattr(given, "metrics", [])
            return evaluating.amend(given.command, given.path, given.step, pairs, given.json)
    from distckpt.cli import converting

    if given.command == "import":
        return converting.import_(given.source, given.root, given.step, given.allow_pickle, given.json)
    choices = given.step, given.average, given.item, given.format, given.dtype, given.force
    return converting.export(given.path, given.out, *choices, given.allow_pickle, given.json)


def _flag(command: ArgumentParser, name: str, text: str) -> None:
    command.add_argument(name, action="store_true", help=text)


def _number(command: ArgumentParser, name: str, text: str) -> None:
    def whole(given: str) -> int:
        if not (given.isdecimal() and len(given) < 20 and int(given) < 2**63):
            raise ArgumentTypeError(f"{given!r} is not a whole number from 0 to 2**63 - 1.")
        return int(given)

    command.add_argument(name, type=whole, metavar="N", help=text)


def _step(command: ArgumentParser, text: str = "Which checkpoint of a root; latest by default.") -> None:
    command.add_argument("--step", metavar=_WHICH, help=text)


def _items(command: ArgumentParser, text: str = "Only this item; may be repeated.") -> None:
    command.add_argument("--item", action="append", default=[], metavar="NAME", help=text)


def _allow_pickle(command: ArgumentParser) -> None:
    _flag(command, "--allow-pickle", "Load pickles, which can run any code. Only for files that you trust.")
