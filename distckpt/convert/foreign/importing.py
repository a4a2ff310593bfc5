"""The import pipeline: identify, check, read, sort into items, commit."""

import operator
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from distckpt.checkpoint import Checkpoint
from distckpt.comm.failures import Call
from distckpt.comm.ranks import connected
from distckpt.convert.foreign import diagnosis
from distckpt.convert.foreign.dcp import read_dcp
from distckpt.convert.foreign.diagnosis import Found
from distckpt.convert.foreign.folders import (
    TRAINER_FOLDER,
    Kind,
    Layout,
    evaluated,
    layout_of,
    read_trainer_state,
    why_omitted,
)
from distckpt.convert.foreign.items import Carried, Items, Omitted, undo_text_keys
from distckpt.convert.foreign.seal import SEAL
from distckpt.errors import (
    CheckpointNotFoundError,
    CheckpointPathError,
    CorruptCheckpointError,
    StepConflictError,
    UnsupportedValueError,
)
from distckpt.format.foreign.contents import EXTRA, STEP_KEYS, Candidate, is_optimizer, split
from distckpt.format.foreign.files import SHARD, check_file, read_file, shards_listed
from distckpt.format.foreign.source import Source
from distckpt.format.manifest import LARGEST_MANIFEST, step_number
from distckpt.format.reporting import Meter, Progress, some
from distckpt.format.snapshot import ItemSnapshot, SavedItem
from distckpt.process.places import open_directory
from distckpt.run.coordinator import Coordinator, Run
from distckpt.run.history import History, survey
from distckpt.run.retention import Retention
from distckpt.run.roots import require_root
from distckpt.saving.pipeline import SaveRequest, collect, store
from distckpt.state.adapter import Adapter, Restore
from distckpt.storage import PathLike, Storage, require_directory
from distckpt.storage.base import Content

_CONFIG = "config.json"
_TIMEOUT = 600


@dataclass(frozen=True)
class ImportReport:
    kind: str
    checkpoint: Checkpoint
    carried: list[Carried]
    omitted: list[Omitted]
    notes: list[str]


def import_checkpoint(
    source: PathLike,
    root: PathLike,
    *,
    step: int | None = None,
    allow_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    only: Collection[str] | None = None,
) -> ImportReport:
    """Commit another tool's checkpoint to `root`, at `step` or else at the one that it records.

    The source is checked first, since fresh checksums would vouch for its damage. It is never changed.
    `only` chooses among the items of a folder.
    """
    step = None if step is None else step_number(step)
    target = open_directory(root, storage_options)
    require_directory(target, for_writing=True)
    require_root(target)
    if step is not None:
        _require_later(target, step)
    meter = Meter(progress)
    found = _identify(source, storage_options, meter)
    with closing(found.source):
        items = Items()
        candidates = _read(found, allow_pickle, items, only)
        in_time = partial(found.source.in_time, found.file or "")  # for what may touch mapped tensors
        in_time(lambda: items.add_all(candidates))
        if not any(snapshot.tensors for snapshot in items.snapshots.values()) and items.omitted:
            raise UnsupportedValueError(f"{found.url} has nothing to import. {items.omitted[0].reason}")
        if not items.snapshots:
            raise CheckpointPathError(f"{found.url} holds nothing to import.")
        if "model" in items.snapshots and not found.file and _CONFIG in found.source.sizes:
            config = found.source.head(_CONFIG, LARGEST_MANIFEST).decode(errors="replace")
            items.snapshots["model"].notes[_CONFIG] = config
        notes = items.notes if step is None else []
        recorded, metrics = in_time(lambda: _recorded_step(found, candidates, notes))
        if step is None:
            _require_later(target, step := recorded)
        checkpoint = _commit(_fed_from(target, found), step, metrics, items.snapshots)
    meter.finish()
    items.notes.append(
        f"To resume, name the items {some(items.snapshots, 20)} in the manager's state"
        + (f", {EXTRA!r} being a dict" if EXTRA in items.snapshots else "")
        + ". If the two differ, resume(strict=False) loads what they share. Random state is not restored."
    )
    return ImportReport(found.label, checkpoint, items.carried, items.omitted, items.notes)


def _identify(source: PathLike, storage_options: Mapping[str, Any] | None, meter: Meter) -> Found:
    found = diagnosis.identify(source, storage_options, meter)
    storage = open_directory(source, storage_options)
    if found is None and not storage.exists() and storage.blocking_file() != storage.url():
        raise CheckpointNotFoundError(f"{storage.url()} does not exist.")
    if found is None:
        raise CheckpointPathError(
            f"{storage.url()} is not a kind of checkpoint that can be imported. Give a torch.save file, a "
            "safetensors file or index, a DCP directory, or a folder from accelerate or the Trainer."
        )
    if found.kind == diagnosis.OUTPUT:
        names = filter(TRAINER_FOLDER.fullmatch, storage.listing().directories)
        newest = max(names, key=lambda name: (len(name), name))
        raise CheckpointPathError(
            f"{storage.url()} holds several checkpoints. Give one of them, such as {storage.url(newest)}."
        )
    return found


def _read(found: Found, allow_pickle: bool, items: Items, only: Collection[str] | None) -> list[Candidate]:
    source = found.source
    layout = layout_of(source.sizes) if isinstance(found.kind, Kind) else Layout()
    layout.parts = {item: path for item, path in layout.parts.items() if only is None or item in only}
    source.meter.expect(2 * found.size)  # read, then written
    findings = diagnosis.check(found, allow_pickle, list(layout.parts.values()))
    if findings.problems:
        raise CorruptCheckpointError("\n".join([*map(str, findings.problems), "Nothing was imported."]))
    if layout.rank_weights and not layout.whole_weights:
        raise _not_joined(found.url)
    for path in [found.file, *layout.parts.values()] if findings.one_rank else ():
        if path in source.sizes and check_file(source, path, deep=False).one_rank:
            raise _not_joined(source.url(path))
    if found.file:
        if SHARD.fullmatch(found.file):
            items.notes.append("This is one shard of a model. To import all of it, give its folder.")
        return split(read_file(source, found.file, allow_pickle), found.file)
    if found.kind == diagnosis.DCP:
        saved = read_dcp(source, "", allow_pickle)
        undo_text_keys(saved, "", items.notes)
        return split(saved, "DCP")
    _note_rest(source, layout, items)
    return [
        Candidate(item, path, _read_part(source, path, allow_pickle)) for item, path in layout.parts.items()
    ]


def _not_joined(url: str) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"{url} holds tensors as each rank had them, which only the engine that wrote them can join. "
        "Consolidate them with its own tool, or load them in the old script and save with a "
        "CheckpointManager."
    )


def _read_part(source: Source, path: str, allow_pickle: bool) -> Any:
    if not path.endswith("/"):
        return read_file(source, path, allow_pickle)
    saved = read_dcp(source, path[:-1], allow_pickle)
    return next(iter(saved.values())) if len(saved) == 1 else saved  # accelerate wraps it in one key


def _note_rest(source: Source, layout: Layout, items: Items) -> None:
    used = {SEAL, *layout.parts.values(), *([_CONFIG] if "model" in layout.parts else [])}
    entered = {path.partition("/")[0] for path in used}
    for path in layout.parts.values():
        if path.endswith(".index.json"):
            used.update(shards_listed(source, path).values())
    rest: dict[str, str] = {}
    for path in sorted(source.sizes):
        folder, slash, _ = path.partition("/")
        if path not in used and folder + slash not in used:
            is_spare = path in layout.spares or folder + slash in layout.spares
            rest.setdefault(
                path if folder in entered else folder + slash,
                "A second copy of an item." if is_spare else why_omitted(path),
            )
    items.omitted += [Omitted(path, reason) for path, reason in rest.items()]
    if _CONFIG in used and _CONFIG in source.sizes:
        items.notes.append(
            "The model's keys are those in its files. For some architectures transformers renames them while "
            "loading: if a load reports the model's keys as missing, use from_pretrained and save from there."
        )
    if any(item.startswith("adapter") for item in layout.parts):
        items.notes.append(
            "An adapter has PEFT's own keys and not the base model's weights. Load it with "
            "peft.set_peft_model_state_dict(model, distckpt.read(root)['adapter'])."
        )


def _recorded_step(
    found: Found, candidates: list[Candidate], notes: list[str]
) -> tuple[int, dict[str, float]]:
    if found.kind is Kind.TRAINER:
        state = read_trainer_state(found.source)
        return step_number(state.global_step), evaluated(state.log_history, state.global_step)
    plain = sorted(
        (each for each in candidates if isinstance(each.value, Mapping)), key=lambda c: c.item != EXTRA
    )
    choices = [
        (each.value.get(key), f"the source's {key!r}")
        for key in STEP_KEYS
        for each in plain
        if str(each.item).removesuffix("_state") in (EXTRA, "progress", "train", "trainer", "meta")
    ]
    if named := TRAINER_FOLDER.fullmatch(found.url.rpartition("/")[2]):
        choices.append((int(named[1]), "the folder's name"))
    for saved in (each.value for each in plain if is_optimizer(each.value)):
        counts = [
            _count(each.get("step")) for each in saved.get("state", {}).values() if isinstance(each, Mapping)
        ]
        choices.append((max(filter(None, counts), default=None), "the optimizer's count of its steps"))
    for value, origin in choices:
        if (step := _count(value)) is not None:
            notes.append(f"The step, {step}, is {origin}. If your loop counts otherwise, pass --step.")
            return step, {}
    notes.append("The source records no step, so this is step 0. Pass --step to give it another.")
    return 0, {}


def _count(value: Any) -> int | None:
    with suppress(TypeError, ValueError, RuntimeError):
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        return step_number(operator.index(number))
    return None


def _require_later(target: Storage, step: int) -> None:
    if (newest := max((entry.step for entry in survey(target).live), default=-1)) >= step:
        raise StepConflictError(
            f"{target.url()} already has step {newest}, so step {step} would not be its newest. "
            "Import into another root, or pass a later --step."
        )


class _Taken(Adapter):
    """An item whose snapshot exists already."""

    def __init__(self, snapshot: ItemSnapshot) -> None:
        self._snapshot = snapshot

    def capture(self) -> ItemSnapshot:
        return self._snapshot

    def prepare(self, saved: SavedItem) -> Restore:
        raise TypeError("an imported item has no object to load into")


def _commit(
    root: Storage, step: int, metrics: dict[str, float], snapshots: dict[str, ItemSnapshot]
) -> Checkpoint:
    """A manager's own save, without the RNG that a manager would add."""
    request = SaveRequest(step, metrics, lambda: {name: _Taken(each) for name, each in snapshots.items()})
    run, call = Run(root, None, "full", Coordinator(History(root), Retention(), _TIMEOUT)), Call("import")
    with connected(call, None, False, _TIMEOUT) as ranks, ranks.meeting(call, wait=False):
        return store(ranks, run, collect(ranks, run, request, None, None)).checkpoint


def _fed_from(storage: Storage, found: Found) -> Storage:
    """The content of what it writes is the source's: under that one's deadline, and counted by its meter."""
    write, source = storage.write, found.source

    def counting(content: Content) -> Iterator[bytes | memoryview]:
        advance = partial(next, iter(content()), None)
        while (buffer := source.in_time(found.file or "", advance)) is not None:
            yield buffer
            source.meter.advance(len(buffer))

    vars(storage)["write"] = lambda path, content, size: write(path, partial(counting, content), size)
    return storage
