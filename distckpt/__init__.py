"""Checkpoints for PyTorch on DDP, FSDP and TPU."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from distckpt.checkpoint import Checkpoint
from distckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointPathError,
    CorruptCheckpointError,
    Preempted,
    RankTimeoutError,
    StateMismatchError,
    StepConflictError,
    StorageError,
    UnsupportedValueError,
)

if TYPE_CHECKING:
    from distckpt.api.checking import check_resume
    from distckpt.api.evaluating import add_metrics, pin, unpin, watch
    from distckpt.api.functions import load, read, save_file
    from distckpt.api.listing import list_checkpoints
    from distckpt.api.manager import CheckpointManager
    from distckpt.state.declared import PerRank, Replicated
    from distckpt.state.loaders.resumable import ResumableLoader
    from distckpt.state.trainable import Trainable

# Imported on first use, so that the command line can list a root without importing torch.
_HOMES = {
    "CheckpointManager": "api.manager",
    "PerRank": "state.declared",
    "Replicated": "state.declared",
    "Trainable": "state.trainable",
    "ResumableLoader": "state.loaders.resumable",
    "add_metrics": "api.evaluating",
    "check_resume": "api.checking",
    "list_checkpoints": "api.listing",
    "load": "api.functions",
    "pin": "api.evaluating",
    "read": "api.functions",
    "save_file": "api.functions",
    "unpin": "api.evaluating",
    "watch": "api.evaluating",
}

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CheckpointPathError",
    "CorruptCheckpointError",
    "PerRank",
    "Preempted",
    "RankTimeoutError",
    "Replicated",
    "ResumableLoader",
    "StateMismatchError",
    "StepConflictError",
    "StorageError",
    "Trainable",
    "UnsupportedValueError",
    "add_metrics",
    "check_resume",
    "list_checkpoints",
    "load",
    "pin",
    "read",
    "save_file",
    "unpin",
    "watch",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'distckpt' has no attribute {name!r}")
        return getattr(_import_module(f"distckpt.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
