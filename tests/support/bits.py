"""Sparse and quantized tensors and subclasses in a form that can be compared."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor


def bits(value):
    """Plain data that tells any two different tensors apart, worked out without the product's help."""
    if isinstance(value, nn.Module):
        return bits(value.state_dict(keep_vars=True))
    if isinstance(value, torch.optim.Optimizer):
        return bits(value.state_dict()["state"])
    if isinstance(value, dict):
        return {key: bits(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [bits(each) for each in value]
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if isinstance(value, DTensor):
        return [str(value.dtype), list(value.shape), bits(value._local_tensor)]
    if hasattr(value, "__tensor_flatten__"):
        names, context = value.__tensor_flatten__()
        return [type(value).__name__, repr(context), {name: bits(getattr(value, name)) for name in names}]
    value = value.detach()
    if value.is_quantized:
        return [str(value.qscheme()), value.int_repr().tolist(), value.dequantize().tolist()]
    if value.is_sparse:
        return [list(value.shape), value.is_coalesced(), value._indices().tolist(), bits(value._values())]
    if value.layout != torch.strided:
        return [str(value.layout), bits(value.values()), bits(value.to_dense())]
    plain = value.view(torch.uint8) if value.itemsize == 1 else value  # torch 2.9 cannot copy 4-bit floats
    return [
        str(value.dtype),
        list(value.shape),
        bytes(plain.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()),
    ]
