"""Tiny quantized checkpoints, spelled as their writers do, with random codes and scales."""

import json
import re

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from support.models import edit_json, write_checkpoint

GROUP = 32
FP8_INPUT_SCALE = 0.03
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def compressed_tensors(layout, weights, inputs=None, **changes):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {"quant_method": "compressed-tensors", "format": layout}
    return settings | {"config_groups": {"group_0": group}} | changes


def pack(values, order=range(8)):
    """Eight values of the last axis to a word, where nibble i holds the value order[i]."""
    eights = F.pad(values, (0, -values.shape[-1] % 8)).unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).int().contiguous()


def int4(outputs, inputs, group=GROUP, symmetric=False, dtype=torch.float16):
    """A group of None is a whole row."""
    group = group or inputs
    codes = torch.randint(16, (outputs, inputs))
    zeros = torch.randint(16, (outputs, inputs // group)) * (not symmetric) + 8 * symmetric
    scales = ((0.5 + torch.rand(zeros.shape)) * inputs**-0.5 / 6).to(dtype)
    wide = (codes - zeros.repeat_interleave(group, 1)) * scales.float().repeat_interleave(group, 1)
    return wide, codes, zeros, scales


def awq(outputs, inputs, **scheme):
    wide, codes, zeros, scales = int4(outputs, inputs, **scheme)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    tensors = {"qweight": pack(codes.T, order), "qzeros": pack(zeros.T, order), "scales": scales.T}
    return wide, tensors


def packed(outputs, inputs, symmetric=False, **scheme):
    scheme.setdefault("group", None if symmetric else GROUP)
    wide, codes, zeros, scales = int4(outputs, inputs, symmetric=symmetric, **scheme)
    tensors = {"weight_packed": pack(codes), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor(wide.shape)
    return wide, tensors if symmetric else tensors | {"weight_zero_point": pack(zeros.T).T}


def fp8(outputs, inputs, shape=(), scale=None):
    values = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = torch.full(shape, scale) if scale else (0.5 + torch.rand(shape)) * inputs**-0.5 / 100
    tensors = {
        "weight": values,
        "weight_scale": scale,
        "input_scale": torch.tensor(FP8_INPUT_SCALE),
    }
    return values.float() * scale, tensors


def nvfp4(outputs, inputs, inverted=False, scale=None):
    codes = torch.randint(16, (outputs, inputs))
    blocks = (100 + 300 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn)
    scale = torch.tensor(scale) if scale else (0.5 + torch.rand(())) * inputs**-0.5 / 800
    input_scale = torch.tensor(0.005)
    pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    tensors = {"weight": pairs, "weight_scale_2": scale, "input_scale": input_scale}
    if inverted:
        tensors = {"weight_packed": pairs, "weight_global_scale": 1 / scale[None]}
        tensors["input_global_scale"] = 1 / input_scale[None]
    wide = E2M1[codes] * blocks.float().repeat_interleave(16, 1) * scale
    return wide, tensors | {"weight_scale": blocks}


def int4_settings(writer, group, symmetric=False):
    """The quantization_config that goes with `awq` or `packed`."""
    if writer is awq:
        settings = {"quant_method": "awq", "version": "gemm", "bits": 4}
        return settings | {"group_size": group or -1, "zero_point": not symmetric}
    weights = {"num_bits": 4, "type": "int", "group_size": group, "symmetric": symmetric}
    weights["strategy"] = "group" if group else "channel"
    return compressed_tensors("pack-quantized", weights, ignore=["lm_head"])


_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
WRITERS = {
    "autoawq int4": (awq, {"quant_method": "awq", "version": "GEMM", "group_size": GROUP}),
    "compressed-tensors int4": (
        packed,
        compressed_tensors(
            "pack-quantized", {"num_bits": 4, "group_size": GROUP, "symmetric": False}
        ),
    ),
    "compressed-tensors int4 by row": (
        lambda *shape: packed(*shape, symmetric=True),
        compressed_tensors("pack-quantized", {"num_bits": 4, "strategy": "channel"}),
    ),
    "compressed-tensors fp8": (
        lambda outputs, inputs, **scale: fp8(outputs, inputs, (outputs, 1), **scale),
        compressed_tensors("float-quantized", _FP8, _FP8 | {"dynamic": True}),
    ),
    "compressed-tensors nvfp4": (
        lambda *shape, **scale: nvfp4(*shape, inverted=True, **scale),
        compressed_tensors("nvfp4-pack-quantized", _FP4, _FP4),
    ),
    "modelopt fp8": (fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}),
}
# What Qwen3.6-35B-A3B-NVFP4 lists for a layer of either kind, and for the model.
MIXED_LAYERS = {
    **{f"linear_attn.{part}": "FP8" for part in ("in_proj_qkv", "in_proj_z", "out_proj")},
    **{f"self_attn.{part}_proj": "FP8" for part in "qkvo"},
    **{f"mlp.shared_expert.{part}_proj": "W4A16_NVFP4" for part in ("gate", "up", "down")},
    "mlp.experts": "W4A16_NVFP4",
    "lm_head": "W4A16_NVFP4",
}


def quantize_checkpoint(family, folder, writer, skipped):
    """Gives a transformers model with the weights that the files stand for."""
    write, settings = WRITERS[writer]

    def writer_of(module):
        is_head = module == "lm_head" and write is not awq
        is_linear = module.endswith(("_proj", ".w1", ".w2", ".w3")) or is_head
        return write if is_linear and module.removeprefix("model.") not in skipped else None

    oracle = _rewrite(family, folder, writer_of)
    key = "modules_to_not_convert" if write is awq else "ignore"
    edit_json(folder / "config.json", quantization_config=settings | {key: skipped})
    return oracle


def mixed_checkpoint(folder):
    """The same for a tiny model with `MIXED_LAYERS`, described as ModelOpt does in both files."""
    listed = {}

    def writer_of(module):
        name = re.sub(r"(?<=\.experts)\..*", "", module)
        if algorithm := MIXED_LAYERS.get(re.sub(r"model\.layers\.\d+\.", "", name)):
            listed[name.replace("model.", "model.language_model.")] = {"quant_algo": algorithm}
        return {"FP8": fp8, "W4A16_NVFP4": nvfp4}.get(algorithm)

    oracle = _rewrite("qwen3_5_moe_text", folder, writer_of)
    common = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    settings = common | {"quant_method": "modelopt", "ignore": ["mtp*"]}
    side_file = common | {"kv_cache_quant_algo": "FP8", "exclude_modules": ["mtp*"]}
    edit_json(folder / "config.json", quantization_config=settings)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": side_file}))
    return oracle


def round_fp8_inputs(oracle):
    """Make the transformers model of a mixed checkpoint W8A8."""

    def rounded(module, inputs):
        steps = (inputs[0] / FP8_INPUT_SCALE).clamp(-448, 448).to(torch.float8_e4m3fn)
        return steps.float() * FP8_INPUT_SCALE

    names = tuple(name for name, algorithm in MIXED_LAYERS.items() if algorithm == "FP8")
    for name, module in oracle.named_modules():
        if name.endswith(names):
            module.register_forward_pre_hook(rounded)
    return oracle


def _rewrite(family, folder, writer_of):
    from transformers import AutoModelForCausalLM

    write_checkpoint(family, folder)
    file, dense, stored = folder / "model.safetensors", {}, {}
    for name, tensor in load_file(file).items():
        module = name.removesuffix(".weight")
        if write := writer_of(module):
            dense[name], parts = write(*tensor.shape)
            stored |= {f"{module}.{key}": part.contiguous() for key, part in parts.items()}
        else:
            dense[name] = stored[name] = tensor.clone()
    file.unlink()
    save_file(dense, file, {"format": "pt"})
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    file.unlink()
    save_file(stored, file)
    return oracle
