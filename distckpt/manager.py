"""The public face: options, and the order of events."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal

import msgspec
import torch.distributed as dist

from distckpt import loading, options
from distckpt.background import Background
from distckpt.catalog.finding import PathLike
from distckpt.checkpoint import Checkpoint
from distckpt.choosing import RunChooser
from distckpt.errors import CheckpointError
from distckpt.format.staging import Stage
from distckpt.opening import open_run
from distckpt.pacing import Pacer, evaluate
from distckpt.policy.retention import Retention
from distckpt.policy.schedule import Schedule
from distckpt.runtime.collector import collector_paused
from distckpt.runtime.failure import CHECKING_ARGUMENTS
from distckpt.runtime.group import find_group
from distckpt.runtime.ranks import Ranks
from distckpt.runtime.signals import parse_signals
from distckpt.saving import Saved, Saver, why_busy
from distckpt.state import adapt
from distckpt.state.adapter import Adapter, Context
from distckpt.transfer.planning import Planner

Metrics = Mapping[str, Any]


class CheckpointManager:
    """Saves and restores `state` under `root`, a directory or an fsspec URL.

    Every rank creates it and makes the same calls. docs/api.md describes the options.
    """

    def __init__(
        self,
        root: PathLike,
        state: Mapping[str, Any],
        *,
        format: Literal["auto", "full", "sharded"] = "auto",
        keep_last: int | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
        save_every: int | str | timedelta | None = None,
        save_on_signals: Iterable[int | str] | int | str = (),
        async_save: bool = False,
        reuse_unchanged: bool = False,
        mirror: PathLike | None = None,
        on_resize: Literal["error", "reset"] = "error",
        timeout: float = 600,
        process_group: dist.ProcessGroup | None = None,
        distributed: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        allow_pickle: bool = False,
    ) -> None:
        call = "CheckpointManager()"
        timeout = options.seconds(timeout)
        group = find_group(process_group, options.flag("distributed", distributed), timeout)
        self._state = state
        self._ranks = ranks = Ranks(group, timeout, call)
        self._pacer, self._background = Pacer(ranks, Schedule(), ()), Background()

        def check_options() -> dict[str, str]:
            options.one_of("format", format, ("auto", "full", "sharded"))
            options.storage_options(storage_options)
            self._retention = Retention(keep_last, keep_best, keep_every, metric, mode)
            schedule = Schedule.parse(save_every, self._retention.keep_every)
            signals = parse_signals(save_on_signals)
            self._on_resize = options.one_of("on_resize", on_resize, options.ON_RESIZE)
            self._context = Context(ranks.rank, ranks.size, options.flag("allow_pickle", allow_pickle))
            self._stage = Stage() if options.flag("async_save", async_save) else None
            self._adapters()
            self._pacer = Pacer(ranks, schedule, signals)
            return options.as_text(
                **vars(self._retention),
                format=format,
                save_every=schedule,
                save_on_signals=[each.name for each in signals],
                async_save=bool(async_save),
                reuse_unchanged=options.flag("reuse_unchanged", reuse_unchanged),
                mirror=None if mirror is None else "set",
                on_resize=on_resize,
                timeout=timeout,
                allow_pickle=bool(allow_pickle),
            )

        try:
            with ranks.meeting(call):
                ranks.decide(CHECKING_ARGUMENTS, check_options, options.require_same, (dict[str, str], None))
                self._run = open_run(
                    ranks,
                    [root] if mirror is None else [root, mirror],
                    storage_options,
                    None if format == "auto" else format,
                    self._retention,
                )
            if async_save:
                self._background.connect(Ranks(group, timeout, call))
        except BaseException:
            self._pacer.close(quietly=True)
            ranks.close()
            raise
        self._saver = Saver(
            self._run.storages[0], self._run.history, Planner(self._run.format), reuse_unchanged
        )
        self._view = self._run.view
        self._committed: Checkpoint | None = None
        self._resumable: int | None = None
        """The step that the run last saved or resumed, unless something else was loaded since."""
        self._spoilage = loading.Spoilage()
        self._closed = False
        self._mirror = self._run.history and self._run.history.mirror
        if self._mirror:
            self._mirror.start()

    @collector_paused()
    def save(self, step: int, metrics: Metrics | None = None) -> Checkpoint:
        """Save, commit, then prune. `step` counts finished steps.

        With `async_save` it returns once the state is copied, with `committed` False.
        """
        step = options.step_number(step)
        call = f"save({step})"
        ranks = self._begin()
        with ranks.meeting(call):
            job = self._saver.collect(ranks, step, metrics, self._intact_adapters, self._stage)
            if self._stage is None:
                checkpoint = self._adopt(self._saver.store(ranks, job))
        if self._stage is not None:
            checkpoint = self._saver.uncommitted(job, ranks.size)
            self._background.start(call, self._saver, job)
        self._pacer.restart(step)
        return checkpoint

    def maybe_save(self, step: int, metrics: Metrics | Callable[[], Metrics | None] | None = None) -> bool:
        """Call this every step. It saves when that is due, and after a signal saves and raises `Preempted`.

        If `metrics` is a callable, all ranks run it, and only for a scheduled save.
        """
        step = options.step_number(step)
        self._require_open()
        pulse = self._pacer.pulse(step, self._background)
        if pulse.signal or pulse.write_ended or pulse.write_failed:
            self._settle()
        if not pulse.signal:
            if not self._pacer.due(step, pulse) or why_busy(self._adapters()):
                return False
            self.save(step, evaluate(self._ranks, step, metrics))
            # A signal that came meanwhile need not cost another step and another save.
            if not (pulse := self._pacer.pulse(step, self._background)).signal:
                return True
        elif step != self._resumable:
            if why_busy(self._adapters()):
                return False
            self.save(step, None if callable(metrics) else metrics)
        self.wait()
        raise self._pacer.stop(pulse.signal, step)

    def resume(self, *, strict: bool = True) -> int:
        """Load the newest good checkpoint and return its step, or 0 if the root has none yet."""
        loaded = self._load("resume()", None, None, strict)
        self._resumable = loaded.step if loaded else None
        return loaded.step if loaded else 0

    def load(
        self,
        which: int | str | Checkpoint = "latest",
        *,
        only: Iterable[str] | None = None,
        strict: bool = True,
    ) -> Checkpoint:
        """Load a step, "latest" or "best", with no fallback. `only` names the items to load."""
        which, names = options.which_checkpoint(which), options.item_names(only)
        loaded = self._load(
            f"load({which!r}{f', only={sorted(names)}' if names else ''})", which, names, strict
        )
        assert loaded is not None
        return loaded

    def checkpoints(self) -> list[Checkpoint]:
        """The run's committed checkpoints, oldest first, as rank 0 saw them at the last collective call."""
        return msgspec.msgpack.decode(self._view, type=list[Checkpoint])

    def latest(self) -> Checkpoint | None:
        """The last of `checkpoints()`."""
        return next(reversed(self.checkpoints()), None)

    def best(self) -> Checkpoint | None:
        """The best of `checkpoints()` by `metric`."""
        return next(iter(self._retention.ranked(self.checkpoints())), None)

    def wait(self) -> Checkpoint | None:
        """Finish background work, raise its errors, and return the checkpoint last committed."""
        if not self._closed:
            ranks = self._begin()
            if len(self._run.storages) > 1:
                with ranks.meeting("wait()"):
                    self._view = ranks.on_leader("mirroring", self._finish_mirroring, bytes)
        return self._committed

    def close(self) -> None:
        """`wait`, then give back the signal handlers, the host buffer and the connections."""
        try:
            self.wait()
        except BaseException as error:
            self._close(error)
            raise
        self._close(None)

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._close(error)

    def _adapters(self) -> dict[str, Adapter]:
        return adapt(self._state, self._context)

    def _intact_adapters(self) -> dict[str, Adapter]:
        self._spoilage.require_none()
        return self._adapters()

    def _begin(self) -> Ranks:
        """Start a collective call: nothing of this rank's may still be under way."""
        self._require_open()
        self._ranks.group.flush()
        self._settle()
        return self._ranks

    def _require_open(self) -> None:
        if self._closed:
            raise CheckpointError(
                "this manager is closed. Make the call inside its `with` block, or open a new one."
            )

    def _load(
        self, call: str, which: int | str | None, only: list[str] | None, strict: bool
    ) -> Checkpoint | None:
        request = loading.Request(
            self._adapters,
            only,
            options.flag("strict", strict),
            self._on_resize,
            self._spoilage,
            self._run.format == "full",
        )
        chooser = RunChooser(self._run.history, which)
        ranks = self._begin()
        self._resumable = None
        loaded, self._view = loading.load(ranks, call, self._run.storages, chooser, request)
        if only is None:
            self._pacer.restart(loaded.step if loaded else 0)
        return loaded

    def _settle(self) -> None:
        if saved := self._background.take():
            self._adopt(saved)

    def _adopt(self, saved: Saved) -> Checkpoint:
        self._committed, self._view, self._resumable = saved.checkpoint, saved.view, saved.checkpoint.step
        return saved.checkpoint

    def _finish_mirroring(self) -> bytes:
        history = self._run.history
        assert history is not None
        history.finish_mirroring(self._ranks.progress)
        return history.view()

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed = True

        def close_mirror() -> None:
            if self._mirror:
                self._mirror.close(finish=not isinstance(error, KeyboardInterrupt))

        if self._stage is not None:
            self._stage.release()
        try:
            self._ranks.close(error)
            self._background.close(then=close_mirror)
        finally:
            self._pacer.close(quietly=error is not None)
