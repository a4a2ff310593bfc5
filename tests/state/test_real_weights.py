"""Downloaded models, loaded into FSDP2 from the meta device. DISTCKPT_ALL_MODELS=1 runs all four."""

import os
from pathlib import Path

import pytest
import torch

import distckpt
from tests.state.harness import on
from tests.state.test_changes import on_meta
from tests.state.test_real_models import downloaded
from tests.state.test_weights import TOKENS, bytes_read
from tests.support.models import aligned, wrap

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux")]

PIXELS = torch.linspace(-1, 1, 3 * 32 * 32).view(1, 3, 32, 32)
MODELS = {
    "google/vit-base-patch16-224": (
        "ViTForImageClassification",
        {"pixel_values": PIXELS, "interpolate_pos_encoding": True},
    ),
    "distilbert/distilgpt2": ("GPT2LMHeadModel", {"input_ids": TOKENS}),
    "google-t5/t5-small": ("T5ForConditionalGeneration", {"input_ids": TOKENS, "decoder_input_ids": TOKENS}),
    "facebook/wav2vec2-base-960h": ("Wav2Vec2ForCTC", {"input_values": PIXELS.view(1, -1)}),
}


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


@pytest.mark.parametrize("name", list(MODELS)[: None if os.environ.get("DISTCKPT_ALL_MODELS") else 1])
def test_each_rank_reads_its_share_and_gets_from_pretraineds_logits(name):
    kind, batch = getattr(pytest.importorskip("transformers"), MODELS[name][0]), MODELS[name][1]
    folder = downloaded(name)

    def run():
        model = on_meta(lambda: kind(kind.config_class.from_pretrained(folder))).eval()
        if lacks := "wav2vec2" in name:
            model.wav2vec2.masked_spec_embed = torch.nn.Parameter(torch.zeros(model.config.hidden_size))
        kinds = set(map(type, model.modules()))
        blocks = [each for each in kinds if each.__name__.endswith(("Block", "EncoderLayer", "ViTLayer"))]
        wrap(model, "fsdp2", units=tuple(blocks))
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        memory, read = resident("VmRSS"), bytes_read()
        record = distckpt.load(folder, {"model": model}, strict=not lacks)
        own = sum(each.to_local().nbytes for each in model.parameters())
        memory, read = resident("VmHWM") - memory - own, bytes_read() - read
        assert record.missing + record.unexpected == ("model/wav2vec2.masked_spec_embed",) * lacks
        assert read < 1.05 * own and memory < 256 << 20
        with torch.no_grad():
            assert torch.equal(model(**batch).logits, aligned(kind.from_pretrained(folder))(**batch).logits)
        return f"read {read / 1e6:.1f} of {record.size_bytes / 1e6:.1f} MB, {memory / 2**20:.1f} MiB more"

    print(name, *on(2, run), sep="\n")
