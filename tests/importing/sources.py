"""Small checkpoints of other tools, each written by the tool itself."""

import json
import warnings

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

WEIGHTS = {"a.weight": torch.arange(600.0).view(20, 30), "b.weight": torch.arange(50.0).bfloat16()}


def torch_file(folder, value=WEIGHTS, **options):
    torch.save(value, folder / "old.pt", **options)
    return folder / "old.pt"


def safetensors_file(folder, value=WEIGHTS):
    save_file(value, folder / "old.safetensors")
    return folder / "old.safetensors"


def dcp_folder(folder, value=WEIGHTS):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the lack of a process group
        dcp.save(value, checkpoint_id=folder / "old")
    return folder / "old"


def shard_folder(folder):
    (folder := folder / "old").mkdir()
    files = {key: f"model-{n:05d}-of-00002.safetensors" for n, key in enumerate(WEIGHTS, 1)}
    for key, name in files.items():
        save_file({key: WEIGHTS[key]}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


ALL = [torch_file, safetensors_file, dcp_folder, shard_folder]


class Trap:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")
