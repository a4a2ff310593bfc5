"""A manager in the place of the Hugging Face Trainer's own saving and loading.

Every use of the Trainer's private methods is here. The Trainer works out where to go on from a
`trainer_state.json`, so a resume hands it a scratch folder with that one file.
"""

import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import transformers
from accelerate.data_loader import DataLoaderAdapter
from transformers import EarlyStoppingCallback, Trainer, TrainerState
from transformers.trainer_callback import ExportableState

from distckpt.convert.foreign.folders import TRAINER_STATE, evaluated
from distckpt.errors import CheckpointNotFoundError
from distckpt.integrations.engine import Engine, has_workers, replaced, require_methods, unsupported_release
from distckpt.integrations.trainer_output import newest_good
from distckpt.process.places import open_directory
from distckpt.state.accelerate.position import Position
from distckpt.state.declared import Replicated
from distckpt.state.hooked import Hooked
from distckpt.state.trainable import Trainable
from distckpt.storage import PathLike

logger = logging.getLogger("distckpt")

_METHODS = {
    "_save_checkpoint": ("model", "trial"),
    "_load_from_checkpoint": ("resume_from_checkpoint",),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_load_scaler": ("checkpoint",),
    "_load_rng_state": ("checkpoint",),
    "_load_best_model": (),
    "_determine_best_metric": ("metrics",),
    "_maybe_log_save_evaluate": ("tr_loss",),
    "get_batch_samples": ("epoch_iterator",),
    "set_initial_training_values": ("args", "dataloader"),
}
_SPLIT_LOOP = {
    "_init_training_state": ("max_steps", "num_update_steps_per_epoch"),
    "_prepare_for_training": ("max_steps", "train_dataloader", "resume_from_checkpoint"),
}
"""The releases that have these read `trainer_state.json` before there is an optimizer to load."""
_OF_THE_SCRIPT = ("logging_steps", "eval_steps", "save_steps", "train_batch_size", "max_steps")
_OF_THIS_JOB = ("num_train_epochs", "is_local_process_zero", "is_world_process_zero")

Method = Callable[..., Any]


def check_release() -> None:
    split = _SPLIT_LOOP if any(hasattr(Trainer, name) for name in _SPLIT_LOOP) else {}
    require_methods("transformers", transformers.__version__, Trainer, _METHODS | split)


class _Base(Trainer):
    """Comes between a subclass and `Trainer`, so that what the subclass adds to these methods still runs."""

    _distckpt_run: "Run | None" = None

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._distckpt_run is None:
            super()._save_checkpoint(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not (self._distckpt_run and self._distckpt_run.scratch):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._distckpt_run and self._distckpt_run.scratch:
            self._distckpt_run.load()
        else:
            super()._load_optimizer_and_scheduler(checkpoint)


def install(trainer: Any, settings: Callable[[], tuple[PathLike, Mapping[str, Any]]]) -> None:
    """`settings` gives the root and the options, at each call of `train`."""
    kind = type(trainer)

    def train(
        self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if trial is not None:
            raise ValueError("the trials of a search would resume one another. Search without attach.")
        with Engine(*settings()) as engine:
            folder = Run(self, engine).choose(resume_from_checkpoint)
            return kind.train(self, folder, *((trial, *args) if args else ()), **kwargs)

    members = {"train": train, "__module__": kind.__module__}
    trainer.__class__ = type(kind.__name__, (_Base,) if kind is Trainer else (kind, _Base), members)


def is_installed(trainer: Any) -> bool:
    return isinstance(trainer, _Base)


@dataclass
class _Place:
    epoch: int = 0
    steps: int = 0
    """The optimizer's steps in this epoch."""


class Run:
    """One call of `train`."""

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._trainer, self._engine = trainer, engine
        self.scratch: str | None = None
        """The folder that the Trainer believes it resumes from, if the checkpoint is ours."""
        self._url: str | None = None
        self._progress, self._data = Hooked(self._gather_progress), Hooked(self._gather_data)
        self._place = _Place()
        self._position: Position | None = None
        self._trainer_skips = False
        """In this epoch the Trainer draws from a loader of its own, which has passed over some batches."""
        self._rest_of_epoch: Iterator[Any] | None = None
        self._prepared: Any = None
        self._loss: Any = 0.0
        self._carried_loss = 0.0
        self._wanted = self._is_best = self._epoch_ended = False
        handler = trainer.callback_handler
        engine.enter_context(replaced(trainer, "_distckpt_run", self))
        # It has become keep_last. Left set, it has the Trainer delete folders of its own at the end.
        engine.enter_context(replaced(trainer.args, "save_total_limit", None))
        engine.hook(trainer, "set_initial_training_values", self._note_schedule)
        engine.hook(trainer, "get_batch_samples", self._next_batches)
        engine.hook(trainer, "_determine_best_metric", self._note_best)
        engine.hook(trainer, "_maybe_log_save_evaluate", self._after_step)
        engine.hook(trainer, "_load_best_model", self._load_best)
        engine.hook(handler, "on_train_begin", self._begin)
        engine.hook(handler, "on_epoch_begin", self._begin_epoch)
        engine.hook(handler, "on_epoch_end", self._end_epoch)
        engine.hook(handler, "on_log", self._log)

    def choose(self, given: Any) -> str | None:
        """What the Trainer gets as `resume_from_checkpoint`."""
        trainer, engine = self._trainer, self._engine
        if given and given is not True:
            if (url := engine.ours(given)) is None:
                return os.fspath(given)  # type: ignore[no-any-return]
            self._url = url
        elif not engine.has_checkpoints():
            output = trainer.args.output_dir
            own = engine.on_leader(
                "verifying checkpoints",
                lambda ranks: newest_good(
                    open_directory(output, None, ranks.storage_threads), ranks.progress
                ),
            )
            if own is None and given:
                raise CheckpointNotFoundError(
                    f"resume_from_checkpoint=True, but neither {engine.root} nor {output} has a checkpoint. "
                    "Leave it out: train() resumes by itself where it can."
                )
            return own
        self.scratch = engine.enter_context(tempfile.TemporaryDirectory(prefix="distckpt-"))
        TrainerState().save_to_json(os.path.join(self.scratch, TRAINER_STATE))
        engine.enter_context(replaced(trainer.args, "eval_on_start", False))
        engine.hook(trainer, "_load_rng_state", lambda *_: engine.release_rng())
        if hasattr(trainer, "_init_training_state"):
            engine.hook(trainer, "_init_training_state", self._prepare_first)
            engine.hook(trainer, "_prepare_for_training", lambda plain, *args: self._prepared or plain(*args))
        if hasattr(trainer, "get_resumed_dataloader"):
            engine.hook(trainer, "get_resumed_dataloader", self._resumed_loader)
        return self.scratch

    def load(self) -> None:
        """Load all of the state, and write down for the Trainer where to go on."""
        trainer = self._trainer
        self._open()
        self._engine.resume(self._url)
        saved = self._progress.loaded
        fresh = vars(trainer.state) | {"max_steps": self._max_steps}
        known = {name: value for name, value in saved["state"].items() if name in fresh}
        state = TrainerState(**known | {name: fresh[name] for name in _OF_THE_SCRIPT})
        self._restore_callbacks(state.stateful_callbacks)
        self._place = self._find_place(state.global_step)
        # The Trainer divides this by the steps of an epoch. `_begin` puts the true count back.
        state.global_step = self._place.epoch * self._steps_per_epoch + self._place.steps
        state.best_model_checkpoint = None
        state.save_to_json(os.path.join(self.scratch or "", TRAINER_STATE))

    def _open(self) -> None:
        trainer = self._trainer
        is_peft = getattr(trainer.model, "peft_config", None)
        state = {
            "model": Trainable(trainer.model_wrapped) if is_peft else trainer.model_wrapped,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "accelerator": trainer.accelerator,
            "trainer": Replicated(self._progress),
            "data": self._data,
        }
        if getattr(trainer.args, "sync_ref_model", False):  # TRL then moves it towards the model
            state["ref_model"] = trainer.ref_model
        self._engine.open(state)

    def _gather_progress(self) -> dict[str, Any]:
        trainer = self._trainer
        stateful: list[Any] = [
            each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)
        ]
        callbacks = TrainerState(stateful_callbacks=[*stateful, trainer.control]).stateful_callbacks
        state = {k: v for k, v in vars(trainer.state).items() if k not in _OF_THIS_JOB}
        return {
            "state": json.loads(json.dumps(state | {"stateful_callbacks": callbacks})),
            "place": dict(vars(self._place)),
            "samples_per_step": trainer.get_total_train_batch_size(trainer.args),
            "last_logged": getattr(trainer, "_globalstep_last_logged", 0),
        }

    def _gather_data(self) -> dict[str, Any]:
        position = None if self._trainer_skips else self._position
        kept = getattr(self._trainer, "_eval_dataloaders", {})
        return {
            "position": position and position.state_dict(),
            "world_size": self._trainer.args.world_size,
            "unlogged_loss": float(self._loss),
            "flos": self._trainer.current_flos,
            "eval_workers": [key for key, each in kept.items() if has_workers(_unwrapped(each))],
        }

    def _restore_callbacks(self, saved: Any) -> None:
        """In place, so that they keep their order and the script's arguments."""
        pending = {name: list(each) if isinstance(each, list) else [each] for name, each in saved.items()}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState) and (states := pending.get(type(callback).__name__)):
                for name, value in states.pop(0).get("attributes", {}).items():
                    setattr(callback, name, value)

    def _find_place(self, step: int) -> _Place:
        trainer, saved, data = self._trainer, self._progress.loaded, self._data.loaded
        if step >= self._max_steps or any(
            each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
            for each in trainer.callback_handler.callbacks
            if isinstance(each, EarlyStoppingCallback)
        ):
            return _Place(self._epochs)  # the run had finished
        place, samples = _Place(**saved["place"]), trainer.get_total_train_batch_size(trainer.args)
        if samples != saved["samples_per_step"] or place.steps >= self._steps_per_epoch:
            place = _Place(*divmod(step, self._steps_per_epoch))
            logger.warning(
                "an epoch has another number of steps than when step %d was saved, so some samples are "
                "repeated or left out. A step took %d samples and now takes %d; gradient_accumulation_steps "
                "can make up for a new number of ranks.",
                *(step, saved["samples_per_step"], samples),
            )
        elif trainer.args.ignore_data_skip and place.steps:
            return _Place(place.epoch)
        elif (
            self._position
            and data["position"]
            and (data["world_size"], data["position"]["layout"])
            == (trainer.args.world_size, self._position.layout())
        ):
            self._position.load_state_dict(data["position"])
            self._rest_of_epoch = _lazily(self._loader) if place.steps else None
            return place
        elif place.steps and not self._position:
            logger.warning(
                "accelerate has not prepared the training loader, so the rest of this epoch may come in "
                "another order. Return accelerator.prepare(loader) from get_train_dataloader."
            )
        self._trainer_skips = place.steps > 0
        return place

    # Each of the hooks that follow gets the Trainer's own method as `plain`.

    def _note_schedule(self, plain: Method, args: Any, dataloader: Any, *rest: Any) -> Any:
        values = plain(args, dataloader, *rest)
        self._epochs, self._steps_per_epoch, self._max_steps = values[0], values[1], values[-1]
        self._loader = dataloader
        if isinstance(getattr(dataloader, "dataloader", dataloader), DataLoaderAdapter):
            self._position = Position(dataloader)
        return values

    def _prepare_first(self, plain: Method, *args: Any) -> Any:
        trainer = self._trainer
        plain(*args[:3], None, *args[4:])
        self._prepared = trainer._prepare_for_training(self._max_steps, self._loader, self.scratch)
        return plain(*args)

    def _resumed_loader(self, plain: Method, loader: Any, count: int) -> Any:
        if self._rest_of_epoch is None:
            return plain(loader, count)
        self._rest_of_epoch = None
        return loader

    def _begin(self, plain: Method, *args: Any) -> Any:
        trainer, saved = self._trainer, self._progress.loaded
        state = trainer.state
        if self.scratch is None:
            self._open()
            self._engine.begin_at(state.global_step, trainer.is_world_process_zero())
            self._place = _Place(*divmod(state.global_step, self._steps_per_epoch))
            if trainer.args.ignore_data_skip:
                self._place.steps = 0
            self._trainer_skips = self._place.steps > 0
        elif saved is None:
            raise unsupported_release("transformers", transformers.__version__, "train() loaded nothing")
        else:
            state.global_step = trainer._initial_global_step = saved["state"]["global_step"]
            state.best_model_checkpoint = saved["state"]["best_model_checkpoint"]
            trainer._globalstep_last_logged = saved["last_logged"]
            trainer.current_flos = self._data.loaded["flos"]
            self._carried_loss = self._data.loaded["unlogged_loss"]
            trainer._total_loss_scalar -= self._carried_loss  # train_loss is that of this call's steps
            if hasattr(trainer, "_tr_loss"):
                self._add_carried_loss(trainer._tr_loss)
            self._point_at_best()
            self._start_eval_workers(self._data.loaded["eval_workers"])
        self._step = state.global_step
        return plain(*args)

    def _start_eval_workers(self, keys: list[str]) -> None:
        trainer, sets = self._trainer, self._trainer.eval_dataset
        for key in keys if sets is not None and trainer.args.dataloader_persistent_workers else ():
            if key in (sets if isinstance(sets, dict) else ("eval",)):
                iter(_unwrapped(trainer.get_eval_dataloader(key if isinstance(sets, dict) else None)))

    def _add_carried_loss(self, loss: Any) -> None:
        if self._carried_loss:
            loss += self._carried_loss
            self._carried_loss = 0.0

    def _begin_epoch(self, plain: Method, *args: Any) -> Any:
        self._epoch_ended = False
        if not self._place.steps:
            self._engine.release_rng()
        return plain(*args)

    def _next_batches(self, plain: Method, epoch_iterator: Any, *args: Any) -> Any:
        if not self._trainer_skips:
            self._engine.release_rng()
        return plain(self._rest_of_epoch or epoch_iterator, *args)

    def _end_epoch(self, plain: Method, args: Any, state: Any, control: Any) -> Any:
        self._epoch_ended = True
        if not control.should_training_stop or self._place.steps >= self._steps_per_epoch:
            self._place, self._trainer_skips, self._rest_of_epoch = _Place(self._place.epoch + 1), False, None
            if self._position:
                self._position.end_epoch()
        return plain(args, state, control)

    def _log(self, plain: Method, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> Any:
        """Timings go to the loggers, and stay out of `log_history`, which a resume brings back exactly."""
        stats = self._engine.new_stats()
        return plain(args, state, control, {**logs, **stats} if stats else logs, **kwargs)

    def _note_best(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        if is_best := plain(*args, **kwargs):
            self._trainer.state.best_global_step = self._trainer.state.global_step
            self._is_best = True
        return is_best

    def _after_step(self, plain: Method, tr_loss: Any, *rest: Any, **kwargs: Any) -> None:
        """The Trainer calls this after each step, and once more after each epoch."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        args, state = trainer.args, trainer.state
        self._place.steps += not self._epoch_ended
        self._add_carried_loss(tr_loss)
        self._loss = tr_loss
        with replaced(handler, "on_save", self._note_wanted):
            plain(tr_loss, *rest, **kwargs)
        stops = trainer.control.should_training_stop
        ends_epoch = stops or trainer.control.should_epoch_stop or self._place.steps >= self._steps_per_epoch
        if ends_epoch and not self._epoch_ended:
            return  # a run that resumed from here would miss the epoch's callbacks and its evaluation
        paced = self._engine.options.get("save_every") is not None
        is_last = stops or self._place.epoch >= self._epochs
        wanted = (
            self._wanted
            or (self._is_best and args.load_best_model_at_end)
            or (is_last and (paced or args.save_strategy != "no") and state.global_step > self._step)
        )
        self._wanted = self._is_best = False
        saved = self._engine.after_step(state.global_step, self._metrics(), wanted)
        if is_last:
            self._engine.manager.wait()
        if saved or is_last:
            self._point_at_best()
        if saved:
            trainer.control = handler.on_save(args, state, trainer.control)

    def _note_wanted(self, args: Any, state: Any, control: Any) -> Any:
        scheduled = (
            args.save_strategy == "epoch"
            if self._epoch_ended
            else args.save_strategy == "steps"
            and state.save_steps
            and not state.global_step % state.save_steps
        )
        self._wanted |= not scheduled or self._engine.options.get("save_every") is None
        control.should_save = False
        return control

    def _metrics(self) -> dict[str, float]:
        state = self._trainer.state
        start = len(state.log_history)
        while start and state.log_history[start - 1].get("step") == state.global_step:
            start -= 1
        return evaluated(state.log_history[start:], state.global_step)

    def _best(self) -> str | None:
        step = self._trainer.state.best_global_step
        return next((each.path for each in self._engine.manager.checkpoints() if each.step == step), None)

    def _point_at_best(self) -> None:
        """In a run begun without us, it may stay one of the Trainer's own folders."""
        state = self._trainer.state
        state.best_model_checkpoint = self._best() or state.best_model_checkpoint

    def _load_best(self, plain: Method) -> None:
        engine, state = self._engine, self._trainer.state
        if url := self._best() or engine.ours(state.best_model_checkpoint):
            engine.load(url, only=["model"])
        else:
            plain()


def _unwrapped(loader: Any) -> Any:
    return getattr(getattr(loader, "dataloader", loader), "base_dataloader", loader)


def _lazily(loader: Any) -> Iterator[Any]:
    yield from loader
