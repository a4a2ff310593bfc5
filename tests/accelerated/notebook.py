"""Runs the cells of the example notebook, with a tiny model in place of the pretrained one."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch

import distckpt

NOTEBOOK = Path(__file__).parents[2] / "examples" / "colab_tpu.ipynb"


def make_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = ["?", "the", "a", "is", "of", "to", "and", "in", ".", ","]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=".").save_pretrained(folder)
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=len(words), n_positions=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=8, eos_token_id=8
    )
    GPT2LMHeadModel(config).save_pretrained(folder)


def execute(folder, processes, environment):
    """In this process, as its kernel: every cell for 2 steps, the launch again for 4, and 4 in one go.

    Returns what was printed, and the final weights of the resumed and of the uninterrupted run.
    """
    os.environ.update(environment)
    make_model(folder / "model")
    kernel = vars(sys.modules["__main__"])  # launchers pickle the function by this module's name
    kernel["__name__"] = "__main__"
    cells = [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["cell_type"] == "code"]
    parameters = {"MODEL": str(folder / "model"), "ROOT": str(folder / "resumed"), "PROCESSES": processes}
    with open(folder / "output", "a", buffering=1) as output, contextlib.redirect_stdout(output):
        for cell in cells:
            exec("".join(cell["source"]), kernel)
            if cell["metadata"].get("tags") == ["parameters"]:
                kernel.update(parameters, STEPS=2, SAVE_EVERY=2, CONTEXT=8)
        (launch,) = ("".join(cell["source"]) for cell in cells if cell["metadata"].get("tags") == ["launch"])
        kernel.update(STEPS=4)
        exec(launch, kernel)
        kernel.update(ROOT=str(folder / "straight"), SAVE_EVERY=4)
        exec(launch, kernel)
    weights = [distckpt.read(folder / name, only=["model"])["model"] for name in ("resumed", "straight")]
    return (folder / "output").read_text(), *weights, kernel["pretrained"].state_dict()


def assert_resumed(printed, resumed, straight, pretrained):
    starts = [line.split()[-1] for line in printed.splitlines() if line.startswith("starting after step")]
    # On XLA's CPU backend accelerate takes no process for the main one, and prints nothing.
    assert starts in (["0", "2", "0"], [])
    assert "kept steps [2]; the best is 2" in printed
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
    assert not torch.equal(resumed["lm_head.weight"], pretrained["lm_head.weight"])
