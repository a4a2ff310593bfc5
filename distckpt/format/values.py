"""Python values as typed JSON, with their tensors set aside. docs/values.md specifies the encoding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.format.index import Tree
from distckpt.format.values_decoder import Decoder
from distckpt.format.values_encoder import Encoder


def encode(
    value: Any, key: str, put_tensor: Callable[[str, torch.Tensor], str], *, allow_pickle: bool
) -> Tree:
    """Turn `value`, found at `key`, into a tree that shares nothing mutable with it.

    `put_tensor` gets each tensor, and each NumPy array as a tensor, with its dotted key path, and returns
    the unique key that it is stored under. Compare trees as bytes: in Python, 1 == 1.0 == True.
    """
    return Encoder(key, put_tensor, allow_pickle).encode(value)


def decode(
    tree: Tree,
    get_tensor: Callable[[str], torch.Tensor],
    *,
    allow_pickle: bool,
    get_array: Callable[[str], torch.Tensor] | None = None,
) -> Any:
    """Rebuild a value from an untrusted tree. Its tensors may be filled afterwards.

    A NumPy array is a view of the tensor that `get_array` gives (by default `get_tensor`), which must be
    a plain, contiguous CPU tensor of the saved dtype and shape.
    """
    try:
        return Decoder(get_tensor, get_array or get_tensor, allow_pickle).decode(tree)
    except CheckpointError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, SyntaxError, TypeError, ValueError) as error:
        raise CorruptCheckpointError(f"a saved value is malformed: {error!r:.200}") from error
