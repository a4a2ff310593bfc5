"""The manager: the order of events in each public call."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal

import msgspec
import torch.distributed as dist

from distckpt.api import options
from distckpt.api.opening import open_run
from distckpt.api.options import Options
from distckpt.checkpoint import Checkpoint
from distckpt.comm.failures import Call
from distckpt.comm.group import find_group
from distckpt.comm.ranks import Ranks
from distckpt.errors import CheckpointError
from distckpt.format.manifest import count_of, step_number
from distckpt.loading.fitting import NO_CHANGES, Changes
from distckpt.loading.guard import PartialLoadGuard
from distckpt.loading.matching import LoadRequest
from distckpt.loading.pipeline import load_state
from distckpt.loading.renaming import Rename
from distckpt.loading.selection import Selection
from distckpt.process.signals import parse_signals
from distckpt.process.threads import collector_paused, in_exit_handler
from distckpt.run.coordinator import Run
from distckpt.run.history import Timeline
from distckpt.run.retention import Retention
from distckpt.saving.background import Background
from distckpt.saving.pipeline import Saved, SaveRequest, collect, store, why_busy
from distckpt.saving.plan import Plan
from distckpt.saving.schedule import Interval, Pacer, Pulse, Schedule, evaluate
from distckpt.state.adapter import Adapter, Context, Outline
from distckpt.state.optimizers.settings import Settings
from distckpt.state.registry import adapt
from distckpt.state.trainable import fingerprint_weights, marked_items, without_base
from distckpt.storage import PathLike, Storage

Metrics = Mapping[str, Any]


class CheckpointManager:
    """Saves and restores `state` under `root`. Every rank creates it and makes the same calls.

    Use it in a `with` block: call `resume()` once, then `save` or `maybe_save` between optimizer steps.

    Args:
        root: A directory or an fsspec URL, which is created.
        state: Names for the live objects, such as `{"model": model, "optimizer": optimizer}`. A load fills
            them in place. The global random generators are saved too.
        format: "sharded" is written by every rank, and "full" by rank 0 as whole tensors. "auto" is sharded
            if all ranks see the root and hold different tensors.
        keep_last: How many of the newest checkpoints stay. With no `keep_` option, nothing is deleted.
        keep_best: How many of the best by `metric` stay.
        keep_every: Checkpoints at multiples of this step stay, and `maybe_save` makes them.
        metric: The name of the metric that ranks checkpoints.
        mode: Whether the metric's lowest or highest value is best.
        slim_to: The only items that a checkpoint keeps once it stays just for `keep_best` or `keep_every`.
        save_every: When `maybe_save` saves: a number of steps, or a duration such as "15 min".
        save_on_signals: Signals, such as "SIGTERM", after which `maybe_save` saves and raises `Preempted`.
        async_save: Whether a save returns once the state is copied to host memory, and writes in the
            background.
        reuse_unchanged: Whether files of unchanged tensors are hard-linked, or copied on the server, in place
            of being written again.
        mirror: A second root that checkpoints are copied to in the background. `resume` looks in both.
        disk_copies: For a root on each node's own disk: how many disks get each shard. With 2, a run
            outlives the loss of any one node.
        on_resize: For state that differs between ranks, on a new number of them: "error" raises, and "reset"
            leaves those items as they are.
        timeout: Seconds that the storage may make no progress, or a rank be absent, before an error.
        process_group: The ranks that save together, if not all of them.
        distributed: False for a manager that this process uses alone.
        storage_options: Passed to fsspec. For two kinds of URL, give them by protocol: `{"s3": {...}}`.
        allow_pickle: Whether unsupported values are pickled. Loading those runs code from the checkpoint.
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
        slim_to: Iterable[str] | None = None,
        save_every: int | str | timedelta | None = None,
        save_on_signals: Iterable[int | str] | int | str = (),
        async_save: bool = False,
        reuse_unchanged: bool = False,
        mirror: PathLike | None = None,
        disk_copies: int | None = None,
        on_resize: Literal["error", "reset"] = "error",
        timeout: float = 600,
        process_group: dist.ProcessGroup | None = None,
        distributed: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        allow_pickle: bool = False,
    ) -> None:
        call, timeout = Call("CheckpointManager"), options.seconds(timeout)
        group = find_group(process_group, options.flag("distributed", distributed), timeout)
        self._state = state
        self._outlines: dict[str, Outline] = {}
        self._ranks = ranks = Ranks(group, timeout, call)
        with ExitStack() as on_failure:
            on_failure.callback(ranks.close)
            with ranks.meeting(call), ranks.checking_arguments():
                options.one_of("format", format, ("auto", "full", "sharded"))
                retention = Retention(
                    keep_last, keep_best, keep_every, metric, mode, options.kept_items(slim_to, state)
                )
                self._options = chosen = Options(
                    format=None if format == "auto" else format,
                    retention=retention,
                    save_every=Schedule.parse(save_every, retention.keep_every),
                    save_on_signals=parse_signals(save_on_signals),
                    async_save=options.flag("async_save", async_save),
                    reuse_unchanged=options.flag("reuse_unchanged", reuse_unchanged),
                    mirror=mirror,
                    disk_copies=count_of("disk_copies", disk_copies),
                    on_resize=options.one_of("on_resize", on_resize, options.ON_RESIZE),
                    timeout=timeout,
                    storage_options=options.storage_options(storage_options),
                    allow_pickle=options.flag("allow_pickle", allow_pickle),
                )
                adapters = self._adapters()
                for adapter in adapters.values():
                    adapter.check()
                self._settings = Settings(warns=ranks.leads)
                self._settings.follow(adapters)
                self._pacer = Pacer(ranks, chosen.save_every, chosen.save_on_signals)
                on_failure.callback(self._pacer.close, quietly=True)
                ranks.decide(chosen.as_text(), dict[str, str], options.require_same)
            second = Ranks(group, timeout, call) if chosen.async_save else None
            if second is not None:
                on_failure.callback(second.close)

            def progress() -> None:  # a save in flight has the storage to itself
                (second if second and second.call else ranks).progress()

            with ranks.meeting(call):
                with ranks.together("fingerprinting the base weights"):
                    self._base = fingerprint_weights(ranks, adapters, marked_items(state))
                self._run, self._records = open_run(ranks, root, chosen, progress)
            on_failure.pop_all()
        self._background = Background(second, self._run) if second else None
        self._guard = PartialLoadGuard()
        self._plan: Plan | None = None
        self._interval = Interval(None, time.monotonic())
        self._committed: Checkpoint | None = None
        self._resumable: int | None = None
        """The step that the run last saved or resumed, unless something else was loaded since."""
        self._stats: dict[str, float] = {}
        self._closed = False

    @collector_paused()
    def save(self, step: int, metrics: Metrics | None = None) -> Checkpoint:
        """Save the state, commit it, and prune. Every rank calls it with the same step.

        With `async_save` it returns once the state is copied, and the result's `committed` is False.
        If the state just resumed would, unchanged and with no metrics, replace an earlier step, it only
        warns, and returns the resumed checkpoint.

        Args:
            step: The number of finished steps.
            metrics: Numbers or one-element tensors, by name. Each is averaged over the ranks that give it.
        """
        call, started = Call("save", step := step_number(step)), time.perf_counter()
        ranks, background = self._begin(), self._background
        adapters = self._without_base(call) if self._base else self._intact_adapters
        request = SaveRequest(step, metrics, adapters, self._options.reuse_unchanged, self._settings.notes)
        with ranks.meeting(call, wait=False):
            collected = collect(
                ranks, self._run, request, self._plan, background.stage if background else None
            )
            self._plan = collected.plan
            checkpoint = (
                collected.record(ranks.size)
                if background
                else self._adopt(store(ranks, self._run, collected))
            )
        if background:
            background.start(call, collected)
        self._stats["pause_seconds"] = time.perf_counter() - started
        self._interval = Interval(step, time.monotonic())
        if in_exit_handler():  # nothing later would wait for the background save or the mirror
            self.wait()
        return checkpoint

    def maybe_save(self, step: int, metrics: Metrics | Callable[[], Metrics | None] | None = None) -> bool:
        """Save if `save_every` says so, and return whether it did. Every rank calls it after every step.

        After one of `save_on_signals`, it saves and raises `Preempted`.

        Args:
            step: The number of finished steps.
            metrics: As for `save`, or a function that returns them. All ranks run the function, only for a
                scheduled save, and the global random state is restored after it.
        """
        step = step_number(step)
        self._require_open()
        pulse = self._pulse(step)
        if not pulse.signal:
            if (last := self._interval.step) is None or last > step:
                self._interval = self._interval._replace(step=(last := max(step - 1, 0)))
            if not self._pacer.due(step, last, pulse) or why_busy(self._adapters()):
                return False
            self.save(step, evaluate(self._ranks, step, metrics))
            # A signal that came meanwhile need not cost another step and another save.
            if not (pulse := self._pacer.pulse(step, self._interval, self._background)).signal:
                return True
        elif step != self._resumable:
            if why_busy(self._adapters()):
                return False
            self.save(step, None if callable(metrics) else metrics)
        self.wait()
        raise self._pacer.stop(pulse.signal, step)

    def resume(self, *, strict: bool = True, keep_options: Iterable[str] | None = None) -> int:
        """Load the newest good checkpoint and return its step, or 0 if the root has none yet.

        It passes over damaged checkpoints with a warning, and raises if none is good.

        Args:
            strict: False loads what fits, and warns of the rest.
            keep_options: Optimizer options, such as "lr", that keep this script's values. A schedule goes on
                from its saved position, scaled to the new rate.
        """
        keep = options.option_names(keep_options)
        call = Call("resume", arguments=f"keep_options={sorted(keep)}" if keep else "")
        if keep:  # also in a run's first job, which loads nothing
            with self._begin().meeting(call), self._ranks.checking_arguments():
                self._settings.follow(self._adapters(), keep)
        loaded = self._load(call, None, None, strict, keep=keep)
        self._resumable = loaded.step if loaded else None
        return loaded.step if loaded else 0

    def load(
        self,
        which: int | str | Checkpoint = "latest",
        *,
        only: Iterable[str] | None = None,
        strict: bool = True,
        rename: Rename | None = None,
        allow_shape_change: Iterable[str] | None = None,
    ) -> Checkpoint:
        """Load one checkpoint, with no fallback. A save after loading an older one rolls the run back.

        Args:
            which: A step, a `Checkpoint`, "latest" or "best".
            only: The names of the items to load. No other is read or changed, and neither is the random
                state.
            strict: False loads what fits, and lists the rest in the result's `missing`, `unexpected` and
                `mismatched`.
            rename: Maps prefixes of saved module keys to live ones, or to None to drop them. The longest
                match counts. It may also be a function of the saved key.
            allow_shape_change: Globs of live keys that may have another shape. The part that both shapes
                share is loaded, and that parameter's optimizer state starts afresh.
        """
        which, names = options.which_checkpoint(which), options.item_names(only)
        call = Call("load", arguments=f"{which!r}, only={sorted(names)}" if names else repr(which))
        loaded = self._load(call, which, names, strict, options.changes(rename, allow_shape_change))
        assert loaded is not None
        return loaded

    def checkpoints(self) -> list[Checkpoint]:
        """The run's committed checkpoints, oldest first, as rank 0 saw them at the last collective call."""
        return msgspec.msgpack.decode(self._records, type=list[Checkpoint])

    def latest(self) -> Checkpoint | None:
        """The last of `checkpoints()`."""
        return next(reversed(self.checkpoints()), None)

    def best(self) -> Checkpoint | None:
        """The best of `checkpoints()` by `metric`."""
        return next(iter(self._options.retention.ranked(self.checkpoints())), None)

    def stats(self) -> dict[str, float]:
        """Numbers on the last save and load, under `checkpoint/` keys, ready for a logger. Never waits.

        `pause_seconds`, `save_seconds`, `bytes_written` and `load_seconds` appear once they are known. With a
        mirror, rank 0 also has `mirror_lag_steps`.
        """
        stats, latest = dict(self._stats), self._committed
        if saved := self._background.peek() if self._background else None:
            stats |= {"save_seconds": saved.seconds, "bytes_written": saved.bytes_written}
            latest = saved.checkpoint
        if latest and self._run.leader and (mirror := self._run.leader.history.mirror):
            mirrored = Timeline(mirror.entries).live
            stats["mirror_lag_steps"] = abs(latest.step - (mirrored[-1].step if mirrored else 0))
        return {f"checkpoint/{name}": float(value) for name, value in stats.items()}

    def wait(self) -> Checkpoint | None:
        """Finish background work, raise its errors, and return the checkpoint last committed."""
        if not self._closed:
            ranks = self._begin()
            if self._run.mirror is not None:
                with ranks.meeting(Call("wait", patient=True)):
                    self._records = ranks.on_leader(
                        "mirroring", lambda: self._run.coordinator.finish_mirroring(ranks.progress), bytes
                    )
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
        context = Context(self._ranks.rank, self._ranks.size, self._options.allow_pickle, self._outlines)
        return adapt(self._state, context)

    def _intact_adapters(self) -> dict[str, Adapter]:
        if self._guard.overwritten:
            self._guard.require_intact()
        return self._adapters()

    def _without_base(self, call: Call) -> Callable[[], dict[str, Adapter]]:
        with self._ranks.meeting(call), self._ranks.together("comparing the base weights"):
            adapters = self._intact_adapters()
            now = fingerprint_weights(self._ranks, adapters, self._base, only_frozen=True)
        return lambda: without_base(adapters, self._base, now)

    def _begin(self) -> Ranks:
        """Start a collective call: nothing of this rank's may still be under way."""
        self._require_open()
        self._ranks.flush()
        self._run.wake()
        self._settle()
        return self._ranks

    def _require_open(self) -> None:
        if self._closed:
            raise CheckpointError(
                "this manager is closed. Make the call inside its `with` block, or open a new one."
            )

    def _pulse(self, step: int) -> Pulse:
        pulse, background = self._pacer.pulse(step, self._interval, self._background), self._background
        if background and (pulse.signal or pulse.write_ended or pulse.write_failed):
            background.stop_watching()
            self._settle()
        return pulse

    def _load(
        self,
        call: Call,
        which: int | str | None,
        only: list[str] | None,
        strict: bool,
        changes: Changes = NO_CHANGES,
        keep: list[str] | None = None,
        elsewhere: Storage | None = None,
    ) -> Checkpoint | None:
        """`elsewhere` is a checkpoint or a root to load from, in place of the run's own."""

        def adapters() -> dict[str, Adapter]:
            return self._settings.follow(self._adapters(), keep or ())

        request = LoadRequest(
            adapters, only, options.flag("strict", strict), self._options.on_resize, changes
        )
        ranks, run = self._begin(), self._run
        selection = Selection(run.leader.history, which, self._options.retention) if run.leader else None
        if elsewhere is not None:
            run = Run(ranks.bounded(elsewhere.within(ranks.timeout)), None, None, None)
            with ranks.meeting(call), ranks.checking_arguments():
                selection = Selection.at(run.root) if ranks.leads else None
        self._resumable, started = None, time.perf_counter()
        loaded, records = load_state(ranks, call, run, selection, request, self._guard)
        if elsewhere is None:
            self._records = records
        if loaded is not None:
            self._settings.after_load(self._adapters(), keep)
            self._stats["load_seconds"] = time.perf_counter() - started
        if only is None:
            self._interval = Interval(loaded.step if loaded else 0, time.monotonic())
        return loaded

    def _settle(self) -> None:
        if self._background and (saved := self._background.take()):
            self._adopt(saved)

    def _adopt(self, saved: Saved) -> Checkpoint:
        self._committed, self._records, self._resumable = (
            saved.checkpoint,
            saved.records,
            saved.checkpoint.step,
        )
        self._stats |= {"save_seconds": saved.seconds, "bytes_written": saved.bytes_written}
        return saved.checkpoint

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self._ranks.close(error)
            (self._background or self._run).close(finish_mirroring=not isinstance(error, KeyboardInterrupt))
        finally:
            self._pacer.close(quietly=error is not None)
