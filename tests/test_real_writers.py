"""Checkpoints from the real quantizers give the logits of the weights that those read back."""

import pytest
from safetensors.torch import load_file

import core
from core.integrations import transformers as hf
from support import ROOT, relative_error
from support.models import oracle_logits

WRITTEN = ROOT / "tests/written"
NAMES = sorted(file.stem for file in (WRITTEN / "expected").iterdir())


def expected(name):
    tensors = load_file(WRITTEN / "expected" / f"{name}.safetensors")
    return tensors["input_ids"][0].tolist(), tensors["logits"]


@pytest.mark.parametrize("name", NAMES)
def test_the_engine_reads_it(name):
    tokens, logits = expected(name)
    with core.LLM(WRITTEN / name, device="cpu", dtype="float32") as llm:
        assert relative_error(llm.logits(tokens), logits) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_the_transformers_integration_reads_it(name):
    tokens, logits = expected(name)
    model = hf.load(WRITTEN / name, device="cpu", dtype="float32")
    assert relative_error(oracle_logits(model, tokens), logits) < 1e-4
