"""The Hugging Face Trainer: a manager as its engine, or seals on its folders. See docs/integrations.md."""

import errno
import logging
import os
import sys
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from distckpt.api import options
from distckpt.comm.failures import Call
from distckpt.comm.group import find_group
from distckpt.comm.ranks import Ranks, connected
from distckpt.convert.foreign.folders import TRAINER_FOLDER, evaluated
from distckpt.convert.foreign.seal import checksum_of, folder_name
from distckpt.errors import CheckpointPathError, name_ranks
from distckpt.format.foreign.source import Source, os_errors
from distckpt.format.manifest import FileEntry
from distckpt.format.reporting import Meter
from distckpt.integrations import engine, trainer_engine
from distckpt.integrations.trainer_output import Output, newest_good
from distckpt.process.places import in_time, open_directory
from distckpt.run import probe
from distckpt.run.retention import Retention
from distckpt.storage import PathLike, Storage, posix, require_directory

__all__ = ["CheckpointCallback", "attach", "latest_checkpoint"]

logger = logging.getLogger("distckpt")


def attach(trainer: Trainer, root: PathLike | None = None, **options: Any) -> None:
    """Make `trainer.train()` resume by itself, save through a `CheckpointManager`, and save on SIGTERM.

    Args:
        trainer: A `transformers.Trainer` or a subclass, such as TRL's.
        root: A directory or URL for the checkpoints. The default is `output_dir`.
        **options: Those of `CheckpointManager`, and `strict` and `keep_options` of its `resume`. The
            schedule, retention and metric follow the `TrainingArguments` unless given.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach takes a transformers.Trainer, not {type(trainer).__name__}.")
    if trainer_engine.is_installed(trainer):
        raise ValueError("attach has been called on this Trainer already. Give all options in one call.")
    trainer_engine.check_release()
    engine.check_names(options)

    def settings() -> tuple[PathLike, dict[str, Any]]:
        _refuse_settings(trainer)
        return trainer.args.output_dir or "" if root is None else root, _options(trainer.args, options)

    settings()
    trainer_engine.install(trainer, settings)


def latest_checkpoint(output_dir: PathLike, *, timeout: float = 600, distributed: bool = True) -> str | None:
    """The newest `checkpoint-N` folder that verifies, for `resume_from_checkpoint`; None in a new run.

    It warns of the damaged and unfinished folders that it passes over, and raises `CorruptCheckpointError` if
    none is good. Once there is a process group, every rank calls it and rank 0 alone reads the files.

    Args:
        output_dir: The Trainer's.
        timeout: Seconds that a rank may be absent before an error.
        distributed: False if this process makes the call alone.
    """
    call = Call("latest_checkpoint")
    has_group = (dist.is_available() and dist.is_initialized()) or "torch_xla" in sys.modules
    together = options.flag("distributed", distributed) and has_group
    with connected(call, None, together, options.seconds(timeout)) as ranks, ranks.meeting(call):
        newest: str | None = ranks.on_leader(
            "verifying checkpoints", lambda: newest_good(_open(ranks, output_dir), ranks.progress), str | None
        )
    return newest


class CheckpointCallback(TrainerCallback):
    """Checks and seals each folder that the Trainer saves, and takes over rotation. List it last.

    A folder is refused if it has no weights, tensors without storage, a file cut short, a missing shard, no
    `trainer_state.json`, or no optimizer state unless `save_only_model` is set.

    Args:
        keep_last: How many of the newest folders stay. With no `keep_` option, no sealed one is removed.
        keep_best: How many of the best by `metric` stay.
        metric: An evaluation metric, with or without `eval_`.
        mode: Whether its lowest or highest value is best.
    """

    def __init__(
        self,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
    ) -> None:
        self._retention = Retention(keep_last, keep_best, None, _with_prefix(metric), mode)
        self._run: _Run | None = None

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        _check_arguments(args, self._retention)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.on_train_end(args, state, control)
        _check_arguments(args, self._retention)
        if state.is_hyper_param_search:
            raise ValueError("CheckpointCallback cannot tell where a trial saves. Remove it for the search.")
        self._run = _Run(args, state.global_step, self._retention)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._follow_jit(args, state, control)
        if self._run is not None:
            self._run.withdraw()

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._follow_jit(args, state, control)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._follow_jit(args, state, control)
        if self._run is not None and control.should_save and not control.should_evaluate:
            self._run.announce(state.global_step, is_certain=True)

    on_epoch_end = on_step_end

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # With this strategy the Trainer makes up its mind only after the callbacks.
        saves_if_best = args.save_strategy == "best"
        if self._run is not None and (control.should_save or saves_if_best):
            self._run.announce(state.global_step, is_certain=not saves_if_best)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._run is not None:
            self._run.seal(args, state)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def _follow_jit(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        """The Trainer's own callback comes first in each of these events, and asks to stop if it saved."""
        if self._run and control.should_training_stop and getattr(args, "enable_jit_checkpoint", False):
            self._run.unseal_if_rewritten(state.global_step)


class _Run:
    """One call of `train`. All ranks announce and seal together."""

    def __init__(self, args: TrainingArguments, start: int, retention: Retention) -> None:
        call, timeout = Call("trainer.train"), options.seconds(args.ddp_timeout)
        self._retention = retention
        self._announced: int | None = None
        self._has_warned = False
        self._ranks = ranks = Ranks(find_group(None, args.world_size > 1, timeout), timeout, call)
        try:
            with ranks.meeting(call):
                with ranks.checking_arguments():
                    self._storage = _open(ranks, args.output_dir or "", for_writing=True)
                self._require_shared()
                ranks.on_leader("looking at output_dir", lambda: self._begin(start))
        except BaseException:
            ranks.close()
            raise

    def announce(self, step: int, is_certain: bool) -> None:
        if self._announced != step:
            self._ranks.flush()
            with self._ranks.meeting(Call("CheckpointCallback.on_step_end", step)):
                self._ranks.on_leader("announcing the save", lambda: self._output.announce(step, is_certain))
            self._announced = step

    def withdraw(self) -> None:
        step, self._announced = self._announced, None
        if step is not None and self._ranks.leads:
            self._output.withdraw(step)

    def unseal_if_rewritten(self, step: int) -> None:
        if self._ranks.leads:
            self._output.unseal_if_rewritten(step)

    def seal(self, args: TrainingArguments, state: TrainerState) -> None:
        ranks, step = self._ranks, state.global_step
        self._announced = None
        ranks.flush()
        with ranks.meeting(Call("CheckpointCallback.on_save", step)):
            with ranks.together("checking the folder"):
                last = set(filter(None, ranks.gather(self._last_file(args, step), str)))
                sizes = (
                    self._output.files_to_seal(step, last, not args.save_only_model) if ranks.leads else {}
                )
                share = ranks.scatter(_dealt(sizes, ranks.size), dict[str, int], None, None)[0]
            with ranks.together("sealing"):
                shares = ranks.gather(self._entries(step, share), list[FileEntry])
                if ranks.leads:
                    metrics = evaluated(state.log_history, step)
                    self._output.seal(step, metrics, ranks.size, list(chain(*shares)), self._retention)
            with ranks.checking_arguments():
                if ranks.leads:
                    self._check_metric(state)
            ranks.on_leader("rotating", lambda: self._rotate(state))

    def close(self) -> None:
        self.withdraw()
        self._ranks.close()

    def _require_shared(self) -> None:
        ranks, storage = self._ranks, self._storage

        def require_all(shares: list[bool]) -> None:
            probe.take_back(storage, name)
            if apart := [rank for rank, sees in enumerate(shares) if not sees]:
                raise CheckpointPathError(
                    f"{name_ranks(apart)} cannot use rank 0's {storage.url()}. Each rank writes a part of a "
                    "checkpoint and reads it to resume, so put output_dir on a file system that all share."
                )

        name = ranks.on_leader("creating output_dir", lambda: probe.leave(storage), str)
        with ranks.together("looking for output_dir"):
            ranks.decide(ranks.leads or probe.shares(storage, name, 5), bool, require_all)

    def _last_file(self, args: TrainingArguments, step: int) -> str:
        """The last file that this rank wrote, which rank 0 may need a while to see."""
        name = "rng_state.pth" if args.world_size <= 1 else f"rng_state_{args.process_index}.pth"
        return name if name in self._storage.listing(folder_name(step)).files else ""

    def _entries(self, step: int, share: dict[str, int]) -> list[FileEntry]:
        source = Source(self._storage, folder_name(step), share, Meter(lambda *_: self._ranks.progress()))
        entries = []
        for path, size in share.items():
            entries.append(FileEntry(path, size, checksum_of(source, path)))
            in_time(self._storage, "sync", f"{source.name}/{path}", partial(_sync, source.url(path)))
        return entries

    # What follows runs on rank 0.

    def _begin(self, start: int) -> None:
        self._output = Output(self._storage, start, self._ranks.progress)

    def _check_metric(self, state: TrainerState) -> None:
        metric, step = self._retention.metric, state.global_step
        if not self._retention.keep_best or metric in (measured := evaluated(state.log_history, step)):
            return
        if measured and not any(metric in entry for entry in state.log_history):
            raise ValueError(
                f"CheckpointCallback's metric, {metric!r}, is not among those evaluated: {sorted(measured)}. "
                f"Step {step} is sealed, and nothing was removed."
            )
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "step %d was saved without being evaluated, so it cannot be among the best. "
                "Make save_steps a multiple of eval_steps.",
                step,
            )

    def _rotate(self, state: TrainerState) -> None:
        spared = {state.global_step}
        if best := TRAINER_FOLDER.fullmatch(os.path.basename(state.best_model_checkpoint or "")):
            spared.add(int(best[1]))
        removed = self._output.rotate(self._retention, spared)
        gone = f"; removed {', '.join(removed)}" if removed else ""
        logger.info("sealed %s%s", folder_name(state.global_step), gone)


def _open(ranks: Ranks, output_dir: PathLike, for_writing: bool = False) -> Storage:
    storage = open_directory(output_dir, None, ranks.storage_threads)
    if not os.path.isabs(storage.url()):
        raise CheckpointPathError(
            f"{storage.url()} is a URL, and the Trainer uses local or mounted paths only."
        )
    if (
        TRAINER_FOLDER.fullmatch(os.path.basename(storage.url()))
        and "trainer_state.json" in storage.listing().files
    ):
        raise CheckpointPathError(f"{storage.url()} is one checkpoint. Give the output_dir that holds it.")
    require_directory(storage, for_writing=for_writing)
    return storage


def _sync(path: str) -> None:
    """The Trainer syncs nothing, and older folders are about to go on the strength of this one."""
    with os_errors(path, "sync"), open(path, "rb") as file, posix.ignoring(posix.UNSUPPORTED | {errno.EBADF}):
        os.fsync(file.fileno())


def _with_prefix(metric: str | None) -> str | None:
    return (
        f"eval_{metric}" if isinstance(metric, str) and metric and not metric.startswith("eval_") else metric
    )


def _check_arguments(args: TrainingArguments, retention: Retention) -> None:
    if (args.save_total_limit or 0) > 0:
        raise ValueError(
            "save_total_limit would delete old checkpoints before the new one is checked. "
            f"Remove it, and pass keep_last={args.save_total_limit} to CheckpointCallback."
        )
    _check_ranking(args, retention)


def _check_ranking(args: TrainingArguments, retention: Retention) -> None:
    if not retention.keep_best:
        return
    if args.eval_strategy == "no":
        raise ValueError("keep_best needs evaluations: set eval_strategy in TrainingArguments.")
    if _with_prefix(args.metric_for_best_model) == retention.metric and args.greater_is_better != (
        retention.mode == "max"
    ):
        raise ValueError(
            f"mode={retention.mode!r} contradicts greater_is_better={args.greater_is_better} about "
            f"{retention.metric!r}, and one of them would keep the worst checkpoints."
        )


def _refuse_settings(trainer: Any) -> None:
    args = trainer.args
    instead = "Use CheckpointCallback instead, which seals the Trainer's own checkpoints."
    refused = {
        f"DeepSpeed, which keeps its state where distckpt cannot see it. {instead} Or train with FSDP.": (
            args.deepspeed or trainer.is_deepspeed_enabled
        ),
        f"SageMaker's model parallelism. {instead}": is_sagemaker_mp_enabled(),
        f"auto_find_batch_size, which starts training over. {instead}": args.auto_find_batch_size,
        "save_only_model, as such a checkpoint cannot be resumed. Remove it, and use save_model or "
        "`distckpt export` for the weights.": args.save_only_model,
        "enable_jit_checkpoint. Remove it: attach saves on SIGTERM by itself.": getattr(
            args, "enable_jit_checkpoint", False
        ),
        "push_to_hub at every save, which uploads the Trainer's own folders. Set hub_strategy='end'.": (
            args.push_to_hub and args.hub_strategy != "end"
        ),
        "CheckpointCallback. Remove it, and give its options to attach.": any(
            isinstance(each, CheckpointCallback) for each in trainer.callback_handler.callbacks
        ),
    }
    if reason := next((reason for reason, applies in refused.items() if applies), None):
        raise ValueError(f"attach does not work with {reason}")


def _options(args: TrainingArguments, given: dict[str, Any]) -> dict[str, Any]:
    tracked = _with_prefix(args.metric_for_best_model)
    mode = "max" if args.greater_is_better else "min"
    chosen: dict[str, Any] = {"timeout": args.ddp_timeout, **given}
    chosen["metric"] = _with_prefix(given.get("metric")) or tracked
    if (args.save_total_limit or 0) > 0:
        chosen.setdefault("keep_last", args.save_total_limit)
    prunes = any(chosen.get(name) for name in engine.KEEP_OPTIONS)
    if tracked and chosen["metric"] == tracked:
        chosen.setdefault("mode", mode)
        evaluates = args.eval_strategy != "no"
        if prunes and evaluates and (args.load_best_model_at_end or "keep_best" not in given):
            chosen["keep_best"] = given.get("keep_best") or 1
    elif prunes and args.load_best_model_at_end:
        raise ValueError(
            f"metric={chosen['metric']!r} could remove the checkpoint that load_best_model_at_end needs, "
            f"which is the best by {tracked!r}. Leave metric out, or set metric_for_best_model to it."
        )
    rules = {name: chosen[name] for name in (*engine.KEEP_OPTIONS, "metric", "mode") if name in chosen}
    _check_ranking(args, Retention(**rules))
    return chosen


def _dealt(sizes: dict[str, int], count: int) -> list[dict[str, int]]:
    """The files shared out among the ranks, largest first."""
    ordered = sorted(sizes.items(), key=lambda pair: -pair[1])
    return [dict(ordered[rank::count]) for rank in range(count)]
