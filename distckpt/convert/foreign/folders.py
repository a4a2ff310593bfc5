"""Folders that accelerate, the Trainer or `save_pretrained` wrote: what they hold, and what they lack."""

import enum
import json
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from distckpt.convert.foreign.dcp import check_dcp
from distckpt.format.foreign.files import CUT_SHORT, SHARD, check_file
from distckpt.format.foreign.source import Findings, Source
from distckpt.format.manifest import LARGEST_DOCUMENT
from distckpt.format.reporting import some

TRAINER_STATE = "trainer_state.json"
TRAINER_FOLDER = re.compile(r"checkpoint-(0|[1-9][0-9]{0,17})")

# A file's name, or a DCP directory's with a slash, and its item. Of two for one item, the first counts.
_PARTS = [
    (r"pytorch_model_fsdp(?:_(?P<n>\d+))?(?:\.bin|/)", "model"),
    (r"(?:diffusion_pytorch_)?model(?:_(?P<n>\d+))?\.safetensors", "model"),
    (r"(?:diffusion_pytorch_)?model(?:_(?P<n>\d+))?\.safetensors\.index\.json", "model"),
    (r"(?:diffusion_)?pytorch_model(?:_(?P<n>\d+))?\.bin(?:\.index\.json)?", "model"),
    (r"(?:(?P<n>[\w-]+)/)?adapter_model\.(?:safetensors|bin)", "adapter"),
    (r"optimizer(?:_(?P<n>\d+))?(?:\.pt|\.bin|/)", "optimizer"),
    (r"scheduler(?:_(?P<n>\d+))?\.(?:pt|bin)", "scheduler"),
    (r"scaler\.pt", "scaler"),
    (r"custom_checkpoint_(?P<n>\d+)\.pkl", "custom"),
]
# Where there are no such weights: the places that save hooks use, as those of diffusers do.
_OTHER_WEIGHTS = re.compile(
    r"(?P<folder>[\w-]+)/(?:(?:diffusion_pytorch_)?model\.safetensors(?:\.index\.json)?|pytorch_model\.bin)"
    r"|pytorch_lora_weights\.safetensors"
)
_TRAINER_RNG = re.compile(r"rng_state(_\d+)?\.pth")
_ACCELERATE_RNG = re.compile(r"random_states_\d+\.pkl")
_RANK_WEIGHTS = re.compile(
    r"(global_step\d+|pytorch_model(_\d+)?)/[^/]*model_states\.pt|pytorch_model_fsdp(_\d+)?_rank\d+\.bin"
    r"|rank\d+-of-\d+-pytorch_model\.bin"
)
_RANK_OPTIMIZER = re.compile(
    r"(global_step\d+|pytorch_model(_\d+)?)/[^/]*_states\.pt|optimizer_\d+_rank\d+\.bin|rank\d+-of-\d+-optimizer\.pt"
)
_RNG = re.compile(f"{_TRAINER_RNG.pattern}|{_ACCELERATE_RNG.pattern}")
_PER_RANK = re.compile(f"{_RANK_WEIGHTS.pattern}|{_RANK_OPTIMIZER.pattern}")
_REASONS = [
    (_RNG, "Random state belongs to the old processes. Seed the resumed run yourself."),
    (_PER_RANK, "One rank's shards, in a layout that only the engine which wrote them can join."),
    (
        re.compile(r"(sampler|dl_state_dict)(_\d+)?\.bin"),
        "The position in the data belongs to the old loader.",
    ),
    (re.compile(r"training_args\.bin"), "The Trainer's settings, as a pickle. It was not loaded."),
    (re.compile(re.escape(TRAINER_STATE)), "The Trainer's log. Only the step and its metrics were taken."),
]


class Kind(enum.Enum):
    TRAINER = "Trainer checkpoint"
    ACCELERATE = "accelerate folder"
    MODEL = "model folder"


class TrainerState(msgspec.Struct):
    global_step: int
    log_history: list[dict[str, Any]] = []
    best_model_checkpoint: str | None = None


@dataclass
class Layout:
    parts: dict[str, str] = field(default_factory=dict)
    """For each item, its file, or its DCP directory with a slash."""
    spares: list[str] = field(default_factory=list)
    """Further copies of those items."""
    rank_weights: bool = False
    """Whether the weights are in an engine's own per-rank files."""
    has_optimizer: bool = False

    @property
    def whole_weights(self) -> bool:
        return any(item.startswith(("model", "adapter")) for item in self.parts)

    @property
    def has_weights(self) -> bool:
        return self.rank_weights or self.whole_weights


def layout_of(paths: Iterable[str]) -> Layout:
    names = sorted({re.sub(r"/(\.metadata|[^/]*\.distcp)\Z", "/", path) for path in paths})
    names = [name for name in names if not TRAINER_FOLDER.fullmatch(name.partition("/")[0])]
    layout = Layout()
    for pattern, kind in _PARTS:
        for found in filter(None, map(re.compile(pattern).fullmatch, names)):
            number = found.groupdict().get("n")
            item = kind if number is None or (number == "0" and kind != "custom") else f"{kind}_{number}"
            if layout.parts.setdefault(item, found[0]) != found[0]:
                layout.spares.append(found[0])
    layout.rank_weights = any(map(_RANK_WEIGHTS.fullmatch, names))
    if not layout.has_weights:
        for found in filter(None, map(_OTHER_WEIGHTS.fullmatch, names)):
            layout.parts.setdefault(f"model_{found['folder'] or 'lora'}", found[0])
    layout.has_optimizer = "optimizer" in layout.parts or any(map(_RANK_OPTIMIZER.fullmatch, names))
    return layout


def kind_of(name: str, files: list[str]) -> Kind | None:
    """From a folder's own name and those of the files directly in it."""
    layout = layout_of(files)
    if TRAINER_STATE in files or any(map(_TRAINER_RNG.fullmatch, files)):
        return Kind.TRAINER
    if any(map(_ACCELERATE_RNG.fullmatch, files)) or "optimizer.bin" in files:
        return Kind.ACCELERATE
    has_weights = layout.has_weights or any(map(SHARD.fullmatch, files))
    if TRAINER_FOLDER.fullmatch(name) and ("training_args.bin" in files or not has_weights):
        return Kind.TRAINER
    return Kind.MODEL if has_weights else None


def why_omitted(path: str) -> str:
    return next(
        (reason for pattern, reason in _REASONS if pattern.fullmatch(path)), "It is no training state."
    )


def read_trainer_state(source: Source) -> TrainerState:
    # msgspec's own parser refuses the NaN that a diverged run logs.
    return msgspec.convert(json.loads(source.head(TRAINER_STATE, LARGEST_DOCUMENT)), TrainerState)


def evaluated(log_history: Iterable[dict[str, Any]], step: int) -> dict[str, float]:
    """What was measured at this very step. An earlier evaluation says nothing about these weights."""
    return {
        name: float(value)
        for entry in log_history
        if entry.get("step") == step
        for name, value in entry.items()
        if name.startswith("eval_") and isinstance(value, int | float)
    }


def check_folder(
    source: Source, kind: Kind, *, deep: bool, allow_pickle: bool = False, to_read: Container[str] = ()
) -> Findings:
    """Whether the folder has all that it should, and each file is whole.

    The parts in `to_read` are read next: their downloads are kept, and DCP's CRCs are left till then.
    """
    layout = layout_of(source.sizes)
    findings = _check_presence(source, kind, layout)
    others = [path for path in sorted(source.sizes) if _RNG.fullmatch(path) or _PER_RANK.fullmatch(path)]
    for path in [*layout.parts.values(), *layout.spares, *others]:
        if path.endswith("/"):
            found = check_dcp(source, path[:-1], deep=deep and path not in to_read, allow_pickle=allow_pickle)
        else:
            found = check_file(source, path, deep=deep, allow_pickle=allow_pickle)
        if path not in to_read:
            source.forget(path)
        # Beside an engine's own files the Trainer may leave placeholders, and does not resume from those.
        is_copy = path in layout.spares or (layout.rank_weights and path.endswith(".safetensors"))
        if is_copy and found.problems and path not in to_read:
            found = Findings(notes=[f"A copy that resuming does not need is unusable. {found.problems[0]}"])
        findings.add(found)
    return findings


def _check_presence(source: Source, kind: Kind, layout: Layout) -> Findings:
    names = sorted(source.sizes)
    if not layout.has_weights:
        if shards := [name for name in names if SHARD.fullmatch(name)]:
            return source.problem(
                "",
                f"It has shards ({some(shards)}) and no index of them, which is written last. "
                "The save or the copy stopped early.",
            )
        cause = "The save stopped before the weights were written"
        if names and all(map(_RNG.fullmatch, names)):
            cause = (
                "Every process writes its random state, and only the main one the weights. So this folder is "
                "from another node's disk, or no process took itself for the main one, or that one failed"
            )
        content = f"only {some(names)}" if names else "no files"
        return source.problem(
            "",
            f"The folder is hollow: it has {content}, and no model weights. {cause}. "
            "Look for the same folder on the first node, or use an earlier checkpoint.",
        )
    unfinished = "the save never finished. The files that are whole can be imported one by one."
    if kind is Kind.ACCELERATE and not any(map(_ACCELERATE_RNG.fullmatch, names)):
        return source.problem(
            "", f"It has no random_states_0.pkl, which accelerate writes late: {unfinished}"
        )
    if kind is not Kind.TRAINER:
        return Findings()
    if TRAINER_STATE not in names:
        return source.problem("", f"It has no {TRAINER_STATE}, which the Trainer writes last: {unfinished}")
    try:
        read_trainer_state(source)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return source.problem(TRAINER_STATE, f"It is cut short or malformed. {CUT_SHORT}")
    if layout.has_optimizer:
        return Findings()
    if "scheduler" in layout.parts or any(map(_TRAINER_RNG.fullmatch, names)):
        return source.problem(
            "",
            "The optimizer's state is missing, though the rest of a full save is there. The Trainer would "
            "resume with a new optimizer and the learning rate of step 0, and say nothing.",
        )
    return Findings(notes=["It has the model alone, as with save_only_model: no optimizer or scheduler."])
