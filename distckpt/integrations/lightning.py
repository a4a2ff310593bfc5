"""A manager as the engine of Lightning's Trainer, under either package name. See docs/integrations.md."""

import importlib
import logging
import os
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fsspec.core import url_to_fs

from distckpt.api.options import item_names
from distckpt.comm.ranks import Ranks
from distckpt.integrations.engine import KEEP_OPTIONS, Engine, check_names, require_methods
from distckpt.integrations.lightning_engine import Fit, is_own_file, point_at_best
from distckpt.integrations.lightning_state import TrainerItem
from distckpt.run.retention import Retention
from distckpt.storage import PathLike
from distckpt.storage.credentials import without_credentials

__all__ = ["attach"]

logger = logging.getLogger("distckpt")

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_CONNECTOR = {
    "_parse_ckpt_path": ("state_fn", "ckpt_path", "model_provided", "model_connected"),
    "_restore_modules_and_callbacks": ("checkpoint_path",),
    "dump_checkpoint": ("weights_only",),
    **dict.fromkeys(("restore_model", "restore_datamodule", "restore_callbacks", "restore_loops"), ()),
    **dict.fromkeys(("restore_precision_plugin_state", "restore_training_state"), ()),
}
_FIT_LOOP = ("_load_combined_loader_states", "on_advance_start", "on_advance_end", "on_iteration_done")
_EPOCH_LOOP = {
    **dict.fromkeys(("on_run_start", "advance", "on_advance_end"), ("data_fetcher",)),
    **dict.fromkeys(("reset", "_num_ready_batches_reached"), ()),
}
_SAVER = ("_save_topk_checkpoint", "_save_last_checkpoint")

Method = Callable[..., Any]


def attach(trainer: Any, root: PathLike | None = None, **options: Any) -> None:
    """Make `trainer.fit()` resume by itself, save through a `CheckpointManager`, and save on SIGTERM.

    Args:
        trainer: A Trainer of `lightning` or `pytorch_lightning`.
        root: A directory or URL for the checkpoints. The default is the `ModelCheckpoint`'s `dirpath`, or
            else `default_root_dir`.
        **options: Those of `CheckpointManager`, and `strict` and `keep_options` of its `resume`. The
            schedule, retention and metric follow the `ModelCheckpoint` unless given.
    """
    pl = _package_of(trainer)
    if "_run" in vars(trainer):
        raise ValueError("attach has been called on this Trainer already. Give all options in one call.")
    _check_release(pl, trainer)
    check_names(options)
    _refuse_settings(pl, trainer)
    _options(_savers(pl, trainer), options)
    if root is None:
        root = next(filter(None, (each.dirpath for each in _savers(pl, trainer))), trainer.default_root_dir)
    # Only these two stay on the Trainer, and they can be pickled, as ddp_spawn needs.
    trainer._run = partial(_run, trainer, root, options)
    trainer._checkpoint_connector._parse_ckpt_path = _unresolved


def _unresolved(state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> Any:
    """What "best" and "last" mean is known only once the ranks are connected."""
    return ckpt_path or (None if model_provided else "best")


def _run(trainer: Any, root: PathLike, options: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    with Engine(root, options) as engine:
        call = _Call(trainer, engine, options)
        engine.hook(trainer._checkpoint_connector, "_restore_modules_and_callbacks", call.choose)
        return type(trainer)._run(trainer, *args, **kwargs)


class _Call:
    """One call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any, engine: Engine, options: dict[str, Any]) -> None:
        self._pl, self._trainer, self._engine, self._given = _package_of(trainer), trainer, engine, options

    def choose(self, plain: Method, given: Any = None, *rest: Any, **more: Any) -> None:
        """Have Lightning restore a file of its own, or else arrange for our load."""
        pl, trainer, engine = self._pl, self._trainer, self._engine
        fits = trainer.state.fn == "fit"
        tunes = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
        if trainer.fast_dev_run or tunes or not (fits or given):
            plain(self._own(given) if given else None, *rest, **more)
            return
        savers = _savers(pl, trainer)  # the module's `configure_callbacks` has had its say by now
        engine.options |= _options(savers, self._given)
        if slim := item_names(self._given.get("slim_to"), "slim_to"):
            # "best" and an export need Lightning's record beside the weights.
            engine.options["slim_to"] = sorted({*slim, "trainer"}) if fits else None
        which = {"last": None, "best": "best", None: None}.get(given, given)
        if which in (None, "best"):
            is_ours = not (which and any(map(is_own_file, savers))) and engine.has_checkpoints()
        else:
            which = None if given == "hpc" else engine.ours(given)
            is_ours = which is not None
        if which == "best" and not engine.options.get("metric") and any(s.best_model_path for s in savers):
            which = None  # with no monitor, a ModelCheckpoint's best is its latest
        own = (
            None if is_ours else self._newest_own() if fits and given in (None, "last") else self._own(given)
        )
        plain(own, *rest, **more)
        if fits:
            _refuse_settings(pl, trainer)
            fit = Fit(pl, trainer, engine, savers)
            engine.hook(
                trainer._checkpoint_connector, "restore_training_state", partial(fit.start, is_ours, which)
            )
        elif is_ours:
            item = TrainerItem(trainer)
            engine.options["save_on_signals"] = ()
            engine.open({"model": trainer.strategy.model, "trainer": item})
            engine.load(which or "latest", only=["model", "trainer"])
            item.restore()
            point_at_best(engine, savers)

    def _own(self, given: Any) -> Any:
        connector = self._trainer._checkpoint_connector
        return type(connector)._parse_ckpt_path(connector, self._trainer.state.fn, given, True, True)

    def _newest_own(self) -> str | None:
        """Where a run that was begun without us stopped."""
        trainer = self._trainer
        folders = {trainer.default_root_dir, os.path.join(trainer.default_root_dir, "checkpoints")}
        for saver in _savers(self._pl, trainer):
            # Each job gets a logger's version of its own, so the earlier one has another number.
            folders.add(re.sub(r"version_\d+(?=/checkpoints$)", "version_*", str(saver.dirpath)))

        def look(ranks: Ranks) -> str | None:
            return ranks.storage_threads.run(
                lambda: f"look in {without_credentials(trainer.default_root_dir)}",
                lambda watch: _newest_file(folders, partial(watch.step_out, ranks.progress)),
            )

        found = self._engine.on_leader("looking for Lightning's checkpoints", look)
        if found and trainer.is_global_zero:
            logger.warning("%s has no checkpoint yet, so the run goes on from %s.", self._engine.root, found)
        return found


def _newest_file(folders: set[str], progress: Callable[[], None]) -> str | None:
    """The latest step in the folder that was last written to."""
    files: list[tuple[float, str]] = []
    for folder in folders:
        system, path = url_to_fs(folder)
        for each in system.glob(f"{path}/*.ckpt"):
            if not _has_weights_only(system, each):
                url = system.unstrip_protocol(each) if "://" in folder else each
                files.append((system.modified(each).timestamp(), url))
            progress()
    if not files:
        return None

    def lateness(file: tuple[float, str]) -> tuple[bool, int, float]:
        name = os.path.basename(file[1])
        step = re.search(r"step=(\d+)", name)
        return name.startswith("last"), int(step[1]) if step else -1, file[0]

    newest = os.path.dirname(max(files)[1])
    return max((each for each in files if os.path.dirname(each[1]) == newest), key=lateness)[1]


def _has_weights_only(system: Any, path: str) -> bool:
    """As an export has, or a pretrained model. Lightning reports what is wrong with any other file."""
    with suppress(OSError, zipfile.BadZipFile), system.open(path) as file, zipfile.ZipFile(file) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if pickles and b"optimizer_states" not in archive.read(pickles[0]):
            logger.warning("passing over %s, which has no optimizer state to resume with.", path)
            return True
    return False


def _package_of(trainer: Any) -> Any:
    for kind in type(trainer).__mro__:
        if (package := kind.__module__.removesuffix(".trainer.trainer")) in _PACKAGES:
            return importlib.import_module(package)
    raise TypeError(
        f"attach takes Lightning's Trainer, not {type(trainer).__name__}. With Fabric, put the module, "
        "optimizer and loader into the state of a CheckpointManager."
    )


def _check_release(pl: Any, trainer: Any) -> None:
    check = partial(require_methods, "lightning", pl.__version__)
    check(type(trainer), {"_run": ("model", "ckpt_path")})
    check(trainer._checkpoint_connector, _CONNECTOR)
    check(trainer._signal_connector, {"register_signal_handlers": ()})
    check(trainer.fit_loop, dict.fromkeys(_FIT_LOOP, ()))
    check(trainer.fit_loop.epoch_loop, _EPOCH_LOOP)
    check(pl.callbacks.ModelCheckpoint, dict.fromkeys(_SAVER, ("trainer", "monitor_candidates")))


def _refuse_settings(pl: Any, trainer: Any) -> None:
    if isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
        raise ValueError(
            "attach does not work with DeepSpeed, which keeps its state where distckpt cannot see it. "
            "Use Lightning's own checkpoints, or train with strategy='ddp' or 'fsdp'."
        )
    kinds = pl.callbacks
    for callback in trainer.callbacks:
        name = type(callback).__name__
        if isinstance(callback, kinds.BaseFinetuning | kinds.StochasticWeightAveraging):
            raise ValueError(
                f"attach does not work with {name}, which rebuilds the optimizer or its schedule during the "
                "run. Use Lightning's own checkpoints for this run."
            )
        if isinstance(callback, kinds.BatchSizeFinder | kinds.LearningRateFinder):
            raise ValueError(
                f"attach does not work with {name}, which would search again at every restart. "
                "Search with Tuner(trainer) instead, and put the result in the script."
            )


def _savers(pl: Any, trainer: Any) -> list[Any]:
    """One that saves only weights is no way to resume, and goes on writing its own files."""
    kind = pl.callbacks.ModelCheckpoint
    return [each for each in trainer.callbacks if isinstance(each, kind) and not each.save_weights_only]


def _options(savers: list[Any], given: dict[str, Any]) -> dict[str, Any]:
    """The rules of retention."""
    chosen = {name: given[name] for name in (*KEEP_OPTIONS, "metric", "mode") if name in given}
    ranking = [each for each in savers if each.monitor is not None]
    wishes = {(each.monitor, each.mode) for each in ranking}
    if ranking:
        chosen.setdefault("metric", ranking[0].monitor)
        chosen.setdefault("mode", ranking[0].mode)
        if wishes != {(chosen["metric"], chosen["mode"])}:
            raise ValueError(
                f"a run has one ranking, by {chosen['metric']!r} ({chosen['mode']}), but ModelCheckpoint "
                f"asks for {sorted(wishes)}. Keep one, or set save_weights_only=True on the other callbacks, "
                "which then write their own files."
            )
    has_rules = any(name in given for name in KEEP_OPTIONS)
    if not has_rules and savers and all(each.save_top_k >= 0 for each in savers):
        chosen["keep_last"] = 1
    if any(chosen.get(name) for name in KEEP_OPTIONS) and ranking:
        chosen.setdefault("keep_best", max(1, *(each.save_top_k for each in ranking)))
    Retention(**chosen)
    return chosen
