"""The manifest, whose arrival commits a checkpoint, and the checks on the values that go into it."""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import xxhash
from msgspec import Meta

from distckpt.errors import CheckpointError, Code, CorruptCheckpointError, Failure

T = TypeVar("T")

FORMAT_VERSION = 2
"""The newest that this release reads. A checkpoint says the oldest that reads it correctly."""
MANIFEST = "manifest.json"
LARGEST_MANIFEST = 64 << 20
LARGEST_DOCUMENT = 1 << 30
MOST_METRICS = 10_000

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Token = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
"""A save id, or an XXH3-64 checksum."""
Format = Literal["full", "sharded"]
Version = Literal[1, 2]
StoredMetrics = dict[str, float | Literal["nan", "inf", "-inf"]]

_SEAL = re.compile(rb'\{\n  "checksum": "([0-9a-f]{16})",')
_UNSAFE_PATH = re.compile(r"(\A|/)\.{0,2}(/|\Z)|[\\:\x00-\x1f\x7f]")


class NewerFormatError(CheckpointError):
    """A later release wrote this checkpoint. That is not damage."""

    _code = Code.NEWER_FORMAT


class FileEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    path: Annotated[str, Meta(max_length=1024)]
    size: Count
    checksum: Token | None = None
    """Of a JSON file. A data file's checksums are in the part file of the rank that wrote it."""

    def __post_init__(self) -> None:
        if not stays_inside(self.path):
            raise ValueError(f"the path {self.path!r} does not stay inside the checkpoint")


@dataclass(frozen=True)
class Rules:
    """What a run keeps. `distckpt.run.retention` applies them."""

    keep_last: int | None = None
    keep_best: int | None = None
    keep_every: int | None = None
    metric: str | None = None
    mode: Literal["min", "max"] = "min"
    slim_to: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_best", "keep_every"):
            object.__setattr__(self, name, count_of(name, getattr(self, name)))
        if self.metric is not None and not isinstance(self.metric, str):
            raise TypeError(f"metric must be a metric's name, such as 'val_loss', not {self.metric!r}.")
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}.")
        if self.keep_best is not None and not self.metric:
            raise ValueError("keep_best needs to know what best means: pass metric='val_loss' or the like.")


class Health(msgspec.Struct, frozen=True, omit_defaults=True):
    """Whether the run had diverged. It is carried from save to save, as the earlier ones are pruned."""

    nan_in: list[str] = []
    """The first few parameters or tensors of an optimizer that hold a NaN."""
    finite: list[str] = []
    """The metrics whose last value was finite."""
    diverged: list[str] = []
    """The metrics that were finite once, and whose last value was not."""

    @property
    def problem(self) -> str | None:
        """Why it is not healthy, to follow "step 5"."""
        if self.nan_in:
            return f"has NaN in {printable(self.nan_in[0][:200])}"
        return f"has no finite value of {self.diverged[0][:200]!r}" if self.diverged else None

    def followed_by(self, metrics: Mapping[str, float], nan_in: Sequence[str] = ()) -> "Health":
        """That of the next save."""
        is_finite = dict.fromkeys(self.finite, True) | dict.fromkeys(self.diverged, False)
        for name, value in metrics.items():
            if is_finite.pop(name, None) is not None or math.isfinite(value):
                is_finite[name] = math.isfinite(value)
        finite = [name for name in is_finite if is_finite[name]]
        diverged = [name for name in is_finite if not is_finite[name]]
        return Health(list(nan_in[:3]), finite[-MOST_METRICS:], diverged[-MOST_METRICS:])


class OnDisks(msgspec.Struct, frozen=True):
    """Says that a directory may hold only some of the files, the rest being on other nodes' disks."""

    whole_version: Version
    """The format version of a copy that has them all."""
    mirror: str | None

    def refusal(self, url: str) -> str:
        whole = "Give that manager a mirror, which gets whole checkpoints."
        if self.mirror is not None:
            whole = f"Whole checkpoints are in the mirror, {printable(self.mirror)}."
        return (
            f"{url} is only this node's part of a checkpoint that was saved with disk_copies. "
            f"A manager with disk_copies resumes it, on nodes that have the rest. {whole}"
        )


class BestElsewhere(msgspec.Struct, frozen=True):
    """The run's best checkpoint before this one, where only the mirror had it."""

    save_id: Token
    step: Count
    score: float
    url: str


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: Version = 1
    save_id: Token
    step: Count
    sequence: Count
    """Its place in the order of the run's commits."""
    superseded: list[tuple[Count, Count]]
    """The sequence numbers, first to last, that rollbacks have left behind."""
    passed_over: list[str]
    """Damaged directories of later steps that were there at this commit, and so are older than it."""
    spared: list[Token] = []
    """The save ids of checkpoints that stay, because a save below the resumed step would displace them."""
    created: Annotated[datetime, Meta(tz=True)]
    format: Format
    world_size: Annotated[int, Meta(ge=1, le=2**24)]
    metrics: StoredMetrics
    health: Health | None = None
    """None from release 0.1.0."""
    retention: Rules
    slim: Annotated[list[str], Meta(min_length=1)] | None = None
    """The only items that count, if it has been slimmed. The index and the parts still list the others."""
    on_disks: OnDisks | None = None
    best_elsewhere: BestElsewhere | None = None
    files: list[FileEntry]

    def as_whole(self) -> "Manifest":
        """For a copy that has every file in one place."""
        if self.on_disks is None:
            return self
        version = self.format_version if self.slim else self.on_disks.whole_version
        return msgspec.structs.replace(self, format_version=version, on_disks=None)


class _Versioned(msgspec.Struct):
    format_version: int


def stays_inside(path: str) -> bool:
    """Whether a path is relative, plain and of a length that every file system takes."""
    return not _UNSAFE_PATH.search(path) and all(len(name.encode()) <= 255 for name in path.split("/"))


def join(directory: str, path: str) -> str:
    return f"{directory}/{path}" if directory else path


def index_name(save_id: str) -> str:
    return f"index-{save_id}.json"


def part_name(writer: int, save_id: str) -> str:
    return f"part-{writer:05d}-{save_id}.json"


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def seal(document: msgspec.Struct) -> bytes:
    """Readable JSON whose first field is the checksum of every byte after that field."""
    rest = msgspec.json.format(msgspec.json.encode(document), indent=2)[1:] + b"\n"
    return b'{\n  "checksum": "%s",%s' % (checksum(rest).encode(), rest)


def looks_sealed(data: bytes) -> bool:
    return _SEAL.match(data) is not None


def is_intact(data: bytes) -> bool:
    """Whether it is sealed, and unchanged since."""
    match = _SEAL.match(data)
    return match is not None and checksum(data[match.end() :]) == match[1].decode()


def check_size(size: int, url: str) -> None:
    if size > LARGEST_MANIFEST:
        raise CorruptCheckpointError(f"{url} is larger than the limit of {LARGEST_MANIFEST >> 20} MiB.")


def unseal(data: bytes, schema: type[T], url: str, newest: int = FORMAT_VERSION) -> T:
    """Check and parse what `seal` made. The seal and `format_version` stay the same in all versions."""
    check_size(len(data), url)
    if not is_intact(data):
        raise CorruptCheckpointError(f"{url} {'does not match its checksum' if data else 'is empty'}.")
    if (version := parse(data, _Versioned, url).format_version) > newest:
        raise NewerFormatError(
            f"{url} has format version {version}, and this release reads up to {newest}. "
            "The checkpoint is not damaged: upgrade distckpt to use it."
        )
    return parse(data, schema, url)


def read_manifest(data: bytes, url: str) -> Manifest:
    manifest = unseal(data, Manifest, url)
    paths = {file.path for file in manifest.files}
    if len(paths) < len(manifest.files) or MANIFEST in paths:
        raise CorruptCheckpointError(f"{url} is malformed: it lists itself, or a file twice.")
    if not 1 < manifest.created.year < 9999:  # it could not be shown in every time zone
        raise CorruptCheckpointError(f"{url} is malformed: its date is out of range.")
    # It would disown every checkpoint that the run went on to save.
    if any(last >= manifest.sequence for _, last in manifest.superseded):
        raise CorruptCheckpointError(f"{url} is malformed: it supersedes commits that come after it.")
    return manifest


def printable(text: str) -> str:
    """Text from a checkpoint, with whatever could drive a terminal or forge a log line spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def parse(data: bytes, schema: type[T], url: str) -> T:
    try:
        return msgspec.json.decode(data, type=schema)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{url} is malformed: {str(error)[:300]!r}") from None


def as_numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """A metric that is None counts as not given."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise Failure(
            Code.BAD_TYPE,
            f"metrics must map names to numbers, as in {{'val_loss': 2.3}}, not {type(metrics).__name__}.",
        ).error()
    if len(metrics) > MOST_METRICS:
        raise Failure(
            Code.BAD_VALUE,
            f"a checkpoint may have {MOST_METRICS} metrics; keep the rest in a dict in `state`.",
        ).error()
    return {
        _metric_name(name): _metric_value(name, value) for name, value in metrics.items() if value is not None
    }


def storable_metrics(metrics: dict[str, float]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those become "nan", "inf" and "-inf"."""
    return {name: value if math.isfinite(value) else str(float(value)) for name, value in metrics.items()}


def mean_over_ranks(metrics: Sequence[dict[str, float]]) -> dict[str, float]:
    given = defaultdict(list)
    for each in metrics:
        for name, value in each.items():
            given[name].append(value)
    # Averaging equal values could change their last bit.
    return {name: each[0] if len(set(each)) == 1 else sum(each) / len(each) for name, each in given.items()}


def _metric_name(name: object) -> str:
    if not isinstance(name, str) or len(name) > 1000:
        raise Failure(
            Code.BAD_TYPE, f"a metric's name must be a string of at most 1,000 characters, not {name!r:.80}."
        ).error()
    return str(name)


def _metric_value(name: str, value: Any) -> float:
    if hasattr(value, "full_tensor"):  # a DTensor's local value may be only a partial sum
        value = value.full_tensor()
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise Failure(
        Code.BAD_TYPE,
        f"the metric {name!r} must be a single number, not {value!r:.80}. "
        "Reduce it to one, or keep it in a dict in `state`.",
    ).error()


def step_number(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"step must be a whole number, the count of finished steps, not {step!r}.")
    if not 0 <= (number := operator.index(step)) < 2**63:
        raise ValueError(f"step must be from 0 to 2**63 - 1, not {number}.")
    return number


def count_of(name: str, value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number or None, not {value!r}.")
    if not 0 < (count := operator.index(value)) < 2**63:
        raise ValueError(f"{name} must be at least 1, not {count}. Pass None to turn this off.")
    return count
