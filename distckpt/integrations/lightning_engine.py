"""A manager in the place of Lightning's own saving and loading, for one `fit`.

Lightning saves in the middle of its hooks, and guesses at a restart which of them had run. Here a
`ModelCheckpoint` only asks for a save. It is made once the batch or the epoch is wholly over, and a resumed
run goes on from just there, with Lightning's own logic for restarts switched off.
"""

import signal
from collections.abc import Callable
from typing import Any

import torch

from distckpt.integrations.engine import Engine, replaced
from distckpt.integrations.lightning_data import DataPosition
from distckpt.integrations.lightning_state import (
    TrainerItem,
    gradients,
    set_gradients,
    training_items,
    uses_fsdp1,
)
from distckpt.process.signals import parse_signals
from distckpt.state.hooked import Hooked

Method = Callable[..., Any]


class Fit:
    """Each method with the argument `plain` is a hook, and gets Lightning's own method there."""

    def __init__(self, pl: Any, trainer: Any, engine: Engine, savers: list[Any]) -> None:
        """`savers` are the `ModelCheckpoint` callbacks that are taken over."""
        self._pl, self._trainer, self._engine, self._savers = pl, trainer, engine, savers
        self._loop = loop = trainer.fit_loop
        self._position = DataPosition(trainer)
        self._item, self._data = TrainerItem(trainer), Hooked(self._gather_data)
        self._resumed: dict[str, Any] | None = None
        """The loaded data item, until the first batch."""
        self._wanted = self._mid_epoch = self._accumulating = self._stopped_mid_epoch = False
        self._stale: dict[str, Any] = {}
        """The metrics as they were before the latest step."""
        for saver in savers:
            engine.hook(saver, "_save_topk_checkpoint", self._request)
            engine.hook(saver, "_save_last_checkpoint", lambda *_: None)
        engine.hook(trainer._signal_connector, "register_signal_handlers", self._keep_signals)
        engine.hook(loop, "_load_combined_loader_states", self._set_up_data)
        engine.hook(loop, "on_advance_start", self._begin_epoch)
        engine.hook(loop, "on_advance_end", self._end_epoch)
        engine.hook(loop.epoch_loop, "reset", self._reset_batches)
        engine.hook(loop.epoch_loop, "on_run_start", self._begin_batches)
        engine.hook(loop.epoch_loop, "advance", self._batch)
        engine.hook(loop.epoch_loop, "on_advance_end", self._end_batch)

    def start(self, resumes: bool, which: str | None, plain: Method) -> None:
        """Once Lightning has set everything up, and restored any checkpoint of its own."""
        plain()
        trainer, engine = self._trainer, self._engine
        model = {"model": trainer.strategy.model}
        engine.open(model | training_items(trainer) | {"trainer": self._item, "data": self._data})
        if resumes:
            engine.resume(which)
            self._restore()
        else:
            engine.begin_at(trainer.global_step, trainer.is_global_zero)

    def _restore(self) -> None:
        trainer, loop = self._trainer, self._loop
        self._item.restore()
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each.on_iteration_done()
        # Lightning leaves it out of a resume too. It would clear the metrics.
        self._engine.enter_context(replaced(trainer, "num_sanity_val_steps", 0))
        self._resumed = data = self._data.loaded
        trainer.callback_metrics.update(
            {name: torch.as_tensor(each) for name, each in data["metrics"].items()}
        )
        trainer.should_stop = data["stopping"] and any(
            each.stopped_epoch
            or each.wait_count >= each.patience
            or getattr(each, "stopping_reason_message", None)  # a threshold, met in epoch 0
            for each in trainer.early_stopping_callbacks
        )
        for saver in self._savers:
            saver._last_global_step_saved = trainer.global_step
        point_at_best(self._engine, self._savers)

    def _gather_data(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "mid_epoch": self._mid_epoch,
            "position": self._position.state_dict(self._mid_epoch),
            "validation": self._position.validation(),
            "loaders_made_in": self._loop._last_train_dl_reload_epoch,
            "gradients": gradients(trainer) if self._accumulating else None,
            "metrics": {name: each.detach().cpu() for name, each in self._scalars().items()},
            "stopping": bool(trainer.should_stop),
        }

    def _scalars(self) -> dict[str, torch.Tensor]:
        metrics = self._trainer.callback_metrics
        return {name: each for name, each in metrics.items() if torch.is_tensor(each) and each.numel() == 1}

    def _keep_signals(self, plain: Method) -> None:
        """Lightning's handler of SIGTERM runs a collective at any moment, and stops without a save."""
        ours = {
            each: signal.getsignal(each) for each in parse_signals(self._engine.options["save_on_signals"])
        }
        plain()
        for number, handler in ours.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)
            self._trainer._signal_connector._original_handlers.pop(number, None)

    def _request(self, plain: Method, trainer: Any, candidates: Any) -> None:
        saver = plain.__self__  # type: ignore[attr-defined]
        saver._last_global_step_saved = trainer.global_step
        self._wanted |= saver.monitor is not None or self._engine.options.get("save_every") is None

    def _set_up_data(self, plain: Method) -> None:
        plain()
        self._position.note_setup()

    def _begin_epoch(self, plain: Method) -> None:
        trainer, loop, saved = self._trainer, self._loop, self._resumed
        self._stopped_mid_epoch = False
        if saved is not None:
            loop._last_train_dl_reload_epoch = saved["loaders_made_in"]
            self._position.return_validation(saved["validation"])
            if saved["gradients"] and self._position.fits(saved["position"]):
                set_gradients(trainer, saved["gradients"])
            if saved["mid_epoch"]:
                # As in Lightning's own resume, on_train_epoch_start is not called a second time.
                loop._restart_stage = self._pl.loops.fit_loop.RestartStage.RESTARTED_MID_EPOCH
                stateless = self._pl.callbacks.ProgressBar, self._pl.callbacks.GradientAccumulationScheduler
                for callback in trainer.callbacks:
                    if isinstance(callback, stateless):
                        callback.on_train_epoch_start(trainer, trainer.lightning_module)
            else:
                self._resumed = None
                self._position.return_between_epochs(saved["position"])
                self._engine.release_rng()
        plain()

    def _reset_batches(self, plain: Method) -> None:
        if self._resumed is None:
            plain()

    def _begin_batches(self, plain: Method, fetcher: Any) -> None:
        self._position.begin_epoch(plain, fetcher)
        if self._resumed is not None:
            self._position.return_mid_epoch(self._resumed["position"])
            self._resumed = None
            self._engine.release_rng()

    def _batch(self, plain: Method, fetcher: Any) -> None:
        step, self._stale = self._trainer.global_step, self._scalars()
        self._position.before_batch()
        plain(fetcher)
        self._accumulating = self._trainer.global_step == step

    def _end_batch(self, plain: Method, fetcher: Any) -> None:
        plain(fetcher)
        if self._loop.epoch_loop._num_ready_batches_reached():
            return  # the save waits for the epoch's hooks and schedulers
        self._stopped_mid_epoch = stops = self._stops()
        # FSDP1's gradients cannot be put back, so there a save waits for the step.
        if not self._accumulating or ((self._wanted or stops) and not uses_fsdp1(self._trainer)):
            self._pause(mid_epoch=True, is_last=stops)

    def _end_epoch(self, plain: Method) -> None:
        plain()
        trainer = self._trainer
        # Lightning counts such an epoch as done. From the save before, a longer run can finish it.
        if not self._stopped_mid_epoch:
            self._position.end_epoch()
            self._wanted |= not self._savers and self._engine.options.get("save_every") is None
            self._pause(
                mid_epoch=False, is_last=self._stops() or 0 <= trainer.max_epochs <= trainer.current_epoch
            )

    def _stops(self) -> bool:
        trainer = self._trainer
        return bool(
            0 <= trainer.max_steps <= trainer.global_step
            or (trainer.should_stop and self._loop._can_stop_early)
        )

    def _pause(self, mid_epoch: bool, is_last: bool) -> None:
        self._mid_epoch, wanted, self._wanted = mid_epoch, self._wanted or is_last, False
        # A value that was logged before the latest step says nothing about these weights.
        metrics = {name: each for name, each in self._scalars().items() if each is not self._stale.get(name)}
        saved = self._engine.after_step(self._trainer.global_step, metrics, wanted)
        if is_last:
            self._engine.manager.wait()
        if stats := self._engine.new_stats():
            for logger in self._trainer.loggers:
                logger.log_metrics(stats, self._trainer.global_step)
        if saved:
            point_at_best(self._engine, self._savers)


def point_at_best(engine: Engine, savers: list[Any]) -> None:
    """Also after each load: a checkpoint has the paths that these callbacks knew before it was saved."""
    manager = engine.manager
    if (latest := manager.latest()) is None:
        return
    for saver in savers:
        saver.last_model_path = latest.path
        best = manager.best() or (None if saver.monitor else latest)
        if best is None:
            continue
        score = best.metrics.get(engine.options.get("metric") or "")
        if score is not None and is_own_file(saver) and saver.best_model_score is not None:
            sign = 1 if saver.mode == "min" else -1
            if sign * float(saver.best_model_score) <= sign * score:
                continue  # from the time before the run was attached
        saver.best_model_path = best.path
        saver.best_model_score = None if score is None else torch.tensor(score)


def is_own_file(saver: Any) -> bool:
    """Whether a `ModelCheckpoint`'s best is a file that Lightning wrote."""
    return bool(saver.best_model_path.endswith(saver.FILE_EXTENSION))
