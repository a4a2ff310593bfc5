"""A sample of the comparison with `torch.save`. `python -m tests.differential` runs all of it."""

import pytest
import torch

from tests.differential.oracle import Case, Result, compare
from tests.differential.running import run_generated, run_zoo

EXACT = (Result.EXACT, Result.BETTER)


@pytest.mark.parametrize(("ranks", "count"), [(0, 30), (2, 12)])
def test_a_generated_loop_resumes_exactly_or_is_refused_for_a_listed_reason(tmp_path, ranks, count):
    for name, (result, why) in run_generated(range(count), ranks, tmp_path).items():
        computed_under_fsdp1 = "fsdp1" in name and "negating" in name
        assert result in ((Result.REFUSED,) if computed_under_fsdp1 else EXACT), f"{name}: {why}"


SAMPLE = {
    "pytorch_optimizer": "soap shampoo prodigy ranger21 spam muon schedulefreeadamw Lookahead SAM TRAC",
    "bitsandbytes": "AdamW8bit LinearNF4 Linear8bitLt",
    "torchmetrics": "BinaryAUROC CatMetric ExplainedVariance PearsonCorrCoef collection",
    "peft": "DoRA prefix",
    "transformers": "mamba t5 wav2vec2",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", SAMPLE)
def test_other_libraries_objects_resume_exactly(tmp_path, family):
    for name, (result, why) in run_zoo(family, SAMPLE[family].split(), tmp_path).items():
        assert result in EXACT, f"{name}: {why}"


def test_the_comparison_notices_a_load_that_does_nothing(tmp_path, monkeypatch):
    def make():
        progress = {"total": torch.zeros(())}
        return {"progress": progress}, lambda: progress["total"].add_(1).item()

    assert compare(Case(make), tmp_path / "real")[0] is Result.EXACT
    monkeypatch.setattr("distckpt.load", lambda *args, **options: None)
    assert compare(Case(make), tmp_path / "idle")[0] is Result.DIFFERENT
