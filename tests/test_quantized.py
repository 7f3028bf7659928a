"""Quantization configs and the four weight formats. E and J are faults seen in other engines."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import core
from core import ops
from core.testing.tensors import Draw
from support import SHARED, needs_shared, relative_error
from support.models import FOUR_B, edit_json, oracle_logits, random_tokens, write_config
from support.writers import WRITERS, compressed_tensors, quantize_checkpoint

AWQ = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128}
MOE = FOUR_B | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 12,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "tie_word_embeddings": False,
}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}


@pytest.fixture
def formats(tmp_path):
    """Settings -> each layer's format."""

    def read(settings, **changes):
        folder = write_config(tmp_path, MOE | {"quantization_config": settings} | changes)
        choices = core.select_backends(folder, device="h200").to_dict()["choices"]
        return {layer: choice["format"] for choice in choices for layer in choice["layers"]}

    return read


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_quantized_checkpoint_matches_transformers(tmp_path, writer, family):
    """Each projection has a scale of its own (E1), and some stay dense among fused ones (J2)."""
    skipped = ["layers.0.self_attn.k_proj", "layers.0.mlp.up_proj"]
    oracle = quantize_checkpoint(family, tmp_path, writer, skipped)
    tokens = random_tokens(30)
    with core.LLM(tmp_path, device="cpu") as llm:
        assert relative_error(llm.logits(tokens), oracle_logits(oracle, tokens)) < 1e-5
        used = {choice["format"] for choice in llm.selection.to_dict()["choices"]}
        assert used == {None, "dense", writer.split()[1]}


def test_e3_an_uncalibrated_expert_spoils_no_other(tmp_path):
    quantize_checkpoint("qwen3_moe", tmp_path, "compressed-tensors nvfp4", [])
    tensors = load_file(tmp_path / "model.safetensors")
    for name in ("weight", "input"):
        tensors[f"model.layers.1.mlp.experts.0.down_proj.{name}_global_scale"].zero_()
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    for force in (None, "reference.emulated"):
        assert (
            core.LLM(tmp_path, device="cpu", force=force).logits(random_tokens(30)).isfinite().all()
        )


def test_a_config_that_misdescribes_its_tensors(tmp_path):
    quantize_checkpoint("llama", tmp_path, "modelopt fp8", [])
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(core.ArchfitError, match=r"q_proj\.weight is F8_E4M3, not torch\.uint8"):
        core.LLM(tmp_path, device="cpu")


def test_e2m1_values_and_rounding():
    one = torch.ones(1)
    weight = ops.Nvfp4Weight(
        codes=(torch.arange(0, 16, 2) + 16 * torch.arange(1, 16, 2)).byte()[None],
        block_scales=one[None].to(torch.float8_e4m3fn),
        scales=one,
        input_scale=one[0],
    )
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert weight.dequantize()[0].tolist() == magnitudes + [-value for value in magnitudes]
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    rounded = weight.round_inputs(torch.cat([ties, -ties, torch.zeros(16)])[None])[0]
    assert rounded[:8].tolist() == (-rounded[8:16]).tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    assert not rounded[16:].any()


@pytest.mark.parametrize("weights", [{"format": "int4", "group_size": 128}, {"format": "nvfp4"}])
def test_f3_e6_float16_products_are_summed_in_float32(weights):
    request = ops.GemmRequest(dtype="float16", in_features=8192, out_features=8, **weights)
    selection = core.select_backends(requests=[request], force="reference")
    where = selection.device.torch_device
    weight = Draw(where).weight(request, 8, 8192)
    weight.codes.fill_(0x77)  # all of one sign, so that the raw sum passes 65,504
    x = torch.full((2, 8192), 30.0, dtype=torch.float16, device=where)
    found = selection.build(request, ops.GemmWeights(weight))(x)
    assert relative_error(found, x.float() @ weight.dequantize().T) < 1e-3


def test_building_checks_a_quantized_record():
    request = ops.GemmRequest(dtype="float32", in_features=32, out_features=8, format="int4")
    selection = core.select_backends(requests=[request], device="cpu")
    codes, scales = torch.zeros(8, 16, dtype=torch.uint8), torch.ones(8, 1)
    for weight, message in [
        (ops.DenseWeight(scales), "as a Int4Weight, not DenseWeight"),
        (ops.Int4Weight(codes=codes.int(), scales=scales), r"weight\.codes in torch\.uint8"),
        (ops.Int4Weight(codes=codes, scales=scales, zeros=codes), r"weight\.zeros of shape None"),
    ]:
        with pytest.raises(core.ArchfitError, match=message):
            selection.build(request, ops.GemmWeights(weight))


@pytest.mark.parametrize(
    "entry",
    [
        "model.layers.3.self_attn.{}_proj",
        "model.language_model.layers.3.self_attn.{}_proj",
        "language_model.model.layers.3.self_attn.{}_proj",
        "model.language_model.layers.3.*.{}_proj*",
        r"re:model\.layers\.3\..*{}_proj$",
    ],
)
def test_j2_an_ignore_list_in_any_spelling(formats, entry):
    found = formats(
        compressed_tensors("pack-quantized", INT4, ignore=list(map(entry.format, "qkv")))
    )
    assert found["layers.3.self_attn.q_proj+k_proj+v_proj"] == "dense"
    assert found["layers.3.self_attn.o_proj"] == "int4"
    assert found["layers.7.self_attn.q_proj+k_proj+v_proj"] == found["lm_head"] == "int4"


def test_j3_a_name_matches_whole_parts(formats):
    skipped = ["mlp.gate", "model.layers.1.", "in_proj_b", "_proj_a"]
    found = formats(AWQ | {"modules_to_not_convert": skipped}, mlp_only_layers=[0])
    assert found["layers.0.mlp.gate_proj+up_proj"] == found["layers.11.mlp.experts"] == "int4"
    assert found["layers.0.linear_attn.in_proj_qkv+in_proj_z"] == "int4"
    assert found["layers.0.linear_attn.in_proj_b+in_proj_a"] == found["lm_head"] == "dense"
    assert found["layers.1.mlp.experts"] == found["layers.2.mlp.gate+shared_expert_gate"] == "dense"


def test_a_compressed_tensors_name_does_not_cover_the_modules_inside(formats):
    layer = "model.language_model.layers.0"
    ignore = [f"{layer}.linear_attn", f"{layer}.linear_attn.out_proj", f"{layer}.mlp.experts"]
    found = formats(compressed_tensors("pack-quantized", INT4, ignore=ignore))
    assert found["layers.0.linear_attn.in_proj_qkv+in_proj_z+in_proj_b+in_proj_a"] == "int4"
    assert found["layers.0.linear_attn.out_proj"] == found["layers.0.mlp.experts"] == "dense"


def test_older_and_rarer_spellings(formats, caplog):
    dynamic = compressed_tensors("float-quantized", FP8, FP8 | {"dynamic": True})
    assert formats(None, compression_config=dynamic)["lm_head"] == "fp8"
    assert "fp8 layers without a static input scale run weight-only" in caplog.text
    kv_only = {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}
    assert set(formats(kv_only).values()) == {None, "dense"}
    with pytest.raises(core.ArchfitError, match="MLX"):
        formats({"bits": 4}, quantization={"bits": 4})


def test_j5_formats_for_each_group(formats):
    settings = compressed_tensors("mixed-precision", INT4)
    settings["config_groups"]["group_0"]["format"] = "pack-quantized"
    attention = {"format": "float-quantized", "weights": FP8, "targets": ["re:.*self_attn.*"]}
    settings["config_groups"]["group_1"] = attention
    found = formats(settings, tie_word_embeddings=True)
    assert (found["layers.3.self_attn.o_proj"], found["layers.3.mlp.experts"]) == ("fp8", "int4")
    assert found["lm_head"] == "dense"


def test_modelopt_described_by_its_side_file_alone(formats, tmp_path, caplog):
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["*.mlp.*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    found = formats(None)
    assert (found["layers.3.self_attn.o_proj"], found["layers.3.mlp.experts"]) == ("nvfp4", "dense")
    assert "the KV cache is not quantized, though the checkpoint suggests FP8" in caplog.text
    assert "nvfp4 layers run weight-only: their activations stay bfloat16" in caplog.text
    with pytest.raises(core.ArchfitError, match="is FP8, but NVFP4 in"):
        formats({"quant_method": "modelopt", "quant_algo": "FP8"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 4}, "quant_method is missing"),
        ({"quant_method": "fp8"}, "quant_method 'fp8' is not supported"),
        (AWQ | {"version": "Marlin"}, "version 'Marlin'"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "q_group_size": 1024}, "groups of 1024"),
        (AWQ | {"bits": 3}, "3 bits"),
        (AWQ | {"group_size": 1024}, r"layers\.0\.linear_attn\..*2560 inputs are not whole int4"),
        (AWQ | {"modules_to_not_convert": ["experts.5"]}, r"dense in layers\.0\.mlp\.experts\.5"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "without a quantized_lay"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ' is not supported"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size of 16"),
        (compressed_tensors("mixed-precision", INT4), "format 'mixed-precision'"),
        (compressed_tensors("pack-quantized", INT4 | {"num_bits": 8}), "int8 weights"),
        (compressed_tensors("pack-quantized", INT4, FP8), "and float8 activations"),
        (compressed_tensors("pack-quantized", INT4 | {"actorder": "group"}), "actorder"),
        (compressed_tensors("float-quantized", FP8 | {"strategy": "block"}), "by block"),
        (compressed_tensors("pack-quantized", INT4, ignore=["re:("]), "no regular expression"),
        (compressed_tensors("pack-quantized", INT4, transform_config={"a": 1}), "transform_config"),
        (compressed_tensors("pack-quantized", INT4, config_groups={}), "config_groups"),
    ],
)
def test_what_is_not_read_is_refused_by_name(formats, settings, message):
    with pytest.raises(core.ArchfitError, match=message):
        formats(settings)


@needs_shared
def test_j1_the_per_layer_map_of_a_published_config():
    selection = core.select_backends(SHARED / "configs" / "Qwen3.6-35B-A3B-NVFP4", device="h200")
    found = {
        choice.layers[0].removeprefix("layers.0."): (request.format, request.quantized_inputs)
        for request, choice in selection.choices.items()
        if request.weight_format
    }
    assert found["linear_attn.in_proj_qkv+in_proj_z"] == ("fp8", True)
    assert found["linear_attn.in_proj_b+in_proj_a"] == ("dense", False)
    assert found["mlp.experts"] == found["lm_head"] == ("nvfp4", False)
