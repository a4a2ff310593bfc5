"""What the trainers' `attach` functions share: a manager for the length of one run, and hooks."""

import inspect
import logging
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from distckpt.api.manager import CheckpointManager
from distckpt.api.options import option_names, seconds
from distckpt.comm.failures import Call
from distckpt.comm.ranks import Ranks, connected
from distckpt.errors import CheckpointError
from distckpt.run.catalog import step_of
from distckpt.run.roots import is_checkpoint_directory
from distckpt.state import rng
from distckpt.storage import PathLike, Storage, open_directory

logger = logging.getLogger("distckpt")

KEEP_OPTIONS = ("keep_last", "keep_best", "keep_every")
_OF_RESUME = ("strict", "keep_options")


def check_names(options: Mapping[str, Any]) -> None:
    known = [*list(inspect.signature(CheckpointManager).parameters)[2:], *_OF_RESUME]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"attach has no option {unknown[0]!r}. It takes {', '.join(known)}.")


def require_methods(library: str, version: str, owner: Any, methods: Mapping[str, tuple[str, ...]]) -> None:
    """`methods` has the leading parameters of each private method that is relied on."""
    for name, expected in methods.items():
        method = getattr(owner, name, None)
        found = [each for each in inspect.signature(method).parameters if each != "self"] if method else None
        if found is None or tuple(found[: len(expected)]) != expected:
            raise unsupported_release(library, version, f"{name}({', '.join(expected)}) has changed")


def unsupported_release(library: str, version: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"attach does not work with {library} {version}, where {reason}. Upgrade distckpt, or install a "
        f"release of {library} that docs/guarantees.md lists."
    )


def has_workers(loader: Any) -> bool:
    """Persistent ones. Their loader draws a seed only as it starts them, so a resume starts them early."""
    return bool(
        getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None
    )


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object for the length of the block."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        vars(owner).update(before)


class Engine(ExitStack):
    """One run of a trainer. Leaving it finishes the saves, and takes the hooks off again."""

    manager: CheckpointManager

    def __init__(self, root: PathLike, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.root = root
        self.options: dict[str, Any] = {"save_on_signals": [signal.SIGTERM]} | {
            k: v for k, v in options.items() if k not in _OF_RESUME
        }
        self._strict, self._keep = options.get("strict", True), option_names(options.get("keep_options"))
        self._logged: dict[str, float] = {}
        self._held_rng = self.enter_context(ExitStack())

    def hook(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        """Calls of the owner's method go to `method`, with the original as the first argument."""
        self.enter_context(replaced(owner, name, partial(method, getattr(owner, name))))

    def open(self, state: Mapping[str, Any]) -> None:
        self.manager = self.enter_context(CheckpointManager(self.root, state, **self.options))

    def has_checkpoints(self) -> bool:
        """Raises if the answer cannot be trusted: all are damaged, or the mirror is out of reach."""
        options: dict[str, Any] = self.options | {"save_on_signals": (), "slim_to": None}
        with CheckpointManager(self.root, {}, **options) as manager:
            return manager.latest() is not None or manager.resume() > 0

    def on_leader(self, doing: str, work: Callable[[Ranks], str | None]) -> str | None:
        """Rank 0's answer, on all ranks. They may not see the same disk."""
        call, option = Call("attach"), self.options.get
        group = option("process_group"), option("distributed", True), seconds(option("timeout", 600))
        with connected(call, *group) as ranks, ranks.meeting(call):
            answer: str | None = ranks.on_leader(doing, lambda: work(ranks), str | None)
        return answer

    def ours(self, path: PathLike) -> str | None:
        """The path's URL if it is a checkpoint or a root of ours, and None if it is the trainer's own."""

        def look(ranks: Ranks) -> str | None:
            storage = ranks.bounded(self._directory(path).within(ranks.timeout))
            if storage.blocking_file() is not None:
                return None
            has_steps = any(step_of(name) is not None for name in storage.listing().directories)
            return storage.url() if has_steps or is_checkpoint_directory(storage) else None

        return self.on_leader("looking at the path to resume from", look)

    def _directory(self, path: PathLike) -> Storage:
        return open_directory(path, self.options.get("storage_options") if "://" in str(path) else None)

    def resume(self, which: str | None) -> None:
        """`load` all, or else the run's newest good checkpoint. The random state waits for `release_rng`."""
        if which is None:
            self.manager.resume(strict=self._strict, keep_options=self._keep)
        elif not self.load(which):
            self._take_over_root()
        self._held_rng.enter_context(rng.preserved(devices=True))

    def load(self, which: str, only: list[str] | None = None) -> bool:
        """Load "latest", "best" or a URL. Returns whether it is one of the run's own checkpoints."""
        own = {"latest": "latest", "best": "best"} | {
            each.path: each.step for each in self.manager.checkpoints()
        }
        self.manager._load(
            Call("load"),
            own.get(which, "latest"),
            only,
            self._strict,
            keep=self._keep if only is None else None,
            elsewhere=None if which in own else self._directory(which),
        )
        return which in own

    def begin_at(self, step: int, leads: bool) -> None:
        """For a new run, or one that the trainer has resumed from a checkpoint of its own."""
        if self._keep and not step and self.manager.latest() is None:
            self.manager.resume(keep_options=self._keep)  # refuses now what the next job could not keep
        elif self._keep and step and leads:
            logger.warning(
                "the trainer has loaded its own checkpoint, with the optimizer options in it. "
                "keep_options=%r takes effect when the run is restarted after its next save.",
                self._keep,
            )
        self._take_over_root()

    def _take_over_root(self) -> None:
        """For a run that starts elsewhere: only after a load may a manager save below the root's steps."""
        if self.manager.latest() is not None:
            with rng.preserved(devices=True):
                self.manager.load("latest", only=[rng.NAME])

    def release_rng(self) -> None:
        """Return to the loaded random state, once: a trainer's start draws numbers that the run did not."""
        self._held_rng.close()

    def new_stats(self) -> dict[str, float]:
        """The manager's numbers, if they have changed since the trainer's loggers last got them."""
        stats = self.manager.stats() if hasattr(self, "manager") else {}
        changed, self._logged = stats != self._logged, stats
        return stats if changed else {}

    def after_step(self, step: int, metrics: dict[str, Any], wanted: bool) -> bool:
        """Save if the trainer wants it or `save_every` is due. After a signal, save and raise `Preempted`."""
        if wanted:
            self.manager.save(step, metrics)
        paced = any(self.options.get(name) for name in ("save_on_signals", "save_every", "keep_every"))
        return (paced and self.manager.maybe_save(step, metrics)) or wanted
