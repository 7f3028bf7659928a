"""Have the real quantizers write the checkpoints in this folder: `python make.py WRITER [NAME...]`.

Each writer needs an environment of its own, so each function imports what it uses. Nothing here
imports archfit or unpacks a weight by itself.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).resolve().parent
VOCABULARY = 64
DENSE = {
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
LLAMA = DENSE | {"model_type": "llama", "attention_bias": True, "mlp_bias": True}
MOE = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "tie_word_embeddings": True,
}
# Blocks of 128 need larger matrices.
_BLOCKS = {"hidden_size": 128, "head_dim": 64, "tie_word_embeddings": True}
BLOCK_DENSE = DENSE | _BLOCKS | {"intermediate_size": 256, "num_key_value_heads": 2}
BLOCK_MOE = MOE | _BLOCKS | {"num_experts": 2, "moe_intermediate_size": 256}
RAGGED = DENSE | _BLOCKS | {"hidden_size": 192, "intermediate_size": 160}


def write_source(shape, folder):
    """Save a random model in bfloat16, with the tokenizer that the writers insist on."""
    config = transformers.AutoConfig.for_model(**shape)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape)
        if parameter.dim() == 1:
            parameter.add_(noise * 0.3)
            continue
        if "_proj" in name:
            # Rows and columns differ in size, so that no scale can pass for its neighbour.
            noise *= torch.linspace(0.4, 1.4, noise.shape[-1])
            noise *= torch.linspace(1.4, 0.6, noise.shape[-2])[:, None]
            # A row without negative weights gets an asymmetric zero point of 0.
            noise[..., 3::13, :] = noise[..., 3::13, :].abs()
        parameter.copy_(noise * noise.shape[-1] ** -0.5)
    model.bfloat16().save_pretrained(folder)
    words = {f"w{index}": index for index in range(VOCABULARY)}
    codec = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "eos_token": "w1"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=codec, **special).save_pretrained(folder)


def calibration():
    rows = torch.randint(2, VOCABULARY, (8, 64)).tolist()
    return [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]


def stored_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def stored_settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def modules_with(folder, key):
    """The name and the tensors of each module that stores `key`. Scales come in float32."""
    tensors = stored_tensors(folder)
    for module in (name.removesuffix(f".{key}") for name in tensors if name.endswith(f".{key}")):
        own = {n.rpartition(".")[2]: t for n, t in tensors.items() if n.startswith(f"{module}.")}
        scales = {n: t.float() for n, t in own.items() if "scale" in n and t.is_floating_point()}
        yield module, own | scales


def gptqmodel(source, folder, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear

    config = QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source), config)
    model.quantize(calibration(), backend=BACKEND.GPTQ_TORCH)
    model.save(str(folder))

    loaded = GPTQModel.load(
        str(folder), backend=BACKEND.GPTQ_TORCH, device="cpu", dtype=torch.float16
    )
    for name, layer in loaded.model.named_modules():
        if isinstance(layer, TorchLinear):
            layer.scales = layer.scales.float()
            yield name, layer.dequantize_weight().T


def auto_round(source, folder, packing, **settings):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round.utils.weight_handler import _dequant_fp8_linear_weight
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    settings = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True} | settings
    rounder = AutoRound(str(source), device_map="cpu", **settings)
    _, saved = rounder.quantize_and_save(str(folder.with_name("exports")), format=packing)
    shutil.copytree(saved, folder)

    for name, own in modules_with(folder, "weight_scale_inv"):
        # The function would round its products to bfloat16.
        with mock.patch("torch.bfloat16", torch.float32):
            weight = _dequant_fp8_linear_weight(own["weight"], own["weight_scale_inv"], [128, 128])
        yield name, weight
    packing = stored_settings(folder).get("packing_format")
    for name, own in modules_with(folder, "qweight"):
        qweight, scales = own["qweight"], own["scales"]
        if packing == "auto_round:auto_awq":
            group = len(qweight) // len(scales)
            yield name, dequantize_gemm(qweight, own["qzeros"], scales, 4, group).T
            continue
        # These layers dequantize only as they multiply, so they are given the identity.
        kind = qlinear_torch_zp if packing == "auto_round:auto_gptq" else qlinear_torch
        inputs, outputs = 8 * len(qweight), scales.shape[1]
        layer = kind.QuantLinear(4, inputs // len(scales), inputs, outputs, bias=False)
        layer.qweight, layer.qzeros, layer.scales = qweight, own["qzeros"], scales
        yield name, layer(torch.eye(inputs)).T


def llmcompressor(source, folder, scheme):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head", "re:.*gate$"])
    oneshot(model=str(source), recipe=recipe, output_dir=str(folder))

    settings = stored_settings(folder)
    (group,) = settings["config_groups"].values()
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    # MXFP4 comes back in bfloat16, which holds its values exactly.
    for name, own in modules_with(folder, "weight_scale"):
        yield name, compressor.decompress(own, QuantizationScheme(**group))["weight"]


def old_llmcompressor(source, folder, **weights):
    """Later releases no longer write `weight_g_idx`."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = QuantizationArgs(num_bits=4, strategy="group", actorder="group", **weights)
    groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=weights)}
    recipe = GPTQModifier(config_groups=groups, actorder="group", ignore=["lm_head", "re:.*gate$"])
    samples = Dataset.from_list(calibration())
    oneshot(model=str(source), recipe=recipe, dataset=samples, output_dir=str(folder))

    for name, own in modules_with(folder, "weight_packed"):
        yield name, PackedQuantizationCompressor().decompress_weight(own, weights)


def fine_grained_fp8(source, folder, **settings):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    # The quantizer asks for a GPU, though only running its model takes one.
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        config = transformers.FineGrainedFP8Config(**settings)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, quantization_config=config
        )
    for name, parameter in model.named_parameters():
        if name.endswith("activation_scale"):
            parameter.data.fill_(0.03)  # It has no calibration of its own.
    model.save_pretrained(folder)

    # This misreads ragged blocks, which the quantizer never writes.
    dequantize = Fp8Dequantize(None).convert
    for name, own in modules_with(folder, "weight_scale_inv"):
        yield name, dequantize(own)["weight"]
    # Each expert's weights are saved apart, but their scales stay stacked, with gate before up.
    tensors = stored_tensors(folder)
    for name, own in modules_with(folder, "down_proj_scale_inv"):
        for stack, parts in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
            for expert, scales in enumerate(own[f"{stack}_proj_scale_inv"]):
                modules = [f"{name}.{expert}.{part}_proj" for part in parts]
                codes = torch.cat([tensors[f"{module}.weight"] for module in modules])
                weight = dequantize({"weight": codes, "weight_scale_inv": scales})["weight"]
                yield from zip(modules, weight.chunk(len(parts)), strict=True)


_OVERRIDES = {
    r"-:.*\.k_proj": {},
    r"+:.*\.up_proj": {"group_size": 64},
    r".*\.o_proj": {"sym": True},
}
_LAYER_CONFIG = {"k_proj": {"bits": 16}, "up_proj": {"group_size": 64}}
_SYMMETRIC, _ASYMMETRIC = {"group_size": 32, "sym": True}, {"group_size": 32, "sym": False}
CHECKPOINTS = {
    gptqmodel: {
        "llama-gptq-v2-dynamic": (
            LLAMA,
            _ASYMMETRIC | {"format": "gptq_v2", "dynamic": _OVERRIDES},
        ),
        "qwen3-gptq-rows": (DENSE, {"group_size": -1, "sym": False, "desc_act": True}),
        "qwen3_moe-gptq": (MOE, _ASYMMETRIC | {"dynamic": {"-:.*attn.*": {}}}),
        "qwen3_moe-gptq-actorder": (MOE, _SYMMETRIC | {"desc_act": True}),
    },
    auto_round: {
        "qwen3-autoround-plain": (
            DENSE,
            _ASYMMETRIC | {"packing": "auto_round", "disable_model_free": False},
        ),
        "qwen3-autoround-gptq": (DENSE, _ASYMMETRIC | {"packing": "auto_round:auto_gptq"}),
        "llama-autoround-gptqmodel": (
            LLAMA,
            _ASYMMETRIC | {"packing": "auto_round:gptqmodel", "layer_config": _LAYER_CONFIG},
        ),
        "qwen3-autoround-awq": (DENSE, _ASYMMETRIC | {"packing": "auto_round"}),
        "qwen3_moe-autoround": (MOE, _SYMMETRIC | {"packing": "auto_round"}),
        "qwen3_moe-fp8-block": (BLOCK_MOE, {"scheme": "FP8_BLOCK", "packing": "fp8"}),
    },
    llmcompressor: {
        "qwen3-ct-fp8-block": (RAGGED, {"scheme": "FP8_BLOCK"}),
        "qwen3_moe-ct-fp8-block": (BLOCK_MOE, {"scheme": "FP8_BLOCK"}),
        "qwen3_moe-ct-fp8-dynamic": (MOE, {"scheme": "FP8_DYNAMIC"}),
        "qwen3-ct-mxfp4": (DENSE, {"scheme": "MXFP4A16"}),
        "qwen3_moe-ct-mxfp4": (MOE, {"scheme": "MXFP4"}),
    },
    old_llmcompressor: {
        "llama-ct-actorder": (LLAMA, {"group_size": 32, "symmetric": False}),
        "qwen3_moe-ct-actorder": (MOE, {"group_size": 32, "symmetric": True}),
    },
    fine_grained_fp8: {
        "qwen3_moe-fp8-stacked-scales": (MOE, {"weight_block_size": (32, 32)}),
        "qwen3-fp8-ue8m0": (BLOCK_DENSE, {"scale_fmt": "ue8m0"}),
        "llama-fp8-static": (LLAMA, {"weight_block_size": None, "activation_scheme": "static"}),
    },
}


def expected_logits(source, folder, weights):
    """Run transformers on the stored model, with `weights` in place of the quantized ones."""
    original, stored = stored_tensors(source), stored_tensors(folder)
    dense = {name: weights[name] if name in weights else stored[name] for name in original}
    assert weights.keys() <= original.keys()
    assert all(tensor.element_size() > 1 for tensor in dense.values()), "FP8 was left as it is"
    for name, weight in weights.items():
        error = (weight.float() - original[name]).norm() / original[name].norm()
        assert error < 0.25, f"{name} was misread"
    file = source / "model.safetensors"
    dense = {name: tensor.float().contiguous() for name, tensor in dense.items()}
    file.unlink()
    save_file(dense, file, {"format": "pt"})
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    tokens = torch.randint(VOCABULARY, (1, 12))
    with torch.no_grad():
        return {"input_ids": tokens, "logits": model(tokens).logits[0]}


def make(name, writer, shape, settings):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        source, folder = Path(scratch, "source"), Path(scratch, name)
        write_source(shape, source)
        weights = {f"{module}.weight": w for module, w in writer(source, folder, **settings)}
        (HERE / "expected").mkdir(exist_ok=True)
        save_file(expected_logits(source, folder, weights), HERE / f"expected/{name}.safetensors")
        shutil.rmtree(HERE / name, ignore_errors=True)
        unwanted = shutil.ignore_patterns("*token*", "*.csv", "*.yaml", ".cache")
        shutil.copytree(folder, HERE / name, ignore=unwanted)


if __name__ == "__main__":
    writer = {each.__name__: each for each in CHECKPOINTS}[sys.argv[1]]
    for name in sys.argv[2:] or CHECKPOINTS[writer]:
        make(name, writer, *CHECKPOINTS[writer][name])
