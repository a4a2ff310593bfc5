"""The training states that are saved."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel


def gpt2(strategy, trainable=lambda name: True, **config):
    """GPT-2 small with AdamW after one step, 1.49 GB, unless `config` says otherwise."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **config))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trainable(name))
    if strategy == "fsdp2":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
    elif strategy == "ddp":
        model = DistributedDataParallel(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    state = {"model": model, "optimizer": torch.optim.AdamW(trained, fused=True)}  # the quickest to set up
    take_step(state)
    return state


def tiny_gpt2(strategy):
    return gpt2(strategy, n_layer=1, n_embd=16, n_head=2, vocab_size=64, n_positions=16)


def take_step(state):
    for parameter in state["optimizer"].param_groups[0]["params"]:
        parameter.grad = torch.sin(parameter.detach())
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def local_tensors(state):
    """This rank's memory: its shards, or all of what is replicated."""
    moments = [tensor for slots in state["optimizer"].state.values() for tensor in slots.values()]
    tensors = [tensor.detach() for tensor in (*state["model"].parameters(), *moments)]
    return [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
