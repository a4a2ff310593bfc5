"""The public face: options, and the order of events."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal, cast

import msgspec
import torch.distributed as dist

from distckpt import loading, options
from distckpt.checkpoint import Checkpoint
from distckpt.choosing import RunChooser
from distckpt.errors import CheckpointError, Preempted
from distckpt.finding import PathLike
from distckpt.format.manifest import Format
from distckpt.format.staging import Stage
from distckpt.opening import open_run
from distckpt.planning import Planner
from distckpt.policy.retention import Retention
from distckpt.policy.schedule import Schedule
from distckpt.runtime.failure import CHECKING_ARGUMENTS
from distckpt.runtime.group import find_group
from distckpt.runtime.ranks import Ranks
from distckpt.runtime.signals import SignalWatch, parse_signals
from distckpt.runtime.threads import Task, before_threads_stop
from distckpt.saving import Job, Saved, Saver, why_busy
from distckpt.state import adapt
from distckpt.state.adapter import Adapter, Context
from distckpt.storage import open_directory

logger = logging.getLogger("distckpt")

Metrics = Mapping[str, Any]


class _Pulse(msgspec.Struct, array_like=True):
    """What `maybe_save` has to agree on."""

    signal: int
    time_is_up: bool
    write_ended: bool
    write_failed: bool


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
        save_on_signals: Iterable[int | str] = (),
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
        self._ranks = self._background = ranks = Ranks(group, timeout, call)
        self._watch = SignalWatch(())

        def check_options() -> dict[str, str]:
            options.one_of("format", format, ("auto", "full", "sharded"))
            options.storage_options(storage_options)
            self._retention = Retention(keep_last, keep_best, keep_every, metric, mode)
            self._schedule = Schedule.parse(save_every, self._retention.keep_every)
            self._signals = parse_signals(save_on_signals)
            self._on_resize = options.one_of("on_resize", on_resize, options.ON_RESIZE)
            self._context = Context(ranks.rank, ranks.size, options.flag("allow_pickle", allow_pickle))
            self._stage = Stage() if options.flag("async_save", async_save) else None
            self._adapters()
            self._watch = SignalWatch(self._signals)
            return options.as_text(
                **vars(self._retention),
                format=format,
                save_every=self._schedule,
                save_on_signals=sorted(self._signals),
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
                locations = [root] if mirror is None else [root, mirror]
                self._run = open_run(
                    ranks,
                    lambda: [open_directory(location, storage_options) for location in locations],
                    None if format == "auto" else cast(Format, format),
                    self._retention,
                )
            if async_save:
                self._background = Ranks(group, timeout, call)
        except BaseException:
            self._release(None)
            raise
        self._saver = Saver(
            self._run.storages[0], self._run.history, Planner(self._run.format), reuse_unchanged
        )
        self._view = self._run.view
        self._pending: Task[Saved] | None = None
        self._committed: Checkpoint | None = None
        self._closed = False
        self._restart_schedule(None)
        if async_save or mirror is not None:
            before_threads_stop(self._finish_at_exit)

    def save(self, step: int, metrics: Metrics | None = None) -> Checkpoint:
        """Save, commit, then prune. `step` counts finished steps.

        With `async_save` it returns once the state is copied, with `committed` False.
        """
        step = options.step_number(step)
        call = f"save({step})"
        ranks = self._begin()
        with ranks.meeting(call):
            job = self._saver.collect(ranks, step, metrics, self._adapters, self._stage)
            if self._stage is None:
                checkpoint = self._adopt(self._saver.store(ranks, job))
        if self._stage is not None:
            checkpoint = self._saver.uncommitted(job, ranks.size)
            self._pending = Task(lambda: self._store_in_background(call, job), "distckpt-save")
        self._restart_schedule(step)
        return checkpoint

    def maybe_save(self, step: int, metrics: Metrics | Callable[[], Metrics | None] | None = None) -> bool:
        """Call this every step. It saves when that is due, and after a signal saves and raises `Preempted`.

        If `metrics` is a callable, all ranks run it, and only for a scheduled save.
        """
        step = options.step_number(step)
        pulse = self._pulse(step)
        due = pulse.time_is_up or self._schedule.due_by_step(step, self._last_step)
        if not (due or pulse.signal):
            return False
        if why_busy(self._adapters()):
            return False
        if not pulse.signal:
            self.save(step, metrics() if callable(metrics) else metrics)
            if not (self._signals and (pulse := self._pulse(step)).signal):
                return True
        else:
            self.save(step, None if callable(metrics) else metrics)
        self.wait()
        if self._ranks.leads:
            logger.warning("stopping on %s; step %d is saved", signal.Signals(pulse.signal).name, step)
        raise Preempted(pulse.signal, step)

    def resume(self, *, strict: bool = True) -> int:
        """Load the newest good checkpoint and return its step, or 0 if the root has none yet."""
        loaded = self._load("resume()", None, None, strict)
        return loaded.step if loaded else 0

    def load(
        self, which: int | str = "latest", *, only: Iterable[str] | None = None, strict: bool = True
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
            self._settle()
            if len(self._run.storages) > 1:
                with self._ranks.meeting("wait()"):
                    self._view = self._ranks.on_leader("mirroring", self._finish_mirroring, bytes)
        return self._committed

    def close(self) -> None:
        """`wait`, then give back the signal handlers, the host buffer and the connections."""
        try:
            self.wait()
        finally:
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

    def _begin(self) -> Ranks:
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
        request = loading.Request(self._adapters, only, options.flag("strict", strict), self._on_resize)
        chooser = RunChooser(self._run.history, which)
        loaded, self._view = loading.load(self._begin(), call, self._run.storages, chooser, request)
        self._restart_schedule(loaded.step if loaded else 0)
        return loaded

    def _restart_schedule(self, step: int | None) -> None:
        self._last_step, self._last_time = step, time.monotonic()

    def _pulse(self, step: int) -> _Pulse:
        """Ranks talk only if something other than the step can matter. Rank 0's clock counts."""
        self._require_open()
        pending = self._pending
        if not (self._signals or self._schedule.seconds or pending):
            return _Pulse(0, False, False, False)
        ended = pending is not None and pending.done
        failed = pending is not None and pending.error is not None
        time_is_up = self._schedule.due_by_time(time.monotonic() - self._last_time)
        mine = _Pulse(self._watch.received, time_is_up, ended, failed)
        pulse = self._ranks.poll(f"maybe_save({step})", mine, _agree, (_Pulse, _Pulse))
        if pulse.write_ended or pulse.write_failed:
            self._settle()
        return pulse

    def _store_in_background(self, call: str, job: Job) -> Saved:
        try:
            with self._background.meeting(call):
                return self._saver.store(self._background, job)
        except Exception as error:
            logger.error("the background save of step %d failed: %s", job.step, error)
            raise
        finally:
            if self._closed:
                self._background.close()

    def _settle(self) -> None:
        """Wait for the save in flight. It ends alike on all ranks."""
        if (pending := self._pending) is not None:
            pending.join()
            self._pending = None
            self._adopt(pending.result())

    def _adopt(self, saved: Saved) -> Checkpoint:
        self._committed, self._view = saved.checkpoint, saved.view
        return saved.checkpoint

    def _finish_mirroring(self) -> bytes:
        history = self._run.history
        assert history is not None
        history.finish_mirroring(self._ranks.progress)
        return history.view()

    def _finish_at_exit(self) -> None:
        with suppress(Exception):  # both kinds of background work log their own errors
            self._settle()
        if not self._closed and self._run.history is not None:
            with suppress(Exception):
                self._run.history.finish_mirroring(lambda: None)

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed = True
        if self._stage is not None:
            self._stage.release()
        if self._run.history is not None and self._run.history.mirror is not None:
            self._run.history.mirror.stop()
        # A save in flight goes on, as it may be the run's last, and closes its channel itself.
        self._release(error, background=self._pending is None or self._pending.done)

    def _release(self, error: BaseException | None, background: bool = True) -> None:
        self._watch.close()
        self._ranks.close(error)
        if background:
            self._background.close()


def _agree(pulses: list[_Pulse]) -> _Pulse:
    return _Pulse(
        next((each.signal for each in pulses if each.signal), 0),
        pulses[0].time_is_up,
        all(each.write_ended for each in pulses),
        any(each.write_failed for each in pulses),
    )
