"""`ls`, `inspect` and `export` on the `checkpoint-N` folders of a Trainer's output directory."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec

from distckpt.checkpoint import describe_size
from distckpt.cli import arguments, terminal
from distckpt.cli.facts import Facts, headings
from distckpt.cli.terminal import Styled
from distckpt.convert.foreign import seal
from distckpt.convert.foreign.folders import TRAINER_FOLDER, layout_of, read_trainer_state
from distckpt.convert.foreign.seal import Folder, State
from distckpt.errors import CheckpointNotFoundError, CheckpointPathError, CorruptCheckpointError
from distckpt.format.foreign.source import Source
from distckpt.format.reporting import Meter
from distckpt.process.places import open_directory, real_path
from distckpt.run.retention import Retention
from distckpt.storage import Storage

_STATUSES = {
    State.SEALED: "ok",
    State.UNSEALED: "unsealed",
    State.UNFINISHED: "incomplete",
    State.DELETED: "incomplete",
    State.SUPERSEDED: "superseded",
}
_TIMINGS = ("_runtime", "_per_second", "_time")


def ls(storage: Storage, as_json: bool) -> None:
    folders = _folders(storage)
    good = [each for each in folders if _status(each) in ("ok", "unsealed") and each.source.name]
    marked = {"best": _best(good), "latest": good[-1] if good else None}
    if as_json:
        rows = [
            _facts(each).as_json()
            | {"status": _status(each), "detail": _detail(each)}
            | {mark: each is marked[mark] for mark in ("latest", "best")}
            for each in folders
        ]
        terminal.as_json({"root": storage.url(), "checkpoints": rows})
        return
    metrics = _scores(folders)[:4]
    table = [
        _facts(each).row(metrics, _status(each), [mark for mark in marked if marked[mark] is each])
        for each in folders
    ]
    terminal.table(headings(metrics), table)
    for detail in filter(None, map(_detail, folders)):
        terminal.say(detail)


def inspect(storage: Storage, step: str | None, wanted: Sequence[str], as_json: bool) -> None:
    folder = choose(storage, step)
    sizes, parts = folder.source.sizes, layout_of(folder.source.sizes).parts
    items = [{"name": name, "file": parts[name]} for name in arguments.chosen_items(wanted, parts)]
    if as_json:
        files = [{"path": path, "size_bytes": sizes[path]} for path in sorted(sizes)]
        terminal.as_json(_facts(folder).as_json() | {"items": items, "files": files})
        return
    terminal.say(Styled(folder.source.url(), "bold"))
    terminal.say(
        f"step {folder.step}, {describe_size(sum(sizes.values()))}, the Trainer's, {folder.state.value}"
    )
    if folder.metrics:
        terminal.say(arguments.describe_metrics(folder.metrics))
    terminal.say()
    holds = {each["file"]: each["name"] for each in items}
    rows = [
        [path, describe_size(sizes[path]), holds.get(path) or holds.get(path.partition("/")[0] + "/", "")]
        for path in sorted(sizes)
    ]
    terminal.table(["FILE", ">SIZE", "ITEM"], [row for row in rows if row[2] or not wanted])


@contextmanager
def imported(folder: Folder, out: str, items: Sequence[str] | None, allow_pickle: bool) -> Iterator[Storage]:
    """A temporary root with the folder's `items`, verified. With none it has the weights, with None all."""
    from distckpt.convert.foreign.importing import import_checkpoint

    url, parts = folder.source.url(), layout_of(folder.source.sizes).parts
    if f"{real_path(out)}/".startswith(f"{real_path(url)}/"):
        raise CheckpointPathError(f"{out} is in the checkpoint's own folder. Export to another place.")
    only = arguments.chosen_items(items, parts) if items else None
    if only is None and items is not None:
        only = [name for name in parts if name.startswith(("model", "adapter"))]
    with tempfile.TemporaryDirectory(prefix="distckpt-") as root:
        with terminal.progress("Reading") as progress:
            import_checkpoint(url, root, allow_pickle=allow_pickle, progress=progress, only=only)
        yield open_directory(root)


def choose(storage: Storage, step: str | None) -> Folder:
    """What `--step` means, with no fallback past a damaged folder."""
    folders, which = _folders(storage), arguments.which(storage, step)
    live = [each for each in folders if each.state in (State.SEALED, State.UNSEALED)]
    if not folders[0].source.name:
        if step is not None:
            raise CheckpointPathError(f"{storage.url()} is one checkpoint. Leave --step out.")
        folder: Folder | None = folders[0]
    elif which == "best":
        if (folder := _best(live)) is None:
            raise CheckpointNotFoundError(
                f"nothing in {storage.url()} says which checkpoint is best. Give a step, or give "
                "CheckpointCallback a metric."
            )
    else:
        folder = next((each for each in reversed(live) if which in ("latest", each.step)), None)
    if folder is None:
        steps = ", ".join(str(each.step) for each in live) or "none"
        raise CheckpointNotFoundError(f"{storage.url()} has no such checkpoint. Its steps are: {steps}.")
    if _status(folder) in ("damaged", "incomplete"):
        raise CorruptCheckpointError(_detail(folder) or f"{folder.source.url()} is not complete.")
    return folder


def _folders(storage: Storage) -> list[Folder]:
    meter = Meter(None)
    if seal.SEAL not in storage.listing().files:
        return seal.survey(storage, meter)
    folder = seal.examine(Source.of_directory(storage, "", meter), 0)
    folder.step = folder.seal.step if folder.seal else 0
    return [folder]


def _best(folders: list[Folder]) -> Folder | None:
    """By the callback's metric, or else the Trainer's own choice, or else a loss that has no rival."""
    if not folders:
        return None
    newest = next((each.seal for each in reversed(folders) if each.seal), None)
    if newest and newest.metric:
        return next(iter(Retention(metric=newest.metric, mode=newest.mode).ranked(folders)), None)
    with suppress(KeyError, ValueError, msgspec.MsgspecError):
        path = read_trainer_state(folders[-1].source).best_model_checkpoint
        if path and (named := TRAINER_FOLDER.fullmatch(os.path.basename(path))):
            return next((each for each in folders if each.step == int(named[1])), None)
    if _scores(folders) == ["eval_loss"]:
        return next(iter(Retention(metric="eval_loss").ranked(folders)), None)
    return None


def _scores(folders: list[Folder]) -> list[str]:
    names = dict.fromkeys(name for each in folders for name in each.metrics if not name.endswith(_TIMINGS))
    ranking = {each.seal.metric for each in folders if each.seal}
    return sorted(names, key=lambda name: name not in ranking)


def _status(folder: Folder) -> str:
    return "damaged" if folder.damage.problems else _STATUSES[folder.state]


def _detail(folder: Folder) -> str | None:
    return next(map(str, folder.damage.problems), None)


def _facts(folder: Folder) -> Facts:
    created, world_size = (folder.seal.created, folder.seal.world_size) if folder.seal else (None, None)
    size = sum(folder.source.sizes.values())
    return Facts(folder.source.url(), folder.step, created, "trainer", world_size, size, folder.metrics)
