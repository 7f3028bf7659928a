"""The families that differ more from Llama, against transformers, however a text is computed."""

import functools

import pytest
import torch

import core
from support import needs_shared, relative_error
from support.acceptance import MORE_FAMILIES, acceptance
from support.manual import Page
from support.models import (
    VARIANTS,
    edit_json,
    oracle_logits,
    random_tokens,
    stepwise_logits,
    tokens_without_ties,
    write_checkpoint,
)
from support.ranks import part_of
from support.writers import MORE_WRITERS, WRITERS, gpt_oss_checkpoint, quantize_checkpoint

CHUNK, PREFILLED, SHARED_TOKENS = 40, 84, 64
SETTINGS = {"max_step_tokens": CHUNK, "max_context": 128, "max_batch": 2, "prefix_cache": True}


def quantized(family, writer, *skipped):
    return lambda folder: quantize_checkpoint(family, folder, writer, list(skipped))


_BA = [f"layers.{index}.linear_attn.in_proj_ba" for index in (0, 2)]
QUANTIZED = {
    "gpt-oss in mxfp4": gpt_oss_checkpoint,
    "gemma4 with experts in nvfp4": quantized("gemma4 with experts", "modelopt nvfp4"),
    "gemma4 in fp8": quantized("gemma4", "compressed-tensors fp8"),
    "gemma3 in int4": quantized("gemma3", "compressed-tensors int4"),
    "nemotron in nvfp4": quantized("nemotron", "modelopt nvfp4", "layers.0.mixer.in_proj"),
    "latent nemotron in fp8": quantized("nemotron with latent experts", "modelopt fp8"),
    "nemotron in activation order": quantized("nemotron", "compressed-tensors int4_act_order"),
    "qwen3-next in block fp8": quantized("qwen3-next", "qwen fp8_block"),
    "qwen3-next in int4": quantized("qwen3-next", "auto-round int4", *_BA),
    "qwen3-next in nvfp4": quantized("qwen3-next", "modelopt nvfp4", *_BA),
    "phi-3 in awq": quantized("phi-3", "autoawq int4"),
    "devstral in fp8": quantized("devstral", "mistral fp8"),
    "mixtral in gptq": quantized("mixtral-8x", "gptq int4"),
    "qwen3-vl in block fp8": quantized("qwen3-vl", "qwen fp8_block"),
}
WRITTEN = [*VARIANTS, *QUANTIZED]
EVERY_MODEL = [*WRITTEN, *(pytest.param(name, marks=needs_shared) for name in MORE_FAMILIES)]


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    """name -> (a checkpoint's folder, its transformers model)"""

    @functools.cache
    def write(name):
        if name in VARIANTS:
            return tiny(name)
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp("quantized")
        return folder, QUANTIZED[name](folder)

    return write


@pytest.fixture
def case(written, name):
    """A folder, tokens, and their logits."""
    if name in MORE_FAMILIES:
        return acceptance(name)[:3]
    (folder, oracle), tokens = written(name), random_tokens(90)
    return folder, tokens, oracle_logits(oracle, tokens)


def every_way(llm, tokens):
    """The logits in chunks and in decode steps, and the last logprobs after a prefix hit."""
    llm.generate([tokens[: SHARED_TOKENS + 1]], 1)
    (reply,) = llm.generate([tokens], 1, logprobs=5)
    likeliest, logprobs = zip(*reply.logprobs[0].items(), strict=True)
    return {
        "chunked": llm.logits(tokens),
        "decoded": stepwise_logits(llm, [tokens[::-1], tokens], PREFILLED)[1],
        "cached tokens": reply.cached_tokens,
        "likeliest": list(likeliest),
        "logprobs": torch.tensor(logprobs),
    }


def require_the_logits(found, expected):
    assert relative_error(found["chunked"], expected) < 1e-4
    assert relative_error(found["decoded"], expected[PREFILLED - 1 :]) < 1e-4
    assert found["cached tokens"] >= SHARED_TOKENS
    logprobs = expected[-1].log_softmax(-1)[found["likeliest"]]
    torch.testing.assert_close(found["logprobs"], logprobs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_in_chunks_in_decode_and_after_a_prefix_hit(case):
    folder, tokens, expected = case
    with core.LLM(folder, device="cpu", **SETTINGS) as llm:
        require_the_logits(every_way(llm, tokens), expected)


TINY = {
    "Llama": "llama",
    "Mistral, Mistral 3": "mistral3",
    "Ministral 3, Devstral 2": "devstral",
    "Mixtral": "mixtral-8x",
    "Qwen2, Qwen3": "qwen2",
    "Qwen3-MoE": "qwen3_moe",
    "Qwen3-VL, dense": "qwen3-vl",
    "Qwen3-Next": "qwen3-next",
    "Qwen3.5": "qwen3_5_text",
    "Gemma 3": "gemma3",
    "Gemma 4, dense and MoE": "gemma4 with experts",
    "gpt-oss": "gpt-oss",
    "Nemotron-H, Nemotron 3": "nemotron with latent experts",
    "Phi-3, Phi-4": "phi-3",
    "Granite-MoE": "granitemoe",
}
WRITER_OF = {
    "FP8": "modelopt fp8",
    "block FP8": "compressed-tensors fp8_block",
    "int4": "compressed-tensors int4",
    "NVFP4": "modelopt nvfp4",
    "MXFP4": "compressed-tensors mxfp4",
}


@pytest.mark.parametrize("column", WRITER_OF)
@pytest.mark.parametrize("row", Page.at("docs/models.md").rows("family"), ids=lambda r: r["family"])
def test_the_manuals_table_of_formats(tmp_path, row, column):
    family, writer, tokens = TINY[row["family"]], WRITER_OF[column], random_tokens(20)
    gates = [f"layers.{i}.linear_attn.in_proj_{part}" for i in (0, 2) for part in ("a", "b", "ba")]
    if (family, column) == ("gpt-oss", "MXFP4"):
        oracle = gpt_oss_checkpoint(tmp_path)
    elif row[column] == "no":
        settings = (WRITERS | MORE_WRITERS)[writer][1]
        write_checkpoint(family, tmp_path)
        edit_json(tmp_path / "config.json", quantization_config=settings)
        with pytest.raises(core.ArchfitError, match="experts are read dense or in mxfp4"):
            core.LLM(tmp_path, device="cpu")
        return
    else:
        is_tied = family in ("qwen2", "gemma3", "gemma4 with experts", "granitemoe")
        oracle = quantize_checkpoint(family, tmp_path, writer, gates + ["lm_head"] * is_tied)
    with core.LLM(tmp_path, device="cpu") as llm:
        assert relative_error(llm.logits(tokens), oracle_logits(oracle, tokens)) < 1e-4
        used = {(c["op"], c["format"]) for c in llm.selection.to_dict()["choices"]}
    assert writer.split()[1] in {format_ for _, format_ in used}
    assert (("moe", "dense") in used) == (row[column] == "attention")


def every_way_on_a_rank(rank, folder, tokens):
    with part_of(folder, **SETTINGS) as llm:
        return every_way(llm, tokens)


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_on_two_ranks(two, name, case):
    folder, tokens, expected = case
    if name == "gpt_oss-mxfp4":  # Its experts are three blocks wide.
        for error in two.errors(every_way_on_a_rank, folder, tokens):
            assert "96 inputs in mxfp4 groups of 32, and a rank would get 48" in str(error)
        return
    for found in two.run(every_way_on_a_rank, folder, tokens):
        require_the_logits(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", WRITTEN)
def test_through_the_plugins(written, name, record_property):
    """The noise floor is the error of transformers itself in bfloat16."""
    folder, oracle = written(name)
    tokens = tokens_without_ties(oracle, 90)
    expected, noisy = oracle_logits(oracle, tokens), in_bfloat16(oracle, tokens)
    floor = relative_error(noisy, expected)
    # Tensor cores for FP8 and FP4 would round the activations, which `expected` does not.
    force = {"gemm": "dense.fp8_weight_only"} if name.endswith("fp8") else None
    with core.LLM(folder, force=force, tuning="off", **SETTINGS) as llm:
        assert [
            c["op"] for c in llm.selection.to_dict()["choices"] if c["plugin"] == "reference"
        ] == []
        assert llm.selection.cuda_graphs
        found = every_way(llm, tokens)
    errors = [relative_error(found["chunked"], expected)]
    errors.append(relative_error(found["decoded"], expected[PREFILLED - 1 :]))
    record_property("chunks and decode over the floor", [error / floor for error in errors])
    assert max(errors) < 2 * floor
    assert found["cached tokens"] >= SHARED_TOKENS
    logprobs = expected[-1].log_softmax(-1)[found["likeliest"]]
    assert (found["logprobs"] - logprobs).abs().max() < 2 * (noisy - expected).abs().max()


def in_bfloat16(oracle, tokens):
    """Rotary tables and other buffers stay in float32, as when transformers loads such a model."""
    weights = {name: p.bfloat16() for name, p in oracle.named_parameters()}
    with torch.no_grad():
        output = torch.func.functional_call(oracle, weights, (torch.tensor([tokens]),))
    return output.logits[0].float()
