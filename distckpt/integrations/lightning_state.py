"""A Lightning Trainer's objects as the items of a manager's state."""

import logging
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from distckpt.errors import CheckpointError
from distckpt.format.values.decoder import decode
from distckpt.format.values.encoder import encode
from distckpt.integrations.engine import replaced
from distckpt.state.hooked import Hooked

logger = logging.getLogger("distckpt")

_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


class TrainerItem(Hooked):
    """Lightning's own checkpoint, less the weights, optimizers and schedulers, which are items."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(self._dump)
        self._trainer = trainer
        self._left_out: set[str] = set()

    def restore(self) -> None:
        """Hand what was loaded to the hooks, the data module, the callbacks and the loops."""
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        connector._loaded_checkpoint = {"state_dict": self._weights(), **self.loaded}
        with replaced(trainer.strategy, "load_model_state_dict", lambda *_, **__: None):
            connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector.restore_loops()
        connector._loaded_checkpoint = {}

    def _weights(self) -> dict[str, Any]:
        """For the hooks to see. FSDP1 would have to gather them."""
        return {} if uses_fsdp1(self._trainer) else dict(self._trainer.lightning_module.state_dict())

    def _dump(self) -> dict[str, Any]:
        trainer, weights = self._trainer, self._weights()
        with ExitStack() as stack:
            stack.enter_context(replaced(trainer.strategy, "lightning_module_state_dict", weights.copy))
            stack.enter_context(replaced(trainer.strategy, "optimizer_state", lambda _: {}))
            if (loaders := trainer.fit_loop._combined_loader) is not None:
                stack.enter_context(replaced(loaders, "_state_dicts", list))
            checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(False)
        # A hook may have put other weights there, as WeightAveraging does.
        if all(weights.get(key) is value for key, value in checkpoint.get("state_dict", {}).items()):
            checkpoint.pop("state_dict", None)
        for name in ("optimizer_states", "lr_schedulers", "hparams_type", "datamodule_hparams_type"):
            checkpoint.pop(name, None)
        for name in _HYPER_PARAMETERS:
            if name in checkpoint:
                checkpoint[name] = self._savable(checkpoint[name])
        return checkpoint

    def _savable(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The script supplies them on a resume, so one that is no plain data need not stop a save."""
        if (omegaconf := sys.modules.get("omegaconf")) and omegaconf.OmegaConf.is_config(values):
            values = omegaconf.OmegaConf.to_container(values)
        kept = {name: value for name, value in values.items() if _is_data(value)}
        if (new := values.keys() - kept.keys() - self._left_out) and self._trainer.is_global_zero:
            self._left_out |= new
            logger.warning(
                "the hyperparameters %s are no plain data, and are not saved. Resuming does not need them; "
                "pass them to load_from_checkpoint after an export.",
                sorted(new),
            )
        return kept


def _is_data(value: Any) -> bool:
    tensors: dict[str, torch.Tensor] = {}

    def put(_: str, tensor: torch.Tensor) -> str:
        tensors[key := str(len(tensors))] = tensor
        return key

    try:
        decode(encode(value, "", put, allow_pickle=False), tensors.__getitem__, allow_pickle=False)
    except CheckpointError:
        return False
    return True


def uses_fsdp1(trainer: Any) -> bool:
    return any(isinstance(each, FullyShardedDataParallel) for each in trainer.strategy.model.modules())


def training_items(trainer: Any) -> dict[str, Any]:
    """Named "optimizer", "optimizer-2" and so on."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return {
        f"{name}-{number}" if number > 1 else name: each
        for name, objects in (("optimizer", trainer.optimizers), ("scheduler", schedulers))
        for number, each in enumerate(objects, 1)
    }


def gradients(trainer: Any) -> list[torch.Tensor | None]:
    """This rank's, for a save in the middle of their accumulation."""
    found = (each.grad for each in _parameters(trainer))
    return [each.to_local() if isinstance(each, DTensor) else each for each in found]


def set_gradients(trainer: Any, saved: list[torch.Tensor | None]) -> None:
    for parameter, gradient in zip(_parameters(trainer), saved, strict=True):
        if gradient is not None and isinstance(parameter, DTensor):
            parameter.grad = torch.zeros_like(parameter)
            parameter.grad.to_local().copy_(gradient)  # type: ignore[attr-defined]
        elif gradient is not None:
            parameter.grad = gradient.to(parameter.device)


def _parameters(trainer: Any) -> list[torch.Tensor]:
    return [
        each
        for optimizer in trainer.optimizers
        for group in optimizer.param_groups
        for each in group["params"]
    ]
