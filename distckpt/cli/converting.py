"""`distckpt export` and `distckpt import`."""

from collections.abc import Sequence
from dataclasses import asdict

from distckpt.checkpoint import describe_size
from distckpt.cli import arguments, terminal
from distckpt.cli.terminal import Status, UsageError
from distckpt.errors import CheckpointNotFoundError
from distckpt.format.reporting import counted
from distckpt.loading.selection import with_checkpoint
from distckpt.run.catalog import Entry
from distckpt.run.history import survey
from distckpt.run.retention import Retention
from distckpt.run.roots import is_checkpoint_directory
from distckpt.storage import Storage

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def export(
    path: str,
    out: str,
    step: str | None,
    average: int | None,
    items: Sequence[str],
    format: str | None,
    dtype: str | None,
    force: bool,
    allow_pickle: bool,
    as_json: bool,
) -> int:
    storage, dtype = arguments.source(path), _dtype_name(dtype)
    origin: dict[str, str] = {}
    if average == 0:
        raise UsageError("argument --average: at least one checkpoint is needed.")

    def write(entry: Entry) -> None:
        names = arguments.chosen_items(items, entry.open().index.items) if items else []
        others = _averaged_with(storage, entry, step, average) if average and average > 1 else []
        with terminal.progress("Exporting") as progress:
            from distckpt.convert.export.pipeline import export_checkpoint

            report = export_checkpoint(
                entry,
                out,
                averaged_with=others,
                items=names,
                format=format,
                dtype=dtype,
                force=force,
                allow_pickle=allow_pickle,
                progress=progress,
            )
        sources = arguments.in_order([entry, *others])
        if as_json:
            averaged = {"averaged": list(map(arguments.brief, sources))} if others else {}
            terminal.as_json({"source": arguments.brief(entry) | origin} | averaged | asdict(report))
            return
        files = counted(len(report.files), "file")
        steps = f"{'the mean of steps' if others else 'step'} {', '.join(str(each.step) for each in sources)}"
        terminal.say(
            f"Exported {', '.join(report.items)} of {steps} to {report.path} "
            f"({report.format}, {files}, {describe_size(report.size_bytes)})."
        )
        for note in report.notes:
            terminal.say(note)

    if not arguments.is_trainers(storage):
        with_checkpoint(storage, arguments.which(storage, step), write)
    elif average and average > 1:
        raise UsageError("argument --average: a Trainer's own folders must be imported into a root first.")
    else:
        from distckpt.cli import sealed

        folder = sealed.choose(storage, step)
        origin["path"] = folder.source.url()
        with sealed.imported(folder, out, items or (None if format == "dcp" else []), allow_pickle) as root:
            with_checkpoint(root, "latest", write)
    return Status.OK


def _averaged_with(storage: Storage, entry: Entry, step: str | None, count: int) -> list[Entry]:
    """The next best checkpoints, or those before it."""
    if is_checkpoint_directory(storage):
        raise UsageError(f"argument --average: {storage.url()} is one checkpoint. Give its root.")
    timeline, which = survey(storage), arguments.which(storage, step)
    if which == "best":
        newest = timeline.live[-1].manifest
        assert newest is not None
        candidates = Retention.of(newest).ranked(timeline.live)
    else:
        candidates = [each for each in reversed(timeline.live) if each.sequence <= entry.sequence]
    others = [each for each in candidates if each.step != entry.step][: count - 1]
    if len(others) < count - 1:
        kind = "with the metric" if which == "best" else f"up to step {entry.step}"
        raise CheckpointNotFoundError(
            f"{storage.url()} has {counted(len(others) + 1, 'checkpoint')} {kind}, and not {count}. "
            "Pass a smaller --average, and keep more checkpoints in the next run."
        )
    for each in timeline.damaged:
        terminal.complain("warning", f"step {each.step} is damaged, and was not considered: {each.problem}")
    return others


def import_(source: str, root: str, step: int | None, allow_pickle: bool, as_json: bool) -> int:
    with terminal.progress("Importing") as progress:
        from distckpt.convert.foreign.importing import import_checkpoint

        report = import_checkpoint(source, root, step=step, allow_pickle=allow_pickle, progress=progress)
    saved = report.checkpoint
    if as_json:
        terminal.as_json(
            {
                "kind": report.kind,
                "path": saved.path,
                "step": saved.step,
                "size_bytes": saved.size_bytes,
                "carried": [
                    {"item": each.item, "source": each.source, "detail": each.detail}
                    for each in report.carried
                ],
                "omitted": [{"source": each.source, "reason": each.reason} for each in report.omitted],
                "notes": list(report.notes),
            }
        )
        return Status.OK
    terminal.say(f"Imported the {report.kind} as {saved.path} ({describe_size(saved.size_bytes)}).")
    terminal.table(
        ["ITEM", "FROM", "HOLDS"], [[each.item, each.source, each.detail] for each in report.carried]
    )
    for each in report.omitted:
        terminal.say(f"Left out {each.source}: {each.reason}")
    for note in report.notes:
        terminal.say(note)
    return Status.OK


def _dtype_name(text: str | None) -> str | None:
    if text is None:
        return None
    for name, short in _DTYPES.items():
        if text.strip().lower().removeprefix("torch.") in (name, short):
            return name
    raise UsageError(f"argument --dtype: {text!r} is not one of {', '.join(_DTYPES)}.")
